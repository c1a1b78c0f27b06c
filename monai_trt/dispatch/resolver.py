"""Finds the runner for a call that no loaded one is verified for: it loads, verifies again, builds or repairs."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from monai_trt.builder.loader import Loader
from monai_trt.builder.verify import is_nonconstant
from monai_trt.call.scales import Scales, described, is_size, kind_of
from monai_trt.call.signature import Call
from monai_trt.dispatch.failures import NotBuilt, ToleranceUnreachable
from monai_trt.dispatch.runner_cache import RunnerCache
from monai_trt.errors import (
    BuildError,
    ExportError,
    ReferenceMemoryError,
    RunError,
    ToleranceError,
    VerifyError,
)
from monai_trt.guards.comparisons import Comparisons
from monai_trt.guards.entries import require_same_entries
from monai_trt.guards.snapshot import Changed, Inventory, Snapshot
from monai_trt.plan.plan import Plan
from monai_trt.runtime.runner import Runner

_PRECISIONS = ("fp16", "bf16", "tf32", "fp32")  # from the fastest
_CONSTANT = ("zeros", "1/level", "nan")  # the measures of an image that does not vary


def cost(plan: Plan) -> tuple[int, int]:
    """Returns a key that sorts plans from the fastest precision to the slowest."""
    return _PRECISIONS.index(plan.manifest.precision), len(plan.manifest.fp32_layers)


def comparison_key(plan: Plan, is_nonconstant: bool) -> Hashable:
    """Returns the key for a plan's comparison with PyTorch, on an input that varies or on a constant one."""
    return plan.data if isinstance(plan.data, Path) else id(plan.data), is_nonconstant


def was_compared(plan: Plan, call: Call, scales: Scales, snapshot: Snapshot) -> bool:
    """Whether the plan has passed a comparison in this process and state, on an input as varied as this one."""
    compared = snapshot.compared.get(plan.assumptions.reads, ())
    return comparison_key(plan, True) in compared or (
        comparison_key(plan, False) in compared and not is_nonconstant(call, scales)
    )


class _Outdated(Exception):
    """An engine misses PyTorch on an input within its range, so forward() depends on more than its record holds."""


