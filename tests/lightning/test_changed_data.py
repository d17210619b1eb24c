"""Telling images apart by content, and noticing under the user's Trainer that they have changed."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning.demos.boring_classes import BoringModel

from lightning_recipes import evaluate, export
from lightning_recipes.classification import ClassificationDataModule
from lightning_recipes.data.listing import list_images
from lightning_recipes.data.scanning import content_hashes, split_keys
from support.tasks import CASES, own_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_blank_middles(root, suffix, numbers):
    """Uncompressed files of one size, which differ only in their first row."""
    for number in numbers:
        pixels = np.full((96, 96, 3), 255, np.uint8)
        pixels[0] = np.random.default_rng(number).integers(256, size=(96, 3))
        (root / f"c{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / f"c{number % 2}/{number}.{suffix}")
    return root


@pytest.mark.parametrize("suffix", ["bmp", "tif", "ppm"])
def test_images_with_one_middle_are_dealt_evenly_and_their_copies_stay_together(suffix, tmp_path):
    root = write_blank_middles(tmp_path / "data", suffix, range(60))
    assert len(set(content_hashes(list_images(root), version=1))) == 1
    folds = [ClassificationDataModule(root, folds=3, fold=fold, group_by=False) for fold in range(3)]
    assert [len(data.scored_sets["val"][0]) for data in folds] == [20, 20, 20]
    assert len({data.facts.source_fingerprint for data in folds}) == 1

    trained, files = folds[0].facts.split.trained, list_images(root)
    assert {files[index] for index in np.flatnonzero(trained.among(files))} == set(folds[0].train_set.files)
    shutil.copy(root / f"c0/0.{suffix}", root / f"c0/copy.{suffix}")
    keys = dict(zip(list_images(root), split_keys(list_images(root)), strict=True))
    assert len(set(keys.values())) == 60
    assert keys[root / f"c0/0.{suffix}"] == keys[root / f"c0/copy.{suffix}"]


def test_images_that_the_released_hash_told_apart_are_cut_by_it(tmp_path):
    for number in range(4):  # The last is a copy of the first.
        pixels = np.random.default_rng(number % 3).integers(256, size=(96, 96, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{number}.bmp")
    files = list_images(tmp_path)
    assert (split_keys(files) == content_hashes(files, version=1)).all()
    assert (split_keys(files) != content_hashes(files)).all()


@pytest.mark.slow
def test_an_export_knows_its_held_out_images_in_another_place(tmp_path):
    run = CASES[0].train(write_blank_middles(tmp_path / "data", "bmp", range(30)), data__group_by=False)
    file = export(run, output=tmp_path / "model.onnx")
    assert evaluate(file, {"data.root": shutil.copytree("data", "moved")}).metrics["val/count"] == 6


class Foreign(BoringModel):
    def step(self, batch):
        return self.layer.weight.sum()


@pytest.mark.parametrize("is_ours", [True, False])
def test_ckpt_path_notices_other_data(case, is_ours, root, capsys):
    def resumed(data):
        capsys.readouterr()
        own_trainer(max_epochs=1).fit(case.module() if is_ours else Foreign(), data, ckpt_path="own.ckpt")
        return capsys.readouterr().out

    photos = shutil.copytree(root, "photos")
    (trainer := own_trainer(max_epochs=1)).fit(case.module() if is_ours else Foreign(), case.data(photos))
    trainer.save_checkpoint("own.ckpt")
    assert "Warning" not in resumed(case.data(root))
    shutil.copy("photos/train/c0/0.bmp", "photos/val/c0/seen.bmp")
    said = resumed(case.data(photos))
    assert "validation data is not what" in said
    assert "trained on 1 of the 10 val images" in said
    shutil.copy("photos/train/c1/0.bmp", "photos/train/c0/0.bmp")
    assert "training data is not what" in resumed(case.data(photos))


def test_the_saved_split_keeps_a_checkpoints_held_out_images_out(root, capsys):
    case = CASES[0]
    (trainer := own_trainer(max_epochs=1)).fit(case.module(), first := case.data(root / "train", group_by=False))
    trainer.save_checkpoint("own.ckpt")
    other = case.data(root / "train", split_seed=1, group_by=False)
    own_trainer().validate(case.module(), other, ckpt_path="own.ckpt", verbose=False)
    assert "The run trained on" in capsys.readouterr().out

    saved = torch.load("own.ckpt", weights_only=True)["lightning_recipes"]["facts"]["split"]
    grown = shutil.copytree(root / "train", "grown")
    shutil.copy(root / "val/c0/0.bmp", "grown/c0/new.bmp")
    again = case.data(grown, saved_split=saved, group_by=False)
    assert again.scored_sets["val"][0].files.joined_names() == first.scored_sets["val"][0].files.joined_names()
