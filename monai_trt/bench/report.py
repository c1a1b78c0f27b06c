"""Results as Markdown tables and as JSON."""

import json
import platform
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

import torch

from monai_trt.bench.measure import Result
from monai_trt.bench.runners import IN_PYTORCH
from monai_trt.bench.volumes import VolumeResult, size_name
from monai_trt.bench.workloads import Setting
from monai_trt.diagnostics.machine import environment as machine_environment

_COLUMNS = {
    "ms": ("ms", ".1f"),
    "spread_ms": ("spread", ".1f"),
    "speedup": ("x eager", ".2f"),
    "share_of_limit": ("of limit", ".0%"),
    "bound": ("bound by", "s"),
    "error": ("error", ".1e"),
    "peak_gb": ("peak GB", ".1f"),
    "cold_s": ("cold s", ".0f"),
    "warm_s": ("warm s", ".1f"),
    "guards_ms": ("guards ms", ".2f"),
    "loaded_guards_ms": ("with load", ".2f"),
    "export_host_gb": ("export GB", ".1f"),
}
_NEW_WEIGHTS = {
    "cold_s": ("cold s", ".1f"),
    "refit_s": ("refit s", ".1f"),
    "next_refit_s": ("next refit s", ".1f"),
    "ms": ("ms after a build", ".2f"),
    "refitted_ms": ("ms after a refit", ".2f"),
    "switch_ms": ("switch ms", ".0f"),
}
_VOLUME_FIGURES = {
    "speed_up": "{:.1f} times as fast",
    "decode_share": "decodes in {:.2f} of our time in tiles",
    "slabs": "slabs: {}",
    "autocast": "autocast {:.1e}",
    "engine": "seamless {:.1e}",
    "in_slabs": "in slabs {:.1e}",
    "times_autocast": "at most {:.2f} times autocast's",
    "difference_hu": "{:.1f} HU apart",
    "writing_adds": "writing adds {:.0%}",
    "cold_s": "cold start {:.0f} s",
    "pays_off_after": "paid off after {} volumes",
    "warm_s": "warm start {:.1f} s",
    "reason": "{}",
}
_LESS_ARITHMETIC = "Seamless decoding does less arithmetic than tiles, which decode their overlaps more than once."
_SLOWEST_LAYERS = 15


def times(results: list[Result], *runners: str) -> dict[str, float]:
    """Returns the best milliseconds of these runners on each workload that they ran."""
    best: dict[str, float] = {}
    for result in results:
        if result.runner in runners and result.ms is not None:
            best[result.work] = min(result.ms, best.get(result.work, result.ms))
    return best


def table(results: list[Result]) -> str:
    """Returns the results as Markdown, with the mean speed-ups below them."""
    eager, ours = times(results, "eager"), times(results, "monai_trt")
    rows = [["work", "runner", *(title for title, _ in _COLUMNS.values())]]
    for result in results:
        if result.ms is not None:
            values = asdict(result) | {"speedup": eager.get(result.work, 0) / result.ms or None}
            cells = [
                "" if values[name] is None else format(values[name], style) for name, (_, style) in _COLUMNS.items()
            ]
            rows.append([result.work, result.runner, *cells])

    failed = defaultdict(list)
    for result in filter(lambda result: result.reason, results):
        failed[result.runner, result.reason].append(result.work)
    notes = [f"{runner}: {reason} ({', '.join(works)})" for (runner, reason), works in failed.items()]
    for peer in dict.fromkeys(result.runner for result in results if result.runner != "monai_trt"):
        if ratios := [ms / ours[work] for work, ms in times(results, peer).items() if work in ours]:
            mean = f"as a geometric mean over {len(ratios)} of the {len(ours)} workloads"
            notes.append(f"monai_trt is {geometric_mean(ratios):.2f} times as fast as {peer}, {mean}")
    best = times(results, *IN_PYTORCH)
    for runner in ("monai_trt", "portable") if best != eager else ():
        if ratios := [best[work] / ms for work, ms in times(results, runner).items() if work in best]:
            notes.append(f"{runner} is {geometric_mean(ratios):.2f} times as fast as the best PyTorch of each work")
    return "\n".join([markdown(rows), "", *notes, *_new_weights(results)])


def _new_weights(results: list[Result]) -> list[str]:
    rows = [
        [result.work, *(format(vars(result)[name], style) for name, (_, style) in _NEW_WEIGHTS.items())]
        for result in results
        if result.refit_s is not None
    ]
    return ["", markdown([["new weights", *(title for title, _ in _NEW_WEIGHTS.values())], *rows])] if rows else []


def layer_table(result: Result) -> str:
    """Returns a result's slowest layers as Markdown."""
    total: Counter[str] = Counter()
    for name, ms in result.layers or ():
        total[name] += ms  # type: ignore[assignment]  # a Counter adds floats too
    rows = [[name, f"{ms:.2f}", f"{ms / total.total():.0%}"] for name, ms in total.most_common(_SLOWEST_LAYERS)]
    return markdown([[f"slowest layers of {result.work}", "ms", "share"], *rows])


def volume_table(result: VolumeResult) -> str:
    """Returns the results for one volume size as Markdown."""
    size = size_name(result.size)
    seamless = {f"seamless in {run.max_memory:g} GB" if run.max_memory else "seamless": run for run in result.seamless}
    usages = {"eager": result.eager, "compile": result.compile and result.compile.usage, "monai_trt": result.monai_trt}
    usages |= {f"written {number}": usage for number, usage in enumerate(result.written, 1)}
    usages |= {name: run.usage for name, run in seamless.items()}
    rows = [["size", "runner", "denoise s", "decode s", "write s", "torch GB", "device GB", "host GB"]]
    for runner, usage in usages.items():
        if usage:
            rows.append([size, runner, *("" if value is None else f"{value:.2f}" for value in vars(usage).values())])
    notes = {size: _figures(result)} | {f"{size}, {name}": _figures(run) for name, run in seamless.items()}
    if peer := result.compile:
        ours = {"monai_trt": result.monai_trt} | {name: run.usage for name, run in seamless.items()}
        ratios = [(name, peer.usage.seconds / usage.seconds) for name, usage in ours.items() if peer.usage and usage]
        notes[f"{size}, against compile"] = peer.reason or ", ".join(f"{name} {x:.1f} times" for name, x in ratios)
    if result.decoder_errors:
        notes[f"{size}, the decoder's error against fp32"] = _figures(result.decoder_errors)
    return "\n".join([markdown(rows), "", *(f"{name}: {note}" for name, note in notes.items()), _LESS_ARITHMETIC])


def _figures(record: object) -> str:
    values = {text: getattr(record, key, None) for key, text in _VOLUME_FIGURES.items()}
    return ", ".join(text.format(value) for text, value in values.items() if value is not None)


def markdown(rows: list[list[str]]) -> str:
    """Returns a Markdown table. The first row is its header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def environment(setting: Setting) -> dict[str, str]:
    """Returns the hardware and the versions on which the benchmark runs."""
    machine = {"cpu": platform.processor() or platform.machine(), "threads": str(torch.get_num_threads())}
    return machine | machine_environment("auto", setting.device)


def write_json(path: Path, results: list[Result], volumes: list[VolumeResult], setting: Setting) -> None:
    """Writes all results, with the environment."""
    measured = {"results": list(map(asdict, results)), "volumes": list(map(asdict, volumes))}
    document = {"environment": environment(setting), "quick": setting.quick, **measured}
    path.write_text(json.dumps(document, indent=2) + "\n")
