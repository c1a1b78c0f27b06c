"""Tells from the bytecode that a value goes into a printed or logged message and nowhere else."""

import dis
import inspect
import logging
from collections.abc import Sequence
from functools import reduce
from itertools import takewhile
from types import FrameType
from typing import Any

from monai_trt.guards.bytecode import ATTRIBUTE_LOADS, listing_of

_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_LOGGING = [print, *(getattr(owner, name) for owner in (logging, logging.Logger) for name in _LEVELS)]
_VARIABLES = ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
# What computes a value from others, and neither branches nor stores.
_PLAIN = {*_VARIABLES, *ATTRIBUTE_LOADS, "LOAD_CONST", "PUSH_NULL", "KW_NAMES", "CALL"}
_PLAIN |= {"FORMAT_VALUE", "BUILD_STRING", "BUILD_TUPLE", "BINARY_OP", "BINARY_SUBSCR"}


def is_only_logged(frame: FrameType, index: int) -> bool:
    """Whether the value that this instruction loads is only formatted for a call of `print` or of a logger."""
    instructions = listing_of(frame.f_code).instructions
    if (end := _call_that_takes(instructions, index)) is None or (start := _start_of(instructions, end)) is None:
        return False
    start += instructions[start].opname == "PUSH_NULL"
    variable, *rest = instructions[start:end]
    attributes = list(takewhile(lambda each: each.opname in ATTRIBUTE_LOADS, rest))
    if variable.opname not in _VARIABLES or index <= start + len(attributes):  # it is the function, and no argument
        return False
    names = frame.f_builtins | frame.f_globals if variable.opname == "LOAD_GLOBAL" else frame.f_locals
    function: Any = reduce(
        lambda owner, each: inspect.getattr_static(owner, each.argval, None), attributes, names.get(variable.argval)
    )
    return any(function is each for each in _LOGGING) and not _names_a_file(frame, instructions[start:end])


def _call_that_takes(instructions: Sequence[dis.Instruction], index: int) -> int | None:
    """Returns the first call that takes the value or one made from it, if that call's result is dropped."""
    depth = 1  # of the value on the stack
    for later in range(index + 1, len(instructions) - 1):
        if (each := instructions[later]).opname not in _PLAIN:
            return None
        depth += _effect(each)
        if each.opname == "CALL" and depth <= 1:
            return later if instructions[later + 1].opname == "POP_TOP" else None
        depth = max(depth, 1)
    return None


def _start_of(instructions: Sequence[dis.Instruction], call: int) -> int | None:
    """Returns the first instruction of a call's expression, unless that has a branch."""
    height = 0
    for index in range(call, -1, -1):
        if (each := instructions[index]).opname not in _PLAIN:
            return None
        height += _effect(each)
        if height == 1 and each.opname not in ATTRIBUTE_LOADS:
            return index
        if each.is_jump_target:
            return None
    return None


def _effect(instruction: dis.Instruction) -> int:
    """Python 3.11 takes a call's arguments off the stack in an instruction that the listing leaves out."""
    is_call = instruction.opname == "CALL"
    return -1 - instruction.argval if is_call else dis.stack_effect(instruction.opcode, instruction.arg)


def _names_a_file(frame: FrameType, instructions: Sequence[dis.Instruction]) -> bool:
    """What is printed into a buffer may be read again."""
    return any(each.opname == "KW_NAMES" and "file" in frame.f_code.co_consts[each.arg or 0] for each in instructions)
