"""The slow steps: plans from the cache, and from the builder into the cache."""

import json
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_trt.backends import Backend, choose_backend
from monai_trt.backends.driver import unusable_gpu
from monai_trt.builder.builder import Builder
from monai_trt.builder.cache_miss import CacheMiss, key_digests
from monai_trt.builder.job import BuildJob, BuildResult
from monai_trt.builder.reference import EagerReference
from monai_trt.builder.verify import compare_outputs, verified
from monai_trt.cache.graphs import GraphRecord, Graphs, KeptGraph
from monai_trt.cache.key import PREFIX, library_versions, plan_key, settings_of
from monai_trt.cache.store import Entry, Store
from monai_trt.call.conditions import Conditions
from monai_trt.call.signature import Call, CallSpec
from monai_trt.call.widening import Widening, widening
from monai_trt.errors import (
    BuildError,
    ExportError,
    NeedsPyTorch,
    ReferenceMemoryError,
    RunError,
    ToleranceError,
    VerifyError,
)
from monai_trt.guards.contents import digest_of
from monai_trt.guards.snapshot import Changed, Inventory
from monai_trt.model.eager import bypass_hooks
from monai_trt.options import Options
from monai_trt.plan.interface import Interface
from monai_trt.plan.manifest import Manifest
from monai_trt.plan.plan import Plan
from monai_trt.process.collector import collecting_rarely
from monai_trt.process.exclusive import exclusive
from monai_trt.process.progress import shown
from monai_trt.reporting import Log, Status
from monai_trt.runtime.runner import Runner
from monai_trt.torch_internals import is_out_of_memory


