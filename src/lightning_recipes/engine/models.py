"""Opening the model that a command is given: a run, a checkpoint, a hub model, an ONNX or community file, a recipe."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.config.compose import Recipe, load_recipe, with_overrides
from lightning_recipes.core.predictor import Predictor
from lightning_recipes.core.task import Task
from lightning_recipes.networks.checkpoints import Checkpoint, checksum, read_checkpoint
from lightning_recipes.networks.layers import is_named
from lightning_recipes.networks.onnx_files import BUILT_IN_KEYS, ForeignOnnx, is_onnx, read_onnx
from lightning_recipes.networks.weights import Weights, build_for, load_weights
from lightning_recipes.schema.limits import check_input_size
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import fields, section_of
from lightning_recipes.schema.tasks import config_type_of, find_task, own_tasks
from lightning_recipes.schema.trust import remember, require_trust

ModelPath = str | os.PathLike[str]

# Sections that only training reads. They are dropped, so that their code is neither trusted nor imported.
_TRAINING_ONLY = ("optimizer", "schedule", "logger", "callbacks", "checkpointing", "trainer")
_START = ("init_from", "init_exclude")


class Model:
    """A task with its weights, which come from a `checkpoint` or from what the config names. It reads no data."""

    def __init__(self, config: RecipeConfig, checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint, saved = checkpoint, checkpoint.description if checkpoint else None
        self.task = find_task(config.task)(config)
        self.task.for_training = False
        self.config: Any = self.task.config
        self.spec = self.task.input_spec(saved.spec) if saved else self.task.initial_spec()
        self.saved_facts: Any = self.task.facts_type.model_validate(saved.facts) if saved else None
        self.step = saved.step if saved else 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank is sent the file's name, and not its weights."""
        return _reopen, (self.config, self.checkpoint and self.checkpoint.path)

    @cached_property
    def facts(self) -> Any:
        """What is known of the classes and the like with no data at hand."""
        return self.saved_facts or self.task.facts_without_data()

    @cached_property
    def network(self) -> nn.Module:
        """The network for those facts, in eval mode."""
        return self.build_network(self.facts).eval()

    def predictor(self) -> Predictor:
        return self.task.predictor(self.network, self.spec, self.facts).eval()

    def start(self) -> Predictor | None:
        """Opens the weights that a run started from, if they are still there and were a whole model."""
        if not (self.checkpoint and (saved := self.checkpoint.description).config.get("init_from")):
            return None
        keys = {key: saved.config[key] for key in (*_START, "init_rename") if saved.config.get(key)}
        with suppress(RecipeError):
            start = Model(self.config.model_copy(update=keys))
            if (weights := start.task.initial_weights) and saved.start_crc32 in (None, checksum(weights.tensors)):
                return start.predictor()
        say(f"Note     The report lacks the start, since {keys['init_from']} has changed or is of another form.")
        return None

    def build_network(self, facts: Any) -> nn.Module:
        """Builds the network with its weights, and refuses one in which any part is still random."""
        # Building draws random weights, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            return self._from_checkpoint(self.checkpoint, facts) if self.checkpoint else self._from_recipe(facts)

    def require_weights(self) -> None:
        if self.checkpoint and self.checkpoint.network:
            raise RecipeError(
                f"{self.checkpoint.path} is an export already. Give the run or the checkpoint that it came from."
            )

    def _from_checkpoint(self, checkpoint: Checkpoint, facts: Any) -> nn.Module:
        if checkpoint.network:
            return checkpoint.network()
        path, weights = checkpoint.path, checkpoint.weights
        network = build_for(weights, path, lambda: self.task.network(self.spec, facts, pretrained=False))
        load_weights(network, Weights(path, weights))
        return network

    def _from_recipe(self, facts: Any) -> nn.Module:
        config, network = self.config, self.task.initial_network(self.spec, facts)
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


