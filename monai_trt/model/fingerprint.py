"""Notices writes into tensors that no version counter sees: through `.data`, NumPy, another process or a kernel.

One gather reads all tensors of a device, since a kernel for each would take longer than many networks do.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from types import SimpleNamespace

import numpy as np
import torch

from monai_trt.call.download import queue_download

WHOLE = 2**14  # elements up to which a tensor is read whole
_LEAST_SAMPLES, _MOST_SAMPLES = 2**12, 2**16
_WORD = 4  # bytes


class Fingerprint:
    """It holds addresses, so the caller must first make sure that the tensors have not moved."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        readable = [tensor for tensor in tensors if is_in_memory(tensor) and tensor.numel()]
        storages = [tensor.untyped_storage() for tensor in readable]
        self._storages = list(map(weakref.ref, storages))
        words = defaultdict(list)
        for tensor in readable:
            words[tensor.device].append(_words(tensor))
        self._gathers = [_Gather(np.concatenate(found), device) for device, found in words.items()]

    def queue(self) -> Callable[[], bool]:
        """Reads on the current stream. Its result waits for that alone, and not for the work that is queued later."""
        storages = [reference() for reference in self._storages]  # which keeps them alive while they are read
        answers = [] if None in storages else [gather.queue() for gather in self._gathers]
        return lambda: None not in storages and all(answer() for answer in answers)

    def reread(self) -> "Fingerprint | None":
        """Of the values that lie there now. None if the memory is gone."""
        storages = [reference() for reference in self._storages]
        if any(storage is None for storage in storages):
            return None
        renewed = copy(self)
        renewed._gathers = [copy(gather).read() for gather in self._gathers]
        return renewed


class _Gather:
    """Sees the addresses from the first word to the last as one tensor, and touches only those words."""

    def __init__(self, words: np.ndarray, device: torch.device) -> None:
        first, last = int(words.min()), int(words.max())
        span = {"data": (first * _WORD, False), "shape": (last + 1 - first,), "typestr": "<i4", "version": 2}
        if device.type == "cuda":
            self._memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=span), device=device)
        else:
            self._memory = torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=span)))
        self._index = torch.from_numpy(words - first).to(device)
        self.read()

    def read(self) -> "_Gather":
        self._expected = self._memory.take(self._index)
        if self._memory.is_cuda:
            torch.cuda.current_stream(self._memory.device).synchronize()  # other streams will read it
        return self

    def queue(self) -> Callable[[], bool]:
        if self._memory.is_cuda and torch.cuda.is_current_stream_capturing():  # a wait would end the caller's capture
            return lambda: True
        same = queue_download(self._memory.take(self._index).eq(self._expected).all())
        return lambda: bool(same())


def is_in_memory(tensor: torch.Tensor) -> bool:
    """False for a sparse tensor, and for one that only stands for others."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and tensor.device.type in ("cpu", "cuda")
    return is_dense and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _words(tensor: torch.Tensor) -> np.ndarray:
    """The addresses to read, in words."""
    offsets = np.arange(0, tensor.numel(), _step(tensor.shape), dtype=np.int64)
    if not tensor.is_contiguous():
        indices = np.unravel_index(offsets, tensor.shape)
        offsets = np.sum([index * stride for index, stride in zip(indices, tensor.stride(), strict=True)], axis=0)
    starts = (tensor.data_ptr() + offsets * tensor.itemsize) // _WORD
    return (starts[:, None] + np.arange(-(-tensor.itemsize // _WORD))).ravel()


def _step(shape: torch.Size) -> int:
    """It meets every output channel, as pruning needs, and having no factor of the shape, every tap in turn."""
    count = shape.numel()
    if count <= WHOLE:
        return 1
    step = max(min(count // _LEAST_SAMPLES, count // shape[0] if len(shape) > 1 else count), count // _MOST_SAMPLES, 1)
    while math.gcd(step, count) > 1:
        step -= 1
    return step
