import errno

import nibabel as nib
import numpy as np
import pytest

from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.labels import LabelMap
from monai_trt.maisi.preview import draw_preview
from monai_trt.maisi.writing import write_volume


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    def fill_the_disk(self, stream):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    file = tmp_path / "image.nii.gz"
    write_volume(file, np.ones((2, 2, 2), np.float32), np.eye(4))
    monkeypatch.setattr(nib.Nifti1Image, "to_stream", fill_the_disk)
    with pytest.raises(MaisiError, match="No space left"):
        write_volume(file, np.zeros((2, 2, 2), np.float32), np.eye(4))
    assert list(tmp_path.iterdir()) == [file]
    assert nib.load(file).get_fdata().sum() == 8


def test_the_preview_shows_right_front_and_head_at_the_top_left_under_its_caption():
    image = np.full((8, 8, 8), -1000.0)
    image[4:, 4:, 4:] = 1000
    picture = np.asarray(draw_preview(image, LabelMap(np.zeros((8, 8, 8), np.uint8), np.eye(4)), "caption"))[..., 0]
    assert picture[:32].any()
    for left in (0, 320, 640):
        assert picture[32:][np.ix_([80, 240], [left + 80, left + 240])].tolist() == [[255, 0], [0, 0]]
