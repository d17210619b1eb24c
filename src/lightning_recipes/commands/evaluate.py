"""The `evaluate` command."""

import json
from pathlib import Path
from typing import Any

from lightning_recipes.base import ranks
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs, csv_header, file_start
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import format_cell, write_csv
from lightning_recipes.config.checks import warn_of_unused
from lightning_recipes.config.compose import Recipe
from lightning_recipes.config.overrides import Overrides, as_mapping
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.task import resolve_monitor
from lightning_recipes.data.sampling import Samples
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
    predictions: str | Path | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> Result:
    """Score a checkpoint, a run's best, or a recipe with pretrained weights. `output` names a JSON file.

    `predictions` names a CSV file, which gets a row for each image. Only an earlier, unedited file of either kind is
    replaced, unless `overwrite`.
    """
    if split not in ("val", "test"):
        raise RecipeError(f"split={split} is not a split. Use val or test.")
    scores = Outputs(_targets("output", output, ".json"), _holds_scores, "a file of scores", overwrite)
    table = Outputs(_targets("predictions", predictions, ".csv"), _holds_rows, "a table of predictions", overwrite)
    if overwrite and not (scores.targets or table.targets):
        warn("overwrite has no effect without output=FILE.json or predictions=FILE.csv.")
    values = as_mapping(overrides)
    model = open_model(checkpoint, recipe, values, trust, scoring=True)
    warn_of_unused("evaluate", values, model.config, bool(model.checkpoint))
    if not model.config.trainer.validates:
        raise RecipeError("trainer.limit_val_batches=0 leaves nothing to score.")
    hardware = choose_hardware(model.config.trainer)
    check_trainer(model.config.trainer, hardware)
    result = on_every_rank(hardware, _evaluate, model, hardware, split, table)
    say(result.table())
    for details in result.details.values():
        for note in details.get("notes", ()):
            say(note)
    if scores.targets:
        ranks.run_on_rank_zero(lambda: _write(result, scores))
    return result


def _targets(key: str, path: str | Path | None, suffix: str) -> list[Path]:
    if path is not None and Path(path).suffix.lower() != suffix:
        raise RecipeError(f"{key}={path} should name a {suffix} file.")
    return [] if path is None else [absolute(path)]


def _write(result: Result, outputs: Outputs) -> None:
    with outputs.writing():
        result.write(outputs.targets[0])


def _holds_scores(path: Path) -> bool:
    return b'"format_version"' in file_start(path) and bool(Result.model_validate(json.loads(path.read_bytes())))


def _write_rows(module: TaskModule, sets: list[Samples], outputs: Outputs) -> None:
    rows: list[dict[str, Any]] = []
    for samples in sets:
        if samples.name not in module.records:
            raise RecipeError("predictions needs the records of `measure`, and this module's validation keeps none.")
        columns = module.prediction_columns(module.records[samples.name], samples)
        rows += (dict(zip(columns, row, strict=True), set=samples.name) for row in zip(*columns.values(), strict=True))
    header = [*dict.fromkeys(name for row in rows for name in row if name != "set"), "set"]
    with outputs.writing():
        write_csv(outputs.targets[0], header, ([format_cell(row.get(name)) for name in header] for row in rows))
    say(f"Wrote {outputs.targets[0]} with {len(rows):,} row(s).")


def _holds_rows(path: Path) -> bool:
    header = csv_header(path)
    return header[0] in ("path", "index") and header[-1] == "set" and header[1:-1] not in ([], ["label"])


def _evaluate(model: Model, hardware: Hardware, split: str, table: Outputs) -> Result:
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
    if table.targets:
        ranks.run_on_rank_zero(lambda: _write_rows(module, data.scored_sets[split], table))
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
