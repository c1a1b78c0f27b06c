"""The bundle's `SaveImaged` in two halves: taking a result from the device, and writing it on any thread."""

import io
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import copy, deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import nibabel as nib
import numpy as np
import torch
from isal import igzip
from monai.data import FolderLayout, ITKWriter, MetaTensor, NibabelWriter, to_affine_nd
from monai.transforms import SaveImage, SaveImaged, SpatialResample
from monai.utils import ImageMetaKey, MetaKeys, get_equivalent_dtype

from monai_trt.prediction.scans import Scan

Opener = Callable[[Path], AbstractContextManager[BinaryIO]]

_MOST_PINNED = 2**29  # bytes of a result. Pinned memory fills far sooner, but torch never gives it back


def is_saver(step: Any) -> bool:
    return isinstance(step, SaveImaged) and type(step).__call__ is SaveImaged.__call__


def target(saver: SaveImage, scan: Scan, output: Path, meta: dict[str, Any] | None = None) -> Path:
    """The file that `saver` writes for an image with this metadata, which by default is only the scan's name."""
    layout: Any = copy(saver.folder_layout)
    layout.makedirs = False
    if not Path(layout.output_dir).absolute().is_relative_to(output):
        layout.output_dir = output
    if layout.data_root_dir and not scan.path.is_relative_to(Path(layout.data_root_dir).absolute()):
        layout.data_root_dir = scan.root  # or the path from there would lead out of the output folder
    named = {ImageMetaKey.FILENAME_OR_OBJ: str(scan.path)} if meta is None else meta
    return Path(layout.filename(**saver.fname_formatter(named, saver))).absolute()


def redirected(saver: SaveImage, file: Path) -> SaveImage:
    """A quiet copy that writes `file`, whatever it is given."""
    saver = deepcopy(saver)
    saver.folder_layout = _OneFile(file)
    return saver.set_options(write_kwargs={"verbose": False})


class _OneFile(FolderLayout):
    def filename(self, *_: Any, **__: Any) -> Any:
        return self.output_dir


@dataclass(frozen=True)
class Result:
    saver: SaveImage
    image: MetaTensor  # on the host, in the file's order, and in bytes if they hold its values
    dtype: torch.dtype  # before that

    def write(self, file: Path, opener: Opener) -> None:
        saver = self.saver
        if saver.writers[0] is NibabelWriter and file.name.endswith(".nii.gz") and not saver.meta_kwargs["resample"]:
            with opener(file) as stream:
                return self._write_nifti(stream)
        # MONAI's writers take only a name, and some formats add a second file.
        with tempfile.TemporaryDirectory() as scratch:
            redirected(saver, Path(scratch, file.name))(self.image.to(self.dtype).contiguous())
            for written in sorted(Path(scratch).iterdir(), key=lambda written: written.name == file.name):
                with written.open("rb") as source, opener(file.with_name(written.name)) as stream:
                    shutil.copyfileobj(source, stream)

    def _write_nifti(self, stream: BinaryIO) -> None:
        """What `NibabelWriter` writes, with ISA-L and with no copy of the volume."""
        image, options = self.image, dict(self.saver.data_kwargs)
        if len(image.meta.get("spatial_shape", ())) >= image.ndim:
            options["channel_dim"] = None
        voxels = np.asarray(NibabelWriter.convert_to_channel_last(image.as_tensor(), **options))  # type: ignore[arg-type]
        dtype = self.saver.init_kwargs["output_dtype"]
        dtype = np.dtype(get_equivalent_dtype(self.dtype if dtype is None else dtype, np.ndarray))
        affine = to_affine_nd(3, image.affine.numpy())
        volume = nib.Nifti1Image(np.broadcast_to(np.zeros((), dtype), voxels.shape), affine)
        volume.set_sform(affine, code=1)
        volume.set_qform(affine, code=1)
        volume.header.set_slope_inter(1, 0)
        volume.header.write_to(header := io.BytesIO())
        with igzip.IGzipFile("", "wb", 1, stream, mtime=0) as packed:
            packed.write(header.getvalue())
            for plane in voxels.T:
                packed.write(np.ascontiguousarray(plane, np.float32).astype(dtype, copy=False).reshape(-1).data)


def take_results(step: SaveImaged, results: list[Result], data: dict[Any, Any]) -> dict[Any, Any]:
    """In the place of `step`, adds to `results` a copy of each image that it would save."""
    for key, meta_key, postfix in step.key_iterator(data, step.meta_keys, step.meta_key_postfix):
        image = _resampled(step.saver, data[key])
        meta = image.meta if isinstance(image, MetaTensor) else data.get(meta_key or f"{key}_{postfix}") or {}
        values = image.as_tensor() if isinstance(image, MetaTensor) else torch.as_tensor(image)
        narrow = values.to(torch.uint8)
        compact = narrow if torch.equal(narrow.to(values.dtype), values) else values
        order = [0, *range(values.ndim - 1, 0, -1)]
        on_host = _download(compact.detach().permute(order)).permute(order)
        results.append(Result(step.saver, MetaTensor(on_host, meta=deepcopy(meta)), values.dtype))
    return data


def _resampled(saver: SaveImage, image: Any) -> Any:
    """As the writer would, but on the image's device, whose rounding picks the nearest of two voxels."""
    options: dict[str, Any] = dict(saver.meta_kwargs)
    if not (
        options.pop("resample") and saver.writers[0] in (NibabelWriter, ITKWriter) and isinstance(image, MetaTensor)
    ):
        return image
    affine, size = image.meta.get(MetaKeys.ORIGINAL_AFFINE), image.meta.get(MetaKeys.SPATIAL_SHAPE, ())
    if affine is None or (image.ndim, len(size)) != (4, 3):
        return image
    return SpatialResample(**options)(image, dst_affine=affine, spatial_size=size)


def _download(tensor: torch.Tensor) -> torch.Tensor:
    is_pinned = tensor.is_cuda and tensor.nbytes <= _MOST_PINNED
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned).copy_(tensor)
