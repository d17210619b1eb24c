"""Where in an image a classifier found the evidence for a label, as a map and as a picture.

The map is HiResCAM (Draelos and Carin, 2020), the form of Grad-CAM that does not pool the gradient, on features less
their mean over the image. So a place's value is the evidence that would be lost, to first order, if it looked like the
rest. The maps of all blocks are averaged, and later ones count more. The last alone is too coarse for a small defect,
and in a transformer that reads only its class token it has no gradient.
"""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.precision import full_precision
from lightning_recipes.data.images import for_scoring
from lightning_recipes.networks.features import all_logits
from lightning_recipes.networks.layers import blocks_of
from lightning_recipes.networks.onnx_files import OnnxNetwork
from lightning_recipes.networks.preprocessing import Normalize
from lightning_recipes.networks.probing import evaluating
from lightning_recipes.schema.spec import InputSpec, visible_part

_MOST_EXTRA_TOKENS = 8
"""A transformer's class, distillation and register tokens, which come before those of the patches."""


class NoHeatmap(RecipeError):
    """The network does not show where it looks."""


def heatmap(
    network: nn.Module, normalize: Normalize, spec: InputSpec, image: Image.Image, output: int, is_tag: bool
) -> np.ndarray:
    """Returns a float32 map of the image's own height and width. Its peak is 1, and what was cropped off is 0."""
    pixels = for_scoring(image, spec)[None].to(normalize.scale.device)
    with evaluating(network), torch.inference_mode(False), torch.enable_grad(), full_precision(pixels.device):
        try:
            heat = _evidence_map(network, normalize(pixels.clone()).requires_grad_(), output, is_tag).cpu()
        except RuntimeError as error:
            raise NoHeatmap(f"heatmaps needs gradients through the whole network: {first_line(error)}") from error
    (left, top, right, bottom), (x, y, x_end, y_end) = visible_part(*image.size, spec)
    whole = np.zeros((image.height, image.width), np.float32)
    seen = whole[math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)]
    seen[:] = functional.interpolate(heat[..., y:y_end, x:x_end], seen.shape, mode="bilinear", antialias=True)[0, 0]
    return whole / whole.max() if whole.max() > 0 else whole


def _evidence_map(network: nn.Module, inputs: Tensor, output: int, is_tag: bool) -> Tensor:
    if isinstance(network, OnnxNetwork):
        raise NoHeatmap("heatmaps needs gradients, which an ONNX file does not give. Use the run that it came from.")
    size = inputs.shape[2], inputs.shape[3]
    logits, watched = _watch(network, inputs, blocks_of(network))
    if len(watched) < 2:  # The network is a plain run of layers.
        logits, watched = _watch(network, inputs, set(network.modules()))
    if not (watched and logits.requires_grad):
        raise NoHeatmap("heatmaps needs a layer that gives a feature map or a row of patches, with a gradient.")
    # What raises every class alike changes no probability.
    evidence = logits[0, output] - (0 if is_tag else logits.mean())
    total = inputs.new_zeros(1, 1, *size)
    gradients = torch.autograd.grad(evidence, [values for _, values in watched], materialize_grads=True)
    for depth, ((layer, values), gradient) in enumerate(zip(watched, gradients, strict=True), 1):
        maps, slopes = (_as_grid(each, size, layer) for each in (values.detach(), gradient))
        heat = ((maps - maps.mean((2, 3), keepdim=True)) * slopes).sum(1, keepdim=True).relu()
        total += depth * functional.interpolate(heat / heat.max().clamp(min=1e-20), size, mode="bilinear")
    return total


def _watch(network: nn.Module, inputs: Tensor, layers: set[nn.Module]) -> tuple[Tensor, list[tuple[nn.Module, Tensor]]]:
    """Returns the logits, and those of the layers whose outputs are laid out as the image is, with these."""
    watched: list[tuple[nn.Module, Tensor]] = []

    def keep(layer: nn.Module, _: Any, output: Any) -> Any:
        values = output[0] if type(output) is tuple and output else output
        if not (isinstance(values, Tensor) and values.requires_grad):
            return None
        if _as_grid(values, inputs.shape[2:], layer) is not None:
            watched.append((layer, values))
        # Whatever comes next gets a copy, since it may work in place.
        return values.clone() if values is output else (values.clone(), *output[1:])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        return all_logits(network(inputs.clone()))[0], watched


def _as_grid(values: Tensor, size: tuple[int, ...], layer: nn.Module) -> Any:
    """Returns a layer's feature maps or tokens for one image as 1×C×H×W, or None if they are neither."""
    height, width = size
    if values.shape[:1] != (1,):
        return None
    if values.ndim == 4:
        kinds = {kind for part in layer.modules() for kind in (nn.Linear, nn.Conv2d) if isinstance(part, kind)}
        # Where both would fit, a block of linear layers alone has its channels last, as Swin's do.
        for maps in (values, values.permute(0, 3, 1, 2))[:: -1 if kinds == {nn.Linear} else 1]:
            rows, columns = maps.shape[2:]
            if rows * columns > 1 and rows <= height + 2 and abs(rows * width - columns * height) <= 2 * max(size):
                return maps
    if values.ndim == 3:
        # A patch size that divides the image is the likeliest, and then the one that leaves the fewest extra tokens.
        fitting = [
            (height % step == width % step == 0, math.prod(shape), shape)
            for step in range(1, min(size))
            for shape in ((cut(height / step), cut(width / step)) for cut in (math.floor, math.ceil))
            if 0 <= values.shape[1] - math.prod(shape) <= _MOST_EXTRA_TOKENS and math.prod(shape) > 1
        ]
        for _, patches, shape in sorted(fitting)[-1:]:
            return values[:, -patches:].transpose(1, 2).unflatten(2, shape)
    return None


def framed(image: Image.Image, spec: InputSpec, side: int, heat: np.ndarray | None = None) -> Image.Image:
    """Draws the whole image, at most `side` pixels long, with what was cropped off darkened and any map over it."""
    from matplotlib import colormaps  # It is slow to import.

    picture = image.convert("RGB")
    picture.thumbnail((side, side))
    if heat is not None:
        shrunk = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BILINEAR))
        colours = Image.fromarray(colormaps["turbo"](shrunk, bytes=True)[..., :3])
        picture = Image.composite(colours, picture, Image.fromarray((170 * shrunk).astype(np.uint8)))
    scale = np.tile(np.divide(picture.size, image.size), 2)
    left, top, right, bottom = np.multiply(visible_part(*image.size, spec)[0], scale).round().astype(int).tolist()
    if (right - left, bottom - top) == picture.size or right == left or bottom == top:
        return picture
    dark = ImageEnhance.Brightness(picture).enhance(0.5)
    dark.paste(picture.crop((left, top, right, bottom)), (left, top))
    ImageDraw.Draw(dark).rectangle((left, top, right - 1, bottom - 1), outline="white", width=1 + max(dark.size) // 300)
    return dark
