"""The steps of a chain that torch launches, in cuDNN, cuBLAS or a kernel of its own."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch

from monai_trt.errors import RunError
from monai_trt.options import Shape
from monai_trt.runtime.cuda.device import Stream
from monai_trt.runtime.cuda.graphs.capture import is_capturing
from monai_trt.runtime.cuda.launch import OPERATOR_MAGIC, NodeStep
from monai_trt.runtime.packing import unpack


class OperatorStep(NodeStep):
    """The `Step` of an `Operator` node. A subclass says which shapes it gives, and which of torch's functions it calls.

    It has the node's `settings`, and its `weight` on the CPU, in the type of its first input, for `prepare`.
    """

    def __init__(self, data: bytes, device: torch.device) -> None:
        description, weights = unpack(data.removeprefix(OPERATOR_MAGIC))
        super().__init__(kernel := json.loads(description))
        self.settings, self.device = kernel["settings"], device
        self._shapes: list[Shape] = []
        dtype = self.dtypes[self.inputs[0]]
        weight = torch.frombuffer(bytearray(weights), dtype=dtype) if weights else torch.empty(0, dtype=dtype)
        self.prepare(weight.view(kernel["weight_shape"]))

    def prepare(self, weight: torch.Tensor) -> None:
        """Takes the weights to the device. Rearrange them first: a copy on the GPU might end after a run has begun."""
        self.weight = weight.to(self.device)

    @abstractmethod
    def results(self, *shapes: Shape) -> list[Shape]:
        """Returns the outputs' shapes for those of the inputs. Raises RunError for shapes that do not fit."""

    @abstractmethod
    def run(self, *tensors: torch.Tensor) -> None:
        """Takes the inputs and then the outputs, which it fills. The stream is set, and autocast is off."""

    def laid_out(self, flat: torch.Tensor, shape: Shape) -> torch.Tensor:
        """Returns an operand's memory in its shape."""
        return flat.view(shape)

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        results = self.results(*shapes)
        self._shapes = [*shapes, *results]
        return results, 0

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        if not math.prod(self._shapes[-1]):
            return
        tensors = list(map(self._tensor, (*self.inputs, *self.outputs), addresses, self._shapes))
        try:
            with _on(stream, self.device), torch.no_grad(), torch.autocast("cuda", enabled=False):
                self.run(*tensors)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RunError(f"PyTorch could not run {self.outputs[0]} in {self._kernel['function']}: {error}") from error

    def _tensor(self, name: str, address: int, shape: Shape) -> torch.Tensor:
        dtype = self.dtypes[name]
        span = {"data": (address, False), "shape": (math.prod(shape),), "typestr": f"<i{dtype.itemsize}", "version": 2}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=span), device=self.device)
        return self.laid_out(flat.view(dtype), shape)


def function_of(data: bytes) -> str:
    """Returns the `function` of a serialised operator."""
    return json.loads(unpack(data.removeprefix(OPERATOR_MAGIC))[0])["function"]


@contextmanager
def _on(address: int, device: torch.device) -> Iterator[None]:
    """Torch does not know of our graphs, so their workspace comes from a pool that nothing else uses or frees."""
    stream = torch.cuda.ExternalStream(address, device)
    if torch.cuda.is_current_stream_capturing() or not is_capturing(address):
        with torch.cuda.stream(stream):
            yield
        return
    own, pool = _for_graphs(device)
    side = torch.cuda.ExternalStream(own.address, device)
    side.wait_stream(stream)
    try:
        with torch.cuda.stream(side), torch.cuda.use_mem_pool(pool, device):
            yield
    finally:
        stream.wait_stream(side)


@cache
def _for_graphs(device: torch.device) -> tuple[Stream, torch.cuda.MemPool]:
    """Torch reuses memory only on the stream that took it, and each capture has a new one."""
    return Stream(), torch.cuda.MemPool()
