"""Which modules are at fault when an engine misses PyTorch, found by running an fp32 replica."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from monai_trt.builder.agreement import relative_error
from monai_trt.call import tree
from monai_trt.call.signature import Call
from monai_trt.export.adapters import adapt
from monai_trt.model.replica import in_float32, make_replica
from monai_trt.torch_internals import tree_leaves

_FP16_RANGE = (1e-3, 3e4)  # of a tensor's largest value, with room for partial sums and for its smaller values
_DROPPED_BITS = 22  # of fp32's 23, so that the effect stands out from TF32's own rounding


def out_of_range(module: nn.Module, call: Call) -> set[str]:
    """The paths of the modules that take or give a tensor that fp16 cannot hold."""
    replica, found = adapt(make_replica(module, in_float32)), set()

    def watch(path: str, *values: Any) -> None:
        for tensor in tree_leaves(values):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel():
                largest = float(torch.linalg.vector_norm(tensor, math.inf))
                if largest and not _FP16_RANGE[0] < largest < _FP16_RANGE[1]:
                    found.add(path)

    for path, child in list(replica.named_modules())[1:]:
        child.register_forward_hook(lambda _, inputs, output, path=path: watch(path, inputs, output))
    with suppress(torch.OutOfMemoryError):  # the later repairs need no run
        watch("", call.given, _run(replica, call))
    return found


def influence(module: nn.Module, call: Call, paths: Iterable[str]) -> dict[str, float]:
    """The error of the result when one of these modules' outputs is rounded coarsely. It takes a run for each.

    Left out are the modules whose hooks see no single fp32 tensor, and all of them if memory runs out.
    """
    replica, wanted = adapt(make_replica(module, in_float32)), set(paths)
    errors, rounded = {}, set()

    def round_output(child: nn.Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, torch.Tensor) or output.dtype != torch.float32:
            return output
        rounded.add(id(child))
        return _coarse(output)

    try:
        expected = _run(replica, call)
        for path, child in replica.named_modules():
            if path in wanted:
                with child.register_forward_hook(round_output):
                    error = max(map(relative_error, _run(replica, call), expected), default=0.0)
                if id(child) in rounded and not math.isnan(error):
                    errors[path] = error
    except torch.OutOfMemoryError:
        return {}
    return errors


def _coarse(tensor: torch.Tensor) -> torch.Tensor:
    step = 1 << _DROPPED_BITS
    return (tensor.view(torch.int32) + step // 2).bitwise_and_(-step).view(torch.float32)


def _run(replica: nn.Module, call: Call) -> list[torch.Tensor]:
    args, kwargs = call.arguments([in_float32(leaf) if type(leaf) is not float else leaf for leaf in call.copies()])
    flatten = tree.Flattener()
    with torch.no_grad(), call.autocast(enabled=False):
        returns = flatten(replica.forward(*args, **kwargs))
    return [flatten.leaves[index] for _, index in tree.paths(returns)]
