"""An exported file's scores beside those of the model that it came from."""

import copy
from pathlib import Path
from textwrap import indent

from torch import nn

from lightning_recipes.base.console import format_score, say, text_table, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.engine.distributed.hardware import choose_hardware
from lightning_recipes.engine.opened_model import OpenedModel
from lightning_recipes.engine.opening import Model, find_source
from lightning_recipes.engine.process import quiet_lightning, translate_errors
from lightning_recipes.networks.onnx_files import is_onnx
from lightning_recipes.schema.tasks import own_tasks

_NOTABLE_LOSS = 0.02
_MANY_IMAGES = 5_000


def compare_scores(opened: OpenedModel, target: Path) -> None:
    """The file is written already, so data that the command did not name cannot make it fail."""
    try:
        if opened.config.task in own_tasks() and opened.can_score:
            with quiet_lightning(), translate_errors():
                _compare(opened, target)
    except RecipeError as error:
        if opened.names_data:
            raise
        warn(f"The file was not scored: {error}")


def _compare(opened: OpenedModel, target: Path) -> None:
    assert opened.data is not None
    if (count := sum(map(len, opened.data.scored_sets["val"]))) > _MANY_IMAGES:
        say(f"Scoring it on {count:,} images. trainer.limit_val_batches=N scores fewer, and 0 none.")
    before = _scores(opened, opened.model, opened.network)
    if is_onnx(target):
        exported = Model(find_source(target, None, None, trust=True))
        after = _scores(opened, exported, exported.network(opened.facts))
    else:
        after = _scores(opened, opened.model, copy.deepcopy(opened.network).half().float())
    names = [name for name in before if name in after and not name.endswith("/count")]
    rows = [[name, format_score(before[name]), format_score(after[name])] for name in names]
    say(indent(text_table([["", "original", target.name], *rows]), "  "))
    main = next((name for name in names if name.rpartition("/")[2] == opened.config.monitor.rpartition("/")[2]), None)
    if main and opened.task.direction(main) == "max" and after[main] < (1 - _NOTABLE_LOSS) * before[main]:
        warn(f"The file's {main} is well below the original's. A higher `precision` loses less.")


def _scores(opened: OpenedModel, model: Model, network: nn.Module) -> dict[str, float]:
    from lightning_recipes.engine.trainer import score  # Lightning is slow to import, and there may be no data.

    assert opened.data is not None
    module = model.task.module(network, model.spec, model.facts or opened.facts, training=False)
    return score(module, opened.data, opened.config, choose_hardware(opened.config.trainer), "val")
