"""Small graphs built by hand, and the two things to say of a rewrite: it keeps the values, or it leaves the graph."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx import helper, numpy_helper

from monai_trt.graph import rewrites
from monai_trt.kernels import partition

SIZES = [(1, 1), (1, 4), (5, 3), (1, 1, 1), (2, 1, 3), (3, 4, 5)]
NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
LINEAR = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}


def apply_rewrites(model, names):
    known = {**rewrites.FOR_FP32, **rewrites.GENERAL, "own_kernels": partition.mark, **rewrites.WITHOUT_KERNELS}
    return rewrites.apply_rewrites(model, {name: known[name] for name in sorted(names, key=list(known).index)})


def random(*shape):
    return torch.randn(shape).numpy()


def node(op_type, inputs, outputs, **attributes):
    attributes = {name: value for name, value in attributes.items() if value is not None}
    return helper.make_node(op_type, inputs.split(","), outputs.split(","), **attributes)


def model_of(nodes, inputs, weights, outputs=("y",), opset=18):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True))
    for item in model.graph:
        item.metadata_props["origin"] = "test"
    return model


def transposed(sizes, kernel, batch="batch", bias=True, **attributes):
    group = attributes.get("group", 1)
    weights = {"w": random(4, 6 // group, *np.broadcast_to(kernel, len(sizes))), **({"b": random(6)} if bias else {})}
    layer = node("ConvTranspose", ",".join(["x", *weights]), "y", **{"strides": [2] * len(sizes), **attributes})
    return model_of([layer], {"x": [batch, 4, *sizes]}, weights)


def resize(sizes, settings, batch="batch", scales=None, **attributes):
    scales = np.float32(scales or [1, 1, *[2] * len(sizes)])
    return model_of([node("Resize", "x,,s", "y", **settings | attributes)], {"x": [batch, 4, *sizes]}, {"s": scales})


def resize_and_convolution(sizes, settings, batch="batch", kernel=3, bias=True, outputs=("y",), **attributes):
    rank, group = len(sizes), attributes.get("group", 1)
    weights = {"w": random(6, 4 // group, *[kernel] * rank), **({"b": random(6)} if bias else {})}
    nodes = [
        node("Resize", "x,,s", "u", **settings),
        node("Conv", ",".join(["u", *weights]), "y", **{"pads": [1, 1] * rank, **attributes}),
    ]
    return model_of(nodes, {"x": [batch, 4, *sizes]}, {**weights, "s": np.float32([1, 1, *[2] * rank])}, outputs)


def operators(model):
    return [item.op_type for item in model.graph]


def run(model, feeds):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip([value.name for value in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_rewritten(model, feeds=None, tolerance=1e-5, **changes):
    """The named rewrites change that many places and no output, and declare all that they add."""
    feeds = feeds or {
        value.name: random(*(size if isinstance(size, int) else 3 for size in value.shape))
        for value in model.graph.inputs
    }
    expected, old = run(model, feeds), set(model.graph)
    counts = apply_rewrites(model, changes)
    assert counts == changes
    for item in set(model.graph) - old:
        assert item.metadata_props
        assert item.outputs[0].dtype in (ir.DataType.FLOAT, ir.DataType.INT64) and len(item.outputs[0].shape) <= 8
    onnx.checker.check_model(ir.to_proto(model), full_check=True)  # compares the declared shapes with inferred ones
    actual = run(model, feeds)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert array.any()
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance * abs(array).max(), strict=True)


def assert_left(model, name):
    before = ir.to_proto(model)
    assert apply_rewrites(model, [name]) == {name: 0}
    assert ir.to_proto(model) == before
