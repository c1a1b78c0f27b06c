"""Output files, each of which appears whole or not at all."""

import io
import json
import os
import tempfile
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import nibabel as nib
import numpy as np
from isal import igzip_threaded

from monai_trt.maisi.errors import MaisiError

_THREADS = 8  # enough to outrun a disk. The bytes do not depend on their number


def make_folder(folder: Path) -> None:
    """Make `folder` and try it, so that a run does not find out at its end."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError as error:
        raise MaisiError(f"cannot write in the folder {folder}: that is a file. Name a folder") from error
    except OSError as error:
        raise MaisiError(f"cannot write in the folder {folder}: {error.strerror}") from error


def write_volume(stream: BinaryIO, voxels: np.ndarray, affine: np.ndarray, description: str) -> None:
    """As .nii.gz. It is fastest for an array in Fortran's order."""
    volume = nib.Nifti1Image(voxels, affine)
    # Readers differ in which of NIfTI's two affines they trust, but a qform cannot hold a shear.
    axes = affine[:3, :3] / nib.affines.voxel_sizes(affine)
    volume.set_qform(affine, code="aligned" if np.allclose(axes.T @ axes, np.eye(3), atol=1e-4) else "unknown")
    volume.header.set_xyzt_units("mm")
    volume.header.set_slope_inter(1, 0)
    volume.header["descrip"] = description
    # The header alone: nibabel would seek, which the compressor cannot, and copy each slice while it holds the GIL.
    header = io.BytesIO()
    volume.header.write_to(header)
    with igzip_threaded.open(stream, "wb", compresslevel=1, threads=_THREADS) as packed:
        packed.write(header.getvalue())
        packed.write(voxels.ravel("F").view(np.uint8).data)


def write_json(file: Path, content: Any) -> None:
    with whole(file) as stream:
        stream.write(json.dumps(content, indent=2, default=os.fspath).encode() + b"\n")


@contextmanager
def whole(file: Path) -> Iterator[BinaryIO]:
    """A stream that takes the place of `file` once the block has ended well."""
    partial = file.with_name(f".{file.name}.{uuid.uuid4().hex}.part")
    try:
        with partial.open("wb") as stream:
            yield stream
        partial.replace(file)
    except OSError as error:
        raise MaisiError(f"cannot write {file}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path, names: Collection[str]) -> None:
    """Those that a killed run left on its way to these files."""
    for partial in folder.glob(".*.part"):
        if partial.name[1:].rsplit(".", 2)[0] in names:
            partial.unlink(missing_ok=True)
