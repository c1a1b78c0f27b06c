"""A module's tensors at one moment: whether they are still the same, and the hashes of their bytes."""

from collections.abc import Callable, Iterable
from copy import copy
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from monai_trt.model.fingerprint import Fingerprint, is_in_memory
from monai_trt.model.hashing import hash_of, hashes_of
from monai_trt.torch_internals import version_of

_LAYOUT = (torch.Tensor.data_ptr, attrgetter("shape"), torch.Tensor.stride)


class Weights:
    def __init__(self, tensors: Iterable[torch.Tensor], earlier: "Weights | None", with_fingerprint: bool) -> None:
        """Takes over the hashes of `earlier`, if they still hold."""
        self._tensors = {id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}
        self._versioned = [tensor for tensor in self._tensors.values() if not tensor.is_inference()]
        self._dense = [tensor for tensor in self._tensors.values() if is_in_memory(tensor)]
        self._seen: list[Any] | None = self._look()
        self._fingerprint = Fingerprint(self._dense if with_fingerprint else ())
        known = dict(earlier._hashes) if earlier and earlier._hashes and earlier.is_current() else {}
        self._hashes: dict[int, bytes] = {key: known[key] for key in known.keys() & self._tensors.keys()}

    def is_current(self) -> bool:
        return self.queue_check()()

    def queue_check(self) -> Callable[[], bool]:
        return self._fingerprint.queue() if self._look() == self._seen else lambda: False

    def reread(self) -> "Weights | None":
        """The same tensors with the values that they have now. None if one has moved."""
        seen = self._look()
        if self._seen is None or seen[1:] != self._seen[1:] or (fingerprint := self._fingerprint.reread()) is None:
            return None
        renewed = copy(self)
        renewed._seen, renewed._fingerprint, renewed._hashes = seen, fingerprint, {}
        return renewed

    def were_loaded_over(self) -> bool:
        """A glance, which load_state_dict() and an optimiser's step do not escape."""
        return self._seen is None or list(map(version_of, self._versioned[-1:])) != self._seen[0][-1:]

    def expire(self) -> None:
        self._seen = None

    def hash_of(self, tensor: torch.Tensor) -> bytes:
        """The first call hashes them all, which is quicker than one by one."""
        if id(tensor) not in self._tensors:
            return hash_of(tensor)
        if id(tensor) not in self._hashes:
            missing = {key: each for key, each in self._tensors.items() if key not in self._hashes}
            self._hashes.update(zip(missing, hashes_of(list(missing.values())), strict=True))
        return self._hashes[id(tensor)]

    def _look(self) -> list[Any]:
        return [list(map(version_of, self._versioned)), *(list(map(read, self._dense)) for read in _LAYOUT)]


def registered(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, under each of their names."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
