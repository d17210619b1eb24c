"""How pixels reach a network."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

if TYPE_CHECKING:
    from torch import Tensor

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Resize = Literal["center", "squash", "pad"]
Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""
PixelRange = tuple[float, float]
ChannelMeans = Annotated[list[float], Field(min_length=3, max_length=3)]
ChannelStds = Annotated[list[PositiveFloat], Field(min_length=3, max_length=3)]


def as_range(values: Sequence[float] | None) -> PixelRange | None:
    """Converts the list in a config."""
    return (values[0], values[1]) if values else None


class InputSpec(BaseModel):
    """The input that a network expects. It is saved in checkpoints, so prediction needs nothing else."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: tuple[int, int] | None = (224, 224)
    """Height and width, or None where any size will do."""
    channels: int = 3
    resize: Resize = "center"
    """Keep the proportions and cut what is over, stretch, or keep the proportions and fill up with black."""
    crop_ratio: float = 0.875
    """The share of the resized image's sides that is scored."""
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pixel_range: PixelRange | None = None
    """The stored values that mean black and white. By default those of each file's type."""

    def overridden(self, **values: object) -> "InputSpec":
        """A copy with each value that is not None. `size` may be one integer."""
        if isinstance(values.get("size"), int):
            values["size"] = (values["size"], values["size"])
        given = {key: value for key, value in values.items() if value is not None}
        return InputSpec.model_validate(self.model_dump() | given)

    def uncropped(self, size: tuple[int, int]) -> "InputSpec":
        """Returns the spec that fits an image to `size` by the resize rule alone."""
        return self.model_copy(update={"size": size, "crop_ratio": 1.0})

    @property
    def mean_color(self) -> tuple[int, ...]:
        """The 8-bit pixel that normalises to zero, which augmentations fill with."""
        return tuple(round(255 * mean) for mean in self.mean)

    def example(self, count: int = 1) -> "Tensor":
        """A batch of black images."""
        import torch  # A config is checked without it.

        return torch.zeros(count, self.channels, *(self.size or (48, 48)), dtype=torch.uint8)


def scoring_view(width: int, height: int, spec: InputSpec) -> tuple[tuple[int, int], Box]:
    """Returns the size to resize an image to and the box to cut from it, rounded as torchvision and timm round.

    With `pad`, the box reaches beyond the image.
    """
    assert spec.size is not None
    crop_h, crop_w = spec.size
    full_h, full_w = (math.floor(side / spec.crop_ratio + 1e-6) for side in spec.size)
    if spec.resize != "squash":
        is_tall = width * full_h <= height * full_w
        if is_tall == (spec.resize == "center"):
            full_h = max(1, full_w * height // width)
        else:
            full_w = max(1, full_h * width // height)
    left, top = round((full_w - crop_w) / 2), round((full_h - crop_h) / 2)
    return (full_w, full_h), (left, top, left + crop_w, top + crop_h)


def visible_part(width: int, height: int, spec: InputSpec) -> tuple[tuple[float, float, float, float], Box]:
    """Returns the part of an image that scoring sees, and the box that it fills in the network's input."""
    (full_w, full_h), (x, y, x_end, y_end) = scoring_view(width, height, spec)
    left, top, right, bottom = max(0, x), max(0, y), min(full_w, x_end), min(full_h, y_end)
    part = left * width / full_w, top * height / full_h, right * width / full_w, bottom * height / full_h
    return part, (left - x, top - y, right - x, bottom - y)
