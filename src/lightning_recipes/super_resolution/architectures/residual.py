"""RCAN, EDSR and a compact network for CPUs. Each maps N×C×H×W floats in [0, 1] to larger ones.

RCAN's and EDSR's layers are named and ordered so that their authors' weight files load as they are.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.core.saving import constructor_arguments
from lightning_recipes.super_resolution.pixels.resize import Bicubic, exact_convolution

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky_relu": lambda: nn.LeakyReLU(0.2, inplace=True),
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}
_DIV2K_MEAN = (0.4488, 0.4371, 0.4040)


def _conv(before: int, after: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, padding=1)


class _Residual(nn.Module):
    """`drop` is the chance of leaving the branch out: for each sample, or `by_batch`, which saves its work."""

    def __init__(self, layers: list[nn.Module], res_scale: float = 1, drop: float = 0, by_batch: bool = False) -> None:
        super().__init__()
        self.body, self.res_scale, self.drop, self.by_batch = nn.Sequential(*layers), res_scale, drop, by_batch

    def forward(self, features: Tensor) -> Tensor:
        if not (self.training and self.drop and self.by_batch):
            return self._added(features, self.res_scale)
        # Drawn on the host, which then need not wait for the device.
        if torch.rand((), device="cpu") < self.drop:
            return features
        return self._added(features, self.res_scale / (1 - self.drop))

    def _added(self, features: Tensor, weight: float) -> Tensor:
        return torch.add(features, self._dropped(self.body(features)), alpha=weight)

    def _dropped(self, branch: Tensor) -> Tensor:
        if self.by_batch or not (self.training and self.drop):
            return branch
        kept = branch.new_empty(len(branch), 1, 1, 1).bernoulli_(1 - self.drop)
        return branch * kept.div_(1 - self.drop)


class _ChannelAttention(nn.Module):
    """Gives a gate for each channel."""

    def __init__(self, width: int, reduction: int, activation: nn.Module) -> None:
        super().__init__()
        narrow = max(1, width // reduction)
        self.conv_du = nn.Sequential(nn.Conv2d(width, narrow, 1), activation, nn.Conv2d(narrow, width, 1), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        return self.conv_du(functional.adaptive_avg_pool2d(features, 1))


class _GatedResidual(_Residual):
    """The body's last layer gates the others. Scaling and dropping act on the gate, not on whole feature maps."""

    def _added(self, features: Tensor, weight: float) -> Tensor:
        first, activation, second, attention = self.body
        branch = second(activation(first(features)))
        gate = self._dropped(attention(branch))
        return torch.addcmul(features, branch, gate, value=weight)


class _Network(nn.Module):
    """A `head` that makes features, a `body` of residual blocks, and a `tail` whose first layer sets the scale."""

    given: dict[str, Any]
    """The constructor's arguments, by which a checkpoint from the user's own Trainer describes the network."""

    def __init__(self, activation: str, res_scale: float, stochastic_depth: float, drop_by: str, **counts: int) -> None:
        super().__init__()
        self.given = constructor_arguments(self)
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} should be a whole number above 0.")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation should be one of {', '.join(_ACTIVATIONS)}.")
        if not 0 <= stochastic_depth < 1:
            raise ValueError("stochastic_depth, the chance of skipping the last block, should be from 0 to below 1.")
        if drop_by not in ("sample", "batch"):
            raise ValueError("drop_by should be sample or batch.")
        self.by_batch = drop_by == "batch"
        self.has_unused_parameters = self.by_batch and stochastic_depth > 0
        self.activation, self.res_scale, self.stochastic_depth = activation, float(res_scale), stochastic_depth

    def _blocks(self, count: int, width: int, reduction: int | None = None) -> Iterator[nn.Module]:
        """Yields blocks, with channel attention if `reduction` is given. Deeper ones are skipped more often."""
        activation = _ACTIVATIONS[self.activation]
        for position in range(1, count + 1):
            layers = [_conv(width, width), activation(), _conv(width, width)]
            if reduction:
                layers.append(_ChannelAttention(width, reduction, activation()))
            kind = _GatedResidual if reduction else _Residual
            yield kind(layers, self.res_scale, self.stochastic_depth * position / count, self.by_batch)


class _MeanShift(nn.Module):
    """Never trained here. It is a whole 1×1 convolution because a weight file may hold any."""

    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, sign: int) -> None:
        super().__init__()
        mean = _DIV2K_MEAN if channels == 3 else (sum(_DIV2K_MEAN) / 3,) * channels
        self.register_buffer("weight", torch.eye(channels)[:, :, None, None])
        self.register_buffer("bias", sign * 255 * torch.tensor(mean))

    def forward(self, images: Tensor) -> Tensor:
        return exact_convolution(images, self.weight, self.bias)


