"""All that we use of torch's private interface, so that a new release of torch needs a look at one file."""

import copy
import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from enum import Enum
from functools import cache, partial
from operator import attrgetter
from types import FrameType, FunctionType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from torch import fx, nn
from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
from torch._dispatch.python import no_python_dispatcher
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_CLASSES
from torch.utils._pytree import tree_leaves as _tree_leaves
from torch.utils._pytree import tree_map, tree_map_only

__all__ = [
    "PYTREE_CLASSES",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "TorchDispatchMode",
    "python_dispatcher",
    "tree_map",
    "tree_map_only",
]

Dropout, RunningNorm = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase

# Attributes of every module.
PARAMETERS, BUFFERS, CHILDREN = REGISTRIES = ("_parameters", "_buffers", "_modules")
POST_HOOKS, PRE_HOOKS = FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
COMPILED_CALL = "_compiled_call_impl"
REPLICATE = "_replicate_for_data_parallel"
GLOBAL_FORWARD_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)

version_of = attrgetter("_version")

COMPILER_PACKAGE = "torch._dynamo."


class Internal(Enum):
    """What we replace or watch for a while. Its module is imported on first use, as some take seconds."""

    CALL_MODULE = "torch.nn:Module._call_impl"
    CHOOSE_CONVOLUTION = "torch._C:_select_conv_backend"
    CHOOSE_CONVOLUTION_FORMAT = "torch._C:_conv_determine_backend_memory_format"
    COMPILER_FOR_STANCE = "torch._dynamo.eval_frame:_callback_from_stance"
    COMPILE_LOCK = "torch._dynamo.convert_frame:compile_lock"
    COMPILING_FLAG = "torch.compiler:_is_compiling_flag"
    CONVERT_MODULE = "torch.nn:Module._apply"
    DESCRIBE_TENSOR = "torch.fx.experimental.proxy_tensor:_extract_tensor_metadata"
    DISABLE_BACKENDS = "torch.export._trace:_ignore_backend_decomps"
    EXPORTING_FLAG = "torch.compiler:_is_exporting_flag"
    FAKE_DISPATCH = "torch._subclasses.fake_tensor:FakeTensorMode.dispatch"
    FIND_TRANSLATION = "torch.onnx._internal.exporter._dispatching:dispatch"
    FLOOR_DIVIDE = "torch._meta_registrations:div_rtn"
    FX_PATCH_METHOD = "torch.fx._symbolic_trace:_Patcher.patch_method"
    FX_TRACE = "torch.fx:Tracer.trace"
    FX_TRACING_FLAG = "torch.fx._symbolic_trace:_is_fx_tracing_flag"
    LIST_COMPOSITES = "torch._export.utils:_materialize_cpp_cia_ops"
    MARK_AS_EXPORTING = "torch.export._trace:_compiling_state_context"
    MATCH_TRANSLATION = "torch.onnx._internal.exporter._dispatching:get_matching_overload"
    MUTE_SET_RNG_STATE = "torch._functorch.aot_autograd:patch"
    OVERRIDE_BUILTINS = "torch.export._trace:_override_builtin_ops"
    PRE_DISPATCH_MODES = "torch._ops:mode_stack_state_for_pre_dispatch"
    RESIZE_LINEARLY = "torch._decomp.decompositions:_upsample_linear"
    RESIZE_TO_NEAREST = "torch._decomp.decompositions:_upsample_nearest"
    STACK_TRACE = "torch.utils._traceback:CapturedTraceback.summary"
    TRANSLATE_NODE = "torch.onnx._internal.exporter._core:_handle_call_function_node_with_lowering"
    USES_CUDNN = "torch._C:_get_cudnn_enabled"
    USES_ONEDNN = "torch._C:_get_mkldnn_enabled"
    WATCH_BUFFERS = "torch.nn.modules.module:register_module_buffer_registration_hook"

    def place(self) -> tuple[Any, str]:
        """Its module or class, and its name there."""
        module, _, path = self.value.partition(":")
        owner, _, name = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}"), name

    def get(self) -> Any:
        """Its present value. Raises AttributeError or ImportError if this release of torch has none."""
        return getattr(*self.place())

    def exists(self) -> bool:
        """For one that we can do without. If it is missing from a release that should have it, a warning says so."""
        try:
            self.get()
        except (AttributeError, ImportError):
            if self.is_expected():
                _warn_of_missing(self)
            return False
        return True

    def is_expected(self) -> bool:
        """Whether the installed release of torch should have it."""
        return self not in _DROPPED_IN or Version(torch.__version__).release < _DROPPED_IN[self]


# The first release without it, which has no need of our replacement either.
_DROPPED_IN = {Internal.MATCH_TRANSLATION: (2, 11), Internal.FX_TRACING_FLAG: (2, 14)}


@cache
def _warn_of_missing(internal: Internal) -> None:
    logging.getLogger("monai_trt").warning(
        f"torch {torch.__version__} has no {internal.value}, so a build may be slower or disturb other threads. "
        "Upgrade monai-trt, or install an earlier torch."
    )


