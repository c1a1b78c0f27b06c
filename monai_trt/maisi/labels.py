"""Label maps: reading one from a file, and moving it to another grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec, voxel_sizes

from monai_trt.maisi.errors import MaisiError, first_line

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


@dataclass(frozen=True)
class LabelMap:
    """`uint8` labels whose axes point right, anterior and superior, as in MAISI's training data."""

    voxels: np.ndarray
    affine: np.ndarray

    @property
    def size(self) -> tuple[int, ...]:
        return self.voxels.shape

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(voxel_sizes(self.affine).tolist())


def read_label_map(file: Path) -> LabelMap:
    if not file.is_file():
        raise MaisiError(f"no mask file at {file}")
    try:
        image = nib.load(file)
        if not isinstance(image, nib.Nifti1Image):
            raise ValueError("it is in another format")
        voxels = np.asarray(image.dataobj)
        unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    except Exception as error:  # a damaged file can fail in any layer of the reader
        raise MaisiError(f"cannot read the mask {file} as .nii or .nii.gz: {first_line(error)}") from error

    if voxels.ndim < 3 or voxels.size == 0 or any(length != 1 for length in voxels.shape[3:]):
        raise MaisiError(f"the mask {file} has shape {voxels.shape}, but must be one 3D volume")
    if voxels.dtype.kind not in "iuf" or (voxels.dtype.kind == "f" and not np.array_equal(voxels, voxels.round())):
        raise MaisiError(f"the mask {file} holds values that are not whole numbers: is it a label map?")
    if voxels.min() < 0 or voxels.max() > 255:
        raise MaisiError(f"the mask {file} holds {voxels.min():g} to {voxels.max():g}, but labels go from 0 to 255")
    affine = np.diag([unit, unit, unit, 1.0]) @ image.affine
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise MaisiError(f"the mask {file} has an affine that gives it no orientation")

    upright = nib.as_closest_canonical(nib.Nifti1Image(voxels.reshape(voxels.shape[:3]).astype(np.uint8), affine))
    return LabelMap(np.asarray(upright.dataobj).copy(), upright.affine)


def resample(labels: LabelMap, size: Sequence[int], spacing: Sequence[float] | None = None) -> LabelMap:
    """The nearest labels on a grid with the same centre and axes. With no `spacing` it has the same extent too."""
    old, new = np.array(labels.size), np.array(size)
    stride = old / new if spacing is None else np.divide(spacing, labels.spacing)
    start = (old - 1) / 2 - stride * (new - 1) / 2
    if (old == new).all() and (stride == 1).all():
        return labels

    # What lies outside the map reads a border of background.
    voxels = np.pad(labels.voxels, 1)
    for axis in range(3):
        nearest = np.floor(start[axis] + stride[axis] * np.arange(new[axis]) + 0.5).astype(int)
        voxels = voxels.take(nearest + 1, axis, mode="clip")
    return LabelMap(voxels, labels.affine @ from_matvec(np.diag(stride), start))
