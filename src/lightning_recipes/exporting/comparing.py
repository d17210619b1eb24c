"""An exported file's scores beside those of the model that it came from."""

import copy
from pathlib import Path
from textwrap import indent
from typing import Any

from torch import nn

from lightning_recipes.base.console import format_score, say, text_table, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.engine.models import Model, open_model
from lightning_recipes.engine.process import quiet_lightning, translate_errors
from lightning_recipes.exporting.data import ModelData
from lightning_recipes.networks.onnx_files import is_onnx
from lightning_recipes.schema.tasks import own_tasks

_NOTABLE_LOSS = 0.02
_MANY_IMAGES = 5_000


def compare_scores(model: Model, data: ModelData, target: Path) -> None:
    """Prints both scores. The file is written already, so data that the command did not name cannot make it fail."""
    try:
        if model.config.task in own_tasks() and data.can_score:
            with quiet_lightning(), translate_errors():
                _compare(model, data.datamodule, target)
    except RecipeError as error:
        if data.is_named:
            raise
        warn(f"The file was not scored: {error}")


def _compare(model: Model, data: Any, target: Path) -> None:
    from lightning_recipes.engine.trainer import score  # Lightning is slow to import, and there may be no data.

    def scores(of: Model, network: nn.Module) -> dict[str, float]:
        module = of.task.module(network, of.spec, of.facts, training=False)
        return score(module, data, model.config, choose_hardware(model.config.trainer), "val")

    if (count := sum(map(len, data.scored_sets["val"]))) > _MANY_IMAGES:
        say(f"Scoring it on {count:,} images. trainer.limit_val_batches=N scores fewer, and 0 none.")
    before = scores(model, model.network)
    if is_onnx(target):
        exported = open_model(target, None, {}, trust=True)
        after = scores(exported, exported.network)
    else:
        after = scores(model, copy.deepcopy(model.network).half().float())
    names = [name for name in before if name in after and not name.endswith("/count")]
    rows = [[name, format_score(before[name]), format_score(after[name])] for name in names]
    say(indent(text_table([["", "original", target.name], *rows]), "  "))
    main = next((name for name in names if name.rpartition("/")[2] == model.config.monitor.rpartition("/")[2]), None)
    if main and model.task.direction(main) == "max" and after[main] < (1 - _NOTABLE_LOSS) * before[main]:
        warn(f"The file's {main} is well below the original's. A higher `precision` loses less.")
