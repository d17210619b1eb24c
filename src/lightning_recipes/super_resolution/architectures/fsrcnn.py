"""FSRCNN, and the loss that it was published with. Both look at luma alone."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.core.saving import constructor_arguments
from lightning_recipes.networks.preprocessing import luma
from lightning_recipes.super_resolution.pixels.resize import Bicubic


class LumaMSELoss(nn.Module):
    """The mean squared error of luma, in 8-bit grey levels."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return 255**2 * luma(outputs - targets).square().mean()


class _Deconvolution(nn.ConvTranspose2d):
    """The 9×9 transposed convolution to one plane, computed at the input's size: on a CPU, several times as fast."""

    def __init__(self, width: int, scale: int) -> None:
        super().__init__(width, 1, 9, stride=scale, padding=4, output_padding=scale - 1)
        self.scale, self.reach = scale, math.ceil(4 / scale)
        # The kernel has one shape at every scale. By this one's shape, a file of weights tells which it is for.
        self.register_buffer("scale_mark", torch.zeros(scale))

    def forward(self, features: Tensor, output_size: None = None) -> Tensor:  # type: ignore[override]
        scale, taps, before = self.scale, 2 * self.reach + 1, self.scale * self.reach - 4
        # Each of an input pixel's scale² outputs takes every scale-th tap of the kernel.
        padded = functional.pad(self.weight, (before, taps * scale - 9 - before) * 2)
        kernels = padded.reshape(-1, taps, scale, taps, scale).permute(2, 4, 0, 1, 3).flatten(0, 1).flip(2, 3)
        bias = None if self.bias is None else self.bias.expand(scale**2)
        return functional.pixel_shuffle(functional.conv2d(features, kernels, bias, padding=self.reach), scale)


class FSRCNN(nn.Module):
    """Dong et al. (2016), whose d, s and m are `width`, `narrow` and `blocks`. It leaves colour to bicubic."""

    def __init__(self, scale: int, channels: int = 3, *, width: int = 56, narrow: int = 12, blocks: int = 4) -> None:
        super().__init__()
        self.given = constructor_arguments(self)
        if scale > 8 or min(width, narrow, blocks) < 1:
            raise ValueError("scale should be at most 8, and width, narrow and blocks at least 1.")
        layers = [(1, width, 5), (width, narrow, 1), *[(narrow, narrow, 3)] * blocks, (narrow, width, 1)]
        self.body = nn.Sequential()
        for before, after, kernel in layers:
            self.body.extend([nn.Conv2d(before, after, kernel, padding=kernel // 2), nn.PReLU(after)])
        self.tail = _Deconvolution(width, scale)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 4:
                nn.init.kaiming_normal_(parameter, a=0.25)
        nn.init.normal_(self.tail.weight, std=0.001)
        self.bicubic = Bicubic(scale, channels)
        self.reach = 2 + blocks + self.tail.reach

    def forward(self, images: Tensor) -> Tensor:
        # The layers work on values near 1. Adding one amount to all channels changes luma, and leaves the colour.
        sharp = self.tail(self.body(4 * luma(images) - 2)).to(images.dtype) / 4 + 0.5
        smooth = self.bicubic(images)
        return smooth - luma(smooth) + sharp
