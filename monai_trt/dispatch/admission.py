"""Finds the runner for a call that no loaded one is verified for: it loads, verifies again, builds or repairs."""

from dataclasses import dataclass

from monai_trt.builder.verify import is_telling
from monai_trt.call.scales import Scales, described, is_size, kind_of
from monai_trt.call.signature import Call
from monai_trt.dispatch.failures import Unmet
from monai_trt.dispatch.loader import Loader
from monai_trt.dispatch.shelf import Shelf
from monai_trt.dispatch.snapshot import Changed, Inventory, Snapshot
from monai_trt.errors import (
    BuildError,
    ExportError,
    ReferenceMemoryError,
    RunError,
    ToleranceError,
    VerifyError,
)
from monai_trt.plan.plan import Plan
from monai_trt.runtime.runner import Runner

_PRECISIONS = ("fp16", "bf16", "tf32", "fp32")  # from the fastest


def cost(plan: Plan) -> tuple[int, int]:
    return _PRECISIONS.index(plan.manifest.precision), len(plan.manifest.fp32_layers)


@dataclass(frozen=True)
class Admission:
    loader: Loader
    shelf: Shelf
    snapshot: Snapshot
    inventory: Inventory
    call: Call
    scales: Scales

    def runner(self, suspect: Runner | None) -> Runner:
        """`suspect` gave non-finite values, so it is verified although the call is within its range."""
        loaded = {runner.plan: runner for runner in self.shelf.serving(self.call, self.snapshot)}
        stored = list(self.loader.stored(self.call, self.inventory))
        plans = [*loaded, *(plan for plan in stored if all(plan.data != other.data for other in loaded))]
        misses: list[tuple[Runner, VerifyError]] = []
        causes: Scales | None = None
        for plan in sorted(plans, key=lambda plan: (bool(self._beyond(plan)), cost(plan))):
            if plan.manifest.scales.has_missed(self.scales):
                causes = self._beyond(plan)
            elif runner := loaded.get(plan) or self.loader.try_to_load(plan):
                try:
                    return self._chosen(self._vetted(runner, runner is suspect), misses)
                except ReferenceMemoryError:
                    raise
                except VerifyError as error:
                    self._note_miss(runner, error, misses)
        if misses:
            return self._repaired(misses, stored)
        if causes is not None:
            raise Unmet(causes)
        runner = self.loader.build(self.call, self.inventory, stored)
        try:
            return self._chosen(self._vetted(runner, is_suspect=False), [])
        except ToleranceError as error:  # it was built on a window of air
            return self._repaired([(runner, error)], [*stored, runner.plan])

    def _beyond(self, plan: Plan) -> Scales:
        return plan.manifest.scales.beyond(self.scales)

    def _vetted(self, runner: Runner, is_suspect: bool) -> Runner:
        manifest, beyond = runner.plan.manifest, self._beyond(runner.plan)
        if not beyond and not is_suspect:
            return runner
        excuse = "verify is off"
        if self.loader.options.verify:
            try:
                return self.loader.confirm(runner, self.call)
            except ReferenceMemoryError:
                if manifest.provisional:
                    raise
                excuse = "PyTorch has too little memory to check it"
        known = manifest.scales.limits
        striking = {key: value for key, value in beyond.items() if _is_striking(key, known)}
        if is_suspect or striking:
            what = f"The {described(striking)}, unlike earlier ones" if striking else "The engine met non-finite values"
            self.loader.log.warn_once(f"{what}. The result may be wrong, and {excuse}.", (Admission, is_suspect))
        scales = manifest.scales.after_pass(self.scales)
        return runner.with_manifest(scales=scales, gives_non_finite=manifest.gives_non_finite or is_suspect)

    def _note_miss(self, runner: Runner, error: VerifyError, misses: list[tuple[Runner, VerifyError]]) -> None:
        assumed, loader = runner.plan.assumptions, self.loader
        if not Snapshot(loader.module, [assumed], loader.namespaces, self.inventory.weights).holding:
            raise Changed
        loader.log.info(str(error))
        if runner.plan.manifest.provisional and is_telling(self.call, self.scales):  # it never was of any use
            loader.refute(runner.plan)
            self.shelf.keep(lambda other: other.engine is not runner.engine)
        else:
            misses.append((runner, error))

    def _repaired(self, misses: list[tuple[Runner, VerifyError]], stored: list[Plan]) -> Runner:
        runner, error = misses[0]
        try:
            if isinstance(error, ToleranceError) and all(each.plan.manifest.precision != "fp32" for each, _ in misses):
                return self._chosen(self.loader.build(self.call, self.inventory, stored, error), misses)
        except (BuildError, ExportError, RunError, VerifyError) as failure:
            self.loader.log.info(f"No repair: {failure}")
        self._record(misses)
        raise Unmet(self._beyond(runner.plan))

    def _chosen(self, runner: Runner, misses: list[tuple[Runner, VerifyError]]) -> Runner:
        self._record(misses)
        self.shelf.put(runner)
        return runner

    def _record(self, misses: list[tuple[Runner, VerifyError]]) -> None:
        """Only now, so that a repair that is interrupted is tried again."""
        for runner, _ in misses:
            runner = runner.with_manifest(scales=runner.plan.manifest.scales.after_miss(self.scales))
            self.loader.update(runner.plan)
            self.shelf.put(runner)


def _is_striking(key: str, known: Scales) -> bool:
    """A first window of air, a timestep that runs down or a size in the declared range is no reason for a warning."""
    return kind_of(key) in ("nan", "infinity") or (key in known and kind_of(key) != "1/level" and not is_size(key))
