"""Other people's upscalers in ONNX. Such a file says nothing of itself, so its scale is measured."""

from pathlib import Path
from typing import Any

import torch

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.networks.checkpoints import Checkpoint, Description
from lightning_recipes.networks.onnx_files import OnnxNetwork, read_graph
from lightning_recipes.super_resolution.architectures.padding import SizeRule, adapt
from lightning_recipes.super_resolution.facts import spec_for
from lightning_recipes.super_resolution.networks import pad_as_needed

_TRIAL_SIDE = 128
"""A multiple of every usual window size."""


def read_onnx_upscaler(path: Path) -> Checkpoint | None:
    """Returns None unless the graph makes an image of the same shape, or a larger one, from an image."""
    network = OnnxNetwork(read_graph(path)[1])
    inputs = network.session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4:
        return None
    _, channels, height, width = (size if isinstance(size, int) else None for size in inputs[0].shape)
    channels, side = channels or 3, height or _TRIAL_SIDE
    if channels not in (1, 3):
        return None
    output = network(torch.zeros(1, channels, side, width or side))
    scale = output.shape[2] // side if output.ndim == 4 else 0
    if not scale or output.shape[1:] != (channels, side * scale, (width or side) * scale):
        return None
    # The task wants a network's name. This one is never built.
    config: dict[str, Any] = {"task": "super_resolution", "model": {"name": "bicubic"}}
    config["data"] = {"scale": scale, "channels": channels}
    if height != width or side < 64:
        raise RecipeError(f"{path} takes only images of {height}×{width}. Convert it with free sides.")
    if height:
        adapt(network, scale, SizeRule(minimum=height))
        config["upscale"] = {"tile": height - 2 * (height // 8), "overlap": height // 8}
    elif problem := pad_as_needed(network, scale, channels):
        raise RecipeError(f"{path} should {problem}.")
    note = f"Note     {path.name} is taken for a ×{scale} upscaler of {'grey' if channels == 1 else 'RGB'} in [0, 1]."
    description = Description(config=config, spec=spec_for(channels), facts={"scale": scale})
    return Checkpoint(path, description, {}, notes=(note,), network=lambda: network)
