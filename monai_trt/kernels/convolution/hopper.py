"""What the variants for Hopper's tensor cores share."""

from collections.abc import Callable

from monai_trt.kernels import nvrtc
from monai_trt.kernels.convolution.fusion import Fusion
from monai_trt.kernels.convolution.variant import Variant
from monai_trt.kernels.hopper import wgmma
from monai_trt.kernels.nodes import Code


def compiled(variant: Variant, width: int, shared_bytes: int, **macros: int) -> Callable[[], Code]:
    """`width` is the number of columns of one wgmma."""
    return nvrtc.compiled(
        ["hopper", "convolution/fusion", f"convolution/{variant.function}"],
        variant.fusion.dtype,
        variant.constants() | macros | wgmma("multiply", width),
        variant.size_names(),
        shared_bytes,
    )


def is_dense(fusion: Fusion) -> bool:
    """Whether each source has whole steps of 16 channels, and the convolution skips no voxel."""
    geometry = fusion.geometry
    return not geometry.is_depthwise and set(geometry.stride) == {1} and not any(n % 16 for n in fusion.shares)
