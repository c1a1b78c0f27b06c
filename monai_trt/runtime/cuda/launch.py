"""A kernel of ours, loaded and launched through the CUDA driver."""

import ctypes
import json
import struct
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import onnx_ir as ir
import torch

from monai_trt.graph.matching import constant
from monai_trt.kernels import sizing as sizes
from monai_trt.kernels.nodes import Operator, View, kernel_of
from monai_trt.options import Shape
from monai_trt.runtime.cuda import chain
from monai_trt.runtime.cuda.launcher import Launcher, encoded
from monai_trt.runtime.packing import pack, unpack

MAGIC = b"monai-trt kernel\n"
OPERATOR_MAGIC = b"monai-trt operator\n"
VIEW_MAGIC = b"monai-trt view\n"
_DTYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16, "BFLOAT16": torch.bfloat16}
_SLOTS = 40  # more than any kernel has arguments. Triton adds two, which stay null, for memory that ours do not use


def serialised(node: ir.Node) -> bytes:
    """Returns a kernel node as the bytes of a step, with its code and weights."""
    kernel = kernel_of(node)
    assert kernel is not None
    description = {name: value for name, value in vars(kernel).items() if not callable(value) and name != "sizing"}
    constants = [constant(value) for value in filter(None, node.inputs)]
    description["inputs"] = [value.name for value in node.inputs if value and constant(value) is None]
    description["constants"] = [None if each is None else each.shape.numpy() for each in constants]
    description["outputs"] = [value.name for value in node.outputs]
    description["dtypes"] = {
        value.name: str(value.dtype) for value in (*node.inputs, *node.outputs) if value and constant(value) is None
    }
    if isinstance(kernel, View):
        return VIEW_MAGIC + json.dumps(description).encode()
    if isinstance(kernel, Operator):
        return OPERATOR_MAGIC + pack([json.dumps(description).encode(), kernel.weights()])
    cubin, description["shared_bytes"], description["waits"] = kernel.code()
    data = [each.tobytes() for each in constants if each is not None]
    return MAGIC + pack(
        [json.dumps(description).encode(), kernel.sizing.to_json().encode(), cubin, kernel.weights(), *data]
    )


def kernel_names(plan: bytes) -> list[str]:
    """The function of each step of a plan that is a kernel of ours or an operator."""
    steps = unpack(plan.removeprefix(chain.MAGIC))[1:] if plan.startswith(chain.MAGIC) else []
    kernels = [step.partition(b"\n")[2] for step in steps if step.startswith((MAGIC, OPERATOR_MAGIC))]
    return [json.loads(unpack(kernel)[0])["function"] for kernel in kernels]


class NodeStep(ABC):
    """The step of one kernel node."""

    is_one_launch = True

    def __init__(self, kernel: dict[str, Any]) -> None:
        self._kernel, self.inputs, self.outputs = kernel, kernel["inputs"], kernel["outputs"]
        self.dtypes = {name: _DTYPES[dtype] for name, dtype in kernel["dtypes"].items()}

    @abstractmethod
    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None: ...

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


class Launch(NodeStep):
    """The `Step` of one kernel of ours. Raises BuildError if its code does not load."""

    def __init__(self, data: bytes, device: torch.device) -> None:
        description, sizing, cubin, *arrays = unpack(data.removeprefix(MAGIC))
        super().__init__(kernel := json.loads(description))
        self._sizing = sizing, device
        is_early = kernel["waits"] and kernel["may_start_early"]
        self._launcher = Launcher(cubin, kernel["function"], kernel["shared_bytes"], is_early, device)
        self._data = [torch.frombuffer(bytearray(each or b"\0"), dtype=torch.uint8).to(device) for each in arrays]
        weights, *constants = (each.data_ptr() for each in self._data)
        given = [*kernel["given"], *[True] * len(self.outputs)]
        slots = [slot for slot, is_given in enumerate(given) if is_given]
        self._shapes = {slot: shape for slot, shape in zip(slots, kernel["constants"], strict=False) if shape}
        self._slots = [slot for slot in slots if slot not in self._shapes]
        slopes = [int.from_bytes(struct.pack("<f", slope), "little") for slope in kernel["slopes"]]
        addresses = dict(zip(self._shapes, constants, strict=True))
        fixed = [*(addresses.get(slot, 0) for slot in range(len(given))), weights, *slopes]
        # The driver takes a pointer to each argument, and has copied them when a launch returns.
        self._arguments, self._first_size = (ctypes.c_uint64 * _SLOTS)(*fixed), len(fixed)
        first = ctypes.addressof(self._arguments)
        self._pointers = (ctypes.c_void_p * _SLOTS)(*range(first, first + 8 * _SLOTS, 8))
        self._grid: tuple[int, ...] = (0,)
        self._source: sizes.TensorMap | None = None

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        known = self._shapes | dict(zip(self._slots, shapes, strict=False))
        launch = _launch(self._sizing, *[tuple(known.get(slot, ())) for slot in range(len(self._kernel["given"]))])
        self._arguments[self._first_size : self._first_size + len(launch.sizes)] = list(launch.sizes.values())
        self._grid, self._source = (*(*launch.blocks, shapes[0][0])[:3], launch.threads), launch.source
        return launch.results, 0

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        for slot, address in zip(self._slots, addresses, strict=True):
            self._arguments[slot] = address
        if all(self._grid):
            if self._source:
                self._map = encoded(self._source, addresses[0])
                self._pointers[0] = self._map.getPtr()
            self._launcher(self._grid, stream, ctypes.addressof(self._pointers))


@lru_cache(4096)
def _launch(sizing: tuple[bytes, torch.device], *shapes: Shape) -> sizes.Launch:
    """Equal layers share it, and so do the calls that come back to a size."""
    return _parsed(sizing[0]).launch(shapes)


@lru_cache(4096)
def _parsed(sizing: bytes) -> sizes.Sizing:
    return sizes.Stored.from_json(sizing.decode())
