"""Results as a Markdown table and as JSON."""

import json
import platform
from dataclasses import asdict
from pathlib import Path

import torch

from monai_trt.backends import choose_backend
from monai_trt.bench.measure import Result
from monai_trt.bench.workloads import Setting
from monai_trt.cache.key import library_versions

_COLUMNS = {
    "ms": ("ms", ".1f"),
    "spread_ms": ("spread", ".1f"),
    "speedup": ("x eager", ".2f"),
    "error": ("error", ".1e"),
    "peak_gb": ("peak GB", ".1f"),
    "cold_s": ("cold s", ".0f"),
    "warm_s": ("warm s", ".1f"),
    "guards_ms": ("guards ms", ".2f"),
    "export_host_gb": ("export GB", ".1f"),
}


def table(results: list[Result]) -> str:
    eager = {result.work: result.ms for result in results if result.runner == "eager"}
    rows = [["work", "runner", *(title for title, _ in _COLUMNS.values())]]
    for result in results:
        if result.ms is not None:
            values = asdict(result) | {"speedup": (eager.get(result.work) or 0) / result.ms or None}
            cells = [
                "" if values[name] is None else format(values[name], style) for name, (_, style) in _COLUMNS.items()
            ]
            rows.append([result.work, result.runner, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    notes = dict.fromkeys(f"{result.runner}: {result.reason}" for result in results if result.reason)
    return "\n".join([*lines, "", *notes])


def write_json(path: Path, results: list[Result], setting: Setting) -> None:
    machine = {"cpu": platform.processor() or platform.machine(), "threads": str(torch.get_num_threads())}
    environment = machine | library_versions() | choose_backend("auto", setting.device).environment()
    document = {"environment": environment, "quick": setting.quick, "results": list(map(asdict, results))}
    path.write_text(json.dumps(document, indent=2) + "\n")
