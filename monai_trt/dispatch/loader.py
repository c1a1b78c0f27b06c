"""The slow path: a plan from the cache, or else from the builder and into the cache."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_trt.backends import Backend, choose_backend
from monai_trt.builder.builder import Builder
from monai_trt.builder.exclusive import exclusive
from monai_trt.builder.verify import is_telling
from monai_trt.cache.key import family_prefix, library_versions, plan_key
from monai_trt.cache.sources import Sources
from monai_trt.cache.store import Entry, Store
from monai_trt.call.signature import Call, Family
from monai_trt.dispatch.guards import Snapshot
from monai_trt.errors import BuildError, ReferenceMemoryError, RunError, VerifyError
from monai_trt.model.eager import bypass_hooks
from monai_trt.options import Options
from monai_trt.plan.plan import Plan
from monai_trt.reporting import Log, Status
from monai_trt.runtime.runner import Runner


@dataclass(frozen=True)
class Loader:
    """Makes the runners of one hooked module."""

    module: nn.Module
    forward: Any
    options: Options
    store: Store
    log: Log
    status: Status
    _refuted: set[Path] = field(default_factory=set)

    def backend(self, family: Family) -> Backend:
        return choose_backend(self.options.backend, family.device)

    def runner(self, call: Call, snapshot: Snapshot) -> Runner:
        if runner := self._from_cache(call, snapshot):
            return runner
        with exclusive(), self.store.locked() as folder:
            if runner := self._from_cache(call, snapshot):  # built while we waited
                return runner
            with bypass_hooks():
                runner = self._builder(call).build(call, Sources(snapshot.contents))
            runner = self._saved(runner.with_manifest(environment=self._environment(call)), call, snapshot, folder)
        self.status.builds += 1
        self._note(runner.plan)
        return runner

    def plan(self, call: Call, snapshot: Snapshot) -> Plan:
        """Leaves no engine in memory."""
        if (plan := next(self._stored(call, snapshot), None)) is None:
            return self.runner(call, snapshot).plan
        self._note_load(plan)
        return plan

    def load(self, plan: Plan) -> Runner:
        data, runtime_cache = plan.data, None
        if isinstance(data, Path):
            entry = Entry(data)
            data, runtime_cache = entry.read() or b"", self.store.read_runtime_cache(entry)
        if not data:
            raise RunError("The plan file is damaged, or has changed. Call the model again to rebuild it.")
        load = self.backend(plan.family).load
        return Runner.load(plan, load, data, runtime_cache, self.options.use_cuda_graph, self.log)

    def save_runtime_cache(self, runner: Runner, folder: Path | None = None) -> None:
        if isinstance(runner.plan.data, Path) and (runtime_cache := runner.engine.new_runtime_cache()):
            self.store.save_runtime_cache(Entry(runner.plan.data), runtime_cache, folder)

    def confirm(self, runner: Runner, call: Call) -> Runner:
        """Repeats a provisional check, if this input is varied."""
        if not is_telling(call):
            return runner
        path = runner.plan.data
        try:
            with bypass_hooks():
                runner = self._builder(call).check(runner, call)
        except VerifyError as error:
            if isinstance(path, Path) and not isinstance(error, ReferenceMemoryError):
                self._refuted.add(path)  # in a read-only folder, the file stays
                Entry(path).remove()
            raise
        if isinstance(path, Path):
            self.store.update(Entry(path), runner.plan.manifest)
        self._note(runner.plan)
        return runner

    def _builder(self, call: Call) -> Builder:
        return Builder(self.module, self.forward, self.options, self.backend(call.family), self.log)

    def _environment(self, call: Call) -> dict[str, str]:
        return library_versions() | self.backend(call.family).environment()

    def _prefix(self, call: Call, snapshot: Snapshot) -> str:
        return family_prefix(snapshot.digest, call.family, self.options, self._environment(call))

    def _stored(self, call: Call, snapshot: Snapshot) -> Iterator[Plan]:
        sources = Sources(snapshot.contents)
        for entry, manifest in self.store.find(self._prefix(call, snapshot), self.options.timestamp):
            if manifest.provisional and entry.path in self._refuted:
                continue
            if manifest.conditions.admit(call) and sources.still(manifest.sources) == manifest.sources:
                yield Plan(call.family, call.names, manifest, entry.path)

    def _from_cache(self, call: Call, snapshot: Snapshot) -> Runner | None:
        for plan in self._stored(call, snapshot):
            try:
                runner = self.load(plan)
            except (BuildError, RunError) as error:
                self.log.info(f"{plan.data!s} does not load here: {error}")
            else:
                self._note_load(plan)
                return runner
        return None

    def _saved(self, runner: Runner, call: Call, snapshot: Snapshot, folder: Path | None) -> Runner:
        plan, problem = runner.plan, "no folder can be written"
        assert isinstance(plan.data, bytes)
        if folder is not None:
            try:
                key = plan_key(self._prefix(call, snapshot), plan.manifest)
                entry = self.store.save(folder, key, plan.manifest, plan.data)
            except OSError as error:
                problem = str(error)
            else:
                runner = replace(runner, plan=replace(plan, data=entry.path))
                self.save_runtime_cache(runner, folder)
                return runner
        self.log.warning(f"The plan could not be saved ({problem}), so the next run builds it again.")
        return runner

    def _note_load(self, plan: Plan) -> None:
        assert isinstance(plan.data, Path)
        self.store.touch(Entry(plan.data))
        self.log.info(f"Loaded {plan.data}")
        self.status.loads += 1
        self._note(plan)

    def _note(self, plan: Plan) -> None:
        status, manifest = self.status, plan.manifest
        status.backend, status.precision = manifest.backend, manifest.precision
        if any(kind and kind.dtype == torch.float64 for kind in plan.family.leaves):
            self.log.warn_once(
                f"A float64 input is computed in {manifest.precision}. Call uncompile() for more digits."
            )
        if manifest.error is not None:
            status.error = max(status.error or 0.0, manifest.error)
        if isinstance(plan.data, Path) and str(plan.data) not in status.plans:
            status.plans.append(str(plan.data))
