"""What is chosen and said on machines that we do not have. Only their versions and failures are made up."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import onnx_ir as ir
import pytest
import torch

from monai_trt import BuildError, trt_compile
from monai_trt.backends import choose_backend, driver
from monai_trt.backends.onnxruntime import OnnxRuntime
from monai_trt.errors import NeedsPyTorch
from monai_trt.kernels import triton_compiler
from monai_trt.kernels.convolution import tiled
from monai_trt.kernels.convolution.fusion import Fusion
from monai_trt.kernels.convolution.layer import Geometry
from monai_trt.maisi.job.memory import free_gb
from tests.helpers import Net, check, record, warnings_in

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends import tensorrt
from monai_trt.backends.tensorrt import library

CUDA = torch.device("cuda")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def answer(line):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "_first_gpu", driver._first_gpu.__wrapped__)
    return answer


@pytest.fixture
def architecture(monkeypatch):
    monkeypatch.setattr(tensorrt, "on_device", nullcontext)
    return lambda number: monkeypatch.setattr(tensorrt.TensorRT, "_architecture", lambda _: number)


@pytest.mark.parametrize(
    ("gpus", "extra", "said"),
    [
        ("8.9, 580.6, L4\n8.0, 580.6, A100", "rtx", ""),
        ("8.0, 590.1, NVIDIA A100", "tensorrt", ""),
        ("7.5, 590.1, Tesla T4", "tensorrt", ""),
        ("7.0, 580.65.06, Tesla V100", "", "the Tesla V100 has 7.0"),
        ("9.0, 550.54.15, NVIDIA H100", "", "Update it to 580"),
    ],
)
def test_the_demo_installs_what_suits_the_gpu(nvidia_smi, gpus, extra, said):
    nvidia_smi(gpus)
    script = "set -euo pipefail; source scripts/environment.sh; tensorrt_for_gpu"
    done = subprocess.run(["bash", "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip(), bool(done.stderr)) == (0, extra, bool(said)) and said in done.stderr


def test_the_hook_says_why_a_gpu_is_idle(nvidia_smi, monkeypatch, base, caplog):
    for name in "is_available", "is_initialized":
        monkeypatch.setattr(torch.cuda, name, lambda: False)
    nvidia_smi("NVIDIA A100, 550.54.15")
    for cuda, is_told in ("12.8", False), ("13.0", True):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert bool(driver.unusable_gpu()) == is_told
    check(trt_compile(Net().eval(), base), torch.randn(2, 4))
    (warning,) = warnings_in(caplog)
    assert "A100 is idle" in warning and "driver 550" in warning and "tensorrt-cu12" in warning


def test_a_tensorrt_that_cannot_start_leaves_the_call_to_pytorch(architecture, monkeypatch):
    architecture(80)
    monkeypatch.setattr(library.trt, "Runtime", lambda: None)  # which raises TypeError, as the real one does
    for name, kind in ("auto", NeedsPyTorch), ("tensorrt", BuildError):
        with pytest.raises(kind, match=r"cannot start CUDA.*cu12"):
            choose_backend(name, CUDA)


def test_older_gpus(architecture, monkeypatch):
    architecture(70)
    with pytest.raises(NeedsPyTorch, match=r"this GPU has 7\.0"):
        choose_backend("auto", CUDA)
    architecture(75)
    with pytest.raises(NeedsPyTorch, match=r"no 3D convolution.*pip install tensorrt"):
        choose_backend("auto", CUDA)
    monkeypatch.setattr(tensorrt, "IS_RTX", False)
    backend = choose_backend("auto", CUDA)
    assert backend.target("fp16").wire(torch.bfloat16) == torch.float32
    with pytest.raises(BuildError, match="no bf16"):
        backend.precision("bf16")


def test_classic_tensorrt_by_its_version(architecture, monkeypatch):
    architecture(80)
    monkeypatch.setattr(library.config, "USE_TENSORRT_RTX", False)
    monkeypatch.setattr(tensorrt, "IS_RTX", False)
    for version, is_chosen, opset in ("10.3.0", False, 21), ("10.14.1", True, 21), ("10.15.1", True, 23):
        monkeypatch.setitem(sys.modules, "tensorrt", classic := SimpleNamespace(__version__=version, IAttention=None))
        monkeypatch.setattr(tensorrt, "trt", classic)
        assert library._chosen() is (classic if is_chosen else sys.modules["tensorrt_rtx"])
        assert tensorrt.TensorRT(CUDA).target("fp16").opset == opset


def test_without_cuda_bindings_no_layer_waits_for_a_kernel(architecture, monkeypatch):
    architecture(86)
    assert "own_kernels" in tensorrt.TensorRT(CUDA).target("fp16").rewrites
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert tensorrt.TensorRT(CUDA).target("fp16") == tensorrt.TensorRT(CUDA, "none").target("fp16")


def test_tritons_version_is_in_the_keys(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A card")
    monkeypatch.setattr(triton_compiler, "_compiled", compiler := Mock(return_value=b"0\ncode"))
    environments = []
    for version in ("3.6.0", "3.6.0", "3.7.0"):
        monkeypatch.setattr(triton_compiler, "version", partial(str, version))
        triton_compiler.compiled("convolution", "dense", {}, (), {}, 4, 1)()
        environments.append(tensorrt.TensorRT(CUDA).environment())
    assert compiler.call_count == 2 and environments[0] == environments[1] != environments[2]


@pytest.mark.parametrize(
    ("gpu", "release", "is_ptx"), [(121, "3.5.1", True), (110, "3.6.0", True), (121, "3.6.0", False)]
)
def test_a_gpu_that_triton_does_not_know_gets_code_that_the_driver_compiles(monkeypatch, gpu, release, is_ptx):
    pytest.importorskip("triton", minversion="3.6")
    monkeypatch.setattr(triton_compiler, "version", lambda: release)
    monkeypatch.setattr("monai_trt.kernels.gpu.architecture", lambda: gpu)
    code = tiled.Tiled(Fusion(ir.DataType.FLOAT16, Geometry(16, 16)), 16, False, 64, 16).code()().cubin
    assert (b".target sm_80" in code and code.endswith(b"\0")) if is_ptx else code.startswith(b"\x7fELF")


def test_unified_memory_counts_the_page_cache_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**6, 10**11))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    for is_integrated, expected in (0, 1e-3), (1, free_gb(torch.device("cpu"))):
        monkeypatch.setattr(torch.cuda, "get_device_properties", Mock(return_value=Mock(is_integrated=is_integrated)))
        assert free_gb(CUDA) == pytest.approx(expected, rel=0.5)


def test_the_last_try_spells_out_attention(base, monkeypatch):
    """ONNX Runtime, too, refuses this mask in an Attention node."""

    def forward(self, x, mask):
        return torch.nn.functional.scaled_dot_product_attention(self.linear(x), x, x, mask)

    target = replace(OnnxRuntime().target("fp32"), opset=23)
    monkeypatch.setattr(OnnxRuntime, "target", lambda *_: target)
    check(model := trt_compile(Net(forward).eval(), base), torch.randn(2, 3, 6, 4), torch.randn(2, 1, 1, 6) > -0.5)
    assert b"Attention" not in Path(record(model).plans[0]).read_bytes()
