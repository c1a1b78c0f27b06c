"""Stands in, while forward() is exported, for the functions that torch.export gets wrong."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from monai_trt.torch_internals import tree_leaves


class Substitutions(TorchFunctionMode):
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
        return func(*args, **kwargs)
