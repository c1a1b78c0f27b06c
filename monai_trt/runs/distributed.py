"""The processes that `torchrun` started for one run. They share only their verdicts on the input, and their reports."""

import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch

from monai_trt.runs.errors import JobError, first_line

Item = TypeVar("Item")

_PATIENCE = timedelta(days=30)  # for a slower process. If one dies, torchrun ends the others
_runs = itertools.count()


def world_size() -> int:
    """The number of processes that torchrun has started, or 1. Unlike a `World`, it contacts none of them."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


class World:
    """This process's `rank` among the `size` processes of the run. Without torchrun it is the only one."""

    def __init__(self) -> None:
        self.rank, self.size = _rank(), world_size()
        # torchrun's store outlives a restart, and a script may start several runs.
        self._prefix = f"monai_trt/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}"
        try:
            # The store alone: a process group would add connections between all nodes, or collide with the user's.
            self._store: Any = next(torch.distributed.rendezvous("env://"))[0] if self.size > 1 else None
        except (ValueError, RuntimeError) as error:
            raise JobError(f"cannot reach the other processes: {first_line(error)}. Start with torchrun") from error

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """The items that fall to this process."""
        return items[self.rank :: self.size]

    @contextmanager
    def all_or_none(self, stage: str) -> Iterator[None]:
        """Waits for all processes at the end of the block. If it raises in one, the others raise a `JobError`."""
        if self.size == 1:
            yield
            return
        keys = [f"{self._prefix}/{stage}/{rank}" for rank in range(self.size)]
        try:
            yield
        except Exception as error:
            self._store.set(keys[self.rank], json.dumps(first_line(error)))
            raise
        try:
            self._store.set(keys[self.rank], json.dumps(None))
            self._store.wait(keys, _PATIENCE)
            verdicts = [json.loads(verdict) for verdict in self._store.multi_get(keys)]
        except RuntimeError as error:  # the store may have ended with a process that failed
            raise JobError(f"another process has stopped, and its log says why: {first_line(error)}") from error
        for rank, problem in enumerate(verdicts):
            if problem:
                raise JobError(f"process {rank} stopped: {problem}")

    def gather(self, own: Any) -> list[Any]:
        """Returns the values of all processes in the first one. Each other process gets only its own."""
        if self.rank:
            self._store.set(f"{self._prefix}/{self.rank}", json.dumps(own))
            return [own]
        keys = [f"{self._prefix}/{rank}" for rank in range(1, self.size)]
        if keys:
            self._store.wait(keys, _PATIENCE)
        return [own, *(json.loads(self._store.get(key)) for key in keys)]


def own_device() -> torch.device:
    """This process's GPU, which torchrun's `LOCAL_RANK` chooses, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def usable_cores() -> int:
    """This process's share of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def shows_progress() -> bool:
    """Whether to draw progress bars: only the first process does, and only on a terminal."""
    return _rank() == 0 and sys.stderr.isatty()


def _rank() -> int:
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0
