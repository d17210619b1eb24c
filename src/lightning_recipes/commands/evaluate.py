"""The `evaluate` command."""

import json
from pathlib import Path

from lightning_recipes.base import ranks
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs, file_start
from lightning_recipes.base.paths import absolute
from lightning_recipes.config.checks import warn_of_unused
from lightning_recipes.config.compose import Recipe
from lightning_recipes.config.overrides import Overrides, as_mapping
from lightning_recipes.core.task import resolve_monitor
from lightning_recipes.engine.distributed.hardware import Hardware, choose_hardware
from lightning_recipes.engine.distributed.launch import on_every_rank
from lightning_recipes.engine.models import Model, ModelPath, open_model
from lightning_recipes.engine.process import quiet_lightning, translate_errors
from lightning_recipes.engine.run_folder.result import Result, versions
from lightning_recipes.engine.trainer import check_trainer, score


def evaluate(
    checkpoint: ModelPath | None = None,
    overrides: Overrides = None,
    *,
    recipe: Recipe | None = None,
    split: str = "val",
    output: str | Path | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> Result:
    """Score a checkpoint, a run's best, or a recipe with pretrained weights. `output` names a JSON file.

    Only an earlier, unedited file of scores is replaced, unless `overwrite`.
    """
    if split not in ("val", "test"):
        raise RecipeError(f"split={split} is not a split. Use val or test.")
    if output is not None and Path(output).suffix.lower() != ".json":
        raise RecipeError(f"output={output} should name a .json file.")
    targets = [] if output is None else [absolute(output)]
    outputs = Outputs(targets, _holds_scores, "a file of scores", overwrite)
    if overwrite and not targets:
        warn("overwrite has no effect without output=FILE.json.")
    values = as_mapping(overrides)
    model = open_model(checkpoint, recipe, values, trust, scoring=True)
    warn_of_unused("evaluate", values, model.config, bool(model.checkpoint))
    if not model.config.trainer.validates:
        raise RecipeError("trainer.limit_val_batches=0 leaves nothing to score.")
    hardware = choose_hardware(model.config.trainer)
    check_trainer(model.config.trainer, hardware)
    result = on_every_rank(hardware, _evaluate, model, hardware, split)
    say(result.table())
    for details in result.details.values():
        for note in details.get("notes", ()):
            say(note)
    if targets:
        ranks.run_on_rank_zero(lambda: _write(result, outputs))
    return result


def _write(result: Result, outputs: Outputs) -> None:
    with outputs.writing():
        result.write(outputs.targets[0])


def _holds_scores(path: Path) -> bool:
    return b'"format_version"' in file_start(path) and bool(Result.model_validate(json.loads(path.read_bytes())))


def _evaluate(model: Model, hardware: Hardware, split: str) -> Result:
    with quiet_lightning(), translate_errors():
        task, config = model.task, model.config
        data = ranks.run_on_rank_zero(lambda: task.data(model.spec, [split], model.saved_facts))
        facts = model.saved_facts or data.facts
        module = task.module(model.build_network(facts), model.spec, facts, training=False)
        weights = model.checkpoint.path if model.checkpoint else config.init_from or config.model.name
        say(f"Scoring {weights} on {data.summary()}")
        if labels := getattr(data, "labels_summary", None):
            say(f"Labels   {labels}")
        scores = score(module, data, config, hardware, split)
    details = {name: module.explain(records) for name, records in module.records.items()}
    if model.checkpoint and model.checkpoint.details:
        details["file"] = model.checkpoint.details
    return Result(
        task=config.task,
        recipe=config.recipe,
        status="finished",
        monitor=_monitor_among(scores, list(module.records), task.monitor_for(data)),
        step=model.step,
        best_step=model.step,
        weights=model.checkpoint.description.weights_variant if model.checkpoint else None,
        metrics=dict(scores),
        details=details,
        versions=versions(),
    )


def _monitor_among(scores: dict[str, float], sets: list[str], monitor: str) -> str:
    """The run's monitor as it is called here: the set may be another, and only one variant of the weights is scored."""
    metric = monitor.rpartition("/")[2]
    names = [resolve_monitor(f"val/{name}", sets) for name in (metric, metric.rpartition("_")[0])]
    return next((name for name in (monitor, *names) if name in scores), names[0])
