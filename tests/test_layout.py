"""What import-linter cannot check of the layout."""

import re
from pathlib import Path

import monai_trt

PACKAGE = Path(monai_trt.__file__).parent


def test_no_folder_is_crowded():
    for folder in (file.parent for file in PACKAGE.rglob("__init__.py")):
        assert sum(file.is_file() for file in folder.iterdir()) <= (12 if folder == PACKAGE else 20), folder


def test_one_file_uses_what_is_private_to_torch():
    private = re.compile(r"""(?<!["\w.])(torch|nn)(\.\w+)*(\.| import )_[a-zA-Z]""")
    assert [file.name for file in PACKAGE.rglob("*.py") if private.search(file.read_text())] == ["torch_internals.py"]
