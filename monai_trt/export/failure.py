"""Turns an exporter's exception into a sentence that names the submodule and the cause."""

import re
import traceback
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from ..errors import ExportError

_KNOWN_LIMITS = {
    "GuardOnDataDependentSymNode": "a branch or a size depends on a tensor's values",
    "DataDependentOutputException": "a branch or a size depends on a tensor's values",
    "DynamicOutputShapeException": "a shape depends on a tensor's values",
    ".numpy() is not supported": "it passes a tensor to NumPy",
}


class TraceFailure(ExportError):
    """forward() raised on fake tensors. It may raise the same on real ones."""


def export_error(error: Exception, twin: nn.Module, program: ExportedProgram | None = None) -> ExportError:
    causes: list[BaseException] = [error]
    while causes[-1].__cause__ and causes[-1].__cause__ not in causes:
        causes.append(causes[-1].__cause__)
    names = {id(module): name for name, module in twin.named_modules()}
    frames = [frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__)]
    modules: list[Any] = [module for frame in frames if id(module := frame.f_locals.get("self")) in names]
    detail = f"{type(causes[-1]).__name__}: {causes[-1]}"
    if missing := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", detail):
        detail = f"ONNX has no operator for {missing[1]}"
        modules = _users_of(missing[1], program, twin) if program else []
    culprit = modules[-1] if modules else twin
    where = f"submodule {names[id(culprit)]!r}" if culprit is not twin else "forward()"
    limit = next((text for sign, text in _KNOWN_LIMITS.items() if sign in detail), None)
    message = f"Cannot export {where} of type {type(culprit).__name__}: {limit or detail.splitlines()[0][:500]}."
    return ExportError(message) if limit else TraceFailure(message)


def _users_of(operator: str, program: ExportedProgram, twin: nn.Module) -> list[nn.Module]:
    nodes = [node for node in program.graph.nodes if f".{operator.partition('.')[2]}." in str(node.target)]
    paths = [path for node in nodes for path, _ in node.meta.get("nn_module_stack", {}).values()]
    modules = dict(twin.named_modules(prefix="twin"))
    return [modules[path] for path in paths if path in modules]
