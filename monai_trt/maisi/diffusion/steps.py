"""From noise to a latent, under rectified flow or DDPM."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import torch
from tqdm import tqdm

from monai_trt.maisi.schedulers import DDPMScheduler, RFlowScheduler
from monai_trt.runs.distributed import shows_progress

logger = logging.getLogger(__name__)

LAST_SEED = 2**32 - 1  # torch's CPU generator ignores higher bits, so a larger seed would repeat a smaller one


def working_dtype(device: torch.device) -> torch.dtype:
    """The dtype of the networks' inputs: fp16 on a GPU, and else fp32."""
    return torch.float16 if device.type == "cuda" else torch.float32


def warn_of_skipped_steps(scheduler: Any, steps: int, flag: str) -> None:
    """Warns if a DDPM scheduler gets fewer steps than it was trained with, which leaves noise."""
    if isinstance(scheduler, DDPMScheduler) and steps < scheduler.num_train_timesteps:
        logger.warning("DDPM needs all %d steps: %s %d leaves noise", scheduler.num_train_timesteps, flag, steps)


class Noise:
    """All that is random in one sample. It draws what NVIDIA's scripts draw from torch's generators for this seed."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self._device = seed, device
        self._first_shape: tuple[int, ...] | None = None  # of a latent that was drawn on the host
        self._ahead: Future[torch.Tensor] | None = None
        self._on_host = torch.Generator().manual_seed(seed)
        self.generator = self._on_host if device.type == "cpu" else torch.Generator(device).manual_seed(seed)

    def latent(self, shape: Sequence[int], image_only: bool = False) -> torch.Tensor:
        """The next random latent, with a batch of one. With `image_only` it is drawn on the device, in fp32."""
        if image_only:
            return torch.randn(1, *shape, generator=self.generator, device=self._device)
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.result().shape[1:] != tuple(shape):
            ahead = None
            self._on_host.manual_seed(self.seed)
        self._first_shape = self._first_shape or tuple(shape)
        return (ahead.result() if ahead else self._drawn(shape)).to(self._device)

    def following(self, seed: int) -> "Noise":
        """The noise of a later seed. A thread draws its first latent, in the shape of this one's.

        A GPU would otherwise idle while the host draws, which takes a thirtieth of a volume's time.
        """
        noise = Noise(seed, self._device)
        if self._first_shape and noise.generator is not noise._on_host:
            thread = ThreadPoolExecutor(1)
            noise._ahead = thread.submit(noise._drawn, self._first_shape)
            thread.shutdown(wait=False)
        return noise

    def _drawn(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.randn(1, *shape, generator=self._on_host).to(working_dtype(self._device))


def denoise(
    predict: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    scheduler: Any,
    latent: torch.Tensor,
    steps: int,
    generator: torch.Generator,
    solver: str = "euler",
) -> torch.Tensor:
    """Returns the latent after `steps` of the scheduler. Timesteps stay on the host, so no step waits for the GPU.

    The `solver` "multistep" is for rectified flow, and takes the place of the scheduler's own step.
    """
    flows = isinstance(scheduler, RFlowScheduler)
    # The flow's timesteps are rounded to fp16. Given tensors, as by NVIDIA's scripts, they round as they do there.
    sizes = {"input_img_size_numel": torch.tensor(latent.shape[2:].numel())} if flows else {}
    scheduler.set_timesteps(steps, **sizes)
    times = pairwise([*scheduler.timesteps, 0])
    multistep = _AdamsBashforth() if solver == "multistep" else None

    for now, then in tqdm(times, desc="denoising", total=steps, leave=False, disable=not shows_progress()):
        prediction = predict(latent, torch.full((1,), float(now), device=latent.device))
        if multistep:
            stepped = multistep.step(latent, prediction, (float(now) - float(then)) / scheduler.num_train_timesteps)
        else:
            extra = {"next_timestep": then} if flows else {"generator": generator}
            stepped = scheduler.step(prediction, now, latent, **extra)[0]
        latent = stepped.to(latent.dtype)  # one whose dtype drifted would ask for a second engine
    return latent


class _AdamsBashforth:
    """The two-step method, for steps of any length. It is of second order, with one velocity for each step."""

    def __init__(self) -> None:
        self._last: tuple[torch.Tensor, float] | None = None

    def step(self, latent: torch.Tensor, velocity: torch.Tensor, length: float) -> torch.Tensor:
        """Moves with the velocity that the last two give for the middle of this step. The first step is Euler's."""
        middle = velocity = velocity.float()
        if self._last:
            earlier, last_length = self._last
            middle = velocity.lerp(earlier, -length / (2 * last_length))
        if length:  # in fp16, two of very many timesteps may be equal
            self._last = velocity, length
        return torch.add(latent, middle, alpha=length)
