"""Brings a graph of common operators into the form that the translations take, without a second trace.

torch's way is to run the whole graph three more times: twice to take out mutations and composite operators, and once
to promote types. That remains the way for every graph that this module does not know to be simple.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from monai_trt.export.checks import run_checked
from monai_trt.torch_internals import TorchDispatchMode, python_dispatcher, schema_of, tree_leaves

aten = torch.ops.aten

# torch's way leaves these as they are, if they have a translation.
_KEPT = frozenset(
    """
    conv1d conv2d conv3d convolution linear matmul mm bmm addmm baddbmm einsum embedding scaled_dot_product_attention
    group_norm instance_norm layer_norm softmax _softmax log_softmax mean sum amax amin argmax pad constant_pad_nd
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bilinear2d upsample_trilinear3d
    relu relu6 leaky_relu prelu elu gelu silu mish sigmoid tanh hardtanh hardswish hardsigmoid
    add sub mul div neg abs pow sqrt rsqrt exp log sin cos clamp eq ne lt le gt ge where masked_fill
    view _unsafe_view permute transpose t unsqueeze squeeze expand slice select split split_with_sizes unbind
    type_as cat stack roll repeat index clone _to_copy arange zeros ones full zeros_like ones_like
    sym_size checked_index
    """.split()  # noqa: SIM905
)
# These only call others, whatever the device.
_COMPOSITE = frozenset(
    """
    conv_transpose1d conv_transpose2d conv_transpose3d adaptive_avg_pool2d adaptive_avg_pool3d
    reshape reshape_as view_as expand_as flatten unflatten chunk narrow movedim moveaxis swapaxes to type_as
    """.split()  # noqa: SIM905
)
_IN_PLACE = frozenset(
    """
    add_ sub_ mul_ clamp_ relu_ relu6_ leaky_relu_ elu_ silu_ mish_ sigmoid_ tanh_ hardtanh_ hardswish_
    """.split()  # noqa: SIM905
)
_DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
_SAME_VALUES = frozenset({"alias", "contiguous", "detach", "detach_", "lift_fresh_copy"})
_ASSERTIONS = frozenset({"_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range_for_size"})


class _NotSimple(Exception):
    """The graph needs torch's way."""


def lower(graph: fx.Graph, is_translated: Callable[[Any], bool]) -> fx.Graph | None:
    """Returns an equal graph that has no mutations and only operators with a translation, or None if it is not simple.

    The types of operands are not promoted yet.
    """
    lowering = _Lowering(graph, is_translated)
    try:
        for node in graph.nodes:
            lowering.add(node)
    except _NotSimple:
        return None
    for node in reversed(lowering.graph.nodes):
        if node.op == "call_function" and not node.users:
            lowering.graph.erase_node(node)
    return lowering.graph


def _name_of(target: Any) -> str:
    is_known = schema_of(target) is not None and target.namespace in ("aten", "monai_trt")
    return target.overloadpacket.__name__ if is_known else ""


def _value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


