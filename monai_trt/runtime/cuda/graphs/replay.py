"""Replays work that touches nothing but its scratch memory as one CUDA graph.

Launching many small steps can take longer than running them. A graph holds fixed addresses, but owns no memory: it is
launched only by a call whose own scratch memory lies where the captured one did, as torch's allocator tends to arrange.
"""

import logging
import math
from collections.abc import Callable
from functools import partial

import torch

from monai_trt.options import Shape
from monai_trt.runtime.cuda.arena import Buffer, arrange
from monai_trt.runtime.cuda.graphs import capture
from monai_trt.runtime.cuda.graphs.exclusion import turn_to_capture
from monai_trt.runtime.cuda.step import Step

_PATIENCE = 2  # calls at one address before a capture. TensorRT cannot capture a first call
_PAID_OFF = 32  # calls after which a capture has been worth its cost

NO_GRAPH = "This engine runs without a CUDA graph: it cannot be captured, or cuda-bindings is not installed."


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


class ReplayedStep:
    """A whole step in one graph, for `use_cuda_graph`. Its inputs and outputs are copied through the scratch memory."""

    def __init__(self, step: Step) -> None:
        self.inputs, self.outputs, self.dtypes = step.inputs, step.outputs, step.dtypes
        self._step = step
        self._sizes: list[int] = []
        self._offsets: list[int] = []  # of the inputs, the outputs and the step's own scratch
        self._replay = Replay(partial(_enqueue_in_scratch, step, self._offsets), step.is_capturable)
        self._has_warned = False

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        self._replay.forget(stream)
        results, scratch_bytes = self._step.configure(profile, shapes, stream)
        tensors = zip((*self.inputs, *self.outputs), (*shapes, *results), strict=True)
        self._sizes = [math.prod(shape) * self.dtypes[name].itemsize for name, shape in tensors]
        self._offsets[:], total = arrange(*(Buffer(max(size, 1), 0, 0) for size in (*self._sizes, scratch_bytes)))
        return results, total

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        tensors = list(zip(addresses, self._offsets[:-1], self._sizes, strict=True))
        for address, offset, size in tensors[: len(self.inputs)]:
            capture.copy(scratch + offset, address, size, stream)
        self._replay.enqueue(scratch, stream)
        for address, offset, size in tensors[len(self.inputs) :]:
            capture.copy(address, scratch + offset, size, stream)
        if self._replay.has_failed and not self._has_warned:
            self._has_warned = True
            logging.getLogger("monai_trt").warning(NO_GRAPH)

    def layer_times(self, addresses: list[int], scratch: int, stream: int) -> list[tuple[str, float]]:
        self._replay.forget(stream)
        return self._step.layer_times(addresses, scratch + self._offsets[-1], stream)

    def is_capturable(self, stream: int) -> bool:
        return self._step.is_capturable(stream)


def _enqueue_in_scratch(step: Step, offsets: list[int], scratch: int, stream: int) -> None:
    """No method, since a reference cycle would keep the engine loaded after its model is gone."""
    *addresses, own = (scratch + offset for offset in offsets)
    step.enqueue(addresses, own, stream)
