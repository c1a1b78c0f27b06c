"""Small networks and steps that the tests' configs name. Each has the habits of one of the zoo's."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import nn


class Save:
    """Postprocessing that keeps each prediction, whatever its structure."""

    def __init__(self, output_dir):
        self.folder = Path(output_dir)

    def __call__(self, item):
        self.folder.mkdir(exist_ok=True)
        torch.save(item["pred"], self.folder / f"{len(list(self.folder.iterdir()))}.pt")
        return item


class Branches(nn.Module):
    """Returns a dict of equal shapes, so that only the values can show a mix-up."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Conv2d(1, 2, 3, padding=1) for name in ("nucleus", "distance", "kind")})

    def forward(self, x):
        return {name: head(x) for name, head in self.heads.items()}


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        fine = self.fine(x).relu()
        return [fine, self.coarse(fine)]


class ClassHead(nn.Module):
    """Only the prompt has a batch, and a bare squeeze() removes it when it is 1."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 4)

    def forward(self, features, class_vector):
        masks = self.embedding(class_vector).squeeze() @ features.flatten(2)
        return masks.view(1, -1, *features.shape[2:])


class Prompted(nn.Module):
    def __init__(self, prompt):
        super().__init__()
        self.image_encoder, self.class_head = nn.ModuleDict({"encoder": Pyramid()}), ClassHead()
        self.prompt = prompt

    def forward(self, x):
        levels = self.image_encoder.encoder(x)
        return self.class_head(levels.pop() + levels.pop(), torch.tensor(self.prompt)[:, None])


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Dropout(0.0))
        self.out = nn.Conv2d(4, 2, 1)

    def forward(self, x, timesteps, context=None):
        return self.out(self.layers(x) + timesteps.float().sin().view(-1, 1, 1, 1))


@torch.no_grad()
def sample(latent, denoiser, autoencoder, output_dir):
    """In training mode, and past the autoencoder's forward()."""
    for step in (2, 1, 0):
        latent = latent - denoiser(latent, timesteps=torch.tensor([step]), context=None)
    Save(output_dir)({"pred": autoencoder.decode_stage_2_outputs(latent)})


class Branching(nn.Conv2d):
    """Cannot be exported."""

    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def survive(evaluator):
    with suppress(RuntimeError):
        evaluator.run()
