"""Follows a build, to learn what its plan depends on and to make sure that none of it changes meanwhile."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from monai_trt.cache.recording import Recording
from monai_trt.cache.sources import Namespaces, Sources, is_variable
from monai_trt.dispatch.snapshot import Changed, Inventory, Snapshot
from monai_trt.errors import ExportError
from monai_trt.model.contents import Contents
from monai_trt.model.reads import Reads
from monai_trt.plan.plan import Assumptions
from monai_trt.torch_internals import FakeTensor, tree_leaves


class Witness:
    """What forward() itself changes, such as a count of its calls, does not identify a plan."""

    def __init__(self, inventory: Inventory, namespaces: Namespaces, reads: Reads, digests: dict[str, str]) -> None:
        self._inventory, self._namespaces, self._module = inventory, namespaces, inventory.contents.root
        self.reads, self.digests = reads, dict(digests)
        self._sources = Sources(inventory.view(reads), namespaces)

    @classmethod
    def of_trace(
        cls, inventory: Inventory, namespaces: Namespaces, recording: Recording, remembered: list[str]
    ) -> "Witness":
        reads = Reads(frozenset(recording.names), inventory.paths_of(remembered))
        sources = Sources(inventory.view(reads), namespaces)
        used = sources.used_by(recording)
        variables = {name: sources.variable(name) for name in used if is_variable(name)}
        if leaks := [name for name, each in (variables | _class_variables(inventory)).items() if _drop_fakes(each)]:
            name = re.findall(r"\w+", leaks[0])[-1]
            raise ExportError(
                f"forward() stores a tensor in the variable {name!r}, "
                "which an engine would not do. Return it, or store it in an attribute of the module."
            )
        return cls(inventory, namespaces, reads, sources.digests(used))

    @contextmanager
    def running_forward(self) -> Iterator[None]:
        before = Contents(self._module, self.reads)
        with self._ignoring_changes(list(self.digests)):
            yield
        written = before.attributes_changed_in(Contents(self._module, self.reads))
        self.reads = replace(self.reads, written=self.reads.written | written)

    def assumptions(self, trace_again: Callable[[], object]) -> Assumptions:
        """Raises Changed unless they hold now."""
        if changed := self._sources.changed(self.digests):
            with self._ignoring_changes(changed):
                trace_again()
        assumed = self._inventory.assumptions(self.reads, self.digests)
        if not Snapshot(self._module, [assumed], self._namespaces, self._inventory.weights).holding:
            raise Changed
        return assumed

    @contextmanager
    def _ignoring_changes(self, sources: list[str]) -> Iterator[None]:
        before = self._sources.digests(sources)
        yield
        for source in self._sources.changed(before):
            del self.digests[source]


def _class_variables(inventory: Inventory) -> dict[str, Contents]:
    classes = {base for each in inventory.contents.modules for base in type(each).__mro__}
    return {
        f"{owner.__qualname__}.{name}": Contents(value)
        for owner in classes
        for name, value in vars(owner).items()
        if isinstance(value, dict | list) and not name.startswith("__")
    }


def _drop_fakes(variable: Contents) -> bool:
    """Takes out of a list or a dict what the trace has put there, and tells whether it put anything."""
    holder = variable.root
    keys = (
        list(holder) if isinstance(holder, dict) else reversed(range(len(holder))) if isinstance(holder, list) else ()
    )
    for key in keys:
        if any(isinstance(leaf, FakeTensor) for leaf in tree_leaves(holder[key])):
            del holder[key]
    return any(isinstance(tensor, FakeTensor) for tensor in variable.tensors.values())
