"""A linear layer of a chain that torch runs in cuBLAS."""

import torch

from monai_trt.kernels.sizing import require
from monai_trt.options import Shape
from monai_trt.runtime.cuda.operator import OperatorStep


class CublasLinear(OperatorStep):
    """The `Step` of one product with its bias, which cuBLASLt adds as it stores."""

    def prepare(self, weight: torch.Tensor) -> None:
        inputs, outputs = self.settings["inputs"], self.settings["outputs"]
        matrix, self._bias = (each.to(self.device) for each in weight.split([outputs * inputs, outputs]))
        self.weight = matrix.view(outputs, inputs).T

    def results(self, *shapes: Shape) -> list[Shape]:
        ((*axes, inputs),) = shapes
        require(inputs == len(self.weight), shapes)
        return [(*axes, len(self._bias))]

    def run(self, *tensors: torch.Tensor) -> None:
        source, result = (each.flatten(0, -2) for each in tensors)
        torch.addmm(self._bias, source, self.weight, out=result)