@dataclass(frozen=True)
class Loader:
    """Makes the runners of one hooked module."""

    module: nn.Module
    forward: Any
    options: Options
    store: Store
    log: Log
    status: Status
    _discarded: set[tuple[Path, int]] = field(default_factory=set)
    _failed_graphs: set[tuple[str, str]] = field(default_factory=set)  # automatic ranges, with the weights' digest
    _built: dict[str, Manifest] = field(default_factory=dict)  # by their conditions. The cache may lose or refuse them

    def backend(self, spec: CallSpec) -> Backend:
        """Returns the backend for calls of this spec."""
        if self.options.backend == "auto" and spec.device.type == "cpu" and (problem := unusable_gpu()):
            self.log.warn_once(f"ONNX Runtime runs this on the CPU. {problem}")
        return choose_backend(self.options.backend, spec.device, self.options.kernels)

    def stored(self, call: Call, inventory: Inventory) -> Iterator[Plan]:
        """Yields the plans in the cache that fit the call and the module, without loading them."""
        for plan in self._stored(call, inventory, lambda conditions: conditions.admit(call)):
            yield self._for_these_options(plan, call)

    def stored_for_other_sizes(self, call: Call, inventory: Inventory) -> Iterator[Plan]:
        """Yields the plans in the cache that fit the module and the call's spec, and have no automatic range."""
        return self._stored(call, inventory, lambda conditions: not (conditions.is_automatic or conditions.admit(call)))

    def _stored(self, call: Call, inventory: Inventory, is_wanted: Callable[[Conditions], bool]) -> Iterator[Plan]:
        for entry, manifest in self.store.find(self._prefix(call, inventory), self.options.timestamp):
            is_offered = _version_of(entry.path) not in self._discarded and is_wanted(manifest.conditions)
            if is_offered and not inventory.differences(manifest):
                yield Plan(call.spec, call.names, manifest, entry.path, inventory.assumptions(manifest.reads))

    def build(
        self,
        call: Call,
        inventory: Inventory,
        tried: list[Plan],
        miss: ToleranceError | None = None,
        anew: bool = False,
        is_exact: bool = False,
    ) -> Runner:
        """Builds and saves a plan, and returns its runner. With `miss` it repairs, and `anew` ignores kept graphs.

        If other sizes have had plans, it has an automatic range, unless `is_exact`. Raises CacheError if `build` is
        off, and Changed if a plan that is not in `tried` has appeared meanwhile.
        """
        if not self.options.build:  # before the locks, which another's build may hold
            raise CacheMiss(call, inventory, self.options, self._environment(call)).error(self.store)
        if self.status.builds >= (self.options.max_builds or math.inf):
            raise NeedsPyTorch(f"It would need more than max_builds={self.options.max_builds} engines.")
        with shown(self.log) as progress, collecting_rarely(), exclusive(), self.store.locked() as folder:
            if {plan.data for plan in self.stored(call, inventory)} - {plan.data for plan in tried}:
                progress.stop()
                raise Changed  # it was built while we waited
            kept = None if anew else self._kept(call, inventory, is_exact)
            wider = None if miss or is_exact else self._widening(call, inventory)
            try:
                runner, graph, is_refit, replica = self._made(call, inventory, kept, miss, wider)
            except (BuildError, RunError, VerifyError) as error:
                if not kept or isinstance(error, ReferenceMemoryError):
                    raise
                if kept.record.manifest.conditions.is_automatic:  # which has no other forms to fall back on
                    self._failed_graphs.add((_conditions_key(kept.record.manifest), inventory.values))
                elif not isinstance(error, VerifyError):
                    raise
                self.log.info(f"The kept graph may be outdated. {error}")
                traceback.clear_frames(error.__traceback__)  # which hold the failed engine
                runner, graph, is_refit, replica = self._made(call, inventory, None, miss, wider)
            interface = Interface.of(call, runner.plan.manifest.returns, self.options)
            origin = key_digests(call, inventory, self.options) | {"graph": self._graph_prefix(call, inventory)}
            runner = runner.with_manifest(interface=interface, origin=origin)
            self._built[_conditions_key(runner.plan.manifest)] = runner.plan.manifest
            runner = self._saved(runner, self._prefix(call, inventory), graph.runtime_cache, folder)
            if isinstance(runner.plan.data, Path):
                self.store.save_reference(Entry(runner.plan.data), graph.reference, replica)
            # A repair for one input's scale would slow the engines of all later weights.
            if folder and not miss and not (kept and is_refit and kept.record.precision == graph.record.precision):
                Graphs(self.store).save(folder, self._graph_prefix(call, inventory), graph)
            progress.ready(runner.plan.manifest.speedup, runner.plan.manifest.error)
        self.status.builds += 1
        self.status.refits += is_refit
        self._note(runner.plan)
        return runner

    def plan(self, call: Call, inventory: Inventory) -> Plan:
        """Returns a stored plan for the call or builds one, and leaves no engine in memory."""
        plan = min(self.stored(call, inventory), key=lambda plan: plan.manifest.conditions.breadth, default=None)
        if plan is None:
            return self.build(call, inventory, []).plan
        self._note_load(plan)
        return plan

    def try_to_load(self, plan: Plan, call: Call) -> Runner | None:
        """Returns the runner of a stored plan, or None if it does not load here."""
        try:
            with self.backend(call.spec).preparing(None, call.elements * self.options.verify):
                runner = self.load(plan)
        except (BuildError, RunError) as error:
            self.log.info(f"{plan.data!s} does not load here: {error}")
            return None
        self._note_load(plan)
        return runner

    def load(self, plan: Plan) -> Runner:
        """Returns the runner of a plan. Raises BuildError or RunError if it does not load."""
        data, runtime_cache = plan.data, None
        if isinstance(data, Path):
            entry = Entry(data)
            data, runtime_cache = entry.read() or b"", self.store.read_runtime_cache(entry)
        if not data:
            raise RunError("The plan file is damaged, or has changed. Call the model again to rebuild it.")
        load = self.backend(plan.spec).load
        return Runner.load(plan, load, data, runtime_cache, self.options.use_cuda_graph)

    def save_runtime_cache(self, runner: Runner) -> None:
        """Saves what the engine has compiled since it was last asked, if its plan is stored."""
        if isinstance(runner.plan.data, Path) and (runtime_cache := runner.engine.new_runtime_cache()):
            self.store.save_runtime_cache(Entry(runner.plan.data), runtime_cache)

    def confirm(self, runner: Runner, call: Call) -> Runner:
        """Verifies an engine on a further input, and returns it with the wider range. Raises VerifyError."""
        self.log.info("Comparing the engine with PyTorch on an input of another scale or size")
        with exclusive(), bypass_hooks():
            runner = verified(runner, call, self._eager(self.module, call))
        self.update(runner.plan)
        self._note(runner.plan)
        return runner

    def compare(self, runner: Runner, call: Call) -> None:
        """Raises VerifyError unless the engine meets one plain run of PyTorch, on an input within its range."""
        self.log.info("Comparing the engine with PyTorch, since it was built in another process or state")
        manifest, eager = runner.plan.manifest, replace(self._eager(self.module, call), is_brief=True)
        actual = runner.compute(call)  # first, since it raises for a bad index that would end PyTorch's CUDA context
        try:
            with bypass_hooks():
                error = compare_outputs(manifest, actual, call, eager, eager.run(call, manifest))
        except (MemoryError, RuntimeError) as cause:
            if not is_out_of_memory(cause):
                raise
            raise ReferenceMemoryError("There is too little memory to compare the two results.") from None
        finally:
            if call.spec.device.type == "cuda":
                torch.cuda.empty_cache()  # or the process would keep PyTorch's peak beside the engine's
        self.status.error = max(self.status.error or 0.0, error)

    def update(self, plan: Plan) -> None:
        """Writes a stored plan's manifest again."""
        if isinstance(plan.data, Path):
            self.store.update(Entry(plan.data), plan.manifest)

    def discard(self, plan: Plan) -> None:
        """Never offers this stored plan again, and deletes it if a new one may be built."""
        if isinstance(plan.data, Path):
            self._discarded.add(_version_of(plan.data))  # in a read-only folder, the file stays
            if self.options.build:
                Entry(plan.data).remove()

    def _for_these_options(self, plan: Plan, call: Call) -> Plan:
        """Options that only regroup a result are in no key, so `load` follows the last hook that found the plan."""
        if (interface := Interface.of(call, plan.manifest.returns, self.options)) != plan.manifest.interface:
            plan = replace(plan, manifest=replace(plan.manifest, interface=interface))
            self.update(plan)
        return plan

    def _kept(self, call: Call, inventory: Inventory, is_exact: bool) -> KeptGraph | None:
        """Returns a graph that fits. One with an automatic range comes second, and never if `is_exact`."""

        def find(is_automatic: bool) -> KeptGraph | None:
            def fits(record: GraphRecord) -> bool:
                conditions = record.manifest.conditions
                return (
                    conditions.is_automatic == is_automatic
                    and conditions.admit(call)
                    and (_conditions_key(record.manifest), inventory.values) not in self._failed_graphs
                    and inventory.built_in(record.built_in) == record.architecture
                    and not inventory.differences(record.manifest)
                )

            return Graphs(self.store).find(self._graph_prefix(call, inventory), self.options.timestamp, fits)

        return find(False) or (None if is_exact else find(True))

    def _widening(self, call: Call, inventory: Inventory) -> Widening | None:
        """Returns the automatic range for a call, from this path's plans for its spec, with any weights."""
        prefix = self._graph_prefix(call, inventory)
        earlier = {key: each for key, each in self._built.items() if each.origin["graph"] == prefix}
        for entry, record in self.store.records():
            if record.get("origin", {}).get("graph") == prefix and not entry.is_older_than(self.options.timestamp):
                manifest = Manifest.from_json_alone(record)
                earlier[_conditions_key(manifest)] = manifest
        hoists = any(each.hoisted for each in earlier.values())
        return widening(call, self.options, [each.conditions for each in earlier.values()], hoists)

    def _made(
        self,
        call: Call,
        inventory: Inventory,
        kept: KeptGraph | None,
        miss: ToleranceError | None,
        wider: Widening | None,
    ) -> BuildResult:
        name, shape = type(self.module).__name__, () if call.lead is None else tuple(call.shapes[call.lead])
        if kept:
            self.log.announce("refit", f"Putting the weights into the kept graph of {name} for shape {shape}")
        else:
            self.log.announce("export", f"Exporting {name} for shape {shape}" + " and a range around it" * bool(wider))
        replica, backend = inventory.frozen_replica(), self.backend(call.spec)
        builder = Builder(
            replica, self.module, self._eager(replica, call), self.options, backend, self.log, widening=wider
        )
        try:
            with bypass_hooks(), backend.preparing(builder.eager.precision, call.elements):
                return BuildJob(builder, inventory, self._environment(call)).make(call, kept, miss)
        except ExportError as error:
            if not (getattr(self.module, "training", False) and torch.is_grad_enabled()):
                raise
            raise NeedsPyTorch(f"It is in training mode, and cannot be exported so. {error.problem}") from error

    def _eager(self, module: nn.Module, call: Call) -> EagerReference:
        precision = self.backend(call.spec).precision(self.options.precision)
        return EagerReference(module, self.forward, self.module, precision, self.options.tolerance)

    def _environment(self, call: Call) -> dict[str, str]:
        return library_versions() | self.backend(call.spec).environment()

    def _prefix(self, call: Call, inventory: Inventory) -> str:
        return digest_of([self._graph_prefix(call, inventory), inventory.values])[:PREFIX]

    def _graph_prefix(self, call: Call, inventory: Inventory) -> str:
        """All of a key that is known before an export, but for the weights' values."""
        return digest_of([inventory.structure, call.spec, settings_of(self.options), self._environment(call)])[:PREFIX]

    def _saved(self, runner: Runner, prefix: str, runtime_cache: bytes | None, folder: Path | None) -> Runner:
        plan, problem = runner.plan, "no folder can be written"
        assert isinstance(plan.data, bytes)
        if folder is not None:
            try:
                entry = self.store.save(folder, plan_key(prefix, plan.manifest), plan.manifest, plan.data)
            except OSError as error:
                problem = str(error)
            else:
                if runtime_cache:
                    self.store.save_runtime_cache(entry, runtime_cache, folder)
                return replace(runner, plan=replace(plan, data=entry.path))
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
        status.backend, status.precision, status.speedup = manifest.backend, manifest.precision, manifest.speedup
        if any(kind and kind.dtype == torch.float64 for kind in plan.spec.leaves):
            self.log.warn_once(
                f"A float64 input is computed in {manifest.precision}. Call uncompile() for more digits."
            )
        if manifest.error is not None:
            status.error = max(status.error or 0.0, manifest.error)
        if isinstance(plan.data, Path) and str(plan.data) not in status.plans:
            status.plans.append(str(plan.data))


def _conditions_key(manifest: Manifest) -> str:
    """It is the same for the plans that other weights or repairs make of one export."""
    return json.dumps([manifest.origin.get("graph"), vars(manifest.conditions)], sort_keys=True)


def _version_of(file: Path) -> tuple[Path, int]:
    """A plan that is built again may get the same name."""
    with suppress(OSError):
        return file, file.stat().st_mtime_ns
    return file, 0
