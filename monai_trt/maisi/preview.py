"""A picture of a volume: its three middle slices, above those of its labels."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from monai_trt.maisi.decoding import HU_RANGE
from monai_trt.maisi.labels import LabelMap

_PANEL, _CAPTION = 320, 32  # pixels
# Steps of the golden ratio keep the hues of neighbouring labels apart.
_COLOURS = np.array([(0, 0, 0), *(colorsys.hsv_to_rgb(label * 0.618 % 1, 0.55, 230) for label in range(1, 256))])
_COLOURS[200] = 70  # the body is grey, behind its organs


def draw_preview(image: np.ndarray, labels: LabelMap, caption: str) -> Image.Image:
    picture = Image.new("RGB", (3 * _PANEL, _CAPTION + 2 * _PANEL))
    ImageDraw.Draw(picture).text((8, 6), caption, "white", ImageFont.load_default(18))
    extent = np.multiply(labels.size, labels.spacing)
    for column, axis in enumerate((2, 1, 0)):  # axial, coronal, sagittal
        grey = np.interp(_middle_slice(image, axis), HU_RANGE, (0, 255))
        colour = _COLOURS[_middle_slice(labels.voxels, axis)]
        for row, pixels in enumerate((grey, colour)):
            picture.paste(_panel(pixels, np.delete(extent, axis).tolist()), (column * _PANEL, _CAPTION + row * _PANEL))
    return picture


def _middle_slice(volume: np.ndarray, axis: int) -> np.ndarray:
    """As radiologists view it: the front or the head at the top, and the patient's right or front on the left."""
    return volume.take(volume.shape[axis] // 2, axis).T[::-1, ::-1]


def _panel(pixels: np.ndarray, extent: Sequence[float]) -> Image.Image:
    """The slice in its true proportions, centred in a square."""
    width, height = (max(1, round(length / max(extent) * (_PANEL - 8))) for length in extent)
    scaled = Image.fromarray(pixels.astype(np.uint8)).resize((width, height), Image.Resampling.NEAREST)
    panel = Image.new("RGB", (_PANEL, _PANEL))
    panel.paste(scaled, ((_PANEL - width) // 2, (_PANEL - height) // 2))
    return panel
