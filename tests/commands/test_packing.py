import json
import re
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from lightning_recipes import Interrupted, RecipeError, check, evaluate, pack, train
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.cli import main
from lightning_recipes.commands import pack as packing
from lightning_recipes.data.formats.databases import read_database
from lightning_recipes.data.images import read_image
from support import reid
from support.classification import tiny, train_tiny
from support.databases import as_file, photo, write_photos
from support.loaders import differences, samples
from support.runs import CARRY_ON, REPOSITORY, assert_identical, stop_at, weights


@pytest.fixture
def photos(tmp_path):
    """`val` lacks the first class, so its own list of classes would number them otherwise."""
    write_photos(tmp_path / "photos/train", 36, ["=ant", "bée", "cat (1)"])
    write_photos(tmp_path / "photos/val", 6, ["bée", "cat (1)"], seed=1)
    return tmp_path / "photos"


def left_behind():
    return sorted(path.name for path in Path().iterdir() if path.name != "photos")


@pytest.mark.parametrize("options", [{}, {"decoded": True}, {"max_side": 1000}])
def test_a_folder_and_its_pack_give_the_same_samples(photos, options):
    packed = pack(photos, "packed", options)
    for split in ("train", "val"):
        assert_identical(samples(packed, split, image_size=32), samples(photos, split, image_size=32))
    assert ClassificationDataModule(packed).classes == ["=ant", "bée", "cat (1)"]
    assert check("demo_classify", {"data.root": packed}).counts == {"train": 36, "val": 6}


@pytest.mark.parametrize("decoded", [False, True])
def test_dalis_own_reader_reads_a_pack(photos, decoded):
    dali = pytest.importorskip("nvidia.dali")
    packed, files = pack(photos, "packed", {"decoded": decoded}), sorted(photos.glob("val/*/*"))
    pipeline = dali.Pipeline(batch_size=6, num_threads=1, device_id=None)
    with pipeline:
        pipeline.set_outputs(*dali.fn.readers.caffe2(path=str(packed / "val"), name="records"))
    images, labels = pipeline.run()
    assert pipeline.epoch_size("records") == 6
    assert labels.as_array().ravel().tolist() == [1, 1, 1, 2, 2, 2]
    for position, file in enumerate(files):
        expected = np.asarray(read_image(file)) if decoded else np.fromfile(file, np.uint8)
        np.testing.assert_array_equal(images.at(position), expected)


@pytest.mark.parametrize("decoded", [False, True])
def test_max_side_shrinks_only_what_is_larger(photos, decoded):
    (photos / "val/bée/small.png").write_bytes(as_file(photo(0, 20, 12)))
    (photos / "val/bée/tall.png").write_bytes(as_file(photo(0, 96, 36)))
    packed = pack(photos, "packed", [f"decoded={decoded}", "max_side=32"])
    images = read_database(packed / "val", pytest.fail).images
    sizes = {images.name(index): read_image(images.source(index)).size for index in range(len(images))}
    assert (sizes["bée/000.jpg"], sizes["bée/small.png"], sizes["bée/tall.png"]) == ((32, 23), (12, 20), (12, 32))
    assert differences(*(samples(root, "val", image_size=8)["image"] for root in (photos, packed))).mean() < 8


def test_a_run_goes_on_from_a_pack_of_its_data_with_the_same_held_out_set(photos):
    unbroken = train_tiny(photos / "train")
    with pytest.raises(Interrupted):
        train("demo_classify", tiny(photos / "train", run_dir="run") | stop_at(3))
    resumed = train(resume="run", overrides=CARRY_ON | {"data.root": pack(photos / "train", "packed")})
    assert_identical(weights(resumed), weights(unbroken))
    assert evaluate(unbroken.dir, {"data.root": "packed"}).metrics == pytest.approx(unbroken.metrics)


def test_a_label_file_is_packed(photos):
    rows = [f"{path.relative_to(photos)},{path.stem[-1] < '5'},{path.parts[-3]}" for path in photos.glob("*/*/*")]
    (photos / "list.csv").write_text("\n".join(["path,label,split", *rows]))
    packed = pack(photos / "list.csv", "packed")
    assert ClassificationDataModule(packed).classes == ["False", "True"]
    assert_identical(samples(packed), samples(photos / "list.csv"))


def write_listed(folder):
    reid.write_identities(folder, 12)
    rows = [f"{path.relative_to(folder)},{path.parent.name},door {path.stem}" for path in sorted(folder.glob("*/*"))]
    (folder / "people.csv").write_text("\n".join(["path,identity,camera", *rows]))
    return folder


