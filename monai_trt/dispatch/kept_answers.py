"""PyTorch's answers to calls that come again with the very same values."""

import pickle
import random
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_trt.builder.loader import Loader
from monai_trt.call import tree
from monai_trt.call.signature import Call
from monai_trt.guards.checksums import hash_of
from monai_trt.guards.comparisons import Comparisons
from monai_trt.guards.recorder import Recorder
from monai_trt.guards.snapshot import Snapshot
from monai_trt.model.eager import bypass_hooks
from monai_trt.plan.manifest import Manifest
from monai_trt.plan.plan import Assumptions
from monai_trt.plan.reads import EXPORTING
from monai_trt.process.exclusive import exclusive
from monai_trt.process.isolation import uncompiled
from monai_trt.process.locks import Lock

_MOST_ANSWERS = 4
_MOST_BYTES = 2**28  # of all but the latest, which is as large as the result that the caller holds


class _Entry(NamedTuple):
    snapshot: Snapshot | None  # of all that the call reads. None if its answer cannot be kept
    returns: tree.Tree | None = None  # None until a run has shown that it has no effects
    tensors: tuple[torch.Tensor, ...] = ()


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
        """Returns forward()'s result in new tensors. `snapshot` is current, and covers the reads of `manifest`.

        Without a manifest, a first call records the reads, and the answer of the second is kept.
        """
        found = self._found(call, snapshot, manifest)
        if not isinstance(found, _Entry) or found.returns is None:
            return found
        return tree.unflatten(found.returns, [tensor.clone() for tensor in found.tensors])

    def tensors(self, call: Call, snapshot: Snapshot, manifest: Manifest) -> list[torch.Tensor]:
        """As `answer`, but returns the result's tensors, which must not be written."""
        found = self._found(call, snapshot, manifest)
        return list(found.tensors) if isinstance(found, _Entry) else _flat(found)[1]

    def computed(self, call: Call) -> list[torch.Tensor]:
        """Returns the plain tensors of a new run's result, and keeps nothing."""
        return [tensor.as_subclass(torch.Tensor) for tensor in _flat(self._run(call))[1]]

    def _found(self, call: Call, snapshot: Snapshot, manifest: Manifest | None) -> Any:
        """Returns an entry that has the answer, or else the result of a new run."""
        has_metadata = any(given is not leaf for given, leaf in zip(call.given, call.leaves, strict=True))
        if has_metadata or needs_gradients(snapshot):
            return self._run(call)
        key = _key(call)
        entry = self._entries.get(key)
        holds = entry and entry.snapshot and (entry.snapshot is snapshot or entry.snapshot.is_current())
        if entry and entry.snapshot and holds:
            if entry.returns is None or needs_gradients(entry.snapshot):
                return self._run_and_keep(call, key, entry.snapshot)
            self._put(key, entry)
            for tensor in entry.tensors:
                if tensor.is_cuda:  # it may be freed while this stream copies it
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
            return entry
        if manifest and EXPORTING not in manifest.reads.settings:  # or the record may lack a branch
            return self._run(call) if manifest.reads.written else self._run_and_keep(call, key, snapshot)
        if entry and entry.returns is None:  # recording is slow, and was in vain
            self._put(key, _Entry(None))
            return self._run(call)
        return self._run_and_record(call, key)

    def _run(self, call: Call) -> Any:
        args, kwargs = call.arguments(call.given)
        with bypass_hooks():
            return self._loader.forward(*args, **kwargs)

    def _run_and_record(self, call: Call, key: Hashable) -> Any:
        module = self._loader.module
        with exclusive(), uncompiled(), Recorder(module).closely() as recorder:
            result = self._run(call)
        snapshot = None if recorder.outside else Snapshot(module, [Assumptions(recorder.reads())], Comparisons())
        self._put(key, _Entry(snapshot))
        return result

    def _run_and_keep(self, call: Call, key: Hashable, snapshot: Snapshot) -> Any:
        """The answer is kept if the run has changed neither the model, nor its inputs, nor a random generator."""
        draws, result = _draws(call.spec.device), self._run(call)
        entry = _Entry(None)
        if draws == _draws(call.spec.device) and key == _key(call) and snapshot.is_current():
            returns, tensors = _flat(result)
            if returns is not None and not any(tensor.requires_grad for tensor in tensors):
                entry = _Entry(snapshot, returns, tuple(tensor.clone() for tensor in tensors))
        if call.spec.device.type == "cuda":  # so that any stream may read them
            torch.cuda.current_stream(call.spec.device).synchronize()
        self._put(key, entry)
        return result

    def _put(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            others = [item for item in self._entries.items() if item[0] != key][1 - _MOST_ANSWERS :]
            while sum(tensor.nbytes for _, other in others for tensor in other.tensors) > _MOST_BYTES:
                del others[0]
            self._entries = dict([*others, (key, entry)])


def _key(call: Call) -> Hashable:
    values = [leaf.hex() if type(leaf) is float else (hash_of(leaf), leaf.stride()) for leaf in call.leaves]
    return call.spec, call.shapes, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *values


def _draws(device: torch.device) -> list[Any]:
    """Returns the states of the global random generators."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [random.getstate(), pickle.dumps(np.random.get_state()), *(state.numpy().tobytes() for state in states)]


def _flat(result: Any) -> tuple[tree.Tree | None, list[torch.Tensor]]:
    flatten = tree.Flattener()
    try:
        return flatten(result), flatten.leaves
    except tree.Unsupported:
        return None, []
