"""Linear doubling and a convolution with kernel 3 are one with kernel 3 at the low resolution, and a shuffle.

The arithmetic is the same, but the doubled input is never written. At the borders the doubling repeats the edge and
the convolution then pads with zeros, which no padding of the input imitates: so thin slabs there stay as they were.
"""

import numpy as np
import onnx_ir as ir

from .editing import Editor, replace_nodes
from .matching import shape_of, upsampled_convolution
from .subpixel import subpixel_convolution

# The doubled u[2i - 1], u[2i], u[2i + 1] and u[2i + 2], as shares of x[i - 1], x[i] and x[i + 1].
_DOUBLED = np.array([[3, 1, 0], [1, 3, 0], [0, 3, 1], [0, 1, 3]]) / 4
_TAPS = np.stack([_DOUBLED[:3].T, _DOUBLED[1:].T])


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    found = upsampled_convolution(node, "linear")
    if found is None or min(shape_of(found.source)[2:]) < 3:  # all border
        return None
    large = node.inputs[0]
    assert large is not None
    if len(large.uses()) > 1 or large.is_graph_output():  # it is written anyway
        return None

    def as_before(slab: ir.Value) -> ir.Value:
        batch, channels, *sizes = shape_of(slab)
        sizes = [2 * size for size in sizes]
        scales = np.array([1, 1, *[2] * len(sizes)], np.float32)
        slab = edit.node("Resize", [slab, None, scales], [batch, channels, *sizes], mode="linear")
        return edit.node("Conv", [slab, *node.inputs[1:]], [batch, len(found.weight), *sizes], pads=[1, 1] * len(sizes))

    result = subpixel_convolution(edit, found, _TAPS, padding=(0, 0))
    for axis in reversed(range(2, found.weight.ndim)):
        # The two outermost outputs depend on the two outermost inputs. The axes before this one have no borders yet.
        inner = dict.fromkeys(range(2, axis), (2, -2))
        first, last = (
            edit.slice(as_before(edit.slice(found.source, {axis: end})), {**inner, axis: end})
            for end in [(0, 2), (-2, None)]
        )
        result = edit.concat([first, result, last], axis)
    return result
