"""The bundle's loader, on any thread. Casting and transposing the voxels is left to the device."""

from copy import deepcopy
from typing import Any

import nibabel as nib
import numpy as np
import torch
from isal import igzip
from monai.data import NibabelReader
from monai.transforms import Compose, LoadImaged, MapTransform
from monai.utils import CommonKeys, get_equivalent_dtype
from nibabel.volumeutils import apply_read_scaling

from monai_trt.prediction.parts import refusal
from monai_trt.prediction.scans import Scan, check_format, check_series

_CHUNK = 2**22  # bytes


class Reader:
    def __init__(self, preprocessing: Compose) -> None:
        loads = [index for index, step in enumerate(preprocessing.transforms) if isinstance(step, LoadImaged)]
        self.steps = loads[0] + 1 if loads else 1  # of the preprocessing, which reading stands for
        self._transforms = list(preprocessing.transforms[: self.steps])
        if not self._transforms or not isinstance(loader := self._transforms[-1], MapTransform):
            raise refusal("its preprocessing does not load a file with LoadImaged")
        if len(loader.keys) > 1 and not (loader.allow_missing_keys and CommonKeys.IMAGE in loader.keys):
            raise refusal(f"this one reads several files for each scan: {', '.join(map(str, loader.keys))}")
        self.key = loader.keys[0] if len(loader.keys) == 1 else CommonKeys.IMAGE.value
        self._dtype, self._picks_reader = None, False
        if type(loader) is LoadImaged:
            self._transforms[-1] = loader = deepcopy(loader)
            load = loader._loader
            self._picks_reader = load.auto_select
            self._dtype, load.dtype = get_equivalent_dtype(load.dtype, torch.Tensor), None
            load.readers = [_FastNifti(reader) if type(reader) is NibabelReader else reader for reader in load.readers]

    def read(self, scan: Scan) -> dict[Any, Any]:
        if scan.path.is_dir():
            check_series(scan.path)
        elif self._picks_reader:
            check_format(scan.path)
        data = {self.key: str(scan.path)}
        for transform in deepcopy(self._transforms):  # a reader keeps the name of its latest file
            data = transform(data)
        return data

    def upload(self, data: dict[Any, Any], device: torch.device) -> dict[Any, Any]:
        """A copy, as the loader would have made it."""
        if not isinstance(image := data[self.key], torch.Tensor):
            return deepcopy(data)
        image = image.to(device).to(self._dtype or image.dtype, copy=True, memory_format=torch.contiguous_format)
        return data | {self.key: image}


def has_non_finite(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and image.is_floating_point() and not image.sum().isfinite()


class _FastNifti(NibabelReader):
    """Unpacks with ISA-L, checks the file's checksum, and keeps the voxels in the file's order."""

    def __init__(self, original: NibabelReader) -> None:
        vars(self).update(vars(original))

    def _get_array_data(self, img: Any, filename: Any) -> Any:
        proxy = img.dataobj
        if type(proxy) is not nib.arrayproxy.ArrayProxy or self.to_gpu or proxy.dtype.kind not in "iuf":
            return super()._get_array_data(img, filename)
        voxels = np.empty(proxy.shape[::-1], proxy.dtype)
        rest = voxels.reshape(-1).view(np.uint8).data
        file = str(proxy.file_like)
        with igzip.open(file) if file.lower().endswith(".gz") else nib.openers.ImageOpener(file) as stream:
            stream.seek(proxy.offset)
            while rest and (count := stream.readinto(rest[:_CHUNK])):
                rest = rest[count:]
            while stream.read(_CHUNK):  # the checksum is at the end
                pass
        if rest:
            raise EOFError(f"the file lacks the last {len(rest):,} bytes of its voxels")
        voxels = apply_read_scaling(voxels, np.float64(proxy.slope), np.float64(proxy.inter))
        # MONAI widens the unsigned types that torch cannot compute with.
        native = {"u2": "i4", "u4": "i8", "u8": "i8"}.get(voxels.dtype.str[1:], voxels.dtype.newbyteorder("="))
        return torch.from_numpy(voxels.astype(native, copy=False).T)
