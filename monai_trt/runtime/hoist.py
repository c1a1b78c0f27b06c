"""`hoist`: the results of a plan's first steps, which are kept while the hoisted inputs stay the same."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from monai_trt.call.scales import Scales
from monai_trt.guards.checksums import Checksums
from monai_trt.guards.scales import measure
from monai_trt.guards.unchanged import has_passed, note_pass
from monai_trt.runtime.engine import Tensors
from monai_trt.runtime.overlap import is_capturing


class HoistedResults:
    """Keeps the results, and notices when the inputs that they came from change."""

    def __init__(self) -> None:
        self._seen: list[Any] = []
        self._results: Tensors | None = None
        self._made: torch.cuda.Event | None = None  # when the results were, on the stream of an earlier caller
        self._checksums = Checksums(())
        self._sums: list[int] | None = None
        self._scales: Scales | None = None

    def get(self, compute: Callable[[], Tensors], device: torch.device) -> Tensors:
        """The kept results, or those of `compute` if there are none. They are in order with torch's current stream."""
        if is_capturing(device):  # the caller's graph must hold all the work
            return compute()
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if self._results is None:
            self._results = compute()
            self._made = stream.record_event() if stream is not None else None
        if stream is not None and self._made is not None:
            stream.wait_event(self._made)
            for result in self._results.values():
                result.record_stream(stream)
        return self._results

    def checked(self, run: Callable[[], Tensors], leaves: list[Any], device: torch.device) -> Tensors:
        """Gives the outputs of `run`, with results that suit `leaves`, the hoisted inputs as the caller passed them.

        The engine is queued behind their checksums without a wait, and runs again if those have changed.
        """
        if is_capturing(device):
            return run()
        if self._are_the_same(leaves):
            if has_passed(self._checksums):
                return run()
            sums, outputs = self._checksums.queue(), run()
            if sums() == self._sums:
                note_pass(self._checksums)
                return outputs
        self._results = self._scales = None
        self._checksums = Checksums([leaf for leaf in leaves if type(leaf) is not float])
        self._sums = self._checksums.queue()()
        return run()

    def scales_of(self, hoisted: dict[str, Any]) -> Scales:
        """Of the last run's hoisted inputs. They may be large, so they are measured once."""
        if self._scales is None:
            self._scales = measure(hoisted)
        return self._scales

    def _are_the_same(self, leaves: list[Any]) -> bool:
        """As those of the last call, but for their values."""
        states = [
            leaf.hex() if type(leaf) is float else (leaf.data_ptr(), leaf.shape, leaf.stride()) for leaf in leaves
        ]
        same = len(self._seen) == len(leaves) and all(
            state == old and (type(leaf) is float or reference() is leaf)
            for leaf, state, (reference, old) in zip(leaves, states, self._seen, strict=True)
        )
        self._seen = [
            (type(leaf) is float or weakref.ref(leaf), state) for leaf, state in zip(leaves, states, strict=True)
        ]
        return same
