"""When a CUDA graph is captured and dropped, and which memory it touches."""

import ctypes
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from monai_trt import trt_compile
from monai_trt.runtime.cuda.chain import Chain
from monai_trt.runtime.cuda.graphs import capture, exclusion
from monai_trt.runtime.cuda.graphs.replay import Replay
from tests.helpers import DEVICE, check, needs_gpu, rand

STREAM, RECORDING, CALLERS_CAPTURE = 1, 2, 3


@pytest.fixture
def events(monkeypatch):
    """A digit for a plain run at that address, and c, r and w for a capture, a replay and a wait."""
    events = []

    class Graph:
        def launch(self, stream):
            events.append("r")

    def record(enqueue):
        enqueue(RECORDING)
        return Graph()

    monkeypatch.setattr(capture, "record", record)
    monkeypatch.setattr(capture, "is_capturing", lambda stream: stream == CALLERS_CAPTURE)
    monkeypatch.setattr(capture, "wait_for", lambda stream: events.append("w"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    return events


def run(events, addresses, stream=STREAM, capturable=True):
    def enqueue(scratch, stream):
        events.append("c" if stream == RECORDING else str(scratch))

    steps = Replay(enqueue, lambda stream: capturable)
    for address in addresses:
        steps.forget(STREAM) if address == "-" else steps.enqueue(int(address), stream)
    return "".join(events)


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        ("1111", "11crr"),
        ("121212", "121212"),
        ("11122222", "11crw2222cr"),  # a capture that did not pay off makes the next one wait
        ("1" * 40 + "222", "11c" + "r" * 38 + "w22cr"),
        ("111-1", "11crw1"),  # new shapes
    ],
)
def test_a_graph_serves_one_address_and_shape(events, addresses, expected):
    assert run(events, addresses) == expected


@pytest.mark.parametrize("options", [{"stream": CALLERS_CAPTURE}, {"capturable": False}])
def test_steps_that_cannot_be_captured_are_launched(events, options):
    assert run(events, "11111", **options) == "11111"


def test_a_graph_outlives_the_callers_own_capture(events, monkeypatch):
    steps = Replay(lambda scratch, stream: events.append(str(scratch)), lambda stream: True)
    for _ in range(3):
        steps.enqueue(1, STREAM)
    weakref.finalize(steps._graph, events.append, "destroyed")
    events.clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        steps.enqueue(2, CALLERS_CAPTURE)
    steps.enqueue(1, STREAM)
    assert events == ["2", "w", "destroyed", "1"]


class Doubling:
    """A step on the host's memory, whose launches on the recording stream are kept for later."""

    inputs, outputs, dtypes = ["x"], ["y"], dict.fromkeys("xy", torch.uint8)

    def configure(self, profile, shapes, stream):
        self.size = shapes[0][0]
        return [(2 * self.size,)], self.size

    def enqueue(self, addresses, scratch, stream):
        def launch(size=self.size):
            ctypes.memmove(scratch, addresses[0], size)
            for half in (0, size):
                ctypes.memmove(addresses[1] + half, scratch, size)

        self.recorded = launch if stream == RECORDING else launch()

    def is_capturable(self, stream):
        return True


def test_a_replayed_step_touches_only_the_memory_of_its_call(events, monkeypatch):
    def record(enqueue):
        enqueue(RECORDING)
        launch = inner.recorded
        return SimpleNamespace(launch=lambda stream: (events.append("r"), launch()))

    monkeypatch.setattr(capture, "record", record)
    monkeypatch.setattr(capture, "copy", lambda target, source, size, stream: ctypes.memmove(target, source, size))
    step, blocks = Chain([inner := Doubling()], ["y"]), torch.zeros(2, 2**13, dtype=torch.uint8)
    for size, turns in [(700, "00001000000"), (0, "0"), (1000, "1" * 10)]:
        (shape,), needed = step.configure(0, [(size,)], STREAM)
        for block in map(int, turns):
            x, y = torch.randint(1, 255, (size,), dtype=torch.uint8), torch.zeros(shape, dtype=torch.uint8)
            step.enqueue([x.data_ptr(), y.data_ptr()], blocks.zero_()[block].data_ptr(), STREAM)
            assert torch.equal(y, x.repeat(2)) and not blocks[1 - block].any() and not blocks[block, needed:].any()
    assert "".join(events) == "rrwrrwrr"


def test_a_step_that_cannot_be_captured_still_runs(events, monkeypatch):
    monkeypatch.setattr(Doubling, "is_capturable", lambda *_: False)
    monkeypatch.setattr(capture, "copy", lambda target, source, size, stream: ctypes.memmove(target, source, size))
    step, x, y = Chain([Doubling()], ["y"]), torch.ones(1, dtype=torch.uint8), torch.zeros(2, dtype=torch.uint8)
    scratch = torch.empty(step.configure(0, [(1,)], STREAM)[1], dtype=torch.uint8)
    for _ in range(6):
        step.enqueue([x.data_ptr(), y.zero_().data_ptr()], scratch.data_ptr(), STREAM)
    assert y.all() and step.has_failed_to_capture


@pytest.fixture
def other():
    with ThreadPoolExecutor(1) as threads:
        threads.submit(int).result()
        yield threads


@pytest.fixture
def cupy_pool(monkeypatch):
    """CuPy is imported, as MONAI does wherever it is installed, but holds no memory."""
    pool = SimpleNamespace(total_bytes=lambda: 0)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(get_default_memory_pool=lambda: pool))
    return pool


