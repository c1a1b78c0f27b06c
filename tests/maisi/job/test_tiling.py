import pytest

from monai_trt.maisi import MaisiError
from monai_trt.maisi.definitions import read_definition
from monai_trt.maisi.job.settings import Settings
from monai_trt.maisi.job.tiling import Tiling, image_tiling


def tiling(size, **settings):
    return image_tiling(read_definition("rflow"), Settings(**settings), size)


@pytest.mark.parametrize(
    ("size", "settings", "tile", "overlap"),
    [
        ((64, 64, 64), {}, (16, 16, 16), 0.0),
        ((256, 256, 128), {}, (48, 48, 32), 0.6666),
        ((256, 256, 256), {}, (48, 48, 48), 0.6666),
        ((256, 256, 256), {"max_memory": 8}, (32, 32, 32), 0.6666),
        ((512, 512, 512), {"max_memory": 24}, (64, 64, 48), 0.4),
        ((512, 512, 512), {"max_memory": 20}, (48, 48, 48), 0.4),
        ((512, 512, 768), {"max_memory": 141}, (64, 64, 48), 0.4),
        ((512, 512, 768), {"tile": (80, 80, 96), "overlap": 0.25}, (80, 80, 96), 0.25),
        ((256, 256, 128), {"tile": (48, 48, 64)}, (64, 64, 32), 0.0),  # no more voxels than the tile
    ],
)
def test_the_tile_follows_from_the_settings(size, settings, tile, overlap):
    assert tiling(size, **settings) == Tiling(tile, overlap)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_memory": 12}, "about 17 GB.*smaller --size"),
        ({"max_memory": 24, "tile": (80, 80, 80)}, "smaller --tile"),
        ({"tile": (50, 51, 50)}, "Try --tile 50 52 50"),
        ({"tile": (8, 8, 8)}, "Try --tile 8 12 8"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(settings, message):
    with pytest.raises(MaisiError, match=message):
        tiling((512, 512, 512), **settings)
