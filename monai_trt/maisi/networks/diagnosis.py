"""What a file is that torch could not load as a checkpoint, and what to do about it."""

import pickle
import zipfile
from pathlib import Path

from monai_trt.maisi.errors import first_line

SAFETENSORS = (
    "is in the safetensors format, not PyTorch's. Use the .pt file, or convert it: "
    "torch.save what safetensors.torch.load_file returns, with the entries that docs/generate.md lists"
)
_AGAIN = "Delete it, and copy or download it again"
_ZIP, _OLD_FORMAT = b"PK\3\4", b"\x80\x02\x8a\x0a"  # how torch.save starts a file, since and before torch 1.6


def diagnose(file: Path, error: Exception) -> str:
    """The rest of a sentence that starts with the file's name."""
    try:
        with file.open("rb") as stream:
            start = stream.read(512)
    except OSError as refusal:
        return f"cannot be opened: {refusal.strerror}"
    if not start:
        return f"is empty. {_AGAIN}"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository"
    if start[4:9] == b"\0\0\0\0{":  # the length of its JSON header, in eight bytes, and then the header
        return SAFETENSORS
    if b"<html" in start.lower() or b"<!doctype html" in start.lower():
        return "is a web page, not the weights. Delete it, and download from the file's raw link, logged in if need be"
    if _ZIP.startswith(start[:4]) and not zipfile.is_zipfile(file):
        return f"is truncated: its end is missing. {_AGAIN}"
    if start.startswith(_ZIP) and isinstance(error, pickle.UnpicklingError):
        return "holds objects that are not safe to load. Save it again with only tensors, numbers, lists and dicts"
    if start.startswith(_OLD_FORMAT):
        if isinstance(error, pickle.UnpicklingError):
            return f"is truncated, or holds objects that are not safe to load. {_AGAIN}, or save only its tensors"
        return f"is truncated or damaged ({first_line(error)}). {_AGAIN}"
    if start.startswith(_ZIP):
        return f"is damaged, or is another kind of zip archive ({first_line(error)}). {_AGAIN}, or unpack it"
    return "is not a file that torch.save wrote. Check that it is the right one, and unpack it if it is an archive"
