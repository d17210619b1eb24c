import numpy as np
import pytest
import torch
from torchvision.transforms import RandomResizedCrop

from lightning_recipes import RecipeError
from lightning_recipes.classification.augment import random_box
from lightning_recipes.classification.data import ClassificationDataModule
from support.classification import write_classes
from support.layouts import read, write


def test_classes_match_by_name_and_hidden_things_are_ignored(tmp_path):
    write_classes(tmp_path / "train", {"ant": 2, "bee": 2, "cat": 2, ".ipynb_checkpoints": 1})
    write_classes(tmp_path / "val", {"cat": 3})
    for junk in ("train/ant/._000.png", "train/ant/Thumbs.db", "val/.DS_Store"):
        (tmp_path / junk).write_text("junk")
    data = ClassificationDataModule(tmp_path, num_classes=5, image_size=[8, 6])
    assert (data.classes[:3], len(data.classes), len(data.train_set)) == (["ant", "bee", "cat"], 5, 6)
    [batch] = data.val_dataloader()[0]
    assert (batch["label"].tolist(), batch["image"].shape) == ([2, 2, 2], (3, 3, 8, 6))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_named_without_a_traceback(workers, tmp_path):
    write_classes(tmp_path / "train", {"ant": 2})
    file = tmp_path / "train/ant/001.png"
    file.write_bytes(file.read_bytes()[:200])
    data = ClassificationDataModule(tmp_path, batch_size=2, workers=workers, splits=["train"])
    with pytest.raises(RecipeError, match=rf"^Cannot read {file}: [^\n]*$"):
        list(data.train_dataloader())


@pytest.mark.parametrize(("width", "height"), [(500, 375), (100, 900)])
def test_crops_are_distributed_as_torchvisions(width, height):
    torch.manual_seed(0)
    ours = np.array([random_box(width, height, 0.08) for _ in range(1500)])
    image = torch.empty(1, height, width)
    draws = (RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(1500))
    theirs = np.array([(left, top, left + w, top + h) for top, left, h, w in draws])
    sides = np.array([width, height, width, height])
    for statistic in (np.mean, np.std):
        assert statistic(ours / sides, 0) == pytest.approx(statistic(theirs / sides, 0), abs=0.03)


def test_skipping_is_asked_for_and_counted(tmp_path, capsys):
    files = {f"{split}/{number}.png": number for number, split in enumerate(["train"] * 3 + ["val"] * 2)}
    rows = {"train.csv": "0.png,a\n1.png,a\n2.png,b\n9.png,b", "val.csv": "3.png,a\n4.png,b"}
    write(tmp_path, files | rows | {"train/1.png": "", "val/4.png": "<html>"})
    with pytest.raises(RecipeError, match=r"line 4: there is no image 9\.png(.|\n)*data\.skip_unreadable=true"):
        read(tmp_path)
    assert read(tmp_path, skip_unreadable=True) == {"train": [(0, "a"), (2, "b")], "val": [(3, "a")]}
    said = capsys.readouterr().out
    for part in ("1 missing or damaged item(s)", "1 of the 3 train images", "1 of the 2 val images", "val/4.png"):
        assert part in said


@pytest.mark.parametrize(("balance", "drawn"), [(False, [4, 16, 64]), (0.5, [12, 24, 48]), (True, [28, 28, 28])])
def test_balancing_gives_each_class_its_share_of_every_epoch(balance, drawn, tmp_path):
    write(tmp_path, {f"{name}/{n}.png": n for name, size in {"a": 4, "b": 16, "c": 64}.items() for n in range(size)})
    data = ClassificationDataModule(tmp_path, balance=balance, splits=["train"])
    labels = data.train_set.labels
    orders = [data.epoch_order(np.random.default_rng(epoch)) for epoch in range(20)]
    for order in orders:
        assert np.bincount(labels[order]).tolist() == drawn
        assert len(set(order[labels[order] == 2])) == drawn[2]
        assert len(set(labels[order[:40]])) > 1
    assert len(np.unique(orders)) == 84
