"""The MODEL of a command: a checkpoint, a run folder, or a recipe whose weights come from elsewhere."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.config.compose import Recipe, load_recipe, with_overrides
from lightning_recipes.config.overrides import Overrides, as_mapping
from lightning_recipes.core.facts import Facts
from lightning_recipes.networks.checkpoints import Checkpoint, read_checkpoint
from lightning_recipes.networks.layers import is_named
from lightning_recipes.networks.onnx_files import BUILT_IN_KEYS, ForeignOnnx, is_onnx, read_onnx
from lightning_recipes.networks.weights import Weights, build_for, load_weights
from lightning_recipes.schema.limits import check_input_size
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.schema.tasks import config_type_of, find_task, own_tasks
from lightning_recipes.schema.trust import remember, require_trust

ModelPath = str | os.PathLike[str]

# Sections that only training reads. They are dropped, so that their code is neither trusted nor imported.
_TRAINING_ONLY = ("optimizer", "schedule", "logger", "callbacks", "checkpointing", "trainer")
_START = ("init_from", "init_exclude")


@dataclass(frozen=True)
class Source:
    """Names a model. It is small, so that it can be sent to other ranks."""

    config: RecipeConfig
    file: Path | None


def _read_model(path: Path, verify: bool = True) -> Checkpoint:
    """A checkpoint, an ONNX file, or else a file that some task knows as its own."""
    try:
        return read_onnx(path) if is_onnx(path) else read_checkpoint(path, verify)
    except RecipeError as error:
        if is_onnx(path) and not isinstance(error, ForeignOnnx):
            raise
        refusal = error
    for name in own_tasks():
        if opened := find_task(name).read_model_file(path):
            return opened
    raise refusal


def find_source(
    checkpoint: ModelPath | None, recipe: Recipe | None, overrides: Overrides, trust: bool, scoring: bool = False
) -> Source:
    """Unless `scoring`, the checkpoint's `module` and `metrics` are left out too."""
    values = as_mapping(overrides)
    if "ckpt_path" in values and checkpoint is None:
        raise RecipeError(f"Unknown key ckpt_path. Use checkpoint={values['ckpt_path']}.")
    if (checkpoint is None) == (recipe is None):
        raise RecipeError(
            "Name one model: checkpoint=FILE_OR_RUN, or recipe=NAME with model.pretrained=true or init_from=FILE."
        )
    if checkpoint is None:
        return Source(load_recipe(recipe, values, trust=trust), None)
    if (absolute(checkpoint) / "config.json").is_file() and not (absolute(checkpoint) / "checkpoints").is_dir():
        hub_model = {"task": "classification", "model": {"name": str(absolute(checkpoint)), "pretrained": True}}
        return Source(with_overrides(hub_model, values), None)
    opened = _read_model(absolute(checkpoint), verify=False)  # `Model` does, when it takes the weights.
    saved = opened.description.config
    described = bool(saved.get("model"))
    for key in values:
        if key.partition(".")[0] in ("task", "resume", *_START, *["model"] * described):
            raise RecipeError(f"{key} cannot be set with checkpoint=, which brings its own network.")
        if opened.network and key in BUILT_IN_KEYS:
            raise RecipeError(f"{key} is part of the graph in {opened.path}. Give it to `export` instead.")
    if not (described or values.keys() & {"model.name", "model._target_"}):
        raise RecipeError(
            f"{opened.path} was trained with a network that was passed as an object, which a checkpoint cannot "
            "describe. Name it with model.name or model._target_, and any model.args."
        )
    require_trust({"task": saved.get("task")}, opened.path, trust)
    unused = {*_TRAINING_ONLY, *_START, *config_type_of(saved.get("task")).training_keys}
    unused |= set() if scoring else {"module", "metrics"}
    unused |= {"loss"} if (saved.get("loss") or {}).get("_target_") else set()
    stored: dict[str, Any] = {key: value for key, value in saved.items() if key not in unused}
    stored["trainer"] = {"accumulate_grad_batches": saved.get("trainer", {}).get("accumulate_grad_batches", 1)}
    require_trust(stored, opened.path, trust)
    if "data.root" in values:  # The run's separate sets belong to its own data.
        stored["data"] = stored.get("data", {}) | {"val_root": None, "test_root": None}
    if not trust:
        check_input_size(opened.description.spec, stored.get("data") or {}, opened.path)
    return Source(with_overrides(stored, values), opened.path)


class Model:
    """A source opened: its task, its spec, and its network once the data's facts are known."""

    def __init__(self, source: Source) -> None:
        self.task = find_task(source.config.task)(source.config)
        self.task.for_training = False
        self.checkpoint: Checkpoint | None = _read_model(source.file) if source.file else None
        for note in self.checkpoint.notes if self.checkpoint else ():
            say(note)
        saved = self.checkpoint.description if self.checkpoint else None
        self.spec: InputSpec = self.task.input_spec(saved.spec) if saved else self.task.initial_spec()
        self.facts: Facts | None = self.task.facts_type.model_validate(saved.facts) if saved else None
        self.step = saved.step if saved else 0

    def network(self, facts: Facts) -> nn.Module:
        if self.checkpoint and self.checkpoint.network:
            return self.checkpoint.network()
        if self.checkpoint:
            path, weights = self.checkpoint.path, self.checkpoint.weights
            network = build_for(weights, path, lambda: self.task.network(self.spec, facts, pretrained=False))
            load_weights(network, Weights(path, weights))
            return network
        config = self.task.config
        network = self.task.initial_network(self.spec, facts)
        if not (config.model.pretrained or config.init_from) and any(True for _ in network.parameters()):
            raise RecipeError(
                f"recipe={config.recipe} alone has random weights. Add model.pretrained=true or init_from=FILE, "
                "or give checkpoint=RUN."
            )
        if config.init_from and any(is_named(key, config.init_exclude) for key in network.state_dict()):
            raise RecipeError(
                "init_exclude leaves part of the network random, which is for training only. To score the file, "
                "the network and the data's classes must be those that it was trained with."
            )
        self.task.check_scorable(facts)
        return network


def require_trusted_network(path: Path, trust: bool) -> None:
    """For a checkpoint whose network a run is about to build. It is remembered, so that a resume needs no key."""
    checkpoint = read_checkpoint(path, verify=False)
    network = {"model": checkpoint.description.config.get("model")}
    require_trust(network, checkpoint.path, trust)
    if not trust:
        check_input_size(checkpoint.description.spec, {}, checkpoint.path)
    remember(network)
