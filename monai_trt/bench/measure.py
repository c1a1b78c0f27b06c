"""Times, errors and memory of one workload. These functions run in processes of their own."""

import copy
import mmap
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_trt import load, status
from monai_trt.bench.limit import Counting, Product, limit_of
from monai_trt.bench.runners import IN_PYTORCH, RUNNERS, Run, Unavailable, ours, unsplit
from monai_trt.bench.workloads import Setting, Workload, make_workload
from monai_trt.diagnostics.measuring import bare_engine, layer_times, relative_error, unit_seconds, without_tf32
from monai_trt.reporting import Announcement
from monai_trt.torch_internals import tree_leaves, tree_map_only

_SECONDS, _LEAST_CALLS = 0.7, 5
_SWITCHES = 8
_COLOURS = re.compile(r"\x1b\[[\d;]*m")  # which torch's exporter puts into its errors


@dataclass
class Result:
    """The measurements of one runner on one workload. `reason` says why any are missing."""

    work: str
    runner: str
    ms: float | None = None  # the median
    spread_ms: float | None = None  # between the quartiles
    share_of_limit: float | None = None  # the least time that the GPU allows, over `ms`
    bound: str | None = None  # what sets most of that limit
    error: float | None = None  # the largest relative L2 error of an output, against fp32
    peak_gb: float | None = None  # what a call takes from torch's GPU allocator
    cold_s: float | None = None
    warm_s: float | None = None
    guards_ms: float | None = None
    loaded_guards_ms: float | None = None  # of a call through `load`
    export_host_gb: float | None = None
    refit_s: float | None = None  # to the first result with new weights, in a new process
    next_refit_s: float | None = None  # with further weights, in that process
    refitted_ms: float | None = None
    switch_ms: float | None = None  # what going back to loaded weights adds to a call
    reason: str | None = None
    layers: list[tuple[str, float]] | None = None  # with their milliseconds


@torch.no_grad()
def compare_runners(name: str, runners: Sequence[str], setting: Setting, folder: Path) -> Generator[Any, None, None]:
    """A `Job` that prepares the runners on one workload, and then yields their results."""
    os.environ.update(caches_in(folder))
    work = make_workload(name, setting)
    results = [Result(name, runner) for runner in runners]
    torch.backends.cudnn.benchmark = set(runners) <= set(IN_PYTORCH)
    runs = [_attempt(result, _prepare, result, work, setting, folder) for result in results]
    yield
    reference, products = _reference(work)
    for result in results:
        if run := runs.pop(0):
            _attempt(result, _measure, result, run, reference, setting)
    if setting.device.type == "cuda":
        limit = limit_of(products, *unit_seconds(setting.device))
        for result in results:
            result.share_of_limit, result.bound = result.ms and 1000 * limit.seconds / result.ms, limit.bound
    yield results


@torch.no_grad()
def warm_start(name: str, setting: Setting, folder: Path) -> Generator[Any, None, None]:
    """A `Job` that times a start with the plan on disk, the guards and the layers."""
    work = make_workload(name, setting)
    yield
    seconds = seconds_of(lambda: ours(work, folder)(), setting)
    if any(record.builds or not record.engine_calls for record in status(work.network)):
        raise RuntimeError(f"The warm start of {name} did not load a plan: {status(work.network)}")
    with torch.autocast("cuda", enabled=setting.device.type == "cuda"):
        bare, loaded = bare_engine(work.network, work.inputs), load(status(work.network)[0].plans[0])
        guards = [1000 * _extra_seconds(partial(each, **work.inputs), bare, setting) for each in (work.network, loaded)]
        layers = layer_times(work.network, work.inputs) if setting.profile else None
    yield {"warm_s": seconds, "guards_ms": guards[0], "loaded_guards_ms": guards[1], "layers": layers}


def caches_in(folder: Path) -> dict[str, str]:
    """The environment variables that move all caches into `folder`, so that a cold start finds nothing."""
    names = {"XDG_CACHE_HOME": "cache", "TRITON_CACHE_DIR": "triton", "CUDA_CACHE_PATH": "cuda"}
    return {variable: str(folder / name) for variable, name in names.items()}


def _extra_seconds(slower: Run, faster: Run, setting: Setting) -> float:
    """Returns how much longer `slower` takes. The two take turns, so a drifting clock rate affects both alike."""
    differences: list[float] = []
    deadline = time.perf_counter() + 2 * _SECONDS
    while len(differences) < 2 * _LEAST_CALLS or time.perf_counter() < deadline:
        differences.append(seconds_of(slower, setting) - seconds_of(faster, setting))
    return statistics.median(differences)


