"""The slow path: from a call to a runner, by way of the cache, or of export, build and verification."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from . import ranges, verify
from .backends import Backend, choose_backend
from .cache.key import family_prefix, library_versions, plan_key
from .cache.sources import Sources
from .cache.store import Store
from .eager import bypass_hooks, rehearse
from .errors import BuildError, ExportError, ReferenceMemoryError, RunError, ShapeError, VerifyError
from .export import Probe, Target, TraceFailure, capture, probe
from .guards import Snapshot
from .options import Options, Profile
from .plan import Plan
from .runner import Runner
from .signature import Call, is_within
from .twin import scratch_twin

# torch.export patches global state, and two builds at once would compete for GPU memory.
_build_lock = threading.RLock()


@dataclass
class Compiler:
    """Makes the runners of one hooked module."""

    module: nn.Module
    forward: Any
    options: Options
    store: Store
    log: Any
    builds: int = 0
    loads: int = 0

    def backend(self, call: Call) -> Backend:
        return choose_backend(self.options.backend, call.family.device)

    def runner(self, call: Call, snapshot: Snapshot, set_up: bool) -> Runner:
        """With `set_up` off, the runner comes without an engine, and nothing is left in GPU memory."""
        backend = self.backend(call)
        environment = library_versions() | backend.environment()
        prefix = family_prefix(snapshot.digest, call.family, self.options, environment)
        if runner := self._from_cache(call, snapshot, prefix, set_up):
            return runner
        with _build_lock, self.store.locked() as folder:
            if runner := self._from_cache(call, snapshot, prefix, set_up, folder):  # built while we waited
                return runner
            with bypass_hooks():
                runner = self._build(call, snapshot, backend, environment, set_up)
            self.builds += 1
            self._save(runner, prefix, folder)
        if not set_up:
            runner.engine = None
        if runner.entry or set_up:
            runner.data = None
        return runner

    def set_up(self, runner: Runner) -> None:
        data = runner.data or (runner.entry and runner.entry.read())
        if not data:
            raise RunError("The plan file changed while it was being set up. Call the model again to rebuild it.")
        kernels = runner.entry and self.store.read_kernels(runner.entry)
        backend = choose_backend(self.options.backend, runner.family.device)
        runner.engine, runner.data = backend.load(data, kernels, self.options.use_cuda_graph), None

    def save_kernels(self, runner: Runner, folder: Path | None = None) -> None:
        if runner.entry and runner.engine and (kernels := runner.engine.new_kernels()):
            self.store.save_kernels(runner.entry, kernels, folder)

    def confirm(self, runner: Runner, call: Call) -> None:
        """Repeats a provisional check, if this input is varied."""
        if not verify.is_telling(call):
            return
        try:
            with bypass_hooks():
                self._verify(runner, call, self._reference(call, runner.plan, runner.plan.precision))
        except VerifyError as error:
            if runner.entry and not isinstance(error, ReferenceMemoryError):
                runner.entry.remove()
            raise
        if runner.entry:
            self.store.update(runner.entry, runner.plan)

    def _from_cache(
        self, call: Call, snapshot: Snapshot, prefix: str, set_up: bool, folder: Path | None = None
    ) -> Runner | None:
        sources = Sources(snapshot.contents)
        for entry, plan in self.store.find(prefix, self.options.timestamp):
            if not plan.conditions.admit(call) or sources.still(plan.sources) != plan.sources:
                continue
            runner = Runner(call.family, plan, call.names, entry=entry, data=entry.read())
            if runner.data is None:
                continue
            try:
                if set_up:
                    self.set_up(runner)
            except (BuildError, RunError) as error:
                self.log.info(f"{entry.path} does not load here: {error}")
                continue
            runner.data = None
            self.loads += 1
            self.store.touch(entry)
            self.log.info(f"Loaded {entry.path}")
            return runner
        return None

    def _build(
        self, call: Call, snapshot: Snapshot, backend: Backend, environment: dict[str, str], set_up: bool
    ) -> Runner:
        started = time.monotonic()
        precision = backend.precision(self.options.precision)
        target = Target(precision, self.options.export_args.get("opset_version", backend.opset), backend.half_dtypes)
        self.log.info(f"Exporting {type(self.module).__name__} for {ranges.named_shapes(call)}")
        sources = Sources(snapshot.contents)
        probed = self._probe(call, sources)
        digests = sources.digests()
        # Before the build, so that an error of the model's own comes first.
        reference = self._reference(call, probed, precision) if self.options.verify else None

        attempts = list(self._attempts(call, probed))
        while True:
            profiles, frozen = attempts.pop(0)
            try:
                graph = capture(self.module, call, probed, target, profiles, frozen)
                plan = Plan(
                    backend.name,
                    precision,
                    environment,
                    graph.inputs,
                    graph.outputs,
                    probed.returns,
                    graph.conditions,
                    {},
                )
                self.log.info(f"Building a {precision} plan with {backend.name}")
                data = backend.build(
                    graph.model, precision, plan.conditions.profiles, self.options.build_args, self.log
                )
                del graph
                runner = Runner(call.family, plan, call.names, data=data)
                if reference or set_up:
                    self.log.info("Setting the engine up" + (" and comparing it with PyTorch" if reference else ""))
                    runner.engine = backend.load(data, None, self.options.use_cuda_graph)
                if reference:
                    self._verify(runner, call, reference)
                break
            except (ExportError, BuildError, VerifyError, RunError, ShapeError, OSError) as error:
                if isinstance(error, OSError):
                    raise BuildError(
                        f"A temporary file could not be written: {error}. Set TMPDIR to a disk with room."
                    ) from error
                if not isinstance(error, ExportError):  # these took a build, so go straight to static shapes
                    attempts = [attempt for attempt in attempts if not attempt[0]]
                if not attempts or isinstance(error, ReferenceMemoryError):
                    raise
                runner = None  # type: ignore[assignment]
                self.log.info(f"Trying again with more sizes or floats fixed. {error}")

        # What forward() itself changes, such as a count of its calls, does not identify a plan.
        runner.plan = replace(runner.plan, sources=sources.still(digests))
        checked = "not verified" if runner.plan.error is None else f"error {runner.plan.error:.1e}"
        self.log.info(f"Plan ready after {time.monotonic() - started:.1f} s, {checked}")
        return runner

    def _probe(self, call: Call, sources: Sources) -> Probe:
        try:
            return probe(self.module, call, sources.recording)
        except TraceFailure as error:
            failure = error
        # If these inputs are simply wrong, the model's own error says so best.
        try:
            if call.is_real():
                rehearse(scratch_twin(self.module), call)
        except Exception as error:
            if not verify.is_out_of_memory(error):
                raise
        raise failure

    def _attempts(self, call: Call, probed: Probe) -> Iterator[tuple[tuple[Profile, ...], frozenset[int]]]:
        """Shape profiles and frozen floats, from the engine that serves most calls to the one that is surest."""
        floats = frozenset(index for index, kind in enumerate(call.family.leaves) if kind is None)
        listed = self.options.input_names
        unlisted = {
            i for i in floats if listed is not None and not any(is_within(call.names[i], name) for name in listed)
        }
        for profiles in [*ranges.candidates(call, self.options), ()]:
            for frozen in dict.fromkeys([probed.steering | unlisted, floats]):
                yield profiles, frozen

    def _reference(self, call: Call, traced: Probe | Plan, precision: str) -> verify.Reference:
        return verify.run_reference(self.module, self.forward, call, traced.outputs, precision, self.options.tolerance)

    def _verify(self, runner: Runner, call: Call, reference: verify.Reference) -> None:
        plan = runner.plan
        errors = [plan.error or 0.0]
        for other in verify.other_shapes(call, plan.conditions):
            try:
                expected = self._reference(other, plan, plan.precision)
            except Exception as error:
                raise VerifyError(f"PyTorch fails at a second shape, {ranges.named_shapes(other)}: {error}") from error
            errors.append(verify.compare(plan, runner.compute(other), expected))
        errors.append(verify.compare(plan, runner.compute(call), reference))
        runner.plan = replace(plan, error=max(errors), provisional=not verify.is_telling(call))

    def _save(self, runner: Runner, prefix: str, folder: Path | None) -> None:
        assert runner.data is not None
        problem: object = "no folder can be written"
        if folder is not None:
            try:
                runner.entry = self.store.save(folder, plan_key(prefix, runner.plan), runner.plan, runner.data)
                return self.save_kernels(runner, folder)
            except OSError as error:
                problem = error
        self.log.warning(f"The plan could not be saved ({problem}), so the next run builds it again.")
