"""A plan with its engine: turns a call's leaves into engine inputs, and engine outputs into forward()'s result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from monai.data import MetaTensor
from torch import nn

from monai_trt.call import tree
from monai_trt.call.scales import Scales
from monai_trt.call.signature import Call
from monai_trt.errors import RunError
from monai_trt.graph.checks import Check
from monai_trt.guards.scales import measure, queue_measure
from monai_trt.model.notes import write_notes
from monai_trt.plan.manifest import decision_names
from monai_trt.plan.plan import Plan
from monai_trt.process.locks import Lock
from monai_trt.runtime.checks import Checker, Wait
from monai_trt.runtime.engine import Engine, Load, Tensors
from monai_trt.runtime.hoist import HoistedResults
from monai_trt.runtime.overlap import Findings, OverlappedChecks, Queue, is_capturing
from monai_trt.runtime.steps import StepList, load_engine


@dataclass(frozen=True, eq=False)
class Runner:
    """A plan with its loaded engine."""

    plan: Plan
    engine: Engine
    lock: Any = field(default_factory=Lock)  # the engine's
    overlap: OverlappedChecks = field(default_factory=OverlappedChecks)

    @classmethod
    def load(cls, plan: Plan, load: Load, data: bytes, runtime_cache: bytes | None, cuda_graph: bool) -> "Runner":
        """Loads the plan's bytes with the backend's `load`."""
        return cls(plan, load_engine(load, data, runtime_cache, cuda_graph))

    def with_manifest(self, **changes: Any) -> "Runner":
        """The same engine, with these fields of its manifest replaced."""
        return replace(self, plan=replace(self.plan, manifest=replace(self.plan.manifest, **changes)))

    def inputs(self, call: Call) -> dict[str, torch.Tensor]:
        """The call's leaves that the engine reads, with its dtypes and on its device."""
        device, dtypes = call.spec.device, self.plan.manifest.inputs
        return {
            name: _feed(leaf, dtypes[name], device)
            for name, leaf in zip(self.plan.names, call.leaves, strict=True)
            if name in dtypes
        }

    def compute(self, call: Call) -> list[torch.Tensor]:
        """The outputs with PyTorch's dtypes and devices, then the operands of decisions. No input is written.

        Raises CheckError where PyTorch would raise for the call's values.
        """
        inputs = self.inputs(call)
        inputs_passed = self._checker.of_inputs(inputs, call.spec.device)
        tensors, results_passed = self._start(call, inputs)
        inputs_passed()
        results_passed()
        return tensors

    def compute_and_check(
        self, call: Call, queue_checks: Queue[Findings], check_on_host: Callable[[], bool] = lambda: True
    ) -> tuple[list[torch.Tensor], Findings, bool]:
        """As `compute`, with the results of both checks. The host's runs while the GPU works, before any wait."""
        device, inputs, on_host = call.spec.device, self.inputs(call), list[bool]()

        def queue_all() -> Callable[[], tuple[Findings, None]]:
            inputs_passed, findings = self._checker.of_inputs(inputs, device), queue_checks()
            return lambda: (findings(), inputs_passed())

        (tensors, results_passed), (findings, _) = self.overlap.run(
            device, partial(self._start, call, inputs), queue_all, lambda: on_host.append(check_on_host())
        )
        results_passed()
        return tensors, findings, on_host[0]

    def _start(self, call: Call, inputs: Tensors) -> tuple[list[torch.Tensor], Wait]:
        manifest, device, profile = self.plan.manifest, call.spec.device, self.plan.profile_for(call)
        assert profile is not None
        with self.lock:
            run = partial(self.engine, inputs, profile)
            if self._hoisted:
                leaves = [call.given[self.plan.names.index(name)] for name in manifest.hoisted]
                run = partial(self._hoisted.checked, run, leaves, device)
            results = run()
            passed = self._checker.of_results(results, inputs, device)
        tensors = [
            results[output.name].to("cpu" if output.on_host else device, output.dtype) for output in manifest.outputs
        ]
        return [*tensors, *(results[name] for name in decision_names(len(manifest.decisions)))], passed

    @property
    def _hoisted(self) -> HoistedResults | None:
        return self.engine.hoisted if isinstance(self.engine, StepList) else None

    @cached_property
    def _checker(self) -> Checker:
        return Checker([Check(**fields) for fields in self.plan.manifest.checks])

    def queue_scales(self, call: Call) -> Callable[[], Scales]:
        """Ask for the result once the call is computed, under the same hold of the lock."""
        inputs, kept = _readable(call, self.plan.names), self._hoisted
        if not (inputs and kept):
            return queue_measure(inputs)
        hoisted = {name: inputs.pop(name) for name in self.plan.manifest.hoisted}
        others = queue_measure(inputs)
        return lambda: kept.scales_of(hoisted) | others()

    def finish(self, call: Call, tensors: list[torch.Tensor], module: nn.Module | None = None) -> Any:
        """Repeats forward()'s writes into its inputs and its notes in the module, and gives its result."""
        outputs = self.plan.manifest.outputs
        if outputs[-1].written_to is not None:
            _write_back(
                call, {o.written_to: t for o, t in zip(outputs, tensors, strict=True) if o.written_to is not None}
            )
        leaves = [
            tensor if output.metadata_of is None else _with_metadata(tensor, call.given[output.metadata_of])
            for output, tensor in zip(outputs, tensors, strict=True)
        ]
        if module is not None and (notes := self.plan.manifest.notes).children:
            write_notes(module, tree.unflatten(notes, leaves))
        return tree.unflatten(self.plan.manifest.returns, leaves)


def scales_of(call: Call) -> Scales:
    """Empty if its values cannot be read."""
    return measure(_readable(call, call.names))


def _readable(call: Call, names: list[str]) -> dict[str, Any]:
    is_readable = call.is_real() and not is_capturing(call.spec.device)
    return dict(zip(names, call.leaves, strict=True)) if is_readable else {}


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


def _with_metadata(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if not isinstance(source, MetaTensor):  # a loaded plan takes a plain tensor in its place
        return tensor
    return tensor.as_subclass(MetaTensor).copy_meta_from(source, copy_attr=not source.is_batch)
