"""Where the heads of an attention lie in its tensors, for the shapes of any call."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from monai_trt.kernels.sizing import Shapes, Stored, require
from monai_trt.options import Shape

MOST_VALUES = 2**31 - 2**20  # of one sample, whose offsets have 32 bits


@dataclass(frozen=True)
class Packing(Stored):
    """The place of queries, keys or values in a tensor of (sample, token, channel), such as a projection of all three.

    Without a `width`, the tensor is (sample, head, token, channel) instead.
    """

    width: int = 0
    head_step: int = 0
    first: int = 0


@dataclass(frozen=True)
class Axis(Stored):
    """A size of the result, as a multiple of the length of the queries' tensor, of their number, or of both."""

    factor: int
    by_length: bool = False
    by_queries: bool = False


class Sizes(NamedTuple):
    """The sizes of one call."""

    samples: int
    queries: int
    keys: int
    result: Shape


@dataclass(frozen=True)
class HeadGeometry(Stored):
    """What does not change from call to call."""

    heads: int
    size: int  # channels of a head
    groups: int  # pairs of a sample and a head, for each index along the first axis of the queries' tensor
    query: Packing
    key: Packing
    value: Packing
    result: Packing
    axes: tuple[Axis, ...]

    def sizes(self, shapes: Shapes) -> Sizes:
        """Takes the shapes of the tensors that hold queries, keys and values. Raises RunError if they disagree."""
        length = shapes[0][0]
        samples = length * self.groups // self.heads
        queries, keys, values = map(self.tokens, (self.query, self.key, self.value), shapes, [samples] * 3)
        result = tuple(axis.factor * length**axis.by_length * queries**axis.by_queries for axis in self.axes)
        is_whole = math.prod(result) == length * self.groups * queries * self.size
        require(is_whole and keys == values and (keys > 0 or not samples), shapes)
        return Sizes(samples, queries, keys, result)

    def tokens(self, packing: Packing, shape: Shape, samples: int) -> int:
        """Returns the number of tokens that each sample has in a tensor."""
        width = packing.width or self.heads * self.size
        tokens, rest = divmod(math.prod(shape), max(samples, 1) * width)
        require(not rest and tokens * width < MOST_VALUES, [shape])
        return tokens

    def strides(self, packing: Packing, tokens: int) -> tuple[int, int, int]:
        """Returns the strides of samples, heads and tokens."""
        if packing.width:
            return tokens * packing.width, packing.head_step, packing.width
        return self.heads * tokens * self.size, tokens * self.size, self.size
