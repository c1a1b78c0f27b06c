"""An attention of a chain that torch runs in one of its fused kernels."""

import torch

from monai_trt.kernels.attention.geometry import HeadGeometry
from monai_trt.options import Shape
from monai_trt.runtime.cuda.operator import OperatorStep
from monai_trt.torch_internals import fused_attention


class FusedAttention(OperatorStep):
    """The `Step` of one attention. It reads the heads where they lie, but has to copy its result."""

    def prepare(self, weight: torch.Tensor) -> None:
        self._geometry: HeadGeometry = HeadGeometry.from_json(self.settings["geometry"])

    def results(self, *shapes: Shape) -> list[Shape]:
        return [self._geometry.sizes(shapes).result]

    def run(self, *tensors: torch.Tensor) -> None:
        settings = self.settings
        query, key, value, result = heads_of(self._geometry, *tensors)
        result.copy_(fused_attention(settings["library"], query, key, value, settings["scale"], settings["is_causal"]))


def heads_of(geometry: HeadGeometry, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Returns views of queries, keys, values and result in their tensors, as (sample, head, token, channel)."""
    samples, queries, keys, _ = geometry.sizes([tuple(each.shape) for each in tensors[:3]])
    packings = geometry.query, geometry.key, geometry.value, geometry.result
    return [
        tensor.as_strided(
            (samples, geometry.heads, tokens, geometry.size),
            (*geometry.strides(packing, tokens), 1),
            tensor.storage_offset() + packing.first,
        )
        for tensor, packing, tokens in zip(tensors, packings, (queries, keys, keys, queries), strict=True)
    ]
