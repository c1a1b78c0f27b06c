"""Lowers an fp32 graph to fp16 or bf16. Strongly typed TensorRT runs each node in the types that the graph gives.

Matmuls, convolutions and attention run in the low precision. Elementwise nodes, norms and data movement stay low
while all their activations are. So do sums with a convolution's own input that lead only to further convolutions.
Everything else, and all that comes before the first matmul, stays fp32: so does a diffusion model's timestep sinusoid.
"""

from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import constant, is_a, is_marked, shape_of
from monai_trt.graph.naming import origin_of
from monai_trt.graph.residuals import NORMS, is_in_stream, late_sums

FLOAT = ir.DataType.FLOAT
LOW = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_TORCH = {ir.DataType.FLOAT16: torch.float16, ir.DataType.BFLOAT16: torch.bfloat16, FLOAT: torch.float32}

_MATMUL_OR_CONV = {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_BIASED = {
    "Conv",
    "ConvTranspose",
    "Gemm",
    *(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer")),
}
_FOLLOWERS = set(
    """
    Abs Add AveragePool BatchNormalization Clip Concat DepthToSpace Div Elu Erf Expand Flatten Gather GatherElements
    GatherND Gelu GlobalMaxPool GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization
    LayerNormalization LeakyRelu Max MaxPool Min Mul Neg Pad PRelu ReduceMax ReduceMin Relu Reshape Resize ScatterND
    Selu Sigmoid Slice Softmax SpaceToDepth Split Squeeze Sub Tanh Tile Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Precision:
    """An engine's precision, with the matmuls and convolutions that are excepted, named by their origins."""

    name: str
    kept: frozenset[str] = frozenset()  # layers that run in fp32, and give fp32
    widened: frozenset[str] = frozenset()  # layers that only sum in fp32

    def __str__(self) -> str:
        exceptions = len(self.kept | self.widened)
        return f"{self.name}, with {exceptions} layers in fp32" if exceptions else self.name


def matmuls_and_convs(graph: ir.Graph) -> list[ir.Node]:
    """Returns a graph's matmuls, convolutions and attention nodes."""
    return [node for node in graph if node.op_type in _MATMUL_OR_CONV]


def lowered(model: ir.Model, precision: Precision) -> ir.Model:
    """Returns a copy of the model in this precision. It shares the weights that it leaves in fp32."""
    model = model.clone()
    if any(value.dtype is None for node in model.graph for value in node.outputs if value.uses()):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    names = [value.name for value in model.graph.outputs]
    _Lowering(model.graph, precision).run()
    for value, name in zip(model.graph.outputs, names, strict=True):
        value.name = name
    RemoveUnusedNodesPass()(model)
    return model


def widen_marked(graph: ir.Graph) -> None:
    """Has the marked layers of a lowered graph sum in fp32. Those in bf16 and attention do so anyway."""
    for node in filter(is_marked, matmuls_and_convs(graph)):
        result, low = node.outputs[0], node.outputs[0].dtype
        if low and not is_a(node, "Attention") and (low == ir.DataType.FLOAT16 or _is_unbuildable(node, low)):
            edit = Editor(graph, node)
            bias = _bias_of_gemm(node)
            operands = [_wide(edit, node, value) for value in node.inputs[: 2 if bias else None] if value]
            narrow = edit.cast(edit.node(node.op_type, operands, shape_of(result), **node.attributes), low)
            if bias:
                narrow = edit.node("Add", [narrow, bias], shape_of(result))
            narrow.shape = result.shape
            edit.replace_with(narrow)


def _bias_of_gemm(node: ir.Node) -> ir.Value | None:
    """Returns a bias to add after the casts. Between them, it would make TensorRT run the whole matmul in fp32."""
    has_plain_bias = is_a(node, "Gemm") and len(node.inputs) > 2 and node.attributes.get_float("beta", 1.0) == 1
    return node.inputs[2] if has_plain_bias else None


def _wide(edit: Editor, node: ir.Node, value: ir.Value) -> ir.Value:
    """TensorRT takes casts around a matmul for the request to sum in fp32. A convolution needs constants."""
    if is_a(node, "Conv", "ConvTranspose") and (weight := constant(value)) is not None:
        return edit.constant(weight.numpy().astype("float32"))
    return edit.cast(value, FLOAT)


def _is_unbuildable(node: ir.Node, dtype: ir.DataType) -> bool:
    is_grouped = node.op_type == "Conv" and node.attributes.get_int("group", 1) > 1
    return dtype == ir.DataType.BFLOAT16 and (is_grouped or node.op_type == "ConvTranspose")


class _Fit(IntEnum):
    """How a constant fits the low precision. In fp16, an epsilon of 1e-8 is tiny, and a mask of -1e9 is huge."""

    WELL = 0
    TINY = 1
    HUGE = 2


def _is_an_offset(node: ir.Node, index: int) -> bool:
    """Whether an operand is a bias or a token, which may be tiny, as training leaves a bias before a norm.

    One number, even if it is repeated, may be an epsilon, which must not round to zero.
    """
    if is_a(node, "Add", "Sub"):
        tensor = constant(node.inputs[index])
        return tensor is not None and bool((values := _as_torch(tensor)).min() < values.max())
    return is_a(node, "Concat") or (index == 2 and node.op_type in _BIASED)


def _feeding_convolutions(graph: ir.Graph, kept: frozenset[str]) -> set[ir.Node]:
    """The sums, joins and activations that lead only to convolutions, which would narrow their results anyway.

    A sum with the model's input, as in VNet, would otherwise keep every image that it reaches in fp32.
    """
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if is_a(node, "Add", "Concat", "Elu", "LeakyRelu", "PRelu", "Relu") and not node.outputs[0].is_graph_output():
            others = [reader for reader in node.successors() if reader not in found]
            if all(is_a(each, "Conv", "ConvTranspose") and origin_of(each) not in kept for each in others):
                found.add(node)
    return found


class _Lowering:
    def __init__(self, graph: ir.Graph, precision: Precision) -> None:
        self.graph, self.precision, self.low = graph, precision, LOW.get(precision.name, FLOAT)
        self.declared = {value: value.dtype for node in graph for value in node.outputs}
        self.casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        # Values made from weights alone take the type of whatever they meet, if they are within its range.
        self.adaptable: dict[ir.Value, _Fit] = {}
        self.late_sums = set() if self.low == FLOAT else late_sums(graph)
        self.narrowed_later = _feeding_convolutions(graph, precision.kept)

    def run(self) -> None:
        wanted = [value.dtype for value in self.graph.outputs]
        for value in self.graph.outputs:
            value.name = f"{value.name}/uncast"  # its name may pass to a cast
        for node in list(self.graph):
            self._restore_for_subgraphs(node)
            if node.op_type == "Cast":
                self._lower_cast(node)
            elif node.op_type not in ("Shape", "Size"):
                self._lower(node)
        for index, (value, dtype) in enumerate(zip(list(self.graph.outputs), wanted, strict=True)):
            if dtype is not None and value.dtype != dtype:
                self.graph.outputs[index] = self._cast(value, dtype, None)

    def _lower(self, node: ir.Node) -> None:
        typed = node.inputs[:1] if node.op_type == "Resize" else node.inputs  # its scales are always fp32
        floats = {index: value for index, value in enumerate(typed) if value is not None and value.dtype in _TORCH}
        if not floats and node.op_type != "ConstantOfShape":
            return
        activations = [value for value in floats.values() if not self._is_constant(value)]
        fits = {index: self._fit(value) for index, value in floats.items() if self._is_constant(value)}
        in_range = all(not fit or (fit == _Fit.TINY and _is_an_offset(node, index)) for index, fit in fits.items())
        is_late = node in self.late_sums
        wide = [value for value in activations if value.dtype != self.low]
        are_low = not wide or (
            node in self.narrowed_later and wide != activations and all(map(self._was_narrowed, wide))
        )
        follows = not is_late and node.op_type in _FOLLOWERS and are_low
        unbuildable = _is_unbuildable(node, self.low) and not is_marked(node)
        is_matmul = node.op_type in _MATMUL_OR_CONV and not unbuildable and origin_of(node) not in self.precision.kept
        dtype = self.low if activations and in_range and (follows or is_matmul) else FLOAT
        widened = dtype == self.low and origin_of(node) in self.precision.widened
        for index, value in floats.items():
            node.replace_input_with(index, self._cast(value, FLOAT if widened else dtype, node))
        leaves_a_stream = is_a(node, *NORMS) and is_in_stream(node.inputs[0], self.late_sums)
        if widened or leaves_a_stream or (not is_late and self._adds_a_layer_scale(node, activations)):
            return self._narrow_result(node)
        for output in node.outputs:
            if floats and output.dtype in _TORCH:
                output.type = ir.TensorType(dtype)
            if not activations and node.op_type in _FOLLOWERS | {"ConstantOfShape"}:
                fill = node.attributes.get_tensor("value") if not floats else None
                self.adaptable[output] = max([self._fit_of(fill), *fits.values()])

    def _was_narrowed(self, value: ir.Value) -> bool:
        """Whether a layer has already read these values in the low precision, so that they are known to suit it."""
        node = value.producer()
        source = node.inputs[0] if node and is_a(node, "Expand", "Tile") else None
        return (value, self.low) in self.casts or (source is not None and self._was_narrowed(source))

    def _adds_a_layer_scale(self, node: ir.Node, terms: list[ir.Value]) -> bool:
        """Whether a low value is added to another whose channels were scaled in fp32, by as little as 1e-6.

        That sum fits the low precision as its first term did, and in fp32 it would widen all later sums and norms.
        """
        if not is_a(node, "Add") or self.low == FLOAT or {term.dtype for term in terms} != {self.low, FLOAT}:
            return False
        product = next(term for term in terms if term.dtype == FLOAT).producer()
        factors = list(filter(None, product.inputs)) if product and is_a(product, "Mul") else []
        scales = [tensor for tensor in map(constant, factors) if tensor is not None and tensor.size > 1]
        widens = any(cast in factors and value.dtype == self.low for (value, _), cast in self.casts.items())
        return widens and any(float(_as_torch(scale).abs().max()) < 1 for scale in scales)

    def _narrow_result(self, node: ir.Node) -> None:
        result = node.outputs[0]
        narrow = ir.Value(name=f"{result.name}/narrow", type=ir.TensorType(self.low), shape=result.shape)
        ir.convenience.replace_all_uses_with(result, narrow, replace_graph_outputs=True)
        self.graph.insert_after(node, ir.node("Cast", [result], {"to": int(self.low)}, outputs=[narrow]))
        self.declared[narrow] = FLOAT

    def _lower_cast(self, node: ir.Node) -> None:
        """Drops the casts that widened the inputs for the export, and those that now change nothing."""
        source, result = node.inputs[0], node.outputs[0]
        assert source is not None
        can_be_returned = result.dtype == self.low != FLOAT and source.producer() and not source.is_graph_output()
        is_needed = result.is_graph_output() and not can_be_returned
        if source.dtype == self.low and result.dtype in (self.low, FLOAT) and not is_needed:
            self.declared[source] = result.dtype
            ir.convenience.replace_all_uses_with(result, source, replace_graph_outputs=True)

    def _restore_for_subgraphs(self, node: ir.Node) -> None:
        """The bodies of If and Loop stay as they were exported, and so must the values that they read."""
        for attribute in node.attributes.values():
            for inner in attribute.as_graph().all_nodes() if attribute.type == ir.AttributeType.GRAPH else ():
                for index, value in enumerate(inner.inputs):
                    if value is not None and (dtype := self.declared.get(value)) is not None:
                        inner.replace_input_with(index, self._cast(value, dtype, node))

    def _is_constant(self, value: ir.Value) -> bool:
        return value in self.adaptable or constant(value) is not None

    def _fit(self, value: ir.Value) -> _Fit:
        if value not in self.adaptable:
            self.adaptable[value] = self._fit_of(constant(value))
        return self.adaptable[value]

    def _fit_of(self, tensor: ir.TensorProtocol | None) -> _Fit:
        if tensor is None or self.low != ir.DataType.FLOAT16 or not tensor.size:
            return _Fit.WELL
        largest, limits = float(_as_torch(tensor).nan_to_num(0, 0, 0).abs().max()), torch.finfo(torch.float16)
        return _Fit.HUGE if largest > limits.max else _Fit.TINY if 0 < largest < limits.tiny else _Fit.WELL

    def _cast(self, value: ir.Value, dtype: ir.DataType, before: ir.Node | None) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self.casts:
            name = f"{value.name}/{dtype.name}"
            cast = self.casts[value, dtype] = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
            if (tensor := constant(value)) is not None and before is not None:
                cast.const_value = ir.tensor(_as_torch(tensor).to(_TORCH[dtype]).cpu())
                self.graph.register_initializer(cast)
            else:
                node = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[cast])
                self.graph.insert_before(before, node) if before is not None else self.graph.append(node)
        return self.casts[value, dtype]


def _as_torch(tensor: ir.TensorProtocol) -> torch.Tensor:
    raw = getattr(tensor, "raw", None)
    return raw.detach() if isinstance(raw, torch.Tensor) else torch.tensor(tensor.numpy().astype("float32"))
