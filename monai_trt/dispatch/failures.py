"""A call that cannot have an engine is tried once, and remembered for as long as nothing could have cured it."""

from typing import Any, NamedTuple

from monai_trt.call.signature import Call
from monai_trt.dispatch.snapshot import Inventory
from monai_trt.errors import NeedsPyTorch, TrtCompileError, VerifyError


class NewFailure(NeedsPyTorch):
    """With `fallback`, this call has just turned out to have no engine. The module's parts may have."""

    def __init__(self, message: str, call: Call) -> None:
        super().__init__(message)
        self.call = call


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str
    inventory: Inventory
    structure: Any


class Failures:
    def __init__(self, fallback: bool) -> None:
        self._fallback = fallback
        self._known: dict[Any, _Failure] = {}

    def note(
        self, error: NeedsPyTorch | TrtCompileError, call: Call, inventory: Inventory, structure: Any
    ) -> Exception:
        """Gives what to raise."""
        if not isinstance(error, TrtCompileError):
            self._known[call.family, call.shapes] = _Failure(type(error), str(error), inventory, structure)
            return error
        self._known[call.family, call.shapes] = _Failure(type(error), error.problem, inventory, structure)
        error.fallback_helps = not self._fallback
        return NewFailure(str(error), call) if self._fallback else error

    def raise_known(self, call: Call, structure: Any) -> None:
        if (failure := self._known.get((call.family, call.shapes))) is None:
            return
        error = failure.kind(failure.message)
        is_raised = isinstance(error, TrtCompileError) and not self._fallback
        # A forward() that PyTorch answers may change attributes on every call, so those count only if it never runs.
        # New weights may pass verification, but they do not make the same code exportable.
        if (
            failure.structure != structure
            or (is_raised and not failure.inventory.watch.is_current())
            or (isinstance(error, VerifyError) and not failure.inventory.weights.is_current())
        ):
            self._known.pop((call.family, call.shapes), None)
            return
        if isinstance(error, TrtCompileError):
            error.fallback_helps = is_raised
        raise error
