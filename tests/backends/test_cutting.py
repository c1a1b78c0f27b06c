"""The graphs between attention kernels. tests/gpu runs them with the kernel."""

import logging

import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests.export.rewrites.cases import run
from tests.graphs import export
from tests.helpers import assert_same, rand
from tests.networks import Attentive

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.packing import unpack
from monai_trt.backends.tensorrt import chain, cutting
from monai_trt.backends.tensorrt.build import build_plan


@pytest.fixture(autouse=True)
def _small_attention(monkeypatch):
    monkeypatch.setattr(cutting, "LEAST_SCORES", 2**12)


def links_of(model, inputs, precision="fp16", **args):
    return cutting.cut_at_attention(export(model, inputs, precision, **args)[0].model)


def widen_bf16(graph):
    """NumPy does not have it."""
    for value in ir.convenience.create_value_mapping(graph).values():
        if value.dtype == ir.DataType.BFLOAT16:
            value.type = ir.TensorType(ir.DataType.FLOAT)
            if (node := value.producer()) and node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)


def test_the_links_compute_the_network_and_build():
    model, x = Attentive(), rand(2, 8, 4, 4, 8)
    links = links_of(model, {"x": x})
    assert [isinstance(link, ir.Model) for link in links] == [True, False] * 3 + [True]
    plan = chain.build(links, lambda link: build_plan(link, "fp16", (), {}, logging.getLogger("monai_trt")))
    assert [part[1:4] for part in unpack(plan.removeprefix(chain.MAGIC))[1:]] == [b"trt"] * 4

    values = {"x": x.numpy(force=True)}
    for link in links:
        if isinstance(link, ir.Model):
            widen_bf16(link.graph)
            values |= run(link, {value.name: values[value.name] for value in link.graph.inputs})
        else:
            tensors = [torch.from_numpy(values[name]).float() for name in link.inputs]
            values[link.output] = nn.functional.scaled_dot_product_attention(*tensors, scale=link.scale).half().numpy()
    assert_same(tuple(torch.from_numpy(values[f"output_{index}"]).to(x.device) for index in range(3)), model(x), 5e-3)


@pytest.mark.parametrize(
    ("change", "sizes", "options"),
    [
        ({"is_causal": True}, (4, 4, 8), {}),
        ({"attn_mask": torch.eye(128)}, (4, 4, 8), {}),
        ({"head": 16}, (4, 4, 8), {}),
        ({}, (4, 4, 7), {}),
        ({}, (4, 4, 8), {"precision": "bf16"}),
        ({}, (4, 4, 8), {"dynamic_batchsize": [1, 2, 4]}),
    ],
)
def test_what_the_kernel_cannot_do_stays_in_tensorrt(change, sizes, options):
    assert not links_of(Attentive(**change), {"x": rand(2, 8, *sizes)}, **options)
