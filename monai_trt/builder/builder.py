"""From a call to a new, verified plan: probe, export, and try the candidates until one passes."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from torch import nn

from monai_trt.backends import Backend
from monai_trt.builder import verify
from monai_trt.builder.assembly import assemble
from monai_trt.builder.candidates import Candidate, Candidates
from monai_trt.builder.repair import repairs
from monai_trt.cache.sources import Sources
from monai_trt.call import ranges
from monai_trt.call.signature import Call
from monai_trt.errors import (
    BuildError,
    ExportError,
    NeedsPyTorch,
    ReferenceMemoryError,
    RunError,
    ShapeError,
    TrtCompileError,
    VerifyError,
)
from monai_trt.export.capture import Export, capture
from monai_trt.export.failure import TraceFailure
from monai_trt.export.probe import Probe, probe
from monai_trt.model.eager import rehearse
from monai_trt.model.replica import scratch_replica
from monai_trt.options import Options, Profile
from monai_trt.plan.manifest import Manifest
from monai_trt.reporting import Log
from monai_trt.runtime.runner import Runner
from monai_trt.torch_internals import is_out_of_memory


@dataclass(frozen=True)
class Builder:
    """Its methods run with hooks bypassed."""

    module: nn.Module
    forward: Any
    options: Options
    backend: Backend
    log: Log

    def build(self, call: Call, sources: Sources) -> Runner:
        started = time.monotonic()
        shape = () if call.lead is None else tuple(call.shapes[call.lead])
        self.log.announce("export", f"Exporting {type(self.module).__name__} for shape {shape}")
        probed = self._probe(call, sources)
        if self.options.is_part and probed.returns_views:
            raise NeedsPyTorch("It returns a view, which its parent may write through. An engine would return a copy.")
        digests = sources.digests()
        # Before the build, so that an error of the model's own comes first.
        reference = self._reference(call, probed) if self.options.verify else None
        runner = self._first_to_pass(self._candidates(call, probed), call, reference)

        manifest = runner.plan.manifest
        if manifest.precision != self._precision:
            self.log.warning(f"{self._precision} missed the tolerance, so this engine runs in {manifest.precision}.")
        checked = "not verified" if manifest.error is None else f"error {manifest.error:.1e}"
        self.log.info(f"Plan ready after {time.monotonic() - started:.1f} s, {checked}")
        # What forward() itself changes, such as a count of its calls, does not identify a plan.
        return runner.with_manifest(sources=sources.still(digests))

    def check(self, runner: Runner, call: Call, reference: verify.Reference | None = None) -> Runner:
        """Compares an engine with PyTorch, on the call and on others that it will serve."""
        manifest = runner.plan.manifest
        reference = reference or self._reference(call, manifest)
        errors = [manifest.error or 0.0]
        for other in verify.other_calls(call, manifest.conditions):
            try:
                expected = self._reference(other, manifest)
            except Exception as error:
                raise VerifyError(f"PyTorch fails at a second shape or value: {error}") from error
            errors.append(verify.compare(manifest, runner.compute(other), expected))
        errors.append(verify.compare(manifest, runner.compute(call), reference))
        return runner.with_manifest(error=max(errors), provisional=not verify.is_telling(call))

    @property
    def _precision(self) -> str:
        return self.backend.precision(self.options.precision)

    def _probe(self, call: Call, sources: Sources) -> Probe:
        try:
            return probe(self.module, call, sources.recording)
        except TraceFailure as error:
            failure = error
        # If these inputs are simply wrong, the model's own error says so best.
        try:
            if call.is_real():
                rehearse(scratch_replica(self.module), call)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        raise failure

    def _reference(self, call: Call, traced: Probe | Manifest) -> verify.Reference:
        tolerance = self.options.tolerance
        return verify.run_reference(self.module, self.forward, call, traced.outputs, self._precision, tolerance)

    def _candidates(self, call: Call, probed: Probe) -> Candidates:
        target = self.backend.target(self._precision)
        target = replace(target, opset=self.options.export_args.get("opset_version", target.opset))
        export = partial(capture, self.module, call, probed, target)
        floats = frozenset(index for index, kind in enumerate(call.family.leaves) if kind is None)
        names = call.names if self.options.input_names is None else self.options.input_names
        least_frozen = probed.steering | floats.difference(call.positions(names))
        widest, frozen = self._widest(export, ranges.candidates(call, self.options), [least_frozen, floats])
        is_dynamic = bool(widest.conditions.profiles)

        def fixed(failure: TrtCompileError) -> Export:
            """A wrong result may also come from a float that forward() met as a tensor."""
            return export((), frozen if is_dynamic and not isinstance(failure, VerifyError) else floats)

        cures = partial(repairs, module=self.module, call=call)
        return Candidates(
            widest, fixed if is_dynamic or frozen != floats else None, self.backend, self._precision, cures
        )

    def _widest(
        self, export: Callable[..., Export], dynamic: list[tuple[Profile, ...]], freezings: list[frozenset[int]]
    ) -> tuple[Export, frozenset[int]]:
        """The export that serves most calls, and the floats that it has frozen. Only a trace can tell which it is."""
        *wider, surest = product([*dynamic, ()], dict.fromkeys(freezings))
        for profiles, frozen in wider:
            try:
                return export(profiles, frozen), frozen
            except ExportError as error:
                self.log.info(f"Exporting again with more sizes or floats fixed. {error}")
        return export(*surest), surest[1]

    def _first_to_pass(self, candidates: Candidates, call: Call, reference: verify.Reference | None) -> Runner:
        candidate = candidates.first
        while True:
            try:
                return self._try(candidate, call, reference)
            except ReferenceMemoryError:
                raise
            except (BuildError, RunError, ShapeError, VerifyError) as failure:
                traceback.clear_frames(failure.__traceback__)  # which hold the failed engine and its outputs
                if (following := candidates.after(failure)) is None:
                    raise
                self.log.info(f"Trying again {following.note}. {failure}")
                candidate = following

    def _try(self, candidate: Candidate, call: Call, reference: verify.Reference | None) -> Runner:
        plan = assemble(candidate, call, self.backend, self.options, self.log)
        assert isinstance(plan.data, bytes)
        self.log.info("Loading the plan" + (" and comparing it with PyTorch" if reference else ""))
        runner = Runner.load(plan, self.backend.load, plan.data, None, self.options.use_cuda_graph, self.log)
        return self.check(runner, call, reference) if reference else runner
