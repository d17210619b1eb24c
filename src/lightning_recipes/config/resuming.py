"""Finding the run that `resume` means, and what may change when it continues."""

import math
from pathlib import Path
from typing import Any

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import absolute
from lightning_recipes.config.overrides import flatten
from lightning_recipes.schema.recipe import RecipeConfig

# The length, the data's paths, and where and how the job runs.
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


def is_resumable(key: str, config: RecipeConfig) -> bool:
    return any(key == allowed or key.startswith(f"{allowed}.") for allowed in (*_RESUMABLE, *config.resumable_keys))


def run_to_resume(resume: Any, run_dir: Any) -> Path | None:
    if resume is None:
        return None
    if resume == "auto":
        if run_dir is None:
            raise RecipeError("resume=auto needs run_dir=DIR.")
        return absolute(run_dir) if (absolute(run_dir) / "config.yaml").is_file() else None
    run = absolute(resume)
    if run.name == "last.ckpt":
        run = run.parents[1]
    elif run.is_file():
        raise RecipeError(f"resume takes a run folder. To start a new run from {run}, use init_from.")
    if not (run / "config.yaml").is_file():
        raise RecipeError(f"resume={run} {'holds no run' if run.exists() else 'does not exist'}.")
    if run_dir is not None and absolute(run_dir) != run:
        raise RecipeError(f"A run continues in its own folder. Drop run_dir={run_dir}, or copy {run} there first.")
    return run


def pinned_tags(asked: RecipeConfig, saved: RecipeConfig) -> dict[str, Any]:
    """What the run resolved for itself, such as the tag of `pretrained=true`, and what its release did not have."""
    before, wanted = flatten(saved.plain()), flatten(asked.plain())
    tags = [key for key, value in wanted.items() if key.endswith(".pretrained") and value is True]
    definitions = [key for key in ("model.definition", "teacher.definition") if key in wanted]
    pinned = {key: before[key] for key in (*tags, *definitions) if before.get(key) or (key in tags and saved.init_from)}
    return pinned | ({} if saved.optimizer.transformer_lr else {"optimizer.transformer_lr": None})


def refuse_changes(run: Path, asked: RecipeConfig, saved: RecipeConfig, stretched: RecipeConfig) -> None:
    """`stretched` is the saved config at the new length. A span may be either's."""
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
    """Stretching twice rounds differently from stretching once."""
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return all(map(_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-12)
    return bool(first == second) or (first in (None, {}) and second in (None, {}))
