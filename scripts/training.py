"""A training loop that runs for a given time."""

import logging
import time
from collections.abc import Callable, Iterable

import torch

logger = logging.getLogger(__name__)

_WARM_UP = 0.05  # the share of the time in which the learning rate rises
_REPORTS = 10


def train(
    name: str, weights: Iterable[torch.Tensor], batch_loss: Callable[[], torch.Tensor], seconds: float, peak_rate: float
) -> list[dict[str, float]]:
    """Minimise `batch_loss`, and return its course. The rate follows the clock, so a slow device anneals too."""
    trained = [weight for weight in weights if weight.requires_grad]
    optimiser = torch.optim.Adam(trained, betas=(0.9, 0.95), fused=True)

    def step(rate: float) -> torch.Tensor:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        loss = batch_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        return loss.detach()

    step(0.0).item()  # off the clock, since cuDNN chooses its kernels here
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
