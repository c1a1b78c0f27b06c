"""A convolution of a chain that torch runs in cuDNN."""

import torch

from monai_trt.kernels.nodes import CHUNK
from monai_trt.options import Shape
from monai_trt.runtime.cuda.operator import OperatorStep


class CudnnConvolution(OperatorStep):
    """The `Step` of one convolution in cuDNN."""

    def prepare(self, weight: torch.Tensor) -> None:
        if len(weight) % CHUNK == 0:  # cuDNN works in the result's layout
            self.weight = weight.movedim(1, -1).contiguous().to(self.device).movedim(-1, 1)
        else:
            super().prepare(weight)

    def results(self, *shapes: Shape) -> list[Shape]:
        ((batch, _, *sizes),), (outputs, _, *kernel) = shapes, self.weight.shape
        axes = zip(sizes, kernel, *map(self.settings.get, ("padding", "dilation", "stride")), strict=True)
        result = [(size + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for size, taps, pad, gap, stride in axes]
        return [(batch, outputs, *result)]

    def run(self, *tensors: torch.Tensor) -> None:
        source, result = tensors
        settings = self.settings | {"benchmark": False, "deterministic": True, "allow_tf32": False}
        torch.cudnn_convolution(source, self.weight, **settings, out=result)

    def laid_out(self, flat: torch.Tensor, shape: Shape) -> torch.Tensor:
        batch, channels, *sizes = shape
        return flat.view(shape) if channels % CHUNK else flat.view(batch, *sizes, channels).movedim(-1, 1)
