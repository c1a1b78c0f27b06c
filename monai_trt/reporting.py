"""What a hooked module tells its user: the record that `status` returns, and messages."""

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tqdm import tqdm

Result = TypeVar("Result")
_SECONDS_BETWEEN_LINES = 30


@dataclass
class Status:
    """What one hooked module, or one part of it, has done in this process."""

    name: str = ""
    state: str = "pending"  # or "engine" or "fallback", as of the last call
    backend: str | None = None
    precision: str | None = None
    builds: int = 0
    loads: int = 0
    engine_calls: int = 0
    fallback_calls: int = 0
    reason: str | None = None
    error: float | None = None
    plans: list[str] = field(default_factory=list)
    speedup: float | None = None  # PyTorch's time over the engine's, when the latest plan was verified
    refits: int = 0  # those of the builds that needed no export
    constant_calls: int = 0  # on constant images, which got PyTorch's answer and are no fallback


class Announcement(str):
    """The message with which a stage of a build begins. A logger can tell by `stage` which one."""

    stage: str


class Log:
    """The messages of one hooked module, each under the `label` of its base path. Any thread may use it."""

    def __init__(self, logger: Any, base_path: str) -> None:
        self._logger = logger or logging.getLogger("monai_trt")
        self.label = os.path.basename(base_path)
        self.activity = ""  # what its build is doing, for the progress line
        self._said: set[object] = set()
        self._last_said = time.monotonic()

    def info(self, message: str) -> None:
        """Logs a message at the level INFO."""
        self._say(self._logger.info, f"{self.label}: {message}")

    def announce(self, stage: str, message: str) -> None:
        """Logs the start of a build's stage, and shows the message in the progress line."""
        announcement = Announcement(f"{self.label}: {message}")
        announcement.stage, self.activity = stage, message
        self._say(self._logger.info, announcement)

    def progress(self, activity: str, done: int = 0, total: int = 0) -> None:
        """Sets what the progress line shows, with the counts if there is a `total`. It is cheap to call often.

        Where no line is drawn, counts are logged after half a minute without a message.
        """
        self.activity = text = f"{activity}: {done} of {total}" if total else activity
        if total and time.monotonic() - self._last_said > _SECONDS_BETWEEN_LINES and not is_interactive():
            self.info(text)

    def results(self, activity: str, jobs: Sequence[Future[Result]]) -> list[Result]:
        """Waits for the jobs' results, and shows how many are done."""
        for done, job in enumerate(as_completed(jobs), 1):
            job.result()
            self.progress(activity, done, len(jobs))
        return [job.result() for job in jobs]

    def warning(self, message: str) -> None:
        """Logs a warning."""
        self._say(self._logger.warning, f"{self.label}: {message}")

    def note_once(self, message: str) -> None:
        """Logs a message at the level INFO, unless it has been logged before."""
        if message not in self._said:
            self._said.add(message)
            self.info(message)

    def warn_once(self, message: str, topic: object = None) -> None:
        """Logs a warning, unless it has been logged before. `topic` groups those that differ only in details."""
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self.warning(message)

    def prints_info(self) -> bool:
        """Whether `info` is known to write to standard output or standard error."""
        logger, handlers = self._logger, list[Any]()
        if not isinstance(logger, logging.Logger) or not logger.isEnabledFor(logging.INFO):
            return False
        while logger:
            handlers += (handler for handler in logger.handlers if handler.level <= logging.INFO)
            logger = logger.propagate and logger.parent
        return any(getattr(handler, "stream", None) in (sys.stdout, sys.stderr) for handler in handlers)

    def _say(self, write: Callable[[str], object], message: str) -> None:
        self._last_said = time.monotonic()
        with tqdm.external_write_mode() if is_interactive() else nullcontext():  # clears the bars, and redraws them
            write(message)


def is_notebook() -> bool:
    """Whether standard error goes to a cell of a Jupyter notebook."""
    return type(sys.stderr).__module__.startswith("ipykernel.")


def is_interactive() -> bool:
    """Whether standard error is a terminal or a notebook. Under torchrun, that holds only for the first process."""
    if "WORLD_SIZE" in os.environ and os.environ.get("RANK", "0") != "0":
        return False
    with suppress(AttributeError, ValueError):  # it may be None, closed, or a program's own object
        return is_notebook() or sys.stderr.isatty()
    return False
