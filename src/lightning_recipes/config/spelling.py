"""Catching keys that are misspelt or are another tool's, without waiting for torch to say what it takes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import fields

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

_OWNERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "lamb": "Lamb", "muon": "Muon"}

# What people type from older Lightning or from lightning-hydra-template, and what does that here.
_HABITS = {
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


@contextmanager
def explaining_habits(values: Mapping[str, Any]) -> Iterator[None]:
    """Adds our way to an error about such an override. One that works, as a group of the user's may, is left alone."""
    try:
        yield
    except RecipeError as error:
        for key, value in values.items():
            if (advice := _HABITS.get(f"{key}={value}") or _HABITS.get(key)) and key in str(error):
                raise RecipeError(f"Cannot use {key}={value}. {advice}") from None
        raise


def refuse_misspelt_arguments(config: RecipeConfig) -> None:
    """Only a near miss is refused here. `train` checks the rest against the constructors themselves."""
    sections: dict[str, Any] = {"trainer": (config.trainer, "Trainer", TRAINER_ARGUMENTS)}
    if config.optimizer.name and not config.optimizer.target:
        sections["optimizer"] = config.optimizer, _OWNERS[config.optimizer.name], OPTIMIZER_ARGUMENTS
    for prefix, (section, owner, arguments) in sections.items():
        known = {*fields(type(section)), *arguments}
        for key in section.model_extra.keys() - known:
            if advice := _HABITS.get(f"{prefix}.{key}"):
                raise RecipeError(f"Unknown key {prefix}.{key}. {advice}")
            if close := get_close_matches(key, known, n=1, cutoff=0.8):
                raise RecipeError(
                    f"Unknown key {prefix}.{key}: {owner} takes no such argument. Did you mean {close[0]}?"
                )
