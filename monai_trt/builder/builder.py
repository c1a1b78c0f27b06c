"""From a call to a new, verified plan: export unless a graph was kept, and try the candidates until one passes."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import onnx_ir as ir
from torch import nn

from monai_trt.backends import Backend
from monai_trt.builder.assembly import assemble
from monai_trt.builder.candidates import Candidate, Candidates, Exports
from monai_trt.builder.profile import fitted
from monai_trt.builder.reference import EagerReference, Reference
from monai_trt.builder.rejected import find_rejected
from monai_trt.builder.repair import BEYOND_ROUNDING, repairs
from monai_trt.builder.speed import Speed, measure_speed
from monai_trt.builder.verify import is_nonconstant, verified
from monai_trt.cache.graphs import KeptGraph
from monai_trt.call import ranges
from monai_trt.call.scales import ScaleRange, size_keys
from monai_trt.call.signature import Call
from monai_trt.call.widening import Widening
from monai_trt.errors import (
    BuildError,
    CoarseError,
    ExportError,
    NeedsPyTorch,
    ReferenceMemoryError,
    RunError,
    ShapeError,
    ToleranceError,
    TrtCompileError,
    VerifyError,
)
from monai_trt.export.capture import capture
from monai_trt.export.failure import TraceFailure
from monai_trt.export.faking import Recording
from monai_trt.export.probe import Probe, probe
from monai_trt.export.translation import NO_STEPS, Steps
from monai_trt.graph.matching import is_a
from monai_trt.graph.precision import Precision, lowered
from monai_trt.model.eager import dry_run
from monai_trt.model.replica import scratch_replica
from monai_trt.options import Options, Profile
from monai_trt.plan.export import Export
from monai_trt.plan.target import NEWER_NODES, SAFE_OPSET
from monai_trt.reporting import Log
from monai_trt.runtime.engine import Engine
from monai_trt.runtime.runner import Runner, scales_of
from monai_trt.torch_internals import is_out_of_memory


@dataclass(frozen=True)
class Builder:
    """Exports, builds and verifies the plans of one module. Call its methods with hooks bypassed."""

    module: nn.Module  # a replica, which nobody else can change
    original: nn.Module
    eager: EagerReference
    options: Options
    backend: Backend
    log: Log
    is_for_a_file: bool = False  # a standard one, which can hold neither checks nor steps in PyTorch
    widening: Widening | None = None  # the automatic range to try first

    def build(
        self,
        call: Call,
        probed: Callable[[], Probe],
        kept: KeptGraph | None,
        reference: Reference | None,
        miss: ToleranceError | None,
    ) -> tuple[Runner, Candidate]:
        """Returns the first candidate that passes, with its runner. Raises the last failure if none does.

        With `miss`, the asked engine exists and has missed this call, so only repairs are tried. If an automatic range
        fails, the plan is for the call's own sizes, and records the attempt.
        """
        if miss or kept or not self.widening:
            return self._build(call, probed, kept, reference, miss)
        try:
            return self._build(call, probed, kept, reference, None, self.widening)
        except Exception as failure:  # nobody asked for the range, and what is not its fault comes again
            traceback.clear_frames(failure.__traceback__)
            self.log.info(f"Building for this call's sizes alone, since the range failed. {failure}")
        runner, candidate = self._build(call, probed, None, reference, None)
        conditions = replace(runner.plan.manifest.conditions, asked=self.widening.asked)
        return runner.with_manifest(conditions=conditions), candidate

    def _build(
        self,
        call: Call,
        probed: Callable[[], Probe],
        kept: KeptGraph | None,
        reference: Reference | None,
        miss: ToleranceError | None,
        widening: Widening | None = None,
    ) -> tuple[Runner, Candidate]:
        candidates = self._candidates(call, probed, kept, miss is not None, widening)
        attempt = partial(self._try, call, reference, kept.runtime_cache if kept else None, miss is not None)
        runner, candidate = self._first_to_pass(candidates, attempt, miss)
        manifest = runner.plan.manifest
        if widening and widening.hoists and not manifest.hoisted:
            raise BuildError("Its graph cannot be cut for `hoist`.")
        if manifest.precision != self._precision:
            self.log.warning(f"{self._precision} {candidates.why_finer}, so this engine runs in {manifest.precision}.")
        if reference is None:
            runner = runner.with_manifest(scales=manifest.scales.after_pass(scales_of(call)))
        elif kept and kept.record.precision == candidate.precision and kept.record.manifest.speedup:
            runner = runner.with_manifest(speedup=kept.record.manifest.speedup)  # which weights do not change
        elif manifest.error is not None and not self.is_for_a_file:
            runner = self._timed(runner, call)
        return runner, candidate

    def _timed(self, runner: Runner, call: Call) -> Runner:
        try:
            speed = measure_speed(runner, self.eager.forward, call)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return runner
        if speed.is_clearly_slower:
            self.log.warn_once(
                f"The engine takes {1000 * speed.engine:.1f} ms, and PyTorch only {1000 * speed.pytorch:.1f} ms. "
                "Call uncompile(model), or hook only the submodules that gain.",
                Speed,
            )
        return runner.with_manifest(speedup=speed.speedup)

    @property
    def _precision(self) -> str:
        return self.eager.precision

    def probe(self, call: Call, recording: Recording) -> Probe:
        """Probes a call on fake tensors. If the inputs are simply wrong, it raises the model's own error."""
        try:
            probed = probe(self.module, call, recording)
        except TraceFailure as error:
            failure = error
        else:
            if self.options.is_part and probed.returns_views:
                raise NeedsPyTorch("It returns a view, which its parent may write through. An engine returns a copy.")
            return probed
        # If these inputs are simply wrong, the model's own error says so best.
        try:
            if call.is_real():
                dry_run(scratch_replica(self.module), call)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        raise failure

    def _candidates(
        self,
        call: Call,
        probed: Callable[[], Probe],
        kept: KeptGraph | None,
        is_repair: bool,
        widening: Widening | None,
    ) -> Candidates:
        target = self.backend.target(self._precision)
        asked = self.options.export_args.get("opset_version")

        def export(
            profiles: tuple[Profile, ...], frozen: frozenset[int], opset: int = target.opset, steps: Steps = NO_STEPS
        ) -> Export:
            chosen = replace(target, opset=asked or opset)
            return capture(self.module, self.original, call, probed(), chosen, profiles, frozen, steps)

        floats = frozenset(index for index, kind in enumerate(call.spec.leaves) if kind is None)
        if kept:
            widest = kept.export
        else:
            names = call.names if self.options.input_names is None else self.options.input_names
            least_frozen = probed().steering | floats.difference(call.positions(names))
            if not widening:
                widest = self._widest(export, ranges.candidates(call, self.options), [least_frozen, floats])
            elif probed().caches:
                raise ExportError("forward() fills a cache, which may hold for one size only.")
            else:
                widest = export((widening.profile,), least_frozen | widening.frozen)
                widest = replace(widest, conditions=fitted(widest, widening.asked))
        is_dynamic = bool(widest.conditions.profiles)
        frozen = frozenset(call.aliases[name] for name in widest.conditions.floats)

        def fixed(failure: TrtCompileError) -> Export:
            """A wrong result may also come from a float that forward() met as a tensor."""
            return export((), frozen if is_dynamic and not isinstance(failure, VerifyError) else floats, SAFE_OPSET)

        def with_steps(steps: Steps, is_widest: bool) -> Export:
            return export(widest.conditions.profiles if is_widest else (), frozen, SAFE_OPSET, steps)

        find_repairs = partial(repairs, module=self.module, call=call)
        has_new_nodes = not asked and any(is_a(node, *NEWER_NODES) for node in widest.model.graph.all_nodes())
        can_fix = (is_dynamic or frozen != floats or has_new_nodes) and not is_repair
        earlier = kept.record.precision if kept and not is_repair else Precision(self._precision)
        can_step = not (is_repair or self.is_for_a_file)
        exports = Exports(widest, fixed if can_fix else None, with_steps if can_step else None)
        of = partial(Candidate.of, self.module, is_checked=not self.is_for_a_file)
        return Candidates(
            exports, of, self.backend, self._precision, earlier, find_repairs, partial(self._rejected, call)
        )

    def _rejected(self, call: Call, failed: Candidate) -> frozenset[str]:
        def engine_of(part: ir.Model) -> Engine:
            plan = self.backend.build(part, failed.precision.name, (), self.options.build_args, self.log)
            return self.backend.load(plan, None, False)

        self.log.info("Building each operator alone, to find those that the backend cannot take")
        return find_rejected(lowered(failed.model, failed.precision), engine_of, call.spec.device)

    def _widest(
        self, export: Callable[..., Export], dynamic: list[tuple[Profile, ...]], freezings: list[frozenset[int]]
    ) -> Export:
        """Returns the export that serves most calls, which only a trace can tell.

        It tries at most three sets of profiles and then fixed shapes, each with few and with all floats fixed. So there
        are at most 8 attempts.
        """
        *wider, surest = product([*dynamic, ()], dict.fromkeys(freezings))
        for profiles, frozen in wider:
            try:
                return export(profiles, frozen)
            except ExportError as error:
                self.log.info(f"Exporting again with more sizes or floats fixed. {error}")
        return export(*surest)

    def _first_to_pass(
        self, candidates: Candidates, attempt: Callable[..., Runner], miss: ToleranceError | None
    ) -> tuple[Runner, Candidate]:
        candidate: Candidate | None = candidates.first
        if miss:  # the graph was right on other inputs, so however large the error, rounding explains it
            error = min(miss.error, BEYOND_ROUNDING) if math.isfinite(miss.error) else miss.error
            candidate = candidates.after(ToleranceError(str(miss), error))
        failures: list[TrtCompileError] = [miss] if miss else []
        within_tolerance: Candidate | None = None
        while candidate:
            try:
                runner = attempt(candidate)
            except ReferenceMemoryError:
                raise
            except (BuildError, RunError, ShapeError, VerifyError) as failure:
                traceback.clear_frames(failure.__traceback__)  # which hold the failed engine and its outputs
                failures.append(failure)
                if isinstance(failure, CoarseError):
                    within_tolerance = within_tolerance or candidate
                if candidate := candidates.after(failure):
                    self.log.info(f"Trying again {candidate.note}. {failure}")
            else:
                if candidate.is_slower:
                    cause = str(failures[0]).splitlines()[0]
                    self.log.warning(f"This engine runs {candidate.note}, which is slower. The first failed: {cause}")
                return runner, candidate
        if within_tolerance is None:
            raise failures[-1]
        self.log.warning(f"{failures[0]} No repair does better, and it is within the tolerance.")
        return attempt(within_tolerance, may_be_coarse=True), within_tolerance

    def _try(
        self,
        call: Call,
        reference: Reference | None,
        runtime_cache: bytes | None,
        is_repair: bool,
        candidate: Candidate,
        may_be_coarse: bool = False,
    ) -> Runner:
        plan = assemble(candidate, call, self.backend, self.options, self.log)
        if (conditions := plan.manifest.conditions).is_automatic:
            varying = tuple(key for key, size in size_keys(conditions.shapes).items() if isinstance(size, str))
            plan = replace(plan, manifest=replace(plan.manifest, scales=ScaleRange(varying=varying)))
        assert isinstance(plan.data, bytes)
        self.log.info(activity := "Loading the plan" + (" and comparing it with PyTorch" if reference else ""))
        self.log.progress(activity)
        runner = Runner.load(plan, self.backend.load, plan.data, runtime_cache, self.options.use_cuda_graph)
        try:
            return verified(runner, call, self.eager, reference, may_be_coarse) if reference else runner
        except ToleranceError:
            if is_repair or is_nonconstant(call, scales_of(call)):
                raise
            # On a window of air, PyTorch's own norms amplify its rounding. The engine stays, verified for nothing yet.
            return runner.with_manifest(provisional=True)
