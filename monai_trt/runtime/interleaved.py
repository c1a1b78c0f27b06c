"""A plan of engines with single operators of PyTorch between them."""

import json
import time
from collections.abc import Iterator
from functools import partial

import onnx
import onnx_ir as ir
import torch

from monai_trt.graph.torch_operator import TorchOperator
from monai_trt.runtime.engine import Engine, Load
from monai_trt.runtime.packing import RuntimeCaches, pack, unpack

MAGIC = b"monai-trt with pytorch\n"

Tensors = dict[str, torch.Tensor]


def serialised(outputs: list[str], parts: list[tuple[list[str], bool, bytes]]) -> bytes:
    """For each part: the names that it reads, whether PyTorch runs it, and its ONNX graph if so, or else its plan."""
    header = {"outputs": outputs, "parts": [part[:2] for part in parts]}
    return MAGIC + pack([json.dumps(header).encode(), *(part[2] for part in parts)])


def load_any(load: Load, data: bytes, runtime_cache: bytes | None, cuda_graph: bool) -> Engine:
    return (partial(InterleavedEngine, load) if data.startswith(MAGIC) else load)(data, runtime_cache, cuda_graph)


class InterleavedEngine:
    def __init__(self, load: Load, data: bytes, runtime_cache: bytes | None, cuda_graph: bool) -> None:
        encoded, *plans = unpack(data.removeprefix(MAGIC))
        header, self._caches = json.loads(encoded), RuntimeCaches(runtime_cache, len(plans))
        self._parts: list[Engine] = [
            TorchStep(plan) if is_step else load(plan, cache, cuda_graph)
            for (_, is_step), plan, cache in zip(header["parts"], plans, self._caches.parts, strict=True)
        ]
        self._outputs: list[str] = header["outputs"]
        self._last_reader = {name: index for index, (reads, _) in enumerate(header["parts"]) for name in reads}

    def __call__(self, inputs: Tensors, profile: int) -> Tensors:
        *_, (_, known) = self._turns(inputs, profile)
        return {name: known[name] for name in self._outputs}

    def layer_times(self, inputs: Tensors, profile: int) -> list[tuple[str, float]]:
        turns = self._turns(inputs, profile)
        return [time for part, known in turns if part is not None for time in part.layer_times(known, profile)]

    def new_runtime_cache(self) -> bytes | None:
        return self._caches.renewed([part.new_runtime_cache() for part in self._parts])

    def _turns(self, inputs: Tensors, profile: int) -> Iterator[tuple[Engine | None, Tensors]]:
        """Each part before it runs, with what is known by then. A value is freed after its last reader."""
        known = dict(inputs)
        for index, part in enumerate(self._parts):
            yield part, known
            known |= part(known, profile)
            for name in known.keys() - {*inputs, *self._outputs}:
                if self._last_reader.get(name, index) <= index:
                    del known[name]
        yield None, known


class TorchStep:
    def __init__(self, data: bytes) -> None:
        (node,) = ir.from_proto(onnx.load_from_string(data)).graph
        self._operator, operands = TorchOperator(node), list(filter(None, node.inputs))
        self._inputs, self._outputs = ([str(value.name) for value in values] for values in (operands, node.outputs))
        self._constants = {
            str(value.name): torch.tensor(value.const_value.numpy()) for value in operands if value.const_value
        }

    def __call__(self, inputs: Tensors, profile: int) -> Tensors:
        device = next(iter(inputs.values())).device
        self._constants = {name: tensor.to(device) for name, tensor in self._constants.items()}
        known = inputs | self._constants
        operands = [known[name].to(device) for name in self._inputs]  # ONNX Runtime leaves its results on the host
        return dict(zip(self._outputs, self._operator(operands, device), strict=True))

    def layer_times(self, inputs: Tensors, profile: int) -> list[tuple[str, float]]:
        wait = torch.cuda.synchronize if next(iter(inputs.values())).is_cuda else lambda: None
        wait()
        started = time.perf_counter()
        self(inputs, profile)
        wait()
        return [(self._operator.name, 1000 * (time.perf_counter() - started))]

    def new_runtime_cache(self) -> None:
        return None
