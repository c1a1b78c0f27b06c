"""The files that `--mask` names."""

import logging
from pathlib import Path

from monai_trt.maisi.errors import MaisiError
from monai_trt.values import escaped

logger = logging.getLogger(__name__)

_MASKS = (".nii", ".nii.gz")
_NOTES = (".csv", ".json", ".md", ".tsv", ".txt")  # data sets come with these, and nobody takes them for masks
_NAMED = 10


def list_masks(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise MaisiError(f"no mask file at {path}")
    # Names that start with a dot are left by macOS and by unfinished copies.
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    masks = [entry for entry in entries if entry.name.lower().endswith(_MASKS)]
    others = [entry for entry in entries if not entry.name.lower().endswith(_MASKS + _NOTES)]
    if not masks:
        found = f". It holds {_describe(others)}" if others else ""
        raise MaisiError(f"no .nii or .nii.gz file in the mask folder {path}{found}")
    if others:
        logger.warning(escaped(f"Only .nii and .nii.gz files in {path} are read, so not {_describe(others)}"))
    return masks


def _describe(entries: list[Path]) -> str:
    names = ", ".join(entry.name + "/" * entry.is_dir() for entry in entries[:_NAMED])
    more = f" and {len(entries) - _NAMED} more" if len(entries) > _NAMED else ""
    return f"{names}{more}. To use a mask, save it as NIfTI directly in that folder"
