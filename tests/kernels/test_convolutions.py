"""Every variant of the kernels, by itself."""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from monai_trt.graph.matching import NormNode
from monai_trt.kernels import gpu, nvrtc
from monai_trt.kernels.attention import settings as attention
from monai_trt.kernels.conversion import matcher as conversion
from monai_trt.kernels.convolution import resident, sliding, stem, streamed, tiled
from monai_trt.kernels.convolution.nodes import alone
from monai_trt.kernels.doubling import matcher as doubling
from monai_trt.kernels.doubling.mixing import Mixing
from monai_trt.kernels.neighbours import Activation
from monai_trt.kernels.nodes import kernel_of
from monai_trt.kernels.norm import settings as norm
from monai_trt.runtime.cuda import launch
from tests.helpers import DEVICE, needs_gpu, needs_hopper, output_of, start_python
from tests.kernels.imitation import imitate, on_memory, uncompiled, use_the_interpreter
from tests.kernels.layers import (
    any_layer,
    assert_computes,
    case_of,
    dense_layer,
    depthwise_layer,
    narrow_transposed_layer,
    stem_layer,
    swappable_layer,
)

triton = pytest.importorskip("triton")
binding = pytest.importorskip("cuda.bindings.nvrtc")

EVERYTHING = {"after": Activation("gelu"), "last": Activation("silu"), "gives_moments": True}


def one_tiled(case, seed):
    variants = case.variants(tiled)
    return variants[seed % len(variants)]


def other_shape(case, seed):
    """One that the variant was not chosen for."""
    rng = random.Random(seed)
    return [rng.randint(1, 3), case.shape[1], *(max(size + rng.randint(-20, 6), 5) for size in case.shape[2:])]


def interpret_layers():
    with uncompiled():
        for seed in range(32):
            assert_computes(case := any_layer(seed), one_tiled(case, seed), imitate, other_shape(case, seed))
    print("all agree")


def test_any_layer_in_tritons_interpreter(monkeypatch):
    use_the_interpreter(monkeypatch)
    assert output_of(start_python("from tests.kernels.test_convolutions import *; interpret_layers()")) == "all agree"


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_the_portable_kernels_compile_for(monkeypatch, architecture):
    monkeypatch.setattr(gpu, "architecture", lambda: architecture)
    image, wide = (ir.val("x", dtype, ir.Shape([1, 8, 4, 4])) for dtype in (ir.DataType.FLOAT16, ir.DataType.FLOAT))
    kernels = [
        attention.ShiftedSettings(32, attention.Tiles(64, 64, 4, 3)).kernel(1.0),
        conversion._kernel(wide, image, image.dtype, moves=1),
        norm.moments_kernel(image),
        doubling.doubling_kernel(image, axes=2, adds=True),
        Mixing(32, gives_moments=True).kernel(image.dtype, np.ones(32), Activation("elu")),
        norm.affine_kernel(NormNode(image, 2, np.ones(8), np.ones(8), 1e-5), 8),
        norm.normalise_kernel(image, norm.NormaliseSettings(1, True, False, True, Activation("silu"))),
    ]
    for groups in (1, 64):
        case = case_of(nn.Conv3d(64, 64, 3, groups=groups), [1, 64, 9, 9, 9], **EVERYTHING)
        kernels += map(kernel_of, alone(case.region, one_tiled(case, 0), case.shape))
    for case, family in (stem_layer(0), stem), (depthwise_layer(1), sliding):
        kernels.append(case.variants(family)[0].kernel(case.region))
    assert {"dense", "finish", "depthwise"} < {kernel.function for kernel in kernels}
    assert all(f"sm_{architecture}".encode() in kernel.code().cubin for kernel in kernels)
    assert max(kernel.code().shared_bytes for kernel in kernels) <= 99 * 1024  # which every one of them has


@pytest.mark.parametrize("seed", [7, 26, 33])
def test_no_index_is_computed_in_pairs_of_16_bits(seed, monkeypatch):
    """Layers with three channels then gave wrong results on Hopper."""
    built, compile_kernel = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *args: built.append(compile_kernel(*args)) or built[-1])
    one_tiled(any_layer(seed), seed).code()()
    assert built and not any("s16x2" in kernel.asm["ptx"] for kernel in built)


