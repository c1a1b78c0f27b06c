"""What an engine assumed about its module, in a form that is cheap to check on every call."""

import gc
import weakref
from functools import cached_property
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from monai_trt.call.signature import device_of
from monai_trt.errors import NeedsPyTorch
from monai_trt.model.contents import Contents
from monai_trt.torch_internals import GLOBAL_FORWARD_HOOKS, Dropout, RunningNorm, is_transformed, tree_leaves

_version, _training = attrgetter("_version"), itemgetter("training")
_values = gc.get_referents  # of many dicts in one call, several times faster than chaining them
_MAX_ADDRESSES = 64
_snapshots: "weakref.WeakSet[Snapshot]" = weakref.WeakSet()


class Snapshot:
    """A module's children and weights at one moment. Each check is a loop in C over a flat list."""

    def __init__(self, module: nn.Module) -> None:
        self.contents = Contents(module)
        modules = self.contents.modules
        self._attributes = [vars(m) for m in modules if "training" in vars(m)]
        tensors = [tensor for tensor in self.contents.tensors.values() if not nn.parameter.is_lazy(tensor)]
        self.parameters = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) or tensor.requires_grad]
        self.structure = modules, [(type(tensor), tensor.shape, tensor.dtype) for tensor in tensors]
        self.device = device_of(module)

        self._hooks = [hooks for m in modules[1:] for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._weight_slots = [slot for m in modules for slot in (m._parameters, m._buffers)]
        self._child_slots = [m._modules for m in modules]
        self._weights, self._children = _values(*self._weight_slots), _values(*self._child_slots)

        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = list(map(_version, self._versioned))

        # .to() frees the old storage, which is noticed at no cost. If somebody holds on to that, say in a
        # state_dict, the addresses tell. Reading them all would double the cost of a call's checks.
        dense = [tensor for tensor in tensors if tensor.layout is torch.strided]
        self._signs_of_change: list[object] = []
        self._storages = [weakref.ref(t.untyped_storage(), self._signs_of_change.append) for t in dense]
        self._sample = dense[:: -(-len(dense) // _MAX_ADDRESSES) or 1] + dense[-1:]
        self._addresses = list(map(torch.Tensor.data_ptr, self._sample))
        self._ids = set(map(id, tensors))
        _snapshots.add(self)

    @cached_property
    def digest(self) -> str:
        return self.contents.digest()

    def is_current(self) -> bool:
        weights = _values(*self._weight_slots)
        return (
            not self._signs_of_change
            and _values(*self._child_slots) == self._children
            and len(weights) == len(self._weights)
            and all(map(is_, weights, self._weights))
            and list(map(_version, self._versioned)) == self._versions
            and list(map(torch.Tensor.data_ptr, self._sample)) == self._addresses
        )

    def expire(self) -> None:
        self._signs_of_change[:] = [True]

    def has_hooks(self) -> bool:
        return any(self._hooks) or any(GLOBAL_FORWARD_HOOKS)

    def training(self) -> tuple[bool, ...]:
        """Each module's mode, or nothing if all are in eval mode."""
        return tuple(map(_training, self._attributes)) if any(map(_training, self._attributes)) else ()


def require_inference(module: nn.Module) -> None:
    """Raises NeedsPyTorch for the states of a module that no engine can stand in for."""
    if any(GLOBAL_FORWARD_HOOKS) and next(module.children(), None) is not None:
        raise NeedsPyTorch("An engine would skip the global forward hooks. Remove them to use one.")
    for name, child in module.named_modules():
        where = f"{name!r} ({type(child).__name__})"
        if name and (child._forward_hooks or child._forward_pre_hooks):
            raise NeedsPyTorch(f"An engine would skip the forward hooks on {where}. Remove them to use one.")
        if child.training and isinstance(child, Dropout) and child.p > 0:
            raise NeedsPyTorch(f"{where} drops values in training mode. Call .eval() to use an engine.")
        if child.training and isinstance(child, RunningNorm) and child.track_running_stats:
            raise NeedsPyTorch(f"{where} updates its statistics in training mode. Call .eval() to use an engine.")


def require_plain_execution() -> None:
    """Raises NeedsPyTorch where somebody watches or transforms the operations that forward() runs."""
    if is_transformed():
        raise NeedsPyTorch("It is being traced, vmapped or differentiated. Call it directly to use an engine.")


def require_no_gradients(inputs: Any) -> None:
    if torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(inputs)):
        raise NeedsPyTorch("An input requires grad. Call the model under torch.no_grad() to use an engine.")


def require_plain_inputs(leaves: list[Any]) -> None:
    """Raises NeedsPyTorch for inputs that carry more than values."""
    tensors = [leaf for leaf in leaves if type(leaf) is not float]
    require_no_gradients(tensors)
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            raise NeedsPyTorch(f"An input is a {type(tensor).__name__}. Pass a Tensor or MetaTensor to use an engine.")


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimisers change weights without touching their version counters."""
    if snapshots := list(_snapshots):
        stepped = {
            id(weight) for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None
        }
        for snapshot in snapshots:
            if not snapshot._ids.isdisjoint(stepped):
                snapshot.expire()


register_optimizer_step_post_hook(_after_step)
