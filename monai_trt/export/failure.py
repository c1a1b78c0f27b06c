"""Turns an exporter's exception into a sentence that names the submodule and the cause."""

import traceback

from torch import nn

from ..errors import ExportError

_KNOWN_LIMITS = {
    "GuardOnDataDependentSymNode": "a branch or a size depends on a tensor's values",
    "DataDependentOutputException": "a branch or a size depends on a tensor's values",
    "DynamicOutputShapeException": "a shape depends on a tensor's values",
    ".numpy() is not supported": "it passes a tensor to NumPy",
}


class TraceFailure(ExportError):
    """forward() raised on fake tensors. It may raise the same on real ones."""


def export_error(error: Exception, twin: nn.Module) -> ExportError:
    causes: list[BaseException] = [error]
    while causes[-1].__cause__ and causes[-1].__cause__ not in causes:
        causes.append(causes[-1].__cause__)
    names = {id(module): name for name, module in twin.named_modules()}
    frames = [frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__)]
    modules = [module for frame in frames if id(module := frame.f_locals.get("self")) in names]
    culprit = modules[-1] if modules else twin
    where = f"submodule {names[id(culprit)]!r}" if culprit is not twin else "forward()"
    detail = f"{type(causes[-1]).__name__}: {causes[-1]}"
    limit = next((text for sign, text in _KNOWN_LIMITS.items() if sign in detail), None)
    message = f"Cannot export {where} of type {type(culprit).__name__}: {limit or detail.splitlines()[0][:500]}."
    return ExportError(message) if limit else TraceFailure(message)
