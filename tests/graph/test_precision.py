"""The lowered graphs are run by ONNX Runtime, which keeps to their types as TensorRT does."""

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from monai_trt.builder.agreement import relative_error
from monai_trt.graph.precision import widen_marked
from tests.graphs import export
from tests.helpers import DEVICE, Net, rand
from tests.networks import NETWORKS


def input_types(graph, op_type):
    return {node.inputs[0].dtype for node in graph.model.graph if node.op_type == op_type}


def error_in_fp16(model, inputs, change=lambda graph: None):
    graph, call = export(model, inputs, "fp16")
    change(graph.model.graph)
    proto = ir.to_proto(graph.model)
    onnx.checker.check_model(proto, full_check=True)
    feeds = {name: torch.as_tensor(leaf).cpu().numpy() for name, leaf in zip(call.names, call.leaves, strict=True)}
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    with torch.no_grad():
        return graph, relative_error(torch.from_numpy(session.run(None, feeds)[0]), model(**inputs))


@pytest.mark.parametrize(("beta", "operands"), [(1, 2), (3, 3)])
def test_a_linear_layer_sums_in_fp32_and_adds_its_bias_afterwards(beta, operands):
    model = Net(lambda self, x: torch.addmm(self.linear.bias, x, self.linear.weight, beta=beta, alpha=2))
    graph, error = error_in_fp16(model, {"x": rand(9, 4)}, widen_marked)
    (product,) = (node for node in graph.model.graph if node.op_type == "Gemm")
    assert [value.dtype for value in product.inputs] == [ir.DataType.FLOAT] * operands and 0 < error < 2e-3


def test_the_timestep_sinusoid_stays_in_fp32():
    network, inputs = NETWORKS["MAISI UNet"]()
    graph, error = error_in_fp16(network, {name: x for name, x in inputs.items() if "residual" not in name})
    assert input_types(graph, "Sin") == {ir.DataType.FLOAT} and error < 1e-2
    for op_type in ("Conv", "GroupNormalization", "Attention"):
        assert input_types(graph, op_type) == {ir.DataType.FLOAT16}


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.linear(x) * 1e6 / 1e5,
        lambda self, x: (self.linear(x) * 1e-7).sign() + 2,
        lambda self, x: (self.linear(x) * 1000).square().sum(),
        lambda self, x: self.linear(x).masked_fill(x < 9, -1e9).softmax(1),
        lambda self, x: self.linear(x.half().float()).half() + x,
        lambda self, x: torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1, (self.linear(x),)),
    ],
    ids=["large constant", "small constant", "sum of squares", "mask", "own casts", "cond"],
)
def test_what_fp16_cannot_hold_stays_in_fp32(forward):
    graph, error = error_in_fp16(Net(forward).to(rand().device), {"x": rand()})
    assert input_types(graph, "Gemm") == {ir.DataType.FLOAT16} and error < 5e-3


def test_biases_and_tokens_that_training_left_tiny_keep_their_layers_in_fp16():
    def forward(self, x):
        tokens = self.norm(self.convolution(x)).flatten(2).mT
        return self.linear(torch.cat([self.token.expand(x.shape[0], -1, -1), tokens], 1) + self.token).relu()

    model = Net(forward)
    model.convolution, model.norm = torch.nn.Conv2d(2, 4, 3), torch.nn.InstanceNorm2d(4, affine=True)
    model.token = torch.nn.Parameter(torch.empty(1, 1, 4))
    for tensor in (model.convolution.bias, model.norm.bias, model.linear.bias, model.token):
        torch.nn.init.normal_(tensor, std=1e-6)
    graph, error = error_in_fp16(model.to(rand().device), {"x": rand(2, 2, 5, 5)})
    assert [node.op_type for node in graph.model.graph].count("Cast") == 2 and error < 5e-3


@pytest.mark.parametrize("epsilon", [torch.tensor(1e-9), torch.full((4,), 1e-9)], ids=["one", "repeated"])
def test_a_tiny_epsilon_is_kept(epsilon):
    model = Net(lambda self, x: (self.linear(x) * 0 + self.epsilon).log())
    model.register_buffer("epsilon", epsilon)
    assert error_in_fp16(model.to(rand().device), {"x": rand()})[1] < 1e-6


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_sum_with_the_input_is_narrow_if_only_convolutions_read_it(is_returned):
    def forward(self, x):
        total = (self.first(x) + x).relu()
        return self.second(torch.cat([total, self.first(total)], 1)) + (total if is_returned else 1)

    model = Net(forward)
    model.first, model.second = torch.nn.Conv2d(2, 2, 1), torch.nn.Conv2d(4, 2, 1)
    graph, error = error_in_fp16(model.to(DEVICE), {"x": rand(2, 2, 5, 5)})
    assert input_types(graph, "Relu") == {ir.DataType.FLOAT if is_returned else ir.DataType.FLOAT16} and error < 2e-3


def test_a_sum_with_values_that_no_convolution_reads_stays_wide():
    model = Net(lambda self, x, level: self.convolution(self.convolution(x) + level + -1024))
    model.convolution = torch.nn.Conv2d(2, 2, 1)
    assert error_in_fp16(model.to(DEVICE), {"x": rand(2, 2, 5, 5), "level": 1024 + rand(2, 2, 5, 5)})[1] < 2e-3


class DeepStream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.step = torch.nn.Linear(4, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 64)

    def forward(self, x):
        x = self.stem(x)
        for _ in range(60):
            x = x + self.step(self.norm(x)) / 100
        return self.norm(x)


def test_a_deep_residual_stream_is_not_rounded_at_each_sum():
    model, inputs = DeepStream().to(DEVICE).eval(), {"x": rand(64, 4)}
    graph, error = error_in_fp16(model, inputs)
    assert input_types(graph, "Gemm") == {ir.DataType.FLOAT16}
    norms = [node.inputs[0].dtype for node in graph.model.graph if node.op_type == "LayerNormalization"]
    assert norms == [ir.DataType.FLOAT16] * 13 + [ir.DataType.FLOAT] * 48
    assert error < 1e-3
