"""How long a step takes on the GPU, and how fast the GPU can be at best."""

from collections.abc import Callable
from functools import cache, partial

import torch

from monai_trt.options import Shape
from monai_trt.runtime.cuda.step import Step

_RUNS, _ENOUGH_MS = 7, 60
_FILLER_BYTES = 2**28  # more than any GPU's cache
_MOST_FILLS = 54
_SIDE = 4096  # of a matrix whose product keeps any GPU busy


def step_seconds(step: Step, shapes: list[Shape], device: torch.device) -> float:
    """Returns the time of one run on random values, since zeros run faster."""
    generator, stream = torch.Generator(device).manual_seed(0), _stream(device)
    torch.cuda.current_stream(device).synchronize()
    with torch.cuda.stream(stream):
        results, scratch_bytes = step.configure(0, shapes, stream.cuda_stream)
        tensors = [
            torch.empty(shape, dtype=step.dtypes[name], device=device).normal_(generator=generator)
            for name, shape in zip((*step.inputs, *step.outputs), (*shapes, *results), strict=True)
        ]
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
        addresses = [tensor.data_ptr() for tensor in tensors]
        try:
            seconds = _least_seconds(partial(step.enqueue, addresses, scratch.data_ptr(), stream.cuda_stream), device)
        finally:
            stream.synchronize()  # after a failure, the step must not be freed while part of it runs
    del tensors, scratch
    torch.cuda.empty_cache()  # no other stream could use this one's memory
    return seconds


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Torch keeps a workspace of 32 MB for each stream on which cuBLAS has run."""
    return torch.cuda.Stream(device)


def unit_seconds(device: torch.device) -> list[float]:
    """Returns the times of one operation of a matmul in fp16, and of reading or writing one element."""
    matrix = torch.empty(_SIDE, _SIDE, dtype=torch.float16, device=device)
    matrix.normal_(generator=torch.Generator(device).manual_seed(0))
    vector = matrix.repeat(4, 1)
    multiplying, copying = (_least_seconds(work, device) for work in (lambda: matrix @ matrix, vector.clone))
    return [multiplying / (2 * _SIDE**3), copying / (2 * vector.numel())]


def _least_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the least of a few times, since other processes may take turns on the GPU."""
    filler = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device=device)
    times: list[float] = []
    fills = 2
    while len(times) < 2 or (len(times) < _RUNS and sum(times[1:]) < _ENOUGH_MS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(fills):  # empties the cache, and keeps the GPU busy while the work is launched
            filler.zero_()
        start.record()
        work()
        end.record()
        if times and start.query():  # the GPU has waited for the host, so this time is too long
            fills = min(3 * fills, _MOST_FILLS)
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times) / 1000
