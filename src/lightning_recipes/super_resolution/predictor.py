"""A trained upscaler, ready to use."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor, nn

from lightning_recipes.base.console import progress
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.precision import full_precision
from lightning_recipes.base.workers import in_workers
from lightning_recipes.core.predictor import OnnxForm, Predictor, as_list, path_of
from lightning_recipes.core.writing import WriteJob, png_paths, protect_inputs
from lightning_recipes.data.decoding import with_image
from lightning_recipes.data.images import ImageSource
from lightning_recipes.data.listing import IMAGE_SUFFIXES, FileList
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.super_resolution.architectures.residual import RCAN, to_rcan_it
from lightning_recipes.super_resolution.config import UpscaleConfig, UpscalerOptions
from lightning_recipes.super_resolution.pixels.bitmaps import (
    SOFTWARE,
    Bitmap,
    check_writable,
    read_bitmap,
    to_pillow,
    upright_size,
    write_bitmap,
)
from lightning_recipes.super_resolution.pixels.depth import as_floats, rounded
from lightning_recipes.super_resolution.pixels.resize import Bicubic, resized
from lightning_recipes.super_resolution.tiling import Tiling

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Upscaled:
    """An upscaler's output for one image."""

    path: Path | None
    """The input's path. It is None for an image that was given in memory."""
    pixels: np.ndarray
    """Upright H×W×C, with the input's channels (grey or RGB, and any alpha) and its depth (uint8 or uint16)."""
    profile: bytes | None = None
    """The input's ICC profile."""

    @property
    def image(self) -> Image.Image:
        """The picture in 8 bits, for showing."""
        return to_pillow(rounded(torch.from_numpy(self.pixels), torch.uint8).numpy())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves in the format that the suffix names. One that would lose the depth or the alpha is refused."""
        write_bitmap(Bitmap(self.pixels, self.profile), absolute(path))


class Upscaler(Predictor):
    """`forward` gives floats in [0, 1] from one pass. `predict` adds tiles, the self-ensemble, grey and alpha."""

    def __init__(self, network: nn.Module, spec: InputSpec, scale: int, upscale: UpscaleConfig) -> None:
        super().__init__(network, spec)
        self.scale, self.tiling = scale, Tiling(network, scale, upscale)
        self.alpha = Bicubic(scale, channels=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalize(images)).clamp(0, 1)

    def onnx_form(self) -> OnnxForm:
        return OnnxForm("upscaled", {"scale": self.scale})

    def plain_weights(self) -> dict[str, Tensor]:
        # Under the first RCAN's keys, spandrel would take RCAN-it for that network and give wrong pixels.
        weights = super().plain_weights()
        return to_rcan_it(weights) if isinstance(self.network, RCAN) and self.network.upsampler_activation else weights

    def predict(self, images: ImageSource | Iterable[ImageSource], *, scale: float | None = None) -> list[Upscaled]:
        """Enlarges one image or several. With `scale`, each output is resized to so many times its input."""
        scale, pixel_range = checked(UpscalerOptions, {"scale": scale}).scale, self.spec.pixel_range
        return [self._upscaled(read_bitmap(image, pixel_range), path_of(image), scale) for image in as_list(images)]

    def _upscaled(
        self, bitmap: Bitmap, path: Path | None, scale: float | None, on_tile: Callable[[int], object] | None = None
    ) -> Upscaled:
        images = torch.from_numpy(bitmap.pixels).permute(2, 0, 1)[None]
        with torch.no_grad(), full_precision(self.device):
            output = self.tiling.upscale(self._any_channels, images, images.dtype, on_tile)
        pixels = output[0].permute(1, 2, 0).numpy()
        if scale and scale != self.scale:
            height, width = (max(1, round(side * scale)) for side in bitmap.pixels.shape[:2])
            pixels = resized(pixels, (height, width))
        return Upscaled(path, pixels, bitmap.profile)

    def _any_channels(self, tile: Tensor) -> Tensor:
        tile = as_floats(tile.to(self.device))
        color, alpha = tile.tensor_split([1 if tile.shape[1] < 3 else 3], dim=1)
        if color.shape[1] == self.spec.channels:
            output = self.network(self.normalize(color))
        elif self.spec.channels == 1:
            output = torch.cat([self.network(self.normalize(plane)) for plane in color.split(1, dim=1)], dim=1)
        else:
            output = self.network(self.normalize(color.expand(-1, 3, -1, -1))).mean(1, keepdim=True)
        # The network has never seen a mask, and would leave opaque parts a little transparent.
        return torch.cat([output, self.alpha(alpha)], dim=1) if alpha.numel() else output

    def write(self, files: FileList, output: Path, options: Any, job: WriteJob | None = None) -> None:
        job = job or WriteJob(overwrite=True)
        targets = _targets(files, output)
        protect_inputs(files, targets, output, "output")
        outputs = Outputs(targets, _is_upscaled, "an image from predict", job.overwrite)
        sizes = [_or_problem(upright_size, path) for path in files]
        total = sum(size[0] * size[1] for size in sizes if not isinstance(size, str))
        read = partial(_or_problem, partial(read_bitmap, pixel_range=self.spec.pixel_range))
        with progress(desc="Upscaling", total=total, unit="px", unit_scale=True) as bar:
            for path, target, bitmap in zip(files, targets, in_workers(read, files, self.workers), strict=True):
                if isinstance(bitmap, str):
                    job.leave_out({path: bitmap})
                    continue
                check_writable(bitmap.pixels, target)
                upscaled = self._upscaled(bitmap, path, getattr(options, "scale", None), bar.update)
                with outputs.writing(target):
                    upscaled.save(target)
        job.require_some(len(files) - len(job.problems))


def _or_problem(read: Callable[[Path], T], path: Path) -> T | str:
    try:
        return read(path)
    except RecipeError as error:
        return str(error)


def _is_upscaled(path: Path) -> bool:
    return with_image(lambda image: image.getexif().get(ExifTags.Base.Software), path) == SOFTWARE


def _targets(files: FileList, output: Path) -> list[Path]:
    """One file that `output` names, or PNGs under it with the inputs' names and subfolders."""
    if output.suffix.lower() in IMAGE_SUFFIXES and not output.is_dir():
        if len(files) > 1:
            raise RecipeError(f"output={output} names one image, and there are {len(files):,} inputs. Name a folder.")
        return [output]
    if output.is_file():
        raise RecipeError(f"output={output} is a file, but not an image. Name a folder, or a file such as large.png.")
    return png_paths(files, output)
