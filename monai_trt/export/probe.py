"""One run on fake tensors, as the caller made it: under their autocast, with their dtypes and MetaTensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from monai_trt.call import tree
from monai_trt.call.signature import Call
from monai_trt.errors import ExportError, NeedsPyTorch
from monai_trt.export.adapters import adapt
from monai_trt.export.decisions import FindDecisions
from monai_trt.export.effects import Effect, Effects
from monai_trt.export.failure import NumPyUse, TraceFailure, export_error
from monai_trt.export.floats import Watched, WatchFloats
from monai_trt.export.metatensor import with_metadata, without_metadata
from monai_trt.export.quiet import quiet
from monai_trt.model.replica import make_replica
from monai_trt.plan.manifest import Output
from monai_trt.torch_internals import FakeTensorMode, storage_id

Recorder = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Probe:
    returns: tree.Tree
    outputs: tuple[Output, ...]  # the returned tensors, then the inputs that forward() wrote into
    steering: frozenset[int]  # the floats that cannot be engine inputs
    returns_views: bool  # of its inputs, or of each other
    decisions: tuple[str, ...]


def probe(module: nn.Module, call: Call, recording: Recorder) -> Probe:
    """`recording` makes a context around forward(), which gives the names that the user's code mentions."""
    with quiet():
        try:
            return _run(module, call, recording, gradients=True)
        except TraceFailure:  # autograd forbids some in-place operations that inference allows
            return _run(module, call, recording, gradients=False)


@contextmanager
def faked(
    module: nn.Module, call: Call, gradients: bool = False, recording: Recorder = nullcontext
) -> Iterator[tuple[nn.Module, list[Any]]]:
    """A fake replica and fake leaves for the call, to run inside this context."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        with mode:
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        trainable = isinstance(tensor, nn.Parameter) or tensor.requires_grad
        return made.requires_grad_(gradients and trainable and tensor.is_floating_point())

    with torch.inference_mode(False), torch.set_grad_enabled(gradients):
        replica = make_replica(module, fake)
        with recording():  # adapters read attributes too
            adapt(replica)
        leaves = [
            leaf if kind is None else fake(leaf.detach())
            for leaf, kind in zip(call.leaves, call.family.leaves, strict=True)
        ]
        # torch.compile would remember, for good, any function that it meets under a dispatch mode.
        with mode, call.autocast(), torch.compiler.set_stance("force_eager"):
            yield replica, with_metadata(leaves, call)


def _run(module: nn.Module, call: Call, recording: Recorder, gradients: bool) -> Probe:
    steering: set[int] = set()
    with faked(module, call, gradients, recording) as (replica, leaves):
        leaves = [
            Watched(leaf, frozenset([i]), steering) if type(leaf) is float else leaf for i, leaf in enumerate(leaves)
        ]
        inputs = [without_metadata(leaf) for leaf in leaves]
        args, kwargs = call.arguments(leaves)
        before = _layout((args, kwargs))
        effects, decisions = Effects(replica, inputs), FindDecisions(inputs)
        try:
            with effects, _NoNumPy(), WatchFloats(), decisions, recording() as names:
                result = replica.forward(*args, **kwargs)
        except ExportError:
            raise
        except Exception as error:
            raise export_error(error, replica) from error
        effect = effects.unrepeatable(names)
        if not effect and _layout((args, kwargs)) != before:
            effect = Effect("changes a list, a dict or the shape of a tensor that it was given", may_be_training=False)
    if effect and call.family.training and effect.may_be_training:
        raise NeedsPyTorch(f"forward() {effect.text} in training mode. Call .eval() to use an engine.")
    if effect:
        cure = " If that only fills a cache, call orig_forward() once first." if effect.may_fill_a_cache else ""
        raise ExportError(
            f"forward() of {type(module).__name__} {effect.text}, which an engine would drop or freeze.{cure}"
        )

    flatten = tree.Flattener()
    try:
        returns = _without_watchers(flatten(result))
        tree.to_json(returns)
    except tree.Unsupported as error:
        raise ExportError(
            f"forward() of {type(module).__name__} returns {error}, which an engine cannot give."
        ) from None
    tensors = [(tensor, None) for tensor in flatten.leaves] + [(inputs[i], i) for i in sorted(effects.written_inputs)]
    if not tensors:
        raise ExportError(f"forward() of {type(module).__name__} returns no tensor, so an engine has nothing to do.")
    outputs = tuple(_output(index, tensor, into, call, gradients) for index, (tensor, into) in enumerate(tensors))
    given = {id(storage := leaf.untyped_storage()): storage for leaf in inputs if isinstance(leaf, torch.Tensor)}
    returned = [without_metadata(tensor).untyped_storage() for tensor in flatten.leaves]
    views = len(given.keys() | set(map(id, returned))) < len(given) + len(returned)
    return Probe(returns, outputs, frozenset(steering), views, decisions.behind([tensor for tensor, _ in tensors]))


class _NoNumPy(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise NumPyUse
        return func(*args, **kwargs or {})


def _layout(arguments: Any) -> Any:
    flatten = tree.Flattener((Watched,), lenient=True)
    structure = flatten(arguments)
    tensors = [without_metadata(leaf) for leaf in flatten.leaves if isinstance(leaf, torch.Tensor)]
    return (
        structure,
        list(map(id, flatten.leaves)),
        [(t.shape, t.stride(), storage_id(t)) for t in tensors],
    )


def _without_watchers(node: tree.Tree) -> tree.Tree:
    """A float that is returned is frozen with the result's structure."""
    if isinstance(node, tree.Branch):
        return node._replace(children=tuple(map(_without_watchers, node.children)))
    if isinstance(node, tree.Constant) and node.kind is Watched:
        node.value.steer()
        return tree.Constant(float, float.__float__(node.value))
    return node


def _output(index: int, tensor: Any, written_to: int | None, call: Call, gradients: bool) -> Output:
    name = f"output_{index}"
    while name in call.aliases:
        name += "_"
    plain = without_metadata(tensor)
    if not all(isinstance(size, int) for size in plain.shape):
        raise ExportError(
            f"The shape of {name} depends on a tensor's values. Return a mask or a padded tensor instead."
        )
    if (
        plain.dtype.is_complex
        or plain.layout is not torch.strided
        or (plain.is_cuda and plain.device != call.family.device)
    ):
        raise ExportError(f"{name} is complex, sparse or on a second GPU, which an engine cannot give.")
    if tensor is not plain and tensor.source is None:
        raise ExportError(f"{name} takes its metadata from a slice of a batched MetaTensor. Pass x.as_tensor().")
    differentiable = plain.requires_grad if gradients else plain.is_floating_point()
    source = None if tensor is plain else tensor.source
    return Output(name, plain.dtype, list(plain.shape), plain.is_cpu, differentiable, source, written_to)
