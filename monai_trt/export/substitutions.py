"""Stands in, while forward() is exported, for the functions that torch.export gets wrong or cannot take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from monai_trt.torch_internals import tree_leaves

_ADAPTIVE_MAXIMA = {F.adaptive_max_pool2d: 2, F.adaptive_max_pool3d: 3}  # they would compute indices too
_ADAPTIVE_MEANS = {F.adaptive_avg_pool2d: 2, F.adaptive_avg_pool3d: 3}  # they would ask if the input is one voxel
_CLAMPS = {getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("clamp", "clamp_", "clip", "clip_")}


class Substitutions(TorchFunctionMode):
    """A mode that replaces those calls with equal ones that export correctly."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]  # it would take the result for a constant
            return args[0].detach()
        # It assumes that a dynamic size is not squeezed away, and does not record that it did.
        if func in (torch.squeeze, torch.Tensor.squeeze) and args and args[0].ndim:
            tensor, *given = args
            asked = tree_leaves([given, kwargs]) or range(tensor.ndim)
            axes = [axis for axis in asked if tensor.shape[axis] == 1]
            return tensor.squeeze(axes) if axes else tensor.view_as(tensor)
        if func is F.dropout and not kwargs["training"]:  # it would copy, so a later write would miss the views
            return args[0]
        if func in _ADAPTIVE_MAXIMA and set(tree_leaves(args[1:])) == {1} and not kwargs.get("return_indices"):
            return args[0].amax(list(range(-_ADAPTIVE_MAXIMA[func], 0)), keepdim=True)
        if func in _ADAPTIVE_MEANS and set(tree_leaves(args[1:])) == {1} and torch.SymInt in map(type, args[0].shape):
            return args[0].mean(list(range(-_ADAPTIVE_MEANS[func], 0)), keepdim=True)
        if func is F.instance_norm and kwargs["use_input_stats"] and kwargs["running_mean"] is not None:
            return _updating_instance_norm(*args, **kwargs)
        # It cannot promote one of two bounds alone, as in clamp(0, 0.5).
        if func in _CLAMPS and args and "out" not in kwargs:
            bounds = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
            low, high = bounds.get("min"), bounds.get("max")
            if low is not None and high is not None and type(low) is not type(high):
                return func(func(args[0], min=low), max=high)
        return func(*args, **kwargs)


def _updating_instance_norm(x: Any, running_mean: Any, running_var: Any, momentum: float, **settings: Any) -> Any:
    """The exporter would drop the update of the running statistics."""
    for running, present in zip((running_var, running_mean), torch.var_mean(x.flatten(2), -1), strict=True):
        running.add_(momentum * (present.mean(0) - running))
    return F.instance_norm(x, **settings)
