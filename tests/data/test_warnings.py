"""Data that is probably not what it was taken for brings a warning, and ordinary data brings none."""

import json

import pytest

from lightning_recipes import check, load_recipe, pack
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.reid.data import ReidDataModule
from lightning_recipes.reid.task import Reid
from support.layouts import read, write


def images(*patterns, count=2):
    names = [pattern.format(number) for pattern in patterns for number in range(count)]
    return {name: place for place, name in enumerate(names)}


def labelled(*labels, header="path,label"):
    rows = "".join(f'{place}.png,"{label}"\n' for place, label in enumerate(labels))
    return images("{}.png", count=len(labels)) | {"labels.csv": f"{header}\n{rows}"}


PETS = images("cat/c{}.png", "dog/d{}.png")
SUSPECT = {
    "folds": (images("a/ill/{}.png", "a/well/{}.png", "b/ill/{}.png", "b/well/{}.png"), "inner folders ill, well"),
    "patients": (images("10253/0/{}.png", "10253/1/{}.png", "10254/0/{}.png", "10254/1/{}.png"), "inner folders 0, 1"),
    "parts": (images("part_0/{}.png", "part_1/{}.png"), "part_0, part_1 in"),
    "cameras": (images("Cam 1/{}.png", "Cam 2/{}.png"), "named like folds, parts or cameras"),
    "unlabelled": (PETS | images("Un-labeled/{}.png"), "'data.leave_out=[Un-labeled]'"),
    "minus one": (labelled(0, 1, 2, -1), "class -1 (1 of 4 images)"),
    "masks": (PETS | images("cat/c{}_mask.png"), "cat/c0_mask.png (beside cat/c0.png)"),
    "mask prefix": (images("a/img_{}.png", "a/mask_{}.png", "b/{}.png"), "a/mask_0.png (beside a/img_0.png)"),
    "mask folders": (images("a/images/{}.jpg", "a/masks/{}.png", "b/images/{}.jpg", "b/masks/{}.png"), "a/masks/0.png"),
    "masks as a class": (images("images/{}.jpg", "masks/{}.png"), "masks/0.png (beside images/0.jpg)"),
    "second format": (images("a/{}.jpg", "a/{}.png", "b/{}.jpg", "b/{}.png"), "a/0.png (beside a/0.jpg)"),
    "spaced tags": (labelled("rust", "scab", "rust scab"), "'rust scab'"),
    "tags with commas": (labelled("blue sky", "sea", "blue sky, sea"), "data.multi_label"),
    "tags with bars": (labelled("Mass|Edema", "Mass|Hernia", "No Finding"), "'Mass|Edema'"),
    "a list": (labelled("['a', 'b']", "['a']"), "data.multi_label"),
    "tags never alone": (labelled("a b", "a b c", "a b d", "a b c d", "a b e"), "data.multi_label"),
    "several hot": (images("{}.png") | {"labels.csv": "file,sea,sun\n0.png,1,1\n1.png,1,0"}, "'sea|sun'"),
    "unused": (PETS | {"truth.csv": "file,class\nc0.png,ill\nc1.png,well"}, "truth.csv is not used: the classes come"),
    "unused in a folder": (
        images("train/cat/c{}.png", "train/dog/d{}.png") | {"annotations/a.csv": "file,class\nc0.png,x\nd0.png,x"},
        "a.csv is not used",
    ),
    "second file": (
        labelled("a", "b", "b") | {"v2.csv": "path,label\n0.png,a\n1.png,a\n2.png,b"},
        "v2.csv is not used",
    ),
    "json": (
        PETS | {"x.json": json.dumps([{"image": f"/a/c{n}.png", "choice": "ok"} for n in (0, 1)])},
        "x.json is not",
    ),
}
ORDINARY = {
    "years": images("cat/2023/{}.png", "cat/2024/{}.png", "dog/2023/{}.png", "dog/2024/{}.png"),
    "cameras within classes": images("cat/cam1/{}.png", "cat/cam2/{}.png", "dog/cam1/{}.png", "dog/cam2/{}.png"),
    "breeds": images("cat/manx/{}.png", "cat/rex/{}.png", "dog/pug/{}.png", "dog/akita/{}.png"),
    "face masks": images("mask/{}.png", "no_mask/{}.png", "with_mask/mask_{}.png"),
    "numbered classes": images("class_0/{}.png", "class_1/{}.png", "c2/{}.png", "other/{}.png", "new_york/{}.png"),
    "signs": labelled(-1, 0, 1),
    "words": labelled("hot dog", "dog", "tench, Tinca tinca", "red fox", "red wolf", "none"),
    "the same labels again": PETS | {"birds.csv": "filepaths,class id\ncat/c0.png,0\ncat/c1.png,0\ndog/d0.png,1"},
    "sizes": PETS | {"sizes.csv": "file,width\nc0.png,1\nc1.png,2", "info.json": '{"classes": ["cat", "dog"]}'},
}


