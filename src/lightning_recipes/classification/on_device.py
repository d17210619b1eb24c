"""`data.on_device`: a small set lies on the device as one tensor, and each batch is cut from it there.

Seeding a generator for each sample would cost more than the rest of the work. So the draws of shifts, flips and
erasing are a hash of the sample's seed, made for the whole batch at once.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil
import torch
from torch import Tensor

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.workers import in_threads
from lightning_recipes.classification import batch_augment
from lightning_recipes.classification.augment import eraser, mirrored_positions, operations
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.data.sampling import (
    Batch,
    BatchIndices,
    ScoreBatchSampler,
    TrainBatchSampler,
    hashed_draws,
    seed_generators,
)
from lightning_recipes.schema.spec import InputSpec

_ERASING_ATTEMPTS = 10  # As in torchvision.


def load_pixels(samples: ClassSamples, device: torch.device, sharers: int = 1) -> Tensor:
    """Returns a set as scoring sees it, N×H×W×C. `sharers` processes keep a copy in this machine's memory."""
    assert samples.spec.size is not None
    shape = (len(samples), *samples.spec.size, samples.spec.channels)
    free = psutil.virtual_memory().available // sharers
    free = min(free, torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else free
    if (size := math.prod(shape)) > free / 2:  # The network needs the rest.
        raise RecipeError(
            f"The {samples.name} set does not fit on the device: {len(samples):,} images of {shape[1]}×{shape[2]} take "
            f"{size / 1e9:,.2f} GB, over half of the {free / 1e9:,.2f} GB that are free. Set data.on_device=false, or "
            "a smaller data.image_size."
        )
    pixels = torch.empty(shape, dtype=torch.uint8)
    in_threads(partial(_decode_into, pixels.numpy(), samples), range(len(samples)), "Decoding")
    return pixels.to(device)


def _decode_into(pixels: np.ndarray, samples: ClassSamples, index: int) -> None:
    pixels[index] = samples.scored_view(index).numpy().transpose(1, 2, 0)


class DeviceLoader:
    """Yields batches with `image` on the device. It has no workers."""

    def __init__(self, samples: ClassSamples, pixels: Tensor, draws: TrainBatchSampler | ScoreBatchSampler) -> None:
        self.dataset, self.pixels, self.draws = samples, pixels, draws

    def __len__(self) -> int:
        return len(self.draws)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, self.draws)

    def batch(self, draw: BatchIndices) -> Batch:
        samples, indices = self.dataset, draw.indices.clip(0)  # Padding shows the first image.
        images = self.pixels.index_select(0, batch_augment.sent(indices, self.pixels.device)).permute(0, 3, 1, 2)
        if samples.augment and draw.seeds is not None:
            drawn = draw_batch(draw.seeds, samples.flip_chance(indices, draw.step), samples.spec, samples.augment)
            images = batch_augment.apply(images, {k: torch.from_numpy(v) for k, v in drawn.items()}, samples.spec)
        labels = samples.targets[indices]
        labels = torch.from_numpy(labels.astype(np.int64) if labels.ndim == 1 else labels.toarray())
        return {"image": images, "label": labels, "index": torch.tensor(draw.indices), "set": samples.name}


def draw_batch(
    seeds: np.ndarray, flip: np.ndarray | float, spec: InputSpec, config: AugmentConfig
) -> dict[str, np.ndarray]:
    """Draws what `batch_augment.apply` takes, from the distributions of `batch_augment.draw`."""
    assert spec.size is not None
    assert config.shift is not None
    down, across, coin, *rest = hashed_draws(seeds, 6 + 2 * _ERASING_ATTEMPTS if config.erasing else 3)
    rows, columns = (
        mirrored_positions(side, config.shift)[(share * (2 * config.shift + 1)).astype(int)[:, None] + np.arange(side)]
        for side, share in zip(spec.size, (down, across), strict=True)
    )
    drawn = {"rows": rows, "columns": np.where((coin < flip)[:, None], columns[:, ::-1], columns)}
    if config.erasing:
        drawn["erased"] = _erased_boxes(np.array(rest), spec, config)
    if operations(spec, config):
        drawn["steps"] = np.stack([_steps(seed, spec, config) for seed in seeds.tolist()])
    return drawn


def _steps(seed: int, spec: InputSpec, config: AugmentConfig) -> np.ndarray:
    seed_generators(seed)
    return batch_augment.draw_steps(spec.example()[0], spec, config)


def _erased_boxes(draws: np.ndarray, spec: InputSpec, config: AugmentConfig) -> np.ndarray:
    """Returns each image's top, left, height and width: the first attempt that fits, as in torchvision."""
    assert spec.size is not None
    erasing, size = eraser(spec, config), np.array(spec.size)[:, None]
    coin, corner, (areas, aspects) = draws[0], draws[1:3], np.split(draws[3:], 2)
    areas = size.prod() * np.interp(areas, (0, 1), erasing.scale)
    aspects = np.exp(np.interp(aspects, (0, 1), np.log(erasing.ratio)))
    attempts = np.sqrt([areas * aspects, areas / aspects]).round().astype(int)
    fits = (attempts < size[:, None]).all(0)
    sides = attempts[:, fits.argmax(0), np.arange(len(coin))] * (fits.any(0) & (coin < config.erasing))
    return np.concatenate([(corner * (size - sides + 1)).astype(int), sides]).T
