"""Refuses the arithmetic on dynamic sizes that a graph would round differently."""

import math
import operator

import sympy
import torch
from torch import fx

from monai_trt.errors import ExportError
from monai_trt.torch_internals import tree_leaves

FINEST_FRACTION = 2**-8  # the product of its multiples with any size of an image is exact in fp32

_EXACT = (operator.add, operator.sub, operator.mul, operator.neg, torch.sym_float, torch.sym_max, torch.sym_min)
_STEPWISE = frozenset("floor ceil round trunc frac sign floor_divide remainder fmod arange".split())  # noqa: SIM905


def check_sizes(program: torch.export.ExportedProgram) -> None:
    """Raises ExportError for a size, index or mask that fp32 would round otherwise: int(90 * 0.7) is 62, not 63."""
    values = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    sizes = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    for formula in {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}:
        for number in map(float, formula.atoms(sympy.Float)):
            if number % FINEST_FRACTION:
                raise ExportError(f"A dynamic size is computed with {number}, which an engine would round differently.")
    _check_steps(program)


def _check_steps(program: torch.export.ExportedProgram) -> None:
    """A last digit is harmless in a scale. In `arange(size) < 0.3 * size` it moves an edge, and at few sizes only."""
    of_images = {node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs}
    quotients: set[fx.Node] = set()  # of integers. They are rounded once, so they are right until they are used again
    rounded: set[fx.Node] = set()
    for node in (node for node in program.graph.nodes if node.op == "call_function"):
        value, operands, name = node.meta.get("val"), _operands(node), _name_of(node)
        if not of_images.isdisjoint(operands):
            of_images.add(node)
        elif isinstance(value, torch.SymFloat):
            if node.target is operator.truediv and all(isinstance(_value(a), int | torch.SymInt) for a in node.args):
                if not _is_exact(node):
                    quotients.add(node)
            elif not _is_exact(node) or operands & (quotients | rounded):
                rounded.add(node)
        elif operands & rounded or (operands and name == "linspace") or (operands & quotients and name == "arange"):
            is_whole = isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())
            if is_whole or isinstance(value, torch.SymInt) or name in _STEPWISE or node.kwargs.get("rounding_mode"):
                raise ExportError(f"An engine would round `{name}` of a fraction of a dynamic size differently.")
            rounded.add(node)


def _name_of(node: fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "").removesuffix("_")


def _value(argument: object) -> object:
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def _operands(node: fx.Node) -> set[fx.Node]:
    """The nodes whose values this one reads, beyond their shapes and types."""
    name, operands = _name_of(node), node.all_input_nodes
    if name.startswith(("sym_size", "sym_numel", "new_")) or name.endswith("_like"):
        return set(operands[1:])
    return set(operands[:1] if name.endswith("_as") else operands)


def _is_exact(node: fx.Node) -> bool:
    if node.target is operator.truediv:
        return isinstance(divisor := node.args[1], int | float) and abs(math.frexp(divisor)[0]) == 0.5
    return node.target in _EXACT and not any(isinstance(each, float) and each % FINEST_FRACTION for each in node.args)
