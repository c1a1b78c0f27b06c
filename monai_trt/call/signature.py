"""A call of forward(), as named flat inputs and everything else that an engine assumes about it."""

import inspect
import keyword
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from monai.data import MetaTensor, get_track_meta

from monai_trt.call import tree
from monai_trt.errors import ArgumentError, NeedsPyTorch, unknown
from monai_trt.options import Shape
from monai_trt.torch_internals import FakeTensor

_CPU = torch.device("cpu")
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)
_DTYPES = {
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
}
_DTYPES |= {torch.uint16, torch.uint32, torch.uint64}
ABSENT = object()
DEFAULT = tree.Constant(inspect.Parameter, "default")  # an argument that is left at its default


class TensorKind(NamedTuple):
    """What an engine assumes of an input tensor, besides its shape."""

    dtype: torch.dtype
    device: torch.device
    rank: int
    metadata: str  # "", "single" or "batch"


class CallSpec(NamedTuple):
    """A call without its tensors' shapes and its floats' values. An engine serves one spec."""

    arguments: tree.Branch
    leaves: tuple[TensorKind | None, ...]  # None for a float
    device: torch.device
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    training: tuple[bool, ...]


@dataclass
class Call:
    """One call of forward(), with its tensors and floats as flat leaves."""

    signature: inspect.Signature
    spec: CallSpec
    given: list[Any]  # the leaves as the caller passed them
    leaves: list[Any]  # plain tensors, and floats
    shapes: tuple[Shape, ...]

    @cached_property
    def aliases(self) -> dict[str, int]:
        """Each input's name and leaf. A tensor that was passed twice has two names."""
        aliases: dict[str, int] = {}
        for path, position in tree.paths(self.spec.arguments):
            if self.signature.parameters[path[0]].kind is inspect.Parameter.VAR_KEYWORD:
                path = path[1:]
            name = re.sub(r"\W", "_", "_".join(path)) or "_"
            while name in aliases:
                name += "_"
            aliases[name] = position
        return aliases

    @cached_property
    def names(self) -> list[str]:
        """The ONNX input name of each leaf."""
        first = {position: name for name, position in reversed(self.aliases.items())}
        return [first[position] for position in range(len(self.leaves))]

    @cached_property
    def lead(self) -> int | None:
        """The leaf that is most likely the image: the first tensor of the highest rank."""
        ranks = [len(shape) for shape in self.shapes]
        return ranks.index(max(ranks)) if any(ranks) else None

    @property
    def elements(self) -> int:
        """The number of values in all inputs."""
        return sum(map(math.prod, self.shapes))

    def positions(self, names: Collection[str]) -> list[int]:
        """The leaves that are named, or that lie in a named argument."""
        within = {
            position for path, position in tree.paths(self.spec.arguments) if not set(names).isdisjoint(_prefixes(path))
        }
        return sorted(within.union(self.aliases[name] for name in names if name in self.aliases))

    def arguments(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, in fresh containers around other leaves."""
        values = tree.unflatten(self.spec.arguments, leaves)
        for name, child in zip(list(values), self.spec.arguments.children, strict=True):
            if child is DEFAULT:
                values[name] = self.signature.parameters[name].default
        bound = inspect.BoundArguments(self.signature, values)
        return bound.args, bound.kwargs

    def with_leaves(self, given: list[Any]) -> "Call":
        """Returns the same call with other leaves of the same kinds."""
        leaves = [_plain(leaf) for leaf in given]
        return Call(self.signature, self.spec, given, leaves, _shapes(leaves))

    def copies(self) -> list[Any]:
        """Leaves that a forward() may write into without the caller noticing."""
        return [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in self.given]

    def is_contiguous(self) -> bool:
        """Whether all input tensors are contiguous."""
        return all(type(leaf) is float or leaf.is_contiguous() for leaf in self.leaves)

    def is_real(self) -> bool:
        """Whether the inputs have values, which fake tensors do not."""
        return not any(isinstance(leaf, FakeTensor) for leaf in self.leaves)

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        """Returns a context with the caller's autocast state, or without autocast."""
        dtype = self.spec.autocast if enabled else None
        return torch.autocast(self.spec.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def read_signature(forward: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature of the outermost decorator, which may treat `f(1)` and `f(x=1)` differently.

    Where it takes only `*args, **kwargs`, the former are named after the parameters of the function that it wraps.
    """
    if isinstance(forward, torch.ScriptMethod):
        return inspect.Signature(list(map(_parameter, forward.schema.arguments[1:])))
    try:
        outer, inner = inspect.signature(forward, follow_wrapped=False), inspect.signature(forward)
    except ValueError:  # a builtin
        return _ANYTHING
    parameters = list(outer.parameters.values())
    if [item.kind for item in parameters] != [item.kind for item in _ANYTHING.parameters.values()] or outer == inner:
        return outer
    positional = [name for name, parameter in inner.parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
    names = [name for name in positional if name not in outer.parameters]
    leading = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY, default=ABSENT) for name in names]
    return outer.replace(parameters=[*leading, *parameters])


def _parameter(argument: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    name = re.sub(r"\W", "_", argument.name)  # a trace takes it from a variable, and may number it
    return inspect.Parameter(name + "_" * keyword.iskeyword(name), kind, default=default)


def device_of(module: torch.nn.Module) -> torch.device:
    """Returns the accelerator that holds the module's weights, or the CPU."""
    weights = chain(module.parameters(), module.buffers())
    return next((weight.device for weight in weights if not weight.is_cpu), _CPU)


def read_call(
    signature: inspect.Signature,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    weights_device: torch.device,
    training: tuple[bool, ...],
    lenient: bool = False,
) -> Call:
    """Flattens the arguments of a call. Raises ArgumentError for one that an engine cannot take.

    A `lenient` call may hold any object, and is only good for running PyTorch again.
    """
    try:
        bound = _bind(signature, args, kwargs)
    except TypeError:  # a decorator may take it, and if not, the model raises its own error
        signature, bound = _ANYTHING, _ANYTHING.bind(*args, **kwargs)
    flatten = tree.Flattener((float,), lenient)
    arguments = _flatten_arguments(bound, flatten)

    leaves = [_plain(leaf) for leaf in flatten.leaves]
    kinds = tuple(map(_kind, flatten.leaves, leaves))
    device = weights_device
    if device.type == "cpu":
        device = next((kind.device for kind in kinds if kind and kind.device.type != "cpu"), _CPU)
    if device.type not in ("cpu", "cuda"):
        raise NeedsPyTorch(
            f"There is no backend for {device.type} tensors. Move the model to a CUDA device or the CPU."
        )
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    spec = CallSpec(arguments, kinds, device, autocast, torch.get_default_dtype(), training)
    return Call(signature, spec, flatten.leaves, leaves, _shapes(leaves))


def _flatten_arguments(bound: inspect.BoundArguments, flatten: tree.Flattener) -> tree.Branch:
    """The same tree however the call was spelled: by position or keyword, with or without its defaults."""
    keys, children = [], []
    for name, parameter in bound.signature.parameters.items():
        default = parameter.default
        value = bound.arguments.get(name, default)
        if value is parameter.empty or value is ABSENT:
            continue
        # An omitted float is a constant, so that a default scale of 1.0 costs nothing.
        is_constant = value is None or (type(value) is float and name not in bound.arguments)
        known = len(flatten.leaves)
        try:
            children.append(DEFAULT if is_constant and value is default else flatten(value))
        except tree.Unsupported as error:
            if value is not default or len(flatten.leaves) > known:
                raise ArgumentError(
                    f"Argument {name!r} holds {error}, which an engine cannot take. "
                    "Pass tensors, numbers, strings or None, in lists, tuples, dicts, dataclasses or classes "
                    "that torch's pytree knows."
                ) from None
            children.append(DEFAULT)
        keys.append(_key(name))
    return tree.Branch(dict, tuple(keys), tuple(children))


@cache
def _key(name: str) -> tree.Constant:
    return tree.Constant(str, name)


def _bind(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    parameters = list(signature.parameters.values())
    if not parameters or parameters[0].default is not ABSENT:
        return signature.bind(*args, **kwargs)
    bound = signature.bind(*args)  # Python 3.11 refuses a keyword that has the name of a positional-only parameter
    bound.arguments[parameters[-1].name] = kwargs
    return bound


def _prefixes(path: tuple[str, ...]) -> list[str]:
    return ["_".join(path[:length]) for length in range(1, len(path) + 1)]


def _plain(leaf: Any) -> Any:
    return leaf.as_tensor() if isinstance(leaf, MetaTensor) else leaf


def _shapes(leaves: list[Any]) -> tuple[Shape, ...]:
    return tuple(() if type(leaf) is float else leaf.shape for leaf in leaves)


def _kind(given: Any, leaf: Any) -> TensorKind | None:
    if type(leaf) is float:
        return None
    if (dtype := leaf.dtype) not in _DTYPES or leaf.layout is not torch.strided or leaf.is_nested:
        raise ArgumentError(
            f"An engine cannot take a sparse or nested tensor, or one of {dtype}. Pass a dense real one."
        )
    tracked = given is not leaf and get_track_meta()
    return TensorKind(dtype, leaf.device, leaf.ndim, ("batch" if given.is_batch else "single") if tracked else "")


def check_input_names(signatures: list[inspect.Signature], names: Iterable[str]) -> None:
    """Raises OptionError for a name that belongs to no parameter. No more is known before the first call."""
    parameters = [parameter for signature in signatures for parameter in signature.parameters.values()]
    if any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters):
        return
    for name in names:
        if not any(name == parameter.name or name.startswith(f"{parameter.name}_") for parameter in parameters):
            raise unknown("input name", name, [parameter.name for parameter in parameters])
