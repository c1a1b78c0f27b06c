from contextlib import nullcontext

import torch

from monai_trt import ranges
from monai_trt.export import Target, capture, probe
from monai_trt.options import parse_options
from monai_trt.signature import read_call, read_signature
from tests.helpers import DEVICE


def export(model, inputs, precision, **args):
    """The graph that TensorRT would be given, and the call that it is for."""
    model.to(DEVICE).eval()
    call = read_call(read_signature(model.forward), (), inputs, DEVICE, ())
    profiles = next(iter(ranges.candidates(call, parse_options(args))), ())
    target = Target(precision, 23, (torch.float16, torch.bfloat16))
    return capture(model, call, probe(model, call, nullcontext), target, profiles, frozenset()), call