@dataclass(frozen=True)
class RunnerResolver:
    """Finds, loads or builds the runner for one call."""

    loader: Loader
    loaded: RunnerCache
    comparisons: Comparisons
    snapshot: Snapshot
    inventory: Inventory
    call: Call
    scales: Scales
    may_build: bool  # which a call with constant windows may not

    def runner(self, suspect: Runner | None, is_exact: bool = False) -> Runner:
        """Returns a verified runner. `suspect` gave non-finite values, so it is verified even within its range.

        With `is_exact`, it has no automatic range. That is also the answer to a call that such a range misses.
        """
        self.loaded.stop_expecting(self.call)
        loaded = {runner.plan: runner for runner in self.loaded.serving(self.call, self.snapshot)}
        stored = list(self.loader.stored(self.call, self.inventory))
        plans = [*loaded, *(plan for plan in stored if all(plan.data != other.data for other in loaded))]
        misses: list[tuple[Runner, VerifyError]] = []
        causes: Scales | None = None
        is_outdated = False
        plans = [plan for plan in plans if not (is_exact and _is_automatic(plan))]
        for plan in sorted(
            plans, key=lambda plan: (plan.manifest.conditions.breadth, bool(self._beyond(plan)), cost(plan))
        ):
            if plan.manifest.scales.has_missed(self.scales):
                causes = self._beyond(plan)
            elif runner := loaded.get(plan) or self.loader.try_to_load(plan, self.call):
                try:
                    if runner is not suspect and not self._beyond(plan):
                        self._compare(runner)
                    return self._chosen(self._up_to_date(self._verified_for_call(runner, runner is suspect)), misses)
                except _Outdated:
                    is_outdated = True
                except ReferenceMemoryError:
                    raise
                except VerifyError as error:
                    self._note_miss(runner, error, misses)
                except RunError as error:
                    if not _is_automatic(plan):
                        raise
                    self._note_miss(runner, VerifyError(str(error)), misses)
        if plans or is_nonconstant(self.call, self.scales):  # the first plan is built on any call, such as a warm-up
            self._require_may_build(misses)
        if is_outdated or (not misses and causes is None):
            return self._built(stored, is_outdated, is_exact)
        may_do_better = self.loader.options.build and all(map(_is_automatic, plans))
        try:
            if not misses:
                raise ToleranceUnreachable(causes or {})
            beyond = self._beyond(misses[0][0].plan)
            return self._repaired(misses, stored, not (may_do_better and beyond and all(map(is_size, beyond))))
        except ToleranceUnreachable as unreachable:
            if not may_do_better:
                raise
            causes = unreachable.causes
        try:
            return self._built(stored, is_exact=True)
        except ReferenceMemoryError:
            raise
        except VerifyError as error:
            self.loader.log.info(f"A plan for this call's own sizes does no better. {error}")
            raise ToleranceUnreachable(causes) from None

    def _built(self, stored: list[Plan], anew: bool = False, is_exact: bool = False) -> Runner:
        runner = self.loader.build(self.call, self.inventory, stored, anew=anew, is_exact=is_exact)
        try:
            return self._chosen(self._verified_for_call(runner, is_suspect=False), [])
        except ToleranceError as error:  # it was built on a window of air
            self._require_may_build([(runner, error)])
            return self._repaired([(runner, error)], [*stored, runner.plan])

    def _require_may_build(self, misses: list[tuple[Runner, VerifyError]]) -> None:
        """The misses are not stored, since a stored one takes every later call off the fast path."""
        if not self.may_build:
            for runner, _ in misses:
                self.loaded.put(runner)
            raise NotBuilt

    def _beyond(self, plan: Plan) -> Scales:
        return plan.manifest.scales.beyond(self.scales)

    def _compare(self, runner: Runner) -> None:
        """A plan from the cache, or one that has seen a change that should not matter, must first meet PyTorch."""
        loader, plan = self.loader, runner.plan
        if not loader.options.verify or not self.scales:
            return
        snapshot = self.snapshot
        if plan.assumptions.reads not in snapshot.compared and self.comparisons.has_any(plan.assumptions.reads):
            snapshot = Snapshot(loader.module, [plan.assumptions], self.comparisons)
        if was_compared(plan, self.call, self.scales, snapshot):
            return
        try:
            loader.compare(runner, self.call)
        except ReferenceMemoryError:
            loader.log.warn_once(
                "PyTorch has too little memory to check the stored plan again, so it is used as it is."
            )
        except VerifyError as error:
            self._require_unchanged(plan)
            self._require_may_build([(runner, error)])
            if not is_nonconstant(self.call, self.scales):  # on which PyTorch's own norms amplify its rounding
                self.loaded.put(runner)
                raise ToleranceUnreachable(
                    {key: each for key, each in self.scales.items() if kind_of(key) in _CONSTANT}
                ) from None
            loader.log.info(f"Building it again. {error}")
            self.comparisons.note_miss()
            self._discard(runner)
            raise _Outdated from None

    def _up_to_date(self, runner: Runner) -> Runner:
        """Looks at the caches outside the module, which PyTorch's run has just filled."""
        try:
            if self.loader.options.verify:
                require_same_entries(self.loader.module, runner.plan.manifest.reads)
        except VerifyError as error:
            self.loader.log.info(f"Building it again. {error}")
            self.comparisons.note_miss()
            self._discard(runner)
            raise _Outdated from None
        return runner

    def _require_unchanged(self, plan: Plan) -> None:
        if not Snapshot(self.loader.module, [plan.assumptions], Comparisons()).holding:
            raise Changed

    def _discard(self, runner: Runner) -> None:
        self.loader.discard(runner.plan)
        self.loaded.keep(lambda other: other.engine is not runner.engine)

    def _verified_for_call(self, runner: Runner, is_suspect: bool) -> Runner:
        manifest, beyond = runner.plan.manifest, self._beyond(runner.plan)
        if not beyond and not is_suspect:
            return runner
        reason = "verify is off"
        if self.loader.options.verify:
            try:
                return self.loader.confirm(runner, self.call)
            except ReferenceMemoryError:
                if manifest.provisional:
                    raise
                reason = "PyTorch has too little memory to check it"
        known = manifest.scales.limits
        unexpected = {key: value for key, value in beyond.items() if _is_unexpected(key, known)}
        if is_suspect or unexpected:
            what = (
                f"The {described(unexpected)}, unlike earlier ones"
                if unexpected
                else "The engine met non-finite values"
            )
            self.loader.log.warn_once(f"{what}. The result may be wrong, and {reason}.", (RunnerResolver, is_suspect))
        scales = manifest.scales.after_pass(self.scales)
        return runner.with_manifest(scales=scales, gives_non_finite=manifest.gives_non_finite or is_suspect)

    def _note_miss(self, runner: Runner, error: VerifyError, misses: list[tuple[Runner, VerifyError]]) -> None:
        self._require_unchanged(runner.plan)
        self.loader.log.info(str(error))
        is_varied = self.may_build and is_nonconstant(self.call, self.scales)
        if runner.plan.manifest.provisional and is_varied:  # it never was of any use
            self._discard(runner)
        else:
            misses.append((runner, error))

    def _repaired(self, misses: list[tuple[Runner, VerifyError]], stored: list[Plan], may_help: bool = True) -> Runner:
        runner, error = misses[0]
        may_help &= all(each.plan.manifest.precision != "fp32" for each, _ in misses)
        try:
            if may_help and isinstance(error, ToleranceError):
                return self._chosen(self.loader.build(self.call, self.inventory, stored, error), misses)
        except (BuildError, ExportError, RunError, VerifyError) as failure:
            self.loader.log.info(f"No repair: {failure}")
        self._record(misses)
        raise ToleranceUnreachable(self._beyond(runner.plan))

    def _chosen(self, runner: Runner, misses: list[tuple[Runner, VerifyError]]) -> Runner:
        self._record(misses)
        if _is_automatic(runner.plan) and all(each.engine is not runner.engine for each in self.loaded.runners):
            self.loaded.expect(self.loader.stored_for_other_sizes(self.call, self.inventory))
        self.loaded.put(runner)
        return runner

    def _record(self, misses: list[tuple[Runner, VerifyError]]) -> None:
        """Stores the misses. That comes last, so that a repair that is interrupted is tried again."""
        for runner, _ in misses:
            runner = runner.with_manifest(scales=runner.plan.manifest.scales.after_miss(self.scales))
            self.loader.update(runner.plan)
            self.loaded.put(runner)


def _is_automatic(plan: Plan) -> bool:
    return plan.manifest.conditions.is_automatic


def _is_unexpected(key: str, known: Scales) -> bool:
    """A first window of air, a timestep that runs down or a size in the declared range is no reason for a warning."""
    return kind_of(key) in ("nan", "infinity") or (key in known and kind_of(key) != "1/level" and not is_size(key))
