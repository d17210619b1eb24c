"""The `protect` command."""

from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt
from torch import nn

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import absolute
from lightning_recipes.classification.task import Classification
from lightning_recipes.config.checks import warn_of_unused
from lightning_recipes.config.compose import Recipe
from lightning_recipes.config.overrides import Overrides, as_mapping, take_options
from lightning_recipes.core.facts import without_training_images
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.engine.models import Model, ModelPath, open_model
from lightning_recipes.exporting.data import ModelData
from lightning_recipes.int8 import arithmetic, calibration, layers
from lightning_recipes.int8.storage import is_protected, write_protected
from lightning_recipes.networks.checkpoints import Description
from lightning_recipes.schema.section import Section


class ProtectOptions(Section):
    calibration_images: NonNegativeInt = 512
    """The most training images to calibrate on. With 0, activations stay float."""


def open_classifier(
    command: str, checkpoint: ModelPath | None, recipe: Recipe | None, values: dict[str, Any], trust: bool
) -> tuple[Model, ModelData]:
    """Opens a float or an int8 classifier on the first device, and refuses any model that cannot be protected."""
    model = open_model(checkpoint, recipe, values, trust)
    warn_of_unused(command, values, model.config, bool(model.checkpoint))
    if not isinstance(model.task, Classification):
        raise RecipeError(f"Only classifiers can be protected, and this is a model of the task {model.config.task}.")
    if model.config.data.multi_label:
        raise RecipeError("Only a model with one label an image can be protected. Use `export precision=int8`.")
    model.require_weights()
    device = choose_hardware(model.config.trainer).first_device
    layers.weighted_layers(model.network.to(device))
    if broken := [key for key, tensor in model.network.state_dict().items() if not tensor.isfinite().all()]:
        raise RecipeError(f"The network holds values that are not finite, first in {broken[0]}.")
    return model, ModelData(model, "data.root" in values, device)


def constrained(
    model: Model, data: ModelData, options: ProtectOptions, limits: arithmetic.Limits = arithmetic.block_limits
) -> nn.Module:
    """Returns the int8 network that meets the constraint. One that was not trained to is fitted and calibrated."""
    network, normalize = model.network, data.normalize
    stored = layers.layers_of_type(network, layers.Stored)
    if not stored or any(arithmetic.count_large(layer.integers) for layer in stored):
        say("Fitting each channel's scale to the constraint")
        network = calibration.fitted(network, limits)
    elif not layers.rounds_activations(network):
        network = layers.stored_copy(network)
    else:
        if "calibration_images" in options.model_fields_set:
            warn("calibration_images has no effect: these weights are calibrated already.")
        return network
    calibration.calibrate(network, model.network, normalize, data.training_images(options.calibration_images))
    return network


def protect(
    checkpoint: ModelPath | None = None,
    overrides: Overrides = None,
    *,
    output: str | Path,
    recipe: Recipe | None = None,
    trust: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write a classifier's int8 weights with their check bits in place. Returns `output`.

    Weights from WOT or ADMM are written as they are. Any others are fitted to the constraint, with no training.
    The one option is `calibration_images`. Only a protected file is replaced, unless `overwrite`.
    """
    target = absolute(output)
    outputs = Outputs([target], is_protected, "a protected file", overwrite)
    values = as_mapping(overrides) | options
    chosen = take_options(values, ProtectOptions)
    model, data = open_classifier("protect", checkpoint, recipe, values, trust)
    _refuse_damaged(model)
    scored = data.can_score
    network = constrained(model, data, chosen)
    metrics = {}
    if scored:
        before = data.top1(model.network)
        after = before if network is model.network else data.top1(network)
        kind = "int8" if layers.is_stored(model.network) else "float"
        metrics = {"val/top1": after, f"val/top1_{kind}": before}
        say(f"Top-1 before ({kind}): {before:.4f}\nTop-1 after (protected): {after:.4f}")
    calibrated = layers.rounds_activations(network)
    with outputs.writing():
        write_protected(target, network.state_dict(), _describe(model, data, metrics), calibrated)
    say(f"Wrote {target}: {_sizes(network, target)}")
    if not calibrated:
        say("Activations stay float, and the file says so. To calibrate them, give training images with data.root=DIR.")
    if not scored:
        say("No accuracy was measured. For that, give a validation set with data.root=DIR or data.val_root=DIR.")
    return target


def _refuse_damaged(model: Model) -> None:
    opened = model.checkpoint
    if opened and (opened.details.get("zeroed") or opened.details.get("wrong")):
        raise RecipeError(f"{opened.path} has errors that cannot be corrected, and new check bits would hide them.")


def _describe(model: Model, data: ModelData, metrics: dict[str, float]) -> Description:
    """Returns all that opening the file needs, and the data that it was scored on."""
    kept = model.config.model_dump(mode="json", include={"recipe", "model", "data", "augment", "loss", "scoring"})
    facts = model.saved_facts or (data.datamodule or model).facts
    small = without_training_images(facts, "references")  # No code protects the header.
    config, step = {"task": "int8", **kept}, model.step
    return Description(config=config, spec=model.spec, facts=small, step=step, metrics=metrics)


def _sizes(network: nn.Module, path: Path) -> str:
    count, size = (
        sum(layer.integers.numel() for layer in layers.layers_of_type(network, layers.Stored)),
        path.stat().st_size,
    )
    return f"{count:,} weights at one byte each, and {size - count:,} bytes for the other tensors and the header."
