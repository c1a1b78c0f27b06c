import io
import json
from fractions import Fraction

import pytest
import torch

from monai_trt.inputs.checkpoints import checkpoint_fault


def saved(content=None, zipped=True):
    torch.save(content or {"weight": torch.ones(1000)}, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def safetensors():
    header = json.dumps({"weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html>Sign in</html>", "is a web page"),
        (safetensors(), "safetensors format"),
        (saved()[:3000], "truncated: it ends after 3,000 bytes"),
        (saved(zipped=False)[:3000], "truncated: it ends after 3,000 bytes"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(tmp_path, content, fault):
    file = tmp_path / "model.pt"
    if content is not None:
        file.write_bytes(content)
    assert fault in checkpoint_fault(file) and str(file) in checkpoint_fault(file)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("content", [None, {"unsafe": Fraction(1, 2)}])
def test_a_whole_checkpoint_has_no_fault(tmp_path, zipped, content):
    (tmp_path / "model.pt").write_bytes(saved(content, zipped))
    assert checkpoint_fault(tmp_path / "model.pt") is None
