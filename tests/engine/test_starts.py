"""Runs that begin with trained weights."""

import pytest
import pytorch_lightning as pl
import timm
import torch
import torchvision

from lightning_recipes import Interrupted, RecipeError, evaluate, load, train
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.networks.layers import depths_below_output
from support import reid, super_resolution
from support.classification import tiny, train_tiny, write_classes
from support.hub import write_model
from support.runs import assert_identical, checkpoint, stop_at, weights


@pytest.fixture(scope="module")
def origin(colours, tmp_path_factory):
    return train_tiny(colours, "noisy_network", trainer__max_epochs=8, run_dir=tmp_path_factory.mktemp("runs") / "a")


def test_the_start_is_scored_and_kept_when_training_wrecks_it(colours, origin, capsys):
    wreck = {"optimizer.maximize": True, "optimizer.lr": 1.0}
    run = train("demo_classify", tiny(colours, "noisy_network", init_from=origin.dir) | wreck)
    assert run.result.start == run.metrics == origin.metrics
    assert run.result.best_step == 0
    assert_identical(load(run).state_dict(), load(origin).state_dict())
    assert "Training ended below its start" in capsys.readouterr().out
    last = train(
        "demo_classify", tiny(colours, "noisy_network", init_from=origin.dir, checkpointing__best="last") | wreck
    )
    assert (last.result.best_step, last.result.start) == (8, origin.metrics)
    assert "is near chance" in capsys.readouterr().out


@pytest.mark.parametrize("step", [0, 2])
def test_a_resume_keeps_the_start(colours, origin, step):
    settings = tiny(colours, "noisy_network", init_from=origin.dir)
    whole = train("demo_classify", settings)
    crash = {"callbacks.stop._target_": f"{__name__}.Crash"}
    with pytest.raises((Interrupted, ZeroDivisionError)):
        train("demo_classify", settings | {"run_dir": "run"} | (stop_at(step) if step else crash))
    resumed = train(resume="run", overrides={"callbacks": None})
    assert_identical(weights(resumed), weights(whole))
    assert (resumed.result.start, resumed.result.best_step) == (origin.metrics, whole.result.best_step)


class Crash(pl.Callback):
    def on_train_batch_start(self, *arguments):
        raise ZeroDivisionError


def test_super_resolution_scores_its_start_and_freezes(tmp_path):
    super_resolution.write_photos(tmp_path / "photos", 12)
    first = super_resolution.train_tiny(tmp_path / "photos")
    second = super_resolution.train_tiny(tmp_path / "photos", init_from=first.dir, model__freeze=["body"])
    assert second.result.start == first.metrics
    before, after = weights(first, "best"), weights(second)
    assert {key.split(".")[1] for key in before if not torch.equal(before[key], after[key])} == {"head", "tail"}


@pytest.mark.parametrize(("layers", "moving"), [([0, 1], {"6"}), (True, {"6"}), ("0", {"1", "6"})])
def test_frozen_layers_do_not_move(colours, origin, layers, moving):
    before = weights(origin, "best")
    after = weights(train_tiny(colours, "noisy_network", init_from=origin.dir, model__freeze=layers))
    assert {key.split(".")[1] for key in before if not torch.equal(before[key], after[key])} == moving


def test_freezing_a_backbone_and_a_layer_that_is_not_there(tmp_path):
    reid.write_market(tmp_path / "people")
    first = reid.train_tiny(tmp_path / "people")
    second = reid.train_tiny(
        tmp_path / "people", init_from=first.dir, model__freeze="backbone", optimizer__layer_decay=0.5
    )
    before, after = weights(first, "best"), weights(second)
    assert {key for key in before if not torch.equal(before[key], after[key])} == {"network.project.weight"}
    with pytest.raises(RecipeError, match=r"trunk matches no layer.*backbone"):
        reid.train_tiny(tmp_path / "people", model__freeze="trunk")


def test_freezing_all_of_an_embedder_leaves_its_new_layers_to_train(tmp_path):
    first = reid.train_tiny(root := reid.write_market(tmp_path / "people"), model__neck=True)
    second = reid.train_tiny(root, init_from=first.dir, model__neck=True, model__freeze=True)
    before, after = weights(first, "best"), weights(second)
    assert {key.split(".")[1] for key in before if not torch.equal(before[key], after[key])} == {"project", "neck"}


