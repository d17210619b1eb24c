"""The `audit` command: look for wrong labels, near-duplicates and outliers, with no training run."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs, is_run
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.workers import loader_workers
from lightning_recipes.classification.audit import FOLDS, TABLES, Audit, describe_images, read_pooled
from lightning_recipes.classification.config import ClassificationConfig
from lightning_recipes.classification.facts import ClassificationFacts
from lightning_recipes.config.checks import warn_of_unused
from lightning_recipes.config.compose import Recipe
from lightning_recipes.config.overrides import Overrides, as_mapping
from lightning_recipes.data.formats.finding import is_pattern
from lightning_recipes.data.table import SampleTable
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.engine.models import Model, ModelPath, open_model
from lightning_recipes.engine.process import translate_errors
from lightning_recipes.reporting.audit import write_audit_page
from lightning_recipes.reporting.rendering import is_page
from lightning_recipes.schema.data import DataConfig

_DEFAULT_RECIPE = "finetune_frozen"


def audit(
    recipe: Recipe | None = None,
    overrides: Overrides = None,
    *,
    output: str | Path,
    checkpoint: ModelPath | None = None,
    trust: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write tables and a page of the likely wrong labels, near-duplicates and outliers in all splits. Returns `output`.

    The features are those of a recipe's pretrained network, by default `finetune_frozen`'s, or of `checkpoint`.
    The data is never changed, and a table that has been edited is replaced only with `overwrite`.
    """
    values, folder = as_mapping(overrides), absolute(output)
    model = open_model(checkpoint, recipe or (None if checkpoint else _DEFAULT_RECIPE), values, trust)
    if not isinstance(config := model.config, ClassificationConfig):
        raise RecipeError(f"audit is for classification, and the task here is {config.task}. Use `check`.")
    if not (model.checkpoint or config.model.pretrained or config.init_from):
        raise RecipeError(
            f"recipe={config.recipe} alone has random weights. Use recipe={_DEFAULT_RECIPE} or checkpoint=RUN."
        )
    warn_of_unused("audit", values, config, bool(model.checkpoint))
    if "data.skip_unreadable" in values and not config.data.skip_unreadable:
        warn("data.skip_unreadable=false has no effect on audit, which leaves out such images and says so.")
    _keep_out_of_data(folder, config.data)
    if is_run(folder):
        raise RecipeError(f"output={folder} is a run, whose report.html is never replaced. Use {folder / 'audit'}.")
    page = folder / "report.html"
    outputs = Outputs([*(folder / name for name in TABLES), page], _is_page_of_audit, "part of an audit", overwrite)

    data, device = read_pooled(config.data), choose_hardware(config.trainer).first_device
    # Building a network draws random weights, which must not move the caller's generator.
    with torch.random.fork_rng(devices=[]), translate_errors():
        network = _network(model, data)
        size = config.data.batch_size
        size = size if "data.batch_size" in values else min(size, 32 if device.type == "cpu" else 256)
        workers = loader_workers(config.data.workers, device.type)
        described = describe_images(data.images, network, model.spec, config.model.args, device, size, workers)
        found = Audit.of(data, described, device, config.data.folds or FOLDS, config.data.split_seed)

    with outputs.writing():
        found.write(folder)
        write_audit_page(found, page, model.spec.pixel_range)
    say("\n".join([*_summary(found), f"Wrote {folder}. Open {page.name} to see the pictures."]))
    return folder


def _is_page_of_audit(path: Path) -> bool:
    return is_page(path) and path.with_name(TABLES[0]).exists()


def _keep_out_of_data(folder: Path, data: DataConfig) -> None:
    """A new folder there would be read as a class, and a new labels.csv as the labels."""
    for roots in filter(None, (data.root, data.val_root, data.test_root)):
        for root in map(Path, roots.values() if isinstance(roots, dict) else [roots]):
            is_inside = root.is_dir() and folder.resolve().is_relative_to(root.resolve())
            if is_inside or ((root.is_file() or is_pattern(root)) and folder.resolve() == root.parent.resolve()):
                raise RecipeError(f"output={folder} would change the data in {root}. Choose a folder outside it.")


def _network(model: Model, data: SampleTable) -> nn.Module:
    task = model.task
    if model.checkpoint:
        is_frozen = isinstance(task.config, ClassificationConfig) and task.config.head.fit
        if not is_frozen and model.facts.split.trained.among(data.images).any():
            warn(
                "The run trained on some of these images, so its features may hide their wrong labels. "
                f"Those of recipe={_DEFAULT_RECIPE} cannot."
            )
        return model.network
    # The head is never used, but one that is loaded must fit its file.
    loads_head = task.config.init_from and not task.config.init_exclude
    facts = task.facts_without_data() if loads_head else ClassificationFacts(classes=data.in_order())
    return task.initial_network(model.spec, facts)


def _summary(found: Audit) -> Iterator[str]:
    data = found.data
    yield f"Labels   {len(found.disputed):,} of {len(data):,} differ from the suggestion"
    across, unlike = found.differ(data.split_names()).sum(), found.differ(data.label_names()).sum()
    details = f": {across:,} across splits, {unlike:,} with different labels"
    yield f"Copies   {(pairs := len(found.duplicates.first)):,} pair(s) of near-duplicates{details * bool(pairs)}"
    yield f"Outliers {len(found.outliers):,} image(s) far from all others"
