"""The facts that an embedding's checkpoint holds beside its weights: the identities, the input and the threshold."""

import os
import zlib

from torch import nn

from lightning_recipes.core.facts import Facts
from lightning_recipes.networks.onnx_files import OnnxNetwork
from lightning_recipes.reid.config import ReidDataConfig
from lightning_recipes.reid.verification import Calibration, ModelId
from lightning_recipes.schema.spec import InputSpec


class ReidFacts(Facts):
    num_classes: int = 0
    """The rows of the head."""
    model_id: ModelId | None = None
    """The identifier of the weights that are saved with these facts."""
    calibration: Calibration | None = None
    """The curves that turn a false-accept rate into a threshold, if the same weights were validated."""
    trained_identities: list[int] | None = None
    """The `name_checksum` of each identity that training has moved away from the others, where that is known."""
    validates_on_trained: bool = False
    """Whether the first validation set mostly shows those identities, so that `calibration` knows no real stranger."""


def name_checksum(identity: str) -> int:
    return zlib.crc32(os.fsencode(identity))


def whole_person(base: InputSpec) -> InputSpec:
    """Returns a network's spec for crops of people, which are tall and must not be cut."""
    return base.overridden(size=(256, 128), resize="squash", crop_ratio=1.0)


def spec_for(config: ReidDataConfig, base: InputSpec) -> InputSpec:
    keys = config.model_dump(include={"interpolation", "mean", "std", "pixel_range"})
    return base.overridden(size=config.image_size, **keys)


def model_id_for(network: nn.Module, spec: InputSpec, flip: bool, saved: ModelId | None) -> ModelId:
    """Identifies a model.

    An export has its weights and flip in its graph, so it keeps the identifier `saved` with it.
    """
    if not isinstance(network, OnnxNetwork):
        return ModelId.of(network, spec, flip)
    saved = saved or ModelId(weights=f"{network.crc32:08x}")
    return saved.used_with(spec, saved.flip)