@pytest.mark.parametrize(
    ("family", "inputs", "outputs"),
    [(resident, 32, 32), (resident, 96, 48), (streamed, 64, 64), (streamed, 256, 256)],
    ids=lambda item: getattr(item, "__name__", None),
)
def test_the_compiler_lets_hoppers_products_overlap(family, inputs, outputs, monkeypatch):
    """Else it says so in its log, and the kernel takes half as long again."""
    logs, compile_program = [], binding.nvrtcCompileProgram

    def compile_and_tell(program, count, options):
        result = compile_program(program, count + 1, [*options, b"--ptxas-options=-v"])
        logs.append(bytearray(binding.nvrtcGetProgramLogSize(program)[1]))
        binding.nvrtcGetProgramLog(program, logs[-1])
        return result

    monkeypatch.setattr(binding, "nvrtcCompileProgram", compile_and_tell)
    monkeypatch.setattr(gpu, "architecture", lambda: gpu.HOPPER)
    nvrtc._remembered.cache_clear()
    case = case_of(
        nn.Conv3d(inputs, outputs, 3, padding=1), [1, inputs, 64, 64, 64], before=Activation("silu"), **EVERYTHING
    )
    variant = case.variants(family)[0]
    assert variant.code()().shared_bytes <= 227 * 1024
    assert f"'{variant.function}'".encode() in logs[0] and b"serialized" not in logs[0]


def test_swapped_products_compile_for_planes(monkeypatch):
    monkeypatch.setattr(gpu, "architecture", lambda: gpu.HOPPER)
    monkeypatch.setattr(streamed, "_TRIED", 99)
    (variant,) = (each for each in swappable_layer(0).variants(streamed) if each.is_swapped)
    assert variant.box == (1, 8, 1) and variant.code()().cubin


def on_the_gpu(node, shapes, inputs, outputs):
    step, stream = launch.Launch(launch.serialised(node), DEVICE), torch.cuda.current_stream()
    step.configure(0, shapes, stream.cuda_stream)
    step.enqueue([tensor.data_ptr() for tensor in (*inputs, *outputs)], 0, stream.cuda_stream)
    stream.synchronize()


@needs_gpu
@pytest.mark.parametrize("seed", range(48))
def test_any_layer(seed):
    case = any_layer(seed, "bf16" if seed % 7 == 0 else "fp16")
    variant = replace(one_tiled(case, seed), **{"is_split": False} if seed % 2 else {})
    for shape in (case.shape, other_shape(case, seed), [1, case.shape[1], *[8] * len(case.shape[2:])]):
        assert_computes(case, variant, partial(on_memory, on_the_gpu), shape)


@needs_hopper
@pytest.mark.parametrize("seed", range(48))
def test_dense_layers_on_hopper(seed):
    case = dense_layer(seed, "bf16" if seed % 7 == 0 else "fp16")
    variants = [*case.variants(resident), *case.variants(streamed)]
    assert variants
    for variant in variants:
        for shape in (case.shape, other_shape(case, seed), [1, case.shape[1], *[5] * len(case.shape[2:])]):
            assert_computes(case, variant, partial(on_memory, on_the_gpu), shape)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize(
    ("make", "family"), [(stem_layer, stem), (depthwise_layer, sliding)], ids=["stem", "depthwise"]
)
def test_first_and_depthwise_layers(make, family, seed):
    """Without a GPU, this checks their packed weights and their launches."""
    case = make(seed, "bf16" if seed % 7 == 0 else "fp16")
    variants, run = case.variants(family), partial(on_memory, on_the_gpu) if DEVICE.type == "cuda" else imitate
    for shape in (case.shape, other_shape(case, seed)):
        with nullcontext() if DEVICE.type == "cuda" else uncompiled():
            assert_computes(case, variants[seed % len(variants)], run, shape)


@needs_hopper
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("make", "form"), [(swappable_layer, "is_swapped"), (narrow_transposed_layer, "joins_phases")])
def test_swapped_products_and_joined_phases(monkeypatch, make, form, seed):
    monkeypatch.setattr(streamed, "_TRIED", 99)
    case = make(seed, "bf16" if seed == 7 else "fp16")
    (variant,) = (each for each in case.variants(streamed) if getattr(each, form))
    for batch, sizes in (3, (5, 19, 9)), (1, (40, 70, 50)):
        shape = [batch, case.shape[1], *sizes[-len(case.shape[2:]) :]]
        assert_computes(case, variant, partial(on_memory, on_the_gpu), shape)
