"""Lets a call's checks run on the GPU beside its engine, so that they neither delay it nor wait for it."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch


class Beside:
    """Make it before the engine is launched."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._ready = device, None
        if device.type == "cuda" and not is_capturing(device):
            self._ready = torch.cuda.current_stream(device).record_event()

    def stream(self) -> AbstractContextManager[Any]:
        """Its work follows only what the caller had queued by then. Wait for that work before leaving."""
        if self._ready is None:
            return nullcontext()
        (stream := _stream(self._device)).wait_event(self._ready)
        return torch.cuda.stream(stream)


def is_capturing(device: torch.device) -> bool:
    """While the caller records a CUDA graph, no value can be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
