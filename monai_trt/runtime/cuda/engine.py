"""A loaded plan, run on torch's memory and in order with torch's current stream."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch

from monai_trt.options import Shape
from monai_trt.process.locks import Lock
from monai_trt.runtime.cuda.chain import Chain
from monai_trt.runtime.cuda.device import has_driver_bindings, on_device
from monai_trt.runtime.cuda.step import Step

Result = TypeVar("Result")

_ALIGNMENT = 256
_NO_GRAPH = "This engine runs without a CUDA graph: it cannot be captured, or cuda-bindings is not installed."
_MOST_KEPT = 2**30  # bytes of scratch memory. Work that needs more gains little from a CUDA graph
_lock = Lock()
_in_callers_graphs: set[Step] = set()  # never freed, since such a graph may be replayed at any time


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """TensorRT synchronises the default stream, and a context must never run on two streams at once."""
    return torch.cuda.Stream(device)


class CudaEngine:
    """Runs a step. It holds no memory between calls but the plan's own, so no other engine or thread can move any."""

    def __init__(
        self, step: Step, grown_cache: Callable[[], bytes | None], device: torch.device, cuda_graph: bool
    ) -> None:
        self._step = step if isinstance(step, Chain) else Chain([step], step.outputs)
        self._step.copies_all = self._promises_a_graph = cuda_graph
        self._device, self._grown_cache = device, grown_cache
        with _lock:
            self._stream = _stream(device)
        self._event = torch.cuda.Event()
        self._setting: tuple[int, list[Shape]] | None = None
        self._output_shapes: list[Shape] = []
        self._scratch_bytes = 0
        self._may_have_compiled = True
        self._settings_seen: set[tuple[Any, ...]] = set()

    def new_runtime_cache(self) -> bytes | None:
        """Returns the runtime cache if it has grown, which only a load or new shapes can cause."""
        if not self._may_have_compiled:
            return None
        self._may_have_compiled = False
        with on_device(self._device):
            return self._grown_cache()

    def __call__(self, inputs: dict[str, torch.Tensor], profile: int) -> dict[str, torch.Tensor]:
        outputs, _ = self._run(self._step.enqueue, inputs, profile)
        if self._promises_a_graph and (self._step.has_failed_to_capture or not has_driver_bindings()):
            self._promises_a_graph = False
            logging.getLogger("monai_trt").warning(_NO_GRAPH)
        return dict(zip(self._step.outputs, outputs, strict=True))

    def layer_times(self, inputs: dict[str, torch.Tensor], profile: int) -> list[tuple[str, float]]:
        return self._run(self._step.layer_times, inputs, profile)[1]

    def _run(
        self, launch: Callable[[list[int], int, int], Result], inputs: dict[str, torch.Tensor], profile: int
    ) -> tuple[list[torch.Tensor], Result]:
        step = self._step
        with on_device(self._device):
            current = torch.cuda.current_stream(self._device)
            stream = self._stream
            if torch.cuda.is_current_stream_capturing():
                _in_callers_graphs.add(step)
                stream = current  # ours would be drawn into the capture, and other threads' calls with it
            feeds = [_bindable(inputs[name], step.dtypes[name]) for name in step.inputs]
            self._configure(profile, [feed.shape for feed in feeds], stream)
            outputs = [
                torch.empty(shape, dtype=step.dtypes[name], device=self._device)
                for name, shape in zip(step.outputs, self._output_shapes, strict=True)
            ]
            # TensorRT wants an address even for an empty tensor.
            addresses = [tensor.data_ptr() or _placeholder(self._device).data_ptr() for tensor in (*feeds, *outputs)]
            with _lock:
                scratch = self._new_scratch(stream, current)
                with _in_order(stream, current, self._event):
                    result = launch(addresses, scratch.data_ptr(), stream.cuda_stream)
                del scratch  # back to torch before the next engine's turn, so that all share it
            return outputs, result

    def _configure(self, profile: int, shapes: list[Shape], stream: torch.cuda.Stream) -> None:
        if (profile, shapes) != self._setting:
            self._setting = None
            self._may_have_compiled |= (profile, *shapes) not in self._settings_seen
            self._settings_seen.add((profile, *shapes))
            self._output_shapes, self._scratch_bytes = self._step.configure(profile, shapes, stream.cuda_stream)
            self._setting = profile, shapes

    def _new_scratch(self, stream: torch.cuda.Stream, current: torch.cuda.Stream) -> torch.Tensor:
        """Torch pools memory by stream. In the pool of ours, no tensor of the caller's can take a graph's address."""
        try:  # torch.cuda.stream does the same, but asks for the devices several times
            torch.cuda.set_stream(stream if self._step.copies_all or self._scratch_bytes <= _MOST_KEPT else current)
            return torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
        finally:
            torch.cuda.set_stream(current)

    def __del__(self) -> None:
        """The plan must not go while the GPU uses it."""
        with suppress(Exception):  # the interpreter is shutting down
            if torch.cuda.is_current_stream_capturing():  # which a wait, or freeing the plan, would break
                _in_callers_graphs.add(self._step)
            else:
                self._stream.synchronize()
        for name in ("_step", "_grown_cache"):
            vars(self).pop(name, None)


@contextmanager
def _in_order(stream: torch.cuda.Stream, current: torch.cuda.Stream, event: torch.cuda.Event) -> Iterator[None]:
    """Torch's stream waits for the engine, so it cannot reuse a freed temporary that the engine still reads."""
    if stream is current:
        yield
        return
    stream.wait_event(current.record_event(event))
    try:
        yield
    finally:
        current.wait_event(stream.record_event(event))


@cache
def _placeholder(device: torch.device) -> torch.Tensor:
    return torch.empty(_ALIGNMENT, dtype=torch.uint8, device=device)


def _bindable(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