@pytest.mark.parametrize("name", SUSPECT)
def test_a_run_warns_with_the_names(name, tmp_path, capsys):
    files, words = SUSPECT[name]
    write(tmp_path, files)
    read(tmp_path, splits=["train"])
    [warning] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
    assert words in warning


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_brings_no_warning(name, tmp_path, capsys):
    write(tmp_path, ORDINARY[name])
    read(tmp_path, splits=["train"])
    assert "Warning" not in capsys.readouterr().out


def test_check_pack_and_scoring_say_it_too(tmp_path, capsys):
    files, words = SUSPECT["folds"]
    write(root := tmp_path / "data", files)
    assert words in check("demo_classify", {"data.root": root}).problems[0]
    pack(root, tmp_path / "pack")
    read(root, splits=["val"])
    assert capsys.readouterr().out.count(words) == 3


def test_labels_that_predict_wrote_are_not_taken_for_the_truth_in_silence(tmp_path, capsys):
    write(tmp_path, {"train/a/1.png": 1, "train/b/2.png": 2, "val/a/3.png": 3, "val/b/4.png": 4})
    write(tmp_path, {"val/labels.csv": "path,label,score\r\na/3.png,a,0.9\r\nb/4.png,a,0.6\r\n"})
    words = "looks like an output of `predict`"
    for splits in (["train", "val"], ["val"]):
        read(tmp_path, splits=splits)
        assert capsys.readouterr().out.count(words) == 1
    assert words in "".join(check("demo_classify", {"data.root": tmp_path}).problems)


def test_a_class_is_left_out_of_every_set(tmp_path, capsys):
    write(tmp_path, {"train/a/1.png": 1, "train/b/2.png": 2, "train/-1/3.png": 3, "val/a/4.png": 4, "val/-1/5.png": 5})
    assert read(tmp_path, leave_out=[-1]) == {"train": [(1, "a"), (2, "b")], "val": [(4, "a")]}
    assert capsys.readouterr().out == ""
    read(tmp_path, leave_out=["bb"])
    assert "data.leave_out names bb, which no image has. Did you mean b?" in capsys.readouterr().out


def test_the_first_classes_are_named_with_their_source(tmp_path):
    write(tmp_path, labelled("dog", "cat"))
    data = ClassificationDataModule(tmp_path, splits=["train"])
    assert data.labels_summary == f"cat, dog: the classes, from {tmp_path}/labels.csv"


