"""The replacement forward(): the only place that chooses between an engine and PyTorch."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from . import discovery
from .backends import Engine
from .cache.store import Store
from .compiler import Compiler
from .contents import HOOK_ATTRIBUTE
from .eager import is_bypassed
from .errors import ArgumentError, NeedsPyTorch, OptionError, ShapeError, TrtCompileError
from .guards import require_plain_execution, require_plain_inputs
from .log import Log
from .options import Options
from .overflow import OverflowWatch
from .pool import Pool
from .regroup import regroup
from .runner import Runner
from .signature import Call
from .tally import Status


class Hook:
    """It is the module's `forward` and its `_trt_compiler`. A part is a hook that a failed parent placed."""

    def __init__(self, module: nn.Module, base_path: str, options: Options, logger: Any = None) -> None:
        self.module, self.base_path, self.options = module, base_path, options
        self.displaced = {name: vars(module)[name] for name in ("forward", "orig_forward") if name in vars(module)}
        self._logger = logger
        self._start()

    def _start(self) -> None:
        self.original = self.displaced.get("forward") or type(self.module).forward.__get__(self.module)
        self._log = Log(self._logger, self.base_path)
        self._tally = Status()
        self._compiler = Compiler(
            self.module, self.original, self.options, Store(self.base_path), self._log, self._tally
        )
        self._pool = Pool(self._compiler)
        self._overflow = OverflowWatch()
        self._lock = threading.RLock()
        self._attached = True

    def attach(self) -> None:
        vars(self.module).update({HOOK_ATTRIBUTE: self, "forward": self, "orig_forward": self.original})

    def detach(self) -> None:
        self.release()
        self._attached = False  # somebody may still hold the hook, or have wrapped it
        attributes = vars(self.module)
        del attributes[HOOK_ATTRIBUTE]
        attributes.pop("orig_forward", None)
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes.update(self.displaced)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle of a hooked module is hooked too, and finds its engines in the cache."""
        logger = self._logger if isinstance(self._logger, logging.Logger) else None
        kept = {name: getattr(self, name) for name in ("module", "base_path", "displaced")}
        return kept | {"options": asdict(self.options), "_logger": logger}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, options=Options(**state["options"]))
        self._start()

    @property
    def __wrapped__(self) -> Any:
        """Lets `inspect.signature(model.forward)` show the model's own."""
        return self.original

    def __getattr__(self, name: str) -> Any:
        """Tracers take forward() for a function."""
        if name not in ("__code__", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    @property
    def engine(self) -> Engine | None:
        return self._pool.runners[0].engine if self._pool.runners else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traced = torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing()
        if not traced:
            if is_bypassed() or not self._attached:
                return self.original(*args, **kwargs)
            with self._lock:
                with self._falling_back(set_up=True):
                    return regroup(self._run_engine(args, kwargs), self.options)
                self._tally.fallback_calls += 1
                self._pool.note_pytorch_call()
        return regroup(self.original(*args, **kwargs), self.options)

    def select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Runner]:
        """All that is checked before an engine runs."""
        require_plain_execution()
        call = self._pool.read(args, kwargs)
        require_plain_inputs(call.leaves)
        return call, self._pool.runner(call)

    def _run_engine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, runner = self.select(args, kwargs)
        tensors = runner.compute(call)
        if runner.plan.precision in ("fp16", "bf16") and self._overflow.submit(tensors):
            self._warn_of_overflow()
        self._compiler.save_kernels(runner)
        result = runner.finish(call, tensors, self._pool.snapshot.parameters)
        self._tally.state, self._tally.reason = "engine", None
        self._tally.engine_calls += 1
        return result

    @contextmanager
    def _falling_back(self, set_up: bool) -> Iterator[None]:
        """Swallows a failure if PyTorch may answer instead, and then gives the module's children their turn."""
        try:
            yield
            return
        except (NeedsPyTorch, TrtCompileError) as cause:
            self._tally.reason = str(cause)
            if isinstance(cause, OptionError) or not (self.options.fallback or isinstance(cause, NeedsPyTorch)):
                raise
            self._tally.state = "fallback"
            topic = ShapeError if isinstance(cause, ShapeError) else None
            self._log.warn_once(f"PyTorch runs {type(self.module).__name__}. {cause}", topic)
            if isinstance(cause, ArgumentError):
                self._hook_parts()
        failed, self._pool.newly_failed = self._pool.newly_failed, None
        if failed and self._hook_parts():
            parts = {name: hook for name, hook in hooks_under(self.module).items() if hook is not self}
            build_all(discovery.find_calls(self.module, failed, parts))
            if set_up:
                set_up_all(self.module)

    def _hook_parts(self) -> bool:
        options = replace(self.options, input_names=None, output_names=(), output_lists=(), input_profiles=(), hoist=())
        options = replace(options, is_part=True)
        parts = list(discovery.parts_of(self.module))
        for name, part in parts:
            if HOOK_ATTRIBUTE not in vars(part):
                Hook(part, f"{self.base_path}.{name}", options, self._logger).attach()
        return bool(parts)

    def _warn_of_overflow(self) -> None:
        self._log.warn_once(
            "An engine returned non-finite values (NaN or infinity). Unless PyTorch does too for that input, "
            f"it overflowed {self._tally.precision}: set precision='tf32' or 'fp32'."
        )

    def build(self, call: Call) -> None:
        """Makes sure of a plan for the call, and leaves no engine in memory."""
        with self._lock, self._falling_back(set_up=False), call.autocast(), torch.no_grad():
            self._pool.runner(self._pool.read(*call.arguments(call.given)), set_up=False)

    def set_up(self) -> None:
        with self._lock:
            for runner in [runner for runner in self._pool.runners if runner.engine is None]:
                with self._falling_back(set_up=False):
                    self._pool.set_up(runner)
                    self._compiler.save_kernels(runner)
                    self._tally.state = "engine" if self._tally.state == "pending" else self._tally.state

    def unload(self) -> None:
        """Frees the engines that can be set up again from their files."""
        with self._lock:
            for runner in self._pool.runners:
                if runner.entry:
                    runner.engine = None

    def release(self) -> None:
        with self._lock:
            self._pool.release()

    def status(self, name: str) -> Status:
        with self._lock:
            if self._overflow.collect():
                self._warn_of_overflow()
            return replace(self._tally, name=name, plans=list(self._tally.plans))


def hooks_under(model: nn.Module) -> dict[str, Hook]:
    hooks = {name: vars(module).get(HOOK_ATTRIBUTE) for name, module in model.named_modules()}
    return {name: hook for name, hook in hooks.items() if isinstance(hook, Hook)}


def build_all(calls: list[tuple[Hook, Call]]) -> None:
    while calls:
        hook, call = calls.pop(0)  # which frees each call's inputs in turn
        hook.build(call)


def set_up_all(model: nn.Module) -> None:
    for hook in hooks_under(model).values():
        hook.set_up()
