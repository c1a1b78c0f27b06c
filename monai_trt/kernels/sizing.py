"""How a kernel is launched for the shapes of a call. Its code depends on no size, so all sizes share it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from monai_trt.errors import RunError
from monai_trt.options import Shape

Shapes = Sequence[Shape]  # of a kernel's inputs, with an empty one for each that is null


class TensorMap(NamedTuple):
    """A matrix of 16-bit values that Hopper's copy engine reads in boxes, with rows of 128 bytes that it swizzles."""

    shape: Shape
    box: Shape


class Launch(NamedTuple):
    """The grid and the sizes of one launch. The grid's third axis is the batch, unless `blocks` has three."""

    blocks: tuple[int, ...]
    threads: int
    sizes: dict[str, int]  # in the order of the kernel's `Sizes`
    results: list[Shape]
    source: TensorMap | None = None  # which the kernel takes in place of its first input's address


class Stored:
    """A dataclass that a plan holds as JSON."""

    _kinds: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Stored._kinds[cls.__name__] = cls

    def to_json(self) -> str:
        """Returns the fields as text, with those of the dataclasses among them."""
        return json.dumps(self, default=lambda each: {"kind": type(each).__name__, **vars(each)})

    @staticmethod
    def from_json(text: str) -> Any:
        """Returns the dataclass that `to_json` was given."""

        def made(fields: dict[str, Any]) -> Any:
            kind = Stored._kinds[fields.pop("kind")]
            return kind(**{name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()})

        return json.loads(text, object_hook=made)


class Sizing(Stored, ABC):
    """The settings of a kernel that its launches depend on."""

    @abstractmethod
    def launch(self, shapes: Shapes) -> Launch:
        """Returns the launch for these inputs. Raises RunError for sizes that the kernel cannot take."""


def require(fits: bool, shapes: Shapes) -> None:
    """Raises RunError unless the shapes fit. A plan's conditions admit no others, but a kernel checks no address."""
    if not fits:
        raise RunError(f"A kernel cannot take the shapes {[tuple(shape) for shape in shapes if shape]}.")


def divisor(name: str, count: int) -> dict[str, int]:
    """Returns a size with the factor and shift that divide by it: n // count is (n + n * factor // 2**32) >> shift."""
    shift = (max(count, 1) - 1).bit_length()
    factor = (2**shift - count << 32) // max(count, 1) + 1
    return {name: count, f"{name}_factor": factor % 2**32, f"{name}_shift": shift}


def by_axis(**tuples: Sequence[int]) -> dict[str, int]:
    """Returns each tuple's three items under names such as `stride_z`."""
    return {f"{name}_{axis}": size for name in tuples for axis, size in zip("zyx", tuples[name], strict=True)}


def scale_step(scale: Shape) -> dict[str, int]:
    """Returns the distance between two samples' scales, which is zero if they share one."""
    return {"scale_step": scale[1] if scale and scale[0] > 1 else 0}
