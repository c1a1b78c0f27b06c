"""Automatic ranges: which axes a new plan leaves variable, judging by the plans that were built before it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from monai_trt.call.conditions import Conditions
from monai_trt.call.ranges import candidates, named_shapes
from monai_trt.call.signature import Call
from monai_trt.options import Options, Profile, Shape

Axis = tuple[str, int]  # an input's name, and one of its axes

_ROOM_OF_AN_AXIS, _ROOM_OF_ALL = 4, 32  # times the largest size so far, and times the elements of an input
_SMALL, _SMALL_BATCH = 128, 8  # sizes that every range reaches
_MOST_TRACES = 3  # of one range, each for sizes that the others' guards refuse
_IMAGE_RANK = 4


@dataclass(frozen=True)
class Widening:
    """The range to try for a call. The export's guards may narrow it."""

    profile: Profile  # with the axes of `dynamic_batchsize`
    asked: dict[str, list[int]]  # as in `Conditions`
    frozen: frozenset[int]  # the floats that earlier plans had to fix
    hoists: bool  # as earlier plans do, so this one must


def widening(call: Call, options: Options, earlier: Sequence[Conditions], hoists: bool = False) -> Widening | None:
    """Returns the range for a call whose sizes are new, or None if it should get a plan for its own sizes.

    `earlier` are the conditions of the distinct plans for the call's spec, whatever their weights are.
    """
    own = named_shapes(call)
    if not options.dynamic or options.input_profiles or not all(map(math.prod, own.values())):
        return None
    if any(not each.is_automatic and each.profile_for(own) is not None for each in earlier):
        return None
    declared = next(iter(candidates(call, options)), ({},))[0]
    seen = [own, *(own | each.example() for each in earlier)]
    axes = _changing(seen).union(*(_axes(each.asked) for each in earlier if each.is_automatic))
    axes -= {(name, 0) for name in declared}
    if not axes or _is_hopeless(axes, own, earlier):
        return None
    asked = {name: _largest(name, axes, seen) for name in own if any(name == other for other, _ in axes)}
    batched = declared.keys() & {name for each in earlier for name in each.batched()}
    profile = {}
    for name in (name for name in own if name in asked or name in batched):
        highs = asked.get(name, [0] * len(own[name]))
        sizes = [(1, size, high) if high else (size,) * 3 for size, high in zip(own[name], highs, strict=True)]
        if name in batched:
            sizes[0] = options.dynamic_batchsize[0], own[name][0], options.dynamic_batchsize[2]
        profile[name] = tuple(zip(*sizes, strict=True))
    return Widening(profile, asked, frozenset(call.aliases[name] for each in earlier for name in each.floats), hoists)


def _axes(asked: dict[str, list[int]]) -> set[Axis]:
    return {(name, axis) for name, highs in asked.items() for axis, high in enumerate(highs) if high}


def _changing(seen: list[dict[str, Shape]]) -> set[Axis]:
    """If one spatial axis of an image has changed, the others will too, unless they are flat."""
    axes: set[Axis] = set()
    for name in seen[0]:
        sizes = [set(each) for each in zip(*(shapes[name] for shapes in seen), strict=True)]
        is_resized = len(sizes) >= _IMAGE_RANK and any(len(each) > 1 for each in sizes[2:])
        axes |= {
            (name, axis)
            for axis, each in enumerate(sizes)
            if len(each) > 1 or (is_resized and axis > 1 and each != {1})
        }
    return axes


def _is_hopeless(axes: set[Axis], own: dict[str, Shape], earlier: Sequence[Conditions]) -> bool:
    """Whether a range for these axes has failed, or has been traced too often."""
    tries = [each for each in earlier if _axes(each.asked) == axes and each.profile_for(own) is None]
    if sum(all(own[name][axis] <= each.asked[name][axis] for name, axis in axes) for each in tries) >= _MOST_TRACES:
        return True
    working = [_axes(each.asked) for each in earlier if each.is_automatic]
    for each in earlier:
        # At a size of 1, squeezing and broadcasting may be all that went wrong.
        failed = set() if each.is_automatic else _axes(each.asked)
        is_telling = failed and all(each.example()[name][axis] > 1 for name, axis in failed)
        if is_telling and failed <= axes and not any(failed <= others for others in working):
            return True
    return False


def _largest(name: str, axes: set[Axis], seen: list[dict[str, Shape]]) -> list[int]:
    """Returns the largest size to ask for on each axis of an input, and 0 for those that stay as they are."""
    largest = [max(sizes) for sizes in zip(*(shapes[name] for shapes in seen), strict=True)]
    room = min(_ROOM_OF_AN_AXIS, _ROOM_OF_ALL ** (1 / sum(name == other for other, _ in axes)))
    least = [_SMALL_BATCH if axis == 0 and len(largest) >= _IMAGE_RANK else _SMALL for axis in range(len(largest))]
    return [
        max(math.ceil(room * size), least[axis]) if (name, axis) in axes else 0 for axis, size in enumerate(largest)
    ]
