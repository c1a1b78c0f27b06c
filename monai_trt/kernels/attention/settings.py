"""What the attention kernels are compiled for, and how they are launched."""

import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from monai_trt.kernels import nvrtc, triton_compiler
from monai_trt.kernels.attention.geometry import MOST_VALUES, HeadGeometry, Packing
from monai_trt.kernels.gpu import multiprocessors
from monai_trt.kernels.hopper import wgmma
from monai_trt.kernels.nodes import CHUNK, Kernel
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, Stored, require

_LEAST_SIDE = 16  # of a tile in a product
_SHIFTED_BYTES = 4 * 16 * (9 * 130 + 1)  # the buffers of shifted.cu, with their barriers


def tile_for(count: int) -> int:
    """Returns the smallest side of a tile that holds so many."""
    return max(_LEAST_SIDE, 1 << (count - 1).bit_length())


@dataclass(frozen=True)
class Tiles(Stored):
    """How a kernel shares out its work."""

    rows: int  # queries of a block
    step: int  # keys at a time
    warps: int
    stages: int


@dataclass(frozen=True)
class ShiftedSettings(Sizing):
    """The settings of `attend`, for many keys and small heads in fp16, with no bias."""

    size: int
    tiles: Tiles
    polynomials: int = 0  # of each 8 exponentials

    def launch(self, shapes: Shapes) -> Launch:
        query, key, value = shapes
        require(query[:2] == key[:2] and key == value and 0 < key[2] * self.size < MOST_VALUES, shapes)
        sizes = {"queries": query[2], "keys": key[2]}
        return Launch((-(-query[2] // self.tiles.rows), query[1]), 32 * self.tiles.warps, sizes, [query])

    def kernel(self, scale: float) -> Kernel:
        """Returns the kernel for scores that are multiplied by `scale`."""
        arguments = {"query": "*fp16", "key": "*fp16", "value": "*bf16", "result": "*fp16"}
        arguments |= {"no_weights": "*fp16", "scale": "fp32"}
        constants = {"size": self.size, "polynomials": self.polynomials}
        code = _compiled("attend", arguments, ("queries", "keys"), constants, self.tiles)
        return Kernel("attend", self, code, slopes=(scale * math.log2(math.e),), channels_last=False)


@dataclass(frozen=True)
class HopperSettings(Sizing):
    """The settings of shifted.cu, which does the work of `attend` for heads of 32, in any packing."""

    geometry: HeadGeometry

    def launch(self, shapes: Shapes) -> Launch:
        _, queries, keys, result = self.geometry.sizes(shapes)
        return Launch((-(-queries // 256), self.geometry.groups), 640, _sizes(self.geometry, queries, keys), [result])

    def kernel(self, scale: float) -> Kernel:
        """Returns the kernel for scores that are multiplied by `scale`."""
        macros = wgmma("score", 64, in_registers=True) | wgmma("mix", 40, '"bf16"', in_registers=True, by_rows=True)
        sources, sizes = ["hopper", "attention/shifted"], tuple(_sizes(self.geometry, 1, 1))
        code = nvrtc.compiled(sources, ir.DataType.FLOAT16, macros, sizes, _SHIFTED_BYTES)
        return Kernel("shifted", self, code, slopes=(scale * math.log2(math.e),), channels_last=False)


@dataclass(frozen=True)
class ShortSettings(Sizing):
    """The settings of short.cu, for a fixed small number of keys with no bias."""

    geometry: HeadGeometry
    keys: int
    dtype: ir.DataType

    def launch(self, shapes: Shapes) -> Launch:
        samples, queries, keys, result = self.geometry.sizes(shapes)
        require(keys == self.keys or not samples, shapes)
        filling = -(-3 * multiprocessors() // max(samples * self.geometry.heads, 1))
        blocks = min(-(-queries // 64), filling), self.geometry.groups
        return Launch(blocks, 128, _sizes(self.geometry, queries, keys), [result])

    def kernel(self, scale: float) -> Kernel:
        """Returns the kernel for scores that are multiplied by `scale`."""
        size, keys = self.geometry.size, self.keys + -self.keys % _LEAST_SIDE
        shared_bytes = 2 * 128 * (keys + 64)
        macros = {"width": size, "keys": keys, "blocks": 3 if keys <= 208 else 2}
        products = wgmma("score", keys // 2) | wgmma("mix", size, in_registers=True, by_rows=True)
        sizes = tuple(_sizes(self.geometry, 1, 1))
        code = nvrtc.compiled(["hopper", "attention/short"], self.dtype, macros | products, sizes, shared_bytes)
        return Kernel("short_attention", self, code, slopes=(scale * math.log2(math.e),), channels_last=False)


@dataclass(frozen=True)
class FlashSettings(Sizing):
    """The settings of `flash`. It takes queries, keys, values, an addend, a table, its slices, distances and marks.

    The marks tell for each key which distances count. Without them there are two axes, and a step is a line of keys.
    """

    geometry: HeadGeometry
    half: str
    tiles: Tiles
    tail: int  # at least the keys that no whole step covers
    is_causal: bool = False
    addend: str = ""  # its type
    repeats: int = 1
    by_query: bool = False
    alignment: int = 1  # divides the number of keys
    table: str = ""  # its type
    distances: int = 0  # of a query
    has_marks: bool = False

    def launch(self, shapes: Shapes) -> Launch:
        geometry, (*_, addend, table, slices, distances, marks) = self.geometry, shapes
        samples, queries, keys, result = geometry.sizes(shapes[:3])
        count, rest = divmod(math.prod(addend), max(queries**self.by_query * keys, 1)) if addend else (1, 0)
        fits = (
            keys % self.tiles.step <= self.tail
            and not (rest or keys % self.alignment)
            and (count > 0 or not samples * queries)
            and (not table or (table[1] in (1, queries) and table[2] == keys + -keys % CHUNK))
            and (not distances or math.prod(distances) == samples * geometry.heads * queries * self.distances)
            and (not distances or (marks[0] == keys if marks else keys <= self.tiles.step * self.distances // 2))
        )
        require(fits, shapes)
        sizes = self._sizes(queries, keys, count, slices[0] if slices else 1, table[1] if table else 1)
        return Launch((-(-queries // self.tiles.rows), geometry.groups), 32 * self.tiles.warps, sizes, [result])

    def _sizes(self, queries: int, keys: int, count: int, period: int, table_rows: int) -> dict[str, int]:
        sizes = _sizes(self.geometry, queries, keys)
        return sizes | {"repeats": self.repeats, "addends": count, "period": period, "table_rows": table_rows}

    def kernel(self, scale: float, gives_zeros: bool) -> Kernel:
        """Returns the kernel for products that are multiplied by `scale`."""
        half, size = f"*{self.half}", self.geometry.size
        arguments = dict.fromkeys(("query", "key", "value"), half)
        arguments |= {"addend": f"*{self.addend or 'fp16'}", "table": f"*{self.table or 'fp16'}", "slices": "*i32"}
        arguments |= dict.fromkeys(("distances", "marks", "result", "no_weights"), half)
        arguments |= {"scale": "fp32", "empty_total": "fp32"}
        main = tile_for(size) if size <= _LEAST_SIDE or 4 * size > 3 * tile_for(size) else tile_for(size) // 2
        constants = {"size": size, "main": main, "extra": tile_for(size - main) if size > main else 0}
        constants |= {name: getattr(self, name) for name in ("tail", "is_causal", "by_query", "alignment", "has_marks")}
        constants |= {"has_addend": bool(self.addend), "has_table": bool(self.table)}
        constants |= {"is_wide": not {self.addend, self.table} <= {"", "fp16"}}
        constants |= {"distances": self.distances, "marks": tile_for(self.distances)}
        code = _compiled("flash", arguments, tuple(self._sizes(1, 1, 1, 1, 1)), constants, self.tiles)
        return Kernel("flash", self, code, slopes=(scale, float(gives_zeros)), channels_last=False)


@dataclass(frozen=True)
class DistanceSettings(Sizing):
    """The settings of `measure`, which takes queries and the vectors of all axes' lines, and gives their products."""

    geometry: HeadGeometry  # of which only the queries' part counts
    half: str
    lines: tuple[int, ...]  # of each axis of the queries' grid
    steps: tuple[int, ...]  # tokens from one line to the next
    columns: int  # of the result, for each axis
    tiles: Tiles = Tiles(64, 0, 4, 1)

    def launch(self, shapes: Shapes) -> Launch:
        geometry, length = self.geometry, shapes[0][0]
        queries = geometry.tokens(geometry.query, shapes[0], length * geometry.groups // geometry.heads)
        require(not any(queries % (lines * step) for lines, step in zip(self.lines, self.steps, strict=True)), shapes)
        blocks = -(-geometry.groups * queries // min(self.lines) // self.tiles.rows), sum(self.lines)
        result = length, geometry.groups * queries, len(self.lines) * self.columns
        return Launch(blocks, 32 * self.tiles.warps, self._sizes(queries), [result])

    def _sizes(self, queries: int) -> dict[str, int]:
        geometry = self.geometry
        sizes = {"heads": geometry.heads, "groups": geometry.groups, "queries": queries}
        for name, values in {"lines": self.lines, "step": self.steps}.items():
            sizes |= {f"{name}_{axis}": (*values, 1, 1)[axis] for axis in range(3)}
        return sizes | _strides("query", geometry, geometry.query, queries)

    def kernel(self, factor: float) -> Kernel:
        """Returns the kernel for products that are multiplied by `factor`."""
        arguments = dict.fromkeys(("query", "vectors", "result", "no_weights"), f"*{self.half}") | {"factor": "fp32"}
        size = self.geometry.size
        constants = {"size": size, "main": tile_for(size), "columns": self.columns, "axes": len(self.lines)}
        code = _compiled("measure", arguments, tuple(self._sizes(1)), constants, self.tiles)
        return Kernel("measure", self, code, slopes=(factor,), channels_last=False)


def _sizes(geometry: HeadGeometry, queries: int, keys: int) -> dict[str, int]:
    sizes = {"heads": geometry.heads, "queries": queries, "keys": keys}
    for name, tokens in {"query": queries, "key": keys, "value": keys, "result": queries}.items():
        sizes |= _strides(name, geometry, getattr(geometry, name), tokens)
    return sizes


def _strides(name: str, geometry: HeadGeometry, packing: Packing, tokens: int) -> dict[str, int]:
    """In units of 16 bytes, which tells the compiler that it can load so many at once."""
    values = packing.first, *geometry.strides(packing, tokens)
    parts = zip(("first", "sample", "head", "token"), values, strict=True)
    return {f"{name}_{part}": value // CHUNK for part, value in parts}


def _compiled(
    function: str, arguments: dict[str, str], sizes: tuple[str, ...], own: dict[str, Any], tiles: Tiles
) -> Any:
    constants = own | {"rows": tiles.rows, "step": tiles.step}
    return triton_compiler.compiled("attention", function, arguments, sizes, constants, tiles.warps, tiles.stages)
