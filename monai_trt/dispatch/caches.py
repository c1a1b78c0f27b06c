"""Keeps the attributes in which forward() caches things as PyTorch would have left them. Later exports read them."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from monai_trt.call.signature import Call
from monai_trt.model.eager import let_it_remember
from monai_trt.model.notes import read_notes, write_notes
from monai_trt.runtime.engine import Engine
from monai_trt.runtime.runner import Runner


class Caches:
    def __init__(self, module: nn.Module, forward: Any) -> None:
        self._module, self._forward = module, forward
        self._filled: WeakKeyDictionary[Engine, dict[str, Any]] = WeakKeyDictionary()

    def follow(self, runner: Runner, call: Call) -> None:
        """PyTorch fills them once for each engine."""
        if not (names := runner.plan.manifest.caches):
            return
        if runner.engine not in self._filled:
            let_it_remember(self._forward, call)
            self._filled[runner.engine] = read_notes(self._module, names)
        write_notes(self._module, self._filled[runner.engine])
