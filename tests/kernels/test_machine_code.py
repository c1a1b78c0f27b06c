"""What only the machine code for Hopper shows: when a kernel waits, and whether its products overlap."""

import re
import subprocess
from pathlib import Path

import onnx_ir as ir
import pytest

from monai_trt.kernels import gpu
from monai_trt.kernels.attention.geometry import HeadGeometry, Packing
from monai_trt.kernels.attention.settings import ShortSettings
from monai_trt.kernels.nodes import kernel_of
from monai_trt.kernels.partition import with_kernels
from monai_trt.kernels.partition.cutting import cut_at_kernels
from tests.kernels import tokens
from tests.kernels.cases import LOG, case, graph_of
from tests.kernels.test_tokens import exported

triton = pytest.importorskip("triton")

DISASSEMBLER = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"


def disassembled(code, folder):
    (folder / "code").write_bytes(code.cubin)
    return subprocess.run([DISASSEMBLER, "-c", folder / "code"], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("name", "functions"),
    [
        ("attention block", {"conversion", "affine", "normalise", "pipelined", "pooling"}),
        ("attention", {"dense", "shifted"}),
        ("mixed", {"doubling", "mixing", "streamed"}),
        ("SENet", {"streamed", "excitation"}),
        ("ConvNeXt", {"stem", "sliding", "layer_norm"}),
    ],
)
def test_no_kernel_touches_memory_before_its_wait_or_waits_for_each_product(monkeypatch, tmp_path, name, functions):
    tokens.lift_limits(monkeypatch)
    monkeypatch.setattr(gpu, "architecture", lambda: gpu.HOPPER)
    graph = exported(name)[1] if name in tokens.NETWORKS else graph_of(*case(name)[:2])
    model = with_kernels(graph.model, graph.conditions.profiles, True, tokens.Favours(winner="pipelined"), LOG)
    nodes = {link.op_type: link for link in cut_at_kernels(model) if hasattr(link, "op_type")}
    assert functions <= set(nodes)
    for function in functions:
        code = kernel_of(nodes[function]).code()
        text = disassembled(code, tmp_path)
        before, wait, _ = text.partition("ACQBULK")
        assert code.waits and wait and not re.search(r" (LDG|STG|UTMALDG|ATOMG|REDG)", before), function
        if function in ("pipelined", "shifted", "streamed"):
            assert text.count("WARPGROUP.DEPBAR") < text.count("HGMMA"), function


@pytest.mark.parametrize(("keys", "size"), [(17, 32), (208, 64), (320, 64)])
def test_the_scores_of_few_keys_stay_in_registers(monkeypatch, tmp_path, keys, size):
    monkeypatch.setattr(gpu, "architecture", lambda: gpu.HOPPER)
    settings = ShortSettings(HeadGeometry(1, size, 1, *[Packing()] * 4, ()), keys, ir.DataType.FLOAT16)
    text = disassembled(settings.kernel(1.0).code(), tmp_path)
    assert " STL" not in text and text.count("WARPGROUP.DEPBAR") == 2
