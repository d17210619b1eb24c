"""The contract that every recipe keeps."""

import math
import re
from importlib import import_module

import pytest
import torch

from lightning_recipes import evaluate, list_recipes, load, load_recipe, train
from lightning_recipes.classification.task import Classification
from support import brightness, classification
from support.runs import REPOSITORY, checkpoint

SHORT = {"trainer.max_steps": 2, "trainer.accelerator": "cpu", "trainer.precision": 32, "data.workers": 0}


def keeps_the_contract(recipe, overrides, image):
    run = train(load_recipe(recipe, SHORT | overrides))
    result = run.result
    assert (result.status, result.step) == ("finished", 2)
    assert math.isfinite(result.metrics[result.monitor])
    for name in ("config.yaml", "metrics.csv", "train.log", "checkpoints/best.ckpt"):
        assert (run.dir / name).stat().st_size > 0
    assert checkpoint(run)["global_step"] == 2
    assert evaluate(run.dir).metrics[result.monitor] == pytest.approx(result.metrics[result.monitor], abs=1e-5)
    model = load(run.dir)
    assert isinstance(model, torch.nn.Module)
    assert len(model.predict([image, image])) == 2


@pytest.mark.parametrize("name", list_recipes())
def test_recipe_composes_trains_loads_and_predicts(name, tmp_path):
    config = load_recipe(name)
    keeps_the_contract(name, *import_module(f"support.{config.task}").small(config, tmp_path / "data"))


@pytest.mark.parametrize("name", list_recipes())
def test_its_header_says_how_it_was_proved(name):
    assert re.search(r"^# Proof: +(trained|step by step|none)", (REPOSITORY / f"recipes/{name}.yaml").read_text(), re.M)


def test_deit_s_has_its_published_size():
    task = Classification(load_recipe("imagenet_deit"))
    with torch.device("meta"):
        network = task.architecture.build(1000, task.initial_spec(), pretrained=False)
    assert sum(weight.numel() for weight in network.parameters()) == 22_050_664


def test_a_task_from_outside_needs_no_edit_to_the_runner(tmp_path):
    (tmp_path / "brightness.yaml").write_text(brightness.RECIPE)
    _, image = classification.small(None, tmp_path / "data")
    keeps_the_contract("brightness.yaml", {"data.root": tmp_path / "data", "data.batch_size": 4}, image)
