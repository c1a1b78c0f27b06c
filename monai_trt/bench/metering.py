"""The time and memory that one MAISI volume takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from monai_trt import status
from monai_trt.bench.measure import resident_gb
from monai_trt.maisi import Sampler, Volume
from monai_trt.maisi.job.slabs import Slabs


@dataclass
class Usage:
    """What one volume took."""

    denoise_s: float = 0.0
    decode_s: float = 0.0
    write_s: float | None = None  # in the background
    torch_gb: float | None = None  # the most that torch's tensors held
    device_gb: float | None = None  # the most in use on the whole GPU
    host_gb: float | None = None  # resident at its end

    @property
    def seconds(self) -> float:
        """The time of denoising and decoding."""
        return self.denoise_s + self.decode_s


def warm_up(sampler: Sampler) -> float:
    """Builds or loads the sampler's engines, and returns the seconds that this took."""
    sampler.check([0])
    started = time.perf_counter()
    sampler.warm_up(0)
    return time.perf_counter() - started


class MeteredSampler(Sampler):
    """A sampler that adds each volume's time and memory to `usages`."""

    def __init__(self, slabs: Slabs | None = None, **settings: Any) -> None:
        """`slabs` replace those that the free memory would lead to."""
        super().__init__(**settings)
        self._slabs = {settings["size"]: slabs} if slabs else {}
        self.usages: list[Usage] = []

    def sample(self, seed: int = 0) -> Volume:
        usage = Usage()
        with _gpu_peaks(usage, self.device):
            volume = super().sample(seed)
        usage.denoise_s, usage.decode_s = (volume.record["seconds"][stage] for stage in ("denoise", "decode"))
        usage.host_gb = resident_gb()
        self.usages.append(usage)
        return volume

    def warm_sample(self) -> tuple[Volume, Usage]:
        """Samples seeds 0 and 1, since the first fills the allocators, and returns the second. It empties `usages`."""
        self.sample(0)
        volume, usage = self.sample(1), self.usages[-1]
        self.usages = []
        if any(record.fallback_calls or not record.engine_calls for record in status(self.networks)):
            raise RuntimeError(f"not all networks ran in engines: {status(self.networks)}")
        return volume, usage


@contextmanager
def _gpu_peaks(usage: Usage, device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return

    def outside_torch() -> int:
        free, total = torch.cuda.mem_get_info(device)
        return total - free - torch.cuda.memory_reserved(device)

    # The driver keeps no peak, and polling it would disturb the timing. Only torch's part varies within a volume.
    torch.cuda.reset_peak_memory_stats(device)
    before = outside_torch()
    yield
    usage.torch_gb = torch.cuda.max_memory_allocated(device) / 1e9
    usage.device_gb = (torch.cuda.max_memory_reserved(device) + max(before, outside_torch())) / 1e9


@contextmanager
def noting_failure(result: Any) -> Iterator[None]:
    """Catches any error of the block, and stores it as `result.reason`."""
    try:
        yield
    except Exception as error:  # one run's failure is a result, and must not cost the others theirs
        result.reason = f"{type(error).__name__}: {str(error)[:1000]}"
