"""Several engines, or their runtime caches, as one string of bytes."""

from collections.abc import Iterable

_LENGTH_BYTES = 8


def pack(parts: Iterable[bytes]) -> bytes:
    return b"".join(piece for part in parts for piece in (len(part).to_bytes(_LENGTH_BYTES, "little"), part))


def unpack(data: bytes) -> list[bytes]:
    parts, end = [], 0
    while end < len(data):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        parts.append(data[start:end])
    return parts


class RuntimeCaches:
    """The runtime caches of engines that are saved as one plan."""

    def __init__(self, saved: bytes | None, count: int) -> None:
        parts = unpack(saved or b"")
        self.parts = parts if len(parts) == count else [b""] * count

    def renewed(self, new: list[bytes | None]) -> bytes | None:
        if not any(new):
            return None
        self.parts = [part or old for part, old in zip(new, self.parts, strict=True)]
        return pack(self.parts)
