"""A module at one moment: which plans are right for it, and a quick way to tell that it is still the same."""

import importlib
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property

import torch
from torch import nn

from monai_trt.call.signature import device_of
from monai_trt.guards.comparisons import Comparisons
from monai_trt.guards.contents import FILLED, MODEL, Contents
from monai_trt.guards.weights import Weights
from monai_trt.model.members import registered
from monai_trt.model.notes import owner_of
from monai_trt.model.own_hooks import are_foreign
from monai_trt.model.replica import make_replica
from monai_trt.plan.manifest import Manifest
from monai_trt.plan.plan import Assumptions
from monai_trt.plan.reads import Reads
from monai_trt.torch_internals import FORWARD_HOOKS, GLOBAL_FORWARD_HOOKS


class Changed(Exception):
    """The module or the cache has changed under a slow step, so the call starts again."""


class Snapshot:
    """Watches what the plans with these assumptions depend on. `holding` has the assumptions that are true."""

    def __init__(
        self,
        module: nn.Module,
        assumed: Collection[Assumptions],
        comparisons: Comparisons,
        earlier: "Snapshot | Inventory | None" = None,
    ) -> None:
        """The walks of an `earlier` snapshot or inventory are used again where they still hold."""
        self.assumed, self._comparisons = frozenset(assumed), comparisons
        wanted, unwatched = {each.reads for each in assumed} or {Reads()}, comparisons.unwatched
        walks = earlier.walks if earlier else {}
        self.views = {
            reads: _still_good(walks.get(reads), unwatched) or Contents(module, reads, unwatched=unwatched)
            for reads in wanted
        }
        self.walks: dict[Reads, Contents] = dict(self.views)  # to which an inventory adds its own
        self._registered = list(registered(module).values())
        tensors = {id(each): each for view in self.views.values() for each in view.tensors.values()}.values()
        self.tensors = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
        self.weights = Weights(self.tensors if assumed else ())
        self._find_what_holds()

        modules = list({id(each): each for view in self.views.values() for each in view.modules}.values())
        modes = tuple(getattr(each, "training", False) for each in module.modules())
        self.training = modes if any(modes) else ()  # of each module, or nothing if all are in eval mode
        self.device = device_of(module)
        weights = [each for each in self._registered if not nn.parameter.is_lazy(each)]
        self.structure = list(module.modules()), [(type(each), each.shape, each.dtype) for each in weights]
        self._hooks = [getattr(each, hooks) for each in modules[1:] for hooks in FORWARD_HOOKS]

    def with_new_values(self) -> "Snapshot | None":
        """Returns a renewed snapshot without a walk if only tensors' values have changed, and else None."""
        if not self.has_same_objects() or (weights := self.weights.reread()) is None:
            return None
        renewed = copy(self)
        renewed.weights = weights
        renewed._find_what_holds()
        return renewed

    def _find_what_holds(self) -> None:
        views = self.views if self.assumed else {}
        weights = {reads: self.weights.digest(view.counted(self._registered)) for reads, view in views.items()}
        digests = {reads: _digests(view, self.weights, self._registered) for reads, view in views.items()}
        filled = {reads: digests[reads].pop(FILLED, None) for reads in views}
        self.compared = {reads: self._comparisons.compared_in(view, filled[reads]) for reads, view in views.items()}
        self.same_weights = {each for each in self.assumed if each.weights == weights[each.reads]}
        self.holding = {each for each in self.same_weights if each.sources == digests[each.reads]}

    def is_current(self) -> bool:
        """Whether the module is still the same. It waits for the current stream."""
        return self.has_same_objects() and self.weights.is_current()

    def has_same_objects(self) -> bool:
        """Whether all but the tensors' own memory and shapes is as it was."""
        return all(view.watch.is_current() for view in self.views.values())

    def has_hooks(self) -> bool:
        """Whether an engine would skip forward hooks."""
        return are_foreign(self._hooks) or any(GLOBAL_FORWARD_HOOKS)


