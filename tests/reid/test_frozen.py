import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image
from torch import nn

from lightning_recipes import RecipeError, evaluate, export, load, predict, train
from lightning_recipes.reid.whitening import Whitening, held_out_scores
from support.hub import write_model
from support.runs import assert_identical, on_ranks, weights


def colour_means():
    gains = nn.Conv2d(3, 3, 1, groups=3, bias=False)
    nn.init.ones_(gains.weight)
    return nn.Sequential(gains, nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten())


@pytest.fixture(scope="module")
def animals(tmp_path_factory):
    """Identities differ a little in colour, and their photos differ much in brightness."""
    root, generator = tmp_path_factory.mktemp("animals"), np.random.default_rng(0)
    for identity in range(30):
        (folder := root / f"animal {identity}").mkdir()
        colours = generator.normal(128, 10, (2, 1, 3))
        for shot in range(5):
            pixels = colours + generator.uniform(-70, 70) + generator.normal(0, 2, (2, 1, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8).repeat(4, 0).repeat(8, 1)).save(folder / f"{shot}.png")
    return root


@pytest.fixture(scope="module")
def keys(animals):
    keys = {"model._target_": f"{__name__}.colour_means", "data.root": animals, "data.image_size": 8}
    return keys | {"data.val_fraction": 0.3, "data.workers": 0, "trainer.accelerator": "cpu"}


def test_the_layer_is_the_inverse_root_of_the_covariance_within_identities():
    features, identities = torch.randn(60, 5) * torch.arange(1, 6) + 3, torch.arange(60) % 7
    residuals = np.concatenate([(part := features[identities == each].numpy()) - part.mean(0) for each in range(7)])
    within = np.cov(residuals.T)
    expected = scipy.linalg.inv(scipy.linalg.sqrtm(within / (np.trace(within) / 5) + 0.3 * np.eye(5)))
    weight, bias = Whitening(features, identities).layer(0.3)
    np.testing.assert_allclose(weight, expected, atol=1e-5)
    torch.testing.assert_close(weight @ features.mean(0) + bias, torch.zeros(5), atol=1e-5, rtol=0)


def test_no_whitening_wins_where_it_would_do_harm_and_few_identities_choose_nothing():
    identities = torch.arange(40) % 10
    # Only their direction tells these identities apart, so a move of the origin can only mix them.
    angles, lengths = identities * 0.1, torch.rand(40) * 9 + 1
    features = torch.stack([angles.cos(), angles.sin()], 1) * lengths[:, None]
    scores = held_out_scores(features, identities, torch.arange(40))
    assert scores.pop(None) == 1 > max(scores.values())
    assert held_out_scores(features, identities % 3, torch.arange(40)) == {}
    assert held_out_scores(features, torch.arange(40), torch.arange(40)) == {}


@pytest.mark.parametrize("flip", [False, True])
def test_a_run_beats_its_backbone_and_the_second_computes_nothing(flip, keys, animals, capsys):
    keys = keys | {"scoring.flip": flip}
    run = train("reid_frozen", keys)
    plain = train("reid_frozen", keys | {"model.whiten": False, "model.neck": False})
    assert run.metrics["val/map"] > plain.metrics["val/map"] + 0.1
    predict(run.dir, input=animals, gallery=animals, false_accept=0.1, output="matches.csv")
    assert "going by 30 of the gallery's own identities" in capsys.readouterr().out
    assert train("reid_frozen", keys).metrics == run.metrics
    assert "Features 0 computed" in capsys.readouterr().out
    weights_file = export(run.dir, output="model.safetensors")
    again = evaluate(recipe="reid_frozen", overrides=keys | {"init_from": weights_file})
    assert again.metrics["val/map"] == pytest.approx(run.metrics["val/map"])
    exported = export(run.dir, output="model.onnx")
    assert evaluate(exported).metrics["val/map"] == pytest.approx(run.metrics["val/map"], abs=1e-3)


def test_the_recipe_alone_and_a_run_work_on_a_hub_model(keys, animals, tmp_path):
    write_model(tmp_path / "dinov2", "dinov2")
    hub = {"model.name": str(tmp_path / "dinov2"), "data.image_size": 32}
    predict(recipe="reid_frozen", overrides=hub, input=animals, output="gallery")
    assert len(np.load("gallery/embeddings.npy")) == 150
    run = train("reid_frozen", {key: value for key, value in keys.items() if key != "model._target_"} | hub)
    assert_identical(
        *(each.network.backbone.state_dict() for each in (load(run.dir), load(None, hub, recipe="reid_frozen")))
    )


def test_what_would_stay_random_or_untrained_is_refused(keys):
    with pytest.raises(RecipeError, match="it would be random"):
        train("reid_frozen", keys | {"model.features": 4})
    with pytest.raises(RecipeError, match=r"takes no loss\.triplet_weight"):
        train("reid_frozen", keys | {"loss.triplet_weight": 1, "data.images_per_identity": 2})


@pytest.mark.slow
def test_two_ranks_fit_the_same_layer(keys):
    keys = keys | {"model._target_": "torch.nn.AdaptiveAvgPool2d", "model.args.output_size": 1, "report": False}
    alone, shared = train("reid_frozen", keys), on_ranks(2, train, "reid_frozen", keys | {"trainer.devices": 2})
    torch.testing.assert_close(weights(shared.dir), weights(alone.dir))
