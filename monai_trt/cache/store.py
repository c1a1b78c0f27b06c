"""The files of one hooked module: written atomically under a lock, checked on every read, and bounded."""

import glob
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import xxhash
from torch import nn

from monai_trt.cache.eviction import make_room_for, mark_used
from monai_trt.cache.key import KEY_PATTERN
from monai_trt.errors import CacheError
from monai_trt.options import user_cache
from monai_trt.plan.manifest import Manifest
from monai_trt.plan.reference import write_reference
from monai_trt.process.exclusive import released

FORMAT = 1
MAX_PLANS = 32
_PRODUCER = "monai-trt"
_LONGEST_NAME = 200  # bytes, which leaves room for a key and a suffix


def check_base_path(base_path: str) -> None:
    """Makes the folder of `base_path`. Raises a `CacheError` if that fails, or if the name is too long."""
    folder, name = os.path.split(base_path)
    try:
        if len(os.fsencode(name)) > _LONGEST_NAME:
            raise ValueError("the file name is too long")
        os.makedirs(folder, exist_ok=True)
    except (OSError, ValueError) as error:
        raise CacheError(f"Plans cannot be kept at {base_path}: {error}. Choose a path in a writable folder.") from None


@dataclass(frozen=True)
class Entry:
    """A plan file, with its manifest, reference and runtime cache beside it."""

    path: Path

    @property
    def manifest_path(self) -> Path:
        return self.path.with_suffix(".json")

    @property
    def reference_path(self) -> Path:
        return self.path.with_suffix(".reference")

    @property
    def key(self) -> str:
        return self.path.stem.rpartition(".")[2]

    def document(self) -> dict[str, Any] | None:
        """What the manifest's file holds, if we wrote it, in whichever format."""
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            if (document := json.loads(self.manifest_path.read_bytes())).get("producer") == _PRODUCER:
                return document
        return None

    def record(self) -> dict[str, Any] | None:
        """The plan's description, if the manifest is whole, in our format, and written for this key."""
        document = self.document() or {}
        whole = document.get("format") == FORMAT and document.get("seal") == _seal(self.key, document)
        return document["plan"] if whole else None

    def read(self) -> bytes | None:
        """The plan's bytes, if they are the ones that the manifest describes."""
        with suppress(OSError):
            data = self.path.read_bytes()
            if xxhash.xxh3_128_hexdigest(data) == (self.document() or {}).get("checksum"):
                return data
        return None

    def is_older_than(self, moment: float) -> bool:
        """Whether the plan exists and was written before this Unix time."""
        with suppress(OSError):
            return self.path.stat().st_mtime < moment
        return False

    def remove(self) -> None:
        """Deletes the plan and the files beside it, as far as it can."""
        for suffix in (".plan", ".kernels", ".reference", ".json"):
            with suppress(OSError):
                self.path.with_suffix(suffix).unlink()