@pytest.mark.parametrize(("name", "count"), [("new_whale", 3), ("Unknown", 1), ("w_x", 40)])
def test_an_identity_that_stands_for_none_is_named_and_can_be_left_out(name, count, tmp_path, capsys):
    write(tmp_path, labelled(*"aabbcc", *[name] * count, header="path,identity"))
    ReidDataModule(tmp_path, splits=["train"], batch_size=2)
    assert f"'data.leave_out=[{name}]'" in capsys.readouterr().out
    data = ReidDataModule(tmp_path, splits=["train"], batch_size=2, leave_out=[name])
    assert (data.num_classes, len(data.train_set), capsys.readouterr().out) == (3, 6, "")
    assert data.labels_summary == f"a, b, c: the identities, from {tmp_path}/labels.csv"


@pytest.mark.parametrize(("pattern", "warns"), [("{view}/{person}/1.png", True), ("{person}/{view}/1.png", False)])
def test_views_are_not_taken_for_identities(pattern, warns, tmp_path, capsys):
    write(tmp_path, {pattern.format(view=view, person=person): 1 for view in ("door", "hall") for person in "abc"})
    ReidDataModule(tmp_path, splits=["train"], batch_size=2)
    assert ("inner folders a, b, c recur in them and look like the identities" in capsys.readouterr().out) == warns


@pytest.mark.parametrize(
    ("keys", "warns"),
    [({}, True), ({"checkpointing.best": "last"}, False), ({"data.val_fraction": 0.3}, False)],
)
def test_a_checkpoint_is_not_chosen_on_a_benchmarks_queries_in_silence(keys, warns, tmp_path, capsys):
    parts = {"bounding_box_train": range(1, 7), "query": (7, 8), "bounding_box_test": (7, 8)}
    names = [f"{part}/{n:04d}_c{camera}s1.png" for part, people in parts.items() for n in people for camera in (1, 2)]
    write(tmp_path, {name: place for place, name in enumerate(names)})
    base = {"data.root": tmp_path, "data.batch_size": 8, "checkpointing.best": "monitor"}
    task = Reid(load_recipe("demo_reid", base | keys))
    data = task.data(task.initial_spec(), ["train", "val"], None)
    assert ("chosen on the benchmark's own queries" in capsys.readouterr().out) == warns
    task.data(task.initial_spec(), ["train", "val"], data.facts)  # As `export` reads it.
    assert "chosen on" not in capsys.readouterr().out


def test_lists_deep_inside_an_archive_are_noticed_and_the_splits_of_one_series_go_together(tmp_path):
    files = images("set/data/images/a/1{}.png", "set/data/images/b/2{}.png", count=4)
    for series in ("fine", "coarse"):
        files |= {f"set/data/{series}_train.txt": "10\n11\n20\n21", f"set/data/{series}_test.txt": "12\n13\n22\n23"}
    write(tmp_path / "root", files)
    problems = check("demo_classify", {"data.root": tmp_path / "root"}).problems
    for series, line in zip(("coarse", "fine"), problems, strict=False):
        assert f"{series}_test.txt is not used" in line
        assert f"{series}_train.txt" in line
    assert not any("has no val set" in line for line in problems)


@pytest.mark.parametrize("entry", ["val/cat/1.png", "{root}/val/cat/1.png"])
def test_a_path_leaves_out_that_file_alone(entry, tmp_path):
    write(root := tmp_path / "data", images("train/cat/{}.png", "train/dog/{}.png", "val/cat/{}.png"))
    found = check("demo_classify", {"data.root": root, "data.leave_out": [entry.format(root=root)]})
    assert (found.counts, found.problems) == ({"train": 4, "val": 1}, [])


def test_a_pattern_that_fits_in_several_ways_says_so(tmp_path, capsys):
    write(root := tmp_path / "data", images("american_bulldog_{}.png", "american_pit_{}.png"))
    check("demo_classify", {"data.root": root, "data.pattern": "{label}_*.png"})
    assert "in several ways" in capsys.readouterr().out
    found = check("demo_classify", {"data.root": root, "data.pattern": "{label}_[0-9]*.png"})
    assert list(found.balance["train"]) == ["american_bulldog", "american_pit"]
    assert "in several ways" not in capsys.readouterr().out
