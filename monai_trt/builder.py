"""From a call to a new, verified plan: probe, export, build, and compare with PyTorch."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from . import hoist, ranges, verify
from .backends import Backend
from .backends.packing import pack
from .cache.sources import Sources
from .eager import rehearse
from .errors import (
    BuildError,
    ExportError,
    NeedsPyTorch,
    OptionError,
    ReferenceMemoryError,
    ToleranceError,
    TrtCompileError,
    VerifyError,
)
from .export import Graph, Precision, Probe, TraceFailure, capture, lowered, probe, quiet
from .log import Log
from .options import Options, Profile
from .plan import Plan
from .repair import repairs
from .runner import Runner
from .signature import Call
from .twin import scratch_twin

Attempt = tuple[tuple[Profile, ...], frozenset[int]]  # shape profiles, and the floats to freeze


@dataclass(frozen=True)
class Builder:
    """Its methods run with hooks bypassed."""

    module: nn.Module
    forward: Any
    options: Options
    backend: Backend
    log: Log

    def build(self, call: Call, sources: Sources, set_up: bool) -> Runner:
        started = time.monotonic()
        shape = () if call.lead is None else tuple(call.shapes[call.lead])
        self.log.info(f"Exporting {type(self.module).__name__} for shape {shape}")
        probed = self._probe(call, sources)
        if self.options.is_part and probed.returns_views:
            raise NeedsPyTorch("It returns a view, which its parent may write through. An engine would return a copy.")
        digests = sources.digests()
        # Before the build, so that an error of the model's own comes first.
        reference = self._reference(call, probed) if self.options.verify else None

        attempts = list(self._attempts(call, probed))
        while True:
            try:
                runner = self._try(call, probed, attempts.pop(0), reference, set_up)
                break
            except TrtCompileError as error:
                if not isinstance(error, ExportError):  # it took a build, so go straight to static shapes
                    attempts = [(profiles, frozen) for profiles, frozen in attempts if not profiles]
                if not attempts or isinstance(error, OptionError | ReferenceMemoryError):
                    raise
                self.log.info(f"Trying again with more sizes or floats fixed. {error}")

        # What forward() itself changes, such as a count of its calls, does not identify a plan.
        runner.plan = replace(runner.plan, sources=sources.still(digests))
        if runner.plan.precision != self._precision:
            self.log.warning(f"{self._precision} missed the tolerance, so this engine runs in {runner.plan.precision}.")
        checked = "not verified" if runner.plan.error is None else f"error {runner.plan.error:.1e}"
        self.log.info(f"Plan ready after {time.monotonic() - started:.1f} s, {checked}")
        return runner

    def check(self, runner: Runner, call: Call, reference: verify.Reference | None = None) -> None:
        """Compares an engine with PyTorch, on the call and on others that it will serve."""
        plan = runner.plan
        reference = reference or self._reference(call, plan)
        errors = [plan.error or 0.0]
        for other in verify.other_calls(call, plan.conditions):
            try:
                expected = self._reference(other, plan)
            except Exception as error:
                raise VerifyError(f"PyTorch fails at a second shape or value: {error}") from error
            errors.append(verify.compare(plan, runner.compute(other), expected))
        errors.append(verify.compare(plan, runner.compute(call), reference))
        runner.plan = replace(plan, error=max(errors), provisional=not verify.is_telling(call))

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
                rehearse(scratch_twin(self.module), call)
        except Exception as error:
            if not verify.is_out_of_memory(error):
                raise
        raise failure

    def _reference(self, call: Call, traced: Probe | Plan) -> verify.Reference:
        tolerance = self.options.tolerance
        return verify.run_reference(self.module, self.forward, call, traced.outputs, self._precision, tolerance)

    def _attempts(self, call: Call, probed: Probe) -> Iterator[Attempt]:
        """From the engine that would serve most calls to the one that is surest to work."""
        floats = frozenset(index for index, kind in enumerate(call.family.leaves) if kind is None)
        names = call.names if self.options.input_names is None else self.options.input_names
        unlisted = floats.difference(call.positions(names))
        for profiles in [*ranges.candidates(call, self.options), ()]:
            for frozen in dict.fromkeys([probed.steering | unlisted, floats]):
                yield profiles, frozen

    def _try(
        self, call: Call, probed: Probe, attempt: Attempt, reference: verify.Reference | None, set_up: bool
    ) -> Runner:
        def captured(precision: str, plain: bool = False) -> Graph:
            target = self.backend.target(precision)
            opset = self.options.export_args.get("opset_version", target.opset)
            target = replace(target, opset=opset, rewrites=("constants",) if plain else target.rewrites)
            return capture(self.module, call, probed, target, *attempt)

        graph, precision, remaining = captured(self._precision), Precision(self._precision), None
        while True:
            try:
                return self._runner(call, probed, graph, precision, reference, set_up)
            except (BuildError, ToleranceError) as failure:
                if isinstance(failure, ToleranceError) and precision.name != "fp32":
                    remaining = remaining or repairs(
                        graph.model.graph, precision.name, failure.error, self.module, call
                    )
                    if repair := next(remaining, None):
                        self.log.info(f"The engine errs by {failure.error:.1e}. Trying {repair}.")
                        graph, precision = captured("fp32", plain=True) if repair.name == "fp32" else graph, repair
                        continue
                if not graph.rewritten:
                    raise
                # They are exact, but a backend may refuse or miscompile their unusual forms.
                self.log.info(f"Trying again without rewrites. {failure}")
                graph, precision = captured(self._precision, plain=True), Precision(self._precision)
                remaining = None

    def _runner(
        self,
        call: Call,
        probed: Probe,
        graph: Graph,
        precision: Precision,
        reference: verify.Reference | None,
        set_up: bool,
    ) -> Runner:
        hoisted = [
            call.names[index] for index in call.positions(self.options.hoist) if call.names[index] in graph.inputs
        ]
        parts = self._parts(graph, precision, hoisted)
        data = pack(parts) if len(parts) > 1 else parts[0]
        plan = Plan(
            self.backend.name,
            precision.name,
            graph.inputs,
            graph.outputs,
            probed.returns,
            graph.conditions,
            fp32_layers=tuple(sorted(precision.kept | precision.widened)),
            hoisted=tuple(hoisted) if len(parts) > 1 else (),
        )
        runner = Runner(call.family, plan, call.names, data=data)
        if reference or set_up:
            self.log.info("Setting the engine up" + (" and comparing it with PyTorch" if reference else ""))
            runner.engine = hoist.load_engine(self.backend, plan, data, None, self.options.use_cuda_graph, self.log)
        if reference:
            self.check(runner, call, reference)
        return runner

    def _parts(self, graph: Graph, precision: Precision, hoisted: list[str]) -> list[bytes]:
        with quiet():
            model = lowered(graph.model, precision)
        stages = hoist.stages(model, hoisted, graph.conditions.profiles, self.log)
        self.log.info(f"Building the {precision.name} plan with {self.backend.name}")
        try:
            return [
                self.backend.build(stage, precision.name, profiles, self.options.build_args, self.log)
                for stage, profiles in stages
            ]
        except OSError as error:
            raise BuildError(f"A temporary file cannot be written: {error}. Set TMPDIR to a disk with room.") from error
