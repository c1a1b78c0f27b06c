"""Lets a call's checks run on the GPU while its engine does, so that they neither delay it nor wait for it."""

from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import TypeVar

import torch

from monai_trt.process.patches import do_nothing

Outputs = TypeVar("Outputs")
Findings = TypeVar("Findings")
Queue = Callable[[], Callable[[], Findings]]  # it queues work, and its result waits for that

_LATE = 1e-3  # seconds that the host waits for the checks, beyond the work before the call
_MOST_LATE_CALLS = 2  # in a row. One alone may have met a hiccup


class OverlappedChecks:
    """Runs checks on a second stream, or ahead of the engine once they have kept being late.

    Some engines leave no room beside them. Their checks would end with them, and the GPU would then idle until the host
    has made the next call.
    """

    def __init__(self) -> None:
        self._late = 0
        self._ends: list[torch.cuda.Event] = []  # of the last checks and their engine, if the host waited for long

    def run(
        self,
        device: torch.device,
        compute: Callable[[], Outputs],
        queue_checks: Queue[Findings],
        meanwhile: Callable[[], None] = do_nothing,
    ) -> tuple[Outputs, Findings]:
        """Returns the outputs and the findings. It waits for the checks, which see earlier work, but not the engine.

        `meanwhile` is work for the host, which runs once all is queued.
        """
        if device.type != "cuda" or is_capturing(device) or self._are_late():
            checked, outputs = queue_checks(), compute()
            meanwhile()
            return outputs, checked()
        current, side = torch.cuda.current_stream(device), _stream(device)
        ready, outputs = current.record_event(), compute()
        side.wait_event(ready)
        with torch.cuda.device(device):  # torch.cuda.stream does the same, but asks for the devices several times
            try:
                torch.cuda.set_stream(side)
                checked = queue_checks()
                meanwhile()
                ready.synchronize()
                started, findings = perf_counter(), checked()
                if perf_counter() - started > _LATE:
                    self._ends = [each.record_event(torch.cuda.Event(enable_timing=True)) for each in (side, current)]
            except BaseException:
                side.synchronize()  # it may still be reading what the caller is about to free
                raise
            finally:
                torch.cuda.set_stream(current)
        return outputs, findings

    def _are_late(self) -> bool:
        """A long wait does no harm if the engine ran on for longer still."""
        ends, self._ends = self._ends, []
        if self._late != _MOST_LATE_CALLS:
            have_ended = bool(ends) and all(each.query() for each in ends)
            self._late = self._late + 1 if have_ended and ends[0].elapsed_time(ends[1]) < 1000 * _LATE else 0
        return self._late == _MOST_LATE_CALLS


def is_capturing(device: torch.device) -> bool:
    """Whether the caller is recording a CUDA graph, during which no value can be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
