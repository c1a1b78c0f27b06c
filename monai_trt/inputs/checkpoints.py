"""What a file is, when `torch.load` could not read it."""

import pickle
import re
import zipfile
from pathlib import Path

import torch

SAFETENSORS = (
    "is in the safetensors format, not that of torch.save. Use the .pt file of these weights, "
    "or make one with torch.save(safetensors.torch.load_file(FILE), NEW_FILE)"
)
_FETCH_AGAIN = "Delete it, and copy or download it again"
_OLD_FORMAT = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)  # of torch before 1.6


def checkpoint_fault(file: Path) -> str | None:
    """A message that names the file, its fault and the way out. `None` if its form is not what is wrong."""
    try:
        with file.open("rb") as stream:
            start = stream.read(256)
    except OSError as error:
        return f"cannot read the checkpoint {file}: {error.strerror}"
    if not start:
        return f"the checkpoint {file} is empty. {_FETCH_AGAIN}"
    if start.startswith(b"version https://git-lfs"):
        return f"{file} is a Git LFS pointer, not the checkpoint. Run `git lfs pull` in its repository"
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)", start, re.IGNORECASE):
        return f"{file} is a web page, not the checkpoint. Download the file itself, after any login that the page asks"
    if start[4:10] == b'\0\0\0\0{"':  # the header's length in eight bytes, and then the header
        return f"{file} {SAFETENSORS}"
    if _is_truncated(file, start):
        return f"the checkpoint {file} is truncated: it ends after {file.stat().st_size:,} bytes. {_FETCH_AGAIN}"
    if not start.startswith((b"PK", b"\x80")):  # a zip archive, or a pickle
        return f"{file} is not a file that torch.save wrote. Check that it is the right one, and unpack an archive"
    return None


def _is_truncated(file: Path, start: bytes) -> bool:
    if start.startswith(b"PK"):
        return not zipfile.is_zipfile(file)  # which looks for the index at its end
    if not start.startswith(_OLD_FORMAT):
        return False
    try:  # this format has no index, so only reading it tells
        torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        return not isinstance(error, pickle.UnpicklingError)
    return False
