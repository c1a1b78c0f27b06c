"""Exports a call in fp32, on fake tensors."""

from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.overrides import TorchFunctionMode

from .. import tree
from ..conditions import Conditions
from ..contents import Contents
from ..errors import ExportError
from ..options import Profile
from ..plan import Output
from ..ranges import varying_axes
from ..signature import Call
from ..target import Target
from ..twin import in_float32, make_twin
from .adapters import adapt
from .assumptions import read_conditions
from .failure import export_error
from .metatensor import with_metadata, without_metadata
from .naming import name_graph
from .probe import Probe
from .quiet import quiet
from .rewrites import apply_rewrites


@dataclass(frozen=True)
class Graph:
    model: ir.Model
    inputs: dict[str, torch.dtype]
    outputs: tuple[Output, ...]
    conditions: Conditions
    rewritten: bool  # beyond the folding of constants


def capture(
    module: nn.Module, call: Call, probe: Probe, target: Target, profiles: tuple[Profile, ...], frozen: frozenset[int]
) -> Graph:
    """`frozen` are the floats that become constants; the others become inputs."""
    fed = [index for index in range(len(call.leaves)) if index not in frozen]
    names = [call.names[index] for index in fed]
    axes = varying_axes(profiles)
    with quiet(), torch.inference_mode(False), torch.no_grad(), call.autocast(enabled=False):
        twin = adapt(make_twin(module, _exportable))
        examples = tuple(_example(call, index, axes.get(call.names[index], []), target) for index in fed)
        dynamic = tuple(dict.fromkeys(axes.get(name, []), torch.export.Dim.AUTO) for name in names)
        program = None
        try:
            # Without this setting, torch takes for granted that a dynamic size is never 1.
            with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
                program = torch.export.export(
                    _Flat(twin, call, probe, target, fed), (examples,), dynamic_shapes=(dynamic,), strict=False
                )
                read_conditions(program, call, fed, profiles)  # fails before the slow part
                exported = torch.onnx.export(program, opset_version=target.opset, verbose=False)
        except ExportError:
            raise
        except Exception as error:
            raise export_error(error, twin, program) from error
        assert exported is not None
        model = exported.model
        conditions = read_conditions(program, call, fed, profiles, model.graph)
        for name, value in zip(names, model.graph.inputs, strict=True):  # torch 2.11 leaves a fixed size symbolic
            value.shape = ir.Shape(
                [
                    axis if isinstance(axis, int) else size
                    for axis, size in zip(conditions.shapes[name], value.shape or (), strict=True)
                ]
            )
        changes = apply_rewrites(model, target.rewrites)
        name_graph(model.graph, names, [output.name for output in probe.outputs])
    inputs = {name: example.dtype for name, example in zip(names, examples, strict=True)}
    outputs = tuple(
        replace(output, shape=[size if isinstance(size, int) else str(size) for size in value.shape or output.shape])
        for output, value in zip(probe.outputs, model.graph.outputs, strict=True)
    )
    return Graph(model, inputs, outputs, conditions, any(changes[name] for name in changes.keys() - {"constants"}))


def _exportable(tensor: torch.Tensor) -> torch.Tensor:
    return in_float32(tensor.clone() if tensor.is_inference() else tensor)


def _example(call: Call, index: int, axes: list[int], target: Target) -> torch.Tensor:
    """Its memory is never read. A dynamic size of 1 is traced as 2, so that broadcasting does not hide it."""
    kind = call.family.leaves[index]
    if kind is None:
        return torch.empty((), dtype=torch.float32, device=call.family.device)
    shape = [max(size, 2) if axis in axes else size for axis, size in enumerate(call.shapes[index])]
    return torch.empty(shape, dtype=target.wire(kind.dtype), device=kind.device)


class _Flat(nn.Module):
    """The twin behind a flat signature."""

    def __init__(self, twin: nn.Module, call: Call, probe: Probe, target: Target, fed: list[int]) -> None:
        super().__init__()
        self.twin = twin
        written = [output.written_to for output in probe.outputs if output.written_to is not None]

        def run(tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            leaves = list(call.leaves)
            for index, tensor in zip(fed, tensors, strict=True):
                tensor = tensor.float() if tensor.is_floating_point() and tensor.dtype != torch.float32 else tensor
                leaves[index] = tensor.clone() if index in written or call.family.leaves[index] is None else tensor
            args, kwargs = call.arguments(with_metadata(leaves, call))
            flatten = tree.Flattener()
            before = Contents(twin).outline
            with _Substitutions():
                returns = flatten(twin.forward(*args, **kwargs))
            if Contents(twin).outline != before:  # the probe saw it store the value that was there
                raise ExportError("forward() stores a size or a float in an attribute, which an engine would drop.")
            results = [*_matched(probe.returns, returns, flatten.leaves).values(), *(leaves[i] for i in written)]
            return tuple(
                without_metadata(result).to(target.wire(output.dtype), copy=True)
                for result, output in zip(results, probe.outputs, strict=True)
            )

        self._run = run  # a closure, since export inspects and restores a module's attributes

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return self._run(tensors)


def _matched(expected: tree.Tree, actual: tree.Tree, leaves: list[Any]) -> dict[int, torch.Tensor]:
    """The tensors in the probe's order. A cast that does nothing in fp32 may have merged two of them."""
    if isinstance(expected, tree.Leaf) and isinstance(actual, tree.Leaf):
        return {expected.position: leaves[actual.position]}
    if isinstance(expected, tree.Branch) and isinstance(actual, tree.Branch):
        if expected.keys == actual.keys and len(expected.children) == len(actual.children):
            matched: dict[int, torch.Tensor] = {}
            for pair in zip(expected.children, actual.children, strict=True):
                matched |= _matched(*pair, leaves)
            return matched
    elif isinstance(expected, tree.Constant) and (expected.kind is torch.dtype or repr(expected) == repr(actual)):
        return {}
    raise ExportError("forward() returns another structure when it is exported than when it is called.")


class _Substitutions(TorchFunctionMode):
    """Stands in for the two things that torch.export gets wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]  # it would take the result for a constant
            return args[0].detach()
        # It assumes that a dynamic size is not squeezed away, and does not record that it did.
        if func in (torch.squeeze, torch.Tensor.squeeze) and args and args[0].ndim:
            tensor, *given = args
            asked = torch.utils._pytree.tree_leaves([given, kwargs]) or range(tensor.ndim)
            axes = [axis for axis in asked if tensor.shape[axis] == 1]
            return tensor.squeeze(axes) if axes else tensor.view_as(tensor)
        return func(*args, **kwargs)
