"""The runners of one hooked module, for as long as its weights stay the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .compiler import Compiler
from .errors import NeedsPyTorch, OptionError, ReferenceMemoryError, TrtCompileError, VerifyError
from .guards import Snapshot, require_inference, require_no_gradients
from .ranges import check_range
from .runner import Runner
from .signature import Call, read_call, read_signature

_WAY_OUT = "Set fallback=True to run this part in PyTorch and the rest in engines."


class Pool:
    def __init__(self, compiler: Compiler) -> None:
        self.runners: list[Runner] = []  # the most recently used comes first
        self.newly_failed: Call | None = None  # the call that has just turned out to have no engine
        self._compiler, self._options = compiler, compiler.options
        self._signature = read_signature(compiler.forward)
        self._snapshot: Snapshot | None = None
        self._harmless_training: tuple[bool, ...] = ()  # the modes that last passed the slow check
        self._failures: dict[Any, tuple[type[Exception], str]] = {}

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
            require_inference(self._compiler.module)
            self._harmless_training = training
        return read_call(self._signature, args, kwargs, self.snapshot.device, training)

    def _renew(self, arguments: Any) -> None:
        self.runners = []
        require_inference(self._compiler.module)  # these two spare a training loop a snapshot at every step
        require_no_gradients(arguments)
        old, self._snapshot = self._snapshot, Snapshot(self._compiler.module)
        same_structure = old is not None and old.structure == self._snapshot.structure
        # New weights may pass verification, but they do not make the same code exportable.
        self._failures = {
            key: failure
            for key, failure in self._failures.items()
            if same_structure and not issubclass(failure[0], VerifyError)
        }

    def runner(self, call: Call, set_up: bool = True) -> Runner:
        runner = next((runner for runner in self.runners if runner.serves(call)), None)
        if runner is None:
            runner = self._add(call, set_up)
        elif runner is not self.runners[0]:
            self.runners.remove(runner)
            self.runners.insert(0, runner)
        if set_up and runner.engine is None:
            self.set_up(runner)
        if set_up and runner.plan.provisional:
            try:
                self._compiler.confirm(runner, call)
            except ReferenceMemoryError:
                raise
            except VerifyError:  # a build on this input may repair the precision
                self.runners.remove(runner)
                runner.engine = None
                runner = self._add(call, set_up)
        return runner

    def set_up(self, runner: Runner) -> None:
        try:
            self._compiler.set_up(runner)
        except TrtCompileError:
            self.runners.remove(runner)
            raise

    def release(self) -> None:
        self._snapshot, self.runners, self._failures = None, [], {}

    def note_pytorch_call(self) -> None:
        """In training mode a norm may update its statistics without touching their version counters."""
        if self._snapshot and self._snapshot.training() and next(self._compiler.module.buffers(), None) is not None:
            self._snapshot.expire()

    def _add(self, call: Call, set_up: bool) -> Runner:
        if not self._options.is_part:  # whose first axis need not be the batch
            siblings = [runner for runner in self.runners if runner.family == call.family]
            check_range(call, self._options, {name for runner in siblings for name in runner.plan.conditions.batched()})
        if failure := self._failures.get((call.family, call.shapes)):
            raise failure[0](failure[1])
        backend = self._compiler.backend(call.family)
        with self._tried_once(call):
            runner = self._compiler.runner(call, self.snapshot, backend, set_up)
        self.runners.insert(0, runner)
        if len(self.runners) > self._options.max_engines:
            self.runners.pop()
            self._compiler.log.warn_once(
                f"More than max_engines={self._options.max_engines} engines are in use, so the least recently used "
                "is unloaded. dynamic_batchsize or input_profiles serve many shapes with one engine."
            )
        return runner

    @contextmanager
    def _tried_once(self, call: Call) -> Iterator[None]:
        try:
            yield
        except (OptionError, ReferenceMemoryError):
            raise
        except (NeedsPyTorch, TrtCompileError) as error:
            if isinstance(error, TrtCompileError) and self._options.fallback:
                self.newly_failed = call
            elif isinstance(error, TrtCompileError):
                error.args = (f"{error} {_WAY_OUT}",)
            self._failures[call.family, call.shapes] = type(error), str(error)
            raise
