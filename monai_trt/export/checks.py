"""What PyTorch's operators demand of their operands' values, as operators of ours that a graph can hold.

On real tensors they raise at once. So the same rules keep a bad index from a GPU, where it would end the CUDA context.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from monai_trt.errors import BadIndexError, CheckError
from monai_trt.torch_internals import TorchDispatchMode, schema_of, tree_leaves

Arguments = dict[str, Any]  # of one operator, by name. A rule replaces those that it checks
Rule = Callable[[Arguments, str], None]

_library = torch.library.Library("monai_trt", "FRAGMENT")
_library.define("checked_index(Tensor indices, SymInt lowest, SymInt highest, str message) -> Tensor")
_library.define("require(Tensor passed, Tensor condition, str message) -> Tensor")
checked_index, require = torch.ops.monai_trt.checked_index.default, torch.ops.monai_trt.require.default


def _check_index(indices: Tensor, lowest: int, highest: int, message: str) -> Tensor:
    if len(wrong := indices[(indices < lowest) | (indices > highest)]):
        raise BadIndexError(f"{message}. It is {wrong[0].item()}, and must lie from {lowest} to {highest}.")
    return indices.clone()


def _check_condition(passed: Tensor, condition: Tensor, message: str) -> Tensor:
    if not condition.all():
        raise CheckError(f"{message}.")
    return passed.clone()


for _operator, _kernel in (checked_index, _check_index), (require, _check_condition):
    _library.impl(_operator, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, lambda passed, *_: torch.empty_like(passed), lib=_library)


def _may_be_indices(value: Any) -> bool:
    """Whether a value is a tensor of integers, unlike masks and probabilities."""
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


def _within(indices: Any, lowest: int, size: int, name: str) -> Any:
    if not _may_be_indices(indices):
        return indices
    return checked_index(indices, lowest, size - 1, f"An index of {name} is out of range")


def _bounded(argument: str, size_of: Callable[[Arguments], int], from_the_end: bool = False) -> Rule:
    def rule(given: Arguments, name: str) -> None:
        size = size_of(given)
        given[argument] = _within(given.get(argument), -size if from_the_end else 0, size, name)

    return rule


def _along_dim(given: Arguments) -> int:
    tensor, dim = given["self"], given.get("dim")
    return tensor.numel() if dim is None or not tensor.ndim else tensor.size(dim)


def _classes(given: Arguments) -> int:
    scores = given["self"]
    return scores.size(min(scores.ndim - 1, 1)) if scores.ndim else 1


def _advanced_indexing(given: Arguments, name: str) -> None:
    axis, given["indices"] = 0, list(given["indices"])
    for place, indices in enumerate(given["indices"]):
        if indices is not None and indices.dtype in (torch.bool, torch.uint8):
            axis += indices.ndim
        else:
            size, axis = given["self"].size(axis), axis + 1
            given["indices"][place] = _within(indices, -size, size, name)


def _one_hot(given: Arguments, name: str) -> None:
    classes = given.get("num_classes", -1)
    given["self"] = _within(given["self"], 0, 2**31 if classes == -1 else classes, name)


def _class_targets(given: Arguments, name: str) -> None:
    if not (target := given["target"]).is_floating_point():
        is_ignored = target == given.get("ignore_index", -100)
        checked = _within(target.long().masked_fill(is_ignored, 0), 0, _classes(given), name)
        given["target"] = target.where(is_ignored, checked.to(target.dtype))


def _take_along_dim(given: Arguments, name: str) -> None:
    _bounded("indices", _along_dim, from_the_end=given.get("dim") is not None)(given, name)


def _labels_of_each_sample(given: Arguments, name: str) -> None:
    given["target"] = _within(given["target"], -1, given["self"].size(-1) if given["self"].ndim else 1, name)


def _pivots(given: Arguments, name: str) -> None:
    factors, pivots = ("LU", "pivots") if "LU" in given else ("LU_data", "LU_pivots")
    if "B" not in given or given["B"].numel():
        given[pivots] = _within(given[pivots], 1, given[factors].size(-2) + 1, name)


def _bags(given: Arguments, name: str) -> None:
    given["indices"], offsets = _within(given["indices"], 0, given["weight"].size(0), name), given["offsets"]
    fits = (offsets[:1] == 0).all() & (offsets[1:] >= offsets[:-1]).all() & (offsets <= given["indices"].numel()).all()
    given["offsets"] = require(offsets * fits, fits, f"The offsets of {name} do not rise from 0 within its indices")


def _repeats(given: Arguments, name: str) -> None:
    """Checks the counts against `output_size`. Without that, PyTorch looks at them on the host itself."""
    counts, total = given["repeats"], given.get("output_size")
    if isinstance(counts, Tensor) and total is not None:
        counts = counts.reshape(-1).expand(_along_dim(given)) if "self" in given else counts
        fits = (counts >= 0).all() & (counts.sum() == total)
        harmless = (torch.arange(counts.size(0), device=counts.device) == 0).to(counts.dtype) * total
        given["repeats"] = require(counts.where(fits, harmless), fits, f"The counts of {name} miss its output_size")


def _probabilities(given: Arguments, name: str) -> None:
    for argument in "self", "target":
        x = given[argument]
        given[argument] = require(x, (x >= 0) & (x <= 1), f"An operand of {name} is not from 0 to 1")


def _assertion(given: Arguments, name: str) -> None:
    _asserted(given["self"], *given.values())


def _integer_division(given: Arguments, name: str) -> None:
    """Checks for a division by zero on the CPU. On a GPU, PyTorch does not raise."""
    x, divisor = given["self"], given["other"]
    is_rounded = name not in ("div", "divide") or given.get("rounding_mode")
    is_on_cpu = isinstance(divisor, Tensor) and divisor.is_cpu and not (isinstance(x, Tensor) and x.is_cuda)
    if is_rounded and is_on_cpu and not torch.result_type(x, divisor).is_floating_point:
        is_zero = divisor == 0
        given["other"] = require(divisor.masked_fill(is_zero, 1), ~is_zero, f"ZeroDivisionError of {name}")


def _for(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Rule] = {
    **_for("gather scatter scatter_add scatter_reduce", _bounded("index", _along_dim)),
    **_for("index_select index_add index_copy index_reduce", _bounded("index", _along_dim)),
    **_for("index_fill take put", _bounded("index", _along_dim, from_the_end=True)),
    **_for("index index_put _index_put_impl _unsafe_index _unsafe_index_put", _advanced_indexing),
    **_for("embedding_bag _embedding_bag _embedding_bag_forward_only", _bags),
    **_for("lu_solve lu_unpack linalg_lu_solve", _pivots),
    **_for("multilabel_margin_loss multilabel_margin_loss_forward", _labels_of_each_sample),
    **_for("max_unpool2d max_unpool3d", _bounded("indices", lambda given: math.prod(given["output_size"]))),
    **_for("cross_entropy_loss nll_loss nll_loss2d nll_loss_nd nll_loss_forward nll_loss2d_forward", _class_targets),
    **_for("div divide floor_divide fmod remainder", _integer_division),
    "_assert_async": _assertion,
    "binary_cross_entropy": _probabilities,
    "embedding": _bounded("indices", lambda given: given["weight"].size(0)),
    "embedding_renorm": _bounded("indices", lambda given: given["self"].size(0)),
    "multi_margin_loss": _bounded("target", _classes),
    "one_hot": _one_hot,
    "repeat_interleave": _repeats,
    "searchsorted": _bounded("sorter", lambda given: given["sorted_sequence"].size(-1)),
    "take_along_dim": _take_along_dim,
}


def _name_of(target: Any) -> str:
    """Returns an operator's name, which is the same for its form in place."""
    schema = schema_of(target)
    return schema.name.removeprefix("aten::").removesuffix("_") if schema else ""


