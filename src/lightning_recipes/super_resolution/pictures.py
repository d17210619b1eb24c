"""What a super-resolution run shows in its report."""

import torch
from torch import Tensor

from lightning_recipes.core.pictures import Gallery, Picture, tile, training_samples
from lightning_recipes.super_resolution.data import SuperResolutionDataModule
from lightning_recipes.super_resolution.module import SuperResolutionModule
from lightning_recipes.super_resolution.pixels.depth import rounded
from lightning_recipes.super_resolution.samples import WholeImages

_IMAGES = 4
# The side of the part of an output that is computed: a large network would take minutes over a whole image on a CPU.
_SIDE = 288


def pictures(module: SuperResolutionModule, data: SuperResolutionDataModule) -> list[Picture]:
    batch = training_samples(data, 8)
    files = data.sets[0].files
    rows = [
        [tile(rounded(image, torch.uint8), "input") for image in batch["image"]],
        [
            tile(rounded(image, torch.uint8), f"target\n{files.name(int(index))}")
            for image, index in zip(batch["target"], batch["index"], strict=True)
        ],
    ]
    training = Gallery(title="Training samples", note=f"Paths start in {files.folder}.", rows=rows)
    found: list[Picture] = []
    for samples in data.scored_sets["val"][:1]:
        assert isinstance(samples, WholeImages)
        rows = []
        for index in range(min(_IMAGES, len(samples))):
            module.measure(_centre(samples.sample(index, 0), module.scale) | {"set": samples.name, "index": [index]})
            parts = module.crops[f"{samples.name}/crop_{index}"].chunk(3, 2)
            captions = ("bicubic" if module.scale > 1 else "input", "ours", f"truth\n{samples.files.name(index)}")
            rows.append([tile(part, caption, exact=True) for part, caption in zip(parts, captions, strict=True)])
        note = "Near the centre of the first validation images, where bicubic does worst."
        note += f" Paths start in {samples.files.folder}."
        found.append(Gallery(title="Bicubic, ours and the truth", note=note, rows=rows, height=288))
    return [*found, training]


def _centre(sample: dict[str, Tensor], scale: int) -> dict[str, Tensor]:
    side = _SIDE // scale
    top, left = (max(0, (size - side) // 2) for size in sample["image"].shape[1:])
    return {
        key: sample[key][None, :, top * times : (top + side) * times, left * times : (left + side) * times]
        for key, times in (("image", 1), ("target", scale))
    }
