"""TensorRT takes the corners of an automatic range, and the sizes inside the graph follow from them."""

import pytest
from monai.networks.nets import BasicUNet, SegResNet

from monai_trt.builder.profile import fitted
from monai_trt.graph.sizes import corners, note_ranges
from monai_trt.reporting import Log
from tests.graphs import export
from tests.helpers import rand

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt.build import build_engine, building


@pytest.mark.parametrize(
    ("make", "shape", "low", "high"),
    [
        (lambda: SegResNet(2, blocks_down=(1, 1, 1), blocks_up=(1, 1)), (1, 1, 12, 20), 4, 100),
        (lambda: BasicUNet(2, features=(4,) * 6), (1, 1, 37, 50), 16, 101),
    ],
    ids=["multiples", "padded"],
)
def test_a_fitted_range_builds(make, shape, low, high):
    asked = {"x": [(1, 1, 1, 1), shape, (1, 1, 101, 101)]}
    graph, _ = export(make(), {"x": rand(*shape)}, "fp16", input_profiles=[asked])
    (profile,) = fitted(graph, {"x": [0, 0, 101, 101]}).profiles
    assert profile == {"x": ((1, 1, low, low), shape, (1, 1, high, high))}
    floats = [value for node in graph.model.graph for value in node.outputs if value.dtype.is_floating_point()]
    note_ranges(graph.model.graph, (profile,))
    assert all(size > 0 for value in floats for size in corners(value)[0])
    with building():
        assert build_engine(graph.model, "fp16", (profile,), {}, Log(None, "net"))[1:4] == b"trt"
