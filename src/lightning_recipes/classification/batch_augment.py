"""Shifts and distortions on the whole batch, once it is on the device.

Workers make the draws that `augment.py` would make, and the device carries them out, an operation at a time for
all the images that drew it. The draws stay on the host, so nothing waits for the device.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from lightning_recipes.base import internals
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.classification.augment import draw_shift, eraser, operations
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.data.sampling import Batch, BatchIndices, Samples
from lightning_recipes.networks.preprocessing import luma
from lightning_recipes.schema.spec import InputSpec

# Each takes N×C×H×W uint8 images and an N×1×1×1 amount, as torchvision's policies define that.
_CHANGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Brightness": lambda images, amount: images * (1 + amount),
    "Color": lambda images, amount: images + (images - _grey(images)) * amount,
    "Contrast": lambda images, amount: images + (images - _grey(images).mean((2, 3), True).round()) * amount,
    "Sharpness": lambda images, amount: images + (images - _smoothed(images)) * amount,
    "Posterize": lambda images, bits: images & (256 - 2 ** (8 - bits.int())).to(torch.uint8),
    "Solarize": lambda images, share: torch.where(images < 255 * share, images, 255 - images),
    "AutoContrast": lambda images, _: v2.functional.autocontrast(images),
    "Equalize": lambda images, _: v2.functional.equalize(images),
    "Invert": lambda images, _: 255 - images,
    "FlipVertical": lambda images, _: images.flip(2),
}
_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_NAMES = ("Identity", *_WARPS, *_CHANGES)
_JITTERS = (("Brightness", "brightness_factor"), ("Contrast", "contrast_factor"), ("Color", "saturation_factor"))
_MOST_STEPS = 7  # A flip, a rotation, three of jitter and two of a policy.


def draw(size: tuple[int, int], spec: InputSpec, config: AugmentConfig) -> dict[str, np.ndarray]:
    """What `for_training` would draw once it has an image of this height and width."""
    drawn = {}
    if config.shift is not None:
        drawn["rows"], drawn["columns"] = (part.copy() for part in draw_shift(*size, config.shift, config.flip_chance))
    return drawn | draw_distortions(torch.empty(spec.channels, *size, dtype=torch.uint8), spec, config)


def draw_distortions(image: Tensor, spec: InputSpec, config: AugmentConfig) -> dict[str, np.ndarray]:
    """What `distort` would draw. Only the image's shape is looked at."""
    drawn = {}
    if operations(spec, config):
        drawn["steps"] = draw_steps(image, spec, config)
    if config.erasing:
        box = eraser(spec, config).make_params([image]) if torch.rand(1) < config.erasing else {}
        drawn["erased"] = np.array([0 if box.get("v") is None else box[key] for key in "ijhw"])
    return drawn


def draw_steps(image: Tensor, spec: InputSpec, config: AugmentConfig) -> np.ndarray:
    """Draws the `operations`, as a row of code and amount for each step."""
    steps = [step for operation in operations(spec, config) for step in _steps_of(operation, image)]
    steps += [("Identity", 0.0)] * (_MOST_STEPS - len(steps))
    return np.array([(_NAMES.index(name), amount) for name, amount in steps])


def _steps_of(operation: v2.Transform, image: Tensor) -> list[tuple[str, float]]:
    if isinstance(operation, v2.ColorJitter):
        drawn = operation.make_params([image])
        chosen = [_JITTERS[position] for position in drawn["fn_idx"].tolist() if position < len(_JITTERS)]
        return [(name, drawn[key] - 1) for name, key in chosen]
    if isinstance(operation, v2.RandomVerticalFlip):
        return [("FlipVertical", 0.0)] if torch.rand(1) < operation.p else []
    if isinstance(operation, v2.RandomRotation):
        return [("Rotate", operation.make_params([image])["angle"])]
    if isinstance(operation, v2.AutoAugment | v2.RandAugment | v2.TrivialAugmentWide):
        return internals.policy_draws(operation, image)
    raise RecipeError(f"{type(operation).__name__} cannot run on a batch. Set augment.batched=false.")


def sent(values: Any, device: torch.device) -> Tensor:
    """Copies to the device without waiting for it."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def apply(images: Tensor, drawn: dict[str, Tensor], spec: InputSpec) -> Tensor:
    """`drawn` holds each image's `draw`, stacked. The uint8 N×C×H×W `images` may be changed in place."""
    device, (count, channels, height, width) = images.device, images.shape
    fill = sent(torch.tensor(spec.mean_color, dtype=torch.uint8), device).view(-1, 1, 1)
    if "rows" in drawn:
        lines = torch.arange(count, device=device)[:, None] * height + sent(drawn["rows"], device)
        places = (lines * width)[:, :, None] + sent(drawn["columns"], device)[:, None, :]
        pixels = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, places.flatten())
        images = pixels.view(count, height, width, channels).permute(0, 3, 1, 2)
    for step in drawn["steps"].unbind(1) if "steps" in drawn else ():
        codes, amounts = step.numpy().T
        for code in np.unique(codes[codes > 0]):
            name, chosen = _NAMES[int(code)], np.flatnonzero(codes == code)
            where = sent(chosen, device)
            if name in _WARPS:
                matrices = [_inverse_matrix(name, amount, height, width) for amount in amounts[chosen]]
                changed = _warped(images[where], sent(np.array(matrices, np.float32), device), spec, fill)
            else:
                amount = sent(amounts[chosen].astype(np.float32), device)
                changed = _CHANGES[name](images[where], amount.view(-1, 1, 1, 1))
            images[where] = changed.clamp(0, 255).to(torch.uint8)
    if "erased" in drawn:
        _erase(images, drawn["erased"], fill)
    return images


