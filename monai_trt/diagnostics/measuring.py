"""What a benchmark needs: errors as verification measures them, a hook's own costs, and a peer's plain engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from monai_trt.backends import choose_backend
from monai_trt.builder.agreement import relative_error
from monai_trt.builder.reference import without_tf32
from monai_trt.export.quiet import quiet
from monai_trt.hook import hooks_under
from monai_trt.reporting import Log
from monai_trt.runtime.cuda.timing import unit_seconds
from monai_trt.torch_internals import tree_leaves

__all__ = ["bare_engine", "layer_times", "plain_engine", "relative_error", "unit_seconds", "without_tf32"]


def bare_engine(model: nn.Module, inputs: dict[str, Any]) -> Callable[[], object]:
    """Runs a hooked model's engine without any of the checks of a call."""
    call, runner, *_ = hooks_under(model)[""].answer((), inputs)
    feeds = runner.inputs(call)
    return lambda: runner.engine(feeds, 0)


def layer_times(model: nn.Module, inputs: dict[str, Any]) -> list[tuple[str, float]]:
    """Returns the name and the milliseconds of each layer of a hooked model's engine."""
    call, runner, *_ = hooks_under(model)[""].answer((), inputs)
    return runner.engine.layer_times(runner.inputs(call), 0)


def plain_engine(network: nn.Module, inputs: dict[str, Any], precision: str) -> Callable[[], list[torch.Tensor]]:
    """Returns a run of torch's unchanged ONNX export in a default engine."""
    backend = choose_backend("auto", next(network.parameters()).device)
    with quiet():
        program = torch.onnx.export(
            network, kwargs=inputs, opset_version=backend.target(precision).opset, verbose=False
        )
    assert program is not None
    engine = backend.load(backend.build(program.model, precision, (), {}, Log(None, "peer")), None, False)
    feeds = {str(value.name): x for value, x in zip(program.model.graph.inputs, tree_leaves(inputs), strict=True)}
    names = [str(value.name) for value in program.model.graph.outputs]

    def run() -> list[torch.Tensor]:
        outputs = engine(feeds, 0)
        return [outputs[name] for name in names]

    return run
