"""Runs kernel nodes without a GPU: Triton's convolutions in its interpreter, and the others as PyTorch."""

import math
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from monai_trt.kernels import nvrtc, triton_compiler
from monai_trt.kernels.nodes import has_channels_last, kernel_of
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.kernels.sizing import Stored
from monai_trt.kernels.triton_worker import record
from monai_trt.runtime.cuda.attention import heads_of
from monai_trt.runtime.cuda.cublas import CublasLinear
from monai_trt.runtime.cuda.launch import serialised
from monai_trt.runtime.cuda.view import ViewStep
from tests.graph.rewrites import cases

DTYPES = {ir.DataType.FLOAT: torch.float32, ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16}
_FOLDERS = {
    "flash": "attention",
    "measure": "attention",
    "linear": "linear",
    "epilogue": "linear",
    "layer_norm": "layer_norm",
    "sum_and_norm": "layer_norm",
}


@contextmanager
def uncompiled():
    """A kernel's constants take the place of its code."""

    with (
        patch.object(triton_compiler, "compiled", lambda *args: lambda: args[4]),
        patch.object(nvrtc, "compiled", lambda *args: lambda: args[2]),
    ):
        yield


def use_the_interpreter(monkeypatch):
    """In processes that start from now on, since Triton reads the variable as it is imported."""
    pytest.importorskip("triton", minversion="3.7")  # the interpreter of 3.6 cannot loop under NumPy 2.5
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def activated(x, name, slope):
    if name == "clip":
        return x.clamp(0, slope)
    activate = torch.clone if name == "identity" else getattr(nn.functional, name.replace("leaky", "leaky_relu"))
    return activate(x, slope) if name in ("leaky", "elu") else activate(x)


def scaled(image, scale, shift):
    return (image.flatten(2) * scale[..., None] + shift[..., None]).view_as(image)


def launch_of(node, inputs):
    kernel, shapes = kernel_of(node), (tuple(getattr(each, "shape", each)) for each in inputs)
    stored = Stored.from_json(kernel.sizing.to_json())
    assert stored == kernel.sizing
    return stored.launch([next(shapes) if is_given else () for is_given in kernel.given])


def on_memory(launch, node, *inputs):
    """Hands `launch` the node's inputs and outputs as they lie in memory."""

    def stored(value, tensor):
        return (
            (tensor.movedim(1, -1) if has_channels_last(node, value) else tensor).to(DTYPES[value.dtype]).contiguous()
        )

    planned = launch_of(node, inputs)
    outputs = [
        stored(x, inputs[0].new_full(shape, torch.nan)) for x, shape in zip(node.outputs, planned.results, strict=True)
    ]
    launch(node, [x.shape for x in inputs], list(map(stored, node.inputs, inputs)), outputs)
    return [
        (tensor.movedim(-1, 1) if has_channels_last(node, value) else tensor).float()
        for value, tensor in zip(node.outputs, outputs, strict=True)
    ]


@contextmanager
def _without_waste():
    """The interpreter tests each sum for overflow and drops the answer, and patches Triton anew for each inner call."""
    from triton.runtime import interpreter

    builder, patch_language, scopes = interpreter.interpreter_builder, interpreter._patch_lang, {}

    def once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    options = replace(builder.options, sanitize_overflow=False)
    with patch.object(builder, "options", options), patch.object(interpreter, "_patch_lang", once):
        yield


def _tanh(x):
    """The interpreter runs no assembly."""
    import triton.language as tl

    return 1 - 2 / (tl.exp(tl.minimum(2 * x, 80.0)) + 1)


def interpret(node, shapes, inputs, outputs):
    folder = _FOLDERS.get(node.op_type, "convolution")
    source = import_module(f"monai_trt.kernels.{folder}.source")
    kernel, given = kernel_of(node), iter(inputs)
    operands = [next(given) if is_given else torch.empty(1) for is_given in kernel.given]
    weights = torch.tensor(np.frombuffer(kernel.weights(), np.float32 if folder == "layer_norm" else np.float16))
    planned = launch_of(node, shapes)
    launch = getattr(source, kernel.function)[(*planned.blocks, len(inputs[0]))[:3]]
    with _without_waste(), patch.object(source, "_tanh", _tanh, create=True):
        launch(
            *operands,
            *outputs,
            weights,
            *map(float, kernel.slopes),
            record(planned.sizes),
            SimpleNamespace(**kernel.code(), await_previous_kernel=lambda: None),
        )


