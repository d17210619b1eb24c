"""Groups that stay on one side of every split, and folds."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold

from lightning_recipes import RecipeError, check, evaluate, load_recipe, train
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.data.listing import FileList
from lightning_recipes.data.splits.holdout import Fold, cut_images, deal_folds, deal_share
from lightning_recipes.reid.data import ReidDataModule
from lightning_recipes.super_resolution.config import SuperResolutionDataConfig
from lightning_recipes.super_resolution.layouts.walker import SuperResolutionSplits
from support.classification import tiny, train_tiny
from support.layouts import read, write
from support.photos import photo, save, shot

EVERY_SPLIT = ["train", "val", "test"]
# Image N belongs to patient N // 4, and a patient has images of both classes.
VISITS = {f"{'ab'[n % 2]}/p{n // 4}/p{n // 4}_{n}.png": n for n in range(80)}
MEMBERS = st.lists(st.tuples(st.integers(0, 24), st.integers(0, 3)), min_size=1, max_size=120)


def table(column, files=VISITS):
    return f"path,label,{column}\n" + "".join(f"{name},{name[0]},p{n // 4}\n" for name, n in files.items())


def patients(found):
    return {number // 4 for number, _ in found}


def drawn(members, tmp_path_factory):
    groups, labels = np.array(members).T
    return FileList(tmp_path_factory.getbasetemp(), map(str, range(len(members)))), groups.astype(np.uint64), labels


@given(MEMBERS, st.floats(0.01, 0.6), st.floats(0.01, 0.39), st.integers(0, 9))
def test_no_group_is_ever_in_two_splits(tmp_path_factory, members, val, test, seed):
    files, groups, labels = drawn(members, tmp_path_factory)
    masks = cut_images(files, {"val": val, "test": test}, seed, labels, groups)
    sides = [set(groups[mask]) for mask in (masks["val"], masks["test"], ~masks["val"] & ~masks["test"])]
    assert sum(map(len, sides)) == len(set(groups))
    assert sides[2]


@given(MEMBERS, st.integers(2, 5), st.booleans(), st.booleans())
def test_the_folds_partition_what_the_test_set_leaves(tmp_path_factory, members, count, grouped, tested):
    files, groups, labels = drawn(members + [(100 + n, 0) for n in range(12)], tmp_path_factory)
    shares = {"val": 0.9 / count} | ({"test": 0.1} if tested else {})
    cuts = [cut_images(files, shares, 0, labels, groups if grouped else None, Fold(k, count)) for k in range(count)]
    test = cuts[0].get("test", np.zeros(len(files), bool))
    folds = np.array([cut["val"] for cut in cuts])
    assert (folds.sum(0) + test == 1).all()
    assert folds.any(1).all()
    assert all((cut.get("test", test) == test).all() for cut in cuts)
    if grouped:
        assert sum(len(set(groups[mask])) for mask in (*folds, test)) == len(set(groups))
    else:
        assert np.ptp(folds @ np.eye(4)[labels], axis=0).max() <= 1


def test_classes_are_as_even_as_in_scikit_learns_folds():
    def unevenness(folds, labels):
        shares = np.eye(5)[folds].T @ np.eye(4)[labels] / np.bincount(labels)
        return np.square(shares - 0.2).sum()

    for seed in range(10):
        generator = np.random.default_rng(seed)
        groups = np.repeat(np.arange(40), generator.geometric(0.1, 40))
        usual = generator.permutation(np.arange(40) % 4)[groups]
        labels = np.where(generator.random(len(groups)) < 0.3, generator.integers(0, 4, len(groups)), usual)
        theirs = np.zeros(len(groups), int)
        for fold, (_, held) in enumerate(StratifiedGroupKFold(5).split(groups, labels, groups)):
            theirs[held] = fold
        assert unevenness(deal_folds(groups, labels, 5, seed), labels) <= unevenness(theirs, labels)


def test_a_class_of_two_groups_gives_one_and_a_class_of_one_keeps_it():
    groups = np.repeat(np.arange(23), [5] * 20 + [9, 1, 4])
    labels = np.array([0] * 20 + [1, 1, 2])[groups]
    assert np.bincount(labels, deal_share(groups, labels, 0.1, 0)).tolist() in ([10, 1, 0], [10, 9, 0])


@pytest.mark.parametrize(
    ("by", "files"),
    [
        ("folder", {}),
        (r"(p\d+)_", {}),
        (r"^p\d+", {}),
        (r"(.*)/[^/]*$", {}),
        ("patient", {"labels.csv": table("patient")}),
        ("patient_id", {"labels.csv": table("Patient ID").replace(",", ";").replace("/", "\\").encode("utf-16")}),
        ("who", {"people.csv": "file,who\n" + "".join(f"p{n // 4}_{n}.png,p{n // 4}\n" for n in range(80))}),
    ],
)
def test_every_way_to_name_the_groups_gives_one_split(by, files, tmp_path, capsys):
    write(tmp_path / "plain", VISITS)
    write(tmp_path / "data", VISITS | files)
    keys = {"splits": EVERY_SPLIT, "test_fraction": 0.1}
    sets = read(tmp_path / "data", group_by=by, **keys)
    assert [len(patients(sets[split])) for split in EVERY_SPLIT] == [14, 4, 2]
    assert sets == read(tmp_path / "plain", group_by="folder", **keys)
    assert sets != read(tmp_path / "data", group_by=by, split_seed=1, **keys)
    assert "Warning" not in capsys.readouterr().out
    assert load_recipe("finetune", [f"data.group_by={by}"]).data.group_by == by


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"group_by": "donor"}, r"no such column in .*labels\.csv"),
        ({"group_by": r"x(\d)"}, "matches no path"),
        ({"group_by": "p("}, "regular expression"),
        ({"group_by": r"\.(png)"}, r"too few groups \(png\)"),
        ({"group_by": "patient", "folds": 21}, "more than the 20 groups"),
        ({"folds": 3, "fold": 3}, "0 to 2"),
        ({"fold": 1}, r"needs data\.folds"),
        ({"folds": 3, "val_root": "a"}, "each give the validation set"),
    ],
)
def test_what_cannot_be_cut_is_refused(keys, message, tmp_path):
    write(tmp_path, VISITS | {"labels.csv": table("patient")})
    with pytest.raises(RecipeError, match=message):
        read(tmp_path, **keys)


def test_an_image_with_no_group_is_named_and_one_with_two_is_refused(tmp_path, capsys):
    write(tmp_path, VISITS | {"labels.csv": table("patient").replace(",p3\n", ",\n")})
    read(tmp_path, group_by="patient")
    assert "gives no group for 4 train image(s)" in capsys.readouterr().out
    write(tmp_path, {"labels.csv": table("patient") + "a/p0/p0_0.png,a,p7"})
    with pytest.raises(RecipeError, match=r"line 82: .* is in p7 here, and in p0 at .*line 2"):
        read(tmp_path, group_by="patient")


def test_copies_of_a_file_join_their_groups(tmp_path):
    write(tmp_path, VISITS | {f"a/p{n // 4 + 10}/copy.png": n for n in range(0, 40, 4)})
    sets = read(tmp_path, group_by="folder")
    assert patients(sets["val"]).isdisjoint(patients(sets["train"]))


@pytest.mark.parametrize("by", ["folder", "patient"])
def test_a_given_split_that_parts_a_group_is_reported(by, tmp_path, capsys):
    files = {f"{'train' if n < 58 else 'val' if n < 72 else 'test'}/{name}": n for name, n in VISITS.items()}
    files["test/a/p2/late.png"] = 99
    rows = "".join(f"{name},{name.split('/')[1]},{name.split('/')[2]}\n" for name in files)
    write(tmp_path / "data", files | {"labels.csv": f"path,label,patient\n{rows}"})
    first, second = check("demo_classify", {"data.root": "data", "data.group_by": by}).problems
    assert "in both train and val, so the val scores will be too high: p14." in first
    assert "in both train and test, so the test scores will be too high: p2." in second
    capsys.readouterr()
    run = train_tiny("data", data__group_by=by, trainer__max_epochs=1)
    assert f"Warning: {first}" in capsys.readouterr().out
    evaluate(run, split="test")
    assert "The run trained on 1 of the 3 groups in the test set (p2)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "key"),
    [
        (VISITS, "set data.group_by=folder"),
        ({f"{'ab'[n % 2]}/{n}.png": n for n in range(80)}, "set data.group_by=patient_id"),
    ],
)
def test_a_cut_that_parts_likely_groups_names_the_key(files, key, tmp_path, capsys):
    write(tmp_path, files | ({} if files is VISITS else {"labels.csv": table("Patient ID", files)}))
    read(tmp_path)
    assert key in capsys.readouterr().out
    read(tmp_path, group_by=key.rpartition("=")[2])
    assert "Warning" not in capsys.readouterr().out


def test_random_labels_on_shots_of_one_object_score_near_chance_once_they_are_grouped(tmp_path, capsys):
    labels = np.random.default_rng(0).permutation(np.arange(60) % 2)
    save(tmp_path / "data", {f"{'ab'[labels[n]]}/{n}_{k}.png": shot(n, k) for n in range(60) for k in range(4)})
    keys = {"head__fit": True, "head__penalty": 0.001, "trainer__max_steps": 1, "data__val_fraction": 0.4}
    overrides = tiny("data", **keys) | {"model._target_": "support.photos.pixel_network"}
    leaky = train("demo_classify", overrides).metrics["val/top1"]
    assert "held-out images have a near-copy among the training images" in capsys.readouterr().out
    honest = train("demo_classify", overrides | {"data.group_by": r"(\d+)_"}).metrics["val/top1"]
    assert "near-copy" not in capsys.readouterr().out
    assert leaky > 0.9
    assert 0.3 < honest < 0.7


def test_a_run_keeps_to_its_fold_though_the_data_has_a_validation_set(tmp_path, capsys):
    write(tmp_path / "data/train", VISITS)
    write(tmp_path / "data/val", {"a/1.png": 200, "b/2.png": 201})
    run = train_tiny("data", data__folds=5, data__fold=3, data__group_by="folder", trainer__max_epochs=1)
    said = capsys.readouterr().out
    assert "own validation set is not used" in said
    assert "val (fold 3 of 5) held out from 20 groups (p0, p1, p10 and 17 more)" in said
    shutil.move("data", "moved")
    assert evaluate(run, {"data.root": "moved"}).metrics == pytest.approx(run.metrics)
    assert run.metrics["val/count"] == 16
    with pytest.raises(RecipeError, match=r"data\.fold cannot change"):
        evaluate(run, {"data.root": "moved", "data.fold": 1})
    assert evaluate(run, {"data.val_root": "moved/val"}).metrics["val/count"] == 2
    shutil.rmtree("moved/train")
    assert evaluate(run, {"data.root": "moved"}).metrics["val/count"] == 2


def test_every_fold_has_every_class_as_an_output(tmp_path, capsys):
    write(tmp_path, VISITS | {"c/p30/only.png": 200})
    folds = [ClassificationDataModule(tmp_path, group_by="folder", folds=2, fold=fold) for fold in range(2)]
    assert [data.classes for data in folds] == [["a", "b", "c"]] * 2
    assert capsys.readouterr().out.count("All the images of c are held out") == 1


def test_groups_that_the_starting_weights_know_are_not_held_out(tmp_path):
    write(tmp_path / "few", {name: n for name, n in VISITS.items() if n < 40 and n % 4 < 2})
    write(tmp_path / "all", VISITS)
    origin = ClassificationDataModule(tmp_path / "few", splits=["train"]).facts
    sets = read(tmp_path / "all", group_by="folder", origin=origin)
    assert min(patients(sets["val"])) >= 10
    assert len(sets["val"]) == 4 * len(patients(sets["val"])) == 16


def test_super_resolution_is_cut_by_group_and_fold(tmp_path):
    save(tmp_path, {f"clip{n // 3}/{n}.png": photo(n) for n in range(12)})
    keys = {"root": tmp_path, "group_by": "folder", "folds": 4}
    folds = [SuperResolutionSplits(SuperResolutionDataConfig(fold=k, **keys)).read(["train", "val"]) for k in range(4)]
    held = sorted([path.parent.name for path in sets["val"].images] for sets in folds)
    assert held == [[f"clip{n}"] * 3 for n in range(4)]


@pytest.mark.parametrize("by", [None, "family"])
def test_reid_folds_hold_whole_identities_and_whole_groups_of_them(by, tmp_path):
    rows = "".join(f"{n}.png,person{n // 3},family{n // 6}\n" for n in range(48))
    write(tmp_path, {f"{n}.png": n for n in range(48)} | {"labels.csv": f"path,identity,family\n{rows}"})
    keys = {"group_by": by, "folds": 4, "batch_size": 4, "images_per_identity": 2}
    folds = [ReidDataModule(tmp_path, fold=fold, **keys).train_set.files for fold in range(4)]
    held = [set(range(48)) - {int(path.stem) for path in files} for files in folds]
    assert sorted(n for numbers in held for n in numbers) == list(range(48))
    size = 6 if by else 3
    assert [size * len({n // size for n in numbers}) for numbers in held] == [12] * 4