# What waits for all of a GPU's streams. The public functions look these up on each call.
DEVICE_WIDE_CALLS = [(torch._C, "_accelerator_synchronizeDevice"), (torch._C, "_accelerator_emptyCache")]
if torch.backends.cuda.is_built():
    DEVICE_WIDE_CALLS += [(torch._C, "_cuda_synchronize"), (torch._C, "_cuda_emptyCache")]


_LEAVES = frozenset({torch.Tensor, nn.Parameter, FakeTensor, torch.SymInt, NoneType, bool, int, float, str})


def tree_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """As torch's own, which makes six calls for each leaf. A trace asks several times for each operator."""
    if is_leaf or (kind := type(tree)) not in (tuple, list, dict):
        return _tree_leaves(tree, is_leaf)
    leaves = []
    for item in tree.values() if kind is dict else tree:
        leaves += [item] if type(item) in _LEAVES else tree_leaves(item)
    return leaves


def module_calling(frame: FrameType) -> Any:
    """The module whose forward() this frame calls, if it is torch's own. Else None."""
    return frame.f_locals.get("self") if frame.f_globals is vars(nn.modules.module) else None


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module inside, if this is what torch.compile() makes of one."""
    return vars(module).get(CHILDREN, {}).get("_orig_mod") if "dynamo_ctx" in vars(module) else None


class Script(NamedTuple):
    """The module in C++ behind a TorchScript module."""

    compiled: Any

    @classmethod
    def of(cls, module: Any) -> "Script":
        return cls(module._c)

    @staticmethod
    def without_plumbing(attributes: dict[str, Any]) -> dict[str, Any]:
        """Of those that the module has in Python."""
        plumbing = "_c", "_concrete_type", "_initializing", "_actual_script_module", "_methods"
        return {
            name: value
            for name, value in attributes.items()
            if name not in plumbing and not isinstance(value, torch.ScriptMethod)
        }

    def module(self) -> nn.Module:
        return torch.jit._recursive.wrap_cpp_module(self.compiled)

    def attributes(self) -> list[str]:
        """The names of all but its children."""
        return sorted(torch._C.ConcreteModuleType.from_jit_type(self.compiled._type()).get_attributes())  # type: ignore[attr-defined]

    def get(self, name: str) -> Any:
        return self.compiled.getattr(name)

    def methods(self) -> dict[str, Any]:
        return {name: self.compiled._get_method(name) for name in self.compiled._method_names()}

    def run(self, name: str, *args: Any) -> Any:
        """Runs a copy of a method. The method itself keeps a profile of its tensors, and fused kernels for them."""
        function = torch._C._create_function_from_graph(name, self.methods()[name].inlined_graph)
        with torch.jit.optimized_execution(False):
            return function(self.compiled, *args)


def layout_guard(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    """Returns a quick test, in C++, that distinct tensors still have their shapes, strides and dtypes.

    It also fails for other reasons, as after a change of `requires_grad`, of autocast or of the inference mode.
    """
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return partial(guards.check, *tensors)


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, fake ones too."""
    with torch._C.DisableTorchFunction():  # each of our modes would look at both questions
        return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def new_fake(mode: Any, shape: Any, stride: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns a fake tensor, as the result of an operator that `mode` is dispatching."""
    with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
        return FakeTensor(mode, torch.empty_strided(shape, stride, dtype=dtype, device="meta"), device)


def fake_view(mode: Any, operator: Any, args: Any, kwargs: Any) -> torch.Tensor:
    """Returns a view of a fake tensor of fixed sizes, from the kernel that real tensors have too."""
    with in_kernel_invocation_manager(mode), no_python_dispatcher():
        return FakeTensor(mode, operator(*args, **kwargs), args[0].fake_device)


def make_real(fake: torch.Tensor, real: torch.Tensor) -> None:
    """In place. torch.utils.swap_tensors does the same, but refuses a tensor that has a weak reference."""
    torch._C._swap_tensor_impl(fake, real)
    fake.__class__, real.__class__ = real.__class__, fake.__class__
    fake.__dict__, real.__dict__ = real.__dict__, fake.__dict__


def schema_of(operator: Any) -> Any:
    return getattr(operator, "_schema", None)


def written_by(operator: Any, arguments: dict[str, Any]) -> list[Any]:
    """The values of the arguments that it writes into. A batch norm's schema does not own up to its statistics."""
    names = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
    names += ["running_mean", "running_var"] * bool(arguments.get("training"))
    return tree_leaves([arguments.get(name) for name in names])


def symbol_of(size: torch.SymInt) -> Any:
    """As it was made, before the trace replaced it with what it must equal."""
    return size.node._expr


def empty_subclass(kind: Any) -> Any:
    return torch.Tensor._make_subclass(kind, _NO_DATA)


_NO_DATA = torch.empty(0)


@contextmanager
def without_modes() -> Iterator[None]:
    """Real tensors work within it, in the middle of a trace."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def is_transformed() -> bool:
    """Whether vmap, forward differentiation or a dispatch mode watches this thread's operations."""
    differentiated = torch.autograd.forward_ad._current_level >= 0
    return differentiated or torch._C._are_functorch_transforms_active() or bool(torch._C._len_torch_dispatch_stack())


def has_function_modes() -> bool:
    """Whether a mode may change what torch's functions do on this thread, other than choose their device."""
    return bool(torch._C._len_torch_function_stack()) and any(
        not isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack()
    )


def setting_of(name: str) -> bool | int | str | None:
    """What the C function of this name answers, if it tells a setting. The state of autocast is part of a call."""
    with suppress(Exception):
        if name.startswith(("get_", "is_", "_get_", "_is_")) and "autocast" not in name:
            return value if type(value := getattr(torch._C, name)()) in (bool, int, str) else None
    return None


def are_saved_tensors_hooked() -> bool:
    """As they are inside torch.utils.checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, cuBLAS and cuDNN raise a plain RuntimeError, which only its text tells from others."""
    texts = "can't allocate memory", "std::bad_alloc", "_ALLOC_FAILED", "_ALLOCATION_FAILED"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in texts)


