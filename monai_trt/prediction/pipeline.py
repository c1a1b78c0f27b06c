"""A whole run: from a model and its inputs to results on disk."""

import json
import logging
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from monai_trt.prediction.loading import load_model
from monai_trt.prediction.model import Model
from monai_trt.prediction.options import PathLike, RunOptions, absolute, several
from monai_trt.prediction.output.files import Outputs
from monai_trt.prediction.output.report import process_report, whole_report
from monai_trt.prediction.scheduling import ScanScheduler
from monai_trt.prediction.segmenter import Segmenter
from monai_trt.runs import ledger
from monai_trt.runs.claim import claim
from monai_trt.runs.distributed import World
from monai_trt.runs.errors import JobError
from monai_trt.runs.files import make_folder, write_json
from monai_trt.runs.notes import all_warnings, collect_warnings
from monai_trt.runs.report import REPORT, device_name, log_networks
from monai_trt.scans.search import Search

logger = logging.getLogger(__name__)


def predict(
    bundle: PathLike | Segmenter, inputs: PathLike | Iterable[PathLike], output: PathLike, **options: Any
) -> dict[str, Any] | None:
    """Segments scans with a bundle, an nnU-Net model folder or a `Segmenter`, and writes their labels under `output`.

    Returns the report, in which a scan that failed has the state "failed". Under torchrun, each process takes its
    share of the scans, and all but the first return `None`. A run that cannot start raises a `ValueError`.
    The keywords are the flags of `monai-trt predict`, and any other overrides an item of a bundle's config.
    """
    started, world, warnings = time.perf_counter(), World(), list[str]()
    with ExitStack() as held:
        held.enter_context(all_warnings())
        held.enter_context(collect_warnings(warnings, logger.warning))
        with world.all_or_none("load"):
            folder, own = absolute("--output", output), RunOptions.take(options)
            paths = [absolute("--input", given) for given in several(inputs)]
            if isinstance(bundle, Segmenter):
                if options:
                    raise JobError(f"{', '.join(options)}: the model is loaded already. Give that to Segmenter")
                held.enter_context(bundle.lock)
                model, own = bundle.model, bundle.defaults | own
            else:
                model = load_model(bundle, folder, options)
            held.enter_context(model.in_use())
            job = _Job(model, paths, folder, RunOptions(**own), options, warnings)
        with world.all_or_none("claim"):
            make_folder(folder)
            make_folder(folder / ledger.FOLDER)
            if world.rank == 0:  # for all ranks, since it waits for their reports
                held.enter_context(claim(folder / ledger.FOLDER / "lock", f"results in {folder}", "--output"))
                job.begin()
        return job.run(world, started)


class _Job:
    def __init__(
        self,
        model: Model,
        paths: list[Path],
        folder: Path,
        run: RunOptions,
        options: dict[str, Any],
        warnings: list[str],
    ) -> None:
        self._model, self._folder, self._run, self._warnings = model, folder, run, warnings
        switches = {name: options.get(name, False) for name in ("eager", "denormalize")}
        overrides = {name: value for name, value in options.items() if name not in switches}
        self._settings = {"output": folder, "bundle": model.path, **asdict(run), **switches, "overrides": overrides}
        self._search = Search(run.series, model.takes_pictures, folder)
        self._hidden = self._search.patients.hidden
        self._outputs = Outputs(folder, model, ["preview"] * run.preview + list(run.also), run.overwrite)
        try:
            self._tasks = self._outputs.tasks(model.cases(self._search.cases(paths)))
        except JobError as error:
            raise JobError(self._hidden(str(error))) from None
        if model.fault and not all(map(self._outputs.has_legacy_results, self._tasks)):
            raise JobError(model.fault)
        for task in self._tasks:
            if task.record.series:
                task.record.series["description"] = self._hidden(task.record.series["description"])

    def begin(self) -> None:
        self._outputs.remove_leftovers(self._tasks)
        logger.info("Scans to segment on %s: %d", device_name(self._model.device), len(self._tasks))
        reasons = Counter(item.reason.partition(".")[0] for item in self._search.left_out)
        for reason, count in reasons.items():
            logger.info("Left out %d, which the report lists: %s", count, self._hidden(reason))

    def run(self, world: World, started: float) -> dict[str, Any] | None:
        seconds, indices = {"load": time.perf_counter() - started}, world.share(range(len(self._tasks)))
        scheduler = ScanScheduler(self._model, self._outputs, world.share(self._tasks), self._hidden)

        def own_report() -> dict[str, Any]:
            records = {index: self._tasks[index].record for index in indices}
            total = {"total": time.perf_counter() - started}
            return process_report(self._model, seconds | total, records, self._warnings)  # type: ignore[no-any-return]

        try:
            scheduler.run()
            scheduler.compare(world.share(self._tasks[: self._run.compare]))
        except BaseException:
            if world.rank == 0:
                with suppress(JobError):  # the first error is the one to show
                    self._write_report([own_report()])
            raise
        processes = world.gather(own_report())
        if world.rank:
            return None
        report = self._write_report(processes)
        log_networks(report["networks"])
        states = ", ".join(f"{n} {state}" for state, n in Counter(scan["state"] for scan in report["scans"]).items())
        logger.info("%s in %.1f s: see %s", states, report["seconds"]["total"], self._folder / REPORT)
        return report

    def _write_report(self, processes: list[dict[str, Any]]) -> dict[str, Any]:
        self._outputs.write_volumes()
        report = whole_report(self._settings, [task.record for task in self._tasks], processes)
        report["left_out"] = [
            {
                name: self._hidden(str(value)) if isinstance(value, str | Path) else value
                for name, value in vars(item).items()
            }
            for item in self._search.left_out
        ]
        report = json.loads(json.dumps(report, default=str, skipkeys=True))
        write_json(self._folder / REPORT, report)
        return report