def test_a_thread_that_synchronises_waits_for_the_capture(events, other, monkeypatch):
    device, waits = SimpleNamespace(synchronize=lambda: events.append("s")), []
    monkeypatch.setattr(exclusion, "DEVICE_WIDE_CALLS", [(device, "synchronize")])

    def enqueue(scratch, stream):
        if stream == RECORDING:
            waits.append(other.submit(lambda: device.synchronize()))
            wait(waits, timeout=0.2)
            events.append("c")

    steps = Replay(enqueue, lambda stream: True)
    for _ in range(3):
        steps.enqueue(1, STREAM)
    waits[0].result(timeout=60)
    assert [event for event in events if event != "r"] == ["c", "s"]


@pytest.mark.parametrize("obstacle", ["a wait for the device", "a build", "cuDNN's timing", "CuPy's arrays"])
def test_a_capture_is_put_off_while_it_could_harm_another_thread(events, other, cupy_pool, monkeypatch, obstacle):
    started, finish = threading.Event(), threading.Event()

    def pause():
        started.set()
        finish.wait(60)

    def build():
        with exclusion.no_capture():
            pause()

    steps = Replay(lambda scratch, stream: events.append("c" if stream == RECORDING else "1"), lambda _: True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.memory, "is_initialized", pause)  # which empty_cache() asks first
        patch.setattr(torch.backends.cudnn, "benchmark", obstacle == "cuDNN's timing")
        cupy_pool.total_bytes = lambda: 512 * (obstacle == "CuPy's arrays" and not finish.is_set())
        busy = other.submit({"a wait for the device": torch.cuda.empty_cache, "a build": build}.get(obstacle, pause))
        assert started.wait(60)
        for _ in range(4):
            steps.enqueue(1, STREAM)
        finish.set()
        busy.result()
    steps.enqueue(1, STREAM)
    assert "".join(events) == "1111cr"


@needs_gpu
@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_real_captures_and_another_threads_synchronisation_both_succeed(other, monkeypatch, module):
    driver = pytest.importorskip("cuda.bindings.driver")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    memory, stream, waits = torch.zeros(256, dtype=torch.uint8, device=DEVICE), torch.cuda.Stream(), []
    torch.cuda.synchronize()

    def disturb():
        torch.empty(2**25, device=DEVICE)  # so that there is something to free
        module.empty_cache()
        module.synchronize()

    def enqueue(scratch, on):
        assert not driver.cuMemsetD8Async(scratch, 7, memory.numel(), on)[0]
        if on != stream.cuda_stream:
            waits.append(other.submit(disturb))
            wait(waits, timeout=0.3)

    steps = Replay(enqueue, lambda _: True)
    for _ in range(3):
        steps.enqueue(memory.data_ptr(), stream.cuda_stream)
    assert len(waits) == 1 and waits[0].exception(timeout=60) is None and steps._graph is not None
    torch.cuda.synchronize()
    memory.zero_()
    torch.cuda.synchronize()
    steps.enqueue(memory.data_ptr(), stream.cuda_stream)
    stream.synchronize()
    assert len(waits) == 1 and bool((memory == 7).all())


@needs_gpu
def test_a_graph_leaves_tensors_alone_that_another_thread_makes_in_the_middle_of_its_call(tmp_path, other, monkeypatch):
    def hooked(name):
        layers = [m for _ in range(4) for m in (nn.Conv3d(16, 16, 3, padding=1), nn.InstanceNorm3d(16), nn.ReLU())]
        return trt_compile(nn.Sequential(*layers).cuda().eval(), tmp_path / name, {"use_cuda_graph": True})

    first, larger, x, bystanders = hooked("first"), hooked("larger"), rand(1, 16, 64, 64, 64), []
    check(larger, big := rand(1, 16, 128, 128, 128), _tolerance=2e-2)

    @torch.no_grad()
    def disturb():
        larger(big), torch.cuda.empty_cache()
        bystanders.extend(torch.full((engine._scratch_bytes,), 7, dtype=torch.uint8, device=DEVICE) for _ in range(64))

    def paused(call):
        def run(*args):
            jobs.append(other.submit(disturb))
            wait(jobs, timeout=1)  # the other thread must wait for its turn once this call has its memory
            return call(*args)

        return run

    for place in ("_configure", "launch"):  # before the call has its scratch memory, and after
        for _ in range(40):
            check(first, x, _tolerance=2e-2)
        engine, jobs = first._trt_compiler.engine, []
        owner = engine if place == "_configure" else engine._step._pieces[0]._graph
        with monkeypatch.context() as patch:
            patch.setattr(owner, place, paused(getattr(owner, place)))
            check(first, x, _tolerance=2e-2)
        jobs[0].result(timeout=60)
        assert len(bystanders) == 64 and all((tensor == 7).all() for tensor in bystanders)
        bystanders.clear()


@needs_gpu
def test_another_thread_may_use_the_default_stream_while_side_streams_are_captured(hook, other, monkeypatch):
    class Branches(nn.ModuleList):
        def forward(self, *images):
            return [branch(image) for branch, image in zip(self, images, strict=True)]

    def record(enqueue, original=capture.record):
        def disturbed(stream):
            enqueue(stream)
            sums.append(other.submit(lambda: float(ones.sum())).result(timeout=60))

        graphs.append(original(disturbed))
        return graphs[-1]

    graphs, sums, ones = [], [], torch.ones(8, device=DEVICE)
    monkeypatch.setattr(capture, "record", record)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    model = Branches(nn.Sequential(nn.Conv2d(8, n, 3), nn.ReLU(), nn.Conv2d(n, 8, 3)) for n in (16, 32, 48))
    hook(model, precision="fp16", use_cuda_graph=True, build_args={"max_aux_streams": 2})
    for _ in range(8):
        check(model, *(rand(1, 8, 32, 32) for _ in model), _tolerance=1e-2)
    assert model._trt_compiler.engine._step.steps[0]._side_streams
    assert graphs and all(graphs) and set(sums) == {8}
