"""Where a value's elements lie in the memory of an earlier one, after reshapes, transposes, slices and broadcasts.

Sizes that vary are formulas, so a result holds for all sizes. What cannot be shown for all raises `NoView`.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import onnx_ir as ir
import sympy

from monai_trt.graph.matching import constant, shape_of

Size = Any  # an int, or an expanded formula
Run = tuple[Size, Size]  # a number of steps, and their stride

RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
VIEWS = (*RESHAPES, "Gather", "Slice", "Split", "Transpose")
_ELEMENTWISE = ("Add", "Cast", "Div", "Expand", "Mul", "Where")
_ARITHMETIC = re.compile(r"[\w ()+*/%,-]+")  # with no attribute, string or index, so that nothing else can run


class NoView(ValueError):
    """Strides cannot describe a value."""


def sizes_of(value: ir.Value) -> list[Size]:
    """Returns a value's sizes as numbers and formulas. Raises NoView if one is unknown or zero."""
    if value.shape is None or 0 in shape_of(value):
        raise NoView(value.name)
    return [size if isinstance(size, int) else _formula(size.value) for size in value.shape]


@lru_cache(1024)
def _formula(text: str | None) -> Size:
    if text is None or not _ARITHMETIC.fullmatch(text):
        raise NoView(text)
    names = {name: sympy.Symbol(name) for name in re.findall(r"[A-Za-z_]\w*", text)}
    functions = {name: sympy.Function(name) for name in re.findall(r"(\w+)\(", text)}
    return _plain(sympy.sympify(text, names | functions))


def _plain(size: Size) -> Size:
    size = size if isinstance(size, int) else sympy.expand(size)
    return size if isinstance(size, int) or not size.is_Integer else int(size)


def product(*sizes: Size) -> Size:
    """Returns the product of sizes, in a form that `==` can compare."""
    return _plain(math.prod(sizes))


@lru_cache(4096)
def quotient(whole: Size, part: Size) -> Size | None:
    """Returns `whole / part` if that is always an integer, and else None."""
    if isinstance(whole, int) and isinstance(part, int):
        return None if whole % part else whole // part
    result = sympy.cancel(whole / part)
    return _plain(result) if result.as_numer_denom()[1] == 1 else None


@dataclass(frozen=True)
class Strides:
    """Each axis as runs, the outermost first. An axis of size one has none, and one that a reshape has merged, many."""

    axes: tuple[tuple[Run, ...], ...]
    offset: Size = 0

    @staticmethod
    def along(path: Sequence[ir.Value]) -> "Strides":
        """Returns where the last value lies in the first. Each is made from the one before it."""
        sizes = sizes_of(path[0])
        strides = Strides((((product(*sizes), 1),),)).reshaped(sizes)
        for value in path[1:]:
            strides = strides.after(value)
        return strides

    @property
    def sizes(self) -> list[Size]:
        """The size of each axis."""
        return [product(*(steps for steps, _ in runs)) for runs in self.axes]

    def stride(self, axis: int) -> Size | None:
        """Returns an axis's stride, or None if its size is one. Raises NoView if it has several."""
        if len(self.axes[axis]) > 1:
            raise NoView(self)
        return self.axes[axis][0][1] if self.axes[axis] else None

    def reshaped(self, sizes: Sequence[Size]) -> "Strides":
        """Returns the same elements in another shape."""
        runs, axes = _merged(run for runs in self.axes for run in runs), []
        for size in reversed(sizes):
            own: list[Run] = []
            while size != 1 and runs:
                steps, stride = runs.pop()
                if quotient(size, steps) is None:
                    if (outer := quotient(steps, size)) is None:
                        raise NoView(self)
                    runs.append((outer, product(stride, size)))
                    steps = size
                own, size = [(steps, stride), *own], quotient(size, steps)
            axes.append(tuple(own))
        result = Strides(tuple(reversed(axes)), self.offset)
        if runs or result.sizes != list(sizes):
            raise NoView(self)
        return result

    def transposed(self, order: Iterable[int]) -> "Strides":
        """Returns the same elements with the axes in this order."""
        return Strides(tuple(self.axes[axis] for axis in order), self.offset)

    def after(self, value: ir.Value) -> "Strides":
        """Returns the strides of a value whose node reads this one. An elementwise node only broadcasts it."""
        node, sizes = value.producer(), sizes_of(value)
        assert node is not None
        if node.op_type in RESHAPES:
            return self.reshaped(sizes)
        if node.op_type == "Transpose":
            return self.transposed(node.attributes.get_ints("perm", range(len(sizes))[::-1]))
        if node.op_type in _ELEMENTWISE:
            return self.broadcast(sizes)
        axis, first = _cut(node, value)
        whole, stride = self.sizes[axis], self.stride(axis) or 0
        size = 1 if node.op_type == "Gather" else sizes[axis]
        if not isinstance(whole, int) or not -whole <= first < whole:
            raise NoView(value.name)
        axes = list(self.axes)
        axes[axis] = ((size, stride),)
        return Strides(tuple(axes), _plain(self.offset + first % whole * stride)).reshaped(sizes)

    def broadcast(self, sizes: Sequence[Size]) -> "Strides":
        """Returns the elements repeated to fill a shape."""
        axes = zip([*[()] * (len(sizes) - len(self.axes)), *self.axes], sizes, strict=False)
        result = Strides(tuple(runs if runs or size == 1 else ((size, 0),) for runs, size in axes), self.offset)
        if len(self.axes) > len(sizes) or result.sizes != list(sizes):
            raise NoView(self)
        return result


def _merged(runs: Iterable[Run]) -> list[Run]:
    merged: list[Run] = []
    for steps, stride in (run for run in runs if run[0] != 1):
        if merged and merged[-1][1] == product(steps, stride):
            steps = product(steps, merged.pop()[0])
        merged.append((steps, stride))
    return merged


def _cut(node: ir.Node, value: ir.Value) -> tuple[int, int]:
    """The one axis along which a Gather, Slice or Split takes neighbours, and the first of them."""
    axis = node.attributes.get_int("axis", 0)
    if node.op_type == "Split":
        before = [sizes_of(each)[axis] for each in node.outputs[: node.outputs.index(value)]]
        if all(isinstance(size, int) for size in before):
            return axis, sum(before)
    elif node.op_type == "Gather":
        return axis, _number(node.inputs[1])
    elif node.op_type == "Slice":
        _, first, _, axes, steps = (*node.inputs, None, None)[:5]
        if steps is None or _number(steps) == 1:
            return 0 if axes is None else _number(axes), _number(first)
    raise NoView(value.name)


def _number(value: ir.Value | None) -> int:
    if (tensor := constant(value)) is None or tensor.size != 1:
        raise NoView(value)
    return int(tensor.numpy().item())
