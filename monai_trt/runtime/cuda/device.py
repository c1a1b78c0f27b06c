"""TensorRT needs the GPU's context to be current on the calling thread, which torch leaves to its first kernel."""

import importlib
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from monai_trt.errors import RunError


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Makes the device and its context current on this thread, within the block."""
    with torch.cuda.device(device):
        if not _thread.has_context:
            torch.cuda.mem_get_info()  # any call that needs a context makes it current
            _thread.has_context = True
        yield


@cache
def has_driver_bindings() -> bool:
    """Whether cuda-bindings is installed, which our kernels and CUDA graphs need. Torch brings it only on Linux."""
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return False
    return True


class Stream:
    """A stream that nothing shares, as torch's are, and that never waits for the default stream."""

    def __init__(self) -> None:
        from cuda.bindings import driver

        self.address = int(result_of(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        weakref.finalize(self, driver.cuStreamDestroy, self.address).atexit = False


def result_of(returned: tuple[Any, ...]) -> Any:
    """Returns the result of a call to the CUDA driver. Raises RunError if its status, which comes first, is bad."""
    if returned[0]:
        raise RunError(f"The CUDA driver failed with {returned[0]!r}.")
    return returned[-1]
