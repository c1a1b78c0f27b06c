"""A training loop that runs for a given time."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import cast

import torch

logger = logging.getLogger(__name__)

_WARM_UP = 0.05  # the share of the time in which the learning rate rises
_REPORTS = 10
_MUON_GAIN = 5  # Muon's learning rate over Adam's
_DECAY = 0.05  # Muon's steps never shrink, so without it the activations could outgrow fp16


class Muon:
    """Keller Jordan's Muon: momentum, orthogonalised. In so brief a run it gets much further than Adam.

    PyTorch's own takes only matrices, one at a time. This takes convolutions' weights, all of one shape together.
    """

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self.groups: dict[torch.Size, list[torch.Tensor]] = defaultdict(list)
        for weight in weights:
            self.groups[weight.shape].append(weight)
        self.momenta = {shape: torch.zeros_like(torch.stack(group)) for shape, group in self.groups.items()}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for shape, group in self.groups.items():
            gradients = torch.stack([cast(torch.Tensor, weight.grad) for weight in group])
            momentum = self.momenta[shape].lerp_(gradients, 0.1)
            updates = _orthogonalise(gradients.lerp(momentum, 0.9).flatten(2)).view_as(gradients)
            torch._foreach_mul_(group, 1 - rate * _DECAY)
            torch._foreach_sub_(group, updates.unbind(), alpha=rate)


def _orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """Bring each matrix's singular values near 1, by Newton-Schulz steps."""
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
        matrices = matrices.baddbmm(polynomial, matrices, beta=3.4445)
    return matrices


def _is_hidden_convolution(weight: torch.Tensor) -> bool:
    return weight.shape[2:] == (3, 3, 3) and len(weight) >= 8


def train(
    name: str, weights: Iterable[torch.Tensor], batch_loss: Callable[[], torch.Tensor], seconds: float, peak_rate: float
) -> list[dict[str, float]]:
    """Minimise `batch_loss`, and return its course. The rate follows the clock, so a slow device anneals too."""
    trained = [weight for weight in weights if weight.requires_grad]
    muon = Muon(filter(_is_hidden_convolution, trained))
    adam = torch.optim.Adam([weight for weight in trained if not _is_hidden_convolution(weight)], betas=(0.9, 0.95))

    def step(rate: float) -> torch.Tensor:
        adam.param_groups[0]["lr"] = rate
        loss = batch_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        adam.step()
        muon.step(_MUON_GAIN * rate)
        for weight in trained:
            weight.grad = None
        return loss.detach()

    step(0.0).item()  # off the clock, since cuDNN chooses its algorithms here
    start, steps, progress = time.monotonic(), 0, 0.0
    history: list[dict[str, float]] = []
    losses = []
    while progress < 1:
        losses.append(step(peak_rate * min(progress / _WARM_UP, 1, 2 * (1 - progress))))
        steps, progress = steps + 1, (time.monotonic() - start) / seconds
        if progress >= (len(history) + 1) / _REPORTS:  # only now, since reading a loss waits for the GPU
            history.append({"step": steps, "loss": torch.stack(losses).mean().item()})
            logger.info("%s: %.0f s, step %d, loss %.5f", name, progress * seconds, steps, history[-1]["loss"])
            losses.clear()
    return history
