"""A long build shows itself to a person, and to nobody else."""

import io
import logging
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from tqdm import tqdm

from monai_trt import ExportError, reporting, save
from monai_trt.cli import _log_to_stderr
from monai_trt.process import progress
from monai_trt.process.progress import shown
from monai_trt.process.threads import is_alone
from monai_trt.reporting import Log
from tests.helpers import Net, check, rand, record

pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
pytestmark = pytest.mark.usefixtures("steady_times")

READY = r"model\.pt: Plan ready after [\d.]+ s, [\d.]+ times as (fast|slow) as PyTorch, error \S+"


@pytest.fixture(autouse=True)
def _soon(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0.02)
    monkeypatch.setattr(progress, "_TICK", 0.01)


class Screen:
    """What was `written`, and the `lines` that stay of it."""

    written = ""

    @property
    def lines(self):
        rows, row, column = {}, 0, 0
        for token in re.findall(r"\x1b\[A|.", self.written, re.S):
            if token in ("\r", "\n", "\x1b[A"):
                row, column = row + {"\r": 0, "\n": 1, "\x1b[A": -1}[token], column if token == "\x1b[A" else 0
            else:
                rows.setdefault(row, {})[column], column = token, column + 1
        return [text for _, cells in sorted(rows.items()) if (text := "".join(cells.values()).strip())]


@contextmanager
def replaced_stderr(stream):
    before, sys.stderr = sys.stderr, stream
    try:
        yield
    finally:
        sys.stderr = before


@contextmanager
def terminal(size=(24, 120)):
    screen, (master, slave) = Screen(), pty.openpty()
    termios.tcsetwinsize(slave, size)

    def read():
        with suppress(OSError):  # which is how a terminal ends
            while data := os.read(master, 4096):
                screen.written += data.decode()

    with ThreadPoolExecutor(1) as reader:
        reader.submit(read)
        with open(slave, "w") as stream, replaced_stderr(stream):
            yield screen
    os.close(master)


@contextmanager
def notebook():
    screen, stream = Screen(), type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    with replaced_stderr(stream):
        yield screen
    screen.written = stream.getvalue()
    assert "\x1b" not in screen.written


def busy(seconds=0.3):
    """Holds the interpreter, as an export does."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def slow_to_export(then=lambda: None):
    def forward(self, x):
        if get_proxy_mode():
            busy()
            then()
        return self.linear(x)

    return Net(forward)


@pytest.mark.parametrize("place", [terminal, notebook])
def test_a_build_ticks_and_leaves_one_line(hook, place):
    model = hook(slow_to_export())
    with place() as screen:
        check(model, rand())
        check(model, rand())
    assert len(re.findall(r"model\.pt \[\d+ s\] Exporting Net for shape \(2, 4\)", screen.written)) > 3
    assert len(screen.lines) == 1 and re.fullmatch(READY, screen.lines[0])
    speedup = record(model).speedup
    assert f" {max(speedup, 1 / speedup):.1f} times as {'fast' if speedup >= 1 else 'slow'} " in screen.lines[0]


def test_a_pipe_stays_clean(hook, capfd):
    check(hook(slow_to_export()), rand())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("delay", "rank"), [(600, "0"), (0, "1")])
def test_a_short_build_and_a_further_process_of_torchrun_show_nothing(monkeypatch, delay, rank):
    monkeypatch.setattr(progress, "_DELAY", delay)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", rank)
    with terminal() as screen, shown(Log(None, "net")) as line:
        busy()
        line.ready(2.0, 0.0)
    assert not screen.written


def test_the_commands_log_and_a_bar_stay_whole_and_say_it_once(hook):
    model = hook(slow_to_export())
    with terminal() as screen, _log_to_stderr(), tqdm(total=2, unit="scan") as bar:
        check(model, rand())
        bar.update(2)
    *log, ready, last = screen.lines
    assert [line.split()[1] for line in log] == ["Exporting", "Building", "Loading"] and "s] Exp" in screen.written
    assert re.fullmatch(READY, ready) and re.fullmatch(r"100%.* 2/2 \[.*\]", last)


def test_a_log_file_does_not_take_the_last_line_from_the_terminal(hook, tmp_path, caplog):
    model, handler = hook(slow_to_export()), logging.FileHandler(tmp_path / "log")
    logging.getLogger("monai_trt").addHandler(handler)
    with caplog.at_level(logging.INFO, "monai_trt"), terminal() as screen:
        check(model, rand())
    logging.getLogger("monai_trt").removeHandler(handler)
    handler.close()
    logged = (tmp_path / "log").read_bytes().decode()
    assert screen.lines == logged.splitlines()[-1:] and "\r" not in logged


@pytest.mark.parametrize(
    ("then", "error", "text"),
    [(lambda: 1 / 0, ExportError, "No plan"), (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, "Inter")],
)
def test_a_build_that_ends_badly_says_so(hook, then, error, text):
    model, before = hook(slow_to_export(then)), signal.signal(signal.SIGINT, signal.default_int_handler)
    threads = threading.active_count()
    with terminal() as screen, pytest.raises(error):
        model(rand())
    signal.signal(signal.SIGINT, before)
    assert len(screen.lines) == 1 and screen.lines[0].startswith(f"model.pt: {text}")
    assert threading.active_count() <= threads + 1  # tqdm's own


def test_a_plan_without_a_speed_up_says_what_is_known(hook, tmp_path):
    with terminal() as screen:
        check(model := hook(slow_to_export(), verify=False), rand())
        save(model, tmp_path / "net.onnx", rand())
    assert [line.partition(" s, ")[2][:6] for line in screen.lines] == ["not ve", "error "]


@pytest.mark.parametrize("size", [(24, 40), (0, 0)])
def test_counts_come_from_any_thread_and_fit_the_terminal(size):
    log = Log(None, "/plans/{net}")
    with terminal(size) as screen, shown(log), ThreadPoolExecutor(1) as thread:
        thread.submit(log.progress, "Compiling kernels", 3, 10).result()
        busy()
        log.progress("x" * 100)
        busy()
    assert "s] Compiling kernels: 3 of 10" in screen.written and "\r{net} [" in screen.written and not screen.lines
    assert "xxx" in screen.written and max(map(len, screen.written.split("\r"))) <= (size[1] or 120)


@pytest.mark.parametrize("place", [terminal, notebook])
def test_builds_side_by_side_each_leave_their_line(place):
    def build(name, seconds):
        with shown(Log(None, name)) as line:
            time.sleep(seconds)
            line.ready(2.0, None)

    with place() as screen, ThreadPoolExecutor(3) as threads:
        list(threads.map(build, "abc", (0.6, 0.3, 0.9)))
    assert [re.sub(r"after \S+ s", "", line) for line in screen.lines] == [
        f"{name}: Plan ready , 2.0 times as fast as PyTorch, not verified" for name in "bac"
    ]


def test_the_drawing_thread_does_not_count_as_the_programs():
    was_alone = is_alone()
    with notebook(), shown(Log(None, "net")):
        busy()
        assert is_alone() == was_alone


def test_a_log_gets_counts_now_and_then(monkeypatch, caplog):
    log = Log(None, "net")
    with caplog.at_level(logging.INFO, "monai_trt"):
        log.progress("Compiling kernels", 1, 3)
        monkeypatch.setattr(reporting, "_SECONDS_BETWEEN_LINES", -1)
        log.progress("Compiling kernels", 2, 3)
    assert caplog.messages == ["net: Compiling kernels: 2 of 3"]
