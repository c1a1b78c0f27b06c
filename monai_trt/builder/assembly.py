"""Cuts a candidate into steps, and has the backend build those that PyTorch does not run."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from monai_trt.backends import Backend
from monai_trt.builder.candidates import Candidate
from monai_trt.call.signature import Call
from monai_trt.errors import BuildError
from monai_trt.graph import onnx_file
from monai_trt.graph.partition import Part, extract, partition, split_hoisted
from monai_trt.graph.precision import lowered
from monai_trt.graph.samples import separates_samples
from monai_trt.graph.sizes import profiles_of_part
from monai_trt.graph.torch_operator import DOMAIN, is_step
from monai_trt.options import Options, Profile
from monai_trt.plan.manifest import Manifest
from monai_trt.plan.plan import Plan
from monai_trt.process.silence import silenced
from monai_trt.reporting import Log
from monai_trt.runtime.steps import StoredStep, serialised


def assemble(candidate: Candidate, call: Call, backend: Backend, options: Options, log: Log) -> Plan:
    """Builds a plan that is not yet verified. Raises BuildError."""
    export, precision = candidate.export, candidate.precision
    hoisted = [call.names[index] for index in call.positions(options.hoist) if call.names[index] in export.inputs]
    with silenced():
        model = lowered(candidate.model, precision)
    graphs = _graphs(model, hoisted, export.conditions.profiles, log)
    log.announce("build", f"Building the {precision.name} plan with {backend.name}")

    def build(graph: ir.Model, ranges: tuple[Profile, ...]) -> bytes:
        return backend.build(graph, precision.name, ranges, options.build_args, log)

    try:
        *once, each_call = [_steps(graph, ranges, build, log) for graph, ranges in graphs]
    except OSError as error:
        raise BuildError(f"A temporary file cannot be written: {error}. Set TMPDIR to a disk with room.") from error
    manifest = Manifest(
        backend.name,
        precision.name,
        export.inputs,
        export.outputs,
        export.returns,
        export.conditions,
        fp32_layers=tuple(sorted(precision.kept | precision.widened)),
        hoisted=tuple(hoisted) if once else (),
        decisions=export.decisions,
        notes=export.notes,
        separates_samples=separates_samples(candidate.model.graph),
        checks=[check._asdict() for check in candidate.checks],
    )
    data = serialised(_names(model.graph.outputs), once[0] if once else [], each_call)
    return Plan(call.spec, call.names, manifest, data)


def _steps(model: ir.Model, profiles: tuple[Profile, ...], build: Callable[..., bytes], log: Log) -> list[StoredStep]:
    operators = [str(node.name) for node in model.graph.all_nodes() if is_step(node)]
    if not operators:
        return [StoredStep(_names(model.graph.inputs), False, build(model, profiles))]
    try:
        parts = partition(model, is_step)
        ranges = {part: profiles_of_part(part, model, profiles) for part in parts if isinstance(part, ir.Model)}
    except ValueError as error:
        raise BuildError(f"Only PyTorch can run {operators[0]}, but the graph cannot be cut there: {error}.") from None
    log.info(f"PyTorch runs {', '.join(operators)} between the engines")

    def step(part: Part) -> StoredStep:
        if isinstance(part, ir.Model):
            part.opset_imports.pop(DOMAIN, None)
            return StoredStep(_names(part.graph.inputs), False, build(part, ranges[part]))
        operands = [value for value in dict.fromkeys(part.inputs) if value is not None and not value.is_initializer()]
        return StoredStep(_names(operands), True, onnx_file.to_bytes(extract(model, operands, list(part.outputs))))

    return list(map(step, parts))


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def _graphs(
    model: ir.Model, hoisted: list[str], profiles: tuple[Profile, ...], log: Log
) -> list[tuple[ir.Model, tuple[Profile, ...]]]:
    """With their profiles: the hoisted work and the rest, or the model alone if nothing is hoisted."""
    try:
        if hoisted and (split := split_hoisted(model, hoisted)):
            return [(graph, profiles_of_part(graph, model, profiles)) for graph in split]
        problem = "no work depends on them alone"
    except ValueError as error:
        problem = str(error)
    if hoisted:
        log.info(f"{', '.join(hoisted)} not hoisted: {problem}.")
    return [(model, profiles)]
