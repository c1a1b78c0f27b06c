import os
from pathlib import Path

from tests.bundle.conftest import SEGMENTATION

LATIN_1, SHOWN = os.fsdecode(b"donn\xe9es"), r"donn\udce9es"
LOG_TO_FILE = """
[loggers]
keys = root
[handlers]
keys = file
[formatters]
keys =
[logger_root]
level = INFO
handlers = file
[handler_file]
class = FileHandler
args = ("run.log",)
"""


def test_a_bundle_under_a_latin_1_name_is_built_inspected_and_run(bundle):
    bundle.write(SEGMENTATION, {})
    Path(LATIN_1).mkdir()
    for name in ("configs", "model.pt"):
        Path(name).rename(Path(LATIN_1, name))
    Path(LATIN_1, "configs/logging.conf").write_text(LOG_TO_FILE)
    files = "['" + "', '".join(f"{LATIN_1}/{file}" for file in bundle.files) + "']"
    flags = ["--config_file", files, "--bundle_root", LATIN_1, "--trt", "network"]

    built = bundle.cli("build", *flags)
    assert f"{SHOWN}/models/network." in built.out and "Traceback" not in built.err
    assert f"{SHOWN}/models/network." in bundle.cli("inspect", f"{LATIN_1}/models/network.plan").out
    assert bundle.cli("run", *flags).table == {"network": ("engine", 0, 1, 4, 0)}
    assert f"{SHOWN}/model.pt" in Path("run.log").read_text()


def test_a_message_may_name_a_latin_1_file(bundle):
    assert SHOWN in bundle.cli("inspect", LATIN_1).error
