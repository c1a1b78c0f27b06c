"""The record that `status` returns."""

from dataclasses import dataclass, field


@dataclass
class Status:
    """What one hooked module, or one part of it, has done in this process."""

    name: str = ""
    state: str = "pending"  # or "engine" or "fallback", as of the last call
    backend: str | None = None
    precision: str | None = None
    builds: int = 0
    loads: int = 0
    engine_calls: int = 0
    fallback_calls: int = 0
    reason: str | None = None
    error: float | None = None
    plans: list[str] = field(default_factory=list)
