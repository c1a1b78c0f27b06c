"""report.json: what was asked, what ran it, and how long that took."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import monai
import torch

from monai_trt import status
from monai_trt.maisi.job import Job
from monai_trt.version import VERSION


@dataclass
class Report:
    job: Job
    device: torch.device
    seconds: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    start: float = field(default_factory=time.perf_counter)

    @contextmanager
    def timed(self, stage: str, seconds: dict[str, float] | None = None) -> Iterator[None]:
        """Add the block's time to the run's total for `stage`, and note it in a sample's `seconds`."""
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        elapsed = time.perf_counter() - start
        self.seconds[stage] = self.seconds.get(stage, 0.0) + elapsed
        if seconds is not None:
            seconds[stage] = elapsed

    def content(self, networks: torch.nn.Module) -> dict[str, Any]:
        job = self.job
        used = {"size": job.labels.size, "spacing": job.labels.spacing, "steps": job.steps}
        return {
            "settings": asdict(job.settings) | used | asdict(job.tiling),
            "random_weights": job.settings.weights is None,
            "device": device_name(self.device),
            "versions": {"monai_trt": VERSION, "monai": monai.__version__, "torch": torch.__version__},
            "seconds": self.seconds | {"total": time.perf_counter() - self.start},
            "samples": self.samples,
            "networks": [asdict(record) for record in status(networks)],
        }


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
