"""Everything that a module holds: its submodules, its tensors, and an outline of all the rest."""

import pickle
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from monai_trt.model.members import CONTAINERS, Members, is_library, members_of
from monai_trt.torch_internals import COMPILED_CALL, REGISTRIES

_BOOKKEEPING = vars(nn.Module()).keys() - set(REGISTRIES) | {COMPILED_CALL}
_SCALARS = (NoneType, bool, int, float, complex, str, bytes, slice, range, Enum, np.generic, torch.dtype)
_CODE = (type, FunctionType, MethodType, CodeType, partial, property, staticmethod, classmethod)
_MAX_DEPTH = 3  # of helper objects inside each other; a module may refer to a trainer that refers to everything


class Contents:
    """One walk over a value. The outline holds no address, path or device index."""

    def __init__(self, root: Any) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self.members: dict[int, Members] = {}  # by the id of what holds them
        self.outline: dict[str, str] = {}
        self.closures: dict[str, Any] = {}  # variables of enclosing functions, which belong to no module
        self.namespaces: dict[str, dict[str, Any]] = {}
        self._seen: dict[int, tuple[str, Any]] = {}
        self._visit(root, "", 0)

    def digest(self) -> str:
        """Reads every tensor, so it takes time."""
        digest = xxhash.xxh3_128(repr(self.outline).encode(errors="backslashreplace"))
        for tensor in self.tensors.values():
            if not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
                dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
                digest.update(dense.reshape(-1).cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, _SCALARS):
            self.outline[path] = repr(value)
        elif id(value) in self._seen and not isinstance(value, tuple | frozenset | CodeType):
            self.outline[path] = f"same as {self._seen[id(value)][0]}"
        else:
            self._seen[id(value)] = path, value  # holding the value keeps its id from being used again
            self.outline[path] = type(value).__qualname__
            for label, part in self._parts(value, path, depth).items():
                self._visit(part, f"{path}.{label}", _depth(value, depth))

    def _parts(self, value: Any, path: str, depth: int) -> dict[Any, Any]:
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
            return {} if nn.parameter.is_lazy(value) else {"layout": f"{value.dtype}{value.shape}{value.device.type}"}
        if callable(value) and (parts := self._code_parts(value, path)) is not None:
            return parts
        if isinstance(value, CodeType):
            return {"code": value.co_code, "names": " ".join(value.co_names), "constants": value.co_consts}
        if isinstance(value, property):
            return {"get": value.fget}
        if isinstance(value, staticmethod | classmethod):
            return {"function": value.__func__}
        if isinstance(value, torch.device):
            return {"type": value.type}
        if isinstance(value, ModuleType):
            return {"name": value.__name__}
        if (members := members_of(value)) is not None:
            return self._member_parts(value, members) if _depth(value, depth) <= _MAX_DEPTH else {}
        try:
            return {"state": xxhash.xxh3_128_hexdigest(pickle.dumps(value))}
        except Exception:  # a lock, a file or the like, which no result depends on
            return {}

    def _member_parts(self, value: Any, members: Members) -> dict[Any, Any]:
        self.members[id(value)] = members
        attributes = members.attributes
        if isinstance(value, nn.Module):
            self.modules.append(value)
            attributes = {name: item for name, item in attributes.items() if name not in _BOOKKEEPING}
        items = {_label(key, index): item for index, (key, item) in enumerate(members.items.items())}
        if not isinstance(value, CONTAINERS):
            return {"__class__": type(value), **attributes}
        is_builtin = type(value).__module__ in ("builtins", "collections")
        return items if is_builtin else {"__class__": type(value), "__dict__": attributes, **items}

    def _code_parts(self, value: Any, path: str) -> dict[Any, Any] | None:
        """Code as it is loaded, which covers notebooks and patched methods too."""
        if isinstance(value, type):
            members: dict[str, Any] = {}
            for base in reversed(value.__mro__):
                if base not in nn.Module.__mro__:
                    members |= {
                        f"{base.__name__}.{name}": item
                        for name, item in vars(base).items()
                        if _matters(base, name, item)
                    }
            return {"name": value.__qualname__, **members}
        if isinstance(value, FunctionType):
            parts: dict[str, Any] = {
                "code": value.__code__,
                "defaults": value.__defaults__,
                "keywords": value.__kwdefaults__,
            }
            if is_library(module := value.__globals__.get("__name__")):
                return {"name": value.__name__, "code": value.__code__, "wraps": getattr(value, "__wrapped__", None)}
            self.namespaces[str(module)] = value.__globals__
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                try:
                    variable = cell.cell_contents
                except ValueError:  # not bound yet
                    continue
                if isinstance(variable, torch.Tensor | nn.Module | FunctionType):
                    parts[f"<{name}>"] = variable
                elif name != "__class__":
                    self.closures[f"{path}.<{name}>"] = variable
            return parts
        if isinstance(value, MethodType):
            return {"function": value.__func__, "self": value.__self__}
        if isinstance(value, partial):
            return {"function": value.func, "args": value.args, "keywords": value.keywords}
        if isinstance(value, BuiltinFunctionType):
            return {"name": f"{value.__module__}.{value.__qualname__}"}
        return None


def _depth(value: Any, outer: int) -> int:
    """The number of helper objects between the nearest module and what this value holds."""
    if isinstance(value, nn.Module):
        return 0
    return outer if isinstance(value, (*CONTAINERS, *_CODE)) else outer + 1


def _label(key: Any, index: int) -> str:
    if type(key) is str:
        return key
    return f"[{key!r}]" if isinstance(key, (*_SCALARS, tuple)) else f"[#{index}]"


def _matters(owner: type, name: str, member: Any) -> bool:
    """Methods, and the plain class attributes of a user's class."""
    if isinstance(member, FunctionType | staticmethod | classmethod | property):
        return name not in ("__init__", "__repr__")
    return not is_library(owner.__module__) and not name.startswith(("__", "_abc_"))
