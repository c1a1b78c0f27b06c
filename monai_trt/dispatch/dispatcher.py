"""Which of a hooked module's runners answers a call. A warm call takes no lock that a build holds."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from monai_trt.builder.loader import Loader
from monai_trt.builder.verify import is_nonconstant
from monai_trt.call.ranges import check_range
from monai_trt.call.scales import Scales
from monai_trt.call.signature import Call, read_call, read_signature
from monai_trt.dispatch.branching import Branching
from monai_trt.dispatch.failures import ConstantInput, Failures, NotBuilt, ToleranceUnreachable
from monai_trt.dispatch.folds import Folds
from monai_trt.dispatch.resolver import RunnerResolver, comparison_key, cost, was_compared
from monai_trt.dispatch.runner_cache import RunnerCache, narrowest
from monai_trt.errors import NeedsPyTorch, OptionError, ReferenceMemoryError, RunError, TrtCompileError
from monai_trt.guards.comparisons import Comparisons
from monai_trt.guards.eligibility import require_inference, require_no_gradients, require_plain_inputs
from monai_trt.guards.snapshot import Changed, Inventory, Snapshot
from monai_trt.guards.unchanged import forget_passes, has_passed, note_pass
from monai_trt.plan.plan import Assumptions, Plan
from monai_trt.process.locks import Lock
from monai_trt.process.optimisers import note_training
from monai_trt.runtime.overflow import needs_a_second_look
from monai_trt.runtime.overlap import is_capturing
from monai_trt.runtime.runner import Runner, scales_of

Made = TypeVar("Made")

_ATTEMPTS = 4
_MOST_CHANGES = 3  # calls in a row that each met other attributes
_SHORT_LIVED = 12  # sets of weights in a row that each served one call. An ensemble has fewer folds


class Answer(NamedTuple):
    """An engine's outputs for a call, with the state of the module for which they are right."""

    call: Call
    runner: Runner
    tensors: list[torch.Tensor]
    snapshot: Snapshot