def open_model(
    checkpoint: ModelPath | None,
    recipe: Recipe | None,
    values: Mapping[str, Any],
    trust: bool,
    *,
    scoring: bool = False,
    augmenting: bool = False,
    config_keys: Callable[[type[Task], Mapping[str, Any]], Mapping[str, Any]] | None = None,
) -> Model:
    """Opens a command's `checkpoint` or `recipe` with the overrides in `values`. A file is read once.

    A checkpoint's `module` and `metrics` are kept only for `scoring`, and its `augment.transforms` for `augmenting`.
    Where `values` also holds options that depend on the task, `config_keys` returns the rest.
    """
    if "ckpt_path" in values and checkpoint is None:
        raise RecipeError(f"Unknown key ckpt_path. Use checkpoint={values['ckpt_path']}.")
    if (checkpoint is None) == (recipe is None):
        raise RecipeError(
            "Name one model: checkpoint=FILE_OR_RUN, or recipe=NAME with model.pretrained=true or init_from=FILE."
        )
    opened = None
    configure: Callable[[Mapping[str, Any]], RecipeConfig]
    if checkpoint is None:
        configure = partial(load_recipe, recipe, trust=trust)
    elif ((path := absolute(checkpoint)) / "config.json").is_file() and not (path / "checkpoints").is_dir():
        hub_model = {"task": "classification", "model": {"name": str(path), "pretrained": True}}
        configure = partial(with_overrides, hub_model)
    else:
        opened = _read_file(path)
        require_trust({"task": opened.description.config.get("task")}, opened.path, trust)
        configure = partial(_stored_config, opened, trust=trust, scoring=scoring, augmenting=augmenting)
    if config_keys:
        task = opened.description.config.get("task") if opened else configure({}).task
        values = config_keys(find_task(task), values)
    config = configure(values)
    for note in opened.notes if opened else ():
        say(note)
    return Model(config, opened)


def _reopen(config: RecipeConfig, path: Path | None) -> Model:
    return Model(config, _read_file(path) if path else None)


def _read_file(path: Path) -> Checkpoint:
    """Reads a checkpoint, an ONNX file, or else a file that some task knows as its own."""
    try:
        return read_onnx(path) if is_onnx(path) else read_checkpoint(path)
    except RecipeError as error:
        if is_onnx(path) and not isinstance(error, ForeignOnnx):
            raise
        refusal = error
    for name in own_tasks():
        if opened := find_task(name).read_model_file(path):
            return opened
    raise refusal


def _stored_config(
    opened: Checkpoint, values: Mapping[str, Any], trust: bool, scoring: bool, augmenting: bool
) -> RecipeConfig:
    """Returns the part of a file's config that using its model needs, with the overrides laid over it."""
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
    schema = config_type_of(saved.get("task"))
    unused = {*_TRAINING_ONLY, *_START, *schema.training_keys, *(() if scoring else schema.scoring_keys)}
    stored: dict[str, Any] = {key: value for key, value in saved.items() if key not in unused}
    if (stored.get("loss") or {}).get("_target_"):  # Only training needs the user's own loss.
        shared = getattr(section_of(fields(schema).get("loss")), "shared_keys", None) or ()
        stored["loss"] = {key: value for key, value in stored["loss"].items() if key in shared}
    stored["trainer"] = {"accumulate_grad_batches": saved.get("trainer", {}).get("accumulate_grad_batches", 1)}
    if "transforms" in stored.get("augment", ()) and not augmenting:
        stored["augment"] = {key: value for key, value in stored["augment"].items() if key != "transforms"}
    require_trust(stored, opened.path, trust)
    if "data.root" in values:  # The run's separate sets belong to its own data.
        stored["data"] = stored.get("data", {}) | {"val_root": None, "test_root": None}
    if not trust:
        check_input_size(opened.description.spec, stored.get("data") or {}, opened.path)
    return with_overrides(stored, values)


def require_trusted_network(path: Path, trust: bool) -> None:
    """Checks a checkpoint whose network a run is about to build, and remembers it, so that a resume needs no key."""
    checkpoint = read_checkpoint(path, verify=False)
    network = {"model": checkpoint.description.config.get("model")}
    require_trust(network, checkpoint.path, trust)
    if not trust:
        check_input_size(checkpoint.description.spec, {}, checkpoint.path)
    remember(network)
