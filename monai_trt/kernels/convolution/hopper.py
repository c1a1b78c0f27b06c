"""What the variants for Hopper's tensor cores share."""

from collections.abc import Callable

from monai_trt.kernels import nvrtc
from monai_trt.kernels.convolution.fusion import Fusion
from monai_trt.kernels.convolution.variant import Variant
from monai_trt.kernels.nodes import Code

SHARED_BYTES = 226 * 1024


def compiled(variant: Variant, width: int, shared_bytes: int, **macros: int) -> Callable[[], Code]:
    """`width` is the number of columns of one wgmma."""
    count = width // 2
    names = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    operation = f'"wgmma.mma_async.sync.aligned.m64n{width}k16.f32." HALF "." HALF'
    multiply = (
        f'asm volatile({operation} " {{{names}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;" : {sums} : "l"(a), "l"(b))'
    )
    return nvrtc.compiled(
        ["convolution/hopper", f"convolution/{variant.function}"],
        variant.fusion.dtype,
        variant.constants() | macros | {"multiply(sums, a, b)": multiply},
        variant.size_names(),
        shared_bytes,
    )


def is_dense(fusion: Fusion) -> bool:
    """Whether each source has whole steps of 16 channels, and the convolution skips no voxel."""
    geometry = fusion.geometry
    return not geometry.is_depthwise and set(geometry.stride) == {1} and not any(n % 16 for n in fusion.shares)
