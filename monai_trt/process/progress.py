"""The line that shows a long build in a terminal or a notebook, and the line with which a build ends."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from monai_trt.process.locks import Lock
from monai_trt.reporting import Log, is_interactive, is_notebook
from monai_trt.values import escaped

_DELAY, _TICK = 2.0, 0.25  # seconds

_notebook_line = Lock()  # a notebook cannot move its cursor up, so builds take turns on one line


@contextmanager
def shown(log: Log) -> Iterator["Progress"]:
    """Shows the time and `log.activity` of a block that lasts over two seconds, if a person is watching.

    The line is then replaced by that of `Progress.ready`, or by one that tells of an error or an interruption.
    """
    log.progress("Waiting for another build")
    progress = Progress(log)
    try:
        yield progress
    except KeyboardInterrupt:
        progress.end(f"Interrupted after {progress.seconds:.1f} s. The next call builds again")
        raise
    except Exception:
        progress.end(f"No plan after {progress.seconds:.1f} s")
        raise
    finally:
        progress.stop()


class Progress:
    """One build's line. A thread of its own draws it, so it ticks while the build is busy."""

    def __init__(self, log: Log) -> None:
        self._log, self._started, self._has_ended, self._was_drawn = log, time.monotonic(), threading.Event(), False
        self._drawer = threading.Thread(target=self._draw, daemon=True) if is_interactive() else None
        if self._drawer:
            self._drawer.start()

    @property
    def seconds(self) -> float:
        """The time since the build began."""
        return time.monotonic() - self._started

    def ready(self, speedup: float | None, error: float | None) -> None:
        """Logs that the plan is ready, with its figures. If the line was drawn, the user sees that exactly once."""
        figures = ["not verified" if error is None else f"error {error:.1e}"]
        if speedup:
            ratio, word = (speedup, "fast") if speedup >= 1 else (1 / speedup, "slow")
            figures.insert(0, f"{ratio:.1f} times as {word} as PyTorch")
        message = f"Plan ready after {self.seconds:.1f} s, {', '.join(figures)}"
        self.stop() if self._log.prints_info() else self.end(message)
        self._log.info(message)

    def end(self, message: str) -> None:
        """Replaces the line with a message, if it was drawn."""
        if self.stop():
            with suppress(OSError, ValueError):  # a closed terminal must not cost the plan
                tqdm.write(escaped(f"{self._log.label}: {message}"), sys.stderr)

    def stop(self) -> bool:
        """Clears the line, and returns whether it was there."""
        self._has_ended.set()
        if self._drawer:
            self._drawer.join()
        was_drawn, self._was_drawn = self._was_drawn, False
        return was_drawn

    def _draw(self) -> None:
        if self._has_ended.wait(_DELAY):
            return
        if not is_notebook():
            return self._tick(position=None)  # which is below the program's own bars
        while not _notebook_line.acquire(timeout=_TICK):
            if self._has_ended.is_set():
                self._was_drawn = True  # another build's line stood for it
                return
        try:
            self._tick(position=0)
        finally:
            _notebook_line.release()

    def _tick(self, position: int | None) -> None:
        columns = rows = 0
        with suppress(AttributeError, OSError, ValueError):
            columns, rows = os.get_terminal_size(sys.stderr.fileno())
        # tqdm would draw nothing on a terminal that tells no size, as a container's may.
        shape: dict[str, Any] = {"ncols": (columns or 120) - 1, "nrows": rows or 24, "position": position}
        with tqdm(desc=self._text(), bar_format="{desc}", leave=False, **shape) as line:
            self._was_drawn = not line.disable
            while not self._has_ended.wait(_TICK):
                line.set_description_str(self._text())

    def _text(self) -> str:
        return escaped(f"{self._log.label} [{self.seconds:.0f} s] {self._log.activity}")