class Store:
    """The plans of one base path, in its own folder and in a fallback folder in the user's cache.

    Reads take no lock: a file that is being replaced fails its checksum, and the reader then waits for the lock.
    """

    def __init__(self, base_path: str) -> None:
        folder, self.name = os.path.split(base_path)
        self.folders = (Path(folder), user_cache() / "plans" / xxhash.xxh64_hexdigest(os.fsencode(folder)))
        self._pattern = re.compile(rf"{re.escape(self.name)}\.({KEY_PATTERN})\.(plan|json)")

    def find(self, prefix: str, newer_than: float) -> Iterator[tuple[Entry, Manifest]]:
        """The plans whose keys start with `prefix`, and which were written at or after `newer_than`."""
        for folder in self.folders:
            for entry in self._entries(folder):
                with suppress(OSError, LookupError):  # it was just evicted, or returns a class that is not loaded
                    fresh = entry.key.startswith(prefix) and entry.path.stat().st_mtime >= newer_than
                    if fresh and (record := entry.record()):
                        yield entry, Manifest.from_json(record)

    def records(self) -> Iterator[tuple[Entry, dict[str, Any]]]:
        """Each of its plans with its description, whatever the key."""
        for entry in (entry for folder in self.folders for entry in self._entries(folder)):
            if record := entry.record():
                yield entry, record

    def original_of(self, copy: Path) -> Entry | None:
        """The plan beside it that has its bytes, unless several have."""
        with suppress(OSError):
            checksum, entries = xxhash.xxh3_128_hexdigest(copy.read_bytes()), self._entries(copy.parent)
            same = [entry for entry in entries if (entry.document() or {}).get("checksum") == checksum]
            return same[0] if len(same) == 1 else None
        return None

    def is_in_use(self) -> bool:
        """Whether the module or one of its parts has a plan."""
        return any(any(folder.glob(f"{glob.escape(self.name)}.*.json")) for folder in self.folders)

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[Path | None]:
        """Locks the first folder that can be written, and gives it. The lock ends with its process."""
        for folder in self.folders:
            lock = filelock.FileLock(folder / f"{self.name}.plan.lock")
            try:
                folder.mkdir(parents=True, exist_ok=True)
                if not os.access(folder, os.W_OK):
                    continue
                tempfile.TemporaryFile(dir=folder).close()  # where this fails, filelock may retry for ever
                lock.acquire(timeout=0)
            except filelock.Timeout:
                if not wait:
                    break
            except (OSError, NotImplementedError):
                continue
            try:
                if not lock.is_locked:
                    with released():  # its holder may be a thread that needs the turn to finish
                        lock.acquire()
                yield folder
            finally:
                lock.release()
            return
        yield None

    def save(self, folder: Path, key: str, manifest: Manifest, data: bytes) -> Entry:
        """Stores a plan, and evicts the least recently used beyond `MAX_PLANS`. Needs the lock.

        The manifest goes first, so a kill leaves nothing that eviction would not recognise.
        """
        entry = Entry(folder / f"{self.name}.{key}.plan")
        entry.remove()
        try:
            self._write_manifest(entry, manifest, xxhash.xxh3_128_hexdigest(data))
            self.write(entry.path, data)
        except OSError:
            entry.remove()
            raise
        self.touch(entry)
        self._evict(folder)
        return entry

    def update(self, entry: Entry, manifest: Manifest) -> None:
        """Records a later verification. If it cannot, the next process verifies again."""
        with self.locked(wait=False) as folder, suppress(OSError):
            if folder == entry.path.parent and (document := entry.document()):
                self._write_manifest(entry, manifest, document["checksum"])

    def touch(self, entry: Entry) -> None:
        """Marks a plan as the latest, for eviction and under the name that MONAI's users look for."""
        pointer = entry.path.with_name(f"{self.name}.plan")
        mark_used(entry.manifest_path)
        with suppress(OSError):
            if pointer.is_symlink() and self._pattern.fullmatch(os.readlink(pointer)):
                pointer.unlink()
            pointer.symlink_to(entry.path.name)  # fails on a file that is not ours

    def read_runtime_cache(self, entry: Entry) -> bytes | None:
        """The plan's runtime cache, or `None` if it is missing or damaged."""
        for folder in reversed(self.folders):
            with suppress(OSError):
                data = (folder / entry.path.with_suffix(".kernels").name).read_bytes()
                if data[:16] == xxhash.xxh3_128_digest(content := data[16:]):
                    return content
        return None

    def save_runtime_cache(self, entry: Entry, runtime_cache: bytes, folder: Path | None = None) -> None:
        """Stores the plan's runtime cache. Pass `folder` if the lock is held. A failure is no error."""
        if folder is None:
            with self.locked(wait=False) as locked:
                return self.save_runtime_cache(entry, runtime_cache, locked) if locked else None
        with suppress(OSError):
            self.write(
                folder / entry.path.with_suffix(".kernels").name, xxhash.xxh3_128_digest(runtime_cache) + runtime_cache
            )

    def save_reference(self, entry: Entry, graph: bytes, module: nn.Module) -> None:
        """Stores the plan's reference. Needs the lock. A failure is no error, since `load` reports it."""
        if graph:
            with suppress(OSError), self._replacing(entry.reference_path) as partial, partial.open("w+b") as file:
                write_reference(file, graph, module, entry.key)

    def write(self, path: Path, data: bytes) -> None:
        """Replaces `path` atomically. Needs the lock."""
        with self._replacing(path) as partial:
            partial.write_bytes(data)

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        partial = path.with_name(f"{self.name}.plan.partial")  # one name, so the next write clears a killed one
        try:
            yield partial
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        make_room_for(path)

    def _entries(self, folder: Path) -> list[Entry]:
        try:
            names = sorted(name for name in os.listdir(folder) if name.endswith(".json"))
        except OSError:
            return []
        return [Entry((folder / name).with_suffix(".plan")) for name in names if self._pattern.fullmatch(name)]

    def _write_manifest(self, entry: Entry, manifest: Manifest, checksum: str) -> None:
        document = {"producer": _PRODUCER, "format": FORMAT, "checksum": checksum, "plan": manifest.to_json()}
        self.write(entry.manifest_path, json.dumps(document | {"seal": _seal(entry.key, document)}).encode())

    def _evict(self, folder: Path) -> None:
        with suppress(OSError):
            ours = [entry for entry in self._entries(folder) if entry.document()]
            ours.sort(key=lambda entry: entry.manifest_path.stat().st_mtime_ns, reverse=True)
            for entry in ours[MAX_PLANS:]:
                entry.remove()


def _seal(key: str, document: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([key, document.get("checksum"), document.get("plan")]).encode())
