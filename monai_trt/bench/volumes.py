"""Whole MAISI volumes, in engines and as NVIDIA runs the networks: in PyTorch under autocast, in the same tiles."""

import gc
import math
import multiprocessing
import tempfile
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_trt import status
from monai_trt.bench.metering import MeteredSampler, Usage, noting_failure, warm_up
from monai_trt.bench.processes import Job, in_turns
from monai_trt.bench.runners import unsplit
from monai_trt.bench.seamless import DecoderErrors, Seamless, built, trials_of, with_slabs
from monai_trt.maisi import MaisiError, Sampler, generate
from monai_trt.maisi.diffusion.steps import Noise

Size = tuple[int, ...]


@dataclass
class Compiled:
    """PyTorch at its best: plain norms and convolutions, channels last and torch.compile, in the same tiles."""

    usage: Usage | None = None
    reason: str | None = None


@dataclass
class VolumeResult:
    """All measurements for one volume size. `reason` says why any are missing."""

    size: Size
    cold_s: float | None = None  # building and verifying; None if the cache held the plans
    cold_torch_gb: float | None = None
    warm_s: float | None = None  # loading them
    eager: Usage | None = None
    monai_trt: Usage | None = None  # with nothing being written
    speed_up: float | None = None
    difference_hu: float | None = None  # between the two images, as a root mean square
    pays_off_after: int | None = None  # volumes
    written: list[Usage] = field(default_factory=list)
    writing_adds: float | None = None  # to the time of those volumes, as a fraction
    compile: Compiled | None = None
    seamless: list[Seamless] = field(default_factory=list)
    decoder_errors: DecoderErrors | None = None
    reason: str | None = None


def parse_size(text: str) -> Size:
    """Returns three sizes from "256" or "512x512x768". Raises MaisiError for other text."""
    parts = text.lower().split("x")
    if len(parts) not in (1, 3) or not all(map(str.isdecimal, parts)):
        raise MaisiError(f"{text!r} is not a size like 256 or 512x512x768")
    return tuple(map(int, parts)) * (3 // len(parts))


def measure_volumes(
    sizes: Sequence[Size], samples: int, cache: Path, *, compiled: bool = False, **settings: Any
) -> Iterator[VolumeResult]:
    """One result a size. `compiled` adds PyTorch at its best, and `settings` go to the `Sampler`.

    Our engines for all sizes build side by side. Each run is then measured in a process that has the GPU to itself.
    """
    settings = {"model": "rflow", "random_weights": settings.get("model") != "demo", **settings}
    # A folder each, since builds that share one wait for its lock.
    runs = [settings | {"size": size, "cache": cache / size_name(size)} for size in dict.fromkeys(sizes)]
    for run in runs:
        Sampler(**run)  # refuses bad settings before any process starts
    # One by one, since a peer that waited for its turn would hold its CUDA graphs' memory.
    peers = in_turns([partial(_measure_compiled, run) for run in runs], 1) if compiled else ()
    best = [peer or Compiled(reason="its process died") for peer in peers] or [None] * len(runs)
    with _processes(len(runs)) as builders:
        cold = list(builders.map(_cold_start, runs))
    trials = [trial for run in runs for trial in trials_of(run)]
    with _processes(len(trials)) as builders:
        trials = list(builders.map(with_slabs, trials))  # all of them first, while the GPU's memory is free
        trials = list(builders.map(built, trials))

    own = [[trial for trial in trials if trial.run["size"] == run["size"]] for run in runs]
    for result, run, peer, seamless in zip(cold, runs, best, own, strict=True):
        jobs: list[Job] = [partial(_measure, result, run, samples), *(trial.measure for trial in seamless)]
        measured, *others = in_turns(jobs, len(jobs))
        result = replace(measured or VolumeResult(result.size, reason="its process died"), compile=peer)
        for trial, other in zip(seamless, others, strict=True):
            _enter(result, other or replace(trial.result, reason="its process died"))
        yield result


def _processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _enter(result: VolumeResult, measured: Seamless | DecoderErrors) -> None:
    if isinstance(measured, DecoderErrors):
        result.decoder_errors = measured
        return
    result.seamless.append(measured)
    if measured.usage and result.eager:
        measured.speed_up = result.eager.seconds / measured.usage.seconds
    if measured.usage and result.monai_trt:
        measured.decode_share = measured.usage.decode_s / result.monai_trt.decode_s


class _MarkingSteps(MeteredSampler):
    """Marks each step, or torch's CUDA graphs would free the ControlNet's result when the UNet is called."""

    def _denoise(self, scene: Any, noise: Noise, steps: int) -> torch.Tensor:
        def predict(latent: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            return scene.predict(latent, timesteps)

        return super()._denoise(replace(scene, predict=predict), noise, steps)


def _measure_compiled(run: dict[str, Any]) -> Generator[Any, None, None]:
    result, sampler = Compiled(), _MarkingSteps(**run, eager=True)
    torch.backends.cudnn.benchmark = True
    with noting_failure(result):
        networks = unsplit(sampler.networks).to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        for network in filter(None, (networks.controlnet, networks.diffusion_unet)):
            network.compile(mode="reduce-overhead", dynamic=False)
        networks.autoencoder.decoder.compile(dynamic=False)  # whose few, long kernels gain nothing from a graph
        warm_up(sampler)
    yield
    if result.reason is None:
        with noting_failure(result):
            result.usage = sampler.warm_sample()[1]
    yield result


def _cold_start(run: dict[str, Any]) -> VolumeResult:
    result, sampler = VolumeResult(run["size"]), Sampler(**run)
    with noting_failure(result):
        seconds = warm_up(sampler)
        if any(record.builds for record in status(sampler.networks)):
            result.cold_s = seconds
            result.cold_torch_gb = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else None
    return result


def _measure(result: VolumeResult, run: dict[str, Any], samples: int) -> Generator[Any, None, None]:
    yield  # before CUDA starts, so that a process that waits holds no GPU memory
    if result.reason is None:
        with noting_failure(result):
            baseline = _measure_eager(result, run)
            gc.collect()
            torch.cuda.empty_cache()
            _measure_engines(result, run, samples, baseline)
    yield result


def _measure_eager(result: VolumeResult, run: dict[str, Any]) -> np.ndarray:
    sampler = MeteredSampler(**run, eager=True)
    warm_up(sampler)
    image = sampler.sample(1).image
    (result.eager,) = sampler.usages
    return image


def _measure_engines(result: VolumeResult, run: dict[str, Any], samples: int, baseline: np.ndarray) -> None:
    sampler = MeteredSampler(**run)
    result.warm_s = warm_up(sampler)
    volume, ours = sampler.warm_sample()
    result.monai_trt = ours
    if result.eager:
        result.difference_hu = float(np.sqrt(np.square(volume.image - baseline).mean()))
        result.speed_up = result.eager.seconds / ours.seconds
        if result.cold_s and result.speed_up > 1:
            result.pays_off_after = math.ceil(result.cold_s / (result.eager.seconds - ours.seconds))
    del volume

    if samples:
        with tempfile.TemporaryDirectory() as output:
            report: Any = generate(sampler, output, samples=samples)
        for usage, record in zip(sampler.usages, report["samples"], strict=True):
            usage.write_s = record["seconds"]["write"]
        seconds, result.written = report["seconds"], sampler.usages
        result.writing_adds = (seconds["total"] - seconds["load"] - seconds["prepare"]) / (samples * ours.seconds) - 1


def size_name(size: Sequence[int]) -> str:
    """Returns a size as text, such as "512x512x768"."""
    return "x".join(map(str, size))
