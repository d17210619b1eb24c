"""Normalising a network's input, and measuring how another library's processor does it."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.schema.spec import InputSpec, Interpolation, scoring_view


class Normalize(nn.Module):
    """Turns integer pixels, or floats in [0, 1], into a network's input. It runs on the device."""

    scale: Tensor
    shift: Tensor

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        mean, std = (torch.tensor(values).view(1, -1, 1, 1) for values in (spec.mean, spec.std))
        self.register_buffer("scale", 1 / std, persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self.memory_format = torch.contiguous_format

    def forward(self, images: Tensor) -> Tensor:
        white = 1 if images.is_floating_point() else torch.iinfo(images.dtype).max
        pixels = images.to(self.scale.dtype).contiguous(memory_format=self.memory_format)
        return torch.addcmul(self.shift, pixels, self.scale / white)


def luma(images: Tensor) -> Tensor:
    """Returns BT.601's Y of N×C×H×W floats, in their own range. A grey image is its own."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


Processor = Callable[[Image.Image], Tensor]
"""Turns a picture into a network's C×H×W input."""

_TOLERANCE = 10
"""The mean difference that is allowed, in grey levels. Half a pixel's shift gives 7, and a crop 5% off over 20."""


class Preprocessing(NamedTuple):
    spec: InputSpec
    bgr: bool
    """Whether the network takes the channels in reverse."""


def measure_preprocessing(process: Processor) -> Preprocessing:
    """Finds the spec that gives the processor's pixels, or raises an error that says what differs."""
    colours, bgr = _measure_colours(process)
    assert colours.size is not None
    normalize = Normalize(colours)

    def grey_levels(image: Image.Image) -> Tensor:
        values = process(image).flip([0] * bgr)
        return 255 * ((values - normalize.shift) / normalize.scale)[0]

    picture, width = _test_picture(*colours.size), colours.size[1]
    theirs, resized = grey_levels(picture), round(_resized_width(grey_levels))
    candidates = (
        colours.overridden(crop_ratio=width / max(width, side), resize=resize, interpolation=interpolation)
        for side in (resized, resized - 1, resized + 1)
        for resize, interpolation in product(("center", "squash"), get_args(Interpolation))
    )
    errors = {spec: _difference(picture, spec, theirs) for spec in candidates}
    best = min(errors, key=errors.__getitem__)
    if errors[best] > _TOLERANCE:
        raise RecipeError(
            f"it does more than resize, cut out the centre and normalise: the closest such pixels are "
            f"{errors[best]:.0f} grey levels from its own"
        )
    return Preprocessing(best, bgr)


def _measure_colours(process: Processor) -> Preprocessing:
    """Measures the size, the normalisation and the channel order, from pictures of one colour."""
    black, tall = (process(Image.new("RGB", size)) for size in ((400, 300), (300, 400)))
    if black.ndim != 3 or len(black) != 3:
        raise RecipeError(f"it gives tensors of shape {list(black.shape)}, and not three planes of pixels")
    if black.shape != tall.shape:
        raise RecipeError("the size of its output follows the photo's shape, and a batch needs one size")
    _, height, width = black.shape
    red, green, blue, offset = (
        process(Image.new("RGB", (400, 300), colour))[:, height // 2, width // 2].double()
        for colour in ("red", "lime", "blue", "black")
    )
    gains = torch.stack([red, green, blue]) - offset
    if bgr := bool(gains[0, 2] > gains[0, 0]):
        gains, offset = gains.flip(1), offset.flip(0)
    if not (gains.diagonal().min() > 0 and gains.allclose(gains.diagonal().diag(), atol=1e-4)):
        raise RecipeError("it does more to colours than scale and shift each channel")
    spread = 1 / gains.diagonal()
    mean, std = (tuple(round(value, 6) + 0.0 for value in values.tolist()) for values in (-offset * spread, spread))
    return Preprocessing(InputSpec(size=(height, width), mean=mean, std=std), bgr)


def _resized_width(grey_levels: Processor) -> float:
    """Measures the width that a square picture has before its centre is cut, by the slope of a ramp across it."""
    ramp = Image.linear_gradient("L").transpose(Image.Transpose.TRANSPOSE).convert("RGB")
    plane = grey_levels(ramp)[1]
    row = plane[len(plane) // 2, 1:-1].numpy()
    return ramp.width / max(np.polyfit(np.arange(len(row)), row, 1)[0], 0.05)


def _test_picture(height: int, width: int) -> Image.Image:
    """Draws blotches of a few output pixels: fine enough to tell filters apart, and coarse enough to forgive one."""
    noise = np.random.default_rng(0).integers(0, 256, (height // 4 + 2, width * 3 // 8 + 2, 3), np.uint8)
    return Image.fromarray(noise).resize((3 * width, 2 * height), Image.Resampling.BICUBIC)


def _difference(picture: Image.Image, spec: InputSpec, theirs: Tensor) -> float:
    """Returns the mean difference in grey levels. It allows a pixel's shift, since libraries round margins apart."""
    size, box = scoring_view(*picture.size, spec)
    ours = picture.resize(size, Image.Resampling[spec.interpolation.upper()]).crop(box)
    inner, pixels = np.asarray(ours, np.float32)[1:-1, 1:-1], theirs.permute(1, 2, 0).numpy()
    height, width, _ = inner.shape
    shifted = (pixels[top : top + height, left : left + width] for top, left in product(range(3), repeat=2))
    return min(float(np.abs(inner - each).mean()) for each in shifted)
