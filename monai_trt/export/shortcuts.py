"""Quick ways to the fake results of common operators.

torch finds the shape of a norm's or a resizing's result by running its arithmetic on fake tensors, in dozens of
operators. With dynamic sizes it does so again for each equal call.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import cache, partial
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from monai_trt.process.patches import do_nothing, patched_here
from monai_trt.torch_internals import FakeTensor, Internal, fake_view, new_fake, schema_of, tree_leaves

aten = torch.ops.aten

_PLAIN = (NoneType, bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
_FUNCTIONAL_NORMS = {  # each with the number of its tensors
    aten._native_batch_norm_legit.no_stats: 3,
    aten._native_batch_norm_legit_no_training.default: 5,
}
_ACTIVATIONS = (aten.leaky_relu.default, aten.leaky_relu_.default, aten.gelu.default)  # not all are tagged pointwise
_LAYERS = frozenset(
    """
    convolution mm addmm bmm cat mean _softmax _to_copy constant_pad_nd _prelu_kernel leaky_relu gelu
    native_batch_norm cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    native_group_norm native_layer_norm
    avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
    """.split()  # noqa: SIM905
)
_VIEWS = frozenset("view _reshape_alias permute transpose t slice select unsqueeze expand detach alias".split())  # noqa: SIM905
_BATCH, _GROUPS, _VOXELS, _CHANNELS = 2, 3, 5, 6  # of a small norm. They differ, so each is told in its results


class _Layout(NamedTuple):
    """All that there is to a new fake tensor."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def is_contiguous(self) -> bool:
        """Whether it is so, and not empty, for the sizes at hand. It adds no guard, as no graph depends on strides."""
        shape, strides = (tuple(each if type(each) is int else each.node.hint for each in sizes) for sizes in self[:2])
        return None not in shape and 0 not in shape and strides == _strides(shape)


class _Kind(Enum):
    NEW = auto()
    IN_PLACE = auto()
    VIEW = auto()


_Ask = Callable[[Any], list[_Layout]]  # for the results of an operator, given other arguments
_Known = dict[Hashable, list[_Layout]]

_fixed: _Known = {}  # from traces without symbols, so the export finds those of the probe
_MOST_KNOWN = 10_000


class _Unusual(Exception):
    """An operand or a result has more to it than a layout."""


@contextmanager
def shortcuts() -> Iterator[None]:
    """Within it, this thread's fake tensors take the shortcuts. It is for a trace that does not decompose."""
    if len(_fixed) > _MOST_KNOWN:
        _fixed.clear()
    stand_ins: dict[Internal, Callable[..., Any]] = {
        Internal.FAKE_DISPATCH: partial(_dispatch, {}),
        Internal.DESCRIBE_TENSOR: do_nothing,  # nobody reads it, and its memory format takes long to prove
        Internal.RESIZE_LINEARLY: _resized_linearly,
        Internal.RESIZE_TO_NEAREST: _resized,
    }
    with ExitStack() as patches:
        for internal, stand_in in stand_ins.items():
            if internal.exists():
                patches.enter_context(patched_here(*internal.place(), partial(stand_in, internal.get())))
        yield


