"""Launches the kernels of kernels/reductions.cu, which read a call's weights and inputs at the speed of memory."""

import ctypes
import logging
from collections import defaultdict
from functools import cache
from typing import Any

import torch

from monai_trt.errors import BuildError, RunError
from monai_trt.kernels import nvrtc
from monai_trt.kernels.nodes import NoCompiler

THREADS, TENSORS = 256, 32  # of a block, and of one launch of `extremes`
FACTORS = (0xA0761D6478BD642F, 0xE7037ED1A0B428DB, 0x8EBC6AF09C88C6E3, 0x589965CC75374CC3)
STEP, MIXES = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
MACROS = {
    "threads": THREADS,
    "tensors": TENSORS,
    "step": f"{STEP}ull",
    **{f"factor{index}": f"{factor}ull" for index, factor in enumerate(FACTORS)},
    **{f"mix{index}": f"{mix}ull" for index, mix in enumerate(MIXES)},
}

_NAMES = "checksums", "extremes"
_RESULT = 3  # slots of 8 bytes in the first argument
_SLOTS = _RESULT + 7 * TENSORS  # at most. A last argument may take up all that are left
_LEAST_BYTES = 2**15  # of a buffer


def compiled() -> bytes:
    """The machine code for the current GPU."""
    return nvrtc.compiled(["reductions"], None, MACROS)().cubin


class _Buffer:
    """What one launch needs. It is never freed, since torch knows nothing of the work that is queued on it."""

    def __init__(self, driver: Any, size: int, stream: int) -> None:
        on_device = int(_result_of(driver.cuMemAlloc(size)))
        _result_of(driver.cuMemsetD8Async(on_device, 0, size, stream))
        self.on_host = int(_result_of(driver.cuMemHostAlloc(size, 0)))
        self.arguments = (ctypes.c_uint64 * _SLOTS)(on_device, self.on_host)
        first = ctypes.addressof(self.arguments)
        self.pointers = (ctypes.c_void_p * _SLOTS)(first, *range(first + 8 * _RESULT, first + 8 * _SLOTS, 8))
        self.ended = torch.cuda.Event()


class Result:
    """Call it to wait for one kernel, and for no later work. It gives the bytes of the kernel's result."""

    def __init__(self, buffer: _Buffer, size: int, free: list[_Buffer]) -> None:
        self._buffer, self._size, self._free = buffer, size, free

    def __call__(self) -> bytes:
        self._buffer.ended.synchronize()
        return ctypes.string_at(self._buffer.on_host, self._size)

    def __del__(self) -> None:
        self._free.append(self._buffer)


class Launcher:
    """The kernels on one GPU. It calls the driver itself, which takes a fraction of the time of torch's operators."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._device = driver, device
        self._free: dict[int, list[_Buffer]] = defaultdict(list)  # by size
        with torch.cuda.device(device):
            torch.cuda.mem_get_info()  # which makes the context current
            self._context = _result_of(driver.cuCtxGetCurrent())
            module = _result_of(driver.cuModuleLoadData(compiled()))
            self._functions = {name: _result_of(driver.cuModuleGetFunction(module, name.encode())) for name in _NAMES}

    def __call__(self, name: str, blocks: int, size: int, arguments: list[int]) -> Result:
        """Queues a kernel on the current stream, with a result of `size` bytes before its other `arguments`."""
        driver, stream = self._driver, torch.cuda.current_stream(self._device)
        capacity, handle = max(1 << size.bit_length(), _LEAST_BYTES), stream.cuda_stream
        _result_of(driver.cuCtxPushCurrent(self._context))
        try:
            try:
                buffer = self._free[capacity].pop()
            except IndexError:
                buffer = _Buffer(driver, capacity, handle)
            buffer.ended.synchronize()  # in case nobody has waited for its last result
            buffer.arguments[_RESULT - 1 : _RESULT + len(arguments)] = [size // 4, *arguments]
            grid, pointers = (blocks, 1, 1, THREADS, 1, 1), ctypes.addressof(buffer.pointers)
            _result_of(driver.cuLaunchKernel(self._functions[name], *grid, 0, handle, pointers, 0))
        finally:
            driver.cuCtxPopCurrent()
        buffer.ended.record(stream)
        return Result(buffer, size, self._free[capacity])


@cache
def launcher(device: torch.device) -> Launcher | None:
    """Returns a device's launcher. None on a CPU, and where the kernels cannot be compiled or loaded."""
    if device.type != "cuda":
        return None
    try:
        return Launcher(device)
    except (ImportError, NoCompiler, BuildError, RunError) as error:
        logging.getLogger("monai_trt").warning(f"The checks of each call run in plain PyTorch, and are slow. {error}")
        return None


def _result_of(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RunError(f"The CUDA driver failed with {returned[0]!r}.")
    return returned[-1]
