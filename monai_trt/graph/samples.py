"""Proves that a graph computes each sample of a batch from that sample alone."""

import onnx_ir as ir

from monai_trt.graph.matching import constant_operand, is_a, shape_of

_ELEMENTWISE = """
    Abs Add And Cast Clip Div Elu Equal Erf Exp Gelu Greater HardSigmoid HardSwish Identity LeakyRelu Less Max Min Mish
    Mul Neg Not Or PRelu Pow Reciprocal Relu Selu Sigmoid Softplus Sqrt Sub Tanh Where
""".split()  # noqa: SIM905
# These act on each sample of their first input, and a reshape does if it keeps the batch.
_BY_SAMPLE = """
    AveragePool Conv ConvTranspose Flatten GlobalAveragePool GroupNormalization InstanceNormalization MaxPool Reshape
    Resize Squeeze Unsqueeze
""".split()  # noqa: SIM905


def separates_samples(graph: ir.Graph) -> bool:
    """Whether every node that reads the inputs' values keeps the samples apart. Unknown nodes are taken to mix them."""
    data = set(graph.inputs)
    for node in graph:
        given = [value for value in node.inputs if value in data]
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            return False
        if given and not is_a(node, "Shape"):
            batches = {tuple(shape_of(value)[:1]) for value in (*given, *node.outputs)}
            if len(batches) > 1 or batches & {(), (ir.SymbolicDim(None),)} or not _keeps_apart(node, given):
                return False
            data.update(node.outputs)
    return True


def _keeps_apart(node: ir.Node, given: list[ir.Value]) -> bool:
    rank, attributes = len(shape_of(node.outputs[0])), node.attributes
    if is_a(node, *_ELEMENTWISE, "Concat"):
        has_one_rank = all(len(shape_of(value)) == rank for value in given)
        return has_one_rank and not (is_a(node, "Concat") and attributes.get_int("axis", 0) % rank == 0)
    if node.domain or given != [node.inputs[0]]:
        return False
    own_rank = len(shape_of(given[0]))
    match node.op_type:
        case "BatchNormalization":
            return not attributes.get_int("training_mode")
        case "ArgMax" | "LayerNormalization" | "LogSoftmax" | "Softmax" | "Split":
            return attributes.get_int("axis", 0 if is_a(node, "ArgMax", "Split") else -1) % own_rank != 0
        case "Gemm" | "MatMul":
            return own_rank == rank > 1 and not attributes.get_int("transA")
        case "Transpose":
            return list(attributes.get_ints("perm", []))[:1] == [0]
        case "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceSum" | "Slice":
            axes = constant_operand(node, 3 if is_a(node, "Slice") else 1)
            return bool(axes) and all(axis % own_rank for axis in axes)
        case "Pad":
            pads = constant_operand(node, 1)
            return not any(node.inputs[3:]) and bool(pads) and pads[0] == pads[own_rank] == 0
    return node.op_type in _BY_SAMPLE
