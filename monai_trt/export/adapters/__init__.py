"""Changes to a replica that keep its results and let it export well. Each knows one class."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiConvolution, MaisiGroupNorm3D
from monai.networks.blocks import CrossAttentionBlock, SABlock
from monai.networks.nets import swin_unetr
from monai.networks.nets.basic_unet import UpCat
from monai.networks.nets.dynunet import DynUNet, DynUNetSkipLayer
from torch import nn

from monai_trt.model.own_hooks import take_weight_hooks

_ADAPTERS: dict[type, Callable[[Any], None]] = {}


def adapt(replica: nn.Module) -> nn.Module:
    """Applies the adapters to a replica's modules in place, and returns it."""
    for module in replica.modules():
        adapter = _ADAPTERS.get(type(module))  # a subclass may compute something else
        if adapter and "forward" not in vars(module) and module.forward.__module__.startswith("monai."):
            adapter(module)
        if module is not replica and (hooks := take_weight_hooks(module)):
            _compute_weights_in_passing(module, hooks)
    return replica


def _compute_weights_in_passing(module: Any, hooks: list[Any]) -> None:
    """These hooks leave each weight behind as an attribute, which an engine need not return."""

    def forward(self: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = dict(vars(self))
        for hook in hooks:
            hook(self, args)
        replaced = {name: value for name, value in before.items() if vars(self)[name] is not value}
        result = original(*args, **kwargs)
        vars(self).update(replaced)
        return result

    module.forward = partial(forward, module, module.forward)


def _adapts(*kinds: type) -> Callable[[Callable[[Any], None]], None]:
    return lambda adapter: _ADAPTERS.update(dict.fromkeys(kinds, adapter))


@_adapts(MaisiGroupNorm3D)
def _one_group_norm(norm: Any) -> None:
    """MAISI loops over the groups to save memory."""

    def forward(self: MaisiGroupNorm3D, input: torch.Tensor) -> torch.Tensor:
        if input.ndim != 5:
            return MaisiGroupNorm3D.forward(self, input)
        weight, bias = (self.weight.float(), self.bias.float()) if self.affine else (None, None)
        output = F.group_norm(input.float(), self.num_groups, weight, bias, self.eps)
        reduced = torch.is_autocast_enabled(input.device.type) or input.dtype == torch.float16
        return output.half() if self.norm_float16 and reduced else output

    norm.forward = MethodType(forward, norm)


@_adapts(MaisiConvolution)
def _one_convolution(convolution: Any) -> None:
    """MAISI convolves overlapping slices. Where they do not tile the input, its result differs, and we keep that."""

    def forward(self: MaisiConvolution, x: torch.Tensor) -> torch.Tensor:
        size, splits = x.shape[self.dim_split + 2], self.num_splits
        inner: Any = self.conv.conv
        keeps_size = set(inner.stride) == {1} and isinstance(inner, nn.Conv3d)
        doubles = (
            set(inner.stride) == {2} and isinstance(inner, nn.ConvTranspose3d) and set(inner.output_padding) == {1}
        )
        local = all(k in (1, 3) and p == k // 2 for k, p in zip(inner.kernel_size, inner.padding, strict=True))
        plain = local and set(inner.dilation) == {1} and inner.padding_mode == "zeros" and len(self.conv) == 1
        if plain and (keeps_size or doubles) and splits > 1 and size % splits == 0 and size // splits >= 4 - keeps_size:
            return self.conv(x)
        return MaisiConvolution.forward(self, x)

    convolution.forward = MethodType(forward, convolution)


@_adapts(SABlock, CrossAttentionBlock)
def _fused_attention(block: Any) -> None:
    """One Attention node lets a backend avoid the tokens x tokens matrix."""
    unusual = block.save_attn or block.causal or block.rel_positional_embedding is not None or block.dropout_rate
    if unusual or block.use_flash_attention:
        return

    def forward(self: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        masked = isinstance(self, SABlock) and any(value is not None for value in (*args, *kwargs.values()))
        upcast = self.attention_dtype not in (None, x.dtype)
        self.use_flash_attention = not masked and not upcast  # the fused path reads masks and dtypes differently
        try:
            return type(self).forward(self, x, *args, **kwargs)
        finally:
            self.use_flash_attention = False

    block.forward = MethodType(forward, block)


@_adapts(swin_unetr.BasicLayer)
def _mask_without_writes(layer: Any) -> None:
    """Swin labels the regions of its windows with 27 writes into slices, which take most of its export's time."""
    forward = swin_unetr.BasicLayer.forward
    if swin_unetr.compute_mask.__module__ == swin_unetr.__name__:
        names = forward.__globals__ | {"compute_mask": window_mask}
        layer.forward = MethodType(FunctionType(forward.__code__, names, argdefs=forward.__defaults__), layer)


def window_mask(sizes: Sequence[int], window: Sequence[int], shifts: Sequence[int], device: Any) -> torch.Tensor:
    """Returns the same mask as Swin's `compute_mask`, without writes into slices."""
    regions = torch.zeros(1, device=device)
    for size, width, shift in zip(sizes, window, shifts, strict=True):
        position = torch.arange(size, device=device)
        along = (position >= size - width).float() + (position >= size - shift).float()
        regions = 3 * regions[..., None] + (along if shift else 0 * along)
    windows = swin_unetr.window_partition(regions[..., None], window).squeeze(-1)
    return torch.where(windows[:, None] == windows[:, :, None], 0.0, -100.0)


@_adapts(UpCat)
def _padding_without_branches(block: Any) -> None:
    """It asks of each axis whether to pad it, so a trace would hold for one pattern of odd and even sizes."""

    def forward(self: UpCat, x: torch.Tensor, x_e: torch.Tensor | None) -> torch.Tensor:
        if x_e is None or not self.is_pad or all(isinstance(size, int) for size in x_e.shape[2:]):
            return UpCat.forward(self, x, x_e)
        x = self.upsample(x)
        lacking = [wanted - size for wanted, size in zip(x_e.shape[2:], x.shape[2:], strict=True)]
        if not all(0 <= each <= 1 for each in lacking):
            raise ValueError("UpCat pads by one at most.")
        padded = F.pad(x, [amount for each in reversed(lacking) for amount in (0, each)], "replicate")
        return self.convs(torch.cat([x_e, padded], dim=1))

    block.forward = MethodType(forward, block)


@_adapts(DynUNet)
def _no_supervision_heads(network: Any) -> None:
    """DynUNet stores its deep supervision outputs on every call, but reads them only in training."""
    if not network.training:
        for layer in network.modules():
            if isinstance(layer, DynUNetSkipLayer):
                layer.heads = None
