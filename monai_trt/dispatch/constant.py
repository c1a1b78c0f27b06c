"""Windows whose images are constant, as those of the air around a CT are.

A norm amplifies PyTorch's own rounding on them, so no engine may meet it, and to meet it says little. They therefore
cause no repair, and no build but a first. Where no engine passes on them, they get PyTorch's answer, which is kept.
"""

import math
from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

import torch

from monai_trt.builder.loader import Loader
from monai_trt.call.scales import Scales
from monai_trt.call.signature import Call
from monai_trt.dispatch.dispatcher import Answer, Dispatcher
from monai_trt.dispatch.failures import ConstantInput
from monai_trt.dispatch.kept_answers import KeptAnswers, has_effects, needs_gradients
from monai_trt.guards.snapshot import Snapshot
from monai_trt.runtime.engine import Engine

_MOST_REMEMBERED = 256


class ConstantWindows:
    """Stands before the dispatcher of one hooked module."""

    def __init__(self, loader: Loader) -> None:
        self.dispatcher, self._kept = Dispatcher(loader, self._may_build), KeptAnswers(loader)
        self._loader = loader
        self._follows_air = False  # then the next call is likely air too, and no engine should start on it
        self._missed: dict[Hashable, WeakSet[Engine]] = {}  # for each kind of call that has found no engine
        self._ordinary: set[Hashable] = set()  # the kinds of batches whose windows cannot be answered apart

    def clear(self) -> None:
        """Frees the kept answers, and forgets which engines have missed."""
        self._kept.clear()
        self._missed.clear()
        self._ordinary.clear()

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        """As the dispatcher's. Raises ConstantInput if all windows are constant, for `pytorchs_answer`."""
        follows_air, self._follows_air = self._follows_air, False
        try:
            return self.dispatcher.answer(args, kwargs, checks_first=follows_air)
        except ConstantInput as constant:
            self._follows_air = True
            call, snapshot = constant.call, constant.snapshot
            kind = _kind(call, windows := _constant_windows(call))
            if len(self._missed) >= _MOST_REMEMBERED:
                self._missed.clear()
            self._missed[kind] = WeakSet(runner.engine for runner in self.dispatcher.loaded.serving(call, snapshot))
            if all(windows):
                raise
        if answer := self._answer_apart(call, windows):
            return answer
        self._ordinary.add(kind)
        return self.dispatcher.answer(args, kwargs)

    def pytorchs_answer(self, call: Call, snapshot: Snapshot) -> Any:
        """Returns forward()'s result for a constant call, in new tensors."""
        runners = self.dispatcher.loaded.serving(call, snapshot)
        return self._kept.answer(call, snapshot, runners[0].plan.manifest if runners else None)

    def _may_build(self, call: Call, scales: Scales, snapshot: Snapshot) -> bool:
        """Whether a call that no engine is verified for may get a new one. Raises ConstantInput if all have missed."""
        name = "" if call.lead is None else call.names[call.lead]
        if not self._loader.options.verify or scales.keys().isdisjoint([f"{name}.zeros", f"{name}.1/level"]):
            return True
        kind = _kind(call, windows := _constant_windows(call))
        if not any(windows) or kind in self._ordinary or not (all(windows) or _can_part(call, snapshot)):
            return True
        runners = self.dispatcher.loaded.serving(call, snapshot)
        if runners and all(each.engine in self._missed.get(kind, ()) for each in runners):
            raise ConstantInput(call, snapshot)
        return False

    def _answer_apart(self, call: Call, windows: list[bool]) -> Answer | None:
        """The engine gets a varied window in place of each constant one, whose results then come from PyTorch."""
        varied = windows.index(False)
        others = _with_windows(call, [varied if is_constant else index for index, is_constant in enumerate(windows)])
        _, runner, tensors, snapshot = self.dispatcher.answer(*others.arguments(others.given))
        manifest = runner.plan.manifest
        outputs = tensors[: len(manifest.outputs)]
        is_by_window = manifest.separates_samples and all(output.shape[:1] == (len(windows),) for output in outputs)
        if has_effects(manifest) or not is_by_window:
            return None
        for index in (index for index, is_constant in enumerate(windows) if is_constant):
            alike = _with_windows(call, [index] * len(windows), is_plain=True)
            for output, kept in zip(outputs, self._kept.tensors(alike, snapshot, manifest), strict=True):
                output[index] = kept[index]
        return Answer(call, runner, tensors, snapshot)


def _constant_windows(call: Call) -> list[bool]:
    """Tells for each sample whether all its images are constant. It is empty for a call that has no images."""
    if call.lead is None or len(shape := call.shapes[call.lead]) < 4 or math.prod(shape[2:]) < 2:
        return []
    images = [leaf.flatten(2) for leaf, own in zip(call.leaves, call.shapes, strict=True) if len(own) == len(shape)]
    found = [(image == image[..., :1]).flatten(1).all(1).tolist() for image in images]
    return found[0] if len(found) == 1 else [all(map(all, found))]


def _kind(call: Call, windows: list[bool]) -> Hashable:
    return call.spec, call.shapes, all(windows)


def _can_part(call: Call, snapshot: Snapshot) -> bool:
    """Of a second tensor, nothing tells which part belongs to which window."""
    return sum(type(leaf) is not float for leaf in call.leaves) == 1 and not needs_gradients(snapshot)


def _with_windows(call: Call, indices: list[int], is_plain: bool = False) -> Call:
    """Returns the call with these of its windows, and with its metadata unless `is_plain`."""
    assert call.lead is not None
    images = (call.leaves if is_plain else call.given)[call.lead].clone()
    images.as_subclass(torch.Tensor).copy_(call.leaves[call.lead][indices])
    return call.with_leaves([images if index == call.lead else leaf for index, leaf in enumerate(call.given)])
