"""Real-ESRGAN's discriminator (Wang et al., 2021), and both sides' losses for one backward pass."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

_HALVINGS = 3


class Discriminator(nn.Module):
    """A U-Net with spectral normalisation, which gives each pixel the logit that it is of a real photo."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()

        def normalized(before: int, after: int, kernel: int = 3, stride: int = 1) -> nn.Module:
            return spectral_norm(nn.Conv2d(before, after, kernel, stride, 1, bias=False))

        widths = list(pairwise(width * 2**level for level in range(_HALVINGS + 1)))
        self.first = nn.Conv2d(channels, width, 3, padding=1)
        self.down = nn.ModuleList(normalized(narrow, wide, 4, 2) for narrow, wide in widths)
        self.up = nn.ModuleList(normalized(wide, narrow) for narrow, wide in reversed(widths))
        self.refine = nn.ModuleList(normalized(width, width) for _ in range(2))
        self.last = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        maps, skipped = _activated(self.first(images)), []
        for layer in self.down:
            skipped.append(maps)
            maps = _activated(layer(maps))
        for layer, skip in zip(self.up, reversed(skipped), strict=True):
            maps = _activated(layer(functional.interpolate(maps, skip.shape[2:], mode="bilinear"))) + skip
        for layer in self.refine:
            maps = _activated(layer(maps))
        return self.last(maps)


def _activated(maps: Tensor) -> Tensor:
    return functional.leaky_relu(maps, 0.2)


def adversarial_losses(discriminator: nn.Module, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the upscaler's loss and the discriminator's. Each has a gradient for its own network alone.

    Real-ESRGAN shows its discriminator the output from before the upscaler's update. So one step on the sum of the two
    is its two steps.
    """

    def against(images: Tensor, is_real: bool) -> Tensor:
        logits = discriminator(images).float()
        return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_real))

    discriminator.requires_grad_(False)
    fooling = against(outputs, is_real=True)
    discriminator.requires_grad_(True)
    return fooling, against(targets, is_real=True) + against(outputs.detach(), is_real=False)
