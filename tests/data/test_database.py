import pickle

import numpy as np
import pytest
import torch

from lightning_recipes import RecipeError, check, evaluate
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.data.formats import databases
from lightning_recipes.data.formats.databases import find_databases, read_database
from support.classification import train_tiny
from support.databases import as_file, encoded, label, message, photo, raw, record, write_database
from support.loaders import differences, samples

WHOLE = {"image_size": [48, 64], "crop_ratio": 1.0}


@pytest.fixture(params=["torch", "dali"])
def backend(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


def records(labels):
    return [record(encoded(as_file(photo(seed), "JPEG")), label(number)) for seed, number in enumerate(labels)]


def test_records_of_any_writer_give_their_pixels_and_labels(backend, tmp_path):
    pixels = np.stack([photo(seed) for seed in range(4)])
    pixels[3] = pixels[3, ..., :1]
    images = [encoded(as_file(pixels[0])), raw(pixels[1]), raw(pixels[2].transpose(2, 0, 1)), raw(pixels[3, ..., 0])]
    values = [record(image, label(3 - i), packed=i % 2 == 0) for i, image in enumerate(images)]
    found = samples(write_database(tmp_path / "val", values).parent, "val", backend=backend, **WHOLE)
    assert found["label"].tolist() == [3, 2, 1, 0]
    assert differences(found["image"], torch.from_numpy(pixels).permute(0, 3, 1, 2)).max() == 0


@pytest.mark.parametrize(
    ("key", "order", "swapped"),
    [(b"%08d_a.jpg", "auto", True), (b"%08d_a.jpg", "rgb", False), (b"%d", "auto", False), (b"%d", "bgr", True)],
)
def test_raw_pixels_of_caffe2s_own_tool_are_bgr(key, order, swapped, tmp_path, capsys):
    write_database(tmp_path / "val", [record(raw(photo(0)), label(i)) for i in range(2)], key)
    found = samples(tmp_path, "val", raw_order=order, **WHOLE)["image"][0].permute(1, 2, 0)
    np.testing.assert_array_equal(found, photo(0)[..., ::-1] if swapped else photo(0))
    assert ("data.raw_order" in capsys.readouterr().out) == (order == "auto")


def test_the_first_batch_from_a_sorted_database_mixes_the_classes(backend, tmp_path):
    image = encoded(as_file(photo(0, 8, 8), "JPEG"))
    write_database(tmp_path / "train", [record(image, label(i // 250)) for i in range(3000)], b"%08d")
    data = ClassificationDataModule(tmp_path, splits=["train"], batch_size=64, image_size=8, backend=backend)
    assert data.classes == [str(number) for number in range(12)]
    assert len(data.train_dataloader()) == 3000 // 64
    assert len(next(iter(data.train_dataloader()))["label"].unique()) >= 11


def test_a_run_trains_on_read_only_databases_with_workers_and_writes_nothing_there(backend, tmp_path):
    root = tmp_path / "data"
    write_database(root / "ilsvrc12_train_lmdb", records([0, 1, 2] * 8))
    write_database(root / "ilsvrc12_val_lmdb", records([2, 0, 2]))
    (root / "classes.txt").write_text("ant\nbee\ncat\n")
    paths = [root, *root.rglob("*")]
    try:
        for path in paths:
            path.chmod(0o555)
        run = train_tiny(root, data__backend=backend, data__workers=1)
    finally:
        for path in paths:
            path.chmod(0o755)
    assert (run.result.step, run.metrics["val/count"]) == (4, 3)
    assert evaluate(run.dir).metrics == pytest.approx(run.metrics)
    assert set(root.rglob("*")) == set(paths[1:])
    assert ClassificationDataModule(root).classes == ["ant", "bee", "cat"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("crane\nant\ncrane", "lines 1 and 3 both name crane"), ("\na\nb", "line 1 is empty"), ("a\nb\n\n", "label 2")],
)
def test_class_names_that_would_merge_or_shift_classes_are_refused(text, cause, tmp_path):
    write_database(tmp_path / "train", records([0, 1, 2]))
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(RecipeError, match=cause):
        samples(tmp_path)


def test_numbers_are_positions_among_the_classes_of_a_network(tmp_path):
    write_database(tmp_path / "val", records([11, 2]))
    classes = [f"class {letter}" for letter in "abcdefghijkl"]
    assert samples(tmp_path, "val", classes=classes)["label"].tolist() == [11, 2]


def test_a_set_is_held_out_of_one_database_and_scored_again(tmp_path):
    run = train_tiny(write_database(tmp_path / "everything", records([0, 1] * 10)))
    assert run.metrics["val/count"] == 4
    assert evaluate(run.dir).metrics == pytest.approx(run.metrics)


@pytest.mark.parametrize("fields", [{"encoded": True}, {"channels": 3, "height": 1, "width": 1}])
def test_a_caffe_database_is_named_as_such(fields, tmp_path):
    write_database(tmp_path / "train", [message("Datum")(data=b"abc", label=1, **fields).SerializeToString()])
    with pytest.raises(RecipeError, match="is a Caffe database, of Datum records, and not a Caffe2 one"):
        samples(tmp_path)


@pytest.mark.parametrize("damaged", [b"\x0a\xff\xff", b"", record(encoded(b"junk"), label(0))])
def test_a_damaged_record_is_named_by_its_key_listed_and_skipped(damaged, backend, tmp_path):
    values = {b"k%d" % position: value for position, value in enumerate(records([0, 1] * 4))}
    write_database(tmp_path / "train", values | {b"k\x00bad": damaged})
    with pytest.raises(RecipeError, match=r"^Cannot read record k\\x00bad in .*train: "):
        samples(tmp_path, backend=backend, batch_size=9)
    assert len(samples(tmp_path, backend=backend, skip_unreadable=True)["label"]) == 8
    [problem] = check("demo_classify", {"data.root": tmp_path}).problems
    assert r"record k\x00bad" in problem


@pytest.mark.parametrize(("keep", "cause"), [(0.5, "is cut off"), (0, "Cannot read the database"), (-1, "no records")])
def test_an_unusable_file_is_refused(keep, cause, tmp_path):
    file = write_database(tmp_path / "train", records([0, 1] * 20) if keep >= 0 else []) / "data.mdb"
    if keep >= 0:
        file.write_bytes(file.read_bytes()[: int(keep * file.stat().st_size)])
    with pytest.raises(RecipeError, match=cause):
        samples(tmp_path)


def test_databases_that_are_in_doubt_are_not_guessed_at(tmp_path, capsys):
    for name in ("one", "two"):
        write_database(tmp_path / name, [])
    with pytest.raises(RecipeError, match="no database named train or val, only one, two"):
        find_databases(tmp_path)
    (tmp_path / "one").rename("train")
    (tmp_path / "val").mkdir()
    assert find_databases(tmp_path) == {"train": tmp_path / "train"}
    assert "leaves out val" in capsys.readouterr().out
    (tmp_path / "two").rename("train_lmdb")
    with pytest.raises(RecipeError, match="two train databases"):
        find_databases(tmp_path)


def test_a_database_is_read_through_once_until_it_changes(tmp_path, monkeypatch):
    folder = write_database(tmp_path / "train", records([5, 7]))
    read_database(folder, pytest.fail)
    with monkeypatch.context() as patch:
        patch.setattr(databases.Caffe2, "scan", None)
        again = pickle.loads(pickle.dumps(read_database(folder, pytest.fail)))
    assert (again.classes, again.images.name(1), again.images.source(1)) == (["5", "7"], "1", as_file(photo(1), "JPEG"))
    del again
    assert read_database(write_database(folder, records([5, 7, 9])), pytest.fail).classes == ["5", "7", "9"]
