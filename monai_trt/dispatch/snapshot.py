"""A module at one moment: which plans are right for it, and a cheap way to tell that it is still the same."""

from collections.abc import Callable, Collection, Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from operator import itemgetter

import torch
from torch import nn

from monai_trt.cache.sources import Namespaces, Sources, is_variable
from monai_trt.call.signature import device_of
from monai_trt.model.contents import Contents
from monai_trt.model.hashing import hashes_of
from monai_trt.model.notes import owner_of
from monai_trt.model.own_hooks import are_foreign
from monai_trt.model.reads import EVERYTHING, STRUCTURE, Reads
from monai_trt.model.replica import replica_of
from monai_trt.model.watch import Watch
from monai_trt.model.weights import Weights, registered
from monai_trt.plan.manifest import Manifest
from monai_trt.plan.plan import Assumptions
from monai_trt.torch_internals import FORWARD_HOOKS, GLOBAL_FORWARD_HOOKS

_training = itemgetter("training")


class Changed(Exception):
    """The module or the cache has changed under a slow step, so the call starts again."""


class Snapshot:
    """It watches what the plans with these assumptions depend on, and no more."""

    def __init__(
        self, module: nn.Module, assumed: Collection[Assumptions], namespaces: Namespaces, earlier: Weights | None
    ) -> None:
        self._watch = watch = Watch()
        views = {reads: Contents(module, reads, watch) for reads in {each.reads for each in assumed} or {STRUCTURE}}
        self.views = views
        sources = {reads: Sources(view, namespaces) for reads, view in views.items()}
        named = {(each.reads, name) for each in assumed for name in each.variables if sources[each.reads].counts(name)}
        variables = {(reads, name): sources[reads].variable(name, watch) for reads, name in named}
        tensors = [tensor for view in (*views.values(), *variables.values()) for tensor in view.tensors.values()]
        self.weights = Weights(tensors, earlier, with_fingerprint=bool(assumed))
        self.tensors = list({id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}.values())

        self.assumed, self._variables = frozenset(assumed), variables
        self._find_what_holds()

        modules = list({id(each): each for view in views.values() for each in view.modules}.values())
        self.device = device_of(module)
        weights = [each for each in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(each)]
        self.structure = list(module.modules()), [(type(each), each.shape, each.dtype) for each in weights]
        self._attributes = [vars(each) for each in modules if "training" in vars(each)]
        self._hooks = [getattr(each, hooks) for each in modules[1:] for hooks in FORWARD_HOOKS]

    def with_new_values(self) -> "Snapshot | None":
        """Spares a walk through the module, if only its tensors' values have changed."""
        if not self._watch.is_current() or (weights := self.weights.reread()) is None:
            return None
        renewed = copy(self)
        renewed.weights = weights
        renewed._find_what_holds()
        return renewed

    def _find_what_holds(self) -> None:
        hash_of, views = self.weights.hash_of, self.views
        digests = {key: variable.digest(hash_of) for key, variable in self._variables.items()}
        weights_of = {reads: views[reads].weights_digest(hash_of) for reads in {each.reads for each in self.assumed}}
        self.same_weights = {each for each in self.assumed if weights_of[each.reads] == each.weights}
        self.holding = {
            each
            for each in self.same_weights
            if views[each.reads].outline_digest == each.outline
            and all(digests.get((each.reads, name), digest) == digest for name, digest in each.variables.items())
        }

    def is_current(self) -> bool:
        return self.queue_check()()

    def queue_check(self) -> Callable[[], bool]:
        return self.weights.queue_check() if self._watch.is_current() else lambda: False

    def has_hooks(self) -> bool:
        return are_foreign(self._hooks) or any(GLOBAL_FORWARD_HOOKS)

    def training(self) -> tuple[bool, ...]:
        """Each module's mode, or nothing if all are in eval mode."""
        return tuple(map(_training, self._attributes)) if any(map(_training, self._attributes)) else ()


class Inventory:
    """All that a module holds, for a plan's key. What forward() reads is known only once there is a plan."""

    def __init__(self, module: nn.Module, earlier: Weights | None) -> None:
        self.watch = Watch()
        self.contents = Contents(module, EVERYTHING, self.watch)
        self.weights = Weights(self.contents.tensors.values(), earlier, with_fingerprint=True)
        self._views: dict[Reads, Contents] = {}

    @cached_property
    def digest(self) -> str:
        return self.contents.digest(self.weights.hash_of)

    def view(self, reads: Reads) -> Contents:
        if reads not in self._views:
            self._views[reads] = Contents(self.contents.root, reads, earlier=self.contents)
        return self._views[reads]

    def assumptions(self, reads: Reads, sources: dict[str, str]) -> Assumptions:
        view = self.view(reads)
        variables = {source: digest for source, digest in sources.items() if is_variable(source)}
        return Assumptions(reads, view.outline_digest, view.weights_digest(self.weights.hash_of), variables)

    def paths_of(self, attributes: Iterable[str]) -> frozenset[str]:
        return frozenset(self.contents.path_of(*owner_of(self.contents.root, name)) for name in attributes)

    def architecture(self, manifest: Manifest, built_in: frozenset[str]) -> str:
        """A digest of what the trace met, in caches too, without the values that a kept graph takes as inputs."""
        reads = replace(manifest.reads, written=manifest.reads.written - self.paths_of(manifest.caches))
        weights = registered(self.contents.root)
        inputs = set(map(id, weights.values())) - {id(weights.get(name)) for name in built_in}
        return self.view(reads).digest(lambda tensor: b"" if id(tensor) in inputs else self.weights.hash_of(tensor))

    def admits(self, manifest: Manifest, namespaces: Namespaces) -> bool:
        return not Sources(self.view(manifest.reads), namespaces).changed(manifest.sources)

    def frozen_replica(self) -> nn.Module:
        """Its tensors are copies with the very bytes of `digest`, whatever another thread loads from now on."""
        originals, copies = [], []

        def freeze(tensor: torch.Tensor) -> torch.Tensor:
            if nn.parameter.is_lazy(tensor):
                return tensor
            originals.append(tensor)
            copies.append(tensor.detach().clone().requires_grad_(tensor.requires_grad))
            return copies[-1]

        with torch.inference_mode(False):
            replica = replica_of(self.contents, freeze)
        if hashes_of(copies) != list(map(self.weights.hash_of, originals)):
            self.weights.expire()
            raise Changed
        return replica
