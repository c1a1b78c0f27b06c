"""A CUDA graph replays fixed addresses, so it gets buffers of its own and calls copy in and out."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from ...errors import RunError
from .device import result_of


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
        """Torch's own capture would break other threads that draw random numbers meanwhile."""
        try:
            from cuda.bindings import driver

            with ExitStack() as cleanup:
                stream = result_of(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
                cleanup.callback(driver.cuStreamDestroy, stream)
                result_of(
                    driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
                )
                try:
                    enqueue(int(stream))
                finally:
                    graph = result_of(driver.cuStreamEndCapture(stream))
                    cleanup.callback(driver.cuGraphDestroy, graph)
                executable = result_of(driver.cuGraphInstantiate(graph, 0))
        except (ImportError, RunError):
            return False
        weakref.finalize(self, driver.cuGraphExecDestroy, executable)
        self._launch = partial(driver.cuGraphLaunch, executable)
        return True

    def run(self, stream: torch.cuda.Stream, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        with torch.cuda.stream(stream):
            for buffer, tensor in zip(self.inputs, inputs, strict=True):
                buffer.copy_(tensor)
            result_of(self._launch(stream.cuda_stream))
            for tensor, buffer in zip(outputs, self.outputs, strict=True):
                tensor.copy_(buffer)
