"""Launches the kernels of kernels/reductions.cu, which read a call's weights and inputs at the speed of memory."""

import ctypes
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from monai_trt.errors import BuildError, RunError
from monai_trt.kernels import nvrtc
from monai_trt.kernels.nodes import NoCompiler

THREADS = 256
FACTORS = (0xA0761D6478BD642F, 0xE7037ED1A0B428DB, 0x8EBC6AF09C88C6E3, 0x589965CC75374CC3)
STEP, MIXES = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
MACROS = {
    "threads": THREADS,
    "step": f"{STEP}ull",
    **{f"factor{index}": f"{factor}ull" for index, factor in enumerate(FACTORS)},
    **{f"mix{index}": f"{mix}ull" for index, mix in enumerate(MIXES)},
}

# Takes a kernel's name, the blocks of its grid, its zeroed result and its further arguments.
Launch = Callable[[str, tuple[int, int], torch.Tensor, tuple[int, ...]], None]


def compiled() -> bytes:
    """The machine code for the current GPU."""
    return nvrtc.compiled(["reductions"], None, MACROS)().cubin


@cache
def launcher(device: torch.device) -> Launch | None:
    """Launches on the device's current stream. None on a CPU, and where the kernels cannot be compiled or loaded."""
    if device.type != "cuda":
        return None
    try:
        from cuda.bindings import driver

        with torch.cuda.device(device):
            torch.cuda.mem_get_info()  # which makes the context current
            module = _result_of(driver.cuModuleLoadData(compiled()))
            names = "checksums", "extremes"
            functions = {name: _result_of(driver.cuModuleGetFunction(module, name.encode())) for name in names}
    except (ImportError, NoCompiler, BuildError, RunError) as error:
        logging.getLogger("monai_trt").warning(f"The checks of each call run in plain PyTorch, and are slow. {error}")
        return None

    def launch(name: str, blocks: tuple[int, int], result: torch.Tensor, arguments: tuple[int, ...]) -> None:
        values = (ctypes.c_uint64 * (1 + len(arguments)))(result.data_ptr(), *arguments)
        pointers = (ctypes.c_void_p * len(values))(*(ctypes.addressof(values) + 8 * i for i in range(len(values))))
        with torch.cuda.device(device):  # zeroing the result has made its context current on this thread
            stream = torch.cuda.current_stream(device).cuda_stream
            grid = *blocks, 1, THREADS, 1, 1
            _result_of(driver.cuLaunchKernel(functions[name], *grid, 0, stream, ctypes.addressof(pointers), 0))

    return launch


def _result_of(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RunError(f"The CUDA driver failed with {returned[0]!r}.")
    return returned[-1]
