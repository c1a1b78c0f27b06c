from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest

from monai_trt import ranges
from monai_trt.export import Precision, capture, lowered, probe
from monai_trt.options import parse_options
from monai_trt.signature import read_call, read_signature
from tests.helpers import DEVICE


def export(model, inputs, precision, **args):
    """The graph that TensorRT would be given, and the call that it is for."""
    model.to(DEVICE).eval()
    call = read_call(read_signature(model.forward), (), inputs, DEVICE, ())
    profiles = next(iter(ranges.candidates(call, parse_options(args))), ())
    tensorrt = pytest.importorskip("monai_trt.backends.tensorrt", reason="needs TensorRT", exc_type=ImportError)
    with patch.object(tensorrt.TensorRT, "_is_tuned", True):  # which gives the most rewrites, and needs no GPU
        target = tensorrt.TensorRT(DEVICE).target(precision)
    graph = capture(model, call, probe(model, call, lambda: nullcontext(set())), target, profiles, frozenset())
    return replace(graph, model=lowered(graph.model, Precision(precision))), call
