"""Searches for shapes that an export's guards admit, such as multiples of 16, or the same size for two inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from monai_trt.call.conditions import Conditions, Sizes, evaluate
from monai_trt.options import Shape

_MOST_STEPS = 1024  # from a target, before the search goes on in larger steps
_LEAST_GROWTH = 1.3


def nearest(
    conditions: Conditions, start: Sizes, target: Sizes, is_valid: Callable[[Sizes], bool] = lambda _: True
) -> Sizes:
    """Returns sizes between `start` and `target` that meet the guards and `is_valid`, as near to `target` as found.

    Each symbol moves in turn, with those that guards tie to it. If none can, the result is `start`.
    """

    def is_admitted(sizes: Sizes) -> bool:
        is_between = all((sizes[key] - start[key]) * (target[key] - sizes[key]) >= 0 for key in start)
        return is_between and conditions.are_met(sizes) and is_valid(sizes)

    equations = [guard[1:] for guard in conditions.guards if isinstance(guard, list) and guard[0] == "Equality"]
    sizes = start
    for symbol in start:
        tied = _tied(symbol, conditions.guards)
        moves = (each for size in _between(target[symbol], sizes[symbol]) for each in _moves(sizes, symbol, size, tied))
        sizes = next(filter(is_admitted, (_solved(each, symbol, equations) for each in moves)), sizes)
    return sizes


def smallest(conditions: Conditions, start: Sizes, target: Sizes, is_valid: Callable[[Sizes], bool]) -> Sizes:
    """As `nearest`, but the result may leave a norm a single voxel.

    Only PyTorch refuses that, and the guards still do. A corner that avoided it would shut out every thin image.
    """
    guards = [guard for guard in conditions.guards if not _asks_for_two_voxels(guard)]
    return nearest(replace(conditions, guards=guards), start, target, is_valid)


def neighbours(conditions: Conditions, shapes: dict[str, Shape]) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Returns a larger and a smaller set of shapes in an automatic range. Either is `shapes` if there is none.

    The larger has about twice the elements, and turns even sizes into odd ones and back where the guards let it.
    """
    own, (low, _, high) = conditions.sizes_of(shapes), conditions.corners()
    most_axes = max(sum(isinstance(axis, str) for axis in axes) for axes in conditions.shapes.values())
    growth = max(2 ** (1 / most_axes), _LEAST_GROWTH)
    larger = own
    for factor in (growth, 1.5, 2):  # the next multiple of 16 may lie further out
        steps = {key: int(size * (factor - 1)) | 1 for key, size in own.items()}
        target = {
            key: min(size + steps[key], high[key]) if larger[key] == size else larger[key] for key, size in own.items()
        }
        larger = nearest(conditions, larger, target)
    smaller = nearest(conditions, own, {key: max(size // 2, low[key]) for key, size in own.items()})
    return shapes | conditions.shapes_of(larger), shapes | conditions.shapes_of(smaller)


def _between(target: int, start: int) -> Iterator[int]:
    """Yields sizes from `target` towards `start`. Far ones keep its remainders, as guards on multiples need."""
    sign = 1 if start > target else -1
    yield from range(target, start, sign)[:_MOST_STEPS]
    yield from reversed(range(start, target, -sign * _MOST_STEPS)[1:])


def _moves(sizes: Sizes, symbol: str, size: int, tied: set[str]) -> Iterator[Sizes]:
    yield sizes | {symbol: size}
    if len(tied) > 1:
        yield sizes | {other: sizes[other] * size // sizes[symbol] for other in tied}


def _solved(sizes: Sizes, moved: str, equations: list[Any]) -> Sizes:
    """Returns the sizes with each symbol that stands alone in an equation set to the other side."""
    sizes, settled = dict(sizes), {moved}
    for _ in range(2):
        for alone, other in (pair for sides in equations for pair in (sides, sides[::-1])):
            if isinstance(alone, str) and alone not in settled and _symbols(other) & settled:
                try:
                    sizes[alone] = int(evaluate(other, sizes))
                except ZeroDivisionError:
                    continue
                settled.add(alone)
    return sizes


def _tied(symbol: str, guards: list[Any]) -> set[str]:
    """Returns the symbols that comparisons link with this one. A conjunction only lists conditions on each."""
    links = [guard for guard in guards if isinstance(guard, list) and guard[0] != "And"]
    tied, groups = {symbol}, [_symbols(guard) for guard in links if not _asks_for_two_voxels(guard)]
    while (wider := tied.union(*(group for group in groups if group & tied))) != tied:
        tied = wider
    return tied


def _symbols(expression: Any) -> set[str]:
    if isinstance(expression, list):
        return set().union(*map(_symbols, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def _asks_for_two_voxels(guard: Any) -> bool:
    match guard:
        case ["Unequality" | "StrictGreaterThan", ["Mul", *_], 1] | ["StrictLessThan", 1, ["Mul", *_]]:
            return len(_symbols(guard)) > 1
    return False
