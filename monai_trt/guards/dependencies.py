"""From the runs of a build to what its plan depends on. What forward() itself changes does not identify a plan."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from monai_trt.errors import ExportError, ReadsOutside
from monai_trt.guards.components import CACHE, STATE
from monai_trt.guards.contents import FILLED, Contents, Held, Place
from monai_trt.guards.entries import entries_of
from monai_trt.guards.recorder import Recorder
from monai_trt.plan.reads import Reads
from monai_trt.torch_internals import FakeTensor, tree_leaves


def find_reads(module: nn.Module, recorder: Recorder, remembered: frozenset[str], run: Callable[[], Any]) -> Reads:
    """Returns what forward() depends on, after a recorded trace. Raises if that is state or the outside world.

    `run` runs forward() under `recorder.closely`, and is called once or twice. `remembered` are the paths of the
    module's notes and caches. Whatever else a run changes is a cache if the next one leaves it alone, and otherwise
    bookkeeping, or state that no engine can have.
    """

    def changes(earlier: Held) -> tuple[Contents, dict[str, Place]]:
        reads = replace(recorder.reads(), written=remembered)
        now = Contents(module, reads)
        before = now.as_in(earlier)
        changed = [
            place for place in before.changed_in(now) if place.source != FILLED or _was_edited(place, before, now)
        ]
        paths = {_without_index(place.path, now): place for place in changed}
        return now, {path: now.places.get(path, place) for path, place in paths.items()}

    now, traced = changes(recorder.reachable.held)
    _refuse_fakes(now)
    run()
    now, changed = changes(recorder.reachable.held)
    again: dict[str, Place] = {}
    if changed or recorder.outside:  # a first run may also load a file, once and for all
        run()
        again = changes(now.held)[1]
    if recorder.outside:
        raise ReadsOutside(f"forward() calls {recorder.outside}, which may give another answer each time.")
    for path in again.keys() & traced.keys():
        if any(not is_kept and _overlap(chain, again[path].chain) for chain, is_kept in recorder.chains.items()):
            raise ExportError(
                f"forward() changes the variable {_name(path)!r} from call to call and depends on it, "
                "which an engine would freeze. Pass it as an argument."
            )
    reads = replace(recorder.reads(), written=remembered.union(again), filled=frozenset(changed.keys() - again.keys()))
    return replace(reads, entries=frozenset(entries_of(module, reads).items())) if reads.filled or now.caches else reads


def _was_edited(place: Place, before: Contents, now: Contents) -> bool:
    """Whether a place lies in a cached function's result that was there before."""
    return f".{CACHE}." in place.path and place.path in before.outline and place.path in now.outline


def _without_index(path: str, contents: Contents) -> str:
    """A list is watched as a whole, or not at all."""
    holder, _, label = path.rpartition(".")
    return holder if label.startswith(("[#", STATE)) and holder in contents.outline else path


def _overlap(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return all(one == other for one, other in zip(first, second, strict=False))


def _name(path: str) -> str:
    return re.findall(r"(?<![\[#\w])\w+", re.sub(r"\[.*?\]", "", path))[-1]


def _refuse_fakes(contents: Contents) -> None:
    """Takes out of lists and dicts what the trace has put there, and raises if it has put anything anywhere."""
    leaks = [path for path, tensor in contents.tensors.items() if isinstance(tensor, FakeTensor)]
    if not leaks:
        return
    for holder, _ in list(contents.held.values()):
        is_namespace = isinstance(holder, dict) and "__builtins__" in holder
        keys = list(holder) if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ()
        for key in () if is_namespace else reversed(keys):
            if any(isinstance(leaf, FakeTensor) for leaf in tree_leaves(holder[key], is_leaf=_is_mutable)):
                del holder[key]
    raise ExportError(
        f"forward() stores a tensor in the variable {_name(leaks[0])!r}, "
        "which an engine would not do. Return it, or store it in an attribute of the module."
    )


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict)