def write_market(folder):
    for name in ("0000_c1s1_000001_00.png", "-1_c1s1_000001_00.png"):
        reid.write_image(folder / "bounding_box_test" / name, 0)
    return reid.write_market(folder)


@pytest.mark.parametrize("write", [write_market, write_listed, lambda folder: reid.write_identities(folder, 12)])
def test_reid_trains_on_a_pack_as_on_its_folder(write, tmp_path):
    root = write(tmp_path / "people")
    packed = pack(root, "packed", {"decoded": write is write_listed})
    cameras = json.loads((packed / "train/pack.json").read_text())["cameras"]
    assert (cameras is not None) == (write in (write_market, write_listed))
    expected, found = reid.train_tiny(root), reid.train_tiny(packed)
    assert_identical(weights(found), weights(expected))
    assert found.metrics == expected.metrics


def test_the_command_estimates_first_and_workers_change_nothing(photos, capsys):
    (photos.parent / "empty (1)").mkdir()
    assert main(["pack", "input=photos", "output=empty (1)", "decoded=true", "workers=2"]) == 0
    said, written = map(float, re.findall(r"([\d.]+) kB", capsys.readouterr().out))
    assert said == pytest.approx(written, rel=0.2)
    assert sorted(path.name for path in Path("empty (1)").iterdir()) == ["train", "val"]
    assert_identical(samples("empty (1)"), samples(pack(photos, "alone", {"decoded": True, "workers": 0})))


def test_a_bad_image_stops_it_or_is_left_out(photos, capsys):
    (photos / "val/bée/002.jpg").write_bytes(b"junk")
    with pytest.raises(RecipeError, match=r"(?s)^Cannot read .*val/bée/002\.jpg.*skip_unreadable=true"):
        pack(photos, "packed")
    assert left_behind() == []
    packed = pack(photos, "packed", {"skip_unreadable": True})
    assert "Left out 1 val image" in capsys.readouterr().out
    assert_identical(samples(packed, "val"), samples(photos, "val", skip_unreadable=True))


def test_a_pack_under_way_never_looks_whole_and_a_killed_one_is_cleared(photos, monkeypatch):
    write_manifest = packing.write_manifest

    def killed_after_the_first_set(folder, *arguments):
        write_manifest(folder, *arguments)
        assert not Path("packed").exists()
        shutil.copytree(folder.parent, "as it was")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(packing, "write_manifest", killed_after_the_first_set)
        assert main(["pack", "input=photos", "output=packed"]) == 130
    assert left_behind() == ["as it was"]
    Path("as it was").rename(".packed.partial")
    assert len(samples(pack(photos, "packed"), "val")["label"]) == 6
    assert left_behind() == ["packed"]


def test_a_disk_that_is_or_gets_full_leaves_nothing(photos, monkeypatch):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(RecipeError, match=r"^Cannot write .*packed: .*No pack was left"):
            pack(photos, "packed", {"decoded": True, "workers": 0})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(RecipeError, match=r"has 1\.0 kB free"):
        pack(photos, "packed")
    assert left_behind() == []


@pytest.mark.parametrize(
    ("source", "target", "options", "cause"),
    [
        ("nowhere", "packed", {}, "does not exist"),
        ("photos", "photos/packed", {}, "lies in the data set"),
        ("photos/train", "photos/val", {}, "exists already"),
        ("photos/train/bée", "packed", {}, "images but no labels"),
        ("photos", "packed", {"max_size": 3}, "Did you mean max_side"),
        ("photos", "packed", {"task": "super_resolution"}, "no data that can be packed"),
    ],
)
def test_bad_input_is_refused(photos, source, target, options, cause):
    with pytest.raises(RecipeError, match=cause):
        pack(source, target, options)
    assert left_behind() == []
    assert len(list(photos.rglob("*.jpg"))) == 42


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"labels": [0]}, "differ in length"),
        ({"classes": ["one"]}, "labels that it does not name"),
        ({"names": ["a"], "labels": [0]}, "has 36 records"),
        (None, "is damaged"),
    ],
)
def test_a_newer_or_damaged_pack_says_so(photos, change, cause):
    manifest = pack(photos, "packed") / "train/pack.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change) if change else manifest.read_text()[:50])
    with pytest.raises(RecipeError, match=cause):
        samples("packed")


def test_a_pack_of_the_first_format_still_opens():
    data = ClassificationDataModule(REPOSITORY / "tests/fixtures/pack_v1", image_size=4)
    batch = next(iter(data.val_dataloader()[0]))
    assert (data.classes, batch["label"].tolist()) == (["dark", "light"], [0, 1])
    assert batch["image"].flatten(1).unique(dim=1).tolist() == [[10], [240]]
