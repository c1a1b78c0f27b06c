"""A plan is one engine of TensorRT's, or a chain of engines and kernels."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from monai_trt.backends.tensorrt.context import Context, RuntimeCache
from monai_trt.backends.tensorrt.library import IS_RTX
from monai_trt.graph.editing import Editor, integers, replace_nodes
from monai_trt.graph.matching import is_a, is_marked, shape_of
from monai_trt.graph.partition import Part
from monai_trt.graph.precision import widen_marked
from monai_trt.graph.rewrites import WITHOUT_KERNELS, apply_rewrites
from monai_trt.graph.sizes import profiles_of_part
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.kernels.partition.layout import drop_outer_transposes
from monai_trt.options import Profile
from monai_trt.reporting import Log
from monai_trt.runtime.cuda import attention, chain, cublas, cudnn, launch, operator, view
from monai_trt.runtime.cuda.step import Step

BuildEngine = Callable[[ir.Model, tuple[Profile, ...]], bytes]
Map = Callable[..., Iterable[Step]]

# The step of each `Operator`, by its function.
_OPERATORS: dict[str, type[operator.OperatorStep]] = {
    "cublas": cublas.CublasLinear,
    "cudnn": cudnn.CudnnConvolution,
    "fused_attention": attention.FusedAttention,
}


def build_steps(
    model: ir.Model,
    fused: ir.Model | None,
    profiles: tuple[Profile, ...],
    build_engine: BuildEngine,
    threads: Executor,
    log: Log,
) -> bytes:
    """Returns the plan of `model`, which is a chain if `fused`, its copy with kernel nodes, is given."""
    if fused is None:
        return build_engine(for_tensorrt(model), profiles)
    fused = for_tensorrt(fused)
    channels_last = drop_outer_transposes(fused)
    links = cut_at_kernels(fused)
    try:
        ranges = {link: profiles_of_part(link, model, profiles) for link in links if isinstance(link, ir.Model)}
    except ValueError as error:
        log.info(f"All layers stay in TensorRT, which is slower: {error}.")
        return build_engine(for_tensorrt(model), profiles)

    def step(link: Part) -> bytes:
        return build_engine(link, ranges[link]) if isinstance(link, ir.Model) else launch.serialised(link)

    # Classic TensorRT times its tactics as it builds, so it builds one engine at a time.
    jobs = {link: threads.submit(step, link) for link in links if IS_RTX or isinstance(link, ir.Node)}
    log.results("Building steps", list(jobs.values()))
    steps = [jobs[link].result() if link in jobs else step(link) for link in links]
    return chain.serialised([str(value.name) for value in model.graph.outputs], steps, channels_last)


def for_tensorrt(model: ir.Model) -> ir.Model:
    """Finishes the nodes that no kernel of ours has taken."""
    if any(map(is_marked, model.graph)):
        apply_rewrites(model, WITHOUT_KERNELS)
    widen_marked(model.graph)
    _widen_short_inputs(model.graph)
    expand_masks(model.graph)
    replace_nodes(model, _search_as_a_row)
    replace_nodes(model, _average_unlike_its_twin)
    RemoveUnusedNodesPass()(model)
    return model


def _widen_short_inputs(graph: ir.Graph) -> None:
    """Scans are stored in 16-bit integers, which TensorRT lacks. If they are only cast, 32 bits give the same."""
    for value in graph.inputs:
        is_short = value.dtype in (ir.DataType.INT16, ir.DataType.UINT16)
        if is_short and all(is_a(node, "Cast", "Shape") for node in value.consumers()):
            value.type = ir.TensorType(ir.DataType.INT32)


def _search_as_a_row(edit: Editor, node: ir.Node) -> ir.Value | None:
    """TensorRT finds the place of an extreme only in a tensor with at least two axes."""
    if not is_a(node, "ArgMax", "ArgMin") or len(length := shape_of(node.inputs[0])) != 1:
        return None
    row, shape = edit.node("Unsqueeze", [node.inputs[0], integers([0])], [1, *length]), shape_of(node.outputs[0])
    found = edit.node(node.op_type, [row], [1, *shape], **{**node.attributes, "axis": 1})
    found.dtype = ir.DataType.INT64
    return edit.node("Squeeze", [found, integers([0])], shape)


def _average_unlike_its_twin(edit: Editor, node: ir.Node) -> ir.Value | None:
    """TensorRT-RTX takes two averages for one if they differ only in whether they count the padding."""
    if not is_a(node, "AveragePool") or node.attributes.get_int("count_include_pad") or node.graph is None:
        return None
    source, shape, pads = node.inputs[0], shape_of(node.outputs[0]), node.attributes.get_ints("pads", [])
    twins = (each.attributes for each in node.graph if is_a(each, "AveragePool"))
    if not (source and source.dtype and any(pads)) or not any(
        each.get_int("count_include_pad") and each.get_ints("pads") == pads for each in twins
    ):
        return None
    sizes = edit.node("Shape", [source], [len(shape)])
    sizes.dtype = ir.DataType.INT64
    ones = edit.node("Expand", [np.ones((), source.dtype.numpy()), sizes], shape_of(source))
    settings = {**node.attributes, "count_include_pad": 1}
    return edit.node("Div", [edit.node("AveragePool", [each], shape, **settings) for each in (source, ones)], shape)


def load_step(data: bytes, runtime_cache: RuntimeCache, device: torch.device, each: Map = map) -> Step:
    """Loads a plan of any kind as one step. `each` maps over the steps of a chain, perhaps on threads."""
    if data.startswith(chain.MAGIC):
        return chain.Chain(data, partial(each, lambda step: load_step(step, runtime_cache, device)))
    if data.startswith(launch.VIEW_MAGIC):
        return view.ViewStep(data)
    if data.startswith(launch.OPERATOR_MAGIC):
        return _OPERATORS[operator.function_of(data)](data, device)
    return launch.Launch(data, device) if data.startswith(launch.MAGIC) else Context(data, runtime_cache)


def expand_masks(graph: ir.Graph) -> None:
    """Expands attention masks over queries and keys. TensorRT broadcasts them only over the batch and the heads."""
    for node in [node for node in graph if is_a(node, "Attention")]:
        query, key, _, mask = (*node.inputs, None)[:4]
        if query is None or key is None or mask is None:
            continue
        if shape_of(mask)[-2:] != (tokens := [shape_of(query)[-2], shape_of(key)[-2]]):
            edit = Editor(graph, node)
            sizes = edit.concat([_tokens(edit, query), _tokens(edit, key)], 0)
            node.replace_input_with(3, edit.node("Expand", [mask, sizes], [*shape_of(mask)[:-2], *tokens]))


def _tokens(edit: Editor, value: ir.Value) -> ir.Value:
    sizes = edit.node("Shape", [value], [1], start=-2, end=-1)
    sizes.dtype = ir.DataType.INT64
    return sizes
