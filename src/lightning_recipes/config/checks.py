"""Checks that lie beyond the schema: misspelt, foreign and idle keys, and what a resumed run may change."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.config.overrides import flatten
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import fields
from lightning_recipes.schema.tasks import own_tasks
from lightning_recipes.schema.usage import is_used, unmet_needs

# These lists catch a misspelling without waiting for torch and Lightning to say what they take.
TRAINER_ARGUMENTS = """
    accelerator accumulate_grad_batches barebones benchmark callbacks check_val_every_n_epoch default_root_dir
    detect_anomaly deterministic devices enable_autolog_hparams enable_checkpointing enable_model_summary
    enable_progress_bar fast_dev_run gradient_clip_algorithm gradient_clip_val inference_mode limit_predict_batches
    limit_test_batches limit_train_batches limit_val_batches log_every_n_steps logger max_epochs max_steps max_time
    min_epochs min_steps model_registry num_nodes num_sanity_val_steps overfit_batches plugins precision profiler
    reload_dataloaders_every_n_epochs strategy sync_batchnorm use_distributed_sampler val_check_interval
""".split()  # noqa: SIM905
OPTIMIZER_ARGUMENTS = [
    "momentum",
    "nesterov",
    "dampening",
    "betas",
    "eps",
    "amsgrad",
    "decoupled_weight_decay",
    "decoupled_decay",
    "corrected_weight_decay",
]
"""The usual ones of the optimizers that have a name, and their other ones that look like a misspelling."""

_OWNERS = {"sgd": "SGD", "adamw": "AdamW"}  # Any other class is called by its capitalised name.

# What people type from older Lightning or from lightning-hydra-template, and what does that here.
_OTHER_TOOLS_KEYS = {
    "trainer.gpus": "Use trainer.devices=N for GPUs, or machine=cpu for none.",
    "trainer.num_processes": "Use trainer.accelerator=cpu trainer.devices=N.",
    "trainer.auto_lr_find": "Use callbacks=lr_finder.",
    "trainer": "Use machine=cpu or machine=gpus, or keys such as trainer.devices=2.",
    **dict.fromkeys(
        ("ckpt_path", "trainer.resume_from_checkpoint"),
        "Use resume=RUN to continue a run, or init_from=FILE to start from its weights.",
    ),
    "logger=tensorboard": "Every run logs to RUN/tensorboard already, so leave it out.",
    "logger=csv": "Every run logs to RUN/metrics.csv already, so leave it out.",
}

# A resumed run may change the length, the data's paths, and where and how the job runs.
_TRAINER_KEYS = (
    "max_epochs max_steps max_time accelerator devices num_nodes precision accumulate_grad_batches strategy "
    "deterministic benchmark log_every_n_steps enable_progress_bar num_sanity_val_steps profiler "
    "rank_timeout_minutes"
)
_RESUMABLE = (
    *("run_dir", "resume", "compile", "report", "checkpointing", "logger", "callbacks", "metrics"),
    *("data.root", "data.val_root", "data.test_root", "data.workers", "data.backend"),
    *(f"trainer.{key}" for key in _TRAINER_KEYS.split()),
)
# Only training reads these, whatever a task of the user's does with its other keys.
_ALWAYS_TRAINING = ("optimizer", "schedule", "logger", "callbacks", "run_dir", "resume", "report", "compile")


@contextmanager
def advise_on_other_tools_keys(values: Mapping[str, Any]) -> Iterator[None]:
    """Replaces the error about another tool's key with advice. One that works, as a user's group may, is left alone."""
    try:
        yield
    except RecipeError as error:
        for key, value in values.items():
            if (advice := _OTHER_TOOLS_KEYS.get(f"{key}={value}") or _OTHER_TOOLS_KEYS.get(key)) and key in str(error):
                raise RecipeError(f"Cannot use {key}={value}. {advice}") from None
        raise


def refuse_misspelt_arguments(config: RecipeConfig) -> None:
    """Refuses only a near miss. `train` checks the rest against the constructors themselves."""
    sections: dict[str, Any] = {"trainer": (config.trainer, "Trainer", TRAINER_ARGUMENTS)}
    if (name := config.optimizer.name) and not config.optimizer.target:
        sections["optimizer"] = config.optimizer, _OWNERS.get(name, name.title().replace("_", "")), OPTIMIZER_ARGUMENTS
    for prefix, (section, owner, arguments) in sections.items():
        known = {*fields(type(section)), *arguments}
        for key in section.model_extra.keys() - known:
            if advice := _OTHER_TOOLS_KEYS.get(f"{prefix}.{key}"):
                raise RecipeError(f"Unknown key {prefix}.{key}. {advice}")
            if close := get_close_matches(key, known, n=1, cutoff=0.8):
                raise RecipeError(
                    f"Unknown key {prefix}.{key}: {owner} takes no such argument. Did you mean {close[0]}?"
                )


def is_resumable(key: str, config: RecipeConfig) -> bool:
    return any(key == allowed or key.startswith(f"{allowed}.") for allowed in (*_RESUMABLE, *config.resumable_keys))


def refuse_changes(run: Path, asked: RecipeConfig, saved: RecipeConfig, stretched: RecipeConfig) -> None:
    """Raises if a resume changes a key that it may not. A span may be as saved, or as `stretched` to a new length."""
    wanted, before, scaled = (flatten(config.plain()) for config in (asked, saved, stretched))
    refused = [
        f"{key} (the run has {before.get(key)})"
        for key in {**wanted, **before}
        if not (is_resumable(key, asked) or any(_same(wanted.get(key), other.get(key)) for other in (before, scaled)))
    ]
    if refused:
        raise RecipeError(
            f"A resumed run cannot change {', '.join(refused)}. Only its length, the data's paths and where and "
            f"how it runs may change. For a new run from its weights, use init_from={run}."
        )


def _same(first: Any, second: Any) -> bool:
    """Compares two values. Stretching twice rounds differently from stretching once."""
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return all(map(_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-12)
    return bool(first == second) or (first in (None, {}) and second in (None, {}))


def warn_of_idle(given: Mapping[str, Any], config: RecipeConfig) -> None:
    """Warns of the overrides that the rest of a training run's config leaves with nothing to do."""
    if config.task not in own_tasks():
        return
    for line in unmet_needs(given, config):
        warn(line)
    if getattr(getattr(config, "head", None), "fit", False):
        _warn_no_effect([key for key in given if key.startswith("augment.")], "with head.fit=true")


