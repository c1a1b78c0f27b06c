"""The replacement forward(): the only place that chooses between an engine and PyTorch."""

import logging
import threading
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from . import discovery
from .backends import Engine
from .cache.store import Store
from .compiler import Compiler
from .contents import HOOK_ATTRIBUTE
from .eager import is_bypassed
from .errors import (
    ArgumentError,
    NeedsPyTorch,
    OptionError,
    ReferenceMemoryError,
    RunError,
    ShapeError,
    TrtCompileError,
)
from .guards import Snapshot, require_inference, require_plain_inputs
from .log import Log
from .options import Options
from .overflow import OverflowWatch
from .ranges import check_range
from .regroup import regroup
from .runner import Runner
from .signature import Call, read_call, read_signature

_WAY_OUT = "Set fallback=True to run this part in PyTorch and the rest in engines."


@dataclass(frozen=True)
class Status:
    """What one hooked module, or one part of it, has done in this process."""

    name: str = ""
    state: str = "pending"
    backend: str | None = None
    precision: str | None = None
    builds: int = 0
    loads: int = 0
    engine_calls: int = 0
    fallback_calls: int = 0
    reason: str | None = None
    error: float | None = None
    plans: list[str] | None = None


class Hook:
    def __init__(
        self, module: nn.Module, base_path: str, options: Options, logger: Any = None, is_part: bool = False
    ) -> None:
        self.module, self.base_path, self.options, self.is_part = module, base_path, options, is_part
        self.original = module.forward
        self.displaced = {name: vars(module)[name] for name in ("forward", "orig_forward") if name in vars(module)}
        self._logger = logger
        self._start()

    def _start(self) -> None:
        self._log = Log(self._logger, self.base_path)
        self._signature = read_signature(self.original)
        self._compiler = Compiler(self.module, self.original, self.options, Store(self.base_path), self._log)
        self._lock = threading.RLock()
        self._snapshot: Snapshot | None = None
        self._runners: list[Runner] = []  # the most recently used comes first
        self._failures: dict[Any, tuple[type[Exception], str]] = {}
        self._overflow = OverflowWatch()
        self._state, self._reason = "pending", None
        self._engine_calls = self._fallback_calls = 0
        self._plans: dict[str, None] = {}
        self._ran: tuple[str | None, str | None] = None, None
        self._error: float | None = None

    def attach(self) -> None:
        vars(self.module).update({HOOK_ATTRIBUTE: self, "forward": self, "orig_forward": self.original})

    def detach(self) -> None:
        self.release()
        attributes = vars(self.module)
        del attributes[HOOK_ATTRIBUTE]
        attributes.pop("orig_forward", None)
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes.update(self.displaced)
        self._detached = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle of a hooked module is hooked too, and finds its engines in the cache."""
        logger = self._logger if isinstance(self._logger, logging.Logger) else None
        kept = {name: getattr(self, name) for name in ("module", "base_path", "is_part", "displaced")}
        return kept | {"options": asdict(self.options), "_logger": logger, "kind": type(self.module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, options=Options(**state["options"]))
        self.original = self.displaced.get("forward") or vars(self).pop("kind").forward.__get__(self.module)
        self._start()

    @property
    def __wrapped__(self) -> Any:
        """Lets `inspect.signature(model.forward)` show the model's own."""
        return self.original

    @property
    def engine(self) -> Engine | None:
        return self._runners[0].engine if self._runners else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_bypassed() or vars(self).get("_detached"):
            return self.original(*args, **kwargs)
        if not torch.jit.is_tracing():
            with self._lock:
                try:
                    return regroup(self._run_engine(args, kwargs), self.options)
                except (NeedsPyTorch, TrtCompileError) as cause:
                    self._fall_back(cause)
                    self._fallback_calls += 1
        return regroup(self.original(*args, **kwargs), self.options)

    def _run_engine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, snapshot = self._read(args, kwargs)
        require_plain_inputs(call.leaves)
        runner = self._runner(call, snapshot, set_up=True)
        tensors = runner.compute(call)
        if runner.plan.precision in ("fp16", "bf16") and self._overflow.submit(tensors):
            self._warn_of_overflow()
        self._compiler.save_kernels(runner)
        result = runner.finish(call, tensors, snapshot.parameters)
        self._state, self._reason = "engine", None
        self._engine_calls += 1
        return result

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Snapshot]:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_current():
            self.release()
            require_inference(self.module)  # first, as it is cheaper than a snapshot at each training step
            snapshot = self._snapshot = Snapshot(self.module)
        training = snapshot.training()
        if training or snapshot.has_hooks():
            require_inference(self.module)
        return read_call(self._signature, args, kwargs, snapshot.device, training), snapshot

    def _runner(self, call: Call, snapshot: Snapshot, set_up: bool) -> Runner:
        runner = next((runner for runner in self._runners if runner.serves(call)), None)
        if runner is None:
            runner = self._new_runner(call, snapshot, set_up)
        elif runner is not self._runners[0]:
            self._runners.remove(runner)
            self._runners.insert(0, runner)
        if set_up and (runner.engine is None or runner.plan.provisional):
            self._complete(runner, call)
        return runner

    def _new_runner(self, call: Call, snapshot: Snapshot, set_up: bool) -> Runner:
        batched = {name for r in self._runners if r.family == call.family for name in r.plan.conditions.batched()}
        if not self.is_part:  # a part's first dimension need not be the batch
            check_range(call, self.options, batched)
        if failure := self._failures.get((call.family, call.shapes)):
            raise failure[0](failure[1])
        self._compiler.backend(call)  # no part would fare better without one
        try:
            runner = self._compiler.runner(call, snapshot, set_up)
        except (NeedsPyTorch, TrtCompileError) as error:
            self._remember(call, error, set_up)
            raise
        self._runners.insert(0, runner)
        self._note(runner)
        if len(self._runners) > self.options.max_engines:
            self._runners.pop()
            self._log.warn_once(
                f"More than max_engines={self.options.max_engines} engines are in use, so the least recently used "
                "is unloaded. dynamic_batchsize or input_profiles serve many shapes with one engine."
            )
        return runner

    def _complete(self, runner: Runner, call: Call) -> None:
        """Sets up a prepared runner, and repeats a provisional check."""
        try:
            if runner.engine is None:
                self._compiler.set_up(runner)
            if runner.plan.provisional:
                self._compiler.confirm(runner, call)
                self._note(runner)
        except TrtCompileError as error:
            self._runners.remove(runner)
            if not isinstance(error, RunError):
                self._remember(call, error, set_up=True)
            raise

    def _remember(self, call: Call, error: Exception, set_up: bool) -> None:
        """A failure is tried once. With `fallback`, the module's children then get their turn."""
        if isinstance(error, OptionError | ReferenceMemoryError | ShapeError):
            return
        if isinstance(error, TrtCompileError) and not self.options.fallback:
            error.args = (f"{error} {_WAY_OUT}",)
        self._failures[call.family, call.shapes] = type(error), str(error)
        if isinstance(error, TrtCompileError) and self.options.fallback and self._hook_parts():
            build_all(discovery.find_calls(self.module, call, hooks_under(self.module, self)))
            if set_up:
                set_up_all(self.module)

    def _hook_parts(self) -> bool:
        options = replace(self.options, input_names=None, output_names=(), output_lists=(), input_profiles=(), hoist=())
        parts = list(discovery.parts_of(self.module))
        for name, part in parts:
            if HOOK_ATTRIBUTE not in vars(part):
                Hook(part, f"{self.base_path}.{name}", options, self._logger, is_part=True).attach()
        return bool(parts)

    def _fall_back(self, cause: Exception) -> None:
        """Raises `cause` unless PyTorch may answer."""
        self._reason = str(cause)
        if isinstance(cause, OptionError) or not (self.options.fallback or isinstance(cause, NeedsPyTorch)):
            raise cause
        self._state = "fallback"
        if self._snapshot is not None and isinstance(cause, NeedsPyTorch) and self._snapshot.training():
            self._snapshot.expire()  # norms update their statistics without touching a version counter
        if isinstance(cause, ArgumentError):
            self._hook_parts()
        self._log.warn_once(
            f"PyTorch runs {type(self.module).__name__}. {cause}",
            topic=ShapeError if isinstance(cause, ShapeError) else None,
        )

    def _note(self, runner: Runner) -> None:
        self._ran = runner.plan.backend, runner.plan.precision
        if runner.plan.error is not None:
            self._error = max(self._error or 0.0, runner.plan.error)
        if runner.entry:
            self._plans[str(runner.entry.path)] = None

    def _warn_of_overflow(self) -> None:
        self._log.warn_once(
            "An engine returned NaN or infinite values. Unless PyTorch does too for that input, "
            f"it overflowed {self._ran[1]}: set precision='tf32' or 'fp32'."
        )

    def build(self, call: Call) -> None:
        """Makes sure of a plan for the call, and leaves no engine in memory."""
        with self._lock, call.autocast():
            try:
                args, kwargs = call.arguments(call.given)
                self._runner(*self._read(args, kwargs), set_up=False)
            except (NeedsPyTorch, TrtCompileError) as cause:
                self._fall_back(cause)

    def set_up(self) -> None:
        with self._lock:
            for runner in list(self._runners):
                try:
                    if runner.engine is None:
                        self._compiler.set_up(runner)
                        self._compiler.save_kernels(runner)
                    self._state = "engine"
                except TrtCompileError as cause:
                    self._runners.remove(runner)
                    self._fall_back(cause)

    def unload(self) -> None:
        """Frees the engines that can be set up again from their files."""
        with self._lock:
            for runner in self._runners:
                if runner.entry:
                    runner.engine = None

    def release(self) -> None:
        with self._lock:
            self._snapshot, self._runners, self._failures = None, [], {}

    def status(self, name: str) -> Status:
        with self._lock:
            if self._overflow.collect():
                self._warn_of_overflow()
            counts = self._compiler.builds, self._compiler.loads, self._engine_calls, self._fallback_calls
            return Status(name, self._state, *self._ran, *counts, self._reason, self._error, list(self._plans))


def hooks_under(model: nn.Module, besides: Hook | None = None) -> dict[str, Hook]:
    hooks = {name: vars(module).get(HOOK_ATTRIBUTE) for name, module in model.named_modules()}
    return {name: hook for name, hook in hooks.items() if isinstance(hook, Hook) and hook is not besides}


def build_all(calls: list[tuple[Hook, Call]]) -> None:
    while calls:
        hook, call = calls.pop(0)  # which frees each call's inputs in turn
        hook.build(call)


def set_up_all(model: nn.Module) -> None:
    for hook in hooks_under(model).values():
        hook.set_up()
