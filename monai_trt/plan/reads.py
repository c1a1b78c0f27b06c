"""The record of what a forward() has read. It holds names and no objects, so it serves later processes too."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

# An owner, and the attributes and "[keys]" that were read from it one after the other. All of the last value counts.
# The owner is a Python module for its globals, `instances_of` a class, `closures_of` a module, or one of those below.
Chain: TypeAlias = tuple[str, ...]
Wanted: TypeAlias = dict[str, "Wanted"] | None  # the parts of a value that were read; None for all of it

ENVIRONMENT = "the environment"
FILES = "the file"
LOGGERS = "the levels of loggers"
CLASSES = "classes"  # any attribute that is looked up may be a member of the object's class
GRAD_MODE, INFERENCE_MODE = "is_grad_enabled", "is_inference_mode_enabled"
STRIDES, EXPORTING = "strides", "exporting"  # forward() asks for strides, or whether it is being exported


def closures_of(module: str) -> str:
    """The owner of the variables that the functions of a Python module take from enclosing ones."""
    return f"closures of {module}"


def instances_of(kind: type) -> str:
    """The owner of the attributes that were read from any object of exactly this class."""
    return f"instances of {kind.__module__}.{kind.__qualname__}"


@dataclass(frozen=True)
class Reads:
    """The attributes, variables and settings that a forward() reads, by name."""

    chains: frozenset[Chain] = frozenset()
    modules: frozenset[str] = frozenset()  # the imported Python modules among the owners
    settings: frozenset[str] = frozenset()  # torch's functions that were asked for one, STRIDES and EXPORTING
    written: frozenset[str] = frozenset()  # the paths of what each call overwrites, which are not watched
    filled: frozenset[str] = frozenset()  # the paths of caches outside the module, which are watched but in no key
    # The paths and digests of what those caches held. A later process starts with empty ones, so this is in no key.
    entries: frozenset[tuple[str, str]] = field(default=frozenset(), compare=False)

    @cached_property
    def wanted(self) -> dict[str, Wanted]:
        """The chains as a tree, by their owners."""
        return tree_of(self.chains)

    def to_json(self) -> dict[str, list[Any]]:
        """Returns the record as sorted lists."""
        return {name: sorted(getattr(self, name)) for name in self.__dataclass_fields__}

    @classmethod
    def from_json(cls, data: dict[str, list[Any]]) -> "Reads":
        """Reads the result of `to_json`."""
        fields: dict[str, Any] = data | {name: map(tuple, data.get(name, ())) for name in ("chains", "entries")}
        return cls(**{name: frozenset(fields.get(name, ())) for name in cls.__dataclass_fields__})


def tree_of(chains: Iterable[Chain]) -> Any:
    """Returns what the chains want of the value at which they all start, as a `Wanted`."""
    top: dict[str, Any] = {"": {}}
    for chain in sorted(chains, key=len, reverse=True):  # so that a shorter one replaces them
        node, (*steps, last) = top, ("", *chain)
        for step in steps:
            node = node.setdefault(step, {})
        node[last] = None
    return top[""]
