import pytest
import timm
import torch

from lightning_recipes import RecipeError, evaluate
from lightning_recipes.engine.trainer import SyncBatchNorm
from support.classification import plain_network, train_tiny, write_classes
from support.runs import assert_identical, logged, on_ranks, weights
from support.scenarios import train_and_score


@pytest.mark.parametrize("count", [2, 3])
def test_several_ranks_train_and_score_as_one_does(count, colours, tmp_path):
    alone = train_tiny(colours, trainer__gradient_clip_val=0.5)
    write_classes(tmp_path / "few", {"red": 1})
    results = on_ranks(count, train_and_score, colours, alone.dir, tmp_path / "few")

    torch.testing.assert_close(weights(results["plain"]), weights(alone), rtol=1e-4, atol=1e-6)
    for together, single in zip(logged(results["plain"]), logged(alone), strict=True):
        assert together == pytest.approx(single, abs=1e-4)
    assert results["scores"]["val/count"] == results["plain"].metrics["val/count"] == 101
    assert results["scores"] == pytest.approx(alone.metrics, abs=1e-6)
    # All ranks but one have no image at all.
    assert results["few"]["val/count"] == 1
    assert results["few"] == pytest.approx(evaluate(alone.dir, {"data.root": tmp_path / "few"}).metrics)
    assert_identical(weights(results["resumed"]), weights(results["unbroken"]))


@pytest.mark.slow
def test_one_ranks_bad_image_is_the_jobs_one_error(tmp_path, capfd):
    write_classes(tmp_path / "train", {"a": 6, "b": 6})
    (tmp_path / "train/b/003.png").write_bytes(b"not a picture")
    with pytest.raises(RecipeError, match=r"^Cannot read .*b/003\.png"):
        train_tiny(tmp_path, trainer__devices=2, trainer__limit_val_batches=0, run_dir="run")
    assert "Traceback" not in capfd.readouterr().err
    assert '"status": "failed"' in (tmp_path / "run/result.json").read_text()


def test_a_class_from_a_notebook_is_refused_on_several_devices_with_the_way_out(colours, monkeypatch):
    monkeypatch.setattr("__main__.Network", plain_network, raising=False)
    with pytest.raises(RecipeError, match=r"Move it to a module, or set trainer\.devices=1"):
        train_tiny(colours, trainer__devices=2, **{"model._target_": "__main__.Network"})


def test_synchronised_batch_norm_keeps_timms_activations():
    network, images = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    expected = network(images)
    converted = SyncBatchNorm().apply(network).eval()
    assert any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in converted.modules())
    torch.testing.assert_close(converted(images), expected)
