"""Which files in the output folder a run may replace: only those that monai-trt wrote, and never its own masks."""

import json
import os
import stat
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_trt.maisi.errors import MaisiError

STAMP = "Synthetic, by monai-trt"
REPORT = "report.json"

_HEAD = 4096  # bytes, in which our volumes and previews have their stamp
_NIFTI_HEADER = 348
_PNG_START, _REPORT_START = b"\x89PNG\r\n\x1a\n", b'{\n  "settings": {\n    "output": '


def sample_files(folder: Path, seed: int) -> dict[str, Path]:
    """All that writing this seed replaces or removes."""
    names = {"image": f"image_{seed}.nii.gz", "label": f"label_{seed}.nii.gz", "preview": f"preview_{seed}.png"}
    return {kind: folder / name for kind, name in names.items()}


def check_replaceable(folder: Path, seeds: Iterable[int], masks: Sequence[Path]) -> None:
    inputs = {_identity(mask) for mask in masks} - {None}
    if _identity(folder) in inputs:
        raise MaisiError(f"{folder} holds the masks, which the output would replace or join. Choose another --output")
    for file in (*(file for seed in seeds for file in sample_files(folder, seed).values()), folder / REPORT):
        if _identity(file) in inputs:
            raise MaisiError(f"{file} is a mask of this run, which would replace it. Choose another --output")
        if _is_foreign(file):
            raise MaisiError(
                f"{file} is not monai-trt's, and this run would remove it. Move it, or choose another --output"
            )


def _identity(path: Path) -> tuple[int, int] | None:
    """The same under every name and link."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _is_foreign(file: Path) -> bool:
    try:
        return not (stat.S_ISREG(file.stat().st_mode) and _is_ours(file))
    except FileNotFoundError:  # perhaps only since a moment ago, if another run shares the folder
        return file.is_symlink()
    except (OSError, zlib.error):
        return os.path.lexists(file)


def _is_ours(file: Path) -> bool:
    """A file that starts like ours, but was cut off before its stamp, holds nothing to lose and counts as ours."""
    if file.name == REPORT:
        return _is_report(file.read_bytes())
    with file.open("rb") as stream:
        head = stream.read(_HEAD)
    if file.suffix == ".png":
        content, cut_off = head, _PNG_START.startswith(head[: len(_PNG_START)]) and b"IDAT" not in head
    else:
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16)
        content = unpacker.decompress(head, _NIFTI_HEADER)
        cut_off = len(content) < _NIFTI_HEADER and not unpacker.eof
    return STAMP.encode() in content or (cut_off and len(head) < _HEAD)


def _is_report(content: bytes) -> bool:
    try:
        return "monai_trt" in json.loads(content)["versions"]
    except ValueError:
        return _REPORT_START.startswith(content[: len(_REPORT_START)])
    except (KeyError, TypeError, RecursionError):
        return False
