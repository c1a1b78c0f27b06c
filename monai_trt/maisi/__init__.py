"""MAISI, MONAI's generator of CT and MR volumes, on top of the public interface of `monai_trt`."""

from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.networks import build_network
from monai_trt.maisi.pipeline import generate
from monai_trt.maisi.sampler import Sampler, Volume

__all__ = ["MaisiError", "Sampler", "Volume", "build_network", "generate"]
