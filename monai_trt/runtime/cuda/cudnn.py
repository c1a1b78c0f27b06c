"""A convolution of a chain that torch runs in cuDNN."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch

from monai_trt.errors import RunError
from monai_trt.kernels.nodes import CHUNK
from monai_trt.options import Shape
from monai_trt.runtime.cuda.device import result_of
from monai_trt.runtime.cuda.graphs.capture import is_capturing
from monai_trt.runtime.cuda.launch import CUDNN_MAGIC, NodeStep
from monai_trt.runtime.packing import unpack


class CudnnConvolution(NodeStep):
    """The `Step` of one convolution in cuDNN."""

    def __init__(self, data: bytes, device: torch.device) -> None:
        description, weights = unpack(data.removeprefix(CUDNN_MAGIC))
        super().__init__(json.loads(description))
        self._device, self._dtype = device, self.dtypes[self.inputs[0]]
        weight = torch.frombuffer(bytearray(weights), dtype=self._dtype).view(self._kernel["weight_shape"])
        # cuDNN works in the result's layout. On the GPU, this copy might end after another stream reads it.
        if len(weight) % CHUNK == 0:
            self._weight = weight.movedim(1, -1).contiguous().to(device).movedim(-1, 1)
        else:
            self._weight = weight.to(device)
        self._shapes: list[Shape] = []

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        ((batch, _, *sizes),), (outputs, _, *kernel) = shapes, self._weight.shape
        axes = zip(sizes, kernel, *map(self._kernel["settings"].get, ("padding", "dilation", "stride")), strict=True)
        result = [(size + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for size, taps, pad, gap, stride in axes]
        self._shapes = [*shapes, (batch, outputs, *result)]
        return self._shapes[1:], 0

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        if not self._shapes[0][0]:
            return
        source, result = map(self._image, addresses, self._shapes)
        settings = self._kernel["settings"] | {"benchmark": False, "deterministic": True, "allow_tf32": False}
        try:
            with _on(stream, self._device), torch.no_grad(), torch.autocast("cuda", enabled=False):
                torch.cudnn_convolution(source, self._weight, **settings, out=result)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RunError(f"cuDNN could not run {self.outputs[0]}: {error}") from error

    def _image(self, address: int, shape: Shape) -> torch.Tensor:
        span = {"data": (address, False), "shape": (math.prod(shape),), "typestr": "<i2", "version": 2}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=span), device=self._device).view(self._dtype)
        batch, channels, *sizes = shape
        return flat.view(shape) if channels % CHUNK else flat.view(batch, *sizes, channels).movedim(-1, 1)


@contextmanager
def _on(address: int, device: torch.device) -> Iterator[None]:
    """Torch does not know of our graphs, so their workspace comes from a pool that nothing else uses or frees."""
    stream = torch.cuda.ExternalStream(address, device)
    if torch.cuda.is_current_stream_capturing() or not is_capturing(address):
        with torch.cuda.stream(stream):
            yield
        return
    side, pool = _for_graphs(device)
    side.wait_stream(stream)
    try:
        with torch.cuda.stream(side), torch.cuda.use_mem_pool(pool, device):
            yield
    finally:
        stream.wait_stream(side)


@cache
def _for_graphs(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """Torch reuses memory only on the stream that took it, and each capture has a new one."""
    from cuda.bindings import driver

    address = result_of(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))  # torch's are shared
    return torch.cuda.ExternalStream(int(address), device), torch.cuda.MemPool()
