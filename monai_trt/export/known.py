"""Computes for real a fake tensor that forward() made from sizes and constants alone.

That is needed if forward() asks for its values, or leaves it behind in a cache outside the module.
"""

import gc
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monai_trt.call.tree import tensors_in
from monai_trt.model.randomness import PrivateTorchDraws
from monai_trt.torch_internals import make_real, storage_id, tree_leaves, tree_map_only, version_of, without_modes

_ASKING = (Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__)
_PLAIN = (NoneType, EllipsisType, bool, int, float, str, range, torch.dtype, torch.device, torch.layout)


@dataclass
class _Twin:
    storage: int  # of its fake, which an assignment to `.data` would change
    real: Any = None


class _Log:
    """The calls that made the known tensors. They are repeated on real ones only if one is needed."""

    def __init__(self) -> None:
        self.calls: deque[tuple[Any, Any, list[_Twin]]] = deque()

    def ask(self, twin: _Twin, question: Callable[[Tensor], Any]) -> Any:
        with without_modes(), PrivateTorchDraws():
            while self.calls:
                func, given, twins = self.calls.popleft()
                args, kwargs = tree_map_only(_Twin, lambda each: each.real, given)
                for each, real in zip(twins, tensors_in(func(*args, **kwargs)), strict=True):
                    each.real = real
            return question(twin.real)


class _Traced(threading.local):
    def __init__(self) -> None:
        self.tensors: list[tuple[weakref.ref[Tensor], _Log, _Twin]] = []


_traced = _Traced()


@contextmanager
def leaving_no_fakes() -> Iterator[None]:
    """Decorates a function that traces. A known tensor that outlives it becomes what a real call would have left."""
    try:
        yield
    finally:
        tensors, _traced.tensors = _traced.tensors, []
        for generation in 1, 2:  # the young objects take a tenth of the time, and usually hold them all
            if any(reference() is not None for reference, *_ in tensors):
                gc.collect(generation)
        for reference, log, twin in tensors:
            if (fake := reference()) is not None:
                make_real(fake, log.ask(twin, Tensor.detach))


class KnownValues(TorchFunctionMode):
    """A mode that logs how tensors are made from sizes and constants, and computes one if it is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self._log, self._twins = _Log(), dict[int, tuple[Tensor, _Twin]]()
        self._spoiled: set[int] = set()  # the storages into which something unknown was written

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        known = (pair for pair in self._twins.values() if self._is_known(pair[0]))
        _traced.tensors += [(weakref.ref(tensor), self._log, twin) for tensor, twin in known]
        self._twins = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as in torch.cond, where torch 2.11 cannot trace the rest
            return func(*args, **given[1])
        if func is Tensor.__getitem__ and _is_a_mask(mask := args[1]) and self._is_known(mask):
            places = self._log.ask(self._twin(mask), lambda real: real.nonzero().T.tolist())
            return args[0][tuple(torch.tensor(each, dtype=torch.int64, device=mask.device) for each in places)]
        if func in (Tensor.to, Tensor.type_as) and len(args) == 2 and isinstance(like := args[1], Tensor):
            if self._is_known(args[0]):
                return self.__torch_function__(Tensor.to, types, (args[0], like.device, like.dtype), kwargs)
        elif func in _ASKING and self._is_known(args[0]):
            return self._log.ask(self._twin(args[0]), func)
        leaves = tree_leaves(given)
        versions = [(leaf, version_of(leaf)) for leaf in leaves if id(leaf) in self._twins]
        result = func(*args, **given[1])
        written = [leaf for leaf, version in versions if version_of(leaf) != version]
        # An empty tensor has no values, and our fake inputs are made so.
        if not all(map(self._is_known, leaves)) or (func is torch.empty and result.numel()):
            self._spoiled.update(map(storage_id, written))
        elif (made := tensors_in(result)) or written:
            operands = tree_map_only(Tensor, self._twin, given)
            twins = [self._twins.setdefault(id(each), (each, _Twin(storage_id(each))))[1] for each in made]
            self._log.calls.append((func, operands, twins))
        return result

    def _is_known(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return id(value) in self._twins and self._twin(value).storage == storage_id(value) not in self._spoiled
        if isinstance(value, slice | torch.Size):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            return all(type(part) in _PLAIN for part in parts)
        return type(value) in _PLAIN

    def _twin(self, tensor: Tensor) -> _Twin:
        return self._twins[id(tensor)][1]


def _is_a_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim > 0
