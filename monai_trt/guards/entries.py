"""The entries of the caches outside a module, such as a `functools.cache`, which a trace takes for constants.

They are in no key, since a cache may be empty in one process and full in the next. But any change to a cache has
PyTorch run the call once more. That fills in what the call needs, and the entries must then be those of the trace.
"""

from dataclasses import replace
from typing import Any

import xxhash
from torch import nn

from monai_trt.errors import VerifyError
from monai_trt.guards.checksums import hash_of
from monai_trt.guards.components import by_stable_keys, label_of
from monai_trt.guards.contents import Contents, Place
from monai_trt.plan.reads import Reads, Wanted

_ENTRY = "an entry"


def entries_of(module: nn.Module, reads: Reads) -> dict[str, str]:
    """Returns a digest of each entry of the caches that `reads` covers, by a name that holds in any process."""
    entries: dict[str, tuple[str, Any]] = {}  # each with its path
    for path, cache in Contents(module, reads).caches.items():
        if isinstance(cache, dict | list):
            items = cache.items() if isinstance(cache, dict) else enumerate(cache)
            placed = {key: (f"{path}.{label_of(key, index)}", item) for index, (key, item) in enumerate(items)}
            entries |= {f"{path}.{name}": entry for name, entry in by_stable_keys(placed).items()}
        else:
            entries[path] = path, cache
    whole = replace(reads, filled=frozenset())
    return {name: _Entry(value, path, whole).digest for name, (path, value) in entries.items()}


def require_same_entries(module: nn.Module, reads: Reads) -> None:
    """Raises VerifyError if an entry differs from the one that was traced. Call it after PyTorch has run the call."""
    now = entries_of(module, reads) if reads.entries else {}
    for name, digest in reads.entries:
        if now.get(name, digest) != digest:
            raise VerifyError(f"A cache that forward() reads has changed, at {name}.")


class _Entry(Contents):
    """One entry alone, without the variables of the process."""

    def __init__(self, value: Any, path: str, reads: Reads) -> None:
        super().__init__(None, reads)
        self._walk(value, None, Place(path, _ENTRY))
        # The path tells what forward() overwrites. It may hold a position, so the digest leaves it out.
        lines = [
            (inner.removeprefix(path), text.replace(path, ""), inner in self.tensors and hash_of(self.tensors[inner]))
            for inner, text in self.outline.items()
            if self.places[inner].source == _ENTRY
        ]
        self.digest = xxhash.xxh3_64_hexdigest(ascii(lines).encode())

    def _visit_process(self, reads: Reads) -> None:
        pass

    def _read_components(
        self, value: Any, components: dict[str, Any], wanted: Wanted
    ) -> tuple[str | None, dict[str, Wanted]]:
        """An object that forward() itself made could not report its reads, so all of it counts."""
        owner, read = super()._read_components(value, components, wanted)
        return owner, read if owner is None or owner in self._wanted else dict.fromkeys(components)
