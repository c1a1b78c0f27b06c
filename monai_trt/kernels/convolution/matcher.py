"""Finds the convolutions that suit the kernel, and puts it in the place of each and of its neighbours."""

import onnx_ir as ir

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import (
    KERNEL_MARK,
    ConvolutionNode,
    NormNode,
    convolution,
    private_producer,
    samples,
    shape_of,
    voxels,
)
from monai_trt.kernels.convolution.settings import ConvolutionSettings, compiled, tiling
from monai_trt.kernels.neighbours import Activation, activation_after, sum_after
from monai_trt.kernels.nodes import HALVES, add_kernel, editor_at, take_over
from monai_trt.kernels.norm.matcher import fitting_norm, scale_and_shift

# Below these sizes, a cut between engines costs about as much as the kernel gains.
LEAST_VOXELS = 10**5
LEAST_SIDE = 16  # it works on squares of 8 by 8
_MOST_TILES = 2  # that take in a norm. Each repeats it, so more are slower than a pass of its own


def suits(node: ir.Node) -> bool:
    found = convolution(node, "Conv", kernel=3, stride=1, padding=1)
    return found is not None and is_slim(found.source, found.weight.shape[1], len(found.weight))


def is_slim(image: ir.Value, inputs: int, outputs: int) -> bool:
    """A volume of many voxels and few channels. With more channels, TensorRT is as fast."""
    sizes = shape_of(image)[2:]
    return (
        inputs % 16 == 0
        and outputs % (8 if outputs < 48 else 16) == 0
        and max(inputs, outputs) <= 128
        and inputs * outputs <= 96 * 96
        and len(sizes) == 3
        and min(sizes) >= LEAST_SIDE
        and voxels(image) >= LEAST_VOXELS
    )


def place(model: ir.Model) -> None:
    for node in [node for node in model.graph if node.metadata_props.get(KERNEL_MARK) == "1"]:
        found = convolution(node, "Conv", kernel=3, stride=1, padding=1)
        if found is not None and found.source.dtype in HALVES:
            total, addend = sum_after(node.outputs[0], per_channel=True)
            edit, is_normed = editor_at(total), any(map(fitting_norm, total.consumers()))
            take_over(edit, total, _fused(edit, found, addend, is_normed))


def _fused(edit: Editor, found: ConvolutionNode, addend: ir.Value | None, gives_moments: bool) -> ir.Value:
    (batch, inputs, *sizes), outputs, dtype = shape_of(found.source), len(found.weight), found.source.dtype
    norm, activation = _norm_before(found.source, outputs // tiling(inputs, outputs)[0])
    settings = ConvolutionSettings(
        dtype,
        samples(found.source),
        tuple(sizes),
        normalises=norm is not None,
        slope=activation.slope,
        silu=activation.silu,
        adds=addend is not None,
        broadcasts=shape_of(addend)[2:] != sizes,
        gives_moments=gives_moments,
    )
    kernel = compiled(settings, found)
    warps = kernel.blocks[0] * kernel.threads // 32  # each has moments of its own
    operands = [norm.source, *scale_and_shift(edit, norm, norm.source)] if norm else [found.source, None, None]
    result = edit.value(dtype, [batch, outputs, *sizes])
    moments = edit.value(ir.DataType.FLOAT, [batch, gives_moments * warps, outputs, 2])
    add_kernel(edit, kernel, [*operands, addend], [result, moments])
    return result


def _norm_before(source: ir.Value, tiles: int) -> tuple[NormNode | None, Activation]:
    """A norm and its activation, if only the convolution reads their result."""
    producer = private_producer(source) if tiles <= _MOST_TILES else None
    for node in [producer, *producer.predecessors()] if producer else []:
        if (norm := fitting_norm(node)) and (activation := activation_after(node.outputs[0])).result is source:
            return norm, activation
    return None, Activation(source)
