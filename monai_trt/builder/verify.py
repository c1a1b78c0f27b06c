"""Compares an engine with PyTorch: against the tolerance, and in half precision against autocast's own error.

An error within the tolerance can still cost a small class its Dice score.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from monai.data import MetaTensor

from monai_trt.builder.agreement import are_labels, label_fault, relative_error
from monai_trt.builder.reference import EagerReference, Reference
from monai_trt.call import tree
from monai_trt.call.conditions import Conditions
from monai_trt.call.corners import neighbours
from monai_trt.call.ranges import named_shapes
from monai_trt.call.scales import ScaleRange, Scales, is_size, size_keys
from monai_trt.call.signature import Call
from monai_trt.errors import CheckError, CoarseError, ReferenceMemoryError, RunError, ToleranceError, VerifyError
from monai_trt.options import Shape
from monai_trt.plan.manifest import Manifest
from monai_trt.runtime.overflow import are_finite
from monai_trt.runtime.runner import Runner, scales_of
from monai_trt.torch_internals import is_out_of_memory

_TIE = 4  # tolerances, of a value or of the typical one, by which a single value may be off
_GROWN = 1.5  # times the largest error so far, beyond which an engine is compared with autocast again
Values = dict[str, tuple[torch.Tensor, torch.Tensor]]  # by name: what an engine gives, and what PyTorch does

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TIMES = 4
_FEW = 8  # on fewer values, autocast's own error may be small by chance


def verified(
    runner: Runner, call: Call, eager: EagerReference, reference: Reference | None = None, may_be_coarse: bool = False
) -> Runner:
    """Compares an engine with PyTorch, and gives it with that in its manifest. Raises VerifyError for a miss."""
    manifest, scales = runner.plan.manifest, scales_of(call)
    reference = reference or eager.run(call, manifest)
    is_new = manifest.error is None or (manifest.provisional and is_nonconstant(call, scales))
    errors = [manifest.error or 0.0]
    for other in other_calls(call, manifest.conditions) if is_new else ():
        errors.append(_error_on(other, runner, eager))
    actual = _computed(runner, call)
    error = compare_outputs(manifest, actual, call, eager, reference)
    if not may_be_coarse and is_nonconstant(call, scales) and (is_new or error > _GROWN * errors[0]):
        require_near_autocast(partial(_values, manifest, actual), error, call, eager, manifest, reference)
    headrooms = [headroom for headroom in (reference.headroom, manifest.headroom) if headroom is not None]
    headroom = min(headrooms) if headrooms and manifest.precision == "fp16" else None
    slack = reference.tolerance / error if error else math.inf
    checked, has_new_size = manifest.scales, any(map(is_size, manifest.scales.beyond(scales)))
    if manifest.conditions.is_automatic and (is_new or has_new_size) and is_nonconstant(call, scales):
        checked = _with_neighbours(runner, call, eager, is_new)
    return runner.with_manifest(
        error=max(error, *errors),
        tolerance=reference.tolerance,
        provisional=(is_new or manifest.provisional) and not is_nonconstant(call, scales),
        scales=checked.after_pass(scales, slack, math.inf if headroom is None else headroom),
        headroom=headroom,
        gives_non_finite=manifest.gives_non_finite or not are_finite(actual),
    )


def _error_on(other: Call, runner: Runner, eager: EagerReference) -> float:
    """Returns the engine's error on a call that was made up. Raises VerifyError for a miss."""
    manifest = runner.plan.manifest
    try:
        expected = eager.run(other, manifest)
    except ReferenceMemoryError:
        raise
    except Exception as cause:
        raise VerifyError(f"PyTorch fails at a second shape or value: {cause}") from cause
    return compare_outputs(manifest, _computed(runner, other), other, eager, expected)


def _with_neighbours(runner: Runner, call: Call, eager: EagerReference, is_new: bool) -> ScaleRange:
    """Compares an automatic range at a larger and a smaller size than the call's, so that those between need no run.

    Returns the plan's scales with the sizes that passed. A new plan must pass at one, and must not miss at the larger.
    """
    manifest, own = runner.plan.manifest, named_shapes(call)
    checked, failures = manifest.scales, []
    others = [shapes for shapes in neighbours(manifest.conditions, own) if shapes != own and not checked.misses]
    for shapes in others:
        if is_new or checked.after_pass(size_keys(own)).beyond(size_keys(shapes)):
            try:
                _error_on(resized(call, shapes), runner, eager)
            except (MemoryError, RuntimeError) as error:  # of which our own errors are some
                if not (isinstance(error, RunError | VerifyError) or is_out_of_memory(error)):
                    raise
                failures.append(error)
                if is_new and shapes is others[0] and not _lacks_memory(error):
                    raise
            else:
                checked = checked.after_pass(size_keys(shapes))
    if is_new and others and len(failures) == len(others):
        raise VerifyError(f"The range could not be verified at a second size. {failures[-1]}")
    return checked


def _lacks_memory(error: BaseException) -> bool:
    return isinstance(error, ReferenceMemoryError) or is_out_of_memory(error)


