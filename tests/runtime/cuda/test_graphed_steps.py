"""When a chain's inner steps capture and drop their graph. tests/kernels replays real ones."""

import weakref

import pytest
import torch

from monai_trt.runtime.cuda.graphs import capture
from monai_trt.runtime.cuda.graphs.steps import GraphedSteps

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
