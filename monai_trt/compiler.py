"""The slow path: a runner from the cache, or else from the builder and into the cache."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .backends import Backend, choose_backend
from .builder import Builder
from .cache.key import family_prefix, library_versions, plan_key
from .cache.sources import Sources
from .cache.store import Entry, Store
from .eager import bypass_hooks
from .errors import BuildError, ReferenceMemoryError, RunError, VerifyError
from .guards import Snapshot
from .hoist import load_engine
from .log import Log
from .options import Options
from .runner import Runner
from .signature import Call, Family
from .tally import Status
from .verify import is_telling

# torch.export patches global state, and two builds at once would compete for GPU memory.
_build_lock = threading.RLock()


@dataclass(frozen=True)
class Compiler:
    """Makes the runners of one hooked module."""

    module: nn.Module
    forward: Any
    options: Options
    store: Store
    log: Log
    tally: Status
    _refuted: set[Entry] = field(default_factory=set)

    def backend(self, family: Family) -> Backend:
        return choose_backend(self.options.backend, family.device)

    def runner(self, call: Call, snapshot: Snapshot, backend: Backend, set_up: bool) -> Runner:
        """With `set_up` off, the runner comes without an engine, and nothing is left in GPU memory."""
        environment = library_versions() | backend.environment()
        prefix = family_prefix(snapshot.digest, call.family, self.options, environment)
        if runner := self._from_cache(call, snapshot, prefix, set_up):
            return runner
        with _build_lock, self.store.locked() as folder:
            if runner := self._from_cache(call, snapshot, prefix, set_up):  # built while we waited
                return runner
            with bypass_hooks():
                runner = self._builder(backend).build(call, Sources(snapshot.contents), set_up)
            runner.plan = replace(runner.plan, environment=environment)
            self._save(runner, prefix, folder)
        if not set_up:
            runner.engine = None
        if runner.entry or set_up:
            runner.data = None
        self.tally.builds += 1
        return self._noted(runner)

    def set_up(self, runner: Runner) -> None:
        data = runner.data or (runner.entry.read() if runner.entry else None)
        if not data:
            raise RunError("The plan file changed while it was being set up. Call the model again to rebuild it.")
        kernels = self.store.read_kernels(runner.entry) if runner.entry else None
        backend = self.backend(runner.family)
        runner.engine = load_engine(backend, runner.plan, data, kernels, self.options.use_cuda_graph, self.log)
        runner.data = None

    def save_kernels(self, runner: Runner, folder: Path | None = None) -> None:
        if runner.entry and runner.engine and (kernels := runner.engine.new_kernels()):
            self.store.save_kernels(runner.entry, kernels, folder)

    def confirm(self, runner: Runner, call: Call) -> None:
        """Repeats a provisional check, if this input is varied."""
        if not is_telling(call):
            return
        try:
            with bypass_hooks():
                self._builder(self.backend(call.family)).check(runner, call)
        except VerifyError as error:
            if runner.entry and not isinstance(error, ReferenceMemoryError):
                self._refuted.add(runner.entry)  # in a read-only folder, the file stays
                runner.entry.remove()
            raise
        if runner.entry:
            self.store.update(runner.entry, runner.plan)
        self._noted(runner)

    def _builder(self, backend: Backend) -> Builder:
        return Builder(self.module, self.forward, self.options, backend, self.log)

    def _from_cache(self, call: Call, snapshot: Snapshot, prefix: str, set_up: bool) -> Runner | None:
        sources = Sources(snapshot.contents)
        for entry, plan in self.store.find(prefix, self.options.timestamp):
            if plan.provisional and entry in self._refuted:
                continue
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
            self.store.touch(entry)
            self.log.info(f"Loaded {entry.path}")
            self.tally.loads += 1
            return self._noted(runner)
        return None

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

    def _noted(self, runner: Runner) -> Runner:
        tally, plan = self.tally, runner.plan
        tally.backend, tally.precision = plan.backend, plan.precision
        if any(kind and kind.dtype == torch.float64 for kind in runner.family.leaves):
            self.log.warn_once(f"A float64 input is computed in {plan.precision}. Call uncompile() if it needs more.")
        if plan.error is not None:
            tally.error = max(tally.error or 0.0, plan.error)
        if runner.entry and str(runner.entry.path) not in tally.plans:
            tally.plans.append(str(runner.entry.path))
        return runner
