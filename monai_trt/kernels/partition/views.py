"""Between two kernels, reshapes and the transposes between images and tokens move nothing in memory."""

import onnx_ir as ir

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import is_a, is_transpose, shape_of, to_image, to_tokens
from monai_trt.graph.sizes import corners
from monai_trt.graph.strides import RESHAPES
from monai_trt.kernels.nodes import View, add_kernel, can_be_channels_last, has_channels_last, kernel_of, take_over
from monai_trt.kernels.tokens import keeps_channels

_FOR_IMAGES = "AveragePool", "MaxPool", "Resize", "GroupNormalization", "InstanceNormalization"


def place_images(model: ir.Model) -> None:
    """Replaces each transpose that makes an image of a kernel's tokens, if a kernel for images could then follow it."""
    for node in list(model.graph):
        image = node.outputs[0]
        if (
            is_a(node, "Transpose")
            and can_be_channels_last(image)
            and any(is_a(each, *_FOR_IMAGES) for each in image.consumers())
        ):
            edit, found = Editor(model.graph, node), _stored(image, is_last=True)
            if found and (view := _viewed(edit, *found, image, is_last=True)) is not image:
                take_over(edit, image, view)


def place(model: ir.Model) -> None:
    """Has each kernel read another's result where it lies, if the nodes between them keep its order in memory."""
    for node in list(filter(kernel_of, model.graph)):
        for index, value in enumerate(node.inputs):
            if value is None or kernel_of(value.producer()):
                continue
            is_last = has_channels_last(node, value)
            if found := _stored(value, is_last):
                node.replace_input_with(index, _viewed(Editor(model.graph, node), *found, value, is_last))


def _stored(value: ir.Value, is_last: bool) -> tuple[ir.Value, bool] | None:
    """The kernel's result that lies in memory as this value should, and whether that has its channels last."""
    node, rank = value.producer(), len(shape_of(value))
    if node and kernel_of(node):
        return (value, is_last) if has_channels_last(node, value) == is_last else None
    if node is None or not node.inputs or (source := node.inputs[0]) is None or not corners(source):
        return None
    if is_transpose(node, to_image(rank) if is_last else to_tokens(rank)):
        return _stored(source, not is_last)
    return _stored(source, is_last) if is_a(node, *RESHAPES) and (keeps_channels(node) or not is_last) else None


def _viewed(edit: Editor, source: ir.Value, was_last: bool, value: ir.Value, is_last: bool) -> ir.Value:
    """Returns a view in the value's shape, or the value itself if that does not follow from the source's."""
    given, wanted = shape_of(source), shape_of(value)
    if ir.SymbolicDim(None) in wanted:
        return value
    if (given, was_last) == (wanted, is_last):
        return source
    sizes = [size if isinstance(size, int) else str(given.index(size)) if size in given else -1 for size in wanted]
    if sizes.count(-1) > 1:
        return value
    add_kernel(edit, View(sizes, was_last, is_last), [source], [view := edit.value(value.dtype, wanted)])
    return view
