import csv
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_recipes import RecipeError, evaluate, load, predict
from support.classification import train_tiny


def test_predict_writes_one_row_per_input_in_order_and_agrees_with_validation(colours):
    run = train_tiny(colours, "noisy_network")
    with predict(run.dir, input=colours / "val", output="out/labels.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "label", "score"]
    assert [row[0] for row in rows] == sorted(map(str, colours.glob("val/*/*.png")))
    assert np.mean([f"/{label}/" in path for path, label, _ in rows]) == pytest.approx(run.metrics["val/top1"])


def test_predict_reads_its_checkpoint_once(colours):
    run = train_tiny(colours)
    with mock.patch("torch.load", wraps=torch.load) as reading:
        predict(run.dir, input=colours / "val", output="labels.csv", top_k=2)
    assert reading.call_count == 1


def test_a_loaded_model_needs_no_data_and_takes_any_kind_of_image(colours, tmp_path):
    shutil.copytree(colours, "data")
    shutil.copy(train_tiny("data").dir / "checkpoints/best.ckpt", "epoch=9.ckpt")
    shutil.rmtree("data")
    path = colours / "val/red/000.png"
    pixels = np.array(Image.open(path))
    first, *others = load("epoch=9.ckpt").predict([path, str(path), Image.open(path), pixels, pixels / 255])
    assert first.path == path
    assert [(other.label, other.score) for other in others] == [(first.label, pytest.approx(first.score))] * 4


def test_evaluate_never_falls_back_to_other_data_or_random_weights(colours):
    run = train_tiny(colours, data__val_root=colours / "val")
    with pytest.raises(RecipeError, match="no test"):
        evaluate(run.dir, split="test")
    assert evaluate(run.dir, {"data.test_root": colours / "train"}, split="test").metrics["test/count"] == 48
    assert evaluate(run.dir, {"data.root": colours / "train"}).metrics["val/count"] == 48
    with pytest.raises(RecipeError, match="random weights"):
        evaluate(recipe="demo_classify", overrides={"data.root": colours})
