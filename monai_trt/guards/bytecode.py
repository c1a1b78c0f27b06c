"""How far code looks into a value that it has just read.

Dicts, namespaces and Python modules cannot report what is read from them. So all of such a value counts, unless the
very next instructions take one attribute or one constant key from it. An instruction that is not known here narrows
nothing.
"""

import dis
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_SKIPPED = ("EXTENDED_ARG", "NOP", "PRECALL")
_ENDS = ("STORE_", "POP_", "JUMP", "RETURN", "FOR_ITER", "YIELD")
_WRITES = ("POP_TOP", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_ATTR")
_COLLECTING = ("append", "add", "extend")


class Use(NamedTuple):
    """One way in which code uses a value."""

    steps: tuple[str, ...] = ()  # attributes and "[keys]", after which all of the value counts
    is_bookkeeping: bool = False  # it decides no branch and enters no local variable, as in `calls += 1`

    def after(self, step: str) -> "Use":
        """Returns this use as seen from one step earlier."""
        return self._replace(steps=(step, *self.steps))


class Listing:
    """The instructions of one code object."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = [each for each in dis.get_instructions(code) if each.opname not in _SKIPPED]
        self.by_line: dict[int | None, list[int]] = defaultdict(list)
        for index, each in enumerate(self.instructions):
            self.by_line[each.positions and each.positions.lineno].append(index)
        self._by_offset = {each.offset: index for index, each in enumerate(self.instructions)}

    def uses_of_attribute(self, offset: int, name: str) -> set[Use]:
        """Returns the uses of an attribute that the instruction at this offset reads, itself or through C code."""
        index = self.load_of(offset, name)
        return {Use()} if index is None else self.uses(index)

    def load_of(self, offset: int, name: str) -> int | None:
        """Returns the index of the instruction at this offset, if that itself loads the attribute."""
        index = self._by_offset.get(offset)
        if index is None or self.instructions[index].opname not in ATTRIBUTE_LOADS:
            return None
        return index if self.instructions[index].argval == name else None

    def uses(self, index: int, followed: frozenset[str] = frozenset()) -> set[Use]:
        """Returns the uses of the value that this instruction gives, also through local variables."""
        steps: list[str] = []
        while taken := self._step(index + 1):
            steps.append(taken[0])
            index += taken[1]
        following = self.instructions[index + 1]
        if following.opname == "STORE_FAST" and following.argval not in followed:
            inner = self._uses_of_local(following.argval, followed | {following.argval})
            return {Use((*steps, *use.steps), use.is_bookkeeping) for use in inner}
        end = next((each.opname for each in self.instructions[index + 1 :] if each.opname.startswith(_ENDS)), "")
        is_collecting = bool(steps) and steps[-1] in _COLLECTING
        return {Use(tuple(steps), end in _WRITES or is_collecting or following.opname.endswith("_NONE"))}

    def _uses_of_local(self, name: str, followed: frozenset[str]) -> Iterator[Use]:
        for index, each in enumerate(self.instructions):
            if each.opname in ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW") and each.argval == name:
                yield from self.uses(index, followed)
            elif (
                "LOAD_FAST" in each.opname and name in (each.argval if type(each.argval) is tuple else [each.argval])
            ) or (each.opname == "LOAD_GLOBAL" and each.argval in ("locals", "vars", "eval", "exec")):
                yield Use()

    def _step(self, index: int) -> tuple[str, int] | None:
        """`.name`, `["key"]`, `.get("key")` or `.get("key", constant)`, and the instructions that it takes."""
        first, *rest = self.instructions[index : index + 4]
        names = [each.opname for each in rest]
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if first.argval == "get" and names[:1] == ["LOAD_CONST"] and type(rest[0].argval) is str:
                for count, tail in enumerate((["CALL"], ["LOAD_CONST", "CALL"]), 1):
                    if names[1 : 1 + count] == tail and rest[count].argval == count:
                        return f"[{rest[0].argval}]", 2 + count
            return first.argval, 1
        if first.opname == "LOAD_CONST" and type(first.argval) is str and names[:1] == ["BINARY_SUBSCR"]:
            return f"[{first.argval}]", 2
        return None


listing_of = lru_cache(4096)(Listing)
