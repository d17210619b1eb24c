"""How pixels reach a network."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

if TYPE_CHECKING:
    from torch import Tensor

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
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
    resize: Literal["center", "squash"] = "center"
    """Keep the aspect ratio and cut what is over, or stretch."""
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

    @property
    def mean_color(self) -> tuple[int, ...]:
        """The 8-bit pixel that normalises to zero, which augmentations fill with."""
        return tuple(round(255 * mean) for mean in self.mean)

    def example(self, count: int = 1) -> "Tensor":
        """A batch of black images."""
        import torch  # A config is checked without it.

        return torch.zeros(count, self.channels, *(self.size or (48, 48)), dtype=torch.uint8)


def scoring_view(width: int, height: int, spec: InputSpec) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
    """The size to resize an image to and the box to cut from it, rounded as torchvision and timm round."""
    assert spec.size is not None
    crop_h, crop_w = spec.size
    full_h, full_w = (math.floor(side / spec.crop_ratio + 1e-6) for side in spec.size)
    if spec.resize == "center":
        if width * full_h <= height * full_w:
            full_h = full_w * height // width
        else:
            full_w = full_h * width // height
    left, top = round((full_w - crop_w) / 2), round((full_h - crop_h) / 2)
    return (full_w, full_h), (left, top, left + crop_w, top + crop_h)
