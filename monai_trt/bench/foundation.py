"""The architectures of the field's foundation models: ViT, SAM's image encoder and ConvNeXt.

They call the torch operators that timm's versions call, so their graphs are alike. Positions and layer scales start
at sizes like trained ones. At the usual zeros, a fault in attention or in a block would not show in the result.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PATCH = 16


def _random(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * std)


def _mlp(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class _ChannelNorm(nn.LayerNorm):
    """A layer norm over the channels of an image."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _Attention(nn.Module):
    """Self-attention over a sequence of tokens."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.packed, self.merge = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def split(self, tokens: Tensor) -> Tensor:
        """Returns queries, keys and values, stacked, each as (batch, head, token, channel)."""
        return self.packed(tokens).reshape(*tokens.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.split(x).unbind(0)
        attended = F.scaled_dot_product_attention(queries, keys, values)
        return self.merge(attended.transpose(1, 2).reshape(x.shape))


class _WindowAttention(_Attention):
    """Self-attention within square windows of a grid, with a bias for the distance in rows and one for columns."""

    def __init__(self, width: int, heads: int, side: int) -> None:
        super().__init__(width, heads)
        self.side = side
        self.rows, self.columns = (_random(2 * side - 1, width // heads, std=0.1) for _ in range(2))

    def bias(self, queries: Tensor) -> Tensor:
        """Returns what the relative positions add to the score of each query and key."""
        places = torch.arange(self.side, device=queries.device)
        distances = places[:, None] - places + self.side - 1
        grid = queries.unflatten(1, (self.side, self.side))
        by_row = torch.einsum("nyxc,ykc->nyxk", grid, self.rows[distances])
        by_column = torch.einsum("nyxc,xkc->nyxk", grid, self.columns[distances])
        return (by_row.unsqueeze(4) + by_column.unsqueeze(3)).reshape(-1, self.side**2, self.side**2)

    def within(self, windows: Tensor) -> Tensor:
        """Attends within each window, which is given as a sequence."""
        queries, keys, values = self.split(windows).flatten(1, 2).unbind(0)
        attended = F.scaled_dot_product_attention(queries, keys, values, self.bias(queries))
        return self.merge(attended.unflatten(0, (-1, self.heads)).transpose(1, 2).reshape(windows.shape))

    def forward(self, x: Tensor) -> Tensor:
        (batch, size, _, width), side = x.shape, self.side
        if size == side:
            return self.within(x.flatten(1, 2)).reshape(x.shape)
        padding, count = -size % side, -(-size // side)
        tiled = F.pad(x, (0, 0, 0, padding, 0, padding)).reshape(batch, count, side, count, side, width)
        windows = self.within(tiled.transpose(2, 3).reshape(-1, side * side, width))
        tiled = windows.reshape(batch, count, count, side, side, width).transpose(2, 3)
        return tiled.reshape(batch, count * side, count * side, width)[:, :size, :size]


class _Block(nn.Module):
    """A transformer's block, with a norm before each half."""

    def __init__(self, width: int, attention: nn.Module) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width, 1e-6), attention)
        self.mlp = nn.Sequential(nn.LayerNorm(width, 1e-6), _mlp(width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = (x + self.attention(x)).flatten(1, -2)
        return (tokens + self.mlp(tokens)).reshape(x.shape)


class VisionTransformer(nn.Module):
    """A vision transformer that classifies square images of `size` pixels. The defaults give ViT-L/16."""

    def __init__(self, size: int = 224, width: int = 1024, depth: int = 24, heads: int = 16) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, PATCH, PATCH)
        self.token, self.positions = _random(1, 1, width, std=0.2), _random(1, (size // PATCH) ** 2 + 1, width, std=0.2)
        self.blocks = nn.Sequential(*(_Block(width, _Attention(width, heads)) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width, 1e-6), nn.Linear(width, 1000)

    def forward(self, x: Tensor) -> Tensor:
        """Returns each image's logits."""
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.norm(self.blocks(tokens + self.positions))[:, 0])


class SamEncoder(nn.Module):
    """SAM's encoder of square images of `size` pixels. Each third block attends globally. The defaults give ViT-B."""

    def __init__(self, size: int = 1024, width: int = 768, depth: int = 12, heads: int = 12, window: int = 14) -> None:
        super().__init__()
        grid = size // PATCH
        self.patches, self.positions = nn.Conv2d(3, width, PATCH, PATCH), _random(1, grid, grid, width, std=0.2)
        sides = [grid if index % 3 == 2 else window for index in range(depth)]
        self.blocks = nn.Sequential(*(_Block(width, _WindowAttention(width, heads, side)) for side in sides))
        self.neck = nn.Sequential(
            nn.Conv2d(width, 256, 1, bias=False),
            _ChannelNorm(256, 1e-6),
            nn.Conv2d(256, 256, 3, padding=1, bias=False),
            _ChannelNorm(256, 1e-6),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Returns 256 channels for each patch."""
        return self.neck(self.blocks(self.patches(x).permute(0, 2, 3, 1) + self.positions).permute(0, 3, 1, 2))


class _DepthwiseBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(nn.LayerNorm(width, 1e-6), _mlp(width))
        self.scale = _random(width, std=0.5)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.mlp(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return mixed * self.scale.reshape(1, -1, 1, 1) + x


class ConvNeXtClassifier(nn.Module):
    """A ConvNeXt that classifies images. Each stage has twice the last one's channels. The defaults give ConvNeXt-B."""

    def __init__(self, width: int = 128, depths: tuple[int, ...] = (3, 3, 27, 3)) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(3, width, 4, 4), _ChannelNorm(width, 1e-6)]
        for stage, depth in enumerate(depths):
            if stage:
                layers += [_ChannelNorm(width, 1e-6), nn.Conv2d(width, 2 * width, 2, 2)]
                width *= 2
            layers += [_DepthwiseBlock(width) for _ in range(depth)]
        head = nn.AdaptiveAvgPool2d(1), _ChannelNorm(width, 1e-6), nn.Flatten(), nn.Linear(width, 1000)
        self.layers = nn.Sequential(*layers, *head)

    def forward(self, x: Tensor) -> Tensor:
        """Returns each image's logits."""
        return self.layers(x)
