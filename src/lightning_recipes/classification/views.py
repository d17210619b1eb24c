"""Test-time augmentation: a classifier's logits, averaged over mirrored and shifted views of each image."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.classification.config import ScoringConfig


def average_views(logits_of: Callable[[Tensor], Tensor], images: Tensor, config: ScoringConfig) -> Tensor:
    """Returns the mean logits. As in airbench, the unshifted image counts as much as both shifted ones together."""

    def mirrored(view: Tensor) -> Tensor:
        return (logits_of(view) + logits_of(view.flip(3))) / 2 if config.flip else logits_of(view)

    if not (shift := config.shift):
        return mirrored(images)
    if shift >= min(images.shape[2:]):
        raise RecipeError(f"scoring.shift={shift} should be below the side of an image, {min(images.shape[2:])}.")
    padded = functional.pad(images, (shift,) * 4, "reflect")
    corners = padded[:, :, : -2 * shift, : -2 * shift], padded[:, :, 2 * shift :, 2 * shift :]
    return mirrored(images) / 2 + (mirrored(corners[0]) + mirrored(corners[1])) / 4
