"""`load`, and the `predict` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, nearest
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.targets import accepts
from lightning_recipes.base.workers import loader_workers
from lightning_recipes.config.checks import warn_of_unused
from lightning_recipes.config.compose import Recipe
from lightning_recipes.config.overrides import Overrides, as_mapping, take_options
from lightning_recipes.core.task import Task
from lightning_recipes.core.writing import WriteJob
from lightning_recipes.data.formats.finding import is_pattern, names_shards, stored_files
from lightning_recipes.data.listing import FileList, list_images
from lightning_recipes.data.scanning import decode_all, warn_of_conversion
from lightning_recipes.data.table import ReadOptions
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.engine.models import ModelPath, open_model
from lightning_recipes.engine.process import translate_errors
from lightning_recipes.schema.data import DataConfig
from lightning_recipes.schema.recipe import PredictOptions
from lightning_recipes.schema.section import Section, fields


class _SkipOption(Section):
    skip_unreadable: bool | None = None


def load(
    checkpoint: ModelPath | None = None,
    overrides: Overrides = None,
    *,
    recipe: Recipe | None = None,
    trust: bool = False,
) -> Any:
    """Returns the task's `Predictor` on the CPU, in eval mode: the network with its preprocessing."""
    values = as_mapping(overrides)
    model = open_model(checkpoint, recipe, values, trust)
    warn_of_unused("load", values, model.config, bool(model.checkpoint))
    return model.predictor()


def predict(
    checkpoint: ModelPath | None = None,
    overrides: Overrides = None,
    *,
    input: str | Path,
    output: str | Path,
    recipe: Recipe | None = None,
    trust: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write the predictions for an image, for all under a folder in order of name, or for shards. Returns `output`.

    `options` are the task's own, and may also stand among the overrides. Only an earlier, unedited output is
    replaced, unless `overwrite`.
    """
    given, target = absolute(input), absolute(output)
    if not (given.exists() or is_pattern(given)):
        raise RecipeError(f"input={given} does not exist.")

    values = as_mapping(overrides) | options
    # Every task's `predict` takes it, also where its training does not.
    if "data.skip_unreadable" in values:
        values["skip_unreadable"] = values.pop("data.skip_unreadable")
    skip = take_options(values, _SkipOption).skip_unreadable
    model = open_model(checkpoint, recipe, values, trust, config_keys=_without_options)
    chosen = take_options(values, model.task.predict_options_type)
    warn_of_unused("predict", values, model.config, bool(model.checkpoint))
    data, device = model.config.data, choose_hardware(model.config.trainer).first_device
    # A CPU is fastest with a batch that fits its caches.
    size = data.batch_size if "data.batch_size" in values else min(data.batch_size, 32 if device.type == "cpu" else 256)
    job = WriteJob(overwrite, getattr(data, "skip_unreadable", False) if skip is None else skip, size, source=given)
    if listed := model.task.images_listed_in(given):
        job.label_file = given
    files = listed or _input_files(given, data, job)
    predictor = model.predictor().to(device)
    later_batches = (len(files) - 1) // (size if predictor.spec.size else 1)
    predictor.workers = min(loader_workers(data.workers, device.type), later_batches)
    warn_of_conversion(files, predictor.spec.pixel_range)
    with translate_errors():
        _write(predictor, files, target, chosen, job)
    if job.problems:
        warn(f"Left out {len(job.problems):,} image(s) that cannot be read:\n" + "\n".join(job.problems.values()))
    count = sum(path not in job.problems for path in files) if job.problems else len(files)
    say(f"Wrote {target} for {count:,} image(s).")
    return target


def _without_options(task: type[Task], values: Mapping[str, Any]) -> dict[str, Any]:
    keys = dict(values)
    take_options(keys, task.predict_options_type)
    for key in keys.keys() - fields(task.config_type):
        if "." not in key and (hint := nearest(key, fields(task.predict_options_type))):
            raise RecipeError(f"Unknown key {key}.{hint}")
    return keys


def _input_files(given: Path, data: DataConfig, job: WriteJob) -> FileList:
    """Only tasks that train on shards predict from them. Others would name their outputs after an archive's members."""
    if hasattr(data, "image_column"):
        problems: list[str] = []
        if stored := stored_files(given, ReadOptions.of(data, problems.append)):
            job.leave_out({given / str(number): problem for number, problem in enumerate(problems)})
            return stored
    elif names_shards(given):
        raise RecipeError(f"input={given} is a shard, and this task reads only image files.")
    if not (files := list_images(given) if given.is_dir() else FileList(given.parent, [given.name])):
        raise RecipeError(f"input={given} holds no images.")
    return files


def _write(predictor: Any, files: FileList, target: Path, options: PredictOptions, job: WriteJob) -> None:
    if accepts(predictor.write, "job"):
        predictor.write(files, target, options, job=job)
        return
    # The format of a user's own task is unknown, so only the cache can tell its files.
    outputs = Outputs([] if target.is_dir() else [target], None, "an earlier output of predict", job.overwrite)
    if job.skip_unreadable:
        failures = decode_all(files, "Reading")[0]
        job.leave_out({files[position]: problem for position, problem in failures.items()})
        files = files.subset(position for position in range(len(files)) if position not in failures)
        job.require_some(len(files))
    with outputs.writing():
        predictor.write(files, target, options)
