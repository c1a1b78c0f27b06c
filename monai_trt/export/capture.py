"""Exports a call in fp32, on fake tensors."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from monai_trt.call import tree
from monai_trt.call.ranges import varying_axes
from monai_trt.call.signature import Call
from monai_trt.errors import ExportError
from monai_trt.export.adapters import adapt
from monai_trt.export.adapters.encoders import encoders_as_in
from monai_trt.export.assumptions import read_conditions
from monai_trt.export.decisions import Decisions
from monai_trt.export.failure import export_error
from monai_trt.export.known import KnownValues, leaving_no_fakes
from monai_trt.export.metatensor import with_metadata, without_metadata
from monai_trt.export.probe import Probe
from monai_trt.export.quiet import quiet
from monai_trt.export.shortcuts import shortcuts
from monai_trt.export.substitutions import Substitutions
from monai_trt.export.translation import NO_STEPS, Steps, name_graph, to_onnx
from monai_trt.graph.matching import is_a
from monai_trt.guards.contents import Contents
from monai_trt.model.members import registered
from monai_trt.model.notes import read_notes
from monai_trt.model.replica import in_float32, make_replica
from monai_trt.options import Profile
from monai_trt.plan.export import Export
from monai_trt.plan.manifest import decision_names
from monai_trt.plan.reference import without_weights
from monai_trt.plan.target import Target
from monai_trt.process.patches import patched_here
from monai_trt.torch_internals import Internal, sizes_may_be_one, tree_leaves


class SeenValues(TorchFunctionMode):
    """Collects the `names` of the weights whose values a trace can see.

    torch.export swaps parameters and buffers for fakes. Where forward() reaches one in another way, as through a list
    or a closure, it gets the real tensor, and the graph then holds its values or a branch that they chose.
    """

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._weights = [item for module in modules for item in registered(module).items()]
        self._name_of = {id(tensor): name for name, tensor in self._weights}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        self.names.update(self._name_of[id(tensor)] for tensor in given if id(tensor) in self._name_of)
        return func(*args, **kwargs or {})


@leaving_no_fakes()
def capture(
    module: nn.Module,
    original: nn.Module,
    call: Call,
    probe: Probe,
    target: Target,
    profiles: tuple[Profile, ...],
    frozen: frozenset[int],
    steps: Steps = NO_STEPS,
) -> Export:
    """Exports a call as an ONNX graph without weights. Raises ExportError if that fails.

    `module` may be a replica of `original`. `frozen` are the floats that become constants, and not inputs.
    """
    fed = [index for index in range(len(call.leaves)) if index not in frozen]
    names = [call.names[index] for index in fed]
    axes = varying_axes(profiles)
    has_symbols = bool(axes) or any(call.spec.leaves[index] is None for index in fed)
    with (
        quiet(has_symbols),
        torch.inference_mode(False),
        torch.set_grad_enabled(probe.with_grad),
        call.autocast(enabled=False),
    ):
        replica = adapt(make_replica(module, _exportable))
        seen = SeenValues(replica, original)
        examples = tuple(_example(call, index, axes.get(call.names[index], []), target) for index in fed)
        dynamic = tuple(dict.fromkeys(axes.get(name, []), torch.export.Dim.AUTO) for name in names)
        try:
            with sizes_may_be_one():
                flat = _Flat(replica, call, probe, target, fed, seen)
                with shortcuts():
                    program = torch.export.export(flat, (examples,), dynamic_shapes=(dynamic,), strict=False)
                read_conditions(program, call, fed, profiles)  # fails before the slow part
                reference = without_weights(program)
                model = to_onnx(program, target, steps, bool(axes))
            if axes and any(is_a(node, "SplitToSequence") for node in model.graph):
                raise ExportError("forward() splits a tensor along a dynamic axis.")
        except ExportError:
            raise
        except Exception as error:
            raise export_error(error, replica) from error
        conditions = read_conditions(program, call, fed, profiles, model.graph)
        for name, value in zip(names, model.graph.inputs, strict=False):  # torch 2.11 leaves a fixed size symbolic
            value.shape = ir.Shape(
                [
                    axis if isinstance(axis, int) else size
                    for axis, size in zip(conditions.shapes[name], value.shape or (), strict=True)
                ]
            )
        decided = decision_names(len(model.graph.outputs) - len(probe.outputs))
        name_graph(model.graph, names, [*(output.name for output in probe.outputs), *decided])
    inputs = {name: example.dtype for name, example in zip(names, examples, strict=True)}
    outputs = tuple(
        replace(output, shape=[size if isinstance(size, int) else str(size) for size in value.shape or output.shape])
        for output, value in zip(probe.outputs, model.graph.outputs, strict=False)
    )
    decisions = probe.decisions if decided else ()
    built_in = frozenset(seen.names)
    return Export(model, inputs, outputs, probe.returns, probe.notes, conditions, decisions, built_in, reference)


def _exportable(tensor: torch.Tensor) -> torch.Tensor:
    return in_float32(tensor.clone() if tensor.is_inference() else tensor).requires_grad_(tensor.requires_grad)


def _example(call: Call, index: int, axes: list[int], target: Target) -> torch.Tensor:
    """Returns an empty input. A dynamic size of 1 is traced as 2, so that broadcasting does not hide it."""
    kind = call.spec.leaves[index]
    if kind is None:
        return torch.empty((), dtype=torch.float32, device=call.spec.device)
    shape = [max(size, 2) if axis in axes else size for axis, size in enumerate(call.shapes[index])]
    return torch.empty(shape, dtype=target.wire(kind.dtype), device=kind.device)


class _Flat(nn.Module):
    """The replica behind a flat signature."""

    def __init__(
        self, replica: nn.Module, call: Call, probe: Probe, target: Target, fed: list[int], seen: SeenValues
    ) -> None:
        super().__init__()
        self.replica = replica
        written = [output.written_to for output in probe.outputs if output.written_to is not None]

        def run(tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            leaves = list(call.leaves)
            for index, tensor in zip(fed, tensors, strict=True):
                tensor = tensor.float() if tensor.is_floating_point() and tensor.dtype != torch.float32 else tensor
                leaves[index] = tensor.clone() if index in written or call.spec.leaves[index] is None else tensor
            args, kwargs = call.arguments(with_metadata(leaves, call))
            flatten = tree.Flattener()
            before = Contents(replica)
            stay = patched_here(*Internal.CONVERT_MODULE.place(), lambda module, *_, **__: module)  # as the probe saw
            with (
                stay,
                encoders_as_in(call),
                KnownValues(),
                Substitutions(),
                seen,
                Decisions(probe.decisions) as decisions,
            ):
                returns = flatten(replica.forward(*args, **kwargs))
            notes = flatten(read_notes(replica, tree.keys_of(probe.notes)))
            # The probe saw the old value stored again.
            if not probe.remembers and before.renewed().outline != before.outline:
                raise ExportError("forward() stores a size or a float in an attribute, which an engine would drop.")
            matched = _matched(probe.returns, returns, flatten.leaves) | _matched(probe.notes, notes, flatten.leaves)
            results = [*matched.values(), *(leaves[i] for i in written)]
            outputs = tuple(
                without_metadata(result).to(target.wire(output.dtype), copy=True)
                for result, output in zip(results, probe.outputs, strict=True)
            )
            if len(decisions.values) < len(probe.decisions):  # a float that became a tensor turned a comparison around
                return outputs
            return *outputs, *(decisions.values[site] for site in probe.decisions)

        self._run = run  # a closure, since export inspects and restores a module's attributes

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return self._run(tensors)


def _matched(expected: tree.Tree, actual: tree.Tree, leaves: list[Any]) -> dict[int, torch.Tensor]:
    """The tensors in the probe's order. A cast that does nothing in fp32 may have merged two of them."""
    if isinstance(expected, tree.Leaf) and isinstance(actual, tree.Leaf):
        return {expected.position: leaves[actual.position]}
    if isinstance(expected, tree.Branch) and isinstance(actual, tree.Branch):
        if (expected.keys, expected.context) == (actual.keys, actual.context) and len(expected.children) == len(
            actual.children
        ):
            matched: dict[int, torch.Tensor] = {}
            for pair in zip(expected.children, actual.children, strict=True):
                matched |= _matched(*pair, leaves)
            return matched
    elif isinstance(expected, tree.Constant) and (expected.kind is torch.dtype or repr(expected) == repr(actual)):
        return {}
    raise ExportError("forward() returns another structure when it is exported than when it is called.")
