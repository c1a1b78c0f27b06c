"""The GPU that kernels are compiled for: the current one, or else an H100 or H200."""

from functools import cache

import torch

TURING, AMPERE, HOPPER = 75, 80, 90


def architecture() -> int:
    """Returns the compute capability as one number, such as 90."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return 10 * major + minor


def multiprocessors() -> int:
    """Returns the number of multiprocessors. It only tunes a kernel, which is right for any number."""
    return _multiprocessors(torch.cuda.current_device()) if torch.cuda.is_initialized() else 132


@cache
def _multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count
