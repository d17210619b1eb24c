import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import ImageOps
from torchvision import transforms
from torchvision.transforms import v2

from lightning_recipes import Interrupted, RecipeError, evaluate, load, report, train
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule
from lightning_recipes.reid import ReidDataModule
from support.classification import plain_network, tiny, train_tiny
from support.loaders import samples
from support.runs import CARRY_ON, assert_identical, stop_at, weights

albumentations = pytest.importorskip("albumentations")
INVERT = {"invert": {"_target_": "PIL.ImageOps.invert"}}
PIPELINE = {
    "_target_": "albumentations.Compose",
    "transforms": [{"_target_": "albumentations.GaussNoise"}, {"_target_": "albumentations.RandomRotate90"}],
}


@pytest.mark.parametrize(
    "keys",
    [
        {"transform": ImageOps.invert},
        {"transform": lambda image: 255 - np.asarray(image)},
        {"transform": v2.RandomInvert(1)},
        {"transform": transforms.Compose([transforms.RandomInvert(1), transforms.ToTensor()])},
        {"transform": albumentations.InvertImg(p=1)},
        {"transform": albumentations.Compose([albumentations.InvertImg(p=1)]), "in_memory": True},
        {"augment": {"transforms": INVERT}},
        {"augment": {"transforms": {"_target_": "torchvision.transforms.v2.RandomInvert", "p": 1}}},
        {"augment": {"transforms": INVERT, "batched": True, "erasing": 1e-9}},
    ],
)
def test_each_kind_changes_the_training_crops_alone(keys, colours):
    assert samples(colours, **keys)["image"].equal(255 - samples(colours)["image"])
    assert samples(colours, "val", **keys)["image"].equal(samples(colours, "val")["image"])


def test_re_identification_takes_them_too():
    def first(**keys):
        data = ReidDataModule("demo:people", batch_size=4, image_size=16, workers=0, **keys)
        return next(iter(data.train_dataloader()))["image"]

    assert first(transform=ImageOps.invert).equal(255 - first())
    assert first(augment={"transforms": INVERT}, transform=ImageOps.invert).equal(first())


@pytest.mark.parametrize("transform", [v2.Resize((5, 9)), v2.GaussianNoise(), transforms.Grayscale()])
def test_a_result_is_brought_to_the_crops_shape(transform, colours):
    plain, changed = samples(colours)["image"], samples(colours, transform=transform)["image"]
    assert (changed.shape, changed.dtype, changed.equal(plain)) == (plain.shape, plain.dtype, False)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"transform": ImageOps.invert, "on_device": True, "augment": {"shift": 1}}, "transform runs on one image"),
        (
            {"transform": transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])},
            "leave normalising",
        ),
        ({"transform": lambda image: None}, "must return an image"),
        ({"transform": lambda image: 1 / 0}, "transform failed on an image of 224×224: division"),
        (
            {"augment": {"transforms": {"a": {"_target_": "albumentations.Blur", "blur": 3}}}},
            "augment.transforms.a.blur",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(keys, words, colours):
    with pytest.raises(RecipeError, match=words):
        ClassificationDataModule(colours, **keys)


def test_dali_refuses_them(colours):
    pytest.importorskip("nvidia.dali")
    with pytest.raises(RecipeError, match=r"augment\.transforms\.invert .* data\.backend=dali"):
        ClassificationDataModule(colours, backend="dali", augment={"transforms": INVERT})


def test_a_generator_that_no_seed_reaches_is_named(colours, capsys):
    own, before = random.Random(0), torch.get_rng_state()
    ClassificationDataModule(colours, transform=albumentations.GaussNoise(p=1))
    assert "generator" not in "".join(capsys.readouterr())
    ClassificationDataModule(colours, transform=lambda image: image.rotate(own.random() * 90))
    assert "transform draws from a generator of its own" in "".join(capsys.readouterr())
    assert torch.get_rng_state().equal(before)


def test_an_albumentations_run_resumes_bit_for_bit_with_two_workers(colours):
    keys = tiny(colours, "noisy_network", augment__transforms__mine=PIPELINE)
    whole = train("demo_classify", keys)
    with pytest.raises(Interrupted):
        train("demo_classify", keys | stop_at(3) | {"run_dir": "stopped", "data.workers": 2})
    assert_identical(weights(train(resume="stopped", overrides=CARRY_ON).dir), weights(whole.dir))
    assert not weights(train_tiny(colours, "noisy_network").dir)["network.0.weight"].equal(
        weights(whole.dir)["network.0.weight"]
    )


def test_only_the_report_needs_them_once_the_run_is_over(colours, tmp_path, monkeypatch):
    black = {"_target_": "torchvision.transforms.v2.ColorJitter", "brightness": [0, 0]}
    keys = {"model._target_": None, "model.name": "convnet", "augment.transforms.black": black}
    run = train_tiny(colours, **keys)
    page = report(run.dir).read_text().partition("Training samples")[2].partition("<h2>")[0]
    assert len({source.partition('"')[0] for source in page.split("base64,")[1:]}) == 1
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / "stranger"))
    assert load(run.dir).classes == ["blue", "green", "red"]
    assert evaluate(run.dir).metrics["val/top1"] == run.metrics["val/top1"]


def test_a_datamodule_builds_a_strangers_transforms_only_with_trust(colours, tmp_path, monkeypatch):
    data = ClassificationDataModule(colours, augment={"transforms": INVERT}, batch_size=8, image_size=12, workers=0)
    trainer = pl.Trainer(max_steps=1, limit_val_batches=0, logger=False, enable_checkpointing=False)
    trainer.fit(ClassificationModule(plain_network(3), spec=data.spec), data)
    trainer.save_checkpoint("own.ckpt")
    assert ClassificationDataModule.load_from_checkpoint("own.ckpt").augment == data.augment
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / "stranger"))
    with pytest.raises(RecipeError, match="asks to run code"):
        ClassificationDataModule.load_from_checkpoint("own.ckpt")
    assert ClassificationDataModule.load_from_checkpoint("own.ckpt", trust=True).augment == data.augment
