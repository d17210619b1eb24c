"""The user's own transforms of a training image: torchvision's, albumentations' or any callable."""

import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor
from torchvision.transforms import v2

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.targets import import_target, instantiate
from lightning_recipes.data.images import for_scoring, read_image, to_tensor
from lightning_recipes.data.sampling import seed_generators
from lightning_recipes.schema.recipe import PartConfig
from lightning_recipes.schema.spec import InputSpec

Transform = Callable[..., Any]

_TRIALS = 8


class Transforms:
    """Applies `augment.transforms`, and then a DataModule's `transform`, to a crop. Each gets and gives 8 bits."""

    def __init__(self, parts: Mapping[str, PartConfig | None], given: Transform | None = None) -> None:
        keyed = {f"augment.transforms.{name}": part for name, part in parts.items() if part}
        self.steps = {key: _built(part, key) for key, part in keyed.items()}
        if given is not None:
            self.steps["transform"] = given

    def __call__(self, pixels: Tensor, spec: InputSpec) -> Tensor:
        """A result of another size is fitted to the crop's, by the spec's resize rule."""
        _, height, width = pixels.shape
        for key, step in self.steps.items():
            image = _applied(key, step, read_image(pixels, spec.channels), spec)
            pixels = to_tensor(image)
        return pixels if pixels.shape[1:] == (height, width) else for_scoring(image, spec.uncropped((height, width)))

    def try_out(self, spec: InputSpec) -> None:
        """Raises before the run if a transform cannot work, and warns of one that a seed does not settle."""
        if not self.steps:
            return
        noise = np.random.default_rng(0).integers(256, size=(*spec.example().shape[2:], spec.channels), dtype=np.uint8)

        def result(key: str, seed: int) -> bytes:
            seed_generators(seed)
            return _applied(key, self.steps[key], read_image(noise, spec.channels), spec).tobytes()

        with isolate_rng(include_cuda=False):
            unsettled = [key for key in self.steps if any(result(key, n) != result(key, n) for n in range(_TRIALS))]
        for key in unsettled:
            warn(
                f"{key} draws from a generator of its own, so this run will not repeat or resume exactly. Draw from "
                "torch's, NumPy's or Python's global one. Give an albumentations pipeline as it is, not in a function."
            )


def _built(part: PartConfig, key: str) -> Transform:
    """Builds a transform. A function that still lacks its first argument is the transform itself."""
    target, arguments = import_target(part.target, f"{key}._target_"), dict(part.model_extra or {})
    if inspect.isfunction(target):
        for first in list(inspect.signature(target).parameters.values())[:1]:
            is_required = first.default is first.empty and first.kind < first.VAR_POSITIONAL
            arguments.setdefault("_partial_", is_required and not arguments.keys() & {first.name, "_args_"})
    if not callable(built := instantiate(part.target, arguments, key)):
        raise RecipeError(f"{key} gave no transform. If {part.target} is one itself, add {key}._partial_=true.")
    return built


def _applied(key: str, step: Any, image: Image.Image, spec: InputSpec) -> Image.Image:
    try:
        if hasattr(step, "set_random_state"):  # albumentations, whose generators must follow the sample's seed.
            seed = random.getrandbits(64)
            step.set_random_state(np.random.default_rng(seed), random.Random(seed))
            result = step(image=np.array(image))["image"]
        elif isinstance(step, v2.Transform) and not isinstance(step, v2.Compose | v2.Lambda):
            result = step(to_tensor(image))  # Some of these take no Pillow image.
        else:
            result = step(image)
    except Exception as error:
        raise RecipeError(
            f"{key} failed on an image of {image.height}×{image.width}: {first_line(error)}\n"
            "If it needs a tensor, put it in a Compose after PILToTensor."
        ) from error
    try:
        return read_image(result, spec.channels)
    except RecipeError as error:
        raise RecipeError(
            f"{key} must return an image. {error} Clip floats to that range, and leave normalising to the module."
        ) from None
