"""Finding and building an upscaler. Each maps N×C×H×W floats in [0, 1] to larger ones."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError, first_line, nearest
from lightning_recipes.base.targets import construct, import_target
from lightning_recipes.networks.layers import freeze
from lightning_recipes.networks.probing import evaluating
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.super_resolution.architectures.community import build_community, find_class, is_community
from lightning_recipes.super_resolution.architectures.fsrcnn import FSRCNN
from lightning_recipes.super_resolution.architectures.padding import SizeRule, adapt
from lightning_recipes.super_resolution.architectures.residual import EDSR, RCAN, Compact
from lightning_recipes.super_resolution.pixels.resize import Bicubic

_TRIAL_SIDE, _MULTIPLES = 48, (*range(1, 33), 40, 48, 56, 64, 96, 128)

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "rcan": RCAN,
    "edsr": EDSR,
    "compact": Compact,
    "fsrcnn": FSRCNN,
    "bicubic": Bicubic,
}


def find_network(model: ModelConfig) -> Callable[..., Any]:
    if model.pretrained:
        raise RecipeError("model.pretrained: super-resolution has no weights to download. For a file, use init_from.")
    if model.target:
        return import_target(model.target, "model._target_")
    if is_community(model):
        return find_class(str(model.name))
    if model.name not in NETWORKS:
        what = (
            f"Unknown network model.name={model.name}.{nearest(model.name, NETWORKS)}" if model.name else "No network."
        )
        raise RecipeError(
            f"{what} Set model.name to one of {', '.join(NETWORKS)}, or to one of spandrel's, such as "
            "spandrel/Compact, or model._target_ to your own."
        )
    for key in model.args.keys() & {"scale", "channels"}:
        raise RecipeError(f"model.args.{key} cannot be set: use data.{key}.")
    return NETWORKS[model.name]


def model_keys(network: nn.Module | str | Mapping[str, Any]) -> ModelConfig | None:
    """The `model.*` keys that a module's argument stands for. Someone else's network has none."""
    if not isinstance(network, nn.Module):
        return checked(ModelConfig, {"name": network} if isinstance(network, str) else network, "model.")
    for name, kind in NETWORKS.items():
        if type(network) is kind:
            arguments = {k: v for k, v in getattr(network, "given", {}).items() if k not in ("scale", "channels")}
            return ModelConfig(name=name, args=arguments)
    return None


def build_network(model: ModelConfig, scale: int, spec: InputSpec) -> nn.Module:
    factory = find_network(model)
    if is_community(model) and not model.target:
        network = build_community(model, scale, spec.channels)
    else:
        network = construct(factory, _data_arguments(factory, scale, spec.channels) | model.args, "model.args")
    if model.target:
        if not isinstance(network, nn.Module):
            raise RecipeError(f"model._target_ returned a {type(network).__name__}, not a torch.nn.Module.")
        if problem := pad_as_needed(network, scale, spec.channels):
            raise RecipeError(
                f"With data.scale={scale} and data.channels={spec.channels}, model._target_ must {problem}. "
                "Check model.args."
            )
    freeze(network, model.freeze)
    return network


def _data_arguments(factory: Callable[..., Any], scale: int, channels: int) -> dict[str, int]:
    parameters = inspect.signature(factory).parameters
    known = {name: scale for name in ("scale", "upscale", "upscale_factor", "scale_factor") if name in parameters}
    # With a default such as 64, `channels` is someone's name for the width.
    if "channels" in parameters and parameters["channels"].default in (inspect.Parameter.empty, 1, 3):
        known["channels"] = channels
    return known


def pad_as_needed(network: nn.Module, scale: int, channels: int) -> str | None:
    """Finds by trial what the sides of a user's network's input must be multiples of, and has it pad to that.

    Returns what the network fails to do, if no size suits it.
    """
    device = next((parameter.device for parameter in network.parameters()), "cpu")

    @cache
    def problem(side: int) -> str | None:
        given, wanted = ([1, channels, side * times, side * times] for times in (1, scale))
        try:
            with evaluating(network):
                output = network(torch.zeros(given, device=device))
            outcome: object = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        except (RuntimeError, AssertionError, ValueError, RecipeError) as error:
            outcome = f"an error: {first_line(error)}"
        if outcome == wanted:
            return None
        return f"turn a tensor of shape {given} into one of {wanted}, but it gives {outcome}"

    for multiple in _MULTIPLES:
        first = -(-_TRIAL_SIDE // multiple) * multiple
        # Three in a row, since a layer that rounds may let two through.
        if not any(problem(first + count * multiple) for count in range(3)):
            adapt(network, scale, SizeRule(multiple))
            return None
    return problem(_TRIAL_SIDE)
