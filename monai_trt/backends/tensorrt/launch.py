"""A kernel of ours, loaded and launched through the CUDA driver."""

import ctypes
import json
from functools import cache
from typing import Any

import onnx_ir as ir
import torch

from ...errors import RunError
from ...export.rewrites.matching import shape_of
from ...options import Shape
from ..packing import pack, unpack
from .kernels import kernel_of

MAGIC = b"monai-trt kernel\n"
_DTYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16, "BFLOAT16": torch.bfloat16}
_SPARE_ARGUMENTS = [0, 0]  # Triton adds some for memory that ours do not use


def serialised(node: ir.Node) -> bytes:
    kernel = kernel_of(node)
    assert kernel is not None
    description = {name: value for name, value in vars(kernel).items() if not isinstance(value, bytes)}
    description["inputs"] = [value.name for value in node.inputs if value]
    description["outputs"] = {value.name: shape_of(value)[1:] for value in node.outputs}
    description["dtypes"] = {value.name: str(value.dtype) for value in (*node.inputs, *node.outputs) if value}
    return MAGIC + pack([json.dumps(description).encode(), kernel.cubin, kernel.weights])


class Launch:
    def __init__(self, plan: bytes, device: torch.device) -> None:
        description, cubin, weights = unpack(plan.removeprefix(MAGIC))
        self._kernel = kernel = json.loads(description)
        self.inputs, self.outputs = kernel["inputs"], list(kernel["outputs"])
        self.dtypes = {name: _DTYPES[dtype] for name, dtype in kernel["dtypes"].items()}
        self._function = _function(cubin, kernel["function"], kernel["shared_bytes"], device)
        self._weights = torch.frombuffer(bytearray(weights or b"\0"), dtype=torch.uint8).to(device)
        self._batch = 0

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        self._batch = shapes[0][0]
        return [(self._batch, *sizes) for sizes in self._kernel["outputs"].values()], 0

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        kernel, remaining = self._kernel, iter(addresses)
        inputs = [next(remaining) if given else 0 for given in kernel["given"]]
        values = (*inputs, *remaining, self._weights.data_ptr(), *_SPARE_ARGUMENTS)
        sizes = *kernel["blocks"], self._batch, kernel["threads"], 1, 1, kernel["shared_bytes"]
        arguments = values, (ctypes.c_void_p,) * len(values)
        if self._batch:
            _checked(_driver().cuLaunchKernel(self._function, *sizes, stream, arguments, 0))

    def layer_times(self, addresses: list[int], scratch: int, stream: int) -> list[tuple[str, float]]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.enqueue(addresses, scratch, stream)  # keeps the GPU busy while the next is launched
        start.record(torch.cuda.ExternalStream(stream))
        self.enqueue(addresses, scratch, stream)
        end.record(torch.cuda.ExternalStream(stream))
        end.synchronize()
        return [(f"{self.outputs[0]} ({self._kernel['function']})", start.elapsed_time(end))]

    def is_capturable(self, stream: int) -> bool:
        return True

    def new_kernels(self) -> None:
        return None


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RunError(f"This plan needs cuda-bindings ({error}). Run `pip install cuda-bindings`.") from error
    return driver


@cache
def _function(cubin: bytes, name: str, shared_bytes: int, device: torch.device) -> Any:
    """It is loaded on the current device, and stays: code is small."""
    driver = _driver()
    function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RunError(f"A kernel of monai-trt failed with {returned[0]!r}.")
    return returned[-1]
