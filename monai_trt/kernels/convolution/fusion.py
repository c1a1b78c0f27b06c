"""A convolution with the neighbours that its kernel takes in."""

from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from monai_trt.graph.matching import only_reader, private_producer, shape_of
from monai_trt.graph.sizes import corners
from monai_trt.kernels.convolution.layer import Geometry, Layer, Sizes
from monai_trt.kernels.neighbours import IDENTITY, Activation, activation_after, joined, sum_after
from monai_trt.kernels.nodes import can_be_channels_last
from monai_trt.kernels.norm.excitation import excitation_at, excitation_of
from monai_trt.kernels.norm.halves import ScaleAndShift, affine_before, batch_norm
from monai_trt.kernels.norm.matcher import Scaling, fitting_norm, is_normed
from monai_trt.kernels.sizing import Stored


@dataclass(frozen=True)
class Fusion(Stored):
    """result = last(after(convolve(before(source * scale + shift)) + bias) + addend), and the moments of that."""

    dtype: ir.DataType | None
    geometry: Geometry
    second_inputs: int = 0  # the last channels, which come from a second image
    before: str | None = None  # None without a scale and a shift
    after: str = IDENTITY.name
    last: str | None = None  # None without an addend
    broadcasts: bool = False  # the addend has one value for each sample and channel
    gives_moments: bool = False

    @property
    def shares(self) -> tuple[int, int]:
        """The channels of each source."""
        return self.geometry.inputs - self.second_inputs, self.second_inputs

    @property
    def activations(self) -> dict[str, str]:
        """The name of the activation at each of the three places."""
        return {"before": self.before or IDENTITY.name, "after": self.after, "last": self.last or IDENTITY.name}

    def elements(self, sizes: Sizes) -> int:
        """Returns the number of elements that must be read or written."""
        source, result = self.geometry.elements(sizes)
        return source + result * (1 + (self.last is not None and not self.broadcasts))

    def constants(self) -> dict[str, Any]:
        """Returns the constants that the source of every kernel takes."""
        return {
            **self.geometry.constants(),
            **self.activations,
            "first_inputs": self.shares[0],
            "second_inputs": self.second_inputs,
            "normalises": self.before is not None,
            "adds": self.last is not None,
            "broadcasts": self.broadcasts,
            "gives_moments": self.gives_moments,
        }


@dataclass(frozen=True)
class Region:
    """The values and weights in a graph that one fusion covers."""

    layer: Layer
    fusion: Fusion
    sources: tuple[ir.Value, ...]
    norm: Scaling | None
    addend: ir.Value | None
    result: ir.Value
    slopes: tuple[float, ...]  # of its activations


def regions(node: ir.Node, layer: Layer, takes_sum: bool) -> list[Region]:
    """Returns a convolution's regions: with the norm before it, if it can take one in, and then without."""
    activated, after = activation_after(node.outputs[0])
    total, addend = sum_after(activated, per_channel=True) if takes_sum else (activated, None)
    result, last = activation_after(total) if addend else (total, None)
    fusion = Fusion(layer.source.dtype, layer.geometry, after=after.name)
    broadcasts = addend is not None and corners(addend) != corners(result)
    gives_moments = is_normed(result) or excitation_of(result) is not None
    fusion = replace(fusion, last=last.name if last else None, broadcasts=broadcasts, gives_moments=gives_moments)

    def region(image: ir.Value, norm: Scaling | None = None, before: Activation | None = None) -> Region:
        sources = (image,) if layer.geometry.is_depthwise else joined(image)
        second_inputs = layer.geometry.inputs - shape_of(sources[0])[1]
        own = replace(fusion, second_inputs=second_inputs, before=before.name if before else None)
        slopes = tuple((activation or IDENTITY).slope for activation in (before, after, last))
        return Region(layer, own, sources, norm, addend, result, slopes)

    if found := affine_before(layer.source):
        return [region(found[0].source, *found), region(layer.source)]
    producer = private_producer(layer.source)
    if excitation := excitation_at(producer):
        return [region(excitation.source, excitation, IDENTITY), region(layer.source)]
    for earlier in [producer, *producer.predecessors()] if producer else []:
        if (norm := fitting_norm(earlier) or _own_batch_norm(earlier)) and can_be_channels_last(norm.source):
            source, activation = activation_after(earlier.outputs[0])
            if source is layer.source:
                return [region(norm.source, norm, activation), region(source)]
    return [region(layer.source)]


def _own_batch_norm(node: ir.Node) -> ScaleAndShift | None:
    """Returns a batch norm, unless it is free in the pass that joins its source for other readers."""
    norm = batch_norm(node)
    return norm if norm and (only_reader(norm.source) or len(joined(norm.source)) == 1) else None
