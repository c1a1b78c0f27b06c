"""Output files, each of which appears whole or not at all."""

import gzip
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import nibabel as nib
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from monai_trt.maisi.errors import MaisiError


def make_folder(folder: Path) -> None:
    """Make `folder` and try it, so that a run does not find out at its end."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MaisiError(f"cannot write in the folder {folder}: {error.strerror}") from error


def write_volume(file: Path, voxels: np.ndarray, affine: np.ndarray) -> None:
    volume = nib.Nifti1Image(voxels, affine)
    # Readers differ in which of NIfTI's two affines they trust.
    volume.set_qform(affine, code="aligned")
    volume.header.set_xyzt_units("mm")
    with _whole(file) as stream, gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as packed:
        volume.to_stream(packed)


def write_picture(file: Path, picture: Image.Image, description: str) -> None:
    info = PngInfo()
    info.add_text("Description", description)
    with _whole(file) as stream:
        picture.save(stream, "PNG", pnginfo=info)


def write_json(file: Path, content: Any) -> None:
    with _whole(file) as stream:
        stream.write(json.dumps(content, indent=2, default=os.fspath).encode() + b"\n")


@contextmanager
def _whole(file: Path) -> Iterator[BinaryIO]:
    partial = file.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with partial.open("wb") as stream:
            yield stream
        partial.replace(file)
    except OSError as error:
        raise MaisiError(f"cannot write {file}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)
