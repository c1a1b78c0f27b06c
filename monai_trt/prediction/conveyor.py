"""Keeps the device busy: while one scan is on it, the next are read and the last are written, on threads."""

import logging
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

from monai_trt.bundle.failures import causes
from monai_trt.errors import TrtCompileError
from monai_trt.prediction.output.files import Outputs
from monai_trt.prediction.output.report import Record
from monai_trt.prediction.scans import Scan
from monai_trt.prediction.segmenter import Segmenter
from monai_trt.prediction.stages.reading import has_non_finite
from monai_trt.runs.distributed import shows_progress
from monai_trt.runs.errors import JobError, first_line
from monai_trt.runs.stopwatch import Stopwatch
from monai_trt.values import escaped

logger = logging.getLogger(__name__)

# Each thread holds one scan, so these also bound the host's memory.
_MOST_READERS, _MOST_WRITERS = 6, 4

Loaded = tuple[str, dict[Any, Any]]  # the stamp, and what the loader gave


class Conveyor:
    def __init__(self, segmenter: Segmenter, outputs: Outputs, work: Sequence[tuple[Scan, Record]]) -> None:
        self._segmenter, self._outputs, self._work = segmenter, outputs, work
        self._bar = tqdm(total=len(work), unit="scan", disable=not shows_progress(), leave=False)
        self._ended, self._lock = 0, threading.Lock()

    def run(self) -> None:
        """Fills in each scan's record. An interruption still waits for the results that are being written."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        ahead, behind = (max(min(cores // 2, most), 1) for most in (_MOST_READERS, _MOST_WRITERS))
        with ExitStack() as stack:
            stack.enter_context(self._bar)
            writers, readers = stack.enter_context(ThreadPoolExecutor(behind)), ThreadPoolExecutor(ahead)
            stack.callback(readers.shutdown, cancel_futures=True)
            reading = deque(readers.submit(self._read, *item) for item in self._work[:ahead])
            writing: deque[Future[None]] = deque()
            for index, (scan, record) in enumerate(self._work):
                loaded = reading.popleft().result()
                reading.extend(
                    readers.submit(self._read, *item) for item in self._work[index + ahead : index + ahead + 1]
                )
                if loaded and (results := self._segment(record, loaded)) is not None:
                    writing.append(writers.submit(self._write, scan, record, loaded, results))
                while len(writing) > (behind if reading else 0):
                    writing.popleft().result()

    def _read(self, scan: Scan, record: Record) -> Loaded | None:
        with self._noting_failure(record, "read"):
            started, stamp = time.perf_counter(), self._outputs.stamp(scan)
            if self._outputs.is_finished(scan, stamp):
                self._end(record, "skipped")
                return None
            self._outputs.check_replaceable(scan)
            data = self._segmenter.reader.read(scan)
            if has_non_finite(data[self._segmenter.reader.key]):
                effect = "They spoil its labels unless the bundle replaces them, as SignalFillEmptyd does"
                self._say(logging.WARNING, f"{record.input} holds NaNs or infinities. {effect}")
            record.seconds["read"] = time.perf_counter() - started
            return stamp, data
        return None

    def _segment(self, record: Record, loaded: Loaded) -> list[Any] | None:
        device = self._segmenter.parts.device
        with self._noting_failure(record, "segment"):
            results, used = self._segmenter.segment(loaded[1], watch := Stopwatch(device))
            record.seconds |= watch.seconds
            record.transforms_on = used.type
            if used != device:
                self._say(logging.WARNING, f"{record.input} did not fit in the GPU, so the CPU ran its transforms")
            return results
        return None

    def _write(self, scan: Scan, record: Record, loaded: Loaded, results: list[Any]) -> None:
        with self._noting_failure(record, "write the result of"):
            started, (stamp, data) = time.perf_counter(), loaded
            self._outputs.write(scan, stamp, results, data[self._segmenter.reader.key])
            record.seconds["write"] = time.perf_counter() - started
            self._end(record, "done")

    @contextmanager
    def _noting_failure(self, record: Record, verb: str) -> Iterator[None]:
        with noting_failure(record, verb):
            yield
        if record.error:
            self._end(record, "failed")

    def _end(self, record: Record, state: str) -> None:
        with self._lock:
            record.state, self._ended = state, self._ended + 1
            self._bar.update()
            if record.error:
                self._say(logging.ERROR, record.error)
            elif state == "done" and self._bar.disable:
                self._say(logging.INFO, f"{self._ended}/{len(self._work)} Wrote {record.files[0]}")

    def _say(self, level: int, message: str) -> None:
        with self._bar.external_write_mode():
            logger.log(level, "%s", escaped(message))


@contextmanager
def noting_failure(record: Record, verb: str) -> Iterator[None]:
    """One scan's failure ends only that scan. An engine's would meet every scan, and ends the run."""
    try:
        yield
    except Exception as error:
        if os.environ.get("MONAI_TRT_TRACEBACK"):
            traceback.print_exc()
        if ours := next((cause for cause in causes(error) if isinstance(cause, TrtCompileError)), None):
            raise ours from None
        record.state, record.error = "failed", escaped(f"Cannot {verb} {record.input}: {_cause(error)}")


def _cause(error: BaseException) -> str:
    chain = causes(error)
    if ours := next((cause for cause in chain if isinstance(cause, JobError)), None):
        return str(ours)
    if isinstance(cause := chain[-1], OSError) and cause.strerror:
        return cause.strerror
    return f"{type(cause).__name__}: {first_line(cause)}"
