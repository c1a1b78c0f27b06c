"""A call that cannot have an engine is tried once, and remembered for as long as nothing could have cured it."""

from collections import deque
from copy import copy
from typing import Any, NamedTuple

import torch

from monai_trt.call.scales import Scales, bounds_of, described, reaches
from monai_trt.call.signature import Call
from monai_trt.errors import CacheError, NeedsPyTorch, ReadsOutside, TrtCompileError, VerifyError
from monai_trt.guards.snapshot import Inventory, Snapshot

_MOST_UNREACHABLE = 64


class NewFailure(NeedsPyTorch):
    """This call has just turned out to have no engine, so PyTorch answers it. The module's parts may get some."""

    def __init__(self, message: str, call: Call) -> None:
        super().__init__(message)
        self.call = call


class ToleranceUnreachable(NeedsPyTorch):
    """The engines are right on other inputs, but none can be made to meet PyTorch on this one."""

    def __init__(self, causes: Scales) -> None:
        when = f"when {described(causes)}" if causes else "on this input"
        super().__init__(f"No engine meets the tolerance {when}. Engines still answer other inputs.")
        self.causes = causes


class NotBuilt(Exception):
    """No engine passes on this call, and it may not get a new one."""


class ConstantInput(NeedsPyTorch):
    """No engine passes on this call's constant windows. `snapshot` is the module's present state."""

    def __init__(self, call: Call, snapshot: Snapshot) -> None:
        super().__init__("Its input is constant. Engines answer other inputs.")
        self.call, self.snapshot = call, snapshot


class _Failure(NamedTuple):
    error: Exception  # a copy, which has no traceback to hold tensors
    inventory: Inventory
    structure: Any
    floats: list[float]
    modes: tuple[bool, ...]


class Failures:
    """The calls of one module that have no engine, with their errors."""

    def __init__(self, fallback: bool) -> None:
        self._fallback = fallback
        self._known: dict[Any, _Failure] = {}
        self._unreachable: deque[tuple[Any, Scales]] = deque(maxlen=_MOST_UNREACHABLE)

    def note(self, error: Exception, call: Call, snapshot: Snapshot, inventory: Inventory) -> None:
        """Remembers a call's error. Raises NewFailure in place of one that `fallback` covers."""
        if isinstance(error, TrtCompileError):
            error.fallback_helps = not self._fallback
        if isinstance(error, CacheError) and not self._fallback:
            return  # the plan may be there by the next call
        self._known[call.spec, call.shapes] = _Failure(
            copy(error), inventory, snapshot.structure, _floats(call), _modes(call)
        )
        if self._covers(error) and not isinstance(error, CacheError):
            raise NewFailure(str(error), call) from error

    def raise_known(self, call: Call, snapshot: Snapshot) -> None:
        """Raises the error of an earlier call like this one, unless something has changed that may cure it."""
        if (failure := self._known.get((call.spec, call.shapes))) is None:
            return
        error, inventory, structure, floats, modes = failure
        if isinstance(error, CacheError):  # anything else may have a stored plan
            holds = floats == _floats(call) and inventory.contents.watch.is_current() and inventory.weights.is_current()
        else:
            # A forward() that PyTorch answers may change attributes on each call, so those count only if it never runs.
            # New weights may pass verification, but they do not make the same code exportable.
            holds = (self._fallback or isinstance(error, NeedsPyTorch) or inventory.contents.watch.is_current()) and (
                not isinstance(error, VerifyError) or inventory.weights.is_current()
            )
        if holds and structure == snapshot.structure and (modes == _modes(call) or self._covers(error)):
            raise copy(error)
        self._known.pop((call.spec, call.shapes), None)

    def _covers(self, error: Exception) -> bool:
        """Whether the module's parts take over after this error, in whichever mode it is called."""
        return isinstance(error, ReadsOutside) or (self._fallback and isinstance(error, TrtCompileError))

    def note_unreachable(self, unreachable: ToleranceUnreachable, call: Call, snapshot: Snapshot) -> None:
        """Remembers the scales at which no engine met the tolerance."""
        self._unreachable.append(((snapshot.holding, call.spec, call.shapes), unreachable.causes))

    def raise_unreachable(self, call: Call, scales: Scales, snapshot: Snapshot) -> None:
        """Raises ToleranceUnreachable if no engine met the tolerance on an earlier call of such scales."""
        for key, causes in list(self._unreachable):
            if key == (snapshot.holding, call.spec, call.shapes) and reaches(scales, bounds_of(causes)):
                raise ToleranceUnreachable(causes)


def _modes(call: Call) -> tuple[bool, ...]:
    """What else forward() may ask about a call."""
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), call.is_contiguous()


def _floats(call: Call) -> list[float]:
    return [leaf for leaf in call.leaves if type(leaf) is float]