class _Published(_Network):
    """What EDSR and RCAN have in common. Their weights work on pixels from 0 to 255."""

    def _assemble(self, scale: int, channels: int, width: int, body: list[nn.Module]) -> None:
        factors = {1: [], 2: [2], 3: [3], 4: [2, 2], 8: [2, 2, 2]}.get(scale)
        if factors is None:
            raise ValueError("scale should be 1, 2, 3, 4 or 8.")
        upsampler = [part for by in factors for part in (_conv(width, width * by**2), nn.PixelShuffle(by))]
        self.sub_mean, self.add_mean = _MeanShift(channels, -1), _MeanShift(channels, 1)
        self.head = nn.Sequential(_conv(channels, width))
        self.body = nn.Sequential(*body, _conv(width, width))
        self.tail = nn.Sequential(nn.Sequential(*upsampler), _conv(width, channels))

    def forward(self, images: Tensor) -> Tensor:
        features = self.head(self.sub_mean(images * 255))
        return self.add_mean(self.tail(features + self.body(features))) / 255


class EDSR(_Published):
    """Lim et al. (2017). The defaults are their baseline; the full one has 32 blocks of 256, scaled by 0.1."""

    def __init__(
        self,
        scale: int,
        channels: int = 3,
        *,
        blocks: int = 16,
        width: int = 64,
        activation: str = "relu",
        res_scale: float = 1.0,
        stochastic_depth: float = 0.0,
        drop_by: str = "sample",
    ) -> None:
        super().__init__(activation, res_scale, stochastic_depth, drop_by, blocks=blocks, width=width)
        self._assemble(scale, channels, width, list(self._blocks(blocks, width)))
        # The head, the body's last layer and two for the tail, whose later layers see less than a pixel.
        self.reach = 2 * blocks + 4


class RCAN(_Published):
    """Zhang et al. (2018), with their defaults. `blocks` counts those of one group.

    RCAN-it (Lin et al., 2022) has SiLU, a `res_scale` of 0.1, and an activation after each pixel shuffle.
    """

    def __init__(
        self,
        scale: int,
        channels: int = 3,
        *,
        groups: int = 10,
        blocks: int = 20,
        width: int = 64,
        reduction: int = 16,
        activation: str = "relu",
        res_scale: float = 1.0,
        stochastic_depth: float = 0.0,
        drop_by: str = "sample",
        upsampler_activation: bool = False,
    ) -> None:
        counts = {"groups": groups, "blocks": blocks, "width": width, "reduction": reduction}
        super().__init__(activation, res_scale, stochastic_depth, drop_by, **counts)
        every = list(self._blocks(groups * blocks, width, reduction))
        starts = range(0, len(every), blocks)
        self._assemble(
            scale, channels, width, [_Residual([*every[i : i + blocks], _conv(width, width)]) for i in starts]
        )
        self.upsampler_activation = upsampler_activation
        upsampler: Any = self.tail[0]
        for place in range(1, len(upsampler), 2) if upsampler_activation else ():
            upsampler[place] = nn.Sequential(upsampler[place], _ACTIVATIONS[activation]())


RCAN_IT = {"activation": "silu", "res_scale": 0.1, "upsampler_activation": True}


def is_rcan_it(tensors: Mapping[str, Tensor]) -> bool:
    return any(".body.3.excitation." in key for key in tensors)


def from_rcan_it(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """RCAN-it's code has another name for the attention, and counts three layers to a stage of the upsampler."""
    return _renamed(tensors, ".excitation.", ".conv_du.", 2 / 3)


def to_rcan_it(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return _renamed(tensors, ".conv_du.", ".excitation.", 3 / 2)


def _renamed(tensors: Mapping[str, Tensor], old: str, new: str, spacing: float) -> dict[str, Tensor]:
    def place(match: re.Match[str]) -> str:
        return str(round(int(match[0]) * spacing))

    return {re.sub(r"(?<=tail\.0\.)\d+", place, key.replace(old, new)): value for key, value in tensors.items()}


class Compact(_Network):
    """EDSR's blocks, as a correction to bicubic. It starts as bicubic, and so is useful after minutes."""

    def __init__(
        self,
        scale: int,
        channels: int = 3,
        *,
        blocks: int = 4,
        width: int = 32,
        activation: str = "relu",
        res_scale: float = 1.0,
        stochastic_depth: float = 0.0,
        drop_by: str = "sample",
    ) -> None:
        super().__init__(activation, res_scale, stochastic_depth, drop_by, blocks=blocks, width=width)
        self.bicubic = Bicubic(scale, channels)
        self.head = _conv(channels, width)
        self.body = nn.Sequential(*self._blocks(blocks, width))
        self.tail = nn.Sequential(_conv(width, channels * scale**2), nn.PixelShuffle(scale))
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)
        self.reach = 2 * blocks + 2

    def forward(self, images: Tensor) -> Tensor:
        # The layers work on values near 1, and a correction is a few percent of the range.
        correction = self.tail(self.body(self.head(4 * images - 2)))
        return torch.add(self.bicubic(images), correction, alpha=1 / 16)
