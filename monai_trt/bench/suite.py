"""One run of the benchmark."""

import logging
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from monai_trt.bench.measure import Result, compare_runners, warm_start
from monai_trt.bench.turns import in_turns
from monai_trt.bench.workloads import Setting


def run_benchmark(works: Sequence[str], runners: Sequence[str], setting: Setting, jobs: int) -> list[Result]:
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as folder:
        comparisons = [partial(compare_runners, work, runners, setting, Path(folder, work)) for work in works]
        for work, measured in zip(works, in_turns(comparisons, jobs), strict=True):
            results += measured or [Result(work, runner, reason="its process died") for runner in runners]
            times = ", ".join(f"{result.runner} {result.ms:.2f} ms" for result in measured or () if result.ms)
            logging.getLogger("monai_trt").info(f"{work}: {times}")

        built = [result for result in results if result.runner == "monai_trt" and result.ms is not None]
        starts = [partial(warm_start, result.work, setting, Path(folder, result.work)) for result in built]
        for result, measured in zip(built, in_turns(starts, jobs), strict=True):
            result.warm_s, result.guards_ms = measured or (None, None)
    return results
