"""The runners of one hooked module, for as long as its weights stay the same."""

from collections.abc import Callable
from copy import copy
from typing import Any, TypeVar

from monai_trt.call.ranges import check_range
from monai_trt.call.signature import Call, read_call, read_signature
from monai_trt.dispatch.guards import Snapshot, require_inference, require_no_gradients
from monai_trt.dispatch.loader import Loader
from monai_trt.errors import NeedsPyTorch, OptionError, ReferenceMemoryError, TrtCompileError, VerifyError
from monai_trt.plan.plan import Plan
from monai_trt.runtime.runner import Runner

Made = TypeVar("Made", Plan, Runner)


class NewFailure(NeedsPyTorch):
    """With `fallback`, this call has just turned out to have no engine. The module's parts may have."""

    def __init__(self, message: str, call: Call) -> None:
        super().__init__(message)
        self.call = call


class Pool:
    def __init__(self, loader: Loader) -> None:
        self.runners: list[Runner] = []  # the most recently used comes first
        self._prepared: list[Plan] = []
        self._loader, self._options = loader, loader.options
        self._signature = read_signature(loader.forward)
        self._snapshot: Snapshot | None = None
        self._harmless_training: tuple[bool, ...] = ()  # the modes that last passed the slow check
        self._failures: dict[Any, Exception] = {}

    @property
    def snapshot(self) -> Snapshot:
        assert self._snapshot is not None
        return self._snapshot

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Checks the module, and drops the runners of any earlier weights."""
        if self._snapshot is None or not self._snapshot.is_current():
            self._renew((args, kwargs))
        training = self.snapshot.training()
        if training != self._harmless_training or self.snapshot.has_hooks():
            require_inference(self._loader.module)
            self._harmless_training = training
        return read_call(self._signature, args, kwargs, self.snapshot.device, training)

    def _renew(self, arguments: Any) -> None:
        self.runners, self._prepared = [], []
        require_inference(self._loader.module)  # these two spare a training loop a snapshot at every step
        require_no_gradients(arguments)
        old, self._snapshot = self._snapshot, Snapshot(self._loader.module)
        same_structure = old is not None and old.structure == self._snapshot.structure
        # New weights may pass verification, but they do not make the same code exportable.
        self._failures = {
            key: failure
            for key, failure in self._failures.items()
            if same_structure and not isinstance(failure, VerifyError)
        }

    def runner(self, call: Call) -> Runner:
        runner = next((runner for runner in self.runners if runner.plan.serves(call)), None)
        runner = runner or self._made(self._loader.runner, call)
        if runner.plan.manifest.provisional:
            try:
                runner = self._loader.confirm(runner, call)
            except ReferenceMemoryError:
                raise
            except VerifyError:  # a build on this input may repair the precision
                self.runners = [other for other in self.runners if other is not runner]
                runner = self._made(self._loader.runner, call)
        self._put_first(runner)
        return runner

    def prepare(self, call: Call) -> None:
        """Makes sure of a plan, which `load_prepared` then loads."""
        if not any(plan.serves(call) for plan in self._plans()):
            self._prepared.append(self._made(self._loader.plan, call))

    def load_prepared(self) -> None:
        while self._prepared:
            self._put_first(runner := self._loader.load(self._prepared.pop()))
            self._loader.save_runtime_cache(runner)

    def unload(self) -> None:
        """Frees the engines until `load_prepared`."""
        self.runners, self._prepared = [], self._plans()

    def release(self) -> None:
        self._snapshot, self.runners, self._prepared, self._failures = None, [], [], {}

    def note_pytorch_call(self) -> None:
        """In training mode a norm may update its statistics without touching their version counters."""
        if self._snapshot and self._snapshot.training() and next(self._loader.module.buffers(), None) is not None:
            self._snapshot.expire()

    def _plans(self) -> list[Plan]:
        return [*(runner.plan for runner in self.runners), *self._prepared]

    def _put_first(self, runner: Runner) -> None:
        self.runners = [runner, *(other for other in self.runners if other.engine is not runner.engine)]
        if len(self.runners) > self._options.max_engines:
            self.runners.pop()
            self._loader.log.warn_once(
                f"More than max_engines={self._options.max_engines} engines are in use, so the least recently used "
                "is unloaded. dynamic_batchsize or input_profiles serve many shapes with one engine."
            )

    def _made(self, make: Callable[[Call, Snapshot], Made], call: Call) -> Made:
        """A failure is tried once, and remembered."""
        if not self._options.is_part:  # whose first axis need not be the batch
            siblings = [plan.manifest for plan in self._plans() if plan.family == call.family]
            check_range(call, self._options, {name for sibling in siblings for name in sibling.conditions.batched()})
        if failure := self._failures.get((call.family, call.shapes)):
            raise copy(failure)
        self._loader.backend(call.family)  # if there is none, the parts would have none either
        try:
            return make(call, self.snapshot)
        except (OptionError, ReferenceMemoryError):
            raise
        except (NeedsPyTorch, TrtCompileError) as error:
            if isinstance(error, TrtCompileError):
                error.fallback_helps = not self._options.fallback
            self._failures[call.family, call.shapes] = copy(error)  # which has no traceback to hold tensors
            if isinstance(error, TrtCompileError) and self._options.fallback:
                raise NewFailure(str(error), call) from error
            raise
