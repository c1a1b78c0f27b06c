from contextlib import nullcontext
from dataclasses import replace

import torch

from monai_trt import ranges
from monai_trt.export import Precision, Target, capture, lowered, probe
from monai_trt.options import parse_options
from monai_trt.signature import read_call, read_signature
from tests.helpers import DEVICE


def export(model, inputs, precision, **args):
    """The graph that TensorRT would be given, and the call that it is for."""
    model.to(DEVICE).eval()
    call = read_call(read_signature(model.forward), (), inputs, DEVICE, ())
    profiles = next(iter(ranges.candidates(call, parse_options(args))), ())
    target = Target(21 if precision == "fp32" else 23, (torch.float16, torch.bfloat16))
    graph = capture(model, call, probe(model, call, nullcontext), target, profiles, frozenset())
    return replace(graph, model=lowered(graph.model, Precision(precision))), call