@pytest.mark.parametrize(
    ("name", "depths"),
    [
        ("vit_b_16", {"conv_proj.weight": 13, "encoder.layers.encoder_layer_11.ln_1.weight": 1}),
        ("densenet121", {"features.denseblock4.denselayer1.conv1.weight": 2, "classifier.weight": 0}),
        ("inception_v3", {"Mixed_7c.branch1x1.conv.weight": 1, "fc.weight": 0}),
    ],
)
def test_layer_decay_finds_blocks_that_have_names(name, depths):
    with torch.device("meta"):
        network = torchvision.models.get_model(name, **({"init_weights": False} if name == "inception_v3" else {}))
    found = depths_below_output(network)
    assert {key: found[network.get_parameter(key)] for key in depths} == depths


def test_a_start_with_another_network_is_refused_with_the_name_of_its_own(colours):
    settings = {key: value for key, value in tiny(colours).items() if key != "model._target_"}
    first = train("demo_classify", settings | {"model.name": "convnet", "trainer.max_epochs": 1})
    with pytest.raises(RecipeError, match=r"That run has model\.name=convnet"):
        train("finetune", settings | {"init_from": first.dir})


def test_a_probe_fits_only_the_classes_that_are_new(tmp_path):
    write_classes(tmp_path / "photos", {"red": 30, "green": 30})
    first = train_tiny(tmp_path / "photos", trainer__max_epochs=8)
    write_classes(tmp_path / "photos", {"blue": 30})
    second = train_tiny(tmp_path / "photos", init_from=first.dir, optimizer__lr=0, head__probe=True)
    old, new = load(first), load(second)
    assert_identical({key: rows[:2] for key, rows in new.network[4].state_dict().items()}, old.network[4].state_dict())
    assert {found.label for found in new.predict(sorted((tmp_path / "photos/blue").iterdir()))} == {"blue"}


def test_layer_decay_is_that_of_timm():
    network = timm.create_model("test_vit", num_classes=3)
    groups = timm.optim.param_groups_layer_decay(network, layer_decay=0.5)
    theirs = {p: group["lr_scale"] for group in groups for p in group["params"]}
    theirs |= dict.fromkeys(network.norm.parameters(), 1.0)  # timm counts the last norm with the last block.
    module = ClassificationModule(network, spec={"size": (160, 160)}, optimizer={"layer_decay": 0.5})
    assert {p: group["lr_scale"] for group in module.parameter_groups() for p in group["params"]} == theirs


def test_a_transformer_gets_its_own_rate_unless_one_is_given(colours):
    write_model("model")
    settings = tiny(colours, data__image_size=16, trainer__max_epochs=1, schedule="constant", model__name="model")
    del settings["model._target_"]
    for more, rate in (({}, 1e-5), ({"optimizer.lr": 1e-3}, 1e-3)):
        assert checkpoint(train("finetune", settings | more))["optimizer_states"][0]["param_groups"][0]["lr"] == rate


def test_more_classes_keep_the_old_rows_and_the_old_training_images_out_of_validation(tmp_path):
    write_classes(tmp_path / "photos", {"red": 30, "green": 30})
    first = train_tiny(tmp_path / "photos")
    write_classes(tmp_path / "photos", {"blue": 30})
    second = train_tiny(tmp_path / "photos", init_from=first.dir, optimizer__lr=0, data__split_seed=5)
    old, new = load(first), load(second)
    assert new.classes == ["green", "red", "blue"]
    assert torch.equal(new.network[4].weight[:2], old.network[4].weight)
    assert evaluate(second).metrics["val/count"] > first.metrics["val/count"]

    def files(run, split):
        saved = checkpoint(run)["lightning_recipes"]["facts"]["split"]
        data = ClassificationDataModule(tmp_path / "photos", saved_split=SavedSplit(**saved))
        found = data.scored_sets[split][0].files
        return {found.where(number) for number in range(len(found))}

    assert {file for file in files(second, "val") if "blue" not in file} == files(first, "val")
