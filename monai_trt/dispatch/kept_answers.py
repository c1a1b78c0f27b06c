"""PyTorch's answers to calls that come again with the very same values."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from monai_trt.builder.loader import Loader
from monai_trt.call import tree
from monai_trt.call.signature import Call
from monai_trt.guards.checksums import hash_of
from monai_trt.guards.snapshot import Snapshot
from monai_trt.model.eager import bypass_hooks
from monai_trt.plan.manifest import Manifest
from monai_trt.plan.reads import EXPORTING
from monai_trt.process.locks import Lock

_MOST_ANSWERS = 4
_MOST_BYTES = 2**28  # of all but the latest, which is as large as the result that the caller holds


class _Entry(NamedTuple):
    snapshot: Snapshot  # of all that the call reads
    returns: tree.Tree
    tensors: list[torch.Tensor]


def has_effects(manifest: Manifest) -> bool:
    """Whether forward() writes into the module or into an input."""
    return bool(manifest.reads.written) or manifest.outputs[-1].written_to is not None


def needs_gradients(snapshot: Snapshot) -> bool:
    """Whether PyTorch's result may carry gradients."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in snapshot.tensors)


class KeptAnswers:
    """An answer holds for its inputs' checksums, and for as long as nothing that the guards watch has changed."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._lock = loader, Lock()
        self._entries: dict[Hashable, _Entry] = {}  # the most recently used comes last

    def clear(self) -> None:
        """Frees all answers."""
        self._entries = {}

    def answer(self, call: Call, snapshot: Snapshot, manifest: Manifest | None) -> Any:
        """Returns forward()'s result in new tensors. `snapshot` is current, and covers the reads of `manifest`."""
        if (entry := self._entry(call, snapshot, manifest)) is None:
            return self._run(call)
        return tree.unflatten(entry.returns, [tensor.clone() for tensor in entry.tensors])

    def tensors(self, call: Call, snapshot: Snapshot, manifest: Manifest) -> list[torch.Tensor]:
        """As `answer`, but returns the result's tensors, which must not be written."""
        return entry.tensors if (entry := self._entry(call, snapshot, manifest)) else _flat(self._run(call))[1]

    def _entry(self, call: Call, snapshot: Snapshot, manifest: Manifest | None) -> _Entry | None:
        """Returns the kept answer, which it computes if need be, or None if a call like this can have none."""
        has_metadata = any(given is not leaf for given, leaf in zip(call.given, call.leaves, strict=True))
        if manifest is None or EXPORTING in manifest.reads.settings:  # the record may then lack a branch
            return None
        if has_metadata or has_effects(manifest) or needs_gradients(snapshot):
            return None
        entry, device = self._entries.get(key := _key(call)), call.spec.device
        if entry is None or not (entry.snapshot is snapshot or entry.snapshot.is_current()):
            returns, tensors = _flat(self._run(call))
            entry = _Entry(snapshot, returns, [tensor.clone() for tensor in tensors])
            if device.type == "cuda":  # so that any stream may read them
                torch.cuda.current_stream(device).synchronize()
        for tensor in entry.tensors:
            if tensor.is_cuda:  # it may be freed while this stream copies it
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        self._put(key, entry)
        return entry

    def _run(self, call: Call) -> Any:
        args, kwargs = call.arguments(call.given)
        with bypass_hooks():
            return self._loader.forward(*args, **kwargs)

    def _put(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            others = [item for item in self._entries.items() if item[0] != key][1 - _MOST_ANSWERS :]
            while sum(tensor.nbytes for _, other in others for tensor in other.tensors) > _MOST_BYTES:
                del others[0]
            self._entries = dict([*others, (key, entry)])


def _key(call: Call) -> Hashable:
    values = [leaf.hex() if type(leaf) is float else (hash_of(leaf), leaf.stride()) for leaf in call.leaves]
    return call.spec, call.shapes, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *values


def _flat(result: Any) -> tuple[tree.Tree, list[torch.Tensor]]:
    flatten = tree.Flattener()
    return flatten(result), flatten.leaves
