"""Raises for a call that has failed one of its plan's checks."""

from collections.abc import Callable, Sequence

import torch

from monai_trt.call.download import queue_download
from monai_trt.errors import BadIndexError, CheckError
from monai_trt.graph.checks import Check
from monai_trt.process.patches import do_nothing
from monai_trt.runtime.engine import Tensors
from monai_trt.runtime.overlap import is_capturing

Wait = Callable[[], None]


class Checker:
    """Makes a plan's checks of indices and assertions on each call."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self._checks = checks
        self._passed: set[tuple[torch.Size, ...]] = set()  # the inputs' shapes

    def of_inputs(self, inputs: Tensors, device: torch.device) -> Wait:
        """Queues the checks of inputs on the current stream. The returned function waits, and raises CheckError."""
        return _queue(self._checks, inputs) if self._checks and not is_capturing(device) else do_nothing

    def of_results(self, results: Tensors, inputs: Tensors, device: torch.device) -> Wait:
        """Does the same for an engine's results. Sizes are checked once, so that later calls need not wait for it."""
        if not self._checks or is_capturing(device):
            return do_nothing
        shapes = tuple(tensor.shape for tensor in inputs.values())
        due = [check for check in self._checks if not (check.is_of_sizes and shapes in self._passed)]
        queued = _queue(due, results)

        def wait() -> None:
            queued()
            self._passed.add(shapes)

        return wait


def _queue(checks: Sequence[Check], tensors: Tensors) -> Wait:
    due = [check for check in checks if check.tensor in tensors and tensors[check.tensor].numel()]
    if not due:
        return do_nothing
    extremes = [extreme for check in due for extreme in _extremes(tensors[check.tensor])]
    downloaded = queue_download(torch.stack(extremes).view(-1, 2))

    def wait() -> None:
        for check, (least, most) in zip(due, downloaded().tolist(), strict=True):
            if least < check.lowest or most > check.highest:
                raise _error(check, least if least < check.lowest else most)

    return wait


def _extremes(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    return tensor.aminmax() if tensor.ndim else (tensor, tensor)


def _error(check: Check, value: float) -> CheckError:
    if not check.is_of_index:
        return CheckError(f"{check.message}.")
    is_an_input = isinstance(value, int)  # and not a count of failures
    detail = f" {check.tensor!r} holds {value}, and must lie from {check.lowest} to {check.highest}."
    return BadIndexError(f"{check.message}.{detail * is_an_input}")
