"""One way to compute a fused convolution."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from monai_trt.kernels.convolution.fusion import Fusion, Region
from monai_trt.kernels.convolution.layer import Layer, Sizes
from monai_trt.kernels.nodes import Code, Kernel
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, require, scale_step


class Schedule(NamedTuple):
    """The blocks of one sample, and what the kernel is told of them."""

    blocks: tuple[int, int]
    threads: int
    splits: int
    partials: int  # moments for each sample and channel
    sizes: dict[str, int]


@dataclass(frozen=True)
class Variant(Sizing):
    """A kernel's settings. It takes the source, second, scale, shift and addend, and gives a result and its moments.

    A small image cannot fill a GPU, so its sums are split. Then the result is each split's share of them, in fp32,
    as [split][voxel][padded output], and a second kernel finishes the work.
    """

    fusion: Fusion
    columns: int  # output channels of a block
    is_split: bool

    @property
    def column_tiles(self) -> int:
        """The number of tiles that cover the output channels."""
        return -(-self.fusion.geometry.outputs // self.columns)

    @property
    def padded_outputs(self) -> int:
        """The output channels, rounded up to whole tiles."""
        return self.column_tiles * self.columns

    @property
    @abstractmethod
    def function(self) -> str:
        """The kernel's name."""

    @abstractmethod
    def schedule(self, sizes: Sizes) -> Schedule:
        """Returns how the work of one sample is shared out."""

    @abstractmethod
    def code(self) -> Callable[[], Code]:
        """Returns a function that compiles the kernel."""

    @abstractmethod
    def packed(self, layer: Layer) -> bytes:
        """Returns the weights in the kernel's layout. They follow the bias."""

    def kernel(self, region: Region) -> Kernel:
        """Returns the kernel with the region's weights and slopes."""

        def weights() -> bytes:
            return region.layer.biases(self.padded_outputs) + self.packed(region.layer)

        return Kernel(self.function, self, self.code(), weights, region.slopes)

    def launch(self, shapes: Shapes) -> Launch:
        fusion, (source, second, scale, _, addend) = self.fusion, shapes
        geometry, sizes = fusion.geometry, fusion.geometry.sizes(source)
        result = (sizes.samples, geometry.outputs, *sizes.result[2 - len(source) :])
        added = (*result[:2], *[1] * len(result[2:])) if fusion.broadcasts else result
        require(geometry.takes(sizes) and second[2:] in ((), source[2:]) and addend in ((), added), shapes)
        blocks, threads, splits, partials, arguments = self.schedule(sizes)
        if self.is_split:
            result, partials = (result[0], splits * self.padded_outputs, *result[2:]), 0
        return Launch(
            blocks,
            threads,
            arguments | scale_step(scale),
            [result, (result[0], fusion.gives_moments * partials, geometry.outputs, 2)],
        )

    def size_names(self) -> tuple[str, ...]:
        """Returns the names of the sizes that the kernel takes."""
        return tuple(self.schedule(Sizes(1, *[(1, 1, 1)] * 3)).sizes | scale_step(()))

    def constants(self) -> dict[str, Any]:
        """Returns the constants that the kernel is compiled with."""
        own = {"columns": self.columns, "is_split": self.is_split, "padded_outputs": self.padded_outputs}
        return self.fusion.constants() | own
