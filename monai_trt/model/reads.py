"""The attributes that a forward() can read. A change of any other, such as a count of epochs, needs no new engine."""

from dataclasses import dataclass

from monai_trt.torch_internals import REGISTRIES

_ALWAYS = {"forward", *REGISTRIES}


@dataclass(frozen=True)
class Reads:
    names: frozenset[str] | None = None  # those that its code mentions; None for all
    written: frozenset[str] = frozenset()  # the paths of those that it overwrites itself

    def covers(self, name: str) -> bool:
        return self.names is None or name in self.names or name in _ALWAYS or name.endswith("__")


EVERYTHING, STRUCTURE = Reads(), Reads(frozenset())
