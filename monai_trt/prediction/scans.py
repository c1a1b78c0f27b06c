"""The scans that `--input` names: files, folders of them, and folders of DICOM slices."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import xxhash

from monai_trt.runs.errors import JobError

_HEADERS, _VOXELS = (".nhdr", ".mhd", ".hdr"), (".raw", ".raw.gz", ".zraw", ".img", ".img.gz")  # of scans in two files
_ITK_ONLY = (".mha", *_HEADERS)
_VOLUMES = (".nii", ".nii.gz", ".nrrd", *_ITK_ONLY)
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
_DICOM_PREAMBLE = 128  # bytes


@dataclass(frozen=True)
class Scan:
    path: Path
    root: Path  # the folder that it was found in

    def digest(self) -> str:
        files = [self.path]
        if self.path.is_dir():
            files = _visible(self.path, Path.is_file)
        elif self.path.suffix.lower() in _HEADERS:
            files += filter(Path.is_file, map(self.path.with_suffix, _VOXELS))
        return xxhash.xxh3_128_hexdigest(" ".join(map(file_digest, files)).encode())


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def find_scans(inputs: Iterable[Path], is_output: Callable[[Path], bool]) -> list[Scan]:
    """Each scan once. Results of earlier runs are left out of a folder, since the output may lie within it."""
    scans: dict[Path, Scan] = {}
    for path in inputs:
        if not os.path.lexists(path):
            raise JobError(f"--input {path}: there is no such file or folder")
        for found in _in_folder(path, is_output) if path.is_dir() else [path]:
            scans.setdefault(found, Scan(found, path.parent if found == path else path))
    if not scans:
        raise JobError("--input names no scan. Give at least one file or folder")
    return list(scans.values())


def check_format(file: Path) -> None:
    """Without ITK, MONAI would take such a file for DICOM, and report a missing DICOM header."""
    if file.suffix.lower() in _ITK_ONLY and not find_spec("itk"):
        raise JobError(f"MONAI reads {file.suffix} files with ITK. Run `pip install itk`")


def check_series(folder: Path) -> None:
    """MONAI's readers would stack the slices of several series, and leave out those that they cannot read."""
    from pydicom import dcmread

    series = set()
    for file in _visible(folder, _is_slice):
        if not _has_dicom_mark(file):
            raise JobError(f"the slice {file.name} is damaged, or is not DICOM. Copy it again")
        series.add(dcmread(file, specific_tags=["SeriesInstanceUID"]).get("SeriesInstanceUID"))
    if len(series) > 1:
        raise JobError(f"the folder holds {len(series)} DICOM series. Give each a folder of its own")


def _in_folder(folder: Path, is_output: Callable[[Path], bool]) -> list[Path]:
    entries = [entry for entry in _walk(folder, frozenset()) if not is_output(entry)]
    volumes = [entry for entry in entries if entry.name.lower().endswith(_VOLUMES) or entry.is_dir()]
    # Pictures beside volumes are screenshots and previews.
    if found := volumes or [entry for entry in entries if entry.name.lower().endswith(_PICTURES)]:
        return found
    kinds = ", ".join(_VOLUMES + _PICTURES)
    raise JobError(f"--input {folder} holds no DICOM slices and no file that ends in {kinds}. Name others one by one")


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Every file, and every folder of slices."""
    if (real := folder.resolve()) in above:  # a link that leads back
        return
    try:
        entries = _visible(folder)
    except OSError as error:
        raise JobError(f"cannot read the folder {folder}: {error.strerror}") from error
    if any(map(_is_slice, entries)):
        yield folder
    for entry in entries:
        yield from _walk(entry, above | {real}) if entry.is_dir() else [entry]


def _visible(folder: Path, is_wanted: Callable[[Path], bool] = bool) -> list[Path]:
    """Without hidden files, such as the `._` ones that macOS leaves."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".") and is_wanted(entry))


def _is_slice(file: Path) -> bool:
    name = file.name.lower()
    if name == "dicomdir" or name.endswith(_VOLUMES + _PICTURES) or not file.is_file():
        return False
    return name.endswith(".dcm") or (os.access(file, os.R_OK) and _has_dicom_mark(file))


def _has_dicom_mark(file: Path) -> bool:
    """Read here, so that a stray file beside other scans does not call for pydicom."""
    with file.open("rb") as stream:
        stream.seek(_DICOM_PREAMBLE)
        return stream.read(4) == b"DICM"
