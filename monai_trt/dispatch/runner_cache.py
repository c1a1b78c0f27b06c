"""The runners that one hooked module has in memory. Reading takes no lock."""

from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from monai_trt.call.signature import Call
from monai_trt.guards.snapshot import Snapshot
from monai_trt.plan.plan import Plan
from monai_trt.process.locks import Lock
from monai_trt.reporting import Log
from monai_trt.runtime.runner import Runner


class RunnerCache:
    """Holds at most `size` runners, and evicts the least recently used."""

    def __init__(self, size: int, log: Log) -> None:
        self.runners: tuple[Runner, ...] = ()  # the most recently used comes first
        self._size, self._log, self._lock = size, log, Lock()
        self._evicted: deque[tuple[str, str]] = deque(maxlen=size)
        self._expected: tuple[Plan, ...] = ()

    def serving(self, call: Call, snapshot: Snapshot) -> list[Runner]:
        """Returns the runners that fit the call's shapes and the module's state.

        An automatic range is left out while a stored plan for the call's own sizes has yet to be tried.
        """
        runners = [
            each for each in self.runners if each.plan.assumptions in snapshot.holding and each.plan.serves(call)
        ]
        if self._expected and any(plan.serves(call) for plan in self._expected):
            return [each for each in runners if not each.plan.manifest.conditions.is_automatic]
        return runners

    def expect(self, stored: Iterable[Plan]) -> None:
        """Notes stored plans that should serve their own sizes, though an automatic range holds those too."""
        plans = {plan.data: plan for plan in (*self._expected, *stored)}
        loaded = {runner.plan.data for runner in self.runners if isinstance(runner.plan.data, Path)}
        self._expected = tuple(plan for path, plan in plans.items() if path not in loaded)

    def stop_expecting(self, call: Call) -> None:
        """Notes that the stored plans for this call are being tried."""
        self._expected = tuple(plan for plan in self._expected if not plan.serves(call))

    def put(self, runner: Runner) -> None:
        """Adds a runner as the most recently used, in place of an earlier one with the same engine."""
        with self._lock:
            self.runners = runner, *(other for other in self.runners if other.engine is not runner.engine)
            self.runners, evicted = self.runners[: self._size], self.runners[self._size :]
            self._evicted.extend(map(_state, evicted))
        # Going through many checkpoints once is no reason for a warning.
        if evicted and _state(runner) in self._evicted:
            self._log.warn_once(
                f"More than max_engines={self._size} engines are in use, so the least recently used "
                "is unloaded. Raise max_engines if there is memory for more."
            )

    def touch(self, runner: Runner) -> None:
        """Makes a runner the most recently used."""
        with self._lock:
            self.runners = tuple(sorted(self.runners, key=lambda other: other.engine is not runner.engine))

    def keep(self, is_kept: Callable[[Runner], bool]) -> None:
        """Drops all runners but those that `is_kept` accepts."""
        with self._lock:
            self.runners = tuple(filter(is_kept, self.runners))


def narrowest(runners: list[Runner]) -> list[Runner]:
    """Returns the runners that have no automatic range, or else those with the narrowest."""
    if len(runners) < 2:
        return runners
    least = min(each.plan.manifest.conditions.breadth for each in runners)
    return [each for each in runners if each.plan.manifest.conditions.breadth == least]


def _state(runner: Runner) -> tuple[str, str]:
    return str(runner.plan.assumptions.sources), runner.plan.assumptions.weights
