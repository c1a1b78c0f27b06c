"""Kernels that take their sizes at run time, and the processes that compile them."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import onnx_ir as ir
import pytest
from torch import nn

from monai_trt.errors import BuildError, RunError
from monai_trt.graph.sizes import corners, known_factor, note_ranges
from monai_trt.kernels import triton_compiler, triton_pool
from monai_trt.kernels.convolution import resident, streamed, tiled
from monai_trt.kernels.neighbours import IDENTITY
from monai_trt.kernels.sizing import divisor
from tests.kernels.imitation import uncompiled
from tests.kernels.layers import case_of


def test_a_divisor_divides_every_number_below_2_to_the_31():
    rng = random.Random(0)
    for count in [1, 2, 3, 7, 2**16, 2**31 - 1, *(rng.randrange(1, 2 ** rng.randint(1, 31)) for _ in range(300))]:
        _, factor, shift = divisor("n", count).values()
        for n in (0, count - 1, count, 2**31 - 1, (2**31 - 1) // count * count - 1, rng.randrange(2**31)):
            assert (n + (n * factor >> 32)) % 2**32 >> shift == n // count


@pytest.mark.parametrize("family", [resident, streamed, tiled])
def test_a_kernels_code_is_the_same_at_other_sizes(family):
    with uncompiled():
        first, second = (
            case_of(nn.Conv3d(32, 32, 3, padding=1), shape).variants(family)[0].code()()
            for shape in ([1, 32, 96, 128, 64], [2, 32, 160, 72, 136])
        )
    assert first == second


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 16, 9, 9, 9), (), (), (), (1, 16, 9, 9, 1)],
        [(1, 16, 2048, 1024, 64), (), (), (), (1, 16, 2048, 1024, 64)],
    ],
    ids=["another addend", "too many elements"],
)
def test_a_launch_refuses_shapes_that_its_code_cannot_take(shapes):
    (variant, *_) = case_of(nn.Conv3d(16, 16, 3, padding=1), [1, 16, 8, 8, 8], last=IDENTITY).variants(tiled)
    with pytest.raises(RunError, match="cannot take the shapes"):
        variant.launch(shapes)


@pytest.mark.parametrize(
    ("formula", "sizes", "factor"),
    [
        ("4*(((s1 - 1)//4)) + 4", [4, 12, 20], 4),
        ("s1 + PythonMod(-s1, 16)", [16, 16, 32], 1),
        ("2*TruncToInt(1.5*ToFloat(s1))", [6, 26, 60], 2),
        ("u0", [], 1),
        ("s1.real", [], 1),
    ],
)
def test_a_formula_gives_its_corners_and_a_factor(formula, sizes, factor):
    x, y = (ir.val(name, ir.DataType.FLOAT, ir.Shape([size])) for name, size in (("x", "s1"), ("y", formula)))
    note_ranges(ir.Graph([x], [y], nodes=[ir.node("Any", [x], outputs=[y])]), ({"x": ((2,), (9,), (20,))},))
    assert corners(y) == [(size,) for size in sizes] and known_factor(y.shape[0]) == factor


@pytest.fixture
def variants():
    pytest.importorskip("triton")
    return case_of(nn.Conv2d(16, 16, 1), [8, 16, 64, 64]).variants(tiled)[:2]


def test_triton_compiles_in_other_processes_that_end_with_the_build(variants, monkeypatch):
    monkeypatch.setattr(triton_compiler, "_answer_here", lambda job: pytest.fail("it compiled here"))
    with triton_pool.workers.open(), ThreadPoolExecutor(2) as threads:
        assert all(code.cubin.startswith(b"\x7fELF") for code in threads.map(lambda each: each.code()(), variants))
        with pytest.raises(BuildError, match=r"could not compile missing.*AttributeError"):
            triton_compiler.compiled("convolution", "missing", {}, (), {}, 4, 1)()
        server, _ = triton_pool.workers._server
    with pytest.raises(ProcessLookupError):
        os.kill(server.pid, 0)


def test_without_workers_it_compiles_here(variants, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with triton_pool.workers.open():
        assert variants[0].code()().cubin.startswith(b"\x7fELF")
