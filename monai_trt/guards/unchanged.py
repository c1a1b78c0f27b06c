"""Spares a loop of ours the checks that its first round has made."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

from monai_trt.model.members import HOOK_ATTRIBUTE
from monai_trt.torch_internals import FORWARD_HOOKS, GLOBAL_FORWARD_HOOKS

_passed: ContextVar[set[object] | None] = ContextVar("passed", default=None)


@contextmanager
def unchanged(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within it, this thread checks each of these modules and its hoisted inputs once, and other inputs on each call.

    The block must only call them. It has no effect if that would run a user's code, which could change anything.
    """
    are_bare = all(_is_bare(module) for module in modules)
    token = _passed.set(set() if are_bare and not any(GLOBAL_FORWARD_HOOKS) else None)
    try:
        yield
    finally:
        _passed.reset(token)


def _is_bare(module: nn.Module) -> bool:
    is_hooked = vars(module).get("forward") is vars(module).get(HOOK_ATTRIBUTE, False)
    return is_hooked and not any(getattr(module, hooks) for hooks in FORWARD_HOOKS)


def has_passed(check: object) -> bool:
    """Whether a check has passed in this block."""
    return check in (_passed.get() or ())


def note_pass(check: object) -> None:
    """Notes that a check has passed, if this is within a block."""
    if (passed := _passed.get()) is not None:
        passed.add(check)


def forget_passes() -> None:
    """Call it before PyTorch may run a forward(), which could change anything."""
    if passed := _passed.get():
        passed.clear()
