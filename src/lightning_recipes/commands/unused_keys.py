"""Keys that a command accepts, since they are the recipe's, and that change nothing in it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import format_truncated
from lightning_recipes.schema.recipe import RecipeConfig
from lightning_recipes.schema.section import fields
from lightning_recipes.schema.tasks import own_tasks

# In each list the longest entry that covers a key decides: one with a minus sign means that the key has no effect.
_MODEL = """
    task recipe model init_from init_exclude init_rename data.image_size data.crop_ratio data.interpolation
    data.mean data.std data.pixel_range data.channels data.scale data.multi_label
"""
_DEVICE = "trainer.accelerator trainer.devices data.workers data.batch_size"
_DATA = """
    data -data.balance -data.images_per_identity -data.patch_size checkpointing.best degrade -degrade.skip
    trainer.limit_val_batches trainer.accumulate_grad_batches
"""
_TRAINER = """
    trainer -trainer.max_epochs -trainer.max_steps -trainer.max_time -trainer.gradient_clip_val -trainer.profiler
    -trainer.gradient_clip_algorithm -trainer.limit_train_batches -trainer.val_check_interval -trainer.sync_batchnorm
    -trainer.check_val_every_n_epoch -trainer.num_sanity_val_steps -trainer.log_every_n_steps
"""
_USED = {
    "export": f"{_MODEL} {_DATA} data.workers scoring upscale monitor seed confidence.references",
    "load": f"{_MODEL} scoring upscale",
    "predict": f"{_MODEL} {_DEVICE} scoring upscale data.skip_unreadable",
    "evaluate": f"{_MODEL} {_DEVICE} {_DATA} {_TRAINER} scoring upscale module metrics monitor score_in_fp32 seed",
    "protect": f"{_MODEL} {_DEVICE} {_DATA} seed",
}
_USED["audit"] = f"""
    {_MODEL} {_DEVICE} data -data.balance -data.val_fraction -data.test_fraction -data.fold
    -data.backend -data.in_memory
"""
_USED["check"] = f"""
    {_MODEL} data -data.balance -data.workers -data.in_memory checkpointing.best resume run_dir
    trainer.limit_val_batches trainer.accumulate_grad_batches scoring.border
    optimizer.name optimizer._target_ head.sharded loss.triplet_weight
"""
_USED["faults"] = _USED["protect"]
_ONLY_IN_SCORES = ("scoring.color", "scoring.border", "scoring.bits")
# Only training reads these, whatever a task of the user's does with its other keys.
_TRAINING = ("optimizer", "schedule", "logger", "callbacks", "run_dir", "resume", "report", "compile")
# Keys that count in training only beside another: what each needs, in words and as a test of its own section.
_NEEDS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "schedule.factor": ("without schedule.name=step", lambda s: s.target or s.name == "step"),
    "schedule.power": ("without schedule.name=polynomial", lambda s: s.target or s.name == "polynomial"),
    "schedule.final_lr": ("without schedule.name=cosine or polynomial", lambda s: s.name in ("cosine", "polynomial")),
    "schedule.warmup_lr": ("without schedule.warmup", lambda s: s.warmup),
    "trainer.gradient_clip_algorithm": ("without trainer.gradient_clip_val", lambda s: s.gradient_clip_val),
    "data.in_memory": ("with data.backend=dali", lambda s: s.backend != "dali"),
    "augment.magnitude": ("without augment.policy=randaugment", lambda s: s.policy == "randaugment"),
    "augment.min_crop_area": ("with augment.shift", lambda s: s.shift is None),
    "augment.mix_off": ("without augment.mixup or augment.cutmix", lambda s: s.mixup or s.cutmix),
    "head.penalty": ("without head.fit=true", lambda s: s.fit),
    "loss.triplet_margin": ("without loss.triplet_weight", lambda s: s.triplet_weight),
    "degrade.grey_noise": ("without degrade.noise", lambda s: s.noise),
    **dict.fromkeys(("ema.warmup", "ema.every"), ("without ema.decay", lambda s: s.decay)),
    **dict.fromkeys(
        ("scoring.rerank_k1", "scoring.rerank_k2", "scoring.rerank_lambda"),
        ("without scoring.rerank=true", lambda s: s.rerank),
    ),
}


def warn_of_idle(given: Mapping[str, Any], config: RecipeConfig) -> None:
    """For `train`: the overrides that the rest of the config leaves with nothing to do."""
    if config.task not in own_tasks():
        return
    for key in given:
        name, _, inner = key.partition(".")
        section: Any = getattr(config, name, None)
        if key in _NEEDS and inner in fields(type(section)) and not _NEEDS[key][1](section):
            warn(f"{key} has no effect {_NEEDS[key][0]}.")
    is_fitted = getattr(getattr(config, "head", None), "fit", False)
    if is_fitted and (idle := [key for key in given if key.startswith("augment.")]):
        warn(f"{format_truncated(idle, 10)} {'has' if len(idle) == 1 else 'have'} no effect with head.fit=true.")


def warn_of_unused(command: str, given: Mapping[str, Any], config: RecipeConfig, from_checkpoint: bool) -> None:
    """`given` holds the overrides. A config group such as `machine=cpu` is no key, and may set what it likes."""
    rules = _USED[command].split()
    if command in ("load", "predict"):
        rules += [f"-{key}" for key in _ONLY_IN_SCORES]
    if command == "evaluate" and config.score_in_fp32:
        rules += ["-trainer.precision"]
    if not from_checkpoint:  # The classes may have to come from the data.
        rules += ["data.root", "data.num_classes"]
    known = fields(type(config)) if config.task in own_tasks() else _TRAINING
    unused = [key for key in given if key.partition(".")[0] in known and not _is_used(key, rules)]
    if unused:
        warn(f"{format_truncated(unused, 10)} {'has' if len(unused) == 1 else 'have'} no effect on {command}.")
    devices = config.trainer.devices
    several = len(devices) > 1 if isinstance(devices, list) else devices not in (1, "auto")
    if command != "evaluate" and "trainer.devices" in given and "trainer.devices" not in unused and several:
        warn(f"trainer.devices={devices} has no effect beyond its first: {command} runs on one device.")


def _is_used(key: str, rules: Iterable[str]) -> bool:
    """A whole section, as in `data={...}`, counts as used if any key in it is."""
    if any(rule.startswith(f"{key}.") for rule in rules):
        return True
    covering = [rule for rule in rules if f"{key}.".startswith(f"{rule.lstrip('-')}.")]
    return not max(covering, key=lambda rule: len(rule.lstrip("-")), default="-").startswith("-")
