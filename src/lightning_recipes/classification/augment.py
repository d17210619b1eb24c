"""What is done to training images, in three stages that can each be called alone.

1. `crop_and_flip` makes a uint8 tensor of `crop_size` from a file or from pixels.
2. `distort` changes the colours and geometry of one such tensor. `for_training` is the first two stages.
3. `mix` blends a batch on the device. The module calls it, so loaders need not.

On a GPU, and with DALI, the second stage runs on the batch from the same draws: see `batch_augment.py`.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.data import rand_augment_transform, str_to_pil_interp
from timm.data.mixup import cutmix_bbox_and_lam
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.data.images import (
    ImageSource,
    for_scoring,
    mirror,
    read_image,
    read_input,
    resized_crop,
    to_tensor,
)
from lightning_recipes.schema.spec import Box, InputSpec, Resize

_LOG_ASPECT = math.log(4 / 3)
_ATTEMPTS = 10
# Few stages, because each new shape costs a round of cuDNN autotuning or compilation.
_STAGES, _GROWING_SHARE = 4, 0.75


def crop_size(spec: InputSpec, config: AugmentConfig, progress: float = 1.0) -> tuple[int, int]:
    """The height and width of a training crop when the share `progress` of the run's steps is done."""
    assert spec.size is not None
    stages_left = max(0, _STAGES - int(progress / _GROWING_SHARE * _STAGES))
    gap = config.train_scale - (config.start_scale or config.train_scale)
    height, width = (max(1, round(side * (config.train_scale - gap * stages_left / _STAGES))) for side in spec.size)
    return height, width


