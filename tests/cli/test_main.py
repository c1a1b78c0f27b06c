import subprocess
import sys

import pytest

from monai_trt import TrtCompileError
from monai_trt.cli import generate, main


def test_the_module_exits_with_the_commands_status_and_no_traceback(tmp_path):
    command = [sys.executable, "-m", "monai_trt", "generate", "--output", str(tmp_path), "--steps", "0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("monai-trt: error: --steps must be from 1 to 1000, not 0\n")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "argv", [[], ["paint"], ["generate"], ["generate", "--out", "x"], ["generate", "--output", "x", "--seed", "one"]]
)
def test_wrong_usage_gives_one_line(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("monai-trt: error: ")


@pytest.mark.parametrize(
    ("error", "code", "message"), [(TrtCompileError("why"), 1, "error: why"), (KeyboardInterrupt(), 130, "interrupted")]
)
def test_a_command_that_stops_gives_one_line(monkeypatch, capsys, error, code, message):
    def stop(args):
        raise error

    monkeypatch.setattr(generate, "run", stop)
    assert main(["generate", "--output", "x"]) == code
    assert capsys.readouterr().err == f"monai-trt: {message}\n"
