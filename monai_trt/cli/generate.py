"""Generate CT volumes from a label map with MAISI."""

import argparse
from dataclasses import fields
from pathlib import Path

from monai_trt.cli.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, xyz = parser.add_argument, ("X", "Y", "Z")
    add("--output", type=Path, required=True, metavar="DIR", help="folder for the volumes, previews and report.json")
    add("--model", default="demo", metavar="demo|rflow", help="a small MAISI, or the published one (default: demo)")
    add("--weights", type=Path, metavar="DIR", help="folder of the published checkpoints (default: random weights)")
    add("--mask", type=Path, metavar="FILE", help="label map, .nii or .nii.gz (default: a phantom)")
    add("--size", type=int, nargs=3, metavar=xyz, help="in voxels (default: the mask's, or the model's)")
    add("--spacing", type=float, nargs=3, metavar=xyz, help="in mm (default: covers the mask, or the model's)")
    add("--steps", type=int, metavar="N", help="denoising steps (default: the model's)")
    add("--seed", type=int, default=0, metavar="N", help="seed of the first sample; the rest count up (default: 0)")
    add("--samples", type=int, default=1, metavar="N", help="number of volumes (default: 1)")
    add("--cache", type=Path, metavar="DIR", help="folder for engines (default: monai-trt in the user's cache folder)")
    add("--eager", action="store_true", help="run in plain PyTorch, with the same weights and noise")


def run(args: argparse.Namespace) -> None:
    from torch import OutOfMemoryError

    from monai_trt.cache.store import user_cache
    from monai_trt.maisi.errors import MaisiError
    from monai_trt.maisi.job import Settings
    from monai_trt.maisi.pipeline import generate

    args.cache = args.cache or user_cache()
    try:
        generate(Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)}))
    except (MaisiError, OutOfMemoryError) as error:
        raise CommandError(error) from error
