"""How many threads are worth starting."""

import os


def usable_cores() -> int:
    """A scheduler such as Slurm gives a job fewer than its machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