def _attempt(result: Result, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:  # one peer's failure is a result, and must not cost the others theirs
        kind = "" if isinstance(error, Unavailable) else f"{type(error).__name__}: "
        result.reason = kind + _COLOURS.sub("", str(error)).strip().partition("\n")[0][:300]
        return None
    finally:
        torch.cuda.empty_cache()


def _prepare(result: Result, work: Workload, setting: Setting, folder: Path) -> Run:
    own = replace(work, network=copy.deepcopy(work.network).eval())  # a copied einops layer is in training mode
    started = time.perf_counter()
    run = (
        ours(own, folder, _ExportMemory(result))
        if result.runner == "monai_trt"
        else RUNNERS[result.runner](own, folder)
    )
    if result.runner not in ("eager", "eager_last"):  # it has nothing to prepare, and takes much memory while others do
        seconds_of(run, setting)
        result.cold_s = time.perf_counter() - started
    return run


def resident_gb() -> float | None:
    """Returns this process's resident memory, or None on another system than Linux."""
    if sys.platform != "linux":
        return None
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e9


class _ExportMemory:
    """A logger that notes the process's peak memory between the messages that begin an export and a build."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def info(self, message: str) -> None:
        stage = message.stage if isinstance(message, Announcement) else None
        if stage in ("export", "refit"):
            self._resident = resident_gb()
        elif stage == "build" and self._result.export_host_gb is None and self._resident:
            from resource import RUSAGE_SELF, getrusage  # which Windows lacks

            self._result.export_host_gb = getrusage(RUSAGE_SELF).ru_maxrss * 1024 / 1e9 - self._resident

    def warning(self, message: str) -> None:
        self._result.reason = message


def _reference(work: Workload) -> tuple[list[torch.Tensor], list[Product]]:
    inputs = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, work.inputs)
    autotuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    with without_tf32(), Counting(replace(work, inputs=inputs)) as counting:
        reference = tree_leaves(unsplit(work.network)(**inputs))
    torch.backends.cudnn.benchmark = autotuning
    return reference, counting.products


def _measure(result: Result, run: Run, reference: list[torch.Tensor], setting: Setting) -> None:
    for _ in range(2):
        run()
    errors = [relative_error(got.float(), wanted) for got, wanted in zip(tree_leaves(run()), reference, strict=True)]
    result.error = float(torch.tensor(errors).max())  # which, unlike Python's max, keeps a NaN
    on_gpu = setting.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    low, median, high = statistics.quantiles(times_of(run, setting))
    result.ms, result.spread_ms = 1000 * median, 1000 * (high - low)
    if on_gpu and result.runner not in ("compile_graphs", "compile_last"):  # whose memory sits in a pool of its own
        result.peak_gb = (torch.cuda.max_memory_allocated() - resident) / 1e9


def times_of(run: Run, setting: Setting) -> list[float]:
    """Returns the seconds of repeated runs: at least five, and at least 0.7 s in all."""
    times: list[float] = []
    while len(times) < _LEAST_CALLS or sum(times) < _SECONDS:
        times.append(seconds_of(run, setting))
    return times


def seconds_of(run: Run, setting: Setting) -> float:
    """Returns the seconds of one run, including its work on the GPU."""
    wait = torch.cuda.synchronize if setting.device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - started


@torch.no_grad()
def refits(name: str, setting: Setting, folder: Path) -> Generator[Any, None, None]:
    """A `Job` that times new weights for a kept graph, side by side with other workloads as cold starts are."""
    os.environ.update(caches_in(folder))
    work = make_workload(name, setting)
    network, timed = work.network, partial(seconds_of, setting=setting)
    first, second = folds = [_trained_on(network, seed) for seed in (1, 2)]
    network.load_state_dict(first)
    refit_s = timed(lambda: ours(work, folder)())
    run = ours(work, folder)
    network.load_state_dict(second)
    next_refit_s = timed(run)
    if any(record.refits != len(folds) for record in status(network)):
        raise RuntimeError(f"New weights for {name} were not refitted: {status(network)}")
    yield
    warm = statistics.median(times_of(run, setting))
    switches = []
    for fold in islice(cycle(folds), _SWITCHES):
        network.load_state_dict(fold)
        switches.append(timed(run) - warm)
    milliseconds = {"refitted_ms": 1000 * warm, "switch_ms": 1000 * statistics.median(switches)}
    yield {"refit_s": refit_s, "next_refit_s": next_refit_s, **milliseconds}


def _trained_on(network: nn.Module, seed: int) -> dict[str, torch.Tensor]:
    """Returns the network's state, with each parameter's values changed by a few percent."""
    torch.manual_seed(seed)
    changed = {name: each * (1 + 0.03 * torch.randn_like(each)) for name, each in network.named_parameters()}
    return {name: each.clone() for name, each in network.state_dict().items()} | changed
