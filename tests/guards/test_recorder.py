"""What runs in the middle of forward() without being part of it."""

import gc
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from monai_trt.guards.recorder import Recorder
from monai_trt.process.tracing import untraced
from tests.helpers import Net

TIMES = []


def note_time(*_):
    TIMES.append(time.time())


class Timer:
    def __call__(self, number, frame):
        note_time()


@contextmanager
def on_collection(callback):
    gc.callbacks.append(callback)
    yield gc.collect
    gc.callbacks.remove(callback)


@contextmanager
def on_signal(handler):
    before = signal.signal(signal.SIGTERM, handler)
    yield partial(signal.raise_signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("callback", [note_time, Timer(), partial(note_time, 1)])
@pytest.mark.parametrize("installed", [on_collection, on_signal])
@pytest.mark.parametrize("asks_too", [False, True])
def test_a_callback_that_reads_the_clock_is_not_forward(installed, callback, asks_too):
    TIMES.clear()
    callbacks = list(gc.callbacks)
    with installed(callback) as interrupt:
        model = Net(lambda self, x: (interrupt(), asks_too and note_time(), x))
        with Recorder(model).closely() as recorder:
            model(torch.ones(1))
    assert len(TIMES) > asks_too and gc.callbacks == callbacks
    assert recorder.outside == ("time.time()" if asks_too else None)
    assert any("TIMES" in chain for chain in recorder.chains) == asks_too


def test_tracing_goes_on_after_an_untraced_call_that_raised():
    def fail():
        note_time()
        raise KeyError

    called, before = [], sys.gettrace()
    sys.settrace(lambda frame, *_: called.append(frame.f_code.co_name))
    try:
        with pytest.raises(KeyError):
            untraced(fail)
        note_time()
    finally:
        sys.settrace(before)
    assert called.count("note_time") == 1 and "fail" not in called
