"""The stages of MAISI's seamless decoder, whose norms and layout cross the edges of their graphs."""

from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch

from monai_trt.maisi import build_network
from monai_trt.maisi.networks.stages import stages_of
from tests.graphs import export
from tests.helpers import DEVICE, assert_same, check, needs_gpu, rand
from tests.kernels.cases import Lottery, small_kernels  # noqa: F401
from tests.kernels.imitation import imitated
from tests.kernels.test_partition import built, fused  # which skips these tests without TensorRT-RTX

from monai_trt.backends.tensorrt.workarounds import for_tensorrt  # isort: skip
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.kernels.partition.layout import drop_outer_transposes
from monai_trt.runtime.cuda import chain

# The place of a stage in the decoder, and its steps.
STEPS = {
    "doubles": (6, ["doubling", "streamed", "mixing", "affine"]),
    "opens": (7, ["streamed", "affine", "dense"]),
    "closes": (8, ["streamed", "affine"]),
}


def case(name):
    stage = stages_of(build_network("demo", "autoencoder", DEVICE, num_channels=[16, 64, 64]).decoder)[STEPS[name][0]]
    channels = stage.convolution.in_channels
    inputs = {"image": rand(1, 3, 6, 5, channels).half()}
    if stage.norm:
        inputs |= {"scale": rand(1, channels, 1, 1, 1), "shift": rand(1, channels, 1, 1, 1)}
    return stage, inputs | ({"skip": rand(1, 3, 6, 5, channels).half()} if name == "closes" else {})


def graph_of(stage, inputs):
    with torch.autocast(DEVICE.type, torch.float16):
        return export(stage, inputs, "fp16")[0]


def imitate_stages():
    """In the process of test_partition that has Triton's interpreter."""
    for name in STEPS:
        stage, inputs = case(name)
        model = fused(graph_of(stage, inputs))
        moved, names = drop_outer_transposes(model), [value.name for value in model.graph.outputs]
        results = imitated(model, *(x.movedim(-1, 1) if key in moved else x for key, x in inputs.items()))
        results = [(x.movedim(1, -1) if key in moved else x).float() for key, x in zip(names, results, strict=True)]
        assert_same(results, list(stage(**{key: x.float() for key, x in inputs.items()}).values()), 5e-3)


@pytest.mark.parametrize("name", STEPS)
def test_no_step_only_copies_scales_or_sums_an_image(name):
    graph = graph_of(*case(name))
    model = for_tensorrt(fused(graph, on_hopper=True))
    drop_outer_transposes(model)
    assert ["engine" if isinstance(link, ir.Model) else link.op_type for link in cut_at_kernels(model)] == STEPS[name][
        1
    ]
    assert b'"channels_last": ["image", ' in built(graph, fused(graph, on_hopper=True))


def test_a_chain_shows_its_caller_the_channels_last():
    def configure(profile, shapes, stream):
        assert shapes == [(1, 8, 3, 4, 5), (1, 2, 3, 4, 5)]
        return [(1, 16, 6, 8, 10), (1, 2, 3, 4, 5)], 0

    step = type("Step", (SimpleNamespace,), {"__hash__": lambda _: 0})(inputs="ab", outputs="cd", configure=configure)
    step.dtypes = dict.fromkeys("abcd", torch.float16)
    plan = chain.loaded(chain.serialised(["c", "d"], [b""], ["a", "c"]), lambda _: [step])
    assert plan.configure(0, [(1, 3, 4, 5, 8), (1, 2, 3, 4, 5)], 0)[0] == [(1, 6, 8, 10, 16), (1, 2, 3, 4, 5)]


@needs_gpu
@pytest.mark.parametrize("name", STEPS)
def test_a_stage_on_a_gpu(name, hook, monkeypatch):
    monkeypatch.setattr("monai_trt.backends.tensorrt.GpuLayerTimer", lambda *_: Lottery(0))
    stage, inputs = case(name)
    with torch.autocast("cuda"):
        check(hook(stage, precision="fp16"), **inputs)
    assert "image" in stage._trt_compiler.engine._step._channels_last
