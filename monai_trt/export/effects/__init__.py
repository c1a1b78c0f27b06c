"""Finds what forward() does besides returning a result, since an engine would drop or freeze it."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from monai_trt.guards.contents import Contents
from monai_trt.model.randomness import arguments_of, is_random
from monai_trt.process.generators import Draws, private_draws
from monai_trt.process.tracing import untraced
from monai_trt.torch_internals import REGISTRIES, FakeTensor, TorchDispatchMode, schema_of, storage_id, written_by


class Effect(NamedTuple):
    """Something that forward() does and an engine cannot."""

    text: str  # the end of a sentence about forward()
    may_be_training: bool = True  # as dropout and running statistics are


class Effects(TorchDispatchMode):
    """Watches a fake run of `replica`. Writes into inputs can be repeated after an engine has run; the rest cannot."""

    supports_higher_order_operators = True  # such as torch.cond, whose branches may have no effects

    def __init__(self, replica: nn.Module, inputs: list[Any]) -> None:
        super().__init__()
        self.written_inputs: set[int] = set()
        self._before = Contents(replica)
        self._draws, self._watching = Draws(), ExitStack()
        self._inputs = {storage_id(leaf): index for index, leaf in enumerate(inputs) if isinstance(leaf, torch.Tensor)}
        self._state = {storage_id(tensor): path for path, tensor in self._before.tensors.items()}
        self._modes = [module.training for module in self._before.modules]
        self._found: list[str] = []

    def __enter__(self) -> "Effects":
        self._draws = self._watching.enter_context(private_draws())
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with self._watching:
            super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not schema_of(func):
            return func(*args, **kwargs or {})
        return untraced(self._run, func, args, kwargs or {})  # the recorder would be told of fifty calls

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        values = arguments_of(func, args, kwargs)
        if is_random(func, values):
            self._found.append(f"draws random numbers ({func})")
        for tensor in written_by(func, values):
            self._note_write(tensor)
        return func(*args, **kwargs)

    def _note_write(self, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor):
            return
        if (storage := storage_id(tensor)) in self._inputs:
            self.written_inputs.add(self._inputs[storage])
        elif storage in self._state:
            self._found.append(f"writes into {_readable(self._state[storage])!r}")
        elif not isinstance(tensor, FakeTensor):
            self._found.append("writes into a tensor outside the module")

    def unrepeatable(self, holds_a_generator: bool) -> Effect | None:
        """The first effect that an engine cannot have, but for changed attributes.

        Draws through a generator that forward() holds cannot be told from those of another thread.
        """
        if self._draws.by_this_thread or (self._draws.by_any_thread and holds_a_generator):
            return Effect("draws random numbers from Python or NumPy")
        if self._found:
            return Effect(self._found[0])
        if [module.training for module in self._before.modules] != self._modes:
            return Effect("switches between training and eval mode")
        return None

    def changed_attributes(self) -> list[str]:
        """Returns the dotted names of the attributes that the run has changed."""
        before, after = self._before, self._before.renewed()
        changed = [place.path for place in before.changed_in(after)]
        changed += [path for path, tensor in after.tensors.items() if self._state.get(storage_id(tensor)) is None]
        return list(map(_readable, changed))


def _readable(path: str) -> str:
    return ".".join(part.strip("[]") for part in path.split(".") if part not in ("", *REGISTRIES))
