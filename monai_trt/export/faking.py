"""A module and a call on fake tensors, which have shapes and no values."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from monai_trt.call.signature import Call
from monai_trt.errors import ExportError
from monai_trt.export.adapters import adapt
from monai_trt.export.adapters.encoders import encoders_as_in
from monai_trt.export.known import KnownValues
from monai_trt.export.metatensor import with_metadata
from monai_trt.export.shortcuts import shortcuts
from monai_trt.model.replica import make_replica
from monai_trt.process.isolation import uncompiled
from monai_trt.process.patches import patched_here
from monai_trt.torch_internals import FakeTensorMode, Internal

Recording = Callable[[], AbstractContextManager[Any]]  # it makes a context that records reads


@contextmanager
def faked(
    module: nn.Module, call: Call, gradients: bool = False, recording: Recording = nullcontext
) -> Iterator[tuple[nn.Module, Callable[[], list[Any]]]]:
    """A fake replica, and a maker of fake leaves for the call, to run inside this context."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        with mode:
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        trainable = isinstance(tensor, nn.Parameter) or tensor.requires_grad
        return made.requires_grad_(gradients and trainable and tensor.is_floating_point())

    def leaves() -> list[Any]:
        return with_metadata([fake(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in given], call)

    with torch.inference_mode(False), torch.set_grad_enabled(gradients):
        replica = make_replica(module, fake)
        with recording():  # adapters read attributes too
            adapt(replica)
        given = [leaf if type(leaf) is float else leaf.detach() for leaf in call.leaves]
        staying = patched_here(*Internal.CONVERT_MODULE.place(), _stays)
        # torch.compile would remember, for good, any function that it meets under a dispatch mode.
        with uncompiled(), shortcuts(), mode, call.autocast(), staying, encoders_as_in(call), KnownValues():
            yield replica, leaves


def _stays(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], *_: Any, **__: Any) -> nn.Module:
    """Stands in for `module.to(...)`, which has no effect if the module is there already."""
    for tensor in (*module.parameters(), *module.buffers()):
        if ((moved := convert(tensor)).device, moved.dtype) != (tensor.device, tensor.dtype):
            raise ExportError(
                f"forward() moves a {type(module).__name__} to {moved.dtype} on {moved.device}. "
                "Move it there before the first call."
            )
    return module
