"""Linear doubling and a convolution with kernel 3, in half the arithmetic.

Both are linear, so along the last axis they can swap places: each of the three taps is applied at the low resolution,
and the three results are doubled, shifted and added. Our own kernels swap a second axis too.
"""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import has_fixed_sizes, shape_of, upsampled_convolution
from monai_trt.graph.rewrites.linear_upsampling import double


def rewrite(model: ir.Model) -> int:
    """Moves the last axis of each linear doubling behind the convolution that follows it."""
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (found := upsampled_convolution(node, "linear")) is None or not has_fixed_sizes(found.source):
        return None
    large = node.inputs[0]
    assert large is not None
    if len(large.uses()) > 1 or large.is_graph_output():  # it is written anyway
        return None

    source, channels = found.source, len(found.weight)
    for axis in reversed(range(2, found.weight.ndim - 1)):
        source = double(edit, source, axis)
    padding = [1] * (found.weight.ndim - 2)  # which gives the last axis a zero at either end
    taps = edit.convolution(source, np.concatenate(np.split(found.weight, 3, -1)), None, padding)

    batch, _, *sizes, length = shape_of(source)
    pairs = [batch, channels, *sizes, length, 2]
    terms = []
    for (tap, offset), shares in _shares(length).items():
        part = edit.slice(taps, {1: (tap * channels, (tap + 1) * channels), len(sizes) + 2: (offset, offset + length)})
        terms.append(
            edit.node("Mul", [edit.reshape(part, [*pairs[1:-1], 1]), shares.astype(found.weight.dtype)], pairs)
        )
    return edit.biased(edit.reshape(edit.sum(terms), [channels, *sizes, 2 * length]), found.bias)


def _shares(length: int) -> dict[tuple[int, int], np.ndarray]:
    """For each tap and offset, the share of that tap's result at i + offset - 1 in the outputs 2i and 2i + 1."""
    doubling = np.zeros((2 * length + 2, length + 2), np.float32)  # with a border of zeros, which is the padding
    for output in range(2 * length):
        neighbour = np.clip(output // 2 + (1 if output % 2 else -1), 0, length - 1)
        doubling[output + 1, output // 2 + 1] += 0.75
        doubling[output + 1, neighbour + 1] += 0.25
    inputs = np.arange(length)[:, None]
    shares = {(tap, offset): doubling[2 * inputs + [0, 1] + tap, inputs + offset] for tap, offset in np.ndindex(3, 3)}
    return {key: share for key, share in shares.items() if share.any()}
