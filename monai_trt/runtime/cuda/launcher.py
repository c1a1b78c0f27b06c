"""The CUDA driver's calls that load and launch a kernel of ours."""

from functools import cache, lru_cache
from typing import Any

import torch

from monai_trt.errors import BuildError, RunError
from monai_trt.kernels.sizing import TensorMap
from monai_trt.runtime.cuda.device import result_of


class Launcher:
    """Launches one kernel, on one thread at a time. Raises BuildError if its code does not load.

    A kernel that `waits` for the one before it is launched while that one still runs.
    """

    def __init__(self, cubin: bytes, name: str, shared_bytes: int, waits: bool, device: torch.device) -> None:
        try:
            from cuda.bindings import driver

            self._function = _function(cubin, name, shared_bytes, device)
        except (ImportError, RunError) as error:  # the plan is then built again, without the kernel
            raise BuildError(f"The {name} kernel cannot be loaded: {error}") from error
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self._launch, self._config = driver.cuLaunchKernelEx, driver.CUlaunchConfig()
        self._config.attrs, self._config.numAttrs, self._config.sharedMemBytes = [early], int(waits), shared_bytes
        self._config.blockDimY = self._config.blockDimZ = 1

    def __call__(self, grid: tuple[int, ...], stream: int, arguments: int) -> None:
        """`grid` ends with the threads of a block, and `arguments` is the address of a pointer to each."""
        config = self._config
        (config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX), config.hStream = grid, stream
        result_of(self._launch(config, self._function, arguments, 0))


@cache
def _function(cubin: bytes, name: str, shared_bytes: int, device: torch.device) -> Any:
    """The code is loaded on the current device, and stays, as it is small."""
    from cuda.bindings import driver

    function = result_of(driver.cuModuleGetFunction(result_of(driver.cuModuleLoadData(cubin)), name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    result_of(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


@lru_cache(1024)
def encoded(matrix: TensorMap, address: int) -> Any:
    """Returns the driver's form of a tensor map, for the matrix at this address. Beyond its edges are zeros."""
    from cuda.bindings import driver

    return result_of(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address,
            [driver.cuuint64_t(size) for size in reversed(matrix.shape)],
            [driver.cuuint64_t(2 * matrix.shape[1])],
            [driver.cuuint32_t(size) for size in reversed(matrix.box)],
            [driver.cuuint32_t(1)] * 2,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
