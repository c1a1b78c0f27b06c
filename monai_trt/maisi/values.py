"""A caller's values as plain Python ones, whether they came as those, from NumPy or from torch."""

import os
from collections.abc import Mapping
from typing import Any

from monai_trt.maisi.errors import MaisiError


def plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


def integer(flag: str, value: Any) -> int:
    if not isinstance(value := plain(value), int):
        raise MaisiError(f"{flag} takes an integer, not {value!r}")
    return value


def number(flag: str, value: Any) -> float:
    if not isinstance(value := plain(value), int | float):
        raise MaisiError(f"{flag} takes a number, not {value!r}")
    return float(value)


def switch(flag: str, value: Any) -> bool:
    """A bundle's override gives one as text."""
    if (text := str(plain(value)).lower()) not in ("true", "1", "yes", "false", "0", "no"):
        raise MaisiError(f"{flag} takes true or false, not {value!r}")
    return text in ("true", "1", "yes")


def path(flag: str, value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise MaisiError(f"{flag} takes a path, not a value of type {type(value).__name__}")
    return value


def three(flag: str, value: Any, kind: type[int] | type[float]) -> tuple[Any, ...]:
    value = plain(value)
    if not isinstance(value, tuple) or len(value) != 3 or not all(isinstance(item, int | kind) for item in value):
        raise MaisiError(f"{flag} takes three {'integers' if kind is int else 'numbers'}, not {value!r}")
    return tuple(map(kind, value))


def several(flag: str, value: Any) -> tuple[Any, ...]:
    """One alone counts as a list of one."""
    value = plain(value)
    if not isinstance(value, tuple | str | int):
        raise MaisiError(f"{flag} takes a list of names, not {value!r}")
    return value if isinstance(value, tuple) else (value,)


def named_numbers(flag: str, value: Any) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise MaisiError(f"{flag} takes a dict of names and numbers, not {value!r}")
    return {name: number(flag, item) for name, item in value.items()}
