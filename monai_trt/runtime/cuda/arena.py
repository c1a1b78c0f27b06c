"""Places the buffers of a chain in one block of memory, which those that are never in use together share."""

from functools import lru_cache
from typing import NamedTuple

_ALIGNMENT = 512


class Buffer(NamedTuple):
    """Memory that is in use for a span of steps."""

    size: int
    first: int  # the first and the last step that use it
    last: int


@lru_cache(64)  # calls may come back to a size
def arrange(*buffers: Buffer) -> tuple[list[int], int]:
    """Each buffer's offset, and the block's size. The largest go first, each into the lowest gap."""
    offsets, placed = [0] * len(buffers), list[tuple[int, int, int, int]]()
    for index, (size, first, last) in sorted(enumerate(buffers), key=lambda item: -item[1].size):
        if not size:
            break
        size, offset = -(-size // _ALIGNMENT) * _ALIGNMENT, 0
        for start, end, _, _ in sorted([other for other in placed if first <= other[3] and other[2] <= last]):
            if offset + size > start:
                offset = max(offset, end)
        offsets[index] = offset
        placed.append((offset, offset + size, first, last))
    return offsets, max((end for _, end, _, _ in placed), default=0)
