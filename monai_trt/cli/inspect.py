"""Show what a plan takes and returns, and whether it fits this machine."""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monai_trt.cli.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a .plan file, or the .json manifest beside it")


def run(args: argparse.Namespace) -> None:
    file, record = _read(args.path)
    misfits = list(_misfits(record))
    inputs = [(name, dtype, record["conditions"]["shapes"].get(name, [])) for name, dtype in record["inputs"].items()]
    tensors = _tensors([*inputs, *((item["name"], item["dtype"], item["shape"]) for item in record["outputs"])])
    facts = {
        "plan": [f"{file} ({file.stat().st_size / 2**20:.1f} MiB)"],
        "backend": [record["backend"]],
        "precision": [_precision(record)],
        "inputs": tensors[: len(inputs)],
        "outputs": tensors[len(inputs) :],
        "ranges": list(_ranges(record["conditions"]["profiles"])) or ["none: the shapes are fixed"],
        "error": [_error(record)],
        "built with": [f"{name} {version}" for name, version in record["environment"].items()],
        "fits here": ["no, so it would be built again", *misfits] if misfits else ["yes"],
    }
    for label, lines in facts.items():
        print(f"{label:12}" + f"\n{'':12}".join(lines))


def _read(path: Path) -> tuple[Path, dict[str, Any]]:
    """Only the manifest is parsed: a plan is native code, and is never loaded here."""
    if not os.path.isfile(path):
        raise CommandError(f"there is no plan file at {path}")

    from monai_trt.cache.store import Entry

    entry = Entry(path.resolve().with_suffix(".plan"))
    if path.suffix not in (".plan", ".json") or entry.manifest() is None:
        raise CommandError(f"{path} is not a plan of monai-trt's, or its manifest {entry.manifest_path.name} is lost")
    if (record := entry.record()) is None:
        raise CommandError(f"{entry.manifest_path} is damaged, renamed, or in the format of another version")
    if entry.read() is None:
        raise CommandError(f"{entry.path} is missing or damaged: its checksum is not the manifest's")
    return entry.path, record


def _tensors(tensors: list[tuple[str, str, list[int | str]]]) -> list[str]:
    """Sizes that vary are named n0, n1 and so on, in the place of the exporter's arbitrary symbols."""
    symbols: dict[str, str] = {}

    def size(value: int | str) -> str:
        return re.sub(r"\bs\d+\b", lambda found: symbols.setdefault(found[0], f"n{len(symbols)}"), str(value))

    return [f"{name}: {dtype} [{', '.join(map(size, shape))}]" for name, dtype, shape in tensors]


def _ranges(profiles: list[dict[str, list[list[int]]]]) -> Iterator[str]:
    for index, profile in enumerate(profiles, 1):
        for name, (low, best, high) in profile.items():
            yield (f"profile {index}, " if len(profiles) > 1 else "") + f"{name}: min {low}, opt {best}, max {high}"


def _precision(record: dict[str, Any]) -> str:
    repaired = len(record["fp32_layers"])
    return record["precision"] + (f", with {repaired} of its layers in fp32 to meet the tolerance" if repaired else "")


def _error(record: dict[str, Any]) -> str:
    if record["error"] is None:
        return "not verified"
    caveat = ", on a constant input only" if record["provisional"] else ""
    return f"{record['error']:.1e} (relative L2, verified against PyTorch{caveat})"


def _misfits(record: dict[str, Any]) -> Iterator[str]:
    """What differs from the environment in the plan's key, on the GPU here that comes closest."""
    import torch

    from monai_trt import TrtCompileError
    from monai_trt.backends import choose_backend
    from monai_trt.cache.key import library_versions

    devices = [torch.device("cpu")]
    if record["backend"] == "tensorrt":
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not devices:
        yield "it needs a GPU, and there is none"
        return
    try:
        environments = [library_versions() | choose_backend(record["backend"], gpu).environment() for gpu in devices]
    except TrtCompileError as error:
        yield str(error)
        return
    differences = [
        [
            f"{name} is {here.get(name, 'not in use')} here"
            for name, built in record["environment"].items()
            if here.get(name) != built
        ]
        for here in environments
    ]
    yield from min(differences, key=len)