def warn_of_unused(command: str, given: Mapping[str, Any], config: RecipeConfig, from_checkpoint: bool) -> None:
    """Warns of the overrides that a command does not read. A config group such as `machine=cpu` is no key."""
    known = fields(type(config)) if config.task in own_tasks() else _ALWAYS_TRAINING

    def is_read(key: str) -> bool:
        if key in ("data.root", "data.num_classes") and not from_checkpoint:
            return True  # The classes may have to come from the data.
        return is_used(key, type(config), command) and not (key == "trainer.precision" and config.score_in_fp32)

    unused = [key for key in given if key.partition(".")[0] in known and not is_read(key)]
    _warn_no_effect(unused, f"on {command}")
    for line in unmet_needs([key for key in given if key not in unused], config):
        warn(line)
    devices = config.trainer.devices
    several = len(devices) > 1 if isinstance(devices, list) else devices not in (1, "auto")
    if command != "evaluate" and "trainer.devices" in given and "trainer.devices" not in unused and several:
        warn(f"trainer.devices={devices} has no effect beyond its first: {command} runs on one device.")


def _warn_no_effect(keys: list[str], where: str) -> None:
    if keys:
        warn(f"{format_truncated(keys, 10)} {'has' if len(keys) == 1 else 'have'} no effect {where}.")
