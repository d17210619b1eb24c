"""Which model an embedding came from. Galleries and thresholds hold for that model alone."""

from collections.abc import Mapping

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from lightning_recipes.networks.checkpoints import checksum
from lightning_recipes.schema.spec import InputSpec

_KEYS = {"size": "data.image_size", "interpolation": "data.interpolation", "pixel_range": "data.pixel_range"}
_KEYS |= {"flip": "scoring.flip"}


class ModelId(BaseModel, frozen=True):
    weights: str
    """A checksum of the weights, the strides and the normalisation. An export keeps its checkpoint's."""
    size: tuple[int, int] | None = None
    interpolation: str = "bilinear"
    pixel_range: tuple[float, float] | None = None
    flip: bool = False

    @classmethod
    def of(
        cls, network: nn.Module, spec: InputSpec, flip: bool, state: Mapping[str, Tensor] | None = None
    ) -> "ModelId":
        """`state` stands in for the network's own weights."""
        # One weight file gives other embeddings under another model.last_stride.
        strides = [step for layer in network.modules() if isinstance(layer, nn.Conv2d) for step in layer.stride]
        settings = {" strides": torch.tensor(strides), " input": torch.tensor([*spec.mean, *spec.std])}
        held = network.state_dict() if state is None else state
        # Batch counters change no embedding, and weights that were trained in half precision are loaded as float32.
        tensors = {key: value.float() for key, value in held.items() if _is_weight(value)}
        return cls(weights=f"{checksum(tensors | settings):08x}").used_with(spec, flip)

    def used_with(self, spec: InputSpec, flip: bool) -> "ModelId":
        pixels = spec.model_dump(include={"size", "interpolation", "pixel_range"})
        return ModelId(weights=self.weights, flip=flip, **pixels)

    def contrast(self, other: "ModelId") -> str:
        """Words for how this model differs from another, which is the one in use."""
        if self.weights != other.weights:
            return f"another model (weights {self.weights}, where this one has {other.weights})"
        ours, theirs = self.model_dump(mode="json"), other.model_dump(mode="json")
        texts = {name: str(ours[name]).replace(" ", "").replace("None", "null").lower() for name in _KEYS}
        return "this model under " + " ".join(f"{_KEYS[n]}={texts[n]}" for n in _KEYS if ours[n] != theirs[n])


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
