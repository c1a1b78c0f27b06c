"""`--seamless`: the slabs in which the whole decoder runs. They change only rounding, so they follow the memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi

from monai_trt.diagnostics.machine import backend_environment
from monai_trt.errors import NeedsPyTorch, TrtCompileError
from monai_trt.maisi.definitions import Definition, argument, class_of
from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.job.memory import DECODER_PEAK, denoising_gb, free_gb, gb_beside_decoder
from monai_trt.maisi.job.settings import Settings
from monai_trt.maisi.job.sizes import format_size, latent_shape, reduction

# In latent voxels. They are few, so that a little more or less free memory seldom asks for other engines.
_THICKNESSES = (64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
# What a stage takes, in copies of the widest tensor. PyTorch runs it for --eager, and to verify its engine.
_IN_AN_ENGINE, _IN_PYTORCH = 4, 7
_DOUBLING_SCRATCH = 2.5  # of those copies
_GAPS = 1 / 6  # of what a stage takes
_RECOMPUTING = 3  # times its own work, which a slab adds if it has no room to wait
_SHARE_OF_A_HOST = 1 / 3  # each of ONNX Runtime's engines keeps what it has freed, and the halos lie there too
# Of a tensor. The first is classic TensorRT's limit. TensorRT-RTX has none, but thicker slabs gain little.
_MOST_ELEMENTS, _MOST_FOR_RTX = 2**31 - 1, 2**32


@dataclass(frozen=True)
class Slabs:
    """A latent, cut into `count` slabs across one axis. `scale` is how far the decoder has upsampled it so far."""

    axis: int
    length: int
    count: int
    kept_bytes: float = math.inf  # for the slabs that wait their turn. Those beyond it are computed again
    first_counts: tuple[int, ...] = ()  # in place of `count` at the lowest resolutions, from the latent's on
    scratch_bytes: int = 0  # of a doubling, in which more slabs may wait while none runs
    is_cramped: bool = False  # whether they come close to using all of the memory

    def own(self, index: int, scale: int) -> range:
        """The planes of the result that come from this slab."""
        return range(index * self.length // self.count * scale, (index + 1) * self.length // self.count * scale)

    def window(self, index: int, scale: int) -> range:
        """The slab's own planes and one on each side.

        All windows have one size, so those at the ends reach further in.
        """
        length = self.length * scale
        size = min(math.ceil(self.length / self.count) * scale + 2, length)
        start = min(max(self.own(index, scale).start - 1, 0), length - size)
        return range(start, start + size)


def check_seamless(definition: Definition, settings: Settings, size: Sequence[int], device: torch.device) -> None:
    """Refuse a size that even the thinnest slabs would not fit into `max_memory`."""
    needs = _Needs(definition, settings, size, device)
    needed = gb_beside_decoder(settings, size, device) + min(map(needs.peak, needs.choices())) / 1e9
    if device.type == "cuda":
        needed = max(needed, denoising_gb(settings, size))
    if settings.max_memory is not None and needed > settings.max_memory:
        raise MaisiError(
            f"{format_size(size)} voxels need about {math.ceil(needed * 10) / 10:g} GB with --seamless. "
            "Raise --max-memory, or choose a smaller --size"
        )


def choose_slabs(definition: Definition, settings: Settings, size: Sequence[int], device: torch.device) -> Slabs:
    """The slabs that fit in memory with the least work. One slab is the plain decoder."""
    needs, most = _Needs(definition, settings, size, device), _most_elements(device)
    room = 1e9 * (min(settings.max_memory or math.inf, free_gb(device)) - gb_beside_decoder(settings, size, device))
    room *= 1 if device.type == "cuda" else _SHARE_OF_A_HOST

    def work(slabs: Slabs) -> float:
        """Thin slabs have more halos, and thick ones leave less room to wait."""
        left_out = max(1 - slabs.kept_bytes / needs.waiting(slabs), 0) if slabs.count > 1 else 0
        return needs.planes(slabs) * (1 + _RECOMPUTING * left_out)

    choices = [replace(slabs, kept_bytes=max(room - needs.at_work(slabs), 0)) for slabs in needs.choices()]
    fitting = [slabs for slabs in choices if needs.elements(slabs) <= most and needs.peak(slabs) <= room]
    chosen = min(fitting, key=work, default=min(choices, key=needs.peak))
    if chosen.kept_bytes < needs.waiting(chosen) / 2:  # slabs wait at many stages, and their sizes leave wider gaps
        chosen = replace(chosen, kept_bytes=max(chosen.kept_bytes - _GAPS * needs.at_work(chosen), 0))
    else:
        chosen = replace(chosen, scratch_bytes=needs.scratch(chosen))
    levels = range(len(argument(definition, "autoencoder_def", "num_channels")) - 1, 0, -1)
    lower = [_Needs(definition, settings, size, device, level) for level in levels]
    first_counts = tuple(_first_counts(chosen, needs.elements(chosen), lower))
    is_cramped = chosen.count > 1 and needs.waiting(chosen) + needs.at_work(chosen) / 2 > chosen.kept_bytes
    return replace(chosen, first_counts=first_counts, is_cramped=is_cramped)


def _first_counts(slabs: Slabs, most_elements: int, resolutions: Sequence["_Needs"]) -> Iterator[int]:
    """The fewest slabs for each resolution at which all have room, since small ones leave a GPU idle between them."""
    least = 1
    for needs in resolutions:
        fewer = (cut for cut in needs.choices() if least <= cut.count < slabs.count)
        cut = next((cut for cut in fewer if needs.elements(cut) <= most_elements), None)
        if cut is None or needs.waiting(cut) > slabs.kept_bytes:
            return
        yield (least := cut.count)


class _Needs:
    """In bytes, at the image's resolution, where they are largest, or `level` halvings below it."""

    def __init__(
        self, definition: Definition, settings: Settings, size: Sequence[int], device: torch.device, level: int = 0
    ) -> None:
        latent = latent_shape(definition, size)[1:]
        self._whole = Slabs(latent.index(max(latent)), max(latent), 1)
        self._scale, self._area = reduction(definition) // 2**level, math.prod(size) // max(size) // 4**level
        self._channels = argument(definition, "autoencoder_def", "num_channels")[level : level + 2]
        self._bytes = 2 if device.type == "cuda" else 4
        self._copies = _IN_PYTORCH if settings.eager else _IN_AN_ENGINE
        self._is_local = _is_local(definition)

    def choices(self) -> list[Slabs]:
        counts = {math.ceil(self._whole.length / thickness) for thickness in _THICKNESSES if self._is_local}
        return [replace(self._whole, count=count) for count in sorted({1, *counts})]

    def planes(self, slabs: Slabs) -> int:
        return slabs.count * self._thickness(slabs)

    def elements(self, slabs: Slabs) -> int:
        """Of a slab's widest tensor."""
        return self._thickness(slabs) * self._area * max(self._channels)

    def peak(self, slabs: Slabs) -> float:
        return (DECODER_PEAK if slabs.count == 1 else _IN_PYTORCH) * self.elements(slabs) * self._bytes

    def at_work(self, slabs: Slabs) -> int:
        return self._copies * self.elements(slabs) * self._bytes

    def scratch(self, slabs: Slabs) -> int:
        return int(_DOUBLING_SCRATCH * self.elements(slabs) * self._bytes)

    def waiting(self, slabs: Slabs) -> int:
        """All slabs, in the middle of a residual block or just after a doubling."""
        return self.planes(slabs) * self._area * max(2 * self._channels[0], *self._channels) * self._bytes

    def _thickness(self, slabs: Slabs) -> int:
        """Just after a doubling, whose halo is two planes."""
        return min(len(slabs.window(0, self._scale)) + 2, slabs.length * self._scale)


def _is_local(definition: Definition) -> bool:
    """Attention lets each voxel see all others, and another class may do anything."""
    levels, middle = (
        argument(definition, "autoencoder_def", name) for name in ("attention_levels", "with_decoder_nonlocal_attn")
    )
    return class_of(definition, "autoencoder_def") is AutoencoderKlMaisi and not (middle or any(levels))


def _most_elements(device: torch.device) -> int:
    try:
        is_rtx = device.type == "cuda" and "tensorrt_rtx" in backend_environment("auto", device)
    except (NeedsPyTorch, TrtCompileError):  # which --eager does not mind
        is_rtx = False
    return _MOST_FOR_RTX if is_rtx else _MOST_ELEMENTS
