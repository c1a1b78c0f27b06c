"""The shapes and float values for which an exported graph is right.

Tracing follows one path through forward(). What that path assumed about sizes is kept as small
expression trees, which are plain JSON: a number, a symbol, or [operator, operand, ...].
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy

from monai_trt.call.ranges import holds, named_shapes
from monai_trt.call.signature import Call
from monai_trt.options import Profile, Shape

Sizes = dict[str, int]  # by symbol

OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


@dataclass(frozen=True)
class Conditions:
    """The shapes and floats that an exported graph assumed."""

    shapes: dict[str, list[int | str]]  # for each tensor input, a size or a symbol per axis
    guards: list[Any]
    profiles: tuple[Profile, ...]  # empty if the shapes are static
    floats: dict[str, str]  # the floats that are frozen into the graph, in hex
    contiguous: bool = False  # whether inputs must be, since forward() asks for strides
    # If an automatic range was tried: for each input, the largest size asked for on each axis, or 0.
    asked: dict[str, list[int]] = field(default_factory=dict)
    is_automatic: bool = False  # that try succeeded, and its range is the only profile

    @property
    def breadth(self) -> int:
        """0 without an automatic range, and more for a wider one. Of the plans for a call, the narrowest is best."""
        return sum(map(sum, self.asked.values())) if self.is_automatic else 0

    def admit(self, call: Call) -> bool:
        """Whether the graph is right for a call of its spec."""
        return self.admit_values(call) and self.profile_for(named_shapes(call)) is not None

    def admit_values(self, call: Call) -> bool:
        """Whether the call's floats and strides fit, whatever its shapes are."""
        if self.contiguous and not call.is_contiguous():
            return False
        return all(call.leaves[call.aliases[name]].hex() == value for name, value in self.floats.items())

    def refusal(self, call: Call) -> str | None:
        """Returns why a call of the graph's spec is not admitted, or None if it is."""
        shapes = named_shapes(call)
        if self.profile_for(shapes) is None:
            given = ", ".join(f"{name} {list(shapes[name])}" for name in self.shapes if shapes[name])
            planned = ", ".join(f"{name} {self._range_of(name)}" for name in self.shapes if shapes[name])
            is_in_range = any(holds(profile, shapes) for profile in self.profiles)
            return f"this call has {given}, and the plan {planned}" + " but not at each size between" * is_in_range
        for name, value in self.floats.items():
            if (here := call.leaves[call.aliases[name]]).hex() != value:
                return f"{name} is {here!r} in this call, and was fixed at {float.fromhex(value)!r}"
        return None if self.admit_values(call) else "an input is not contiguous, and forward() asks for strides"

    def _range_of(self, name: str) -> str:
        ranges = [
            f"{list(profile[name][0])} to {list(profile[name][2])}" for profile in self.profiles if name in profile
        ]
        return " or ".join(ranges) or str(self.shapes[name])

    def profile_for(self, shapes: dict[str, Shape]) -> int | None:
        """The first profile that serves these shapes, or None if the graph is not right for them."""
        symbols: dict[str, int] = {}
        for name, axes in self.shapes.items():
            for axis, size in zip(axes, shapes[name], strict=True):
                if size != (symbols.setdefault(axis, size) if isinstance(axis, str) else axis):
                    return None
        if not self.are_met(symbols):
            return None
        return next((index for index, profile in enumerate(self.profiles or ({},)) if holds(profile, shapes)), None)

    def are_met(self, sizes: Sizes) -> bool:
        """Whether all guards hold at these sizes."""
        try:
            return all(evaluate(guard, sizes) for guard in self.guards)
        except ZeroDivisionError:
            return False

    def sizes_of(self, shapes: dict[str, Shape]) -> Sizes:
        """Returns the size that each symbol has in these shapes."""
        pairs = (
            pair for name in self.shapes if name in shapes for pair in zip(self.shapes[name], shapes[name], strict=True)
        )
        return {axis: size for axis, size in pairs if isinstance(axis, str)}

    def shapes_of(self, sizes: Sizes) -> dict[str, Shape]:
        """Returns the inputs' shapes at these sizes of the symbols."""
        return {name: tuple(evaluate(axis, sizes) for axis in axes) for name, axes in self.shapes.items()}

    def corners(self) -> list[Sizes]:
        """Returns the symbols' sizes at the min, opt and max of the first profile."""
        profile = self.profiles[0] if self.profiles else {}
        return [self.sizes_of({name: shapes[corner] for name, shapes in profile.items()}) for corner in range(3)]

    def example(self) -> dict[str, Shape]:
        """Returns the shapes that the plan is tuned for."""
        return self.shapes_of(self.corners()[1])

    def batched(self) -> list[str]:
        """Returns the names of the inputs whose first axis may vary."""
        return [name for name, axes in self.shapes.items() if axes and isinstance(axes[0], str)]


def encode(expression: Any, symbols: set[str]) -> Any:
    """A sympy expression as a tree. Raises ValueError if it could not be evaluated from `symbols`."""
    if expression in (sympy.true, sympy.false) or isinstance(expression, sympy.Integer):
        return int(expression) if isinstance(expression, sympy.Integer) else bool(expression)
    if isinstance(expression, sympy.Float):
        return float(expression)
    if isinstance(expression, sympy.Symbol) and expression.name in symbols:
        return expression.name
    if (name := type(expression).__name__) in OPERATORS:
        return [name, *(encode(operand, symbols) for operand in expression.args)]
    raise ValueError(f"cannot check {expression} from the inputs' shapes")


def evaluate(expression: Any, symbols: Sizes) -> Any:
    """Returns the value of a tree from `encode`."""
    if isinstance(expression, list):
        return OPERATORS[expression[0]](*(evaluate(operand, symbols) for operand in expression[1:]))
    return symbols[expression] if isinstance(expression, str) else expression
