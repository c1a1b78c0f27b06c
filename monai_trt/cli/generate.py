"""Generate CT and MR volumes, and their labels, with MAISI."""

import argparse
from dataclasses import fields

from monai_trt.cli.errors import CommandError
from monai_trt.errors import ReferenceMemoryError, TrtCompileError

_XYZ = ("X", "Y", "Z")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `generate`."""
    add = parser.add_argument_group("the run").add_argument
    add("--output", required=True, metavar="DIR", help="folder for the volumes, previews and lists")
    add("--seed", type=int, default=0, metavar="N", help="seed of the first sample; the rest count up (default: 0)")
    add("--samples", type=int, default=1, metavar="N", help="number of volumes (default: 1)")
    add("--overwrite", action="store_true", help="replace finished volumes that other settings made, unless edited")

    add = parser.add_argument_group("the model").add_argument
    models = "demo (a toy; the default), rflow, ddpm, rflow-mr, rflow-mr-brain, or a network config in JSON"
    add("--model", default="demo", metavar="NAME|CONFIG", help=models)
    add("--weights", metavar="DIR", help="folder of the published checkpoints")
    add("--download", action="store_true", help="fetch missing checkpoints from Hugging Face")
    add("--random-weights", action="store_true", help="run without weights, for timing; the volumes show no anatomy")

    add = parser.add_argument_group("the mask (default: a phantom)").add_argument
    add("--mask", metavar="FILE|DIR", help="a label map, .nii or .nii.gz, or a folder of them")
    add("--with", dest="with_", nargs="+", metavar="NAME", help="use only masks with these labels, subfolders included")
    add("--augment", action="store_true", help="zoom each mask's body, and deform and move its tumours, by the seed")
    sizes = "generate masks, as in liver=0.5, or liver=0.3:0.7 to draw a size for each seed"
    add("--anatomy-size", type=_size, nargs="+", metavar="NAME=SIZE", help=sizes)
    add("--mask-steps", type=int, metavar="N", help="denoising steps for a generated mask (default: 1000)")
    add("--image-only", action="store_true", help="use no mask and no ControlNet, and write no labels")
    add("--anatomy", nargs="+", metavar="NAME", help="write only these labels, numbered from 1 in this order")

    add = parser.add_argument_group("the image").add_argument
    add("--size", type=int, nargs=3, metavar=_XYZ, help="in voxels (default: the mask's, or the model's)")
    add("--spacing", type=float, nargs=3, metavar=_XYZ, help="in mm (default: covers the mask, or the model's)")
    add("--modality", metavar="NAME", help="such as ct, mri_t1 or mri_flair (default: the model's)")
    add("--region", nargs=2, metavar=("TOP", "BOTTOM"), help="for ddpm: head, chest, abdomen or pelvis")
    add("--guidance", type=float, metavar="SCALE", help="classifier-free guidance; 0 is off (default: the model's)")
    add("--seamless", action="store_true", help="decode the volume as a whole, with no tiles and no seams")
    add("--steps", type=int, metavar="N", help="denoising steps (default: the model's)")
    solvers = "for rectified flow; multistep needs fewer --steps, but is untried on the published weights"
    add("--solver", choices=("euler", "multistep"), default="euler", help=f"{solvers} (default: euler)")
    add("--retries", type=int, metavar="N", help="after a failed quality check (default: 2 with given weights, else 0)")
    add("--dtype", choices=("float32", "int16"), default="float32", help="of the image's file (default: float32)")

    add = parser.add_argument_group("memory and speed").add_argument
    add("--tile", type=int, nargs=3, metavar=_XYZ, help="the decoder's window, in latent voxels (default: by size)")
    add("--overlap", type=float, metavar="FRACTION", help="shared by neighbouring tiles (default: by size)")
    add(
        "--max-memory",
        type=float,
        metavar="GB",
        help="GPU memory to stay within, with smaller tiles or slabs if need be",
    )
    add("--cache", metavar="DIR", help="folder for engines (default: monai-trt in the user's cache folder)")
    add("--eager", action="store_true", help="run in plain PyTorch, with the same weights and noise")


def run(args: argparse.Namespace) -> None:
    """Generates the volumes. Raises a `CommandError` that names the flag to change."""
    from torch import OutOfMemoryError

    from monai_trt.maisi import MaisiError, Sampler, generate
    from monai_trt.maisi.job.settings import Settings

    settings = {field.name: getattr(args, field.name) for field in fields(Settings)}
    settings["anatomy_size"] = dict(args.anatomy_size or ())
    if len(settings["anatomy_size"]) < len(args.anatomy_size or ()):
        raise CommandError("--anatomy-size names an organ twice")
    try:
        generate(Sampler(**settings), args.output, seed=args.seed, samples=args.samples, overwrite=args.overwrite)
    except MaisiError as error:
        raise CommandError(error) from error
    except (OutOfMemoryError, ReferenceMemoryError) as error:
        smaller = "--size" if args.seamless else "--tile"
        raise CommandError(
            f"out of memory. Set --max-memory to what the GPU has, or take a smaller {smaller}"
        ) from error
    except TrtCompileError as error:
        raise CommandError(f"{error.problem}\n  Add --eager to generate in PyTorch.") from error


def _size(text: str) -> tuple[str, float | list[float]]:
    name, _, size = text.rpartition("=")
    try:
        return name, [*map(float, size.split(":", 1))] if ":" in size else float(size)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=SIZE, as in liver=0.5 or hepatic_tumor=0.2:0.6"
        ) from None
