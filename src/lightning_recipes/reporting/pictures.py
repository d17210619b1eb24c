"""Having a task draw its pictures of a run's best weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.text import read_json, to_json, write_text
from lightning_recipes.config.files import read_yaml
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.pictures import Picture
from lightning_recipes.core.scoring import Records
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.engine.models import open_model
from lightning_recipes.engine.trainer import score


class _Kept(BaseModel):
    """pictures.json. It lets a report be rebuilt where the data is not, and is made again if it does not parse."""

    step: int | None
    pictures: list[Picture]


def kept_pictures(run: Path, step: int | None) -> list[Picture] | None:
    """The pictures of the weights of that step, if the run holds them."""
    path = run / "pictures.json"
    try:
        kept = _Kept.model_validate(read_json(path)) if path.is_file() else None
    except (RecipeError, ValueError):
        return None
    return kept.pictures if kept and kept.step == step else None


def draw_pictures(
    run: Path, data: TaskDataModule | None = None, records: dict[str, Records] | None = None, *, trust: bool = False
) -> list[Picture]:
    """A run that has just ended passes its data and its best validation's records, and nothing is scored again."""
    with torch.random.fork_rng(devices=[]):
        model = open_model(
            run, None, {"trainer.devices": 1} | _data_paths(run), trust, scoring=True, augmenting=data is None
        )
        assert model.checkpoint is not None
        is_run = (run / "config.yaml").is_file()
        if not (is_run or model.config.data.root):
            raise RecipeError("its checkpoint does not name the data, which only our DataModules do.")
        splits = ["train", "val"] if model.checkpoint.description.metrics or not is_run else ["train"]
        data = data or model.task.data(model.spec, splits, model.facts)
        module = model.task.module(model.network, model.spec, model.facts, training=False)
        if records is not None:
            module.records, module.weights_variant = records, model.checkpoint.description.weights_variant
        elif "val" in splits:
            score(module, data, model.config, choose_hardware(model.config.trainer), "val")
        model.task.open_start = model.start
        with torch.no_grad():
            pictures = model.task.pictures(module.cpu().eval(), data)
    with suppress(RecipeError):  # A run that is read-only can still have its page written elsewhere.
        write_text(run / "pictures.json", to_json(_Kept(step=model.step, pictures=pictures).model_dump()))
    return pictures


def _data_paths(run: Path) -> dict[str, Any]:
    """The data may have moved since `best.ckpt` was saved, and config.yaml follows it."""
    data = read_yaml(run / "config.yaml").get("data", {}) if (run / "config.yaml").is_file() else {}
    return {f"data.{key}": data[key] for key in ("root", "val_root", "test_root", "preview_root") if key in data}
