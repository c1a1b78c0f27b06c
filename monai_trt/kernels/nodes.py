"""A compiled kernel as a node of the graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from monai_trt.errors import BuildError
from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import is_image, shape_of
from monai_trt.graph.sizes import corners, usual_shape
from monai_trt.kernels.sizing import Sizing

HALVES: dict[ir.DataType | None, str] = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
MOST_SAMPLES = 1024  # in a usual call. Each gets blocks of its own, which small ones leave idle
LARGEST_GRID = 65535  # along its third axis
MOST_VOXELS = 2**31 - 2**20  # they are counted in 32 bits, and a tile may overhang
CHUNK = 8  # an image has its channels last if this divides them
_DOMAIN = "monai_trt"


class NoCompiler(BuildError):
    """Triton or NVRTC is missing, so no kernel of its kind can be made."""


class Code(NamedTuple):
    """A compiled kernel."""

    cubin: bytes
    shared_bytes: int = 0
    waits: bool = False  # for the kernel before it, so it may be launched while that one runs


@dataclass(frozen=True)
class Kernel:
    """A kernel of ours. It takes the addresses of its node's inputs, outputs and weights, its slopes, and its sizes.

    Its code and its packed weights are made when they are needed, so that many threads can share that work.
    """

    function: str
    sizing: Sizing
    code: Callable[[], Code]
    weights: Callable[[], bytes] = bytes
    slopes: tuple[float, ...] = ()
    channels_last: bool = True  # for its operands in fp16 or bf16
    given: tuple[bool, ...] = ()  # which of its inputs the node has. The others are null
    may_start_early: bool = True  # if its code waits for the kernel before it


@dataclass(frozen=True)
class Operator:
    """A library's kernel, which torch launches in an `OperatorStep`. Its node has no constant inputs."""

    function: str
    settings: dict[str, Any]
    weight_shape: Sequence[int] = (0,)
    weights: Callable[[], bytes] = bytes
    channels_last: bool = True
    given: tuple[bool, ...] = ()


@dataclass(frozen=True)
class View:
    """Its source's memory under another shape, and perhaps as an image where that is tokens, or the reverse."""

    sizes: list[int | str]  # a number, the source's axis as text, or -1 for what is left
    channels_last: bool  # for its source
    gives_channels_last: bool
    function: str = "view"
    given: tuple[bool, ...] = ()


def kernel_node(
    kernel: Kernel | Operator | View, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value]
) -> ir.Node:
    """Returns a node that runs the kernel. An input that is None becomes a null pointer."""
    node = ir.node(kernel.function, [*filter(None, inputs)], domain=_DOMAIN, outputs=outputs, name=outputs[0].name)
    node.meta[_DOMAIN] = replace(kernel, given=tuple(value is not None for value in inputs))
    return node


def add_kernel(
    edit: Editor, kernel: Kernel | Operator | View, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value]
) -> None:
    """Adds such a node to the graph."""
    edit.insert(kernel_node(kernel, inputs, outputs))


def editor_at(value: ir.Value) -> Editor:
    """Returns an editor that replaces the node that gives this value."""
    node = value.producer()
    assert node is not None and node.graph is not None
    return Editor(node.graph, node)


def take_over(edit: Editor, old: ir.Value, new: ir.Value) -> None:
    """Replaces `old` with a kernel's result. If the model returns it, TensorRT copies it into the model's layout."""
    for reader, index in list(old.uses()):
        reader.replace_input_with(index, new)
    edit.replace_with(edit.node("Identity", [new], shape_of(new)) if can_be_channels_last(new) else new)


def kernel_of(node: ir.Node | None) -> Kernel | Operator | View | None:
    """Returns the kernel of a kernel node, and else None."""
    return None if node is None else node.meta.get(_DOMAIN)


def can_be_channels_last(value: ir.Value) -> bool:
    """Whether a value is a 2D or 3D image in half precision, with channels in multiples of 8."""
    shape = shape_of(value)
    return value.dtype in HALVES and len(shape) in (4, 5) and isinstance(shape[1], int) and shape[1] % CHUNK == 0


def has_channels_last(node: ir.Node, value: ir.Value) -> bool:
    """Whether a kernel node reads or writes this operand as an image with its channels last."""
    kernel = kernel_of(node)
    assert kernel is not None
    if isinstance(kernel, View) and value.producer() is node:
        return kernel.gives_channels_last
    return kernel.channels_last and can_be_channels_last(value)


def suits_kernels(image: ir.Value) -> bool:
    """Whether a value is an image whose sizes are known, and within the kernels' limits over their whole range."""
    shapes = corners(image) if is_image(image) else []
    fits = all(shape[0] <= LARGEST_GRID and math.prod(shape[2:]) <= MOST_VOXELS for shape in shapes)
    return bool(shapes) and fits and shapes[1][0] <= MOST_SAMPLES and 0 not in shapes[1]


def elements(value: ir.Value | None) -> int:
    """Returns the number of a value's elements in a usual call."""
    return math.prod(usual_shape(value))


def comes_from_a_kernel(image: ir.Value) -> bool:
    """Whether a kernel gives this image with its channels last, so that the graph is cut there anyway."""
    node = image.producer()
    return node is not None and kernel_of(node) is not None and has_channels_last(node, image)
