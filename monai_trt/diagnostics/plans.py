"""Plan files, seen from outside. Only the manifest is parsed: a plan is native code, and is never loaded here."""

import os
from pathlib import Path
from typing import Any

import torch

from monai_trt.cache.store import Entry
from monai_trt.diagnostics.machine import environment
from monai_trt.errors import CacheError, TrtCompileError

_OWN_SOURCES = "monai-trt sources"


def read_manifest(path: Path) -> tuple[Path, dict[str, Any]]:
    """The plan's own file and its record, from the path of a plan, of a link to one, or of a manifest."""
    if os.path.isdir(path):
        raise CacheError(f"{path} is a folder. Name a .plan file in it")
    if not os.path.isfile(path):
        raise CacheError(f"there is no plan file at {path}")
    entry = Entry(path.resolve().with_suffix(".plan"))
    if path.suffix not in (".plan", ".json") or entry.document() is None:
        raise CacheError(f"{path} is not a plan of monai-trt's, or its manifest {entry.manifest_path.name} is lost")
    if (record := entry.record()) is None:
        raise CacheError(f"{entry.manifest_path} is damaged, renamed, or in the format of another version")
    if entry.read() is None:
        raise CacheError(f"{entry.path} is missing or damaged: its checksum is not the manifest's")
    return entry.path, record


def misfits_of(record: dict[str, Any]) -> list[str]:
    """What differs from the environment in the plan's key, on the GPU here that comes closest."""
    devices = [torch.device("cpu")]
    if record["backend"] == "tensorrt":
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    try:
        environments = [environment(record["backend"], device) for device in devices]
    except TrtCompileError as error:
        return [str(error)]
    differences = [_differences(record["environment"], here) for here in environments]
    return min(differences, key=len, default=["it needs a GPU, and there is none"])


def _differences(built: dict[str, str], here: dict[str, str]) -> list[str]:
    """Over the names of both, since another version may have recorded fewer."""
    names = [name for name in built | here if built.get(name) != here.get(name)]
    lines = {
        name: f"{name} is {here.get(name, 'not in use')} here, and was {built.get(name, 'not recorded')}"
        for name in names
    }
    if lines.pop(_OWN_SOURCES, None) and "monai-trt" not in lines:  # which a new version implies
        lines[_OWN_SOURCES] = "monai-trt's own code has changed since"
    return list(lines.values())
