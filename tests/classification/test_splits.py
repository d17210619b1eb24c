"""Holding images out, and scoring a run on the very ones that it held out."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_recipes import Interrupted, RecipeError, evaluate, train
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.data.listing import FileList
from lightning_recipes.data.splits.holdout import cut_images
from support.classification import tiny, train_tiny, write_classes
from support.layouts import read, samples, write
from support.runs import CARRY_ON, assert_identical, stop_at, weights

PHOTOS = {f"{'cat' if number < 40 else 'dog'}/{number}.png": number for number in range(60)}
EVERY_SPLIT = ["train", "val", "test"]


def classes_of(found):
    return Counter(label for _, label in found)


def test_no_held_out_image_is_trained_on_even_as_a_copy(tmp_path):
    write(tmp_path, PHOTOS | {f"cat/copy of {number}.png": number for number in range(20)})
    keys = {"test_fraction": 0.1, "image_size": 4, "batch_size": 8, "balance": True, "workers": 0}
    data = ClassificationDataModule(tmp_path, **keys)
    loader, trained = data.train_dataloader(), set()
    for epoch in range(4):
        loader.sampler.set_epoch(epoch)
        trained.update(number for batch in loader for number in batch["image"][:, 0, 0, 0].tolist())
    sets = {name: set(found) for name, found in read(tmp_path, splits=EVERY_SPLIT, **keys).items()}
    assert trained == {number for number, _ in sets["train"]}
    assert sorted(number for found in sets.values() for number, _ in found) == list(range(60))
    assert (classes_of(sets["val"]), classes_of(sets["test"])) == ({"cat": 8, "dog": 4}, {"cat": 4, "dog": 2})


def test_the_cut_moves_with_its_own_seed_alone(tmp_path):
    write(tmp_path, PHOTOS)
    val = read(tmp_path)["val"]
    assert read(tmp_path, seed=1)["val"] == read(tmp_path, test_fraction=0.3)["val"] == val
    assert read(tmp_path, split_seed=1)["val"] != val
    assert len(read(tmp_path, splits=["train"])["train"]) == 60
    assert read(tmp_path, val_fraction=0.2, splits=["val"])["val"] == val


@settings(max_examples=25)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.floats(0.01, 0.6), st.floats(0.01, 0.39))
def test_a_cut_is_stratified_and_leaves_each_class_to_train_on(tmp_path_factory, sizes, val, test):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    files = FileList(tmp_path_factory.getbasetemp(), map(str, range(len(labels))))
    masks = cut_images(files, {"val": val, "test": test}, 0, labels)
    assert not (masks["val"] & masks["test"]).any()
    assert set(labels[~masks["val"] & ~masks["test"]]) == set(labels)
    assert np.abs(np.bincount(labels, masks["val"]) - val * np.array(sizes)).max() <= 1


def test_a_large_set_is_cut_by_name_and_remembered_by_a_sample(tmp_path, monkeypatch, capsys):
    for name in ("holdout.READ_LIMIT", "saved.READ_LIMIT", "saved._SAMPLE"):
        monkeypatch.setattr(f"lightning_recipes.data.splits.{name}", 10)
    write(tmp_path, PHOTOS)
    data = ClassificationDataModule(tmp_path)
    assert read(tmp_path, splits=["val"], saved_split=data.facts.split)["val"] == samples(data)["val"]
    read(None, val_root=tmp_path, splits=["val"], saved_split=data.facts.split)
    assert "trained on at least 10 of the 60" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"val_root": "cat"}, "cat/0.png is in both train and val"),
        ({"test_root": "cat"}, "cat/0.png is in both train and test"),
        ({"val_fraction": 0.5, "test_fraction": 0.5}, "leave nothing to train on"),
    ],
)
def test_sets_that_cannot_be_kept_apart_are_refused(keys, message, tmp_path):
    write(tmp_path, PHOTOS | {"cat/labels.csv": "0.png,cat\n1.png,dog"})
    with pytest.raises(RecipeError, match=message):
        read(tmp_path, **keys)


def test_one_image_a_class_cannot_be_cut(tmp_path):
    write(tmp_path, {"a/1.png": 1, "b/1.png": 2})
    with pytest.raises(RecipeError, match=r"trainer\.limit_val_batches=0"):
        read(tmp_path)


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    """Photos with no splits, and a run on them. Read only."""
    folder = tmp_path_factory.mktemp("unsplit")
    write_classes(folder / "photos", {"blue": 30, "red": 20})
    return folder / "photos", train_tiny(folder / "photos", data__test_fraction=0.1, run_dir=folder / "run")


def test_evaluate_keeps_to_the_saved_split_when_the_data_moves_and_grows(unsplit, tmp_path, capsys):
    photos, run = unsplit
    assert evaluate(run, {"seed": 5}).metrics == pytest.approx(run.metrics)
    assert (run.metrics["val/count"], evaluate(run, split="test").metrics["test/count"]) == (10, 5)
    shutil.copytree(photos, "moved")
    write_classes(tmp_path / "moved" / "red", {"new": 15}, seed=7)
    assert evaluate(run, {"data.root": "moved"}).metrics == pytest.approx(run.metrics)
    assert "Warning" not in capsys.readouterr().out

    (tmp_path / "moved" / ClassificationDataModule(photos).scored_sets["val"][0].files.name(0)).unlink()
    assert evaluate(run, {"data.root": "moved"}).metrics["val/count"] == 9
    assert "1 of the 10 val images that the run held out are gone" in capsys.readouterr().out
    with pytest.raises(RecipeError, match=r"data\.split_seed cannot change"):
        evaluate(run, {"data.split_seed": 1})


def test_other_data_is_scored_whole_though_its_names_are_the_same(unsplit, tmp_path, capsys):
    write_classes(tmp_path / "other", {"blue": 30, "red": 20}, seed=3)
    assert evaluate(unsplit[1], {"data.root": "other"}).metrics["val/count"] == 50
    assert "Warning" not in capsys.readouterr().out


def test_evaluate_says_so_when_given_what_the_run_trained_on(unsplit, tmp_path, capsys):
    photos, run = unsplit
    shutil.copytree(photos / "red", "copy/red/renamed")
    evaluate(run, {"data.root": "copy"})
    assert "The run trained on 14 of the 20 val images" in capsys.readouterr().out
    evaluate(recipe="demo_classify", overrides=tiny(photos, init_from=run.dir, data__val_root=photos))
    assert "The run trained on 35 of the 50 val images" in capsys.readouterr().out


def test_a_resume_has_the_same_split_and_notices_another(unsplit):
    shutil.copytree(unsplit[0], "photos")
    keys = {"data__balance": True, "data__test_fraction": 0.1}
    with pytest.raises(Interrupted):
        train("demo_classify", tiny("photos", run_dir="run", **keys) | stop_at(3))
    held = ClassificationDataModule("photos").scored_sets["val"][0].files[0]
    held.rename(held.with_name("renamed.png"))
    with pytest.raises(RecipeError, match="not what this run started with"):
        train(resume="run", overrides=CARRY_ON)
    held.with_name("renamed.png").rename(held)
    assert_identical(weights(train(resume="run", overrides=CARRY_ON)), weights(train_tiny("photos", **keys)))


def test_overwritten_images_change_the_fingerprint_unless_they_are_a_few_repairs(tmp_path, capsys):
    write(tmp_path, {f"{number % 2}/{number}.png": number for number in range(100)})
    first = ClassificationDataModule(tmp_path, splits=["train"]).facts
    for number, resumes in ((0, True), (2, False)):
        write(tmp_path, {f"0/{number}.png": 200 + number})
        again = ClassificationDataModule(tmp_path, splits=["train"], saved_split=first.split).facts
        assert (again.fingerprint == first.fingerprint) == resumes
    assert capsys.readouterr().out == "Warning: 1 training image(s) have changed since the run started.\n"


def test_a_repaired_file_does_not_move_the_saved_split(tmp_path, capsys):
    write(tmp_path, {f"{number % 2}/{number}.png": number for number in range(200)})
    first = ClassificationDataModule(tmp_path, val_fraction=0.5)
    held = list(first.scored_sets["val"][0].files)
    write(tmp_path, {path.relative_to(tmp_path).as_posix(): 200 + place for place, path in enumerate(held[:20])})
    assert list(ClassificationDataModule(tmp_path, val_fraction=0.5).scored_sets["val"][0].files) != held
    again = ClassificationDataModule(tmp_path, val_fraction=0.5, saved_split=first.facts.split)
    assert list(again.scored_sets["val"][0].files) == held
    assert again.facts.fingerprint == first.facts.fingerprint
    assert "20 of the 100 images that the run held out have changed" in capsys.readouterr().out


def test_a_test_set_is_validated_on_only_where_it_selects_nothing(tmp_path):
    write_classes(tmp_path / "data/train", {"blue": 10, "red": 10})
    write_classes(tmp_path / "data/test", {"blue": 3, "red": 4}, seed=1)
    for best, count in (("monitor", 4), ("last", 7)):
        run = train_tiny("data", checkpointing__best=best, trainer__max_epochs=1)
        assert run.metrics["val/count"] == evaluate(run).metrics["val/count"] == count
