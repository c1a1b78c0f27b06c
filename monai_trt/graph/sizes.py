"""The sizes of a graph's values at the corners of a profile, from the formulas that the export gave them."""

import json
import math
import re
from functools import lru_cache
from types import CodeType

import onnx_ir as ir
import sympy

from monai_trt.call.conditions import OPERATORS
from monai_trt.options import Profile, Shape

_SYMBOLS = "monai_trt.symbols"
_ARITHMETIC = re.compile(r"([\w ()+*/%,-]|\.\d)+")  # with no attribute, string or index, so that nothing else can run
_NAMES = OPERATORS | {
    "floor": math.floor,
    "ceiling": math.ceil,
    "__builtins__": {},
}  # torch spells sizes as Python does


def note_ranges(graph: ir.Graph, profiles: tuple[Profile, ...]) -> None:
    """Stores in a graph the values of its symbols at each corner. A part keeps those of its whole."""
    symbols = [
        {
            str(axis): size
            for given in graph.inputs
            if given.name in profile
            for axis, size in zip(given.shape or (), profile[given.name][corner], strict=True)
            if not isinstance(axis, int) and axis.value
        }
        for profile in profiles
        for corner in range(3)
    ]
    graph.metadata_props.setdefault(_SYMBOLS, json.dumps(symbols))


def corners(value: ir.Value | None) -> list[Shape]:
    """Returns a value's shapes at min, opt and max of each profile, or nothing if they do not follow from those."""
    if value is None or value.shape is None:
        return []
    noted = value.graph.metadata_props.get(_SYMBOLS, "[]") if value.graph is not None else "[]"
    return list(_corners(tuple(axis if isinstance(axis, int) else str(axis) for axis in value.shape), noted))


def usual_shape(value: ir.Value | None) -> Shape:
    """Returns the shape for which a value's kernels are tuned. Its `corners` must be known."""
    return corners(value)[1]


def known_factor(size: int | ir.SymbolicDim) -> int:
    """Returns a number that divides a size, whichever values its symbols have."""
    if isinstance(size, int):
        return size
    if "/" in str(size).replace("//", "") or not _ARITHMETIC.fullmatch(str(size)):
        return 1
    content, _ = sympy.sympify(str(size)).as_content_primitive()
    return int(content) if content.is_Integer else 1


def profiles_of_part(part: ir.Model, whole: ir.Model, profiles: tuple[Profile, ...]) -> tuple[Profile, ...]:
    """Returns the range of each of a part's inputs. Raises ValueError if one cannot be worked out."""
    note_ranges(whole.graph, profiles)
    part.graph.metadata_props[_SYMBOLS] = whole.graph.metadata_props[_SYMBOLS]

    def range_of(value: ir.Value, index: int) -> tuple[Shape, ...]:
        if shapes := corners(value)[3 * index : 3 * index + 3] or profiles[index].get(str(value.name)):
            return tuple(shapes)
        raise ValueError(f"the shape {value.shape} of {value.name} does not follow from the inputs'")

    inputs = part.graph.inputs
    return tuple({str(value.name): range_of(value, index) for value in inputs} for index in range(len(profiles)))


@lru_cache(4096)
def _corners(axes: tuple[int | str, ...], noted: str) -> tuple[Shape, ...]:
    try:
        return tuple(tuple(size_of(axis, symbols) for axis in axes) for symbols in json.loads(noted) or [{}] * 3)
    except ValueError:
        return ()


def size_of(formula: int | str, symbols: dict[str, int]) -> int:
    """Returns a formula's value. Raises ValueError if it has none for these symbols."""
    if isinstance(formula, int) or formula in symbols:
        return formula if isinstance(formula, int) else symbols[formula]
    try:
        return int(eval(_compiled(formula), _NAMES, symbols))
    except (ArithmeticError, NameError, SyntaxError, TypeError) as error:
        raise ValueError(f"{formula} is unknown") from error


@lru_cache(4096)
def _compiled(formula: str) -> CodeType:
    if not _ARITHMETIC.fullmatch(formula):
        raise SyntaxError(formula)
    return compile(formula, "<size>", "eval")