def random_box(width: int, height: int, min_area: float, resize: Resize = "center") -> Box:
    """Inception's random crop: an area from `min_area` to all of the image, at an aspect from 3:4 to 4:3.

    Where scoring sees the whole image, that aspect is relative to the image's own. torchvision's draws from the same
    distribution, but needs the decoded image and takes longer.
    """
    shape = 1 if resize == "center" else width / height
    for area, aspect, across, down in torch.rand(_ATTEMPTS, 4).tolist():
        pixels = width * height * (min_area + (1 - min_area) * area)
        ratio = shape * math.exp(_LOG_ASPECT * (2 * aspect - 1))
        w, h = round(math.sqrt(pixels * ratio)), round(math.sqrt(pixels / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(across * (width - w + 1)), int(down * (height - h + 1))
            return left, top, left + w, top + h
    w, h = min(width, round(height * shape * 4 / 3)), min(height, round(width / shape * 4 / 3))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def crop_and_flip(
    source: ImageSource, spec: InputSpec, config: AugmentConfig, size: tuple[int, int], name: str | None = None
) -> Tensor:
    """`size` is the crop's height and width, and `name` is for messages."""
    if config.shift is not None:
        image = read_input(source, spec, name)
        view = for_scoring(image, spec if size == spec.size else spec.model_copy(update={"size": size}))
        return shift_and_flip(view, config.shift, config.flip_chance)
    choose = partial(random_box, min_area=config.min_crop_area, resize=spec.resize)
    pixels = resized_crop(source, choose, size, spec, name)
    return mirror(pixels) if torch.rand(()).item() < config.flip_chance else pixels


def shift_and_flip(pixels: Tensor, shift: int, flip: float) -> Tensor:
    """Move a C×H×W image by up to `shift` pixels each way, with mirrored edges. `flip` is a chance."""
    rows, columns = draw_shift(pixels.shape[1], pixels.shape[2], shift, flip)
    return torch.from_numpy(pixels.numpy().transpose(1, 2, 0).take(rows, 0).take(columns, 1).transpose(2, 0, 1))


def draw_shift(height: int, width: int, shift: int, flip: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns of the image that its moved copy shows."""
    down, across, coin = torch.rand(3).tolist()
    rows, columns = (
        mirrored_positions(length, shift)[int(draw * (2 * shift + 1)) :][:length]
        for length, draw in ((height, down), (width, across))
    )
    return rows, columns[::-1] if coin < flip else columns


@cache
def mirrored_positions(length: int, margin: int) -> np.ndarray:
    return np.pad(np.arange(length), margin, "reflect")


def distorts(spec: InputSpec, config: AugmentConfig) -> bool:
    """Whether `distort` has anything to do."""
    return bool(operations(spec, config) or config.erasing)


def distort(pixels: Tensor, spec: InputSpec, config: AugmentConfig) -> Tensor:
    """Applies the `operations` and erasing to one C×H×W uint8 image on the CPU. The input is left as it is."""
    if steps := operations(spec, config):
        # Pillow runs these faster than torch does on one image.
        image = read_image(pixels, spec.channels)
        for operation in steps:
            image = operation(image)
        pixels = to_tensor(image)
    return eraser(spec, config)(pixels) if config.erasing else pixels


def operations(spec: InputSpec, config: AugmentConfig) -> list[v2.Transform]:
    """Returns the vertical flip, the rotation, the jitter and the policy, as far as the config has them."""
    return _operations(spec, config.vertical_flip, config.rotate, config.jitter, config.policy, config.magnitude)


def eraser(spec: InputSpec, config: AugmentConfig) -> v2.RandomErasing:
    return _eraser(config.erasing, spec.mean_color)


@cache
def _operations(
    spec: InputSpec, vertical_flip: float, rotate: float, jitter: float, policy: str | None, magnitude: int
) -> list[v2.Transform]:
    # Pillow has no Lanczos filter for rotations and shears.
    interpolation = spec.interpolation.replace("lanczos", "bicubic")
    shared: dict[str, Any] = {"interpolation": InterpolationMode(interpolation), "fill": spec.mean_color}
    in_timm: dict[str, Any] = {"img_mean": spec.mean_color, "interpolation": str_to_pil_interp(interpolation)}
    policies = {
        "autoaugment": partial(v2.AutoAugment, v2.AutoAugmentPolicy.IMAGENET, **shared),
        "randaugment": partial(v2.RandAugment, magnitude=magnitude, **shared),
        "trivialaugment": partial(v2.TrivialAugmentWide, **shared),
        "timm_randaugment": partial(rand_augment_transform, f"rand-m{magnitude}-mstd0.5-inc1", in_timm),
    }
    steps = (
        vertical_flip and v2.RandomVerticalFlip(vertical_flip),
        rotate and v2.RandomRotation(rotate, **shared),
        jitter and v2.ColorJitter(jitter, jitter, jitter),
        policy and policies[policy](),
    )
    return list(filter(None, steps))


@cache
def _eraser(chance: float, fill: tuple[int, ...]) -> v2.RandomErasing:
    return v2.RandomErasing(chance, value=fill)


def for_training(
    source: ImageSource, spec: InputSpec, config: AugmentConfig, progress: float = 1.0, name: str | None = None
) -> Tensor:
    """All that a loader does to an image. It draws from the global generators."""
    return distort(crop_and_flip(source, spec, config, crop_size(spec, config, progress), name), spec, config)


def repeated(order: np.ndarray, batch_size: int, repeats: int) -> np.ndarray:
    """An epoch's order with each batch made of its first images. Copies lie far apart, so they are not mixed."""
    starts, within = np.divmod(np.arange(len(order)), batch_size)
    return order[starts * batch_size + within % math.ceil(batch_size / repeats)]


class Mixed(NamedTuple):
    """A batch in which each image is blended with the one before it."""

    images: Tensor
    share: float
    """How much of each image is still its own."""


def mix(images: Tensor, config: AugmentConfig) -> Mixed:
    """Mixup or CutMix on float images. The host makes the draws, from NumPy's generator, so nothing waits.

    torchvision's transforms need the class count, and return dense targets, which are large with many classes.
    """
    if not (config.mixup or config.cutmix):
        return Mixed(images, 1.0)
    partners = images.roll(1, 0)
    if config.mixup and (not config.cutmix or np.random.random() < 0.5):
        share = float(np.random.beta(config.mixup, config.mixup))
        return Mixed(images.lerp(partners, 1 - share), share)
    (top, bottom, left, right), share = cutmix_bbox_and_lam(images.shape, np.random.beta(config.cutmix, config.cutmix))
    mixed = images.clone()
    mixed[..., top:bottom, left:right] = partners[..., top:bottom, left:right]
    return Mixed(mixed, float(share))
