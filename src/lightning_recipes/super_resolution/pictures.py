"""What a super-resolution run shows in its report."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core.pictures import Gallery, Picture, tile, training_samples
from lightning_recipes.data.listing import FileList, list_images, spread
from lightning_recipes.super_resolution.config import UpscaleConfig
from lightning_recipes.super_resolution.data import SuperResolutionDataModule
from lightning_recipes.super_resolution.module import worst_squares
from lightning_recipes.super_resolution.pixels.bitmaps import read_bitmap
from lightning_recipes.super_resolution.pixels.depth import rounded
from lightning_recipes.super_resolution.pixels.resize import Bicubic
from lightning_recipes.super_resolution.predictor import Upscaler
from lightning_recipes.super_resolution.samples import WholeImages

_IMAGES = 4
# The side of the part of an output that is computed: a large network would take minutes over a whole image on a CPU.
_SIDE = 288


def pictures(ours: Upscaler, start: Upscaler | None, data: SuperResolutionDataModule) -> list[Picture]:
    """`start` has the weights that the run began with, if those were trained."""
    spec = ours.spec.model_copy(update={"pixel_range": None})  # The images have been scaled to the range already.
    models: dict[str, nn.Module] = {"bicubic" if ours.scale > 1 else "input": Bicubic(ours.scale, spec.channels)}
    models |= ({"start": start.network} if start else {}) | {"ours": ours.network}
    upscalers = {name: Upscaler(network, spec, ours.scale, UpscaleConfig()) for name, network in models.items()}
    found: list[Picture] = []
    for samples in data.scored_sets["val"][:1]:
        assert isinstance(samples, WholeImages)
        rows = []
        for index in range(min(_IMAGES, len(samples))):
            low, high = (samples.sample(index, 0)[key].permute(1, 2, 0).numpy() for key in ("image", "target"))
            truth = {f"truth\n{samples.files.name(index)}": _centre(high, low.shape, ours.scale, ours.scale)}
            rows.append(_upscaled(upscalers, low) | truth)
        title = "Bicubic, the start, ours and the truth" if start else "Bicubic, ours and the truth"
        found += _galleries(
            title, rows, f"The first validation images. Paths start in {samples.files.folder}.", bool(start)
        )
    if data.config.preview_root:
        found += _previews(upscalers, Path(data.config.preview_root), ours)
    return [*found, _training(data)]


def _previews(upscalers: dict[str, Upscaler], folder: Path, ours: Upscaler) -> list[Gallery]:
    files, lows = list_images(folder) if folder.is_dir() else FileList(folder, ()), {}
    for at in spread(len(files), _IMAGES):
        try:
            lows[files.name(at)] = read_bitmap(files[at], ours.spec.pixel_range).pixels
        except RecipeError as error:
            warn(f"The report leaves out a photo of data.preview_root: {error}")
    if not lows:
        warn(f"The report shows no photo of data.preview_root={folder}.")
        return []
    rows = [
        {f"{model}\n{name}": image for model, image in _upscaled(upscalers, low).items()} for name, low in lows.items()
    ]
    return _galleries("Photos with no truth", rows, f"Some of those in {folder}.", has_full_size=True)


def _galleries(title: str, rows: list[dict[str, Tensor]], note: str, has_full_size: bool) -> list[Gallery]:
    """Each row has images by their captions, from bicubic's to the best."""
    squares = [zip(worst_squares(list(row.values())), row, strict=True) for row in rows]
    enlarged = [[tile(square, caption, exact=True) for square, caption in row] for row in squares]
    note += " Enlarged, where they differ most from bicubic."
    found = [Gallery(title=title, note=note, rows=enlarged, height=_SIDE)]
    if has_full_size:
        whole = [[tile(image, caption, side=_SIDE, quality=95) for caption, image in row.items()] for row in rows]
        found.append(Gallery(title="The same at full size", note="The centre of each.", rows=whole, height=_SIDE))
    return found


def _upscaled(upscalers: dict[str, Upscaler], low: np.ndarray) -> dict[str, Tensor]:
    centre = _centre(low, low.shape, next(iter(upscalers.values())).scale).permute(1, 2, 0).numpy()
    outputs = {name: model.predict(centre)[0].pixels for name, model in upscalers.items()}
    return {name: rounded(torch.from_numpy(pixels).permute(2, 0, 1), torch.uint8) for name, pixels in outputs.items()}


def _centre(pixels: np.ndarray, input_shape: tuple[int, ...], scale: int, zoom: int = 1) -> Tensor:
    """Cuts the part that is shown from an input, or with `zoom` from its truth. It is C×H×W in 8 bits."""
    side = _SIDE // scale
    top, left = (max(0, (size - side) // 2) for size in input_shape[:2])
    part = pixels[top * zoom : (top + side) * zoom, left * zoom : (left + side) * zoom]
    return rounded(torch.from_numpy(part.copy()).permute(2, 0, 1), torch.uint8)


def _training(data: SuperResolutionDataModule) -> Gallery:
    batch, files = training_samples(data, 8), data.sets[0].files
    rows = [
        [tile(rounded(image, torch.uint8), "input") for image in batch["image"]],
        [
            tile(rounded(image, torch.uint8), f"target\n{files.name(int(index))}")
            for image, index in zip(batch["target"], batch["index"], strict=True)
        ],
    ]
    return Gallery(title="Training samples", note=f"Paths start in {files.folder}.", rows=rows)