def sizes_may_be_one() -> AbstractContextManager[Any]:
    """Without this setting, an export takes for granted that a dynamic size is never 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def fused_attention(
    library: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, is_causal: bool
) -> torch.Tensor:
    """Attention in the "cudnn" or "flash" kernel. Torch's public way to choose one changes all threads' choice."""
    if library == "cudnn":
        return torch._scaled_dot_product_cudnn_attention(query, key, value, None, False, 0.0, is_causal, scale=scale)[0]
    return torch._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]


def is_missing_translation(error: BaseException) -> bool:
    from torch.onnx._internal.exporter._errors import DispatchError

    return isinstance(error, DispatchError)


def with_globals(function: Any, **names: Any) -> Any:
    """A copy, without decorators, that reads and assigns global variables of its own."""
    function = inspect.unwrap(function)
    return FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__, function.__closure__
    )


class Exporter:
    """The steps of torch.onnx.export, one by one. `translations` come before torch's own."""

    def __init__(self, opset: int, translations: Mapping[Any, Any]) -> None:
        from torch.onnx._internal.exporter import _constants, _core

        self._core, self._opset = _core, opset
        self._registry = copy.copy(_registry(max(opset, _constants.TORCHLIB_OPSET)))
        self._registry.functions = {name: list(overloads) for name, overloads in self._registry.functions.items()}
        for operator, translation in translations.items():
            self._registry.register_op(operator, translation)

    def has_translation(self, operator: Any) -> bool:
        """Whether an operator is translated as it is, and not decomposed first."""
        return self._registry.is_registered(operator)

    def decomposed(self, program: torch.export.ExportedProgram) -> Any:
        """Returns the program, traced again without mutations, in the operators that have a translation."""
        return self._core._prepare_exported_program_for_export(program, registry=self._registry)

    def with_graph(self, program: torch.export.ExportedProgram, graph: fx.Graph) -> Any:
        """Returns a copy of the program with a graph that needs no decomposing. It adds casts to that graph."""
        from torch.onnx._internal.fx.passes import type_promotion

        module: Any = nn.Module()  # a GraphModule would write and compile its code
        module.graph, table = graph, type_promotion.TypePromotionTable()
        promoter = type_promotion._TypePromotionInterpreter(module, table)
        promoter.env = {node: node.meta.get("val") for node in graph.nodes}
        mode: Any = torch._guards.detect_fake_mode(list(promoter.env.values()))
        with mode, python_dispatcher(), fx.traceback.preserve_node_meta():
            for node in list(graph.nodes):
                if rule := type_promotion.get_type_promotion_rule(node, table):
                    with promoter._set_current_node(node):
                        promoter._maybe_promote_node(node, rule)
        results = zip(program.graph_signature.output_specs, tree_leaves(graph.output_node().args), strict=True)
        outputs = [replace(spec, arg=replace(spec.arg, name=node.name)) for spec, node in results]
        program = copy.copy(program)
        program._graph_module = module
        program._graph_signature = replace(program.graph_signature, output_specs=outputs)
        return program

    def translated(self, program: Any) -> Any:
        """Returns the ONNX model for what `decomposed` or `with_graph` gave."""
        model = self._core._exported_program_to_onnx_program(program, registry=self._registry).model
        return self._core.onnxscript_apis.convert_version(model, self._opset)


@cache
def _registry(opset: int) -> Any:
    """The usual way parses the source and the annotations of every translation, of which a graph needs a few."""
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401 (ops fills the list)
    from torch.onnx._internal.exporter._registration import OnnxDecompMeta, ONNXRegistry

    listed = [
        SimpleNamespace(qualified_name=name, function=function, is_complex=is_complex)
        for name, entry in registration.default_registry.items()
        if not name.startswith("internal::")
        for is_complex, functions in ((False, entry.overloads), (True, entry.complex))
        for function in functions
    ]
    source = SimpleNamespace(get_torchlib_ops=lambda: listed)
    entry_for = partial(OnnxDecompMeta, skip_signature_inference=not Internal.MATCH_TRANSLATION.is_expected())
    make = with_globals(ONNXRegistry.from_torchlib, onnxscript_apis=source, OnnxDecompMeta=entry_for)
    return make(ONNXRegistry, opset)


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)
