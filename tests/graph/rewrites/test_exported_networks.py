"""The patterns are those that torch exports, and TensorRT builds what replaces them."""

import numpy as np
import pytest
import torch
from monai.networks.blocks import UnetrUpBlock
from monai.networks.nets.swin_unetr import BasicLayer, compute_mask
from torch import nn

from monai_trt.export.adapters import adapt, window_mask
from monai_trt.graph.precision import Precision, lowered
from monai_trt.graph.rewrites import GENERAL, WITHOUT_KERNELS
from monai_trt.reporting import Log
from tests.graph.rewrites import cases
from tests.graph.rewrites.cases import apply_rewrites
from tests.helpers import DEVICE, Net, rand
from tests.networks import NETWORKS


def exported(network, inputs, opset=23, **options):
    network = adapt(network.to(DEVICE).eval())
    model = torch.onnx.export(network, (), kwargs=inputs, opset_version=opset, verbose=False, **options).model
    tensors = torch.utils._pytree.tree_leaves(inputs)
    return model, {value.name: item.numpy(force=True) for value, item in zip(model.graph.inputs, tensors, strict=True)}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("UNet", {"single_slope": 6, "transposed_convolution": 2}),
        ("SegResNet", {"linear_upsampling": 1}),
        ("MAISI UNet", {"nearest_into_convolution": 1, "nearest_upsampling": 1, "transposed_convolution": 1}),
        ("MAISI decoder", {"linear_into_convolution": 2}),
    ],
)
def test_networks(name, changes):
    model, feeds = exported(*NETWORKS[name]())
    cases.assert_rewritten(model, feeds, tolerance=1e-4, **changes)
    assert not {"Resize", "ConvTranspose"} & set(cases.operators(model))


def test_swin_unetrs_decoder_block():
    inputs = {"inp": rand(1, 4, 3, 5), "skip": rand(1, 2, 6, 10)}
    model, feeds = exported(UnetrUpBlock(2, 4, 2, 3, 2, "instance"), inputs, opset=18)
    cases.assert_rewritten(model, feeds, transposed_convolution=1)


def test_swin_unetrs_mask_and_position_bias():
    model, feeds = exported(BasicLayer(4, 2, 2, (10, 10), [0.0, 0.0]), {"x": rand(1, 4, 96, 96)})
    expected = cases.run(model, feeds)
    assert "GatherND" in cases.operators(model)
    apply_rewrites(model, ["constants"])
    assert not {"ScatterND", "GatherND"} & set(cases.operators(model))
    torch.testing.assert_close(cases.run(model, feeds), expected)


def test_swin_unetrs_windows_with_a_dynamic_batch():
    layer, dynamic = BasicLayer(4, 2, 2, (3, 3), [0.0, 0.0]), {"x": {0: "batch"}}
    model, _ = exported(layer, {"x": rand(2, 4, 6, 9)}, dynamic_shapes=dynamic)
    cases.assert_rewritten(model, aligned_keys=2)


@pytest.mark.parametrize(
    "settings", [((14, 21, 7), (7, 7, 7), (3, 3, 3)), ((14, 6, 3), (7, 6, 3), (3, 0, 0)), ((4, 10), (4, 5), (0, 2))]
)
def test_the_window_mask_is_monais(settings):
    assert torch.equal(window_mask(*settings, DEVICE), compute_mask(*settings, DEVICE))


@pytest.mark.parametrize("opset", [18, 23])
def test_sizes_with_a_dynamic_batch(opset):
    def forward(self, x):
        x = nn.functional.interpolate(x, size=(6, 10), mode="bilinear")
        return nn.functional.interpolate(x, size=(12, 20), mode="nearest")

    model, _ = exported(Net(forward), {"x": rand(2, 4, 3, 5)}, opset, dynamic_shapes={"x": {0: "batch"}})
    cases.assert_rewritten(model, linear_upsampling=1, nearest_upsampling=1)


def test_tensorrt_builds_all_of_them_in_fp16():
    pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")
    from monai_trt.backends.tensorrt.build import build_engine

    nodes = [
        cases.node("Neg", "w2", "negated"),
        cases.node("ConvTranspose", "x,negated", "a", strides=[2] * 3),
        cases.node("ConvTranspose", "a,w3", "b", strides=[2] * 3, pads=[1] * 6, output_padding=[1] * 3),
        cases.node("Resize", "a,,s", "nearest", **cases.NEAREST),
        cases.node("Conv", "nearest,w3", "c", pads=[1] * 6),
        cases.node("Resize", "a,,s", "linear", **cases.LINEAR),
        cases.node("Conv", "linear,w3", "d", pads=[1] * 6),
        cases.node("Resize", "a,,s", "e", **cases.LINEAR),
        cases.node("Max", "b,c,d,e,nearest", "y"),
    ]
    weights = {"w2": cases.random(8, 8, 2, 2, 2), "w3": cases.random(8, 8, 3, 3, 3)}
    model = cases.model_of(nodes, {"x": ["batch", 8, 2, 3, 4]}, {**weights, "s": np.float32([1, 1, 2, 2, 2])})
    names = {*GENERAL, *WITHOUT_KERNELS} - {"batch_norm", "single_key", "single_slope", "aligned_keys"}
    names -= {"empty_padding", "growing_joins", "joint_projection", "patch_embedding", "single_token"}
    assert all(apply_rewrites(model, names).values())
    model = lowered(model, Precision("fp16"))
    assert cases.operators(model).count("Cast") == 2  # of the input and the output: nothing between goes back to fp32
    profile = {"x": [[batch, 8, 2, 3, 4] for batch in (1, 2, 4)]}
    assert build_engine(model, "fp16", (profile,), {}, Log(None, "net"))[1:4] == b"trt"
