"""The public data behind accuracy.py, kept in a folder that can travel to an offline host.

The brain is the ICBM 152 2009a template of Fonov, Collins and their colleagues at the Montreal Neurological
Institute, as nilearn ships it. The photographs come with scikit-image, which credits each one.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

CLASSIFIER = "resnet18.a1_in1k"


def gather(parts: Collection[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if "segmentation" in parts:
        _save_template(folder)
    if "classifier" in parts:
        _save_classifier(folder)
        _save_photographs(folder)


def read_template(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The T1 image in 0..1, and its labels: 1 for grey matter and 2 for white."""
    with np.load(folder / "template.npz") as saved:
        return torch.from_numpy(saved["scan"]) / 255, torch.from_numpy(saved["tissues"]).long()


def read_classifier(folder: Path) -> dict[str, torch.Tensor]:
    return torch.load(folder / "classifier.pt", weights_only=True)


def read_photographs(folder: Path) -> list[torch.Tensor]:
    """RGB in 0..1, channels first."""
    with np.load(folder / "photographs.npz") as saved:
        return [torch.from_numpy(np.atleast_3d(saved[name])).movedim(2, 0).expand(3, -1, -1) / 255 for name in saved]


def _save_template(folder: Path) -> None:
    from nilearn import datasets

    loaders = (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    scan, grey, white = (load(resolution=1).get_fdata() for load in loaders)
    tissues = np.argmax([1 - grey - white, grey, white], axis=0)
    brain = tuple(slice(index.min(), index.max() + 1) for index in tissues.nonzero())
    grey_levels = (255 * scan / scan.max()).round().astype(np.uint8)
    np.savez_compressed(folder / "template.npz", scan=grey_levels[brain], tissues=tissues[brain].astype(np.uint8))


def _save_classifier(folder: Path) -> None:
    import timm

    torch.save(timm.create_model(CLASSIFIER, pretrained=True).state_dict(), folder / "classifier.pt")


def _save_photographs(folder: Path) -> None:
    from skimage import data

    names = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "rocket")
    photographs = [getattr(data, name)() for name in names]
    np.savez_compressed(folder / "photographs.npz", *photographs, data.stereo_motorcycle()[0])