class Inventory:
    """All that a module holds as a slow step begins. What forward() reads is known only once there is a plan."""

    def __init__(self, module: nn.Module, snapshot: Snapshot | None = None) -> None:
        """It shares its walks with the `snapshot`, since each takes a tenth of a second in a large network."""
        self.module, self.contents = module, Contents(module)
        self.walks: dict[Reads, Contents] = snapshot.walks if snapshot else {}
        self._registered = registered(module)
        self._views: dict[Reads, Contents] = {}
        self._sources: dict[Reads, dict[str, str]] = {}
        self.weights = Weights([*self.contents.tensors.values(), *self._registered.values()])

    @cached_property
    def structure(self) -> str:
        """A digest of the submodules' classes, and of the weights' names, shapes and dtypes."""
        return self.sources(Reads())[MODEL]

    @cached_property
    def values(self) -> str:
        """A digest of the parameters' and buffers' values."""
        return self.weights.digest(self._registered.values())

    def sources(self, reads: Reads, caches: Iterable[str] = ()) -> dict[str, str]:
        """Digests of all that was read but those values. What the attributes in `caches` hold counts too."""
        reads = replace(reads, written=reads.written - self.paths_of(caches))
        if reads not in self._sources:
            self._sources[reads] = _digests(self._walk(reads), self.weights, self._registered.values())
        return {source: digest for source, digest in self._sources[reads].items() if source != FILLED}

    def _walk(self, reads: Reads) -> Contents:
        """Returns the module as it was. Only while it still is so does that equal a snapshot's walk."""
        if reads not in self._views:
            shared = _still_good(self.walks.get(reads), frozenset())
            is_same = shared and self.contents.watch.is_current()
            self._views[reads] = shared if shared and is_same else Contents(self.module, reads, self.contents.held)
            if is_same or self.contents.watch.is_current():
                self.walks[reads] = self._views[reads]
        return self._views[reads]

    def assumptions(self, reads: Reads) -> Assumptions:
        """Returns the assumptions of a plan with these reads that is right now."""
        return Assumptions(
            reads, self.sources(reads), self.weights.digest(self._walk(reads).counted(self._registered.values()))
        )

    def differences(self, manifest: Manifest) -> list[str]:
        """The sources that are not as the trace of this plan found them."""
        now, missing = self.sources(manifest.reads, manifest.caches), manifest.reads.modules - sys.modules.keys()
        if missing and now.get(MODEL) == manifest.sources.get(MODEL):
            for name in sorted(missing):
                with suppress(Exception):  # forward() would import it too
                    importlib.import_module(name)
            self._sources.clear()
            self._views.clear()
            now = self.sources(manifest.reads, manifest.caches)
        return [source for source in manifest.sources | now if now.get(source) != manifest.sources.get(source)]

    def built_in(self, names: Iterable[str]) -> str:
        """A digest of the values of these parameters and buffers."""
        return self.weights.digest(self._registered[name] for name in sorted(self._registered.keys() & names))

    def paths_of(self, attributes: Iterable[str]) -> frozenset[str]:
        """Returns the paths of attributes, from their dotted names."""
        return frozenset(self._walk(Reads()).path_of(*owner_of(self.module, name)) for name in attributes)

    def frozen_replica(self) -> nn.Module:
        """Returns a replica with copies of the weights as they were. Raises Changed if they differ by now."""
        originals, copies = [], []

        def freeze(tensor: torch.Tensor) -> torch.Tensor:
            if nn.parameter.is_lazy(tensor):
                return tensor
            originals.append(tensor)
            copies.append(tensor.detach().clone().requires_grad_(tensor.requires_grad))
            return copies[-1]

        with torch.inference_mode(False):
            replica = make_replica(self.module, freeze, self.contents.members)
        if Weights(copies).digest(copies) != self.weights.digest(originals):
            raise Changed
        return replica


def _still_good(view: Contents | None, unwatched: frozenset[str]) -> Contents | None:
    return view if view and view.unwatched == unwatched and view.is_current() else None


def _digests(view: Contents, weights: Weights, left_out: Iterable[torch.Tensor]) -> dict[str, str]:
    ids = set(map(id, left_out))
    return view.digests(lambda tensor: id(tensor) in ids or weights.hash_of(tensor))
