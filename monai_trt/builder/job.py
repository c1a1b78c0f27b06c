"""One build: from a kept graph if there is one that fits, and else from a new export."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, NoReturn

import torch
from torch import nn

from monai_trt.builder.builder import Builder
from monai_trt.builder.reference import Reference
from monai_trt.cache.graphs import GraphRecord, KeptGraph
from monai_trt.call import tree
from monai_trt.call.signature import Call
from monai_trt.errors import NeedsPyTorch, ToleranceError, VerifyError
from monai_trt.export.probe import Probe
from monai_trt.guards.comparisons import Comparisons
from monai_trt.guards.dependencies import find_reads
from monai_trt.guards.entries import require_same_entries
from monai_trt.guards.recorder import Recorder
from monai_trt.guards.snapshot import Changed, Inventory, Snapshot
from monai_trt.model.eager import fill_caches
from monai_trt.plan.plan import Assumptions
from monai_trt.plan.reads import INFERENCE_MODE, STRIDES, Reads
from monai_trt.process.isolation import uncompiled
from monai_trt.runtime.runner import Runner


class BuildResult(NamedTuple):
    """A new runner, with the graph to keep for other weights."""

    runner: Runner
    graph: KeptGraph
    is_refit: bool
    replica: nn.Module  # with the weights that the plan holds


@dataclass(frozen=True)
class BuildJob:
    """Builds one plan, and records what it depends on."""

    builder: Builder
    inventory: Inventory
    environment: dict[str, str]

    def make(self, call: Call, kept: KeptGraph | None, miss: ToleranceError | None) -> BuildResult:
        """Builds the plan for a call. Raises Changed if the module changes meanwhile."""
        builder, inventory, recorder = self.builder, self.inventory, Recorder(self.inventory.module)
        probed = cache(partial(builder.probe, call, recorder))
        if kept:
            reads, caches = kept.record.manifest.reads, kept.record.manifest.caches
            reference = builder.eager.run(call, kept.record.manifest) if builder.options.verify else None
            if reference:
                require_same_entries(inventory.module, reads)
        else:
            (reads, reference), caches = self._reads(call, probed(), recorder), probed().caches
        assumed, sources = inventory.assumptions(reads), inventory.sources(reads, caches)
        try:
            runner, candidate = builder.build(call, probed, kept, reference, miss)
        except VerifyError:
            self._require(assumed)  # a change meanwhile would explain it
            raise
        self._require(assumed)
        conditions = replace(runner.plan.manifest.conditions, contiguous=STRIDES in reads.settings)
        runner = runner.with_manifest(
            environment=self.environment, sources=sources, reads=reads, caches=caches, conditions=conditions
        )
        runner = replace(runner, plan=replace(runner.plan, assumptions=assumed))

        export, is_refit = candidate.export, kept is not None and candidate.export.model is kept.model
        record = GraphRecord(
            runner.plan.manifest, candidate.precision, export.built_in, inventory.built_in(export.built_in)
        )
        inherited = kept.runtime_cache if kept and is_refit else None
        graph = KeptGraph(record, export.model, runner.engine.new_runtime_cache() or inherited, export.reference)
        return BuildResult(runner, graph, is_refit, builder.module)

    def _reads(self, call: Call, probe: Probe, recorder: Recorder) -> tuple[Reads, Reference | None]:
        """Returns what the trace and a real run read. It runs before the export, so the model's errors come first."""
        references: list[Reference] = []

        def run() -> None:
            references.clear()
            if not self.builder.options.verify:
                self.builder.probe(call, recorder.closely)
                return
            with uncompiled(), recorder.closely():
                references.append(self.builder.eager.run(call, probe))

        if probe.converts:
            self._let_it_convert(call)
        remembered = self.inventory.paths_of([*tree.keys_of(probe.notes), *probe.caches])
        reads = find_reads(self.inventory.module, recorder, remembered, run)
        if STRIDES in reads.settings and not call.is_contiguous():
            raise NeedsPyTorch("forward() asks for strides, and an input is not contiguous. Pass x.contiguous().")
        if INFERENCE_MODE in reads.settings and torch.is_inference_mode_enabled():
            raise NeedsPyTorch("forward() asks for the inference mode, which no export has. Use torch.no_grad().")
        return reads, next(iter(references), None)

    def _require(self, assumed: Assumptions) -> None:
        if not Snapshot(self.inventory.module, [assumed], Comparisons(), self.inventory).holding:
            raise Changed

    def _let_it_convert(self, call: Call) -> NoReturn:
        """A plan is for the module as its first call in PyTorch leaves it."""
        if not call.is_real():
            raise NeedsPyTorch("Its first call converts an attribute. That call is left to PyTorch.")
        fill_caches(self.builder.eager.forward, call)
        raise Changed
