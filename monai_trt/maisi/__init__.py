"""MAISI, MONAI's generator of CT volumes, on top of the public interface of `monai_trt`."""

from monai_trt.maisi.networks import build_network

__all__ = ["build_network"]
