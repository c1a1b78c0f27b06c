"""Replays work that touches nothing but its scratch memory as one CUDA graph.

Launching many small steps can take longer than running them. A graph holds fixed addresses, but owns no memory: it is
launched only by a call whose own scratch memory lies where the captured one did, as torch's allocator tends to arrange.
"""

import math
from collections.abc import Callable

import torch

from monai_trt.runtime.cuda.graphs import capture
from monai_trt.runtime.cuda.graphs.exclusion import turn_to_capture

_PATIENCE = 2  # calls at one address before a capture. TensorRT cannot capture a first call
_PAID_OFF = 32  # calls after which a capture has been worth its cost


class Replay:
    """Runs `enqueue(scratch, stream)`, and its graph in its place once the scratch memory keeps its address."""

    def __init__(self, enqueue: Callable[[int, int], None], is_capturable: Callable[[int], bool]) -> None:
        self._enqueue, self._is_capturable = enqueue, is_capturable
        self._patience: float = _PATIENCE
        self._graph: capture.Graph | None = None
        self._retired: list[capture.Graph] = []
        self._scratch = self._calls = 0

    @property
    def has_failed(self) -> bool:
        """Whether the work cannot be captured."""
        return self._patience == math.inf

    def enqueue(self, scratch: int, stream: int) -> None:
        if scratch != self._scratch:
            self.forget(stream)
            self._scratch = scratch
        self._calls += 1
        if self._calls <= self._patience or capture.is_capturing(stream):
            return self._enqueue(scratch, stream)
        if self._graph is None:
            self._capture(scratch, stream)
        if self._graph is None:
            return self._enqueue(scratch, stream)
        self._graph.launch(stream)

    def _capture(self, scratch: int, stream: int) -> None:
        """If a capture would disturb another thread now, the next call tries again."""
        with turn_to_capture() as is_safe:
            if is_safe and self._is_capturable(stream):
                self._graph = capture.record(lambda recording: self._enqueue(scratch, recording))
        if is_safe and self._graph is None:
            self._patience = math.inf

    def forget(self, stream: int) -> None:
        """Drops the graph. Call it before a step gets other shapes or addresses, which it shares with the graph."""
        if self._graph is not None:
            self._retired.append(self._graph)
            self._patience = _PATIENCE if self._calls > _PAID_OFF else 2 * self._patience
        self._graph, self._calls = None, 0
        # A wait, or the end of a graph, would break the caller's own capture. Torch has waited before that.
        if self._retired and not torch.cuda.is_current_stream_capturing():
            capture.wait_for(stream)
            self._retired.clear()
