"""What the networks are told about an image, and the prediction that they make from it at each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from monai_trt.maisi.diffusion.steps import working_dtype
from monai_trt.maisi.labels.anatomy import LABELS, LUNG_LOBES, REGIONS, ids, relabel
from monai_trt.maisi.labels.morphology import commonest, dilate
from monai_trt.maisi.networks import Networks

_LESIONS = (*ids("hepatic tumor, pancreatic tumor, colon cancer primaries, left kidney cyst, right kidney cyst"), 176)
_HEALTHY = dict(zip(_LESIONS, ids("liver, pancreas, colon, left kidney, right kidney, brain"), strict=True))


@dataclass(frozen=True)
class Condition:
    """The networks' inputs that are the same at every step. What a model does not take is left out."""

    mask: torch.Tensor | None
    class_labels: torch.Tensor | None
    geometry: dict[str, torch.Tensor]

    @classmethod
    def of(
        cls,
        labels: torch.Tensor | None,
        spacing: Sequence[float],
        class_label: int | None,
        region: tuple[int, int] | None,
        device: torch.device,
    ) -> Self:
        """The condition for a label map, a spacing in mm, a modality's class and a range of body regions."""
        rows = {"spacing_tensor": torch.tensor(spacing)}
        if region is not None:
            rows["top_region_index_tensor"], rows["bottom_region_index_tensor"] = torch.eye(len(REGIONS))[list(region)]
        return cls(
            mask=None if labels is None else _bit_planes(labels),
            class_labels=None if class_label is None else torch.tensor([class_label], device=device),
            geometry={name: row[None].to(device, working_dtype(device)) * 100 for name, row in rows.items()},
        )

    def inputs(self, latent: torch.Tensor, timesteps: torch.Tensor) -> dict[str, Any]:
        """The arguments that the ControlNet and the UNet share."""
        return {"x": latent, "timesteps": timesteps, "class_labels": self.class_labels}

    def neutral(self, labels: torch.Tensor | None) -> Self:
        """The condition that guidance steers away from: no modality, and the same body without its tumours."""
        mask = self.mask
        if labels is not None and not torch.equal(healthy := without_tumours(labels), labels):
            mask = _bit_planes(healthy)
        return replace(self, mask=mask, class_labels=None if self.class_labels is None else self.class_labels * 0)


@dataclass(frozen=True)
class Predictor:
    """The ControlNet and the UNet as one function of the latent and the timestep."""

    networks: Networks
    condition: Condition
    neutral: Condition | None = None
    guidance: float = 0.0

    def __call__(self, latent: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        networks = self.networks
        wanted = self._predict(networks.controlnet, self.condition, latent, timesteps)
        if self.neutral is None:
            return wanted
        # Apart, the halves need no other engine and no more memory than an unguided step. As one batch of two,
        # a 512³ mask would also be too large for classic TensorRT.
        neutral = self._predict(networks.second_controlnet(), self.neutral, latent, timesteps)
        return neutral + self.guidance * (wanted - neutral)

    def first_calls(self, latent: torch.Tensor, timestep: float) -> list[Callable[[], None]]:
        """A call of the hooked UNet, and one of the hooked ControlNet if there is one. Neither needs the other."""
        timesteps, controlnet = torch.full((1,), float(timestep), device=latent.device), self.networks.controlnet

        def call_unet() -> None:
            self._predict(controlnet and controlnet.orig_forward, self.condition, latent, timesteps)

        def call_controlnet() -> None:
            controlnet(**self.condition.inputs(latent, timesteps), controlnet_cond=self.condition.mask)

        return [call_unet, call_controlnet] if controlnet else [call_unet]

    def _predict(
        self, controlnet: Callable[..., Any] | None, condition: Condition, latent: torch.Tensor, timesteps: torch.Tensor
    ) -> torch.Tensor:
        inputs = condition.inputs(latent, timesteps)
        if controlnet is not None:
            down, middle = controlnet(**inputs, controlnet_cond=condition.mask)
            inputs |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return self.networks.diffusion_unet(**inputs, **condition.geometry)


def without_tumours(labels: torch.Tensor) -> torch.Tensor:
    """A copy of the labels in which each lesion has the label of its organ."""
    healthy = relabel(labels, _HEALTHY)
    tumour = labels == LABELS["lung tumor"]
    if tumour.any():
        # It joins the lobe that touches it most, else the largest. NVIDIA's vote counts the volume's border too.
        lung = (labels >= LUNG_LOBES[0]) & (labels <= LUNG_LOBES[-1])
        lobe = commonest(labels[lung & dilate(tumour, outside=True)]) or commonest(labels[lung]) or LUNG_LOBES[0]
        healthy.masked_fill_(tumour, lobe)
    return healthy


def _bit_planes(labels: torch.Tensor) -> torch.Tensor:
    return torch.stack([(labels >> bit) & 1 for bit in range(8)])[None].to(working_dtype(labels.device))
