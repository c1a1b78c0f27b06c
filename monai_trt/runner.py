"""A plan with its engine: turns a call's leaves into engine inputs, and engine outputs into forward()'s result."""

from dataclasses import dataclass, field
from typing import Any

import torch
from monai.data import MetaTensor

from . import tree
from .backends import Engine
from .cache.store import Entry
from .errors import RunError
from .hoist import StagedEngine
from .options import Shape
from .plan import Plan
from .ranges import named_shapes
from .signature import Call, Family

_MAX_REMEMBERED_SHAPES = 1024


@dataclass(eq=False)
class Runner:
    family: Family
    plan: Plan
    names: list[str]
    engine: Engine | None = None  # None between a build and its set-up
    entry: Entry | None = None  # None if the plan could not be saved,
    data: bytes | None = None  # in which case it waits here for its set-up
    _profiles: dict[tuple[Shape, ...], int | None] = field(default_factory=dict)

    def serves(self, call: Call) -> bool:
        return (
            call.family == self.family and self._profile(call) is not None and self.plan.conditions.admit_floats(call)
        )

    def _profile(self, call: Call) -> int | None:
        if call.shapes not in self._profiles:
            if len(self._profiles) >= _MAX_REMEMBERED_SHAPES:
                self._profiles.clear()
            self._profiles[call.shapes] = self.plan.conditions.profile_for(named_shapes(call))
        return self._profiles[call.shapes]

    def inputs(self, call: Call) -> dict[str, torch.Tensor]:
        device, dtypes = self.family.device, self.plan.inputs
        return {
            name: _feed(leaf, dtypes[name], device)
            for name, leaf in zip(self.names, call.leaves, strict=True)
            if name in dtypes
        }

    def compute(self, call: Call) -> list[torch.Tensor]:
        """The engine's outputs, with PyTorch's dtypes and devices. The inputs are left as they are."""
        device, profile = self.family.device, self._profile(call)
        assert self.engine is not None and profile is not None
        if isinstance(self.engine, StagedEngine):
            self.engine.notice([call.given[self.names.index(name)] for name in self.plan.hoisted])
        results = self.engine(self.inputs(call), profile)
        return [
            results[output.name].to("cpu" if output.on_host else device, output.dtype) for output in self.plan.outputs
        ]

    def finish(self, call: Call, tensors: list[torch.Tensor], parameters: list[Any]) -> Any:
        """Repeats forward()'s writes into its inputs, and gives its result."""
        outputs = self.plan.outputs
        if torch.is_grad_enabled() and (trained := [parameter for parameter in parameters if parameter.requires_grad]):
            tensors = [
                _NoBackward.apply([tensor], *trained) if output.differentiable else tensor
                for output, tensor in zip(outputs, tensors, strict=True)
            ]
        if outputs[-1].written_to is not None:
            _write_back(
                call, {o.written_to: t for o, t in zip(outputs, tensors, strict=True) if o.written_to is not None}
            )
        leaves = [
            tensor if output.metadata_of is None else _with_metadata(tensor, call.given[output.metadata_of])
            for output, tensor in zip(outputs, tensors, strict=True)
        ]
        return tree.unflatten(self.plan.returns, leaves)


def _feed(leaf: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if type(leaf) is float:
        return torch.full((), leaf, dtype=torch.float64, device=device).to(dtype)
    leaf = leaf.detach() if leaf.requires_grad else leaf
    return leaf if leaf.dtype == dtype and leaf.device == device else leaf.to(device, dtype)


def _write_back(call: Call, values: dict[int, torch.Tensor]) -> None:
    storages = [leaf.untyped_storage().data_ptr() if type(leaf) is not float else None for leaf in call.leaves]
    for index in values:
        if call.leaves[index].numel() and storages.count(storages[index]) > 1:
            raise RunError(
                f"forward() writes into {call.names[index]!r}, which shares memory with another input. Pass a clone."
            )
    for index, value in values.items():
        call.leaves[index].copy_(value)


def _with_metadata(tensor: torch.Tensor, source: MetaTensor) -> MetaTensor:
    return tensor.as_subclass(MetaTensor).copy_meta_from(source, copy_attr=not source.is_batch)


class _NoBackward(torch.autograd.Function):
    """Ties an output to the parameters, so that a backward pass raises instead of missing their gradients."""

    @staticmethod
    def forward(context: Any, output: list[torch.Tensor], *parameters: torch.Tensor) -> torch.Tensor:
        return output[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise RunError("This result came from an engine, which has no gradients. Call uncompile(model) to train it.")
