"""report.json: what was asked, what ran it, and how long that took."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import monai
import torch

from monai_trt import __version__, status
from monai_trt.maisi.job.tiling import image_tiling
from monai_trt.maisi.output.files import Record
from monai_trt.maisi.sampler import Sampler

_STAGES = ("load", "prepare", "denoise", "decode", "write")
_COUNTS = ("builds", "loads", "engine_calls", "fallback_calls")


def process_report(sampler: Sampler, seconds: dict[str, float], samples: list[Record]) -> dict[str, Any]:
    """One process's share. `seconds` is what it spent outside its samples."""
    totals = _added([dict.fromkeys(_STAGES, 0.0), seconds, *(sample["seconds"] for sample in samples)])
    networks = [asdict(record) for record in status(sampler.networks)]
    return {"device": device_name(sampler.device), "seconds": totals, "samples": samples, "networks": networks}


def whole_report(sampler: Sampler, run: dict[str, Any], processes: list[dict[str, Any]]) -> dict[str, Any]:
    """`run` holds the flags that are not the sampler's."""
    job, mask = sampler.job, sampler.masks.fetch(run["seed"]).result()
    used: dict[str, Any] = {"cache": job.cache, "weights": job.weights, "size": mask.size}
    used |= asdict(image_tiling(job.definition, job.settings, mask.size))
    if not job.settings.anatomy_size:
        used["spacing"] = mask.spacing
    seconds = [process["seconds"] for process in processes]
    samples = sorted((sample for process in processes for sample in process["samples"]), key=lambda s: s["seed"])
    return {
        "settings": run | asdict(job.settings) | used,
        "complete": len(samples) == run["samples"],
        "random_weights": sampler.networks.origin == "random",
        "toy_weights": sampler.networks.origin == "toy",
        "device": processes[0]["device"],
        "versions": {"monai_trt": __version__, "monai": monai.__version__, "torch": torch.__version__},
        "seconds": _added(seconds) | {"total": max(own["total"] for own in seconds)},
        "processes": [{"device": process["device"], "seconds": process["seconds"]} for process in processes],
        "samples": samples,
        "networks": _merged([record for process in processes for record in process["networks"]]),
    }


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _added(seconds: list[dict[str, float]]) -> dict[str, float]:
    total: Any = Counter()
    for own in seconds:
        total.update(own)
    return dict(total)


def _merged(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One record for each network, with the counts of all processes."""
    merged = []
    for name in dict.fromkeys(record["name"] for record in records):
        own = [record for record in records if record["name"] == name]
        busiest = max(own, key=lambda record: (record["fallback_calls"], record["engine_calls"]))
        errors = [record["error"] for record in own if record["error"] is not None]
        plans = list(dict.fromkeys(plan for record in own for plan in record["plans"]))
        counts = {count: sum(record[count] for record in own) for count in _COUNTS}
        merged.append(busiest | counts | {"error": max(errors, default=None), "plans": plans})
    return merged
