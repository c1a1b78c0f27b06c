"""An engine against PyTorch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from monai.data import MetaTensor
from torch import nn

from monai_trt.call import tree
from monai_trt.call.conditions import Conditions
from monai_trt.call.ranges import named_shapes
from monai_trt.call.signature import Call
from monai_trt.errors import ReferenceMemoryError, ToleranceError, VerifyError
from monai_trt.export.adapters import adapt
from monai_trt.model.replica import in_float32, make_replica
from monai_trt.plan.manifest import Manifest, Output
from monai_trt.torch_internals import is_out_of_memory

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2, "bf16": 5e-2}
_PRECISION_OF = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_CHUNK = 2**24  # elements compared at a time, which bounds the memory that comparing takes


@dataclass(frozen=True)
class Reference:
    """What PyTorch answers, and how close an engine must come."""

    returns: tree.Tree
    tensors: list[torch.Tensor]  # in the order of a plan's outputs
    tolerance: float
    exact: bool  # from an fp32 copy, whose dtypes are not the caller's


def run_reference(
    module: nn.Module, forward: Any, call: Call, outputs: tuple[Output, ...], precision: str, tolerance: float | None
) -> Reference:
    own = _reference_tolerance(module, call)
    exact = tolerance is not None and tolerance < own and own > TOLERANCES["fp32"]
    written = [output.written_to for output in outputs if output.written_to is not None]
    try:
        with torch.no_grad(), call.autocast(not exact), without_tf32() if exact else nullcontext():
            leaves = [leaf.clone() if index in written else leaf for index, leaf in enumerate(call.given)]
            if exact:
                leaves = [in_float32(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
                forward = adapt(make_replica(module, in_float32)).forward
            args, kwargs = call.arguments(leaves)
            flatten = tree.Flattener()
            returns = flatten(forward(*args, **kwargs))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ReferenceMemoryError(
            "PyTorch ran out of memory computing the reference, so the engine is not verified. "
            "Free some memory, use a smaller input, or set verify=False to trust the engine unchecked."
        ) from None
    tensors = [*flatten.leaves, *(leaves[index] for index in written)]
    return Reference(returns, tensors, tolerance or max(own, TOLERANCES[precision]), exact)


def _reference_tolerance(module: nn.Module, call: Call) -> float:
    dtypes = {call.family.autocast, *(kind.dtype for kind in call.family.leaves if kind)}
    dtypes.update(parameter.dtype for parameter in module.parameters())
    precisions = ["fp32", *(name for dtype, name in _PRECISION_OF.items() if dtype in dtypes)]
    if call.family.device.type == "cuda" and any(switch.fp32_precision == "tf32" for switch in _tf32_switches()):
        precisions.append("tf32")
    return max(TOLERANCES[name] for name in precisions)


def _tf32_switches() -> tuple[Any, ...]:
    cudnn: Any = torch.backends.cudnn
    return cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul


@contextmanager
def without_tf32() -> Iterator[None]:
    switches = [switch for switch in _tf32_switches() if switch.fp32_precision == "tf32"]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch in switches:
            switch.fp32_precision = "tf32"


def compare(manifest: Manifest, actual: list[torch.Tensor], reference: Reference) -> float:
    """The largest error. Raises VerifyError for a miss."""
    ours, theirs = list(tree.paths(manifest.returns)), list(tree.paths(reference.returns))
    if _outline(manifest.returns) != _outline(reference.returns):
        raise VerifyError("The engine returns another structure than PyTorch: forward() differs when it is traced.")
    checks = [
        ("".join(f"[{key}]" for key in path), index, other)
        for (path, index), (_, other) in zip(ours, theirs, strict=True)
    ]
    writes = [output.written_to for output in manifest.outputs if output.written_to is not None]
    checks += [(f" written into input {index}", back, back) for back, index in enumerate(writes, -len(writes))]

    largest = 0.0
    for where, index, other in checks:
        output, got, expected = manifest.outputs[index], actual[index], reference.tensors[other]
        name = f"{output.name} (the result{where})"
        if got.shape != expected.shape or (not reference.exact and got.dtype != expected.dtype):
            raise VerifyError(
                f"{name} is {got.dtype} {tuple(got.shape)} from the engine, "
                f"but {expected.dtype} {tuple(expected.shape)} from PyTorch."
            )
        if output.written_to is None and (output.metadata_of is not None) != isinstance(expected, MetaTensor):
            raise VerifyError(f"{name} is a MetaTensor on one side only. Pass plain tensors, with x.as_tensor().")
        error = relative_error(got, expected)
        if not error <= reference.tolerance:
            size = f"error {error:.3g}" if math.isfinite(error) else f"error {error} (NaN or infinite values)"
            finer = "" if manifest.precision == "fp32" else "a finer precision such as 'fp32', "
            raise ToleranceError(
                f"The {manifest.precision} engine misses PyTorch on {name}: {size}, "
                f"tolerance {reference.tolerance:.3g}. "
                f"Try {finer}a larger tolerance if that error is acceptable, or hooking submodules instead.",
                error,
            )
        largest = max(largest, error)
    return largest


def _outline(node: tree.Tree) -> Any:
    if isinstance(node, tree.Branch):
        return node.kind.__qualname__, node.keys, [_outline(child) for child in node.children]
    return None if isinstance(node, tree.Leaf) or node.kind is torch.dtype else repr(node)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative L2 error, or absolute if `expected` is all zero. Non-finite values must be the same on both sides."""
    difference = norm = 0.0
    expected = expected.as_subclass(torch.Tensor).detach()
    for got, wanted in zip(actual.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK), strict=True):
        got, wanted = got.double(), wanted.to(got.device, got.dtype).double()
        same = (got == wanted) | (got.isnan() & wanted.isnan())
        difference += float((got - wanted).masked_fill_(same, 0).square_().sum())
        norm += float(wanted.nan_to_num(0, 0, 0).square_().sum())
    return math.sqrt(difference / norm if norm else difference)


