"""Large unmasked attention in fp16. Triton compiles its kernel, which then runs without Triton."""

import math
from functools import cache

import onnx_ir as ir

from ....export.rewrites.editing import Editor, replace_nodes
from ....export.rewrites.matching import is_a, shape_of
from ....export.rewrites.own_kernels import ATTENTION_BLOCK, is_marked
from .nodes import Kernel, NoCompiler, add_kernel

_DTYPES = [ir.DataType.FLOAT16, ir.DataType.FLOAT16, ir.DataType.BFLOAT16]


def place(model: ir.Model) -> None:
    replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if not (is_marked(node) and is_a(node, "Attention") and node.outputs[0].dtype == ir.DataType.FLOAT16):
        return None
    given = list(filter(None, node.inputs))
    _, heads, queries, size = shape = shape_of(given[0])
    kernel = _kernel(heads, queries, shape_of(given[1])[2], size, node.attributes.get_float("scale", size**-0.5))
    result = edit.value(ir.DataType.FLOAT16, shape)
    add_kernel(edit, kernel, [edit.cast(*pair) for pair in zip(given, _DTYPES, strict=True)], [result])
    return edit.node("Identity", [result], shape)


@cache
def _kernel(heads: int, queries: int, keys: int, size: int, scale: float) -> Kernel:
    pointers = {"query": "*fp16", "key": "*fp16", "value": "*bf16", "result": "*fp16"}
    constants = {"scale": scale * math.log2(math.e), "queries": queries, "keys": keys, "size": size}
    constants["block"] = ATTENTION_BLOCK
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    try:
        import triton
        from triton.backends.compiler import GPUTarget

        from .attention_triton import attend

        source = triton.compiler.ASTSource(attend, pointers | dict.fromkeys(constants, "constexpr"), constants, aligned)
        built = triton.compile(source, GPUTarget("cuda", 90, 32))
        blocks, threads = (heads * queries // ATTENTION_BLOCK, 1), 32 * built.metadata.num_warps
        return Kernel(
            built.metadata.name, blocks, threads, built.metadata.shared, built.asm["cubin"], channels_last=False
        )
    except Exception as error:
        raise NoCompiler(f"Triton cannot be used ({type(error).__name__}: {error}).") from error
