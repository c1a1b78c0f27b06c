"""All that we use of torch's private interface, so that a new release of torch needs a look at one file."""

from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

Dropout, RunningNorm = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase

# Attributes of every module.
PARAMETERS, BUFFERS, CHILDREN = REGISTRIES = ("_parameters", "_buffers", "_modules")
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
COMPILED_CALL = "_compiled_call_impl"
GLOBAL_FORWARD_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)

version_of = attrgetter("_version")


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of one storage, fake ones too."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def schema_of(operator: Any) -> Any:
    return getattr(operator, "_schema", None)


def symbol_of(size: torch.SymInt) -> Any:
    """As it was made, before the trace replaced it with what it must equal."""
    return size.node._expr


def empty_subclass(kind: Any) -> Any:
    return torch.Tensor._make_subclass(kind, _NO_DATA)


_NO_DATA = torch.empty(0)


def is_transformed() -> bool:
    """Whether vmap, forward differentiation or a dispatch mode watches this thread's operations."""
    differentiated = torch.autograd.forward_ad._current_level >= 0
    return differentiated or torch._C._are_functorch_transforms_active() or bool(torch._C._len_torch_dispatch_stack())


def is_out_of_memory(error: BaseException) -> bool:
    """The allocator for the CPU raises a plain RuntimeError, which only its text tells from others."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def sizes_may_be_one() -> AbstractContextManager[Any]:
    """Without this setting, an export takes for granted that a dynamic size is never 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def is_missing_translation(error: BaseException) -> bool:
    from torch.onnx._internal.exporter._errors import DispatchError

    return isinstance(error, DispatchError)


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)