def _dispatch(
    symbolic: _Known, usual: Any, mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Computes each call once. An equal one gets new tensors of the same layouts, and would add no new guard."""
    kwargs, kind = kwargs or {}, _kind_of(func)
    known, owner = (symbolic, mode) if mode.shape_env and mode.shape_env.var_to_range else (_fixed, None)

    def layouts_of(args: Any) -> list[_Layout]:
        key = owner, func, torch.get_default_dtype(), _key(mode, args), _key(mode, list(kwargs.items()))
        if (layouts := known.get(key)) is None:
            layouts = _rule_for(func)(mode, func, args, layouts_of) if _is_plain(args[0]) and not kwargs else None
            known[key] = layouts = layouts or _new_layouts(usual(mode, func, types, args, kwargs))
        return layouts

    if kind is _Kind.VIEW and _is_fixed(mode, args):
        with suppress(RuntimeError, IndexError):  # which torch's own way raises too
            return fake_view(mode, func, args, kwargs)
    elif kind in (_Kind.NEW, _Kind.IN_PLACE):
        with suppress(_Unusual):
            layouts = layouts_of(args)
            results = [args[0]] if kind is _Kind.IN_PLACE else [new_fake(mode, *layout) for layout in layouts]
            return results[0] if len(results) == 1 else tuple(results)
    return usual(mode, func, types, args, kwargs)


@cache
def _kind_of(func: Any) -> _Kind | None:
    """What a common operator gives, if the sizes of its results depend on no values."""
    if (schema := schema_of(func)) is None or func.namespace != "aten":
        return None
    name = func.overloadpacket.__name__
    if name in _VIEWS and func is not aten.view.dtype:
        return _Kind.VIEW
    is_common = torch.Tag.pointwise in func.tags or name.removesuffix("_") in _LAYERS
    if not is_common or any(str(each.type) != "Tensor" for each in schema.returns):
        return None
    if not any(each.alias_info for each in schema.arguments):
        return _Kind.NEW
    return _Kind.IN_PLACE if name.endswith("_") and schema.is_mutable and len(schema.returns) == 1 else None


def _is_fixed(mode: Any, args: Any) -> bool:
    """Whether the arguments of a view hold no symbol."""
    x, *rest = args
    if not _is_plain(x) or x.fake_mode is not mode:
        return False
    return all(type(each) in _PLAIN for each in tree_leaves([*x.shape, *x.stride(), x.storage_offset(), rest]))


def _key(mode: Any, value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, list | tuple):
        return tuple([each if type(each) is int else _key(mode, each) for each in value])
    if kind is torch.SymInt and value.node.hint is not None:  # one without depends on values
        return kind, value.node.expr
    if _is_plain(value) and value.fake_mode is mode:
        return _key(mode, (*value.shape, *value.stride())), value.dtype, value.fake_device
    raise _Unusual


def _is_plain(value: Any) -> bool:
    is_fake = type(value) is FakeTensor and value.constant is None
    return is_fake and value.layout is torch.strided and not value.dtype.is_complex and value.ndim > 0


def _new_layouts(result: Any) -> list[_Layout]:
    results = result if isinstance(result, tuple) else (result,)
    if not all(map(_is_plain, results)):
        raise _Unusual
    return list(map(_Layout.of, results))


def _rule_for(func: Any) -> Callable[..., list[_Layout] | None]:
    """A rule asks torch about a smaller call, which many share. It gives None for a call that it does not cover."""
    if func is aten.convolution.default:
        return _of_convolution
    return _of_elementwise if torch.Tag.pointwise in func.tags or func in _ACTIVATIONS else _of_norm


def _small(mode: Any, like: Tensor | None, *shape: int) -> Tensor | None:
    return None if like is None else new_fake(mode, shape, _strides(shape), like.dtype, like.device)


def _of_elementwise(mode: Any, func: Any, args: Any, layouts_of: _Ask) -> list[_Layout] | None:
    """Operands of one layout give a result of that layout."""
    x, tensors = args[0], [each for each in args if isinstance(each, Tensor)]
    if _key(mode, x.shape) == (_CHANNELS,):
        return None
    if len({_key(mode, (each.shape, each.stride())) for each in tensors}) > 1 or not _Layout.of(x).is_contiguous():
        return None
    results = layouts_of([_small(mode, each, _CHANNELS) if isinstance(each, Tensor) else each for each in args])
    return [_Layout.of(x)._replace(dtype=each.dtype) for each in results]


def _of_convolution(mode: Any, func: Any, args: Any, layouts_of: _Ask) -> list[_Layout] | None:
    """The image's sizes do not depend on the numbers of channels."""
    x, weight, bias, *settings, is_transposed, padding, groups = args
    if (
        is_transposed
        or groups != 1
        or x.ndim != weight.ndim
        or not all(_Layout.of(each).is_contiguous() for each in args[:2])
    ):
        return None
    made, taken, *window = weight.shape
    fits = _key(mode, (x.shape[1], (made,) if bias is None else bias.shape)) == _key(mode, (taken, (made,)))
    if not fits or not all(type(size) is int for size in weight.shape) or made == taken == _CHANNELS:
        return None
    strides = _CHANNELS * x.stride(1), *x.stride()[1:]
    image = new_fake(mode, (x.shape[0], _CHANNELS, *x.shape[2:]), strides, x.dtype, x.device)
    weights = _small(mode, weight, _CHANNELS, _CHANNELS, *window), _small(mode, bias, _CHANNELS)
    (result,) = layouts_of((image, *weights, *settings, is_transposed, padding, groups))
    if not result.is_contiguous():
        return None
    shape, strides = (result.shape[0], made, *result.shape[2:]), (made * result.strides[1], *result.strides[1:])
    return [result._replace(shape=shape, strides=strides)]


def _of_norm(mode: Any, func: Any, args: Any, layouts_of: _Ask) -> list[_Layout] | None:
    """A norm's result is laid out as its input."""
    x = args[0]
    is_without_update = func in _BATCH_NORMS and (args[3] is None) == (args[4] is None) == bool(args[5])
    if (is_without_update or func in _FUNCTIONAL_NORMS) and x.ndim > 1:
        end = _FUNCTIONAL_NORMS.get(func, 5)
        weights, rest, sizes = args[1:end], args[end:], {_CHANNELS: x.shape[1]}
    elif func is aten.native_group_norm.default and x.ndim > 1 and guard_or_false(x.shape[1] % args[6] == 0):
        weights, rest = args[1:3], (_BATCH, _CHANNELS, _VOXELS, _GROUPS, args[7])
        sizes = {_BATCH: args[3], _GROUPS: args[6]}
    else:
        return None
    shape = _BATCH, _CHANNELS, _VOXELS
    fits = all(each is None or _key(mode, each.shape) == _key(mode, x.shape[1:2]) for each in weights)
    if not fits or _key(mode, x.shape) == shape or not _Layout.of(x).is_contiguous():
        return None
    result, *others = layouts_of((_small(mode, x, *shape), *(_small(mode, each, _CHANNELS) for each in weights), *rest))
    shapes = [tuple(sizes.get(size, size) for size in each.shape) for each in others]
    return [
        _Layout.of(x)._replace(dtype=result.dtype),
        *(each._replace(shape=shape, strides=_strides(shape)) for each, shape in zip(others, shapes, strict=True)),
    ]


def _strides(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def _resized(usual: Any, x: Tensor, sizes: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A tensor like the result, which needs gradients if `x` does."""
    if not (isinstance(x, FakeTensor) and x.is_floating_point() and _Layout.of(x).is_contiguous()):
        return usual(x, sizes, *args, **kwargs)
    voxel = x.sum(list(range(2, x.ndim)), keepdim=True, dtype=x.dtype)
    return voxel.expand(-1, -1, *sizes).clone(memory_format=torch.contiguous_format)


def _resized_linearly(usual: Any, x: Tensor, sizes: Any, align_corners: bool, *args: Any, **kwargs: Any) -> Tensor:
    """With aligned corners, a size of 1 is a case of its own, and the question leaves a guard."""
    if align_corners and not all(size > 1 for size in sizes):
        return usual(x, sizes, align_corners, *args, **kwargs)
    return _resized(usual, x, sizes, align_corners, *args, **kwargs)
