"""TensorRT-RTX builds real plans without a GPU. Running them is left to the tests that have one."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from monai_trt import BuildError, RunError
from monai_trt.backends import choose_backend
from monai_trt.backends.onnxruntime import Session
from monai_trt.errors import NeedsPyTorch
from monai_trt.graph import onnx_file
from monai_trt.reporting import Log
from tests.graphs import export
from tests.helpers import DEVICE, THREADS, Net, assert_same, rand
from tests.networks import NETWORKS

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt import build
from monai_trt.backends.tensorrt.build import build_engine, building
from monai_trt.backends.tensorrt.context import Context
from monai_trt.backends.tensorrt.library import LOG as TENSORRT_LOG
from monai_trt.backends.tensorrt.library import trt
from monai_trt.backends.tensorrt.limits import check_convolution_sizes
from monai_trt.backends.tensorrt.steps import build_steps
from monai_trt.backends.tensorrt.workarounds import for_tensorrt

LOG = Log(None, "net")


def plan_of(model, inputs, precision="fp16", build_args=None, **args):
    graph, _ = export(model, inputs, precision, **args)
    with building():
        return build_engine(graph.model, precision, graph.conditions.profiles, build_args or {}, LOG)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("name", NETWORKS)
def test_real_networks_build(name, precision):
    network, inputs = NETWORKS[name]()
    plan = plan_of(network, inputs, precision)
    assert plan[1:4] == b"trt" and b"output_0" in plan


def test_the_plan_holds_the_weights_in_its_precision():
    model = torch.nn.Linear(1024, 1024)
    sizes = [
        len(plan_of(model, {"input": rand(2, 1024)}, precision)) / 1024**2 for precision in ("fp16", "bf16", "tf32")
    ]
    assert sizes == pytest.approx([2, 2, 4], abs=0.3)


def test_a_padding_mask_gets_the_sizes_of_the_scores():
    def forward(self, x, mask):
        return torch.nn.functional.scaled_dot_product_attention(self.linear(x), x, x, mask)

    model, inputs = Net(forward), {"x": rand(2, 3, 6, 4), "mask": rand(2, 1, 1, 6) > -0.5}
    graph, _ = export(model, inputs, "tf32", dynamic_batchsize=[1, 2, 4])
    finished = for_tensorrt(graph.model)
    assert [node.inputs[3].shape[-2] for node in finished.graph if node.op_type == "Attention"] == [6]
    (result,) = Session(onnx_file.to_bytes(finished))(inputs, 0).values()  # which refuses a mask that is not expanded
    assert_same(result.to(DEVICE), model(**inputs))
    assert build_engine(finished, "tf32", graph.conditions.profiles, {}, LOG)[1:4] == b"trt"


def test_a_build_gives_no_warning(recwarn):
    assert plan_of(Net(), {"x": rand()}) and not list(map(str, recwarn))


def test_a_dynamic_batch_builds():
    assert plan_of(*NETWORKS["MAISI ControlNet"](), dynamic_batchsize=[1, 2, 4])[1:4] == b"trt"


def test_external_weights_build(monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 0)
    assert len(plan_of(torch.nn.Linear(512, 512), {"input": rand(2, 512)})) > 2 * 512**2


def test_a_failed_build_carries_the_log():
    with pytest.raises(BuildError, match=r"(?s)TensorRT's log.*linalg_det"):
        plan_of(Net(lambda self, x: torch.linalg.det(self.linear(x))), {"x": rand(4, 4)})


def test_each_thread_has_its_own_errors():
    def fail(name):
        TENSORRT_LOG.clear()
        builder = trt.Builder(TENSORRT_LOG)
        network = builder.create_network()
        network.add_input(name, trt.float32, (1,))
        assert network.add_input(name, trt.float32, (1,)) is None
        both.wait(60)
        del network
        assert TENSORRT_LOG.has_errors()
        TENSORRT_LOG.log(trt.ILogger.ERROR, name)
        both.wait(60)
        return TENSORRT_LOG.take()

    both = threading.Barrier(2)
    TENSORRT_LOG.clear()
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(fail, ["first", "second"])
    assert "first" in first and "second" not in first and "second" in second and "first" not in second
    assert not TENSORRT_LOG.has_errors()


def test_an_error_that_is_only_logged_fails_the_call(monkeypatch):
    """No plan can be loaded without a GPU, so the execution context is made up."""
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: Mock(cuda_stream=1))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: pytest.fail("it asked of another stream"))
    context = Context.__new__(Context)
    vars(context).update(
        inputs=[], outputs=[], _scratch_bytes=0, _is_in_callers_graph=False, _context=Mock(), _has_run=set()
    )
    TENSORRT_LOG.log(trt.ILogger.ERROR, "of an earlier call")
    context.enqueue([], 0, 0)
    context._context.execute_async_v3 = lambda _: TENSORRT_LOG.log(trt.ILogger.ERROR, "no valid engine configs") or True
    with pytest.raises(RunError, match="no valid engine configs"):
        context.enqueue([], 0, 0)


def test_classic_tensorrt_is_asked_to_size_its_scratch_for_each_call(monkeypatch):
    def timing_cache(config):
        asked.append(config.get_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10))
        return nullcontext()

    asked, config_class = [], build._config_class()
    for name, value in {
        "IS_RTX": False,
        "_config_class": lambda: config_class,
        "_with_timing_cache": timing_cache,
    }.items():
        monkeypatch.setattr(build, name, value)
    for build_args in ({}, {"preview_features": []}):
        plan_of(Net(), {"x": rand()}, build_args=build_args, dynamic_batchsize=[1, 2, 4])
    assert asked == [True, False]


def test_build_args(caplog):
    settings = {"builder_optimization_level": 5, "precision_constraints": "obey", "fp16": True, "use_dla": False}
    with caplog.at_level(logging.INFO, "monai_trt"):
        plan_of(Net(), {"x": rand()}, build_args=settings)
    assert [key for key in settings if f"'{key}' ignored" in caplog.text] == list(settings)[1:]
    with pytest.raises(ValueError, match="'builder_optimization_level'"):
        plan_of(Net(), {"x": rand()}, build_args={"builder_opt_level": 5})
    with pytest.raises(BuildError, match="'max_aux_streams' cannot be 'many'"):
        plan_of(Net(), {"x": rand()}, build_args={"max_aux_streams": "many"})


def test_classic_tensorrts_limit_on_convolutions():
    model = torch.nn.Conv3d(1, 1024, 1)
    for batch, size, fits in [(1, 127, True), (1, 128, False), (7, 64, True), (8, 64, False)]:
        graph, _ = export(model, {"input": rand(1, 1, size, size, size)}, "fp16", dynamic_batchsize=[1, 1, batch])
        if fits:
            check_convolution_sizes(graph.model, graph.conditions.profiles)
        else:
            with pytest.raises(BuildError, match="smaller tiles"):
                check_convolution_sizes(graph.model, graph.conditions.profiles)


def test_cuda_tensors_without_tensorrt(monkeypatch):
    monkeypatch.setitem(sys.modules, "monai_trt.backends.tensorrt", None)
    for name, kind in [("auto", NeedsPyTorch), ("tensorrt", BuildError)]:
        with pytest.raises(kind, match="pip install tensorrt"):
            choose_backend(name, torch.device("cuda"))


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16])
def test_a_scan_in_short_integers_builds(dtype):
    graph, _ = export(Net(lambda self, x: self.linear(x / 1000)), {"x": rand().abs().to(dtype)}, "fp16")
    plan = build_steps(graph.model, None, (), lambda part, _: build_engine(part, "fp16", (), {}, LOG), THREADS, LOG)
    assert plan[1:4] == b"trt"