class _Lowering(TorchDispatchMode):
    """Builds the new graph node by node. As a mode, it adds the operators that a composite one calls."""

    def __init__(self, old: fx.Graph, is_translated: Callable[[Any], bool]) -> None:
        super().__init__()
        self.graph, self._is_translated = fx.Graph(), is_translated
        self._new: dict[fx.Node, Any] = {}
        self._position = {node: position for position, node in enumerate(old.nodes)}
        self._aliases: dict[fx.Node, list[fx.Node]] = {}  # the old nodes so far that may share each one's memory
        self._tensors: dict[int, fx.Node] = {}  # the new nodes, by the id of their value
        self._sizes: dict[Any, fx.Node] = {}  # and by their formula
        self._meta: dict[str, Any] = {}

    def add(self, node: fx.Node) -> None:
        self._meta = node.meta
        if node.op == "call_function" and not node.meta.get("unbacked_bindings"):  # of sizes that depend on values
            self._new[node] = self._lowered(node, *fx.node.map_arg((node.args, node.kwargs), self._new.__getitem__))
        elif node.op == "placeholder":
            self._new[node] = self.graph.node_copy(node)
        elif node.op == "output":  # each is a value of its own
            results = [self._new[each] for each in tree_leaves(node.args)]
            self.graph.output([self._call(aten.clone.default, (each,), {}, _value_of(each)) for each in results])
        else:
            raise _NotSimple
        self._aliases[node] = self._aliases[node.all_input_nodes[0]] if _may_be_a_view(node) else []
        self._aliases[node].append(node)

    def _lowered(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, name, value = node.target, _name_of(node.target), _value_of(node)
        if name in _ASSERTIONS:
            return None
        if name in _SAME_VALUES or (name.removesuffix("_") in _DROPOUTS and not args[2]):
            return args[0]
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if self._is_decomposed(target) or (
            target is run_checked and _name_of(args[0]) in ("embedding", "index", "div")
        ):
            return self._expanded(target, args, kwargs)
        if target is aten.batch_norm.default and not args[5]:
            results = value, *[_value_of(args[3])] * 2  # of which only the first is read
            norm = self._call(aten._native_batch_norm_legit_no_training.default, (*args[:5], *args[6:8]), {}, results)
            return self._call(operator.getitem, (norm, 0), {}, value)
        if target is aten.squeeze.dims and len(axes := args[1]) == 1 and value.ndim < _value_of(args[0]).ndim:
            return self._call(torch.ops.prims.squeeze.default, (args[0], [axes[0] % (value.ndim + 1)]), {}, value)
        if name in _IN_PLACE and self._is_unseen(node):
            copying = getattr(getattr(aten, name.removesuffix("_")), schema_of(target).overload_name or "default", None)
            return self._kept(copying, args, kwargs, value)
        return self._kept(target, args, kwargs, value)

    def _is_decomposed(self, target: Any) -> bool:
        """A composite operator that may give a view is decomposed even if it has a translation."""
        return _name_of(target) in _COMPOSITE and (_gives_a_view(target) or not self._is_translated(target))

    def _is_unseen(self, write: fx.Node) -> bool:
        """Whether only its own result shows what an operator in place writes, and a copy would have the same type."""
        aliases, operands = self._aliases[write.all_input_nodes[0]], map(_value_of, write.all_input_nodes)
        return (
            aliases[0].op != "placeholder"
            and all(self._position[reader] <= self._position[write] for each in aliases for reader in each.users)
            and len({each.dtype for each in operands if isinstance(each, Tensor)}) == 1
        )

    def _kept(self, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        if schema := schema_of(target):
            is_kept = _name_of(target) in _KEPT and not schema.is_mutable
            if target is aten.instance_norm.default:  # it may update running statistics
                is_kept = args[3] is None and args[4] is None
            elif _name_of(target).startswith("upsample"):  # torch's way decomposes the other overloads
                is_kept &= schema.overload_name == "vec"
        else:
            is_kept = target is operator.getitem or isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat)
        is_complex = isinstance(value, Tensor) and value.dtype.is_complex
        if not is_kept or is_complex or not (self._is_translated(target) or isinstance(value, torch.SymBool)):
            raise _NotSimple
        return self._call(target, args, kwargs, value)

    def _call(self, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta = {"val": value, "nn_module_stack": self._meta.get("nn_module_stack", {})}
        if isinstance(value, torch.SymInt):
            self._sizes.setdefault(value.node.expr, node)
        return node

    def _expanded(self, target: Any, args: Any, kwargs: Any) -> Any:
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, fx.Node)]
        self._tensors = {id(_value_of(each)): each for each in operands if isinstance(_value_of(each), Tensor)}
        if any(_value_of(each) is None for each in operands) or len(self._tensors) == 0:
            raise _NotSimple
        args, kwargs = fx.node.map_arg((args, kwargs), _value_of)
        try:
            with _value_of(next(iter(self._tensors.values()))).fake_mode, python_dispatcher(), torch.no_grad(), self:
                result = target(*args, **kwargs)
        except Exception:  # torch's way gives the error its context
            raise _NotSimple from None
        return list(map(self._node_of, result)) if isinstance(result, list | tuple) else self._node_of(result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace == "prim":  # a question, such as for the device
            return result
        node = self._kept(func, *fx.node.map_aggregate((args, kwargs or {}), self._node_of), result)
        if isinstance(result, Tensor):
            self._tensors[id(result)] = node
        else:
            for index, each in enumerate(result):
                self._tensors[id(each)] = self._call(operator.getitem, (node, index), {}, each)
        return result

    def _node_of(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) in self._tensors:
            return self._tensors[id(value)]
        if isinstance(value, Tensor | torch.SymFloat | torch.SymBool):
            raise _NotSimple
        return self._size(value) if isinstance(value, torch.SymInt) else value

    def _size(self, size: torch.SymInt) -> Any:
        """A number or a node for it, which may be an operand's size or the product of several in a row."""
        if (formula := size.node.expr).is_Integer:
            return int(formula)
        if formula in self._sizes:
            return self._sizes[formula]
        for tensor in self._tensors.values():
            shape = _value_of(tensor).shape
            for axes in (range(end - n, end) for n in range(1, len(shape) + 1) for end in range(n, len(shape) + 1)):
                product = functools.reduce(operator.mul, (shape[axis] for axis in axes))
                if isinstance(product, torch.SymInt) and product.node.expr == formula:
                    return functools.reduce(self._times, (self._axis(tensor, axis) for axis in axes))
        raise _NotSimple

    def _axis(self, tensor: fx.Node, axis: int) -> Any:
        size = _value_of(tensor).shape[axis]
        if isinstance(size, int):
            return size
        return self._sizes.get(size.node.expr) or self._call(aten.sym_size.int, (tensor, axis), {}, size)

    def _times(self, *factors: Any) -> Any:
        product = operator.mul(*fx.node.map_arg(factors, _value_of))
        return product if isinstance(product, int) else self._call(operator.mul, factors, {}, product)


def _may_be_a_view(node: fx.Node) -> bool:
    """Whether the result may share the memory of the first operand. Some schemas do not own up to it."""
    if node.op != "call_function" or not node.all_input_nodes:
        return False
    is_undeclared = _name_of(node.target) in (*_DROPOUTS, "type_as", "einsum", "_unsafe_view")
    return is_undeclared or node.target is operator.getitem or _gives_a_view(node.target)


def _gives_a_view(target: Any) -> bool:
    return (schema := schema_of(target)) is not None and any(each.alias_info for each in schema.returns)