def _erase(images: Tensor, boxes: Tensor, fill: Tensor) -> None:
    """Fills each image's box, which is given by its top, left, height and width."""
    chosen = boxes[:, 2].nonzero()[:, 0]
    top, left, height, width = sent(boxes[chosen], images.device).T[:, :, None]
    y, x = (torch.arange(side, device=images.device) for side in images.shape[2:])
    inside = ((y >= top) & (y < top + height))[:, None, :, None] & ((x >= left) & (x < left + width))[:, None, None, :]
    where = sent(chosen, images.device)
    images[where] = torch.where(inside, fill, images[where])


def _grey(images: Tensor) -> Tensor:
    return luma(images.float()).round()


def _smoothed(images: Tensor) -> Tensor:
    """Pillow's SMOOTH filter, which leaves the outermost pixels alone."""
    pixels = images.float()
    if min(images.shape[2:]) >= 3:
        pixels[..., 1:-1, 1:-1] = (9 * functional.avg_pool2d(pixels, 3, 1) + 4 * pixels[..., 1:-1, 1:-1]) / 13
    return pixels.round()


def _inverse_matrix(name: str, amount: float, height: int, width: int) -> list[float]:
    """Two rows that take a point of the result to the point that it comes from."""
    if name == "Rotate":
        cos, sin, x, y = math.cos(math.radians(amount)), math.sin(math.radians(amount)), width / 2, height / 2
        return [cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y]
    matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    entry = {"ShearX": 1, "TranslateX": 2, "ShearY": 3, "TranslateY": 5}[name]
    matrix[entry] = amount if name.startswith("Shear") else -int(amount)
    return matrix


def _warped(images: Tensor, matrices: Tensor, spec: InputSpec, fill: Tensor) -> Tensor:
    height, width = images.shape[2:]
    y, x = (torch.arange(side, device=images.device) + 0.5 for side in (height, width))
    a, b, c, d, e, f = matrices[:, :, None, None].unbind(1)
    across, down = (a * x + (b * y[:, None] + c)) / width, (d * x + (e * y[:, None] + f)) / height
    grid = torch.stack([across, down], -1)
    mode = spec.interpolation.replace("lanczos", "bicubic")
    moved = functional.grid_sample(images.float(), grid * 2 - 1, mode, "border", align_corners=False)
    # The hundredth keeps a pixel that only moved from being rounded down.
    return torch.where(((grid >= 0) & (grid < 1)).all(-1)[:, None], moved + 0.01, fill)


class UnfinishedSamples(Samples):
    """A set's samples as they leave the workers, with what the device is still to do under `drawn`."""

    def __init__(self, samples: ClassSamples) -> None:
        super().__init__(samples.name)
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)


def finished(batch: Batch, images: Tensor, spec: InputSpec) -> Batch:
    """Returns a plain loader's batch, from one of `UnfinishedSamples` and its images on the device."""
    images = apply(images, batch["drawn"], spec) if batch["drawn"] else images
    return {"image": images, **{key: batch[key] for key in ("label", "index", "set")}}


class _Crops(UnfinishedSamples):
    """A set's crops, each with the distortions that were drawn for it."""

    def sample(self, index: int, step: int) -> dict[str, Any]:
        pixels = self.samples.crop(index, step)
        return {"image": pixels, "label": self.samples.label(index), "generator": torch.get_rng_state()}

    def __getitem__(self, draw: BatchIndices) -> Batch:
        # The draws come last, each from where its crop left the generator. Between decodes, which empty the
        # processor's caches, they take twice as long.
        batch, drawn = super().__getitem__(draw), []
        image, spec, augment = batch["image"][0], self.samples.spec, self.samples.augment
        assert augment is not None
        for state in batch.pop("generator"):
            torch.set_rng_state(state.clone())
            drawn.append(draw_distortions(image, spec, augment))
        return batch | {"drawn": {key: torch.from_numpy(np.stack([each[key] for each in drawn])) for key in drawn[0]}}


class BatchAugmentLoader(DataLoader):
    """Yields the batches that a plain loader would, but for rounding, with `image` on the device."""

    def __init__(self, samples: ClassSamples, device: torch.device, **options: Any) -> None:
        """`options` are a DataLoader's."""
        super().__init__(_Crops(samples), **options)
        self.spec, self.device = samples.spec, device

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return map(self.finish, self.from_workers())

    def from_workers(self) -> Iterator[Batch]:
        return super().__iter__()

    def finish(self, batch: Batch) -> Batch:
        """Distorts a batch on the device."""
        return finished(batch, sent(batch["image"], self.device), self.spec)
