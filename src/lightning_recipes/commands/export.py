"""The `export` command."""

import os
from pathlib import Path
from typing import Any

import torch

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import absolute
from lightning_recipes.config.checks import warn_of_unused
from lightning_recipes.config.compose import Recipe
from lightning_recipes.config.overrides import Overrides, as_mapping, flatten, take_options
from lightning_recipes.engine.models import Model, ModelPath, open_model
from lightning_recipes.exporting.data import ModelData
from lightning_recipes.exporting.writing import ExportOptions, compare_scores, is_export, write_onnx, write_safetensors
from lightning_recipes.networks.onnx_files import is_onnx

# The exported file is checked and scored where onnxruntime runs.
_ON_ONE_CPU = {"trainer.accelerator": "cpu", "trainer.devices": 1, "trainer.num_nodes": 1, "trainer.precision": 32}


def export(
    checkpoint: ModelPath | None = None,
    overrides: Overrides = None,
    *,
    output: str | Path,
    recipe: Recipe | None = None,
    trust: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write the model as `.onnx`, with its normalisation inside, or its weights as `.safetensors`. Returns `output`.

    The options are `precision` (`fp32`, `fp16` or `int8`), `opset` and `calibration_images`. No ONNX file is written
    unless onnxruntime gives the outputs that PyTorch does. Where there is validation data, the file is scored beside
    the original. Only an earlier, unedited export is replaced, unless `overwrite`.
    """
    target = absolute(output)
    if target.suffix.lower() not in (".onnx", ".safetensors"):
        raise RecipeError(f"output={output} should name an .onnx or a .safetensors file.")
    outputs = Outputs([target], is_export, "an earlier export", overwrite)
    values = as_mapping(overrides) | options
    chosen = take_options(values, ExportOptions)
    model = open_model(checkpoint, recipe, values | _ON_ONE_CPU, trust)
    model.require_weights()
    if target.is_file() and not overwrite:
        _refuse_input(target, model)
    warn_of_unused("export", values, model.config, bool(model.checkpoint))
    if "trainer.precision" in values:
        say("The precision of the file is set by precision=fp16 or precision=int8.")
    with torch.random.fork_rng(devices=[]):
        data = ModelData(model, "data.root" in values, torch.device("cpu"))
        if is_onnx(target):
            write_onnx(model, data, outputs, chosen)
        else:
            write_safetensors(model, outputs, chosen)
        if is_onnx(target) or chosen.precision == "fp16":
            compare_scores(model, data, target, chosen)
    return target


def _refuse_input(target: Path, model: Model) -> None:
    """An earlier export may be the only copy of the weights that this model started from."""
    keys = {"checkpoint": model.checkpoint and model.checkpoint.path} | flatten(model.config.plain())
    for key, value in keys.items():
        if isinstance(value, str | Path) and os.path.isfile(value) and target.samefile(value):  # noqa: PTH113
            raise RecipeError(f"{target} is this model's {key}. Choose another output, or add overwrite=true.")
