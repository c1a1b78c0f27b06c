"""How long a user waits: for a first call with empty caches, and for scans that each have a size of their own."""

import copy
import itertools
import logging
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from monai_trt import status, uncompile
from monai_trt.bench.measure import caches_in, seconds_of, times_of
from monai_trt.bench.metering import noting_failure
from monai_trt.bench.processes import in_turns
from monai_trt.bench.report import markdown
from monai_trt.bench.runners import ours, under_autocast
from monai_trt.bench.volumes import Size, size_name
from monai_trt.bench.workloads import Setting, Workload, make_workload
from monai_trt.maisi import Sampler, generate

VOLUME = "volume"  # the name of MAISI's first volume among the first calls
# The lengths of a scan's axes that each workload's network takes, and those for a small run.
LENGTHS = {
    "segresnet": (range(104, 177, 8), range(16, 41, 8)),
    "nnunet": (range(96, 225, 32), range(64, 129, 32)),
    "densenet": (range(64, 129), range(32, 49)),
}
_SCANS, _FEW_SCANS = 20, 4


@dataclass
class FirstCall:
    """The time to one workload's first result. `reason` says why there is none."""

    work: str
    seconds: float | None = None
    reason: str | None = None


@dataclass
class WarmCall:
    """The median times of a call at one size."""

    size: Size
    ms: float  # with the plans that the scans have left
    own_ms: float  # with a plan for that size alone


@dataclass
class ManySizes:
    """One network on scans of different sizes, with default options. `reason` says why figures are missing."""

    work: str
    scans: int = 0
    builds: int | None = None
    seconds: float | None = None  # of one call for each scan, builds included
    warm: list[WarmCall] = field(default_factory=list)
    reason: str | None = None


Measured = TypeVar("Measured", FirstCall, ManySizes)


def measure_first_call(name: str, setting: Setting) -> FirstCall:
    """Times the first call of a workload, or for `VOLUME` a `generate` of one volume, in a new process."""
    return _in_a_new_process(_first_volume if name == VOLUME else _first_call, FirstCall(name), setting)


def measure_sizes(name: str, setting: Setting) -> ManySizes:
    """Runs one of the workloads in `LENGTHS` on scans of different sizes, in a new process."""
    return _in_a_new_process(_many_sizes, ManySizes(name), setting)


def _in_a_new_process(
    measure: Callable[[Measured, Setting, Path], None], result: Measured, setting: Setting
) -> Measured:
    with tempfile.TemporaryDirectory() as folder, _environment(caches_in(Path(folder))):
        (measured,) = in_turns([partial(_job, measure, result, setting, Path(folder))], 1)
    logging.getLogger("monai_trt").info(f"{result.work}: {(measured and measured.seconds) or math.nan:.1f} s")
    return measured or replace(result, reason="its process died")


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """The process must start with them, since an import may start CUDA, which reads its variable only then."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _job(measure: Callable[..., None], result: Any, setting: Setting, folder: Path) -> Generator[Any, None, None]:
    yield
    with noting_failure(result), torch.no_grad():
        measure(result, setting, folder)
    yield result


def _first_call(result: FirstCall, setting: Setting, folder: Path) -> None:
    work = make_workload(result.work, setting)
    seconds = seconds_of(lambda: ours(work, folder)(), setting)
    _require_engines(work.network)
    result.seconds = seconds


def _first_volume(result: FirstCall, setting: Setting, folder: Path) -> None:
    started, size = time.perf_counter(), None if setting.quick else (64 if setting.small else 256,) * 3
    sampler = Sampler(model=setting.maisi, random_weights=not setting.quick, size=size, seamless=True)
    generate(sampler, folder / "volumes")
    _require_engines(sampler.networks)
    result.seconds = time.perf_counter() - started


def _many_sizes(result: ManySizes, setting: Setting, folder: Path) -> None:
    work = make_workload(result.work, setting)
    every_size = list(itertools.product(LENGTHS[result.work][setting.small], repeat=3))
    sizes = random.Random(0).sample(every_size, _FEW_SCANS if setting.quick else _SCANS)

    def at(size: Size) -> Workload:
        return replace(work, inputs={"x": setting.noise(1, work.inputs["x"].shape[1], *size)})

    ours(work, folder / "plans")
    seconds = sum(seconds_of(under_autocast(work.network, at(size)), setting) for size in sizes)
    _require_engines(work.network)
    result.scans, result.builds, result.seconds = len(sizes), status(work.network)[0].builds, seconds
    later = sorted(sizes[len(sizes) // 2 :], key=math.prod)  # since an early one may have a plan of its own
    for size in dict.fromkeys([later[0], later[len(later) // 2], later[-1]]):
        scan, twin = at(size), uncompile(copy.deepcopy(work.network))
        runs = under_autocast(work.network, scan), ours(replace(scan, network=twin), folder / size_name(size))
        for run in runs * 3:
            run()
        result.warm.append(WarmCall(size, *(1000 * statistics.median(times_of(run, setting)) for run in runs)))
        _require_engines(work.network, twin)


def _require_engines(*networks: nn.Module) -> None:
    for record in (record for network in networks for record in status(network)):
        if record.fallback_calls or not record.engine_calls:
            raise RuntimeError(f"not all calls ran in engines: {record}")


def first_call_table(results: Sequence[FirstCall]) -> str:
    """Returns the first calls as Markdown. The geometric mean below it leaves out MAISI's volume."""
    rows = [[result.work, f"{result.seconds:.1f}"] for result in results if result.seconds]
    notes = [f"{result.work}: {result.reason}" for result in results if result.reason]
    if seconds := [result.seconds for result in results if result.seconds and result.work != VOLUME]:
        notes.append(f"A first call takes {statistics.geometric_mean(seconds):.1f} s, as a geometric mean")
    return "\n".join([markdown([["first call", "s"], *rows]), "", *notes])


def sizes_table(results: Sequence[ManySizes]) -> str:
    """Returns the results for many sizes as Markdown, with a row for each warm call."""
    rows = [["work", "scans", "builds", "all scans s", "size", "warm ms", "own plan ms", "ratio"]]
    for result in results:
        whole = [result.work, str(result.scans), str(result.builds), f"{result.seconds or 0:.1f}"]
        for call in result.warm:
            figures = (f"{value:.2f}" for value in (call.ms, call.own_ms, call.ms / call.own_ms))
            rows.append([*whole, size_name(call.size), *figures])
            whole = [""] * len(whole)
    return "\n".join([markdown(rows), "", *(f"{result.work}: {result.reason}" for result in results if result.reason)])
