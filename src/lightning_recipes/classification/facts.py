"""What a classifier's checkpoint knows of its data: the classes and the input."""

from lightning_recipes.classification.confidence import Calibration, References
from lightning_recipes.classification.config import ClassificationDataConfig
from lightning_recipes.core.facts import Facts
from lightning_recipes.schema.spec import InputSpec


class ClassificationFacts(Facts):
    classes: list[str]
    """The name of each of the network's outputs."""
    numbered: bool = False
    """Whether those are only positions, because the user's own loaders had no names."""
    multi_label: bool = False
    """Whether each output is a tag of its own, with a sigmoid in place of the softmax."""
    calibration: Calibration | None = None
    """Of these very weights, if they were validated on images that may select."""
    references: References | None = None
    """Of these very weights too. A run adds them to `best.ckpt` when it finishes."""


def spec_for(config: ClassificationDataConfig, base: InputSpec) -> InputSpec:
    keys = config.model_dump(include={"crop_ratio", "interpolation", "mean", "std", "pixel_range"})
    return base.overridden(size=config.image_size, **keys)
