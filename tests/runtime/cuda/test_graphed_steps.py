"""When a chain's inner steps capture and drop their graph. tests/kernels replays real ones."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch

from monai_trt.runtime.cuda.graphs import capture, exclusion
from monai_trt.runtime.cuda.graphs.steps import GraphedSteps
from tests.helpers import DEVICE, needs_gpu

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

    steps = GraphedSteps(enqueue, lambda stream: capturable)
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
    steps = GraphedSteps(lambda scratch, stream: events.append(str(scratch)), lambda stream: True)
    for _ in range(3):
        steps.enqueue(1, STREAM)
    weakref.finalize(steps._graph, events.append, "destroyed")
    events.clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        steps.enqueue(2, CALLERS_CAPTURE)
    steps.enqueue(1, STREAM)
    assert events == ["2", "w", "destroyed", "1"]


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

    steps = GraphedSteps(enqueue, lambda stream: True)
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
        with exclusion.no_capture:
            pause()

    steps = GraphedSteps(lambda scratch, stream: events.append("c" if stream == RECORDING else "1"), lambda _: True)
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

    steps = GraphedSteps(enqueue, lambda _: True)
    for _ in range(3):
        steps.enqueue(memory.data_ptr(), stream.cuda_stream)
    assert len(waits) == 1 and waits[0].exception(timeout=60) is None and steps._graph is not None
    torch.cuda.synchronize()
    memory.zero_()
    torch.cuda.synchronize()
    steps.enqueue(memory.data_ptr(), stream.cuda_stream)
    stream.synchronize()
    assert len(waits) == 1 and bool((memory == 7).all())
