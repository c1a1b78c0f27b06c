"""Quick ways to the fake results of common operators.

torch finds the shape of a norm's or a resizing's result by running its arithmetic on fake tensors, in dozens of
operators. With dynamic sizes it does so again for each equal call.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from monai_trt.process.patches import patched_here
from monai_trt.torch_internals import FakeTensor, Internal, new_fake, schema_of

aten = torch.ops.aten

_PLAIN = (NoneType, bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
_LAYERS = frozenset(
    """
    convolution mm addmm bmm cat mean _softmax _to_copy constant_pad_nd _prelu_kernel leaky_relu gelu
    native_batch_norm cudnn_batch_norm native_group_norm native_layer_norm
    avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
    """.split()  # noqa: SIM905
)
_BATCH, _GROUPS, _VOXELS, _CHANNELS = 2, 3, 5, 6  # of a small norm. They differ, so each is told in its results


class _Layout(NamedTuple):
    """All that there is to a new fake tensor."""

    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


class _Unusual(Exception):
    """An operand or a result has more to it than a layout."""


@contextmanager
def shortcuts() -> Iterator[None]:
    """Within it, this thread's fake tensors take the shortcuts. It is for a trace that does not decompose."""
    stand_ins: dict[Internal, Callable[..., Any]] = {
        Internal.FAKE_DISPATCH: partial(_dispatch, {}),
        Internal.RESIZE_LINEARLY: _resized_linearly,
        Internal.RESIZE_TO_NEAREST: _resized,
    }
    with ExitStack() as patches:
        for internal, stand_in in stand_ins.items():
            if internal.exists():
                patches.enter_context(patched_here(*internal.place(), partial(stand_in, internal.get())))
        yield


def _dispatch(
    known: dict[Hashable, list[_Layout]],
    usual: Any,
    mode: Any,
    func: Any,
    types: Any,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    """Computes each call once. An equal one gets new tensors of the same layouts, and would add no new guard."""

    def layouts_of(args: Any) -> list[_Layout]:
        key = mode, func, torch.get_default_dtype(), _key(mode, args), _key(mode, list((kwargs or {}).items()))
        if key not in known:
            known[key] = _of_norm(mode, func, args, layouts_of) or _new_layouts(
                usual(mode, func, types, args, kwargs or {})
            )
        return known[key]

    if _is_a_layer(func):
        try:
            results = [new_fake(mode, *layout) for layout in layouts_of(args)]
        except _Unusual:
            pass
        else:
            return results[0] if len(results) == 1 else tuple(results)
    return usual(mode, func, types, args, kwargs or {})


@cache
def _is_a_layer(func: Any) -> bool:
    """Whether an operator gives new tensors, whose sizes depend on no values."""
    if (schema := schema_of(func)) is None or func.namespace != "aten" or schema.is_mutable:
        return False
    gives_new = all(each.alias_info is None and str(each.type) == "Tensor" for each in schema.returns)
    return gives_new and (torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ in _LAYERS)


def _key(mode: Any, value: Any) -> Hashable:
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


def _of_norm(mode: Any, func: Any, args: Any, layouts_of: Callable[[Any], list[_Layout]]) -> list[_Layout] | None:
    """A norm's result is laid out as its input. A small one, which all sizes share, tells the rest. Else None."""
    x = args[0]
    if func in _BATCH_NORMS and x.ndim > 1 and (args[3] is None) == (args[4] is None) == bool(args[5]):
        weights, rest, sizes = args[1:5], args[5:], {_CHANNELS: x.shape[1]}
    elif func is aten.native_group_norm.default and x.ndim > 1 and guard_or_false(x.shape[1] % args[6] == 0):
        weights, rest = args[1:3], (_BATCH, _CHANNELS, _VOXELS, _GROUPS, args[7])
        sizes = {_BATCH: args[3], _GROUPS: args[6]}
    else:
        return None
    shape = _BATCH, _CHANNELS, _VOXELS
    fits = all(each is None or _key(mode, each.shape) == _key(mode, x.shape[1:2]) for each in weights)
    if not fits or _key(mode, x.shape) == shape or not _is_full_and_contiguous(x):
        return None

    def small(like: Tensor | None, *shape: int) -> Tensor | None:
        return None if like is None else new_fake(mode, shape, _strides(shape), like.dtype, like.device)

    result, *others = layouts_of((small(x, *shape), *(small(each, _CHANNELS) for each in weights), *rest))
    shapes = [tuple(sizes.get(size, size) for size in each.shape) for each in others]
    return [
        _Layout.of(x)._replace(dtype=result.dtype),
        *(each._replace(shape=shape, stride=_strides(shape)) for each, shape in zip(others, shapes, strict=True)),
    ]


def _strides(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def _is_full_and_contiguous(x: Tensor) -> bool:
    """For the sizes at hand. It adds no guard, since no graph depends on strides."""
    shape, strides = (
        [getattr(getattr(each, "node", None), "hint", each) for each in sizes] for sizes in (x.shape, x.stride())
    )
    return None not in shape and 0 not in shape and tuple(strides) == _strides(tuple(shape))


def _resized(usual: Any, x: Tensor, sizes: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A tensor like the result, which needs gradients if `x` does."""
    if not (isinstance(x, FakeTensor) and x.is_floating_point() and _is_full_and_contiguous(x)):
        return usual(x, sizes, *args, **kwargs)
    voxel = x.sum(list(range(2, x.ndim)), keepdim=True, dtype=x.dtype)
    return voxel.expand(-1, -1, *sizes).clone(memory_format=torch.contiguous_format)


def _resized_linearly(usual: Any, x: Tensor, sizes: Any, align_corners: bool, *args: Any, **kwargs: Any) -> Tensor:
    """With aligned corners, a size of 1 is a case of its own, and the question leaves a guard."""
    if align_corners and not all(size > 1 for size in sizes):
        return usual(x, sizes, align_corners, *args, **kwargs)
    return _resized(usual, x, sizes, align_corners, *args, **kwargs)
