"""What a classifier's checkpoint knows of its data: the classes and the input."""

from pydantic import BaseModel

from lightning_recipes.classification.confidence import Calibration, References
from lightning_recipes.classification.config import ClassificationDataConfig
from lightning_recipes.core.facts import Facts
from lightning_recipes.schema.spec import InputSpec


class NetworkSummary(BaseModel):
    scores: dict[str, float]
    size: int
    """The bytes of its weights."""
    seconds: float
    """The time for one image on the CPU."""


class ClassificationFacts(Facts):
    classes: list[str]
    """The name of each of the network's outputs."""
    numbered: bool = False
    """Whether those are only positions, because the user's own loaders had no names."""
    multi_label: bool = False
    """Whether each output is a tag of its own, with a sigmoid in place of the softmax."""
    calibration: Calibration | None = None
    """The calibration of these weights, if they were validated on images that may select."""
    references: References | None = None
    """Features of training images, for spotting unfamiliar ones. A run adds them to `best.ckpt` at its end."""
    teacher: NetworkSummary | None = None
    """The run's teacher, on its validation set. A run adds this to `best.ckpt` at its end too."""


def spec_for(config: ClassificationDataConfig, base: InputSpec) -> InputSpec:
    keys = config.model_dump(include={"resize", "crop_ratio", "interpolation", "mean", "std", "pixel_range"})
    if config.resize in ("squash", "pad"):
        keys["crop_ratio"] = config.crop_ratio or 1.0
    return base.overridden(size=config.image_size, **keys)
