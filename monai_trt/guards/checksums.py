"""Checksums of every byte of tensors. They see the writes that torch does not count, as through `.data` or NumPy."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from operator import call
from typing import cast

import numpy as np
import torch
import xxhash
from torch import nn

from monai_trt.guards import reductions

_UNIT = 16  # bytes
_CHUNK = 2**17  # bytes that a block of the kernel takes at a time
_MOST_BLOCKS = 2**16
_BATCH = 2**23  # bytes at a time in plain PyTorch, which takes seven times as much memory meanwhile

Queue = Callable[[], Callable[[], list[int]]]  # it queues the work, and its result waits for that


class Checksums:
    """Reads dense tensors where they lie, from each one's first byte to its last, with one kernel for each GPU.

    It holds addresses but no memory, so the caller must make sure that the tensors have not moved.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        on_devices = defaultdict(list)
        for index, tensor in enumerate(tensors):
            on_devices[tensor.device].append(index)
        self._queues = [_queue_for([tensors[index] for index in indices]) for indices in on_devices.values()]
        self.order = [index for indices in on_devices.values() for index in indices]  # of the tensors in a result

    def queue(self) -> Callable[[], list[int] | None]:
        """Queues the sums on the current stream. The returned function waits, and gives None if memory was freed."""
        storages = list(map(call, self._storages))  # which the result keeps alive while they are read
        if None in storages:
            return lambda: None
        return partial(_joined, [queue() for queue in self._queues], storages)


def _joined(results: list[Callable[[], list[int]]], _: object) -> list[int]:
    return results[0]() if len(results) == 1 else list(chain.from_iterable(map(call, results)))


def hash_of(tensor: torch.Tensor) -> int:
    """Returns the checksum of a tensor's values in their logical order, whatever its layout."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return 0
    dense = (tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()).contiguous()
    dense = dense if is_in_memory(dense) else dense.cpu()
    return _queue_for([dense])()()[0] if is_in_memory(dense) else 0


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values can be read at its address, unlike those of a sparse one or a wrapper."""
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.device.type in ("cpu", "cuda") and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _queue_for(tensors: list[torch.Tensor]) -> Queue:
    """Returns the queue for tensors that are all on one device."""
    device, sizes = tensors[0].device, list(map(_span, tensors))
    addresses = [tensor.data_ptr() for tensor in tensors]
    if launch := reductions.launcher(device):
        return kernel_queue(launch, addresses, sizes, device)
    if device.type == "cuda":
        return torch_queue(tensors)
    spans = [
        (ctypes.c_char * size).from_address(at) if size else b"" for at, size in zip(addresses, sizes, strict=True)
    ]
    return lambda: list(map(xxhash.xxh3_64_intdigest, spans)).copy  # type: ignore[arg-type]


def _span(tensor: torch.Tensor) -> int:
    """Returns the bytes from a tensor's first value to its last, with any gaps between them."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def kernel_queue(launch: reductions.Launcher, addresses: list[int], sizes: list[int], device: torch.device) -> Queue:
    """The checksums of these ranges of memory, from a table of their chunks that is made once."""
    starts, lengths = np.array(addresses, np.int64), np.array(sizes, np.int64)
    counts = np.maximum(-(-lengths // _CHUNK), 1)
    owners = np.repeat(np.arange(len(sizes)), counts)
    offsets = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * _CHUNK
    rows = starts[owners] + offsets, np.minimum(lengths[owners] - offsets, _CHUNK), offsets // _UNIT, owners
    table = torch.from_numpy(np.stack(rows, 1)).to(device)  # which waits for the copy, so any stream may read it
    blocks = min(len(owners), _MOST_BLOCKS)

    def queue() -> Callable[[], list[int]]:
        sums = launch("checksums", blocks, 8 * len(sizes), [table.data_ptr(), len(owners)])
        return lambda: np.frombuffer(sums(), np.int64).tolist()

    return queue


def torch_queue(tensors: list[torch.Tensor]) -> Queue:
    """Computes the same checksums as the kernel in plain PyTorch, for a GPU without a compiler."""
    device = tensors[0].device
    places = [
        (weakref.ref(each.untyped_storage()), each.storage_offset() * each.itemsize, _span(each)) for each in tensors
    ]

    def pieces() -> Iterator[tuple[int, int, torch.Tensor]]:
        for index, (storage, offset, size) in enumerate(places):
            data = torch.empty(0, dtype=torch.uint8, device=device)
            data.set_(cast(torch.UntypedStorage, storage()), offset, (size,), (1,))
            yield from ((index, start // _UNIT, data[start : start + _BATCH]) for start in range(0, size, _BATCH))

    def queue() -> Callable[[], list[int]]:
        sums, batch, size = torch.zeros(len(places), dtype=torch.int64, device=device), [], 0
        for piece in pieces():
            batch.append(piece)
            size += len(piece[2])
            if size >= _BATCH:
                _add_hashes(sums, batch)
                batch, size = [], 0
        if batch:
            _add_hashes(sums, batch)
        return sums.tolist

    return queue


def _add_hashes(sums: torch.Tensor, batch: list[tuple[int, int, torch.Tensor]]) -> None:
    """Adds the hashes of pieces, each with the index of its tensor and its first unit there. int64 wraps around."""
    padding = sums.new_zeros(_UNIT, dtype=torch.uint8)
    padded = torch.cat([part for *_, data in batch for part in (data, padding[: -len(data) % _UNIT])])
    words = padded.view(torch.int32).view(-1, 4).long() & 0xFFFFFFFF
    owners, firsts, counts = sums.new_tensor([(index, first, -(-len(data) // _UNIT)) for index, first, data in batch]).T
    piece = torch.repeat_interleave(counts, output_size=len(words))
    positions = torch.arange(len(words), device=sums.device) + (firsts + counts - counts.cumsum(0))[piece]
    x = (words * sums.new_tensor(list(map(_signed, reductions.FACTORS)))).sum(1)
    x += (positions + 1) * _signed(reductions.STEP)
    for shift, mix in zip((30, 27, 31), (*reductions.MIXES, 1), strict=True):
        x = (x ^ (x >> shift) & (1 << 64 - shift) - 1) * _signed(mix)
    sums.index_add_(0, owners[piece], x)


def _signed(number: int) -> int:
    return ctypes.c_int64(number).value