def is_telling(call: Call) -> bool:
    """False for a window of air, or one of NaN: agreeing on it says little about an engine."""
    if call.lead is None:
        return True
    image = call.leaves[call.lead].detach()
    rows = image.flatten(2) if image.ndim > 2 and image.shape[2:].numel() > 1 else image.reshape(1, -1)
    if rows.shape[-1] < 2 or not rows.numel():
        return True
    low, high = rows.aminmax(dim=-1)
    return bool((low != high).any() & ~low.isnan().any())


def other_calls(call: Call, conditions: Conditions) -> Iterator[Call]:
    """The call with other values of its floats, and for each profile at another shape that the plan admits."""
    free = [
        type(leaf) is float and name not in conditions.floats for name, leaf in zip(call.names, call.given, strict=True)
    ]
    if any(free):  # forward() may treat the tensor that stood for a float differently
        yield call.with_leaves(
            [0.75 * leaf + 0.3 if is_free else leaf for leaf, is_free in zip(call.given, free, strict=True)]
        )
    own = named_shapes(call)
    for profile in conditions.profiles:
        corners = [own | {name: tuple(shapes[corner]) for name, shapes in profile.items()} for corner in range(3)]
        corners.append({name: _doubled_batch(shape, name in conditions.batched()) for name, shape in own.items()})
        admitted = (shapes for shapes in corners if shapes != own and conditions.profile_for(shapes) is not None)
        if shapes := next(admitted, None):
            yield call.with_leaves(
                [_resized(leaf, shapes[name]) for name, leaf in zip(call.names, call.given, strict=True)]
            )


def _doubled_batch(shape: tuple[int, ...], batched: bool) -> tuple[int, ...]:
    return (2 * shape[0], *shape[1:]) if batched else shape


def _resized(leaf: Any, shape: tuple[int, ...]) -> Any:
    for axis, size in enumerate(shape):
        if (length := leaf.shape[axis]) != size:
            index = torch.arange(size, device=leaf.device) % max(length, 1)
            leaf = leaf.index_select(axis, index) if length else leaf.new_ones(shape)
    return leaf
