"""A step of a chain that gives a tensor another shape. The chain gives both the same memory."""

import json
import math

from monai_trt.kernels.sizing import require
from monai_trt.options import Shape
from monai_trt.runtime.cuda.launch import VIEW_MAGIC, NodeStep


class ViewStep(NodeStep):
    """The `Step` of a `View` node, which launches nothing."""

    is_view = True

    def __init__(self, data: bytes) -> None:
        super().__init__(json.loads(data.removeprefix(VIEW_MAGIC)))

    def configure(self, profile: int, shapes: list[Shape], stream: int) -> tuple[list[Shape], int]:
        (given,) = shapes
        sizes = [given[int(size)] if isinstance(size, str) else size for size in self._kernel["sizes"]]
        rest = math.prod(given) // max(math.prod(size for size in sizes if size != -1), 1)
        result = tuple(rest if size == -1 else size for size in sizes)
        require(math.prod(result) == math.prod(given), shapes)
        return [result], 0

    def enqueue(self, addresses: list[int], scratch: int, stream: int) -> None:
        pass

    def layer_times(self, addresses: list[int], scratch: int, stream: int) -> list[tuple[str, float]]:
        return []
