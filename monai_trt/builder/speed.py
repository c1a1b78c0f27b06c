"""How much faster than PyTorch a new engine is."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from monai_trt.call.signature import Call
from monai_trt.runtime.runner import Runner

_RUNS, _SECONDS = 5, 0.15  # for each side, whichever comes first
_MOST_RUNS, _MOST_SECONDS = 20, 0.5  # while its times vary
_STEADY = 1.25  # times the best run, within which the median must lie
_CLEARLY, _NOTICEABLY = 1.25, 1e-3  # times as long, and seconds longer


class Speed(NamedTuple):
    """The best times of one call in PyTorch and in an engine."""

    pytorch: float  # seconds
    engine: float
    is_steady: bool

    @property
    def speedup(self) -> float | None:
        """How many times as fast the engine is, to two digits. None if the times varied, as on a busy machine."""
        return float(f"{self.pytorch / self.engine:.2g}") if self.is_steady else None

    @property
    def is_clearly_slower(self) -> bool:
        """Whether the engine is slower by more than noise."""
        return self.engine > _CLEARLY * self.pytorch + _NOTICEABLY


def measure_speed(runner: Runner, forward: Callable[..., object], call: Call) -> Speed:
    """Times a few runs of PyTorch and of the engine, which must both be warm."""
    writes = any(output.written_to is not None for output in runner.plan.manifest.outputs)

    def in_pytorch() -> float:
        args, kwargs = call.arguments(call.copies() if writes else call.given)
        return _seconds(call, forward, *args, **kwargs)

    with torch.no_grad():
        return speed_of(in_pytorch, lambda: _seconds(call, runner.compute, call))


def speed_of(pytorch: Callable[[], float], engine: Callable[[], float]) -> Speed:
    """Repeats two timings, and for longer while their results vary."""
    theirs, ours = _times(pytorch), _times(engine)
    return Speed(min(theirs), min(ours), _is_steady(theirs) and _is_steady(ours))


def _times(timing: Callable[[], float]) -> list[float]:
    times = [timing()]
    while len(times) < _RUNS and sum(times) < _SECONDS:
        times.append(timing())
    while not _is_steady(times) and len(times) < _MOST_RUNS and sum(times) < _MOST_SECONDS:
        times.append(timing())
    return times


def _is_steady(times: list[float]) -> bool:
    """One run alone counts only if it is too long to repeat."""
    return statistics.median_high(times) <= _STEADY * min(times) if len(times) > 1 else times[0] >= _MOST_SECONDS


def _seconds(call: Call, function: Callable[..., object], /, *args: object, **kwargs: object) -> float:
    device = call.spec.device
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    function(*args, **kwargs)
    wait()
    return time.perf_counter() - started
