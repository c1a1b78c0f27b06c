"""`use_cuda_graph`: a graph replays fixed addresses, so it gets buffers of its own and calls copy in and out."""

import weakref
from collections.abc import Callable

import torch

from monai_trt.runtime.cuda.graphs.capture import record


class _Scratch:
    """The activation memory of all graphs on one device. They run on one stream, so never at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device=device)


_scratches: "weakref.WeakValueDictionary[torch.device, _Scratch]" = weakref.WeakValueDictionary()


class Replay:
    def __init__(
        self, inputs: list[torch.Tensor], outputs: list[torch.Tensor], scratch_bytes: int, device: torch.device
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.scratch = _scratches.setdefault(device, _Scratch(device))
        if self.scratch.memory.numel() < scratch_bytes:
            self.scratch.memory = self.scratch.memory.new_empty(0)  # freed first, so the two are never held at once
            self.scratch.memory = self.scratch.memory.new_empty(scratch_bytes)
        self._memory = weakref.ref(self.scratch.memory)

    def is_current(self) -> bool:
        """False once a larger engine has moved the scratch memory."""
        return self._memory() is self.scratch.memory

    def capture(self, enqueue: Callable[[int], None]) -> bool:
        self._graph = record(enqueue)
        return self._graph is not None

    def run(self, stream: torch.cuda.Stream, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        assert self._graph is not None
        with torch.cuda.stream(stream):
            for buffer, tensor in zip(self.inputs, inputs, strict=True):
                buffer.copy_(tensor)
            self._graph.launch(stream.cuda_stream)
            for tensor, buffer in zip(outputs, self.outputs, strict=True):
                tensor.copy_(buffer)