def _computed(runner: Runner, call: Call) -> list[torch.Tensor]:
    """Computes a call that PyTorch has answered, so a failed check is the engine's miss."""
    try:
        return runner.compute(call)
    except (CheckError, torch.linalg.LinAlgError) as error:
        raise _miss(runner.plan.manifest, "a check", str(error).rstrip("."), math.nan) from None


def _values(manifest: Manifest, actual: list[torch.Tensor], reference: Reference) -> Values:
    pairs = {name: (got, wanted) for name, got, wanted in _pairs(manifest, actual, replace(reference, exact=True))}
    for site, got in zip(manifest.decisions, actual[len(manifest.outputs) :], strict=True):
        if (expected := reference.decisions.get(site)) is not None and expected.shape == got.shape:
            pairs[f"the values before {site}"] = got, expected
    return {name: pair for name, pair in pairs.items() if not are_labels(*pair)}


def compare_outputs(
    manifest: Manifest, actual: list[torch.Tensor], call: Call, eager: EagerReference, reference: Reference
) -> float:
    """The error against the first of PyTorch's answers that the engine meets. Raises VerifyError if it meets none."""
    try:
        return _compare(manifest, actual, reference)
    except ToleranceError as error:
        miss = error
    # If labels differ only at near ties, PyTorch gives the engine's once its values are nudged towards the engine's.
    ours = dict(zip(manifest.decisions, actual[len(manifest.outputs) :], strict=True))
    steer = partial(_nudged, ours, reference.tolerance)
    # And where autocast itself is off, an engine may side with fp32.
    for exact in [False] * bool(ours) + [True] * (eager.is_coarse(call) and not reference.exact):
        with suppress(ToleranceError, ReferenceMemoryError):
            return _compare(manifest, actual, eager.run(call, manifest, exact, steer))
    raise miss


def _nudged(ours: dict[str, torch.Tensor], tolerance: float, site: str, theirs: torch.Tensor) -> torch.Tensor:
    theirs = theirs.as_subclass(torch.Tensor)
    if ours[site].shape != theirs.shape:
        return theirs
    sizes = theirs.nan_to_num(0, 0, 0).abs_()
    bound = sizes.clamp_(min=sizes.norm() / math.sqrt(max(sizes.numel(), 1))).mul_(_TIE * tolerance)
    return ours[site].to(theirs.device).clamp(theirs - bound, theirs + bound)


def _compare(manifest: Manifest, actual: list[torch.Tensor], reference: Reference) -> float:
    """The largest error of the values. Labels pass or fail."""
    errors = []
    for site, got in zip(manifest.decisions, actual[len(manifest.outputs) :], strict=True):
        if (expected := reference.decisions.get(site)) is not None and expected.shape == got.shape:
            errors.append(_error(manifest, f"the values before {site.split(':')[-3]}", got, expected, reference))
    is_explained = 0 < len(manifest.decisions) == len(errors)
    for name, got, expected in _pairs(manifest, actual, reference):
        if not are_labels(got, expected):
            errors.append(_error(manifest, name, got, expected, reference))
        elif fault := label_fault(got, expected, reference.tolerance, is_explained):
            share = float((got != expected.to(got.device)).count_nonzero()) / got.numel()
            raise _miss(manifest, name, fault, share)
    return max(errors, default=0.0)


