import json

import pytest
import yaml

from monai_trt.bundle.config_files import read_config
from monai_trt.bundle.errors import BundleError

CONFIG = {"folder": "données", "trt_args": {"precision": "FP16", "dynamic_batchsize": [1, 4, 4]}}
TEXTS = {"json": json.dumps(CONFIG, indent=2, ensure_ascii=False), "yaml": yaml.dump(CONFIG, allow_unicode=True)}


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_encodings_and_line_ends_give_the_clean_files_content(tmp_path, suffix, encoding, newline):
    file = tmp_path / f"config.{suffix.upper()}"
    file.write_text(TEXTS[suffix], encoding=encoding, newline=newline)
    assert read_config(file) == CONFIG


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'{\n"a": 1\n"b": 2}', "line 3, column 1 is not valid JSON"),
        ("a.json", b"", "line 1, column 1 is not valid JSON"),
        ("a.json", b'{\n"a": "donn\xe9es"}', "line 2 is not UTF-8"),
        ("a.yaml", b"a: 1\nb: @a", "line 2, column 4 is not valid YAML"),
        ("a.yaml", b"a: \x01", "unacceptable character"),
        ("a.yaml", b"# nothing", "it holds no keys"),
        ("a.txt", b"{}", "must end in .json"),
        ("a.json", None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BundleError, match=f"cannot read .*{name}: .*{cause}"):
        read_config(tmp_path / name)
