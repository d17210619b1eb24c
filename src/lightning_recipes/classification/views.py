"""Test-time augmentation: a classifier's logits, averaged over mirrored and shifted views of each image."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.classification.config import ScoringConfig
from lightning_recipes.networks.features import all_logits


def average_views(logits_of: Callable[[Tensor], Tensor], images: Tensor, config: ScoringConfig) -> Tensor:
    """Returns the mean logits. As in airbench, the unshifted image counts as much as both shifted ones together."""

    def mirrored(view: Tensor) -> Tensor:
        return (logits_of(view) + logits_of(view.flip(3))) / 2 if config.flip else logits_of(view)

    if not (shift := config.shift):
        return mirrored(images)
    check_shift(config, images.shape[2:])
    padded = functional.pad(images, (shift,) * 4, "reflect")
    corners = padded[:, :, : -2 * shift, : -2 * shift], padded[:, :, 2 * shift :, 2 * shift :]
    return mirrored(images) / 2 + (mirrored(corners[0]) + mirrored(corners[1])) / 4


def check_shift(config: ScoringConfig, size: Sequence[int] | None) -> None:
    if size and config.shift >= min(size):
        raise RecipeError(f"scoring.shift={config.shift} should be below the side of an image, {min(size)}.")


def logits_over_views(network: Callable[[Tensor], Any], images: Tensor, config: ScoringConfig) -> Tensor:
    """Does the same for a bare network, which takes normalised images and may have auxiliary outputs."""
    return average_views(lambda view: all_logits(network(view))[0], images, config)
