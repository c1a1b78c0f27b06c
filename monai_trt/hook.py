"""The replacement forward(): the only place that chooses between an engine and PyTorch."""

import copy
import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn

from monai_trt.builder.loader import Loader
from monai_trt.cache.store import Store
from monai_trt.call.regroup import regroup
from monai_trt.call.signature import Call
from monai_trt.dispatch import parts
from monai_trt.dispatch.caches import Caches
from monai_trt.dispatch.constant import ConstantWindows
from monai_trt.dispatch.dispatcher import Answer
from monai_trt.dispatch.failures import ConstantInput, NewFailure, ToleranceUnreachable
from monai_trt.dispatch.training import Training
from monai_trt.errors import (
    ArgumentError,
    CacheError,
    CheckError,
    NeedsPyTorch,
    OptionError,
    ShapeError,
    TrtCompileError,
)
from monai_trt.export.checks import CheckedIndices
from monai_trt.guards.eligibility import require_plain_execution
from monai_trt.model.eager import is_bypassed
from monai_trt.model.members import EXTRA_HOOK_ATTRIBUTES, HOOK_ATTRIBUTE, own_forward, remove_hook, uncompiled_forward
from monai_trt.options import Options
from monai_trt.process.locks import Lock
from monai_trt.reporting import Log, Status
from monai_trt.runtime.engine import Engine
from monai_trt.runtime.overflow import OverflowWatch, overflow_warning
from monai_trt.torch_internals import REPLICATE, module_calling

_OF_THE_ORIGINAL = (
    "__code__",
    "__name__",
    "__qualname__",
    "code",
    "code_with_constants",
    "graph",
    "inlined_graph",
    "schema",
)


