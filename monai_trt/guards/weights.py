"""Tensors at one moment: the hashes of their bytes, and whether they are still the same."""

from collections.abc import Callable, Iterable
from copy import copy
from operator import attrgetter, ne

import torch
import xxhash
from torch import nn

from monai_trt.guards.checksums import Checksums, hash_of, is_in_memory
from monai_trt.torch_internals import layout_guard, version_of

Read = Callable[[torch.Tensor], object]

_LAYOUT: tuple[Read, ...] = (attrgetter("shape"), attrgetter("dtype"), torch.Tensor.stride)


class Weights:
    """The addresses, shapes and checksums of some tensors at one moment."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        unique = {id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}.values()
        self._dense = [tensor for tensor in unique if is_in_memory(tensor)]
        self._others = [tensor for tensor in unique if not is_in_memory(tensor)]
        self._last = [tensor for tensor in unique if not tensor.is_inference()][-1:]
        self._addresses = list(map(torch.Tensor.data_ptr, self._dense))
        self._layout = {read: list(map(read, self._dense)) for read in _LAYOUT}
        self._guard: Callable[[], bool] = lambda: False
        self._checksums = Checksums(self._dense)
        self._read()

    def is_current(self) -> bool:
        """Whether all tensors are still the same. It waits for the current stream."""
        return not self.were_loaded_over() and self.have_same_shapes() and self.queue_check()()

    def have_same_shapes(self) -> bool:
        """Whether the tensors still have their shapes, dtypes and strides, which a checksum does not show."""
        if not self._guard():
            guard = layout_guard(self._dense)
            if any(any(map(ne, map(read, self._dense), values)) for read, values in self._layout.items()):
                return False
            self._guard = guard
        return True

    def queue_check(self) -> Callable[[], bool]:
        """Queues a check of every byte on the current stream. The returned function waits for that alone."""
        if self._have_moved() or any(hash_of(each) != self._hashes[id(each)] for each in self._others):
            return lambda: False
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # a wait would end the capture
            return lambda: not self.were_loaded_over()
        sums = self._checksums.queue()
        return lambda: sums() == self._sums

    def reread(self) -> "Weights | None":
        """The same tensors with the values that they have now. None if one has moved."""
        if self._have_moved() or not self.have_same_shapes():
            return None
        renewed = copy(self)
        return renewed if renewed._read() else None

    def were_loaded_over(self) -> bool:
        """Whether load_state_dict() or an optimiser has written them. It reads no values, and may miss others."""
        return list(map(version_of, self._last)) != self._versions

    def hash_of(self, tensor: torch.Tensor) -> int:
        """Returns a tensor's checksum: as of this moment for one of these tensors, and else as it is now."""
        return self._hashes[id(tensor)] if id(tensor) in self._hashes else hash_of(tensor)

    def digest(self, tensors: Iterable[torch.Tensor]) -> str:
        """Returns one digest of these tensors' values."""
        return xxhash.xxh3_128_hexdigest(repr(list(map(self.hash_of, tensors))).encode())

    def _read(self) -> bool:
        self._versions = list(map(version_of, self._last))
        self._sums = self._checksums.queue()()
        found = zip(map(self._dense.__getitem__, self._checksums.order), self._sums or (), strict=False)
        self._hashes = {id(each): checksum if each.is_contiguous() else hash_of(each) for each, checksum in found}
        self._hashes |= {id(each): hash_of(each) for each in self._others}
        return self._sums is not None

    def _have_moved(self) -> bool:
        return list(map(torch.Tensor.data_ptr, self._dense)) != self._addresses
