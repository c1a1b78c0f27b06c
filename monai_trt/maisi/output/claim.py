"""A run's claim on its seeds in the output folder. Runs may share a folder, but not a seed at the same time."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from monai_trt.maisi.errors import MaisiError, first_line
from monai_trt.values import escaped

logger = logging.getLogger(__name__)

_CLAIM = re.compile(r"\.seeds-(\d+)-(\d+)\.lock")


@contextmanager
def claimed(folder: Path, seeds: range) -> Iterator[None]:
    """A claim is a locked file that is named after its seeds. The lock ends with its process, even a killed one."""
    own = folder / f".seeds-{seeds[0]}-{seeds[-1]}.lock"
    with ExitStack() as stack:
        try:
            # Ours first, so that of two runs that start together at least one sees the other.
            stack.enter_context(_locked(own))
            for other in _overlapping(folder, seeds) - {own}:
                with _locked(other):  # which succeeds, and removes it, only if its run is dead
                    pass
        except filelock.Timeout:
            raise MaisiError(
                f"another run is writing some of the seeds {seeds[0]} to {seeds[-1]} in {folder}. "
                "Wait for it to end, or choose another --seed or --output"
            ) from None
        except (OSError, NotImplementedError) as error:  # some clusters' file systems have no locks
            cause = f"Cannot lock a file in {folder} ({first_line(error)})"
            logger.warning(escaped(f"{cause}, so make sure that no other run writes these seeds there"))
        yield


def _overlapping(folder: Path, seeds: range) -> set[Path]:
    claims = filter(None, (_CLAIM.fullmatch(file.name) for file in folder.iterdir()))
    return {folder / claim[0] for claim in claims if int(claim[1]) <= seeds[-1] and seeds[0] <= int(claim[2])}


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    with filelock.FileLock(file, timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):  # a file that stays claims nothing
                file.unlink()
