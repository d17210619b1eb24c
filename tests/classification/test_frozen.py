import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from lightning_recipes import RecipeError, evaluate, load, train
from lightning_recipes.classification.probe import fit_linear
from support.classification import tiny, write_classes
from support.hub import write_model
from support.runs import assert_identical, weights


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / "cache"))
    write_model("model")


def fit(root, **more):
    settings = {"data.root": root, "model.name": "model", "data.workers": 0, "trainer.accelerator": "cpu"}
    return train("finetune_frozen", settings | {key.replace("__", "."): value for key, value in more.items()})


def test_cached_and_fresh_features_give_one_result(colours, capsys):
    first = fit(colours)
    assert "Features 48 computed, 0 from the cache" in capsys.readouterr().out
    second = fit(colours)
    assert "Features 0 computed, 48 from the cache" in capsys.readouterr().out
    assert_identical(weights(first), weights(second))
    assert first.metrics == second.metrics
    files = sorted((colours / "val").glob("*/*.png"))
    hits = [found.label == found.path.parent.name for found in load(first).predict(files)]
    assert np.mean(hits) == pytest.approx(first.metrics["val/top1"]) == evaluate(first).metrics["val/top1"]
    assert np.mean(hits) > 0.9


def test_only_what_is_new_is_computed(tmp_path, capsys):
    write_classes(tmp_path / "set/train", {"red": 8, "green": 8})
    write_classes(tmp_path / "set/val", {"red": 2, "green": 2}, seed=1)
    fit(tmp_path / "set")
    write_classes(tmp_path / "set/train", {"blue": 5}, seed=2)
    fit(tmp_path / "set")
    assert "Features 5 computed, 16 from the cache" in capsys.readouterr().out
    for change in ({"data__mean": [0.1] * 3}, {"data__image_size": 12}, {"model__args__hidden_act": "relu"}):
        fit(tmp_path / "set", **change)
        assert "Features 21 computed" in capsys.readouterr().out


def test_a_cache_that_cannot_be_written_costs_only_time(colours, tmp_path, capsys):
    first = fit(colours)
    shutil.rmtree(tmp_path / "cache/features")
    (tmp_path / "cache/features").write_text("a file in the way")
    assert fit(colours).metrics == first.metrics
    assert "Features are not cached" in capsys.readouterr().out


def test_a_changed_config_of_a_hub_folder_is_noticed(colours, capsys):
    fit(colours)
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"num_attention_heads": 4}))
    capsys.readouterr()
    fit(colours)
    assert "Features 48 computed" in capsys.readouterr().out


def test_the_run_is_a_start_and_a_teacher(colours):
    run = fit(colours)
    settings = tiny(colours, data__image_size=16, trainer__max_epochs=1)
    assert train("demo_classify", settings | {"teacher.checkpoint": run.dir}).result.status == "finished"
    del settings["model._target_"]
    further = train("finetune", settings | {"model.name": "model", "init_from": run.dir})
    assert further.result.start == pytest.approx(run.metrics, abs=1e-4)
    with pytest.raises(RecipeError, match="takes no teacher"):
        fit(colours, ema__decay=0.9)


def test_the_fit_is_the_logistic_regression_of_scikit_learn():
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    features = torch.randn(90, 5) + labels[:, None]
    weight, bias = fit_linear(features, labels, 3, penalty=0.01)
    scaled = (features - features.mean(0)) / features.var(0, correction=0).sum().sqrt()
    expected = LogisticRegression(C=1 / 0.02, tol=1e-8, max_iter=1000).fit(scaled, labels).predict_proba(scaled)
    np.testing.assert_allclose((features @ weight.T + bias).softmax(1), expected, atol=0.02)
