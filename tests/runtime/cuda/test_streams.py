import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from monai_trt import release
from monai_trt.maisi.sampler import _to_host
from monai_trt.runtime.overlap import OverlappedChecks
from tests.helpers import Net, assert_same, check, needs_gpu, rand, record, warnings_in

pytestmark = needs_gpu


def is_replayed(model):
    (piece,) = model._trt_compiler.engine._step._pieces
    return piece._graph is not None


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_each_thread_on_a_stream_of_its_own(hook, use_cuda_graph):
    model = hook(Net(), dynamic_batchsize=[1, 64, 4096], use_cuda_graph=use_cuda_graph)
    check(model, rand())

    def work(batch):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            pairs = []
            for _ in range(20):
                x = torch.full((batch, 4), torch.nan, device="cuda")
                torch.cuda._sleep(2_000_000)  # an engine that ignored the stream would read NaN
                x.normal_()
                pairs.append((model(x).clone(), model.orig_forward(x)))
            for pair in pairs:
                assert_same(*pair)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, [1, 64, 64, 4096]))
    assert record(model).engine_calls == 81
    kept = [check(model, rand()) for _ in range(200)]  # which take any memory that a call gives back
    assert len({y.data_ptr() for y in kept}) == 200 and is_replayed(model)


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_a_call_does_not_wait_for_its_engine(hook, caplog, monkeypatch, use_cuda_graph):
    model = hook(Net(lambda self, x, scale: self.linear(x) * scale), precision="fp16", use_cuda_graph=use_cuda_graph)
    for _ in range(10):
        check(model, x := rand(64, 4), 2.0, _tolerance=2e-2)
    engine = type(model._trt_compiler.engine)
    run = engine.__call__
    monkeypatch.setattr(engine, "__call__", lambda *args: (run(*args), torch.cuda._sleep(4_000_000_000))[0])
    gc.collect()  # freeing an earlier test's engine does wait
    torch.cuda.synchronize()
    model(x, 3.0)
    assert not torch.cuda.current_stream().query()
    assert is_replayed(model) and not warnings_in(caplog)


def test_a_new_shape_on_a_thread_that_has_not_used_the_gpu(hook):
    model, x = hook(Net(), dynamic_batchsize=[1, 2, 4]), rand(3, 4)
    check(model, rand())
    with ThreadPoolExecutor(1) as threads:
        assert_same(threads.submit(model, x).result(), model.orig_forward(x))


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_the_callers_own_cuda_graph_outlasts_other_shapes_and_the_engine(hook, use_cuda_graph):
    options = {"precision": "fp16", "dynamic_batchsize": [1, 2, 64], "use_cuda_graph": use_cuda_graph}
    model, x = hook(Net(), verify=False, **options), rand()
    check(model, rand(64, 4), _tolerance=2e-2), check(model, x, _tolerance=2e-2)
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    for event in (int, lambda: check(model, rand(64, 4), _tolerance=2e-2), lambda: release(model)):
        event(), gc.collect(), torch.cuda.empty_cache(), x.normal_()
        graph.replay()
        assert_same(result, model.orig_forward(x), 2e-2)
    assert record(model).fallback_calls == 0


@torch.no_grad()
def test_by_default_the_callers_own_cuda_graph_follows_the_weights(hook, caplog):
    check(model := hook(Net()), x := rand())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    model.linear.bias.add_(1)
    graph.replay()
    assert_same(result, model.orig_forward(x))
    assert "verify=False" in warnings_in(caplog)[0]


def test_a_generated_volume_is_on_the_host_when_it_is_returned():
    volume = torch.zeros(64, 64, 64, device="cuda")
    _to_host(volume), torch.cuda.synchronize()  # allocating pinned memory might wait
    torch.cuda._sleep(500_000_000)
    assert (_to_host(volume.fill_(7)) == 7).all()


def test_a_model_that_moves_between_devices(hook):
    model = hook(Net(lambda self, x: (self.linear(x), self.linear(x).cpu())))
    for device, backend in [("cuda", "tensorrt"), ("cpu", "onnxruntime"), ("cuda", "tensorrt")]:
        check(model.to(device), rand().to(device))
        assert record(model).backend == backend
    assert record(model).builds == 2


def test_without_tensorrt_pytorch_answers(hook, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "monai_trt.backends.tensorrt", None)
    model = hook(Net())
    check(model, rand(), _engines=0), check(model, rand(), _engines=0)
    assert len(warnings_in(caplog)) == 1 and "pip install tensorrt" in warnings_in(caplog)[0]


def test_checks_go_ahead_of_an_engine_that_they_had_to_wait_for():
    overlap, device, order = OverlappedChecks(), torch.device("cuda:0"), []

    def call(waits):
        def compute():
            order.append("engine"), torch.cuda._sleep(200_000_000)

        def queue_checks():
            order.append("checks"), torch.cuda._sleep(50_000_000 * waits)
            return torch.cuda.synchronize if waits else lambda: None

        order.clear(), overlap.run(device, compute, queue_checks), torch.cuda.synchronize()
        return order[0]

    assert [call(waits) for waits in (True, False, True, True, False)] == ["engine"] * 4 + ["checks"]


@pytest.mark.parametrize("crowded", [False, True])
def test_checks_see_what_was_queued_before_the_call(hook, monkeypatch, crowded):
    monkeypatch.setattr("monai_trt.runtime.overlap._MOST_LATE_CALLS", 0 if crowded else -1)
    model, x = hook(Net()), rand()
    check(model, x), check(model, x)
    torch.cuda._sleep(200_000_000)
    model.linear.weight.data.mul_(-2)
    assert_same(model(x), model.orig_forward(x))
    assert record(model).engine_calls == 3
