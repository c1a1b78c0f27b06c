"""The label maps that need no network: the user's files, or a phantom."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from monai_trt.maisi.anatomy import LABELS, absent, labels_in, region_of
from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.job import Job
from monai_trt.maisi.labels import LabelMap, read_label_map, resample
from monai_trt.maisi.phantom import draw_phantom
from monai_trt.maisi.sizes import check_size, check_spacing
from monai_trt.maisi.tiling import image_tiling

logger = logging.getLogger(__name__)

_READERS = 4  # each may hold a gigabyte or more


class Masks:
    """A seed picks its file by itself, so its volume does not depend on which other seeds run, or where."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._files: Sequence[Path | None] = _list(Path(job.settings.mask)) if job.settings.mask else [None]
        self._reader = ThreadPoolExecutor(1)
        self._recent: dict[Path | None, Future[LabelMap]] = {}
        self._checked: set[Path | None] = set()

    def file(self, seed: int) -> Path | None:
        return self._files[seed % len(self._files)]

    def fetch(self, seed: int) -> Future[LabelMap]:
        """Starts to read it, unless it was one of the last two."""
        file = self.file(seed)
        mask = self._recent.pop(file, None) or self._reader.submit(self._read, file)
        self._recent = dict(list(self._recent.items())[-1:]) | {file: mask}
        return mask

    def check(self, seeds: Sequence[int]) -> None:
        """Reads every mask that these seeds use, and keeps the first."""
        self.fetch(seeds[0]).result()
        files = [file for file in dict.fromkeys(map(self.file, seeds)) if file not in self._checked]
        with ThreadPoolExecutor(_READERS) as readers:
            for _ in readers.map(lambda file: self._read(file).size, files):
                pass

    def _read(self, file: Path | None) -> LabelMap:
        job, settings = self._job, self._job.settings
        mask = self._stand_in() if file is None else self._fit(read_label_map(file), file)
        image_tiling(job.definition, settings, mask.size)
        needs_region = job.takes_region and job.region is None
        if (needs_region or job.anatomy) and not settings.anatomy_size:
            name, present = f"the mask {file}" if file else "the phantom", labels_in(torch.from_numpy(mask.voxels))
            if needs_region:
                region_of(present, name)
            if names := absent(job.anatomy, present):
                raise MaisiError(f"{name} has no {names}, which --anatomy asks for")
        if file and job.weights and file not in self._checked and LABELS["body"] not in mask.voxels:
            logger.warning("%s has no label 200. MAISI needs it on all of the body that is no organ", file)
        self._checked.add(file)
        return mask

    def _stand_in(self) -> LabelMap:
        """Where masks are generated, the phantom only warms the networks up. An image alone needs just a grid."""
        settings, definition = self._job.settings, self._job.definition
        size, spacing = settings.size or definition["output_size"], settings.spacing or definition["spacing"]
        check_size(definition, size)
        check_spacing(spacing, "the spacing")
        if settings.image_only:
            return LabelMap(np.zeros(size, np.uint8), np.diag([*spacing, 1.0]))
        return draw_phantom(size, spacing)

    def _fit(self, mask: LabelMap, file: Path) -> LabelMap:
        settings = self._job.settings
        try:
            if not settings.size:
                check_size(self._job.definition, mask.size, "the mask's size")
            mask = resample(mask, settings.size or mask.size, settings.spacing)
            if not settings.spacing:
                check_spacing(mask.spacing, "the mask's spacing")
        except MaisiError as error:
            raise MaisiError(f"{file}: {error}") from None
        return mask


def _list(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise MaisiError(f"no mask file at {path}")
    # Names that start with a dot are left by macOS and by unfinished copies.
    files = [file for file in path.iterdir() if file.name.lower().endswith((".nii", ".nii.gz")) and file.name[0] != "."]
    if not files:
        raise MaisiError(f"no .nii or .nii.gz file in the mask folder {path}")
    return sorted(files)