class Dispatcher:
    """Holds the runners of one hooked module, and has the right one compute each call."""

    def __init__(self, loader: Loader, may_build: Callable[[Call, Scales, Snapshot], bool]) -> None:
        self._may_build = may_build
        self.loaded = RunnerCache(loader.options.max_engines, loader.log)
        self._loader, self._options = loader, loader.options
        self._signature = read_signature(loader.forward)
        self._slow = Lock()
        self._branching = Branching(loader)
        self._folds = Folds()
        self.comparisons = Comparisons()  # which outlasts a release
        self.release()

    def release(self) -> None:
        """Frees the engines, and forgets their plans and earlier failures."""
        with self._slow:
            self.loaded.keep(lambda _: False)
            self._prepared: list[Plan] = []
            self._snapshot: Snapshot | None = None
            self._is_warm = False  # the last call found nothing in the way
            self._eligible: Snapshot | None = None  # the last whose modes have passed the slow check
            self._failures = Failures(self._options.fallback)
            self._folds.clear()
            self._changes = self._new_weights = 0

    def close(self) -> None:
        """Frees the engines, and removes what the calls have registered with torch."""
        self.release()
        self._folds.close()

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any], checks_first: bool = False) -> Answer:
        """Computes a call in an engine, which is loaded or built if need be. Raises if it can have none."""
        answer = self._answer_fast(args, kwargs) if self._is_warm and not checks_first else None
        answer = answer or _with_retries(self._answer_checked, args, kwargs)
        self._branching.require_met(answer.runner, answer.call)
        return answer

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Makes sure of a plan, which `load_prepared` then loads."""
        with self._slow:
            _with_retries(self._prepare, args, kwargs)

    def load_prepared(self) -> None:
        """Loads the plans that `prepare` found and those that `unload` set aside."""
        with self._slow:
            while self._prepared:
                runner = self._loader.load(self._prepared.pop())
                self.loaded.put(runner)
                self._loader.save_runtime_cache(runner)

    def unload(self) -> None:
        """Frees the engines until `load_prepared`."""
        with self._slow:
            self._prepared = self._plans()
            self.loaded.keep(lambda _: False)

    def drop(self, is_stale: Callable[[Plan], bool]) -> None:
        """Frees the engines of the stale plans, and forgets those plans."""
        self.loaded.keep(lambda runner: not is_stale(runner.plan))
        self._prepared = [plan for plan in self._prepared if not is_stale(plan)]

    def drop_trained_over(self) -> None:
        """Notes that training goes on, and frees the engines of the weights that it has replaced."""
        note_training()
        if self.loaded.runners and (snapshot := self._snapshot) and not snapshot.weights.is_current():
            self.drop(lambda plan: self._folds.are_passed(plan.assumptions.weights))

    def _answer_fast(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer | None:
        """Starts the likely engine, and checks while it runs. If a check fails, nobody sees its outputs."""
        snapshot = self._snapshot
        if snapshot is None or snapshot is not self._eligible or snapshot.weights.were_loaded_over():
            return None
        call = self._call(args, kwargs, snapshot)
        runners = narrowest(self.loaded.serving(call, snapshot))
        if len(runners) != 1 or (manifest := (runner := runners[0]).plan.manifest).scales.misses:
            return None

        is_known = has_passed(snapshot) and not self._options.is_part  # whose parent runs in between

        def queue_checks() -> Callable[[], tuple[bool, Scales]]:
            scales, has_same_weights = runner.queue_scales(call), None if is_known else snapshot.weights.queue_check()
            return lambda: (has_same_weights is None or has_same_weights(), scales())

        def check_on_host() -> bool:
            return is_known or (
                snapshot.has_same_objects() and snapshot.weights.have_same_shapes() and not snapshot.has_hooks()
            )

        with suppress(Exception), runner.lock:  # if it is no fault of a stale engine, it comes again
            tensors, (has_same_weights, scales), is_same = runner.compute_and_check(call, queue_checks, check_on_host)
            self._is_warm = is_current = has_same_weights and is_same
            is_covered = is_current and self._covers(runner, call, scales, snapshot)
            if is_covered and not needs_a_second_look(manifest, tensors):
                self._changes = self._new_weights = 0
                self.loaded.touch(runner)
                note_pass(snapshot)
                return Answer(call, runner, tensors, snapshot)
        return None

    def _answer_checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        forget_passes()
        snapshot, call = self._read(args, kwargs)
        if not self.loaded.serving(call, snapshot):
            self._raise_if_unbuildable(call, snapshot)
        scales = scales_of(call)
        runner = self._covering(call, scales, snapshot) or self._resolve(call, scales)
        try:
            tensors = runner.compute(call)
        except RunError:
            if not runner.plan.manifest.conditions.is_automatic:
                raise
            runner = self._resolve(call, scales, failed=True)
            tensors = runner.compute(call)
        if needs_a_second_look(runner.plan.manifest, tensors):
            runner = self._resolve(call, scales, suspect=runner)
            tensors = runner.compute(call)
        self.loaded.touch(runner)
        self._is_warm = not snapshot.has_hooks()
        return Answer(call, runner, tensors, self._snapshot or snapshot)

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Snapshot, Call]:
        snapshot = self._current(args, kwargs)
        if snapshot is not self._eligible or snapshot.has_hooks():
            require_inference(self._loader.module)
            self._eligible = snapshot
        return snapshot, self._call(args, kwargs, snapshot)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], snapshot: Snapshot) -> Call:
        call = read_call(self._signature, args, kwargs, snapshot.device, snapshot.training)
        require_plain_inputs(call.leaves)
        if self._options.verify and is_capturing(call.spec.device):
            raise NeedsPyTorch("No replay of your CUDA graph could be checked. Set verify=False to capture an engine.")
        return call

    def _current(self, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Snapshot:
        if (snapshot := self._snapshot) and snapshot.is_current():
            return snapshot if snapshot.assumed >= self._assumed() else self._renew()
        try:  # these two spare a training loop a snapshot at every step
            require_inference(self._loader.module)
            require_no_gradients([*args, *(kwargs or {}).values()])
        except NeedsPyTorch:
            if torch.is_grad_enabled():
                self.drop_trained_over()
            raise
        if snapshot and snapshot.assumed >= self._assumed() and (renewed := snapshot.with_new_values()):
            return self._adopt(renewed)
        return self._renew()

    def _renew(self) -> Snapshot:
        return self._adopt(Snapshot(self._loader.module, self._assumed(), self.comparisons, self._snapshot))

    def _adopt(self, snapshot: Snapshot) -> Snapshot:
        self._folds.meet({each.weights for each in snapshot.same_weights})
        passed = {each for each in snapshot.assumed - snapshot.same_weights if self._folds.are_passed(each.weights)}
        self.drop(lambda plan: plan.assumptions in passed)
        self._snapshot = snapshot
        return snapshot

    def _covers(self, runner: Runner, call: Call, scales: Scales, snapshot: Snapshot) -> bool:
        return not runner.plan.manifest.scales.beyond(scales) and was_compared(runner.plan, call, scales, snapshot)

    def _covering(self, call: Call, scales: Scales, snapshot: Snapshot) -> Runner | None:
        """Returns the fastest of the narrowest loaded runners that is verified for these scales."""
        hopeful = [
            each for each in self.loaded.serving(call, snapshot) if not each.plan.manifest.scales.has_missed(scales)
        ]
        runners = [each for each in narrowest(hopeful) if self._covers(each, call, scales, snapshot)]
        if not runners:
            self._failures.raise_unreachable(call, scales, snapshot)
        return min(runners, key=lambda runner: cost(runner.plan), default=None)

    def _resolve(self, call: Call, scales: Scales, suspect: Runner | None = None, failed: bool = False) -> Runner:
        """With `failed`, an automatic range could not run the call, so it gets a plan of its own."""
        may_build = self._may_build(call, scales, self._snapshot or self._current())
        with self._slow:
            snapshot = self._current()
            if snapshot.training != call.spec.training:
                raise Changed
            if not (suspect or failed) and (runner := self._covering(call, scales, snapshot)):  # made while we waited
                return runner
            if not self.loaded.serving(call, snapshot):
                self._raise_if_unbuildable(call, snapshot)
                self._note_change(snapshot)
            try:
                resolver = partial(
                    RunnerResolver, self._loader, self.loaded, self.comparisons, snapshot, call=call, scales=scales
                )
                runner = self._made(
                    call, snapshot, lambda whole: resolver(whole, may_build=may_build).runner(suspect, failed)
                )
            except NotBuilt:
                raise ConstantInput(call, self._current()) from None
            except ToleranceUnreachable as unreachable:
                self._failures.note_unreachable(unreachable, call, self._current())
                raise
            self._note_pass(runner.plan, is_nonconstant(call, scales))
            return runner

    def _note_pass(self, plan: Plan, is_nonconstant: bool) -> None:
        """Notes the pass for the module as it is now, since PyTorch's run may itself have filled a cache."""
        self.comparisons.note_pass()
        self._current().compared.get(plan.assumptions.reads, set()).add(comparison_key(plan, is_nonconstant))

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        snapshot = self._current(args, kwargs)
        require_inference(self._loader.module)
        call = read_call(self._signature, args, kwargs, snapshot.device, snapshot.training)
        if not any(plan.assumptions in snapshot.holding and plan.serves(call) for plan in self._plans()):
            self._raise_if_unbuildable(call, snapshot)
            builds = self._loader.status.builds
            plan = self._made(call, snapshot, partial(self._loader.plan, call))
            self._prepared.append(plan)
            if self._loader.status.builds > builds:
                self._note_pass(plan, not plan.manifest.provisional)

    def _raise_if_unbuildable(self, call: Call, snapshot: Snapshot) -> None:
        """Raises for a call that cannot get a plan."""
        if not self._options.is_part:  # whose first axis need not be the batch
            siblings = [plan.manifest.conditions for plan in self._plans() if plan.spec == call.spec]
            batched = {name for each in siblings if not each.is_automatic for name in each.batched()}
            check_range(call, self._options, batched)
        self._failures.raise_known(call, snapshot)
        self._loader.backend(call.spec)  # if there is none, the parts would have none either

    def _made(self, call: Call, snapshot: Snapshot, make: Callable[[Inventory], Made]) -> Made:
        inventory = Inventory(self._loader.module, snapshot)
        try:
            return make(inventory)
        except (OptionError, ReferenceMemoryError, ToleranceUnreachable):
            raise
        except (NeedsPyTorch, TrtCompileError) as error:
            self._failures.note(error, call, snapshot, inventory)
            raise

    def _note_change(self, snapshot: Snapshot) -> None:
        self._changes = self._changes + 1 if snapshot.same_weights and not snapshot.holding else 0
        if self._changes == _MOST_CHANGES:
            self._loader.log.warn_once(
                "An attribute or a variable that forward() reads changes before each call, and each value needs an "
                "engine of its own. Pass it as an argument instead."
            )
        self._new_weights = 0 if snapshot.same_weights else self._new_weights + 1
        if self._new_weights == _SHORT_LIVED:
            self._loader.log.warn_once(
                "Its weights change before each call, and new weights take seconds to put into an engine. "
                "Call uncompile(model) unless one call takes longer than that."
            )

    def _assumed(self) -> set[Assumptions]:
        return {plan.assumptions for plan in self._plans()}

    def _plans(self) -> list[Plan]:
        return [*(runner.plan for runner in self.loaded.runners), *self._prepared]


def _with_retries(step: Callable[..., Made], *args: Any) -> Made:
    for _ in range(_ATTEMPTS):
        with suppress(Changed):
            return step(*args)
    raise NeedsPyTorch("It keeps changing while its engine is built. Leave it alone during the first call.")
