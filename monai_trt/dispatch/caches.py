"""Keeps the attributes in which forward() caches things as PyTorch would have left them. Later exports read them."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from monai_trt.call.signature import Call
from monai_trt.model.contents import Contents
from monai_trt.model.eager import let_it_remember
from monai_trt.model.notes import owner_of, read_notes, write_notes
from monai_trt.model.watch import Watch
from monai_trt.model.weights import Weights
from monai_trt.runtime.engine import Engine
from monai_trt.runtime.runner import Runner


class Caches:
    def __init__(self, module: nn.Module, forward: Any) -> None:
        self._module, self._forward = module, forward
        self._filled: WeakKeyDictionary[Engine, dict[str, Any]] = WeakKeyDictionary()
        self._left = _Attributes(())

    def were_changed(self) -> bool:
        """By somebody else, since the last look. An engine computes its caches anew, and would ignore their values."""
        if were_changed := not self._left.are_current():
            self._left = _Attributes(())
        return were_changed

    def follow(self, runner: Runner, call: Call) -> None:
        """PyTorch fills them once for each engine."""
        if not (names := runner.plan.manifest.caches):
            return
        if runner.engine not in self._filled:
            let_it_remember(self._forward, call)
            self._filled[runner.engine] = read_notes(self._module, names)
        write_notes(self._module, self._filled[runner.engine])
        places = self._left.places | {owner_of(self._module, name) for name in names}
        if places != self._left.places or not self._left.are_current():
            self._left = _Attributes(places)


class _Attributes:
    """Some attributes at one moment, each given by its owner and its name."""

    def __init__(self, places: Iterable[tuple[nn.Module, str]]) -> None:
        self.places, self._watch = frozenset(places), Watch()
        for owner, name in self.places:
            self._watch.entries(vars(owner), [name])
        values = Contents(tuple(vars(owner).get(name) for owner, name in self.places), watch=self._watch)
        self._weights = Weights(values.tensors.values(), None, with_fingerprint=False)

    def are_current(self) -> bool:
        return not self.places or (self._watch.is_current() and self._weights.is_current())