def _unpacked(kernel):
    """The weight and the bias of a sliding or a stem variant."""
    variant, data = kernel.sizing, kernel.weights()
    geometry, outputs = variant.fusion.geometry, variant.padded_outputs
    bias, data = torch.tensor(np.frombuffer(data, np.float32, geometry.outputs)), data[4 * outputs :]
    if kernel.function == "sliding":
        return torch.tensor(np.frombuffer(data, np.float32)).view(-1, outputs).T.reshape(-1, 1, *geometry.kernel), bias
    tiles = torch.frombuffer(bytearray(data), dtype=DTYPES[variant.fusion.dtype]).float()
    tiles = tiles.view(variant.column_tiles, -1, variant.columns // 16, 4, 2, 4, 2, 2, 2)
    terms, (*lines, width) = tiles.permute(0, 2, 3, 6, 4, 1, 7, 5, 8).reshape(outputs, -1), geometry.kernel
    shape = geometry.inputs, *lines, width + width % 2
    return terms[: len(bias), : math.prod(shape)].unflatten(1, shape)[..., :width], bias


def _convolved(node, source, addend, planned):
    kernel, shape = kernel_of(node), planned.results[0]
    fusion, geometry, (_, after, last) = kernel.sizing.fusion, kernel.sizing.fusion.geometry, kernel.slopes
    volume = source if source.ndim == 5 else source[:, :, None]
    padded = nn.functional.pad(volume, [each for before in geometry.padding[::-1] for each in (before, 16)])
    groups = geometry.inputs**geometry.is_depthwise
    result = nn.functional.conv3d(padded, *_unpacked(kernel), geometry.stride, 0, geometry.dilation, groups)
    result = result[(..., *map(slice, geometry.sizes(source.shape).result))].reshape(shape)
    result = activated(result, fusion.after, after)
    result = activated(result + addend, fusion.last, last) if fusion.last else result
    return [result, _moments(result, planned.results[1])]


def _moments(image, shape):
    moments, values = torch.zeros(shape), image.flatten(2).double()
    moments[:, :1] = torch.stack([values.sum(2), values.square().sum(2)], -1)[:, None]
    return moments


def _mixed(taps, bias):
    volume = taps if taps.ndim == 5 else taps[..., None]
    doubled = nn.functional.interpolate(volume, scale_factor=(2, 2, 1), mode="trilinear")
    padded, (planes, rows) = nn.functional.pad(doubled, [0, 0, 1, 1, 1, 1]).chunk(9, 1), doubled.shape[2:4]
    total = sum(padded[3 * z + y][:, :, z : z + planes, y : y + rows] for z, y in np.ndindex(3, 3))
    return (total + bias.view(-1, 1, 1, 1)).reshape(*total.shape[:4], *taps.shape[4:])


def imitate(node, *inputs):
    kernel, remaining = kernel_of(node), iter(inputs)
    if node.op_type == "cudnn":
        weight = torch.tensor(np.frombuffer(kernel.weights(), np.float16)).view(kernel.weight_shape).float()
        return [getattr(nn.functional, f"conv{weight.ndim - 2}d")(*inputs, weight, **kernel.settings)]
    if node.op_type == "cublas":
        step = CublasLinear(serialised(node), torch.device("cpu"))
        result = torch.empty(*step.results(inputs[0].shape), dtype=torch.float16)
        step.run(inputs[0].half(), result)
        return [result.float()]
    if node.op_type == "view":
        (shape,), _ = ViewStep(serialised(node)).configure(0, [inputs[0].shape], 0)
        stored = inputs[0].movedim(1, -1) if kernel.channels_last else inputs[0]
        batch, channels, *sizes = shape
        return [
            stored.reshape(batch, *sizes, channels).movedim(-1, 1)
            if kernel.gives_channels_last
            else stored.reshape(shape)
        ]
    given, macros = [next(remaining) if is_given else None for is_given in kernel.given], kernel.code()
    match node.op_type:
        case "attend":
            return [nn.functional.scaled_dot_product_attention(*inputs, scale=kernel.slopes[0] * np.log(2))]
        case "shifted" | "short_attention":
            result = torch.empty(launch_of(node, inputs).results[0])
            *operands, merged = heads_of(kernel.sizing.geometry, *(x.contiguous() for x in inputs), result)
            merged.copy_(nn.functional.scaled_dot_product_attention(*operands, scale=kernel.slopes[0] * np.log(2)))
            return [result]
        case "conversion":
            return inputs
        case "sliding" | "stem":
            return _convolved(node, given[0], given[4], launch_of(node, inputs))
        case "pooling":
            window, rank = kernel.sizing.geometry, inputs[0].ndim - 2
            pool = getattr(nn.functional, f"{'avg' if macros['averages'] else 'max'}_pool{rank}d")
            options = {"count_include_pad": bool(macros["counts_padding"])} if macros["averages"] else {}
            return [
                pool(inputs[0], *(each[-rank:] for each in (window.kernel, window.stride, window.padding)), **options)
            ]
        case "mixing":
            planned, bias = launch_of(node, inputs), torch.tensor(np.frombuffer(kernel.weights(), np.float32))
            result = activated(_mixed(*inputs, bias), macros["activation"], *kernel.slopes)
            return [result, _moments(result, planned.results[1])]
        case "doubling" if macros["axes"] == 1:
            return [nn.functional.interpolate(inputs[0], scale_factor=(1, 1, 2), mode="trilinear")]
        case "doubling":
            mode = "nearest" if macros["nearest"] else {2: "bilinear", 3: "trilinear"}[macros["axes"]]
            return [sum(inputs[1:], nn.functional.interpolate(inputs[0], scale_factor=2, mode=mode))]
        case "moments":
            return [_moments(inputs[0], launch_of(node, inputs).results[0])]
        case "affine":
            planned, members = launch_of(node, inputs), macros["members"]
            sums = torch.cat([moments.sum(1) for moments in inputs[:-1]], 1).unflatten(1, (-1, members)).sum(2)
            mean, square = (sums.repeat_interleave(members, 1) / (members * planned.sizes["voxels"])).unbind(-1)
            if macros["gives_means"]:
                return [each.view(planned.results[0]) for each in (mean, square)]
            gamma, beta = torch.tensor(np.frombuffer(kernel.weights(), np.float32)).view(2, -1)
            scale = gamma * (square - mean**2 + kernel.slopes[0]).rsqrt()
            return [scale, beta - mean * scale]
        case "excitation":
            hidden, channels, (slope, alpha, beta) = macros["hidden"], macros["channels"], kernel.slopes
            matrices, biases = kernel.weights()[: 4 * hidden * channels], kernel.weights()[4 * hidden * channels :]
            first, second = torch.tensor(np.frombuffer(matrices, np.float16)).float().view(2, hidden, channels)
            early, late = torch.tensor(np.frombuffer(biases, np.float32)).split([hidden, channels])
            means = inputs[0][..., 0].sum(1) / launch_of(node, inputs).sizes["voxels"]
            sums = activated(means @ first.T + early, macros["activation"], slope) @ second + late
            return [(alpha * sums + beta).clamp(0, 1) if macros["is_hard"] else sums.sigmoid(), torch.zeros_like(sums)]
        case "normalise":
            joined = torch.cat([image for image in given[:2] if image is not None], 1)
            result = scaled(joined, *given[2:4])
            addend = scaled(*given[4:]) if macros["scales_addend"] else given[4] if macros["adds"] else 0
            early, late = (0, addend) if macros["adds_last"] else (addend, 0)
            return [activated(result + early, macros["activation"], *kernel.slopes) + late, joined][: len(node.outputs)]
    return on_memory(interpret, node, *inputs)


def imitated(fused, *inputs):
    """The outputs of a graph whose kernels are `uncompiled`, from its links."""
    values = {value.name: x.numpy(force=True) for value, x in zip(fused.graph.inputs, inputs, strict=False)}
    names = [value.name for value in fused.graph.outputs]
    for link in cut_at_kernels(fused):
        if isinstance(link, ir.Model):
            _widen_bf16(link.graph)
            values |= cases.run(link, {value.name: values[value.name] for value in link.graph.inputs})
        else:
            values |= {value.name: value.const_value.numpy() for value in link.inputs if value.const_value is not None}
            results = imitate(link, *(torch.tensor(values[value.name]).float() for value in link.inputs))
            for value, result in zip(link.outputs, results, strict=True):
                values[value.name] = result.numpy().astype(value.dtype.numpy())
    return tuple(torch.tensor(values[name], device=inputs[0].device) for name in names)


def _widen_bf16(graph):
    """NumPy does not have it."""
    for value in ir.convenience.create_value_mapping(graph).values():
        if value.dtype == ir.DataType.BFLOAT16:
            value.type = ir.TensorType(ir.DataType.FLOAT)
            if (node := value.producer()) and node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
