"""Finds what forward() does besides returning a result, since an engine would drop or freeze it."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from monai_trt.model.contents import Contents
from monai_trt.model.randomness import GlobalRandomState
from monai_trt.torch_internals import REGISTRIES, FakeTensor, TorchDispatchMode, schema_of, storage_id, tree_leaves

_RANDOM_NAMES = {"random", *random.__all__, *np.random.__all__}


class Effect(NamedTuple):
    text: str  # the end of a sentence about forward()
    may_be_training: bool = True  # as dropout and running statistics are
    may_fill_a_cache: bool = False


class Effects(TorchDispatchMode):
    """Watches a fake run of `replica`. Writes into inputs can be repeated after an engine has run; the rest cannot."""

    supports_higher_order_operators = True  # such as torch.cond, whose branches may have no effects

    def __init__(self, replica: nn.Module, inputs: list[Any]) -> None:
        super().__init__()
        self.written_inputs: set[int] = set()
        self._replica, self._before, self._generators = replica, Contents(replica), GlobalRandomState()
        self._inputs = {storage_id(leaf): index for index, leaf in enumerate(inputs) if isinstance(leaf, torch.Tensor)}
        self._state = {storage_id(tensor): path for path, tensor in self._before.tensors.items()}
        self._modes = [module.training for module in self._before.modules]
        self._found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema := schema_of(func):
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
        if (storage := storage_id(tensor)) in self._inputs:
            self.written_inputs.add(self._inputs[storage])
        elif storage in self._state:
            self._found.append(f"writes into {_readable(self._state[storage])!r}")
        elif not isinstance(tensor, FakeTensor):
            self._found.append("writes into a tensor outside the module")

    def unrepeatable(self, names: set[str]) -> Effect | None:
        """The first effect that an engine cannot have."""
        # Another thread may be the one that draws, so forward() must at least name a way to do so.
        if not names.isdisjoint(_RANDOM_NAMES) and GlobalRandomState() != self._generators:
            self._generators.restore()
            return Effect("draws random numbers from Python or NumPy")
        if self._found:
            return Effect(self._found[0])
        before, after = self._before, Contents(self._replica)
        changed = [
            path for path in before.outline | after.outline if before.outline.get(path) != after.outline.get(path)
        ]
        changed += [path for path, tensor in after.tensors.items() if self._state.get(storage_id(tensor)) is None]
        changed += [path for path, tensor in after.tensors.items() if before.tensors.get(path) is not tensor]
        if changed:
            return Effect(f"changes the attribute {_readable(changed[0])!r}", False, may_fill_a_cache=True)
        if [module.training for module in before.modules] != self._modes:
            return Effect("switches between training and eval mode")
        return None


def _draws(schema: Any, values: dict[str, Any]) -> bool:
    """Attention, dropout and RNN kernels are tagged as random even where they are not."""
    values = {argument.name: argument.default_value for argument in schema.arguments} | values
    return all(values[name] for name in ("dropout_p", "dropout", "train", "training") if values.get(name) is not None)


def _readable(path: str) -> str:
    return ".".join(part for part in path.removesuffix(".layout").split(".") if part not in ("", *REGISTRIES))
