"""A copy of a module to trace, adapt or try out, so that the user's own is never touched."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from .contents import MAX_DEPTH, helper_attributes, is_helper, own_attributes


def make_twin(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy without our hooks, whose tensors are `convert` of the module's.

    Unlike `copy.deepcopy`, it copies no weights by itself, and shares what cannot be copied.
    """
    twins: dict[int, Any] = {}

    def twin(value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if id(value) in twins:
            return twins[id(value)]
        if isinstance(value, torch.Tensor):
            made = convert(value)
            if isinstance(value, nn.Parameter) and not isinstance(made, nn.Parameter):
                made = nn.Parameter(made, made.requires_grad)
            return twins.setdefault(id(value), made)
        if isinstance(value, nn.Module):
            made = twins[id(value)] = object.__new__(kind)
            vars(made).update({name: twin(item) for name, item in own_attributes(value).items()})
            vars(made).pop("_compiled_call_impl", None)
            for name, weight in made._parameters.items():  # functional_call puts plain tensors here
                if weight is not None and not isinstance(weight, nn.Parameter):
                    made._parameters[name] = nn.Parameter(weight, weight.requires_grad)
            return made
        if kind in (dict, OrderedDict, defaultdict, list, deque, set):
            container = twins[id(value)] = copy.copy(value)
            for key in () if kind is set else value if isinstance(value, dict) else range(len(value)):
                container[key] = twin(value[key], depth)
            return container
        if kind is tuple:
            return tuple(twin(item, depth) for item in value)
        if kind in (torch.Generator, np.random.Generator, np.random.RandomState):
            return twins.setdefault(id(value), copy.deepcopy(value))
        if kind is MethodType:
            return MethodType(value.__func__, twin(value.__self__, depth))
        if kind is partial:
            return partial(twin(value.func, depth), *twin(value.args, depth), **twin(value.keywords, depth))
        if is_helper(value) and depth < MAX_DEPTH:
            try:
                helper = copy.copy(value)
            except Exception:
                return value
            twins[id(value)] = helper
            if helper is not value:
                for name, item in helper_attributes(value).items():
                    if (made := twin(item, depth + 1)) is not item:
                        object.__setattr__(helper, name, made)
            return helper
        return value

    return twin(module)


def in_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor.detach()


def scratch_twin(module: nn.Module) -> nn.Module:
    """A twin that can run on real data: it shares the parameters, and updates buffers of its own."""
    return make_twin(module, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone())