class Hook:
    """A module's `forward` and its `_trt_compiler`. A part is a submodule that is hooked since its parent failed."""

    # Told of each call that an engine answers, before forward()'s writes into its inputs are repeated.
    listeners: ClassVar[list[Callable[["Hook", Call], None]]] = []

    def __init__(self, module: nn.Module, base_path: str, options: Options, logger: Any = None) -> None:
        self.module, self.base_path, self.options = module, base_path, options
        self.displaced = {name: vars(module)[name] for name in ("forward", "orig_forward") if name in vars(module)}
        self._logger = logger
        self._start()

    def _start(self) -> None:
        self.original = self.displaced.get("forward") or own_forward(self.module)
        self._log = Log(self._logger, self.base_path)
        self._status = Status()
        reference = uncompiled_forward(self.module) or self.original
        self.loader = Loader(self.module, reference, self.options, Store(self.base_path), self._log, self._status)
        self._windows = ConstantWindows(self.loader)
        self._dispatcher = self._windows.dispatcher
        self._training = Training(self.module)
        self._caches = Caches(self.module, reference)
        self._overflow = OverflowWatch()
        self._lock = Lock()  # of the status, and never held for long
        self._attached = True

    def attach(self) -> None:
        """Makes this hook the module's forward()."""
        vars(self.module).update({HOOK_ATTRIBUTE: self, "forward": self})
        vars(self.module).update(zip(EXTRA_HOOK_ATTRIBUTES, (self.original, self.replicate, self.reduce), strict=True))

    def reduce(self, protocol: int) -> Any:
        """The module's `__reduce_ex__`. Without it, `copy.copy` would share this hook, which runs the original."""
        reduced = type(self.module).__reduce_ex__(self.module, protocol)
        if sys._getframe(1).f_code is not copy.copy.__code__:
            return reduced
        return self._hook_copy, (copy.copy(SimpleNamespace(__reduce_ex__=lambda _: reduced)),)

    def _hook_copy(self, module: nn.Module) -> nn.Module:
        """Gives a shallow copy a hook of its own."""
        if vars(module).get(HOOK_ATTRIBUTE) is self:
            remove_hook(module, is_root=False)
            Hook(module, self.base_path, self.options, self._logger).attach()
        return module

    def replicate(self) -> nn.Module:
        """Returns an unhooked copy for nn.DataParallel. A hooked one would run the original on the first GPU."""
        self._log.warn_once("PyTorch runs the copies that nn.DataParallel makes. Start one process for each GPU.")
        replica = getattr(type(self.module), REPLICATE)(self.module)
        remove_hook(replica, is_root=True)
        return replica

    def detach(self) -> None:
        """Frees the engines, and gives the module its own forward() back."""
        self._dispatcher.close()
        self._windows.clear()
        self._attached = False  # somebody may still hold the hook, or have wrapped it
        attributes = vars(self.module)
        del attributes[HOOK_ATTRIBUTE]
        for name in EXTRA_HOOK_ATTRIBUTES:
            attributes.pop(name, None)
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
        """Tracers take forward() for a function, and a TorchScript module asks it for its code."""
        if name not in _OF_THE_ORIGINAL:
            raise AttributeError(f"A hooked forward() has no {name}. To script the model, call uncompile(model) first.")
        return getattr(self.original, name)

    @property
    def engine(self) -> Engine | None:
        """The engine that was used last, or None if none is loaded."""
        return next((runner.engine for runner in self._dispatcher.loaded.runners), None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traced = torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing()
        if traced:
            return regroup(self.original(*args, **kwargs), self.options)
        if (caller := module_calling(sys._getframe(1))) is not self.module and self._is_forward_of(caller):
            return self._hook_copy(caller).forward(*args, **kwargs)  # it was copied in some other way
        if is_bypassed() or not self._attached:
            return self.original(*args, **kwargs)
        constant = None
        try:
            return regroup(self._run_engine(args, kwargs), self.options)
        except ConstantInput as cause:
            constant = cause.call, cause.snapshot
        except (NeedsPyTorch, TrtCompileError) as cause:
            failed, checked = self._leave_to_pytorch(cause), False
        except CheckError:  # PyTorch raises its own error, or answers if only the engine's rounding failed the check
            failed, checked = None, torch.cuda.is_initialized()
        if constant:
            with self._lock:
                self._status.constant_calls += 1
            return regroup(self._windows.pytorchs_answer(*constant), self.options)
        if failed:
            self._prepare_parts(failed)
            load_all(self.module)
        with self._lock:
            self._status.fallback_calls += 1
        with CheckedIndices() if checked else nullcontext():
            return regroup(self.original(*args, **kwargs), self.options)

    def _is_forward_of(self, module: Any) -> bool:
        return module is not None and vars(module).get("forward") is vars(module).get(HOOK_ATTRIBUTE) is self

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        """Computes a call in an engine, without forward()'s side effects. Raises NeedsPyTorch if none may."""
        require_plain_execution()
        if self._training.needs_pytorch():
            self._dispatcher.drop_trained_over()
            raise NeedsPyTorch("It is being trained. Calls under torch.no_grad() use an engine.")
        if self._caches.were_changed():
            self._dispatcher.drop(lambda plan: bool(plan.manifest.caches))
            self._dispatcher.comparisons.clear()  # a cache that was emptied may be filled from a file
        return self._windows.answer(args, kwargs)

    def _run_engine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, runner, tensors, _ = answer = self.answer(args, kwargs)
        if not self._caches.follow(runner, call):
            self._dispatcher.drop(lambda plan: plan is runner.plan)
            return self._run_engine(args, kwargs)
        for listener in self.listeners:
            listener(self, call)
        result = runner.finish(call, self._training.outputs_of(answer), self.module)
        manifest, status = runner.plan.manifest, self._status
        with runner.lock:
            self.loader.save_runtime_cache(runner)
        with self._lock:
            status.state, status.reason = "engine", None
            status.backend, status.precision = manifest.backend, manifest.precision
            status.engine_calls += 1
            if manifest.precision in ("fp16", "bf16") and self._overflow.submit(tensors[: len(manifest.outputs)]):
                self._warn_of_overflow()
        return result

    def _leave_to_pytorch(self, cause: NeedsPyTorch | TrtCompileError) -> Call | None:
        """Raises `cause` unless PyTorch may answer. Gives the call if the module's parts should now have their turn."""
        self._status.reason = str(cause)
        if isinstance(cause, OptionError) or not (self.options.fallback or isinstance(cause, NeedsPyTorch)):
            raise cause
        self._status.state = "fallback"
        topic = type(cause) if isinstance(cause, CacheError | ShapeError | ToleranceUnreachable) else None
        self._log.warn_once(f"PyTorch runs {type(self.module).__name__}. {cause}", topic)
        if isinstance(cause, ArgumentError | CacheError):
            self._hook_parts()
        return cause.call if isinstance(cause, NewFailure) and self._hook_parts() else None

    def _prepare_parts(self, call: Call) -> None:
        hooks = {name: hook for name, hook in hooks_under(self.module).items() if hook is not self}
        prepare_all(parts.find_calls(self.module, call, hooks))

    def _hook_parts(self) -> bool:
        options = replace(self.options, input_names=None, output_names=(), output_lists=(), input_profiles=(), hoist=())
        options = replace(options, is_part=True, fallback=True)
        found = {f"{self.base_path}.{name}": part for name, part in parts.parts_of(self.module)}
        for path, part in found.items():
            if HOOK_ATTRIBUTE not in vars(part) and (options.build or Store(path).is_in_use()):
                Hook(part, path, options, self._logger).attach()
        return bool(found)

    def _warn_of_overflow(self) -> None:
        self._log.warn_once(overflow_warning(self._status.precision))

    def prepare(self, call: Call) -> None:
        """Makes sure of a plan for the call, and leaves no engine in memory."""
        with call.autocast(), torch.no_grad():
            try:
                return self._dispatcher.prepare(*call.arguments(call.given))
            except (NeedsPyTorch, TrtCompileError) as cause:
                failed = self._leave_to_pytorch(cause)
            if failed:
                self._prepare_parts(failed)

    def load_prepared(self) -> None:
        """Loads the plans that `prepare` found and those that `unload` set aside."""
        try:
            self._dispatcher.load_prepared()
        except TrtCompileError as cause:
            self._leave_to_pytorch(cause)
        if self._status.state == "pending" and self.engine:
            self._status.state = "engine"

    def unload(self) -> None:
        """Frees the engines, and remembers their plans for `load_prepared`."""
        self._dispatcher.unload()
        self._windows.clear()

    def release(self) -> None:
        """Frees the engines, and forgets their plans and earlier failures."""
        self._dispatcher.release()
        self._windows.clear()

    def status(self, name: str) -> Status:
        """Returns a copy of the status, under this name."""
        with self._lock:
            if self._overflow.collect():
                self._warn_of_overflow()
            return replace(self._status, name=name, plans=list(self._status.plans))


def hooks_under(model: nn.Module) -> dict[str, Hook]:
    """Returns the hooks of `model` and its submodules, by their dotted names."""
    hooks = {name: vars(module).get(HOOK_ATTRIBUTE) for name, module in model.named_modules()}
    return {name: hook for name, hook in hooks.items() if isinstance(hook, Hook)}


def prepare_all(calls: list[tuple[Hook, Call]]) -> None:
    """Has each hook prepare its call, and empties the list."""
    while calls:
        hook, call = calls.pop(0)  # which frees each call's inputs in turn
        hook.prepare(call)


def load_all(model: nn.Module) -> None:
    """Loads the prepared plans of every hook under `model`."""
    for hook in hooks_under(model).values():
        hook.load_prepared()