@fx.has_side_effect  # it may stand for an operator in place
def run_checked(target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls an operator that has a rule, on operands that have passed its checks."""
    names = [argument.name for argument in schema_of(target).arguments][: len(args)]
    given = dict(zip(names, args, strict=True)) | kwargs
    _RULES[_name_of(target)](given, _name_of(target))
    return target(*(given[name] for name in names), **{name: given[name] for name in kwargs})


def _asserted(passed: Tensor, condition: Tensor, assert_msg: str = "An assertion failed") -> Tensor:
    return require(passed, condition.to(passed.device, torch.bool), assert_msg)


def add_checks(program: torch.export.ExportedProgram) -> None:
    """Changes the program, so that it makes its checks with our operators when it is lowered."""
    for module in program.graph_module.modules():
        for node in list(module.graph.nodes):
            if _is_an_assertion(node):
                _require_before_the_end(module.graph, node)
                module.graph.erase_node(node)
            elif _name_of(node.target) in _RULES:
                node.target, node.args = run_checked, (node.target, *node.args)


def _is_an_assertion(node: fx.Node) -> bool:
    """Whether a node asserts something of values. The inputs' sizes are among a plan's conditions already."""
    if _name_of(node.target) != "_assert_scalar":
        return _name_of(node.target) == "_assert_async"
    condition = node.args[0].meta["val"] if isinstance(node.args[0], fx.Node) else None
    if not isinstance(condition, torch.SymBool) or not depends_on_values(node.graph, condition):
        return False
    asked = condition.node.shape_env.deferred_runtime_asserts.values()
    return any(each.expr.free_symbols & condition.node.expr.free_symbols for some in asked for each in some)


def depends_on_values(graph: fx.Graph, values: Any) -> bool:
    """Whether these traced sizes or numbers depend on a tensor's values.

    torch 2.11 takes a slice's length for unknown, though it follows from sizes.
    """
    if not free_unbacked_symbols(values):
        return False
    return {node.target for node in graph.nodes if node.meta.get("unbacked_bindings")} != {torch.ops.aten.slice.Tensor}


def _require_before_the_end(graph: fx.Graph, assertion: fx.Node) -> None:
    """The exporter drops a node without readers, so a result passes through the check."""
    end, (condition, *message) = graph.output_node(), assertion.args
    if _name_of(assertion.target) == "_assert_scalar":
        with graph.inserting_before(assertion):
            condition = _on_tensors(graph, condition)
    for result in [node for node in end.all_input_nodes if isinstance(node.meta.get("val"), Tensor)][:1]:
        with graph.inserting_before(end):
            checked = graph.call_function(_asserted, (result, condition, *message), assertion.kwargs)
        checked.meta = assertion.meta | {"val": result.meta["val"]}
        end.replace_input_with(result, checked)


def _on_tensors(graph: fx.Graph, number: Any) -> Any:
    """The same arithmetic. On symbols, a trace would take for granted what has been asserted."""
    if not isinstance(number, fx.Node):
        return number
    if _name_of(number.target) == "item":
        return number.args[0]
    function: Any = torch.logical_not if number.target is torch.sym_not else number.target
    if function is torch.logical_not or function in vars(operator).values():
        return graph.call_function(function, tuple(_on_tensors(graph, each) for each in number.args))
    dtype = torch.float32 if isinstance(number.meta["val"], torch.SymFloat) else torch.int64
    return graph.call_function(torch.scalar_tensor, (number,), {"dtype": dtype})


class FindIndices(TorchFunctionMode):
    """Notes whether any function is given a tensor that may hold indices."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found = self.found or any(map(_may_be_indices, tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})


class CheckedIndices(TorchDispatchMode):
    """A mode in which a bad index raises BadIndexError before a kernel sees it. Each check waits for the GPU."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """True, or torch.compile would give up for good on any function that it meets here."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (partial(run_checked, func) if _name_of(func) in _RULES else func)(*args, **kwargs or {})
