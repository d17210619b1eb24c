"""MATLAB's bicubic `imresize` at whole scales. It made the benchmarks, and other libraries' bicubics differ."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base.precision import without_autocast


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys' kernel with a = -0.5."""
    x = np.abs(distance)
    return np.where(x <= 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))


# Each kernel with the distance at which it ends.
_KERNELS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]] = {
    "bicubic": (_cubic, 2),
    "bilinear": (lambda x: 1 - np.abs(x), 1),
    "box": (np.ones_like, 0.5),
    "lanczos": (lambda x: np.sinc(x) * np.sinc(x / 3), 3),
}


@cache
def shrinking_taps(name: str, scale: int) -> np.ndarray:
    """A filter's weights for one output pixel: over its `scale` source pixels, and as many more on either side."""
    if scale == 1:
        return np.ones(1)
    kernel, support = _KERNELS[name]
    margin = int((support - 0.5) * scale)
    weights = kernel((np.arange(-margin, scale + margin) - (scale - 1) / 2) / scale)
    return weights / weights.sum()


def downscale(pixels: np.ndarray, scale: int) -> np.ndarray:
    """Shrink H×W×C integers. Rows and columns that the scale does not divide are cut first, as the papers do."""
    height, width = (side // scale for side in pixels.shape[:2])
    rows = _shrink_rows(pixels[: height * scale, : width * scale], scale)
    return np.ascontiguousarray(_shrink_rows(rows.swapaxes(0, 1), scale).swapaxes(0, 1))


def _shrink_rows(pixels: np.ndarray, scale: int) -> np.ndarray:
    margin = 3 * scale // 2
    offsets = np.arange(-margin, scale + margin)
    weights = _cubic((offsets - (scale - 1) / 2) / scale) / scale
    padded = np.pad(pixels, ((margin, margin), (0, 0), (0, 0)), mode="symmetric")
    # MATLAB rounds half up after each pass. The sums are exact in doubles wherever a tie is possible.
    total = np.full_like(pixels[::scale], 0.5, dtype=np.float64)
    for start, weight in enumerate(weights):
        total += weight * padded[start : start + len(pixels) : scale]
    return total.clip(0, np.iinfo(pixels.dtype).max, out=total).astype(pixels.dtype)


def resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes H×W×C integers to any height and width, with the same kernel. Only its edges and rounding differ."""
    planes = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]
    result = functional.interpolate(planes, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
    return result.round().clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)


def exact_convolution(images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolves in the weight's precision, also under autocast: bf16 has too few digits for a pixel's value."""
    with without_autocast(images.device):
        return functional.conv2d(images.to(weight.dtype), weight, bias)


def _mirrored(images: Tensor) -> Tensor:
    """Two more pixels on each side. The edge pixel is repeated, which PyTorch's `reflect` does not do."""
    images = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    images = torch.cat([images[:, :, 2:3], images, images[:, :, -3:-2]], 2)
    return torch.cat([images[..., 2:3], images, images[..., -3:-2]], 3)


class Bicubic(nn.Module):
    """The baseline: enlarges N×C×H×W floats, and has no parameters."""

    reach = 2
    weight: Tensor

    def __init__(self, scale: int, channels: int = 3) -> None:
        super().__init__()
        self.scale = scale
        # Each of an input pixel's scale² outputs is one filter over its 5×5 neighbours.
        phases = (np.arange(scale) + 0.5) / scale - 0.5
        taps = _cubic(phases[:, None] - np.arange(-2, 3))
        weight = np.einsum("oi,ay,bx->oabiyx", np.eye(channels), taps, taps).reshape(-1, channels, 5, 5)
        self.register_buffer("weight", torch.tensor(weight, dtype=torch.float32), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return functional.pixel_shuffle(exact_convolution(_mirrored(images), self.weight), self.scale)
