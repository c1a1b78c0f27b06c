"""What a module, a container or a helper object holds."""

import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn

from monai_trt.model import scripted
from monai_trt.torch_internals import REPLICATE, Script, compiled_module

HOOK_ATTRIBUTE = "_trt_compiler"
EXTRA_HOOK_ATTRIBUTES = ("orig_forward", REPLICATE, "__reduce_ex__")  # the other attributes that a hook adds
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
SCRIPT_CODE = (torch.ScriptFunction, torch.ScriptMethod)
MAX_DEPTH = 3  # of helper objects in a replica, since a module may refer to a trainer that refers to everything
SERVICES = ("logging", "unittest")  # the packages whose objects hold nothing that a result depends on

_LIBRARIES = sys.stdlib_module_names | {"torch", "monai", "monai_trt", "numpy", "einops"}
_APPLICATIONS = tuple(f"monai_trt.{name}" for name in ("bench", "bundle", "maisi", "nnunet", "prediction"))
_TRACERS = {"sympy", "mpmath", "optree", "typing_extensions"}  # which torch runs
_IMMUTABLE_TYPE = 1 << 8
_WHOLE = (type, Enum, ModuleType, PurePath, partial, property, np.ndarray, torch.Tensor, *SCRIPT_CODE)


class Members(NamedTuple):
    """The attributes and the items of one value."""

    attributes: dict[str, Any]
    items: dict[Any, Any]  # by key or index


def members_of(value: Any, is_root: bool = False) -> Members | None:
    """Returns a value's members without our hook, or None for a value that is taken as a whole."""
    if isinstance(value, torch.jit.ScriptModule):
        return Members(scripted.attributes_of(value, without_hook(value, is_root)), {})
    if isinstance(value, nn.Module):
        forward = uncompiled_forward(value)
        return Members(without_hook(value, is_root) | ({"forward": forward} if forward else {}), {})
    if isinstance(value, CONTAINERS):
        return Members(_attributes(value) if is_helper(value) else {}, _items(value))
    return Members(_attributes(value), {}) if is_helper(value) else None


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """Returns the forward() of a module's class, whatever its attribute of this name holds."""
    if isinstance(module, torch.jit.ScriptModule):
        return Script.of(module).methods().get("forward") or MethodType(nn.Module.forward, module)
    return type(module).forward.__get__(module)


def has_forward(module: nn.Module) -> bool:
    """Whether a module can be called, unlike a ModuleList."""
    return "forward" in vars(module) or getattr(own_forward(module), "__func__", None) is not nn.Module.forward


def uncompiled_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Returns the plain forward() of a module from torch.compile(), and None for any other module.

    Its own takes long to compile, and is bound to its weights.
    """
    return MethodType(_call_uncompiled, module) if compiled_module(module) is not None else None


def _call_uncompiled(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return cast(nn.Module, compiled_module(wrapper))(*args, **kwargs)


def is_library(name: str | None) -> bool:
    """Whether a Python module's version stands for its code. Our applications count as a user's code."""
    if (name or "").startswith(_APPLICATIONS):
        return False
    package = (name or "").partition(".")[0]
    return package in _LIBRARIES or package in _TRACERS or package.startswith("namedtuple_")


def without_hook(module: nn.Module, is_root: bool) -> dict[str, Any]:
    """Returns a module's attributes without our hook. For the root, a wrapper around the hook is left out too."""
    attributes = dict(vars(module))
    if (hook := attributes.pop(HOOK_ATTRIBUTE, None)) is not None:
        for name in EXTRA_HOOK_ATTRIBUTES:
            attributes.pop(name, None)
        if is_root or attributes.get("forward") is hook:
            attributes.pop("forward", None)
        attributes.update(getattr(hook, "displaced", {}))
    return attributes


def remove_hook(copied: nn.Module, is_root: bool) -> None:
    """Removes our hook from a shallow copy. A traced module's `__setattr__` would change the original too."""
    object.__setattr__(copied, "__dict__", without_hook(copied, is_root))


def is_helper(value: Any) -> bool:
    """Whether this is a module or another object, such as a config, whose attributes forward() may read."""
    kind = type(value)
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return kind in (SimpleNamespace, threading.local)
    if issubclass(kind, _WHOLE) or kind.__module__.startswith((*SERVICES, "torch._ops")):
        return False
    return hasattr(value, "__dict__") or bool(slots_of(value))


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name) for name in slots_of(value) if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | slots


def slots_of(value: Any) -> list[str]:
    """Returns the names of a value's slots, with those of its base classes."""
    if not hasattr(type(value), "__slots__"):
        return []
    return [
        name for base in type(value).__mro__ for name, item in vars(base).items() if type(item) is MemberDescriptorType
    ]


def registered(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns a module's parameters and buffers, under each of their names."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(container.items() if isinstance(container, OrderedDict) else dict.items(container))
    return dict(enumerate(sorted(container, key=repr) if isinstance(container, set | frozenset) else container))


def public_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What the user has set on a tensor. A replica carries exactly those that the guards watch."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}
