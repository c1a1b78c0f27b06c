"""Where a bundle's weights and settings come from, seen as it runs. Bundles load both in too many ways to list."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import ignite
import monai
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from monai_trt.prediction.model import ModelError
from monai_trt.runs.notes import warn
from monai_trt.torch_internals import TorchDispatchMode

_SYSTEM: tuple[str, ...] = (
    "/proc/",
    "/sys/",
    "/etc/",
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[2]) + os.sep,
)
_SYSTEM += tuple(str(Path(str(module.__file__)).parent) + os.sep for module in (ignite, monai, torch))
_opened: ContextVar[tuple[set[Path], int] | None] = ContextVar("opened", default=None)


class RandomValues(TorchDispatchMode):
    """Follows the random numbers that this thread draws, through every copy and sum, until they are overwritten."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if name == "copy_":
            is_random = self.holds(args[1])
        elif name in ("fill_", "zero_") and args[0].nbytes < args[0].untyped_storage().nbytes():
            return result
        elif torch.Tag.nondeterministic_seeded in function.tags:
            is_random = True
        else:
            takes_values = not (name in ("fill_", "zero_") or name.endswith("_like") or name.startswith("new_"))
            is_random = takes_values and any(map(self.holds, _tensors(args)))
        if is_random or name.endswith("_"):
            for storage in map(_storage, _tensors([result])):
                (self._storages.add if is_random else self._storages.discard)(storage)
        return result

    def holds(self, tensor: Any) -> bool:
        """Whether the tensor's memory holds values that came from random numbers."""
        return any(_storage(each) in self._storages for each in _tensors([tensor]))


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:
            yield value


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def unloaded_weights(network: nn.Module, random: RandomValues) -> str | None:
    """An error message if most of the network's weights are still random.

    If only a few are, it warns, and the network's first call raises if it uses them.
    """
    weights = dict(network.named_parameters())
    unloaded = {name: weight for name, weight in weights.items() if random.holds(weight)}
    if 2 * sum(map(torch.numel, unloaded.values())) > sum(map(torch.numel, weights.values())):
        return (
            "no weights were loaded into the bundle's network, so its labels would be random. Check that the "
            "checkpoint exists at the path that the config gives, that its loader is on, and that its keys match"
        )
    if unloaded:
        _refuse_if_used(network, unloaded)
    return None


def _refuse_if_used(network: nn.Module, unloaded: dict[str, nn.Parameter]) -> None:
    """Checkpoints often lack layers that only training uses."""
    names = ", ".join(list(unloaded)[:3]) + (f" and {len(unloaded) - 3} more" if len(unloaded) > 3 else "")

    def first_call(_: nn.Module, args: Any, kwargs: Any) -> None:
        kept = {name: weight.data for name, weight in unloaded.items()}
        try:
            for weight in unloaded.values():
                weight.data = torch.full_like(weight, torch.nan)
            result = getattr(network, "orig_forward", network.forward)(*args, **kwargs)
        finally:
            for name, weight in unloaded.items():
                weight.data = kept[name]
        outputs = (
            result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else [result]
        )
        if any(isinstance(output, torch.Tensor) and output.isnan().any() for output in outputs):
            raise ModelError(f"the checkpoint has no weights for {names}, which are still random. Use one that fits")
        handle.remove()

    handle = network.register_forward_pre_hook(first_call, with_kwargs=True)
    warn(f"The checkpoint has no weights for {names}. The run stops if the network uses them")


@contextmanager
def files_read(found: set[Path]) -> Iterator[None]:
    """Adds to `found` each file that this thread opens to read, other than code and the files of libraries."""
    _audit_once()
    token = _opened.set((found, _imports_under_way()))
    try:
        yield
    finally:
        _opened.reset(token)


def is_installed(path: str) -> bool:
    """Whether the file is the system's or a library's, and not the user's."""
    return path.startswith(_SYSTEM) or "site-packages" in path or "dist-packages" in path


@cache
def _audit_once() -> None:
    sys.addaudithook(_audit)  # which cannot be removed


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event != "open" or (opened := _opened.get()) is None:
        return
    (found, imports), (file, _, flags) = opened, args
    if not isinstance(file, int) and not flags & (os.O_WRONLY | os.O_RDWR):
        path = os.path.abspath(os.fsdecode(file))
        if not is_installed(path) and not path.endswith((".py", ".pyc")) and _imports_under_way() <= imports:
            found.add(Path(path))


def _imports_under_way() -> int:
    """Of libraries, which read their own settings only the first time."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code.co_name == "<module>" and is_installed(code.co_filename) for code in codes)