def _pairs(
    manifest: Manifest, actual: list[torch.Tensor], reference: Reference
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each output's name and its two tensors, which agree in all but their values."""
    trees = {"the result": (manifest.returns, reference.returns), "the attribute": (manifest.notes, reference.notes)}
    if any(_outline(ours) != _outline(theirs) for ours, theirs in trees.values()):
        raise VerifyError("The engine returns another structure than PyTorch: forward() differs when it is traced.")
    checks = [
        (what + "".join(f"[{key}]" for key in path), index, other)
        for what, (ours, theirs) in trees.items()
        for (path, index), (_, other) in zip(tree.paths(ours), tree.paths(theirs), strict=True)
    ]
    writes = [output.written_to for output in manifest.outputs if output.written_to is not None]
    checks += [
        (f"the result written into input {index}", back, back) for back, index in enumerate(writes, -len(writes))
    ]
    for where, index, other in checks:
        output, got, expected = (
            manifest.outputs[index],
            actual[: len(manifest.outputs)][index],
            reference.tensors[other],
        )
        name = f"{output.name} ({where})"
        if got.shape != expected.shape or (not reference.exact and got.dtype != expected.dtype):
            raise VerifyError(
                f"{name} is {got.dtype} {tuple(got.shape)} from the engine, "
                f"but {expected.dtype} {tuple(expected.shape)} from PyTorch."
            )
        if output.written_to is None and (output.metadata_of is not None) != isinstance(expected, MetaTensor):
            raise VerifyError(f"{name} is a MetaTensor on one side only. Pass plain tensors, with x.as_tensor().")
        yield name, got, expected.as_subclass(torch.Tensor)


def _error(manifest: Manifest, name: str, got: torch.Tensor, expected: torch.Tensor, reference: Reference) -> float:
    if (error := relative_error(got, expected)) <= reference.tolerance:
        return error
    size = f"error {error:.3g}" if math.isfinite(error) else f"error {error} (NaN or infinite values)"
    raise _miss(manifest, name, f"{size}, tolerance {reference.tolerance:.3g}", error)


def _miss(manifest: Manifest, name: str, fault: str, error: float) -> ToleranceError:
    finer = "" if manifest.precision == "fp32" else "a finer precision such as 'fp32', "
    return ToleranceError(
        f"The {manifest.precision} engine misses PyTorch on {name}: {fault}. "
        f"Try {finer}a larger tolerance if that error is acceptable, or hooking submodules instead.",
        error,
    )


def _outline(node: tree.Tree) -> Any:
    if isinstance(node, tree.Branch):
        return node.kind.__qualname__, node.keys, repr(node.context), [_outline(child) for child in node.children]
    return None if isinstance(node, tree.Leaf) or node.kind is torch.dtype else repr(node)


def is_nonconstant(call: Call, scales: Scales) -> bool:
    """Whether the main input varies. Agreement on a window of air, or of NaN, says little about an engine."""
    return call.lead is None or math.prod(call.shapes[call.lead]) < 2 or f"{call.names[call.lead]}.1/spread" in scales


def other_calls(call: Call, conditions: Conditions) -> Iterator[Call]:
    """The call with other values of its floats, and for each declared profile at another shape that the plan admits."""
    free = [
        type(leaf) is float and name not in conditions.floats for name, leaf in zip(call.names, call.given, strict=True)
    ]
    if any(free):  # forward() may treat the tensor that stood for a float differently
        yield call.with_leaves(
            [0.75 * leaf + 0.3 if is_free else leaf for leaf, is_free in zip(call.given, free, strict=True)]
        )
    own = named_shapes(call)
    for profile in () if conditions.is_automatic else conditions.profiles:
        corners = [own | {name: tuple(shapes[corner]) for name, shapes in profile.items()} for corner in range(3)]
        corners.append({name: _doubled_batch(shape, name in conditions.batched()) for name, shape in own.items()})
        admitted = (shapes for shapes in corners if shapes != own and conditions.profile_for(shapes) is not None)
        if shapes := next(admitted, None):
            yield resized(call, shapes)


def resized(call: Call, shapes: dict[str, Shape]) -> Call:
    """Returns the call with its tensors cut or repeated to these shapes."""
    return call.with_leaves([_resized(leaf, shapes[name]) for name, leaf in zip(call.names, call.given, strict=True)])


def _doubled_batch(shape: tuple[int, ...], batched: bool) -> tuple[int, ...]:
    return (2 * shape[0], *shape[1:]) if batched else shape


def _resized(leaf: Any, shape: tuple[int, ...]) -> Any:
    for axis, size in enumerate(shape):
        if (length := leaf.shape[axis]) != size:
            index = torch.arange(size, device=leaf.device) % max(length, 1)
            leaf = leaf.index_select(axis, index) if length else leaf.new_ones(shape)
    return leaf


def require_near_autocast(
    values_of: Callable[[Reference], Values],
    error: float,
    call: Call,
    eager: EagerReference,
    manifest: Manifest,
    reference: Reference,
) -> None:
    """Raises CoarseError if an output errs over four times as much as under autocast in the asked precision.

    `error` is the engine's against `reference`. Up to the format's epsilon, which is about four times the error of one
    rounding, nothing is run. There is no verdict if PyTorch lacks the memory, or cannot run the model under autocast.
    """
    if (half := _HALVES.get(eager.precision)) is None or error <= (floor := torch.finfo(half).eps):
        return
    is_exact = reference.exact or not _has_halves(call, eager)
    try:
        exact = values_of(reference if is_exact else eager.run(call, manifest, exact=True))
        ours = {name: relative_error(*pair) for name, pair in exact.items()}
        suspects = [name for name in ours if ours[name] > floor * (_TIMES if exact[name][0].numel() < _FEW else 1)]
        if suspects and (reference.exact or call.spec.autocast != half):
            under_autocast = replace(call, spec=call.spec._replace(autocast=half))
            reference = replace(eager, tolerance=None).run(under_autocast, manifest)
        rounded = values_of(reference) if suspects else {}
    except (RuntimeError, TypeError, ValueError):
        return
    for name in (name for name in suspects if name in rounded):
        if ours[name] > _TIMES * (theirs := relative_error(rounded[name][1], exact[name][1])):
            raise CoarseError(
                f"The {manifest.precision} engine errs by {ours[name]:.2g} on {name}, and autocast by {theirs:.2g}.",
                ours[name],
            )


def _has_halves(call: Call, eager: EagerReference) -> bool:
    """Whether the call uses fp16 or bf16. TF32 is near enough to fp32 to measure both sides by."""
    dtypes = {call.spec.autocast, *(kind.dtype for kind in call.spec.leaves if kind)}
    return not set(_HALVES.values()).isdisjoint(dtypes.union(each.dtype for each in eager.module.parameters()))
