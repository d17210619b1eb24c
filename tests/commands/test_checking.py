from importlib import import_module

import pytest
from PIL import Image

from lightning_recipes import check, list_recipes, load_recipe
from lightning_recipes.cli import main
from support.layouts import write


def test_every_problem_is_listed_in_one_pass(tmp_path, capsys):
    write(tmp_path, {"train/cat/1.png": 1, "train/cat/2.png": 2, "train/cat/twin.png": 2, "train/dog/3.png": 3})
    write(tmp_path, {"train/dog/cut.png": (tmp_path / "train/dog/3.png").read_bytes()[:45], "train/dog/._3.png": ""})
    write(tmp_path, {"train/fox/Thumbs.db": "", "val/4.png": 4, "val/5.png": 5, "val/6.png": 6, "val/empty.jpg": ""})
    write(tmp_path, {"val.csv": "path,label\n4.png,cat\ngone.png,cat\nempty.jpg,dog\n6.png,owl\n7.png,a,b"})
    write(tmp_path, {"test/cat/8.png": 8, "test/dog/9.png": 9})
    Image.open(tmp_path / "train/cat/1.png").save(tmp_path / "test/cat/again.bmp")
    found = check("demo_classify", {"data.root": tmp_path})
    expected = [
        "val.csv, line 6: the row has 3 values",
        "train/fox holds no images",
        "not trained on: owl",
        "val.csv, line 3: there is no image gone.png",
        f"Cannot read {tmp_path}/train/dog/cut.png",
        f"Cannot read {tmp_path}/val/empty.jpg",
        f"train/cat/1.png (train) = {tmp_path}/test/cat/again.bmp (test)",
        "val/5.png has no label",
    ]
    for part, problem in zip(expected, found.problems, strict=True):
        assert part in problem
    assert (found.counts, found.balance["train"]) == ({"train": 5, "val": 3, "test": 3}, {"cat": 3, "dog": 2})
    printed = capsys.readouterr()
    assert ["cat", "3", "1", "2"] in [line.split() for line in printed.out.splitlines()]
    assert "Reading train" in printed.err
    assert main(["check", "recipe=demo_classify", f"data.root={tmp_path}"]) == 1


def test_sound_data_passes_and_many_classes_are_abridged(tmp_path, capsys):
    write(tmp_path, {f"c{number // 2}/{number}.png": number for number in range(100)})
    assert main(["check", "recipe=demo_classify", f"data.root={tmp_path}"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[-1]) == (44, "Found no problems in 50 train, 50 val images.")
    assert lines[0] == f"Labels   c0, c1, c10, c11, c12 and 45 more: the classes, from the folders in {tmp_path}"


def test_a_set_that_cannot_be_read_does_not_hide_the_others(tmp_path):
    write(tmp_path, {"train/1.png": 1, "val/cat/2.png": ""})
    first, second = check("demo_classify", {"data.root": tmp_path}).problems
    assert "train holds images but no labels" in first
    assert "val/cat/2.png" in second


@pytest.mark.parametrize("name", [name for name in list_recipes() if name.startswith("demo_")])
def test_each_task_has_its_images_read(name, tmp_path):
    config = load_recipe(name)
    overrides, _ = import_module(f"support.{config.task}").small(config, tmp_path / "data")
    assert check(name, overrides).counts["train"] > 0
    broken = max(path for path in (tmp_path / "data").rglob("*") if path.suffix in (".png", ".jpg"))
    broken.write_bytes(broken.read_bytes()[:100])
    assert any(str(broken) in problem for problem in check(name, overrides).problems)
