"""The least time that a GPU's arithmetic and memory allow for a workload."""

from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from monai_trt.bench.workloads import Workload
from monai_trt.torch_internals import TorchDispatchMode, tree_leaves


class Product(NamedTuple):
    """A convolution, a matmul or an attention."""

    operations: int
    elements: int  # that it reads and writes


class Limit(NamedTuple):
    """A least time, and whether `arithmetic` or `memory` sets most of it."""

    seconds: float
    bound: str


def limit_of(products: list[Product], per_operation: float, per_element: float) -> Limit:
    """Gives each product the longer of its two times. All other layers are taken to be fused into these."""
    parts = {"arithmetic": 0.0, "memory": 0.0}
    for product in products:
        seconds, bound = max(
            (product.operations * per_operation, "arithmetic"), (product.elements * per_element, "memory")
        )
        parts[bound] += seconds
    return Limit(sum(parts.values()), max(parts, key=parts.__getitem__))


class Counting(TorchDispatchMode):
    """Lists the products of a run, but for those that depend only on weights and hoisted inputs."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.products: list[Product] = []
        varying = {name: leaf for name, leaf in work.inputs.items() if name not in work.args.get("hoist", ())}
        self._varying = WeakIdKeyDictionary()
        self._mark(_tensors(varying))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operands = func(*args, **(kwargs or {})), _tensors((args, kwargs))
        if any(tensor in self._varying for tensor in operands):
            self._mark(results := _tensors(result))
            if count := flop_registry.get(func.overloadpacket):
                elements = sum(tensor.numel() for tensor in (*operands, results[0]))
                self.products.append(Product(count(*args, **(kwargs or {}), out_val=result), elements))
        return result

    def _mark(self, tensors: list[torch.Tensor]) -> None:
        self._varying.update((tensor, True) for tensor in tensors)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
