"""When a stretch captures and drops its graph. tests/gpu replays real ones."""

from types import SimpleNamespace

import pytest

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt import cuda_graph
from monai_trt.backends.tensorrt.stretch import Stretch

STREAM, RECORDING, CALLERS_CAPTURE = 1, 2, 3


@pytest.fixture
def events(monkeypatch):
    """A digit for a plain run at that address, and c, r and w for a capture, a replay and a wait."""
    events = []

    def capture(enqueue):
        enqueue(RECORDING)
        return SimpleNamespace(launch=lambda stream: events.append("r"))

    monkeypatch.setattr(cuda_graph, "capture", capture)
    monkeypatch.setattr(cuda_graph, "is_capturing", lambda stream: stream == CALLERS_CAPTURE)
    monkeypatch.setattr(cuda_graph, "wait_for", lambda stream: events.append("w"))
    return events


def run(events, addresses, stream=STREAM, capturable=True):
    def enqueue(scratch, stream):
        events.append("c" if stream == RECORDING else str(scratch))

    stretch = Stretch(enqueue, lambda stream: capturable)
    for address in addresses:
        stretch.forget(STREAM) if address == "-" else stretch.enqueue(int(address), stream)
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
