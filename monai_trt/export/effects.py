"""Finds what forward() does besides returning a result, since an engine would drop or freeze it."""

import random
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..contents import Contents
from ..randomness import GlobalRandomState

_RANDOM_NAMES = {"random", *random.__all__, *np.random.__all__}


class Effects(TorchDispatchMode):
    """Watches a fake run of `twin`. Writes into inputs can be repeated after an engine has run; the rest cannot."""

    supports_higher_order_operators = True  # such as torch.cond, whose branches may have no effects

    def __init__(self, twin: nn.Module, inputs: list[Any]) -> None:
        super().__init__()
        self.written_inputs: set[int] = set()
        self._twin, self._before, self._generators = twin, Contents(twin), GlobalRandomState()
        self._inputs = {_storage(leaf): index for index, leaf in enumerate(inputs) if isinstance(leaf, torch.Tensor)}
        self._state = {_storage(tensor): path for path, tensor in self._before.tensors.items()}
        self._modes = [module.training for module in self._before.modules]
        self._found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema := getattr(func, "_schema", None):
            values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
            if torch.Tag.nondeterministic_seeded in func.tags and _draws(schema, values):
                self._found.append(f"draws random numbers ({func})")
            for argument in schema.arguments:
                updates_statistics = argument.name == "running_mean" and values.get("training")
                if updates_statistics or (argument.alias_info and argument.alias_info.is_write):
                    for tensor in tree_leaves(values.get(argument.name)):
                        self._note_write(tensor)
        return func(*args, **kwargs)

    def _note_write(self, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor):
            return
        if (storage := _storage(tensor)) in self._inputs:
            self.written_inputs.add(self._inputs[storage])
        elif storage in self._state:
            self._found.append(f"writes into {_readable(self._state[storage])!r}")
        elif not isinstance(tensor, torch._subclasses.FakeTensor):
            self._found.append("writes into a tensor outside the module")

    def unrepeatable(self, names: set[str]) -> str | None:
        """The first effect that an engine cannot have, as the end of a sentence about forward()."""
        # Another thread may be the one that draws, so forward() must at least name a way to do so.
        if not names.isdisjoint(_RANDOM_NAMES) and GlobalRandomState() != self._generators:
            self._generators.restore()
            return "draws random numbers from Python or NumPy"
        if self._found:
            return self._found[0]
        before, after = self._before, Contents(self._twin)
        changed = [
            path for path in before.outline | after.outline if before.outline.get(path) != after.outline.get(path)
        ]
        changed += [path for path, tensor in after.tensors.items() if self._state.get(_storage(tensor)) is None]
        changed += [path for path, tensor in after.tensors.items() if before.tensors.get(path) is not tensor]
        if changed:
            return f"changes the attribute {_readable(changed[0])!r}"
        if [module.training for module in before.modules] != self._modes:
            return "switches between training and eval mode"
        return None


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def _draws(schema: Any, values: dict[str, Any]) -> bool:
    """Attention, dropout and RNN kernels are tagged as random even where they are not."""
    values = {argument.name: argument.default_value for argument in schema.arguments} | values
    return all(values[name] for name in ("dropout_p", "dropout", "train", "training") if values.get(name) is not None)


def _readable(path: str) -> str:
    return ".".join(
        part
        for part in path.removesuffix(".layout").split(".")
        if part not in ("", "_modules", "_buffers", "_parameters")
    )
