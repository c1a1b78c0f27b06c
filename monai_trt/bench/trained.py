"""timm's weights for the benchmark's ViT-L and ConvNeXt-B, which were trained on ImageNet."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from monai_trt.bench.foundation import ConvNeXtClassifier, VisionTransformer


class Checkpoint(NamedTuple):
    """A repository on Hugging Face, and the names that its weights have there, in our network's order."""

    repository: str
    network: type[nn.Module]
    names: list[str]

    def download(self) -> str:
        """Returns the path of the file, which Hugging Face's cache keeps."""
        from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

        return hf_hub_download(self.repository, "model.safetensors")

    def load(self) -> nn.Module:
        """Returns the network with these weights."""
        from safetensors.torch import load_file

        network, weights = self.network(), load_file(self.download())
        network.load_state_dict(dict(zip(network.state_dict(), map(weights.__getitem__, self.names), strict=True)))
        return network


def _layers(prefix: str, names: str) -> list[str]:
    return [f"{prefix}{name}.{kind}" for name in names.split() for kind in ("weight", "bias")]


def _vit_l() -> Iterator[str]:
    yield from ("cls_token", "pos_embed", *_layers("", "patch_embed.proj"))
    for block in range(24):
        yield from _layers(f"blocks.{block}.", "norm1 attn.qkv attn.proj norm2 mlp.fc1 mlp.fc2")
    yield from _layers("", "norm head")


def _convnext_b() -> Iterator[str]:
    for stage, depth in enumerate((3, 3, 27, 3)):
        yield from _layers(f"stages.{stage}.downsample." if stage else "stem.", "0 1")
        for prefix in (f"stages.{stage}.blocks.{block}." for block in range(depth)):
            yield from (f"{prefix}gamma", *_layers(prefix, "conv_dw norm mlp.fc1 mlp.fc2"))
    yield from _layers("head.", "norm fc")


CHECKPOINTS = {
    "vit-l-trained": Checkpoint("timm/vit_large_patch16_224.augreg_in21k_ft_in1k", VisionTransformer, [*_vit_l()]),
    "convnext-trained": Checkpoint("timm/convnext_base.fb_in22k_ft_in1k", ConvNeXtClassifier, [*_convnext_b()]),
}
