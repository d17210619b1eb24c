"""The `protect` command."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import NonNegativeInt
from torch import nn

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import absolute
from lightning_recipes.commands.opened_classifier import OpenedClassifier
from lightning_recipes.commands.unused_keys import warn_of_unused
from lightning_recipes.config.compose import Recipe
from lightning_recipes.config.overrides import Overrides, as_mapping, take_options
from lightning_recipes.engine.opening import ModelPath, find_source
from lightning_recipes.int8 import layers
from lightning_recipes.int8.storage import is_protected, write_protected
from lightning_recipes.networks.checkpoints import Description
from lightning_recipes.schema.section import Section


class ProtectOptions(Section):
    calibration_images: NonNegativeInt = 512
    """The most training images to calibrate on. With 0, activations stay float."""


Options = TypeVar("Options", bound=ProtectOptions)


def open_classifier(
    command: str,
    checkpoint: ModelPath | None,
    recipe: Recipe | None,
    values: dict[str, Any],
    trust: bool,
    kind: type[Options],
) -> tuple[OpenedClassifier, Options]:
    options = take_options(values, kind)
    source = find_source(checkpoint, recipe, values, trust)
    warn_of_unused(command, values, source.config, bool(source.file))
    return OpenedClassifier(source, names_data="data.root" in values), options


def constrained(classifier: OpenedClassifier, options: ProtectOptions) -> nn.Module:
    network = classifier.constrained(options.calibration_images)
    if network is classifier.network and "calibration_images" in options.model_fields_set:
        warn("calibration_images has no effect: these weights are calibrated already.")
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
    classifier, chosen = open_classifier(
        "protect", checkpoint, recipe, as_mapping(overrides) | options, trust, ProtectOptions
    )
    _refuse_damaged(classifier)
    scored = classifier.can_score
    network = constrained(classifier, chosen)
    metrics = {}
    if scored:
        before = classifier.top1(classifier.network)
        after = before if network is classifier.network else classifier.top1(network)
        kind = "int8" if layers.is_stored(classifier.network) else "float"
        metrics = {"val/top1": after, f"val/top1_{kind}": before}
        say(f"Top-1 before ({kind}): {before:.4f}\nTop-1 after (protected): {after:.4f}")
    calibrated = layers.rounds_activations(network)
    with outputs.writing():
        write_protected(target, network.state_dict(), _describe(classifier, metrics), calibrated)
    say(f"Wrote {target}: {_sizes(network, target)}")
    if not calibrated:
        say("Activations stay float, and the file says so. To calibrate them, give training images with data.root=DIR.")
    if not scored:
        say("No accuracy was measured. For that, give a validation set with data.root=DIR or data.val_root=DIR.")
    return target


def _refuse_damaged(classifier: OpenedClassifier) -> None:
    opened = classifier.model.checkpoint
    if opened and (opened.details.get("zeroed") or opened.details.get("wrong")):
        raise RecipeError(f"{opened.path} has errors that cannot be corrected, and new check bits would hide them.")


def _describe(classifier: OpenedClassifier, metrics: dict[str, float]) -> Description:
    """All that opening the file needs, and the data that it was scored on."""
    kept = classifier.config.model_dump(mode="json", include={"recipe", "model", "data", "augment", "loss"})
    facts = classifier.model.facts or (classifier.data.facts if classifier.data else classifier.facts)
    # The training images' names and features can outweigh a small network, and no code protects the header.
    small = facts.model_dump(mode="json", exclude={"split": {"trained"}, "references": True})
    config, step = {"task": "int8", **kept}, classifier.model.step
    return Description(config=config, spec=classifier.spec, facts=small, step=step, metrics=metrics)


def _sizes(network: nn.Module, path: Path) -> str:
    count, size = (
        sum(layer.integers.numel() for layer in layers.layers_of_type(network, layers.Stored)),
        path.stat().st_size,
    )
    return f"{count:,} weights at one byte each, and {size - count:,} bytes for the other tensors and the header."
