"""What a sample is made from, as its entry in the ledger."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from monai_trt import status
from monai_trt.maisi.job.settings import Settings
from monai_trt.maisi.job.tiling import image_tiling, mask_tiling
from monai_trt.maisi.sampler import Sampler
from monai_trt.runs.ledger import Entry, digest

STAMP = "Synthetic, by monai-trt"  # how each stamp starts
RANDOM_MARK = "RANDOM WEIGHTS"  # in such a sample's headers and caption

# Raise it only when a seed's volume changes by more than rounding: a rerun then replaces every finished volume.
FORMAT = 1

# The stamp covers what these lead to: the weights, the contents of the mask, and the tiles.
_INDIRECT = (
    "model",
    "weights",
    "download",
    "random_weights",
    "mask",
    "with_",
    "cache",
    "tile",
    "overlap",
    "max_memory",
)
# These are newer than format 1, so the stamp leaves them out while they have their defaults.
_LATER = ("seamless", "augment", "dtype", "solver")


class Recipe:
    """All that a sampler's volumes depend on, other than the seed and its mask."""

    def __init__(self, sampler: Sampler) -> None:
        job, networks = sampler.job, sampler.networks
        unset = [name for name in _LATER if getattr(job.settings, name) in (None, getattr(Settings, name))]
        settings = {name: value for name, value in asdict(job.settings).items() if name not in (*_INDIRECT, *unset)}
        if job.settings.anatomy_size:
            settings["mask_tiling"] = asdict(mask_tiling(job.definition, job.settings))
        self._job, self._settings, self._model = job, settings, [job.definition, networks.digest()]
        self._device, self._is_hooked = sampler.device.type, bool(status(networks))

    def entry(self, seed: int, mask_digest: str | None, size: Sequence[int]) -> Entry:
        """The ledger's entry for the seed's files, without a record. `FORMAT` changes its stamp but not its owner."""
        job = self._job
        settings = self._settings | {"anatomy_size": job.organ_sizes(seed) or None}
        tiling = image_tiling(job.definition, job.settings, size)
        # The format is spelled like a version, since format 1 began as the text "0.1.0".
        runner = f"0.{FORMAT}.0", self._device, self._is_hooked
        owner = {
            "other settings": digest(_text(settings), tiling, self._is_hooked),
            "another model": digest(_text(self._model)),
            "another mask": digest(mask_digest),
            "another device's noise": self._device,
        }
        return Entry(f"{STAMP}: {digest(_text([settings, *self._model, runner]), mask_digest, tiling, seed)}", owner)


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True)
