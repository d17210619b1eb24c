"""Which shards make which set, and the cache of their indexes."""

import os
import re
import shutil
from pathlib import Path

import psutil
import pytest

from lightning_recipes import RecipeError, check, load_recipe
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.data.formats import index, shards
from lightning_recipes.data.formats.finding import find_shards, find_stored
from lightning_recipes.data.formats.tar import WebDataset
from lightning_recipes.data.table import ReadOptions
from support.databases import as_file, photo, write_photos
from support.shards import read, write_tar, write_wds


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache"


def shard(path, content=None, label=b"0"):
    members = {"k.jpg": content or str(path).encode()} | ({"k.cls": label} if label else {})
    return write_tar(Path(path).absolute(), members, mode="w:gz" if str(path).endswith("gz") else "w")


def touch(names):
    for name in names.split():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    "sets",
    [
        {"train": "in1k-train-0000.tar in1k-train-0001.tar", "val": "in1k-validation-0000.tar"},
        {"train": "train/s-000.tar train/s-002.tar", "val": "valid/s-001.tar", "test": "test/part/a.tar"},
        {"train": "data/train-00000-of-00001-5f3a.parquet", "test": "data/test-00000-of-00001-77aa.parquet"},
        {"train": "9.tar 10.tar", "val": "my_val.tar"},
        {"train": "n01440764.tar n01440767.tar"},
        {"train": "photos-2019.tgz photos-2021.tgz"},
        {"train": "faces/train.rec", "query": "faces/query.rec", "gallery": "faces/gallery.rec"},
    ],
)
def test_sets_come_from_the_names_of_files_and_folders(sets, tmp_path):
    touch(" ".join(sets.values()) + " README.md ._in1k-train-0002.tar .git/lfs/train-0003.tar")
    found = find_shards(tmp_path)
    assert {name: " ".join(str(p.relative_to(tmp_path)) for p in each.paths) for name, each in found.items()} == sets
    assert not any(each.missing for each in found.values())


@pytest.mark.parametrize(
    ("names", "root", "missing"),
    [
        ("t-000.tar t-001.tar t-003.tar", ".", ["t-002.tar"]),
        ("000000.tar.gz 000002.tar.gz", ".", ["000001.tar.gz"]),
        ("t-0.tar t-2.tar", ".", ["t-1.tar"]),
        ("t-00001-of-00003.parquet", ".", ["t-00000-of-00003.parquet", "t-00002-of-00003.parquet"]),
        ("t-1-of-2.rec t-2-of-2.rec", ".", []),
        ("t-000.tar t-001.tar", "t-{000..002}.tar", ["t-002.tar"]),
        ("t-000.tar t-002.tar", "t-{000,002}.tar", []),
        ("t-000.tar t-002.tar", "t-*.tar", []),
    ],
)
def test_a_missing_shard_is_named(names, root, missing, tmp_path):
    touch(names)
    assert [
        re.search(r"([^/]*) is missing", line)[1] for line in find_shards(tmp_path / root)["train"].missing
    ] == missing


def test_a_pattern_is_taken_as_typed_and_one_shard_of_several_brings_a_warning(tmp_path, capsys):
    for number in range(3):
        shard(f"t-{number:02d}.tar")
    for pattern in ("t-{01..02}.tar", "t-{01,02}.tar"):
        root = load_recipe("demo_classify", [f"data.root={pattern}"]).data.root
        assert [name for name, _, _ in read(Path(root))] == ["t-01.tar/k.jpg", "t-02.tar/k.jpg"]
    read(tmp_path / "t-02.tar")
    assert "Only t-02.tar is read, of 3" in capsys.readouterr().out
    with pytest.raises(RecipeError, match=r"No file matches .*The first would be .*t-1.tar"):
        read(tmp_path / "t-{1..2}.tar")


@pytest.mark.parametrize("names", ["a/train-0.parquet b/train-0.parquet", "train.rec train-0.tar"])
def test_two_variants_of_a_set_are_not_mixed(names, tmp_path):
    touch(names)
    with pytest.raises(RecipeError, match="holds two sets of shards"):
        find_shards(tmp_path)


def test_archives_among_images_are_no_shards_and_a_picture_among_shards_is_no_set(tmp_path):
    touch("folder/train.tar folder/devkit.tar.gz folder/metadata.parquet set/train-0000.tar set/assets/banner.png")
    write_photos(tmp_path / "folder/train", 4)
    assert ClassificationDataModule("folder").classes == ["a", "b"]
    assert list(find_shards(tmp_path / "set")) == ["train"]


def test_an_ordinary_archive_is_refused_before_it_is_copied(tmp_path, cache):
    write_tar(tmp_path / "photos.tar.gz", {"cat/1.jpg": b"x", "dog/1.jpg": b"y"}, mode="w:gz")
    with pytest.raises(RecipeError, match=r"have no labels.*unpack it"):
        read(tmp_path)
    assert not cache.exists()


def test_check_lists_each_kind_of_damage_and_a_run_can_go_on_without(tmp_path):
    for number in (0, 1, 2, 4):
        shard(f"train-{number:03d}.tar", as_file(photo(number)), b"%d" % (number % 2))
    Path("train-002.tar").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    os.truncate("train-004.tar", 700)
    shard("val-000.tar", as_file(photo(5)))
    shard("test-000.tar", as_file(photo(6)), b"-1")
    for _ in range(2):  # The second time from the cache.
        found = check("demo_classify", {"data.root": tmp_path})
        assert found.counts == {"train": 2, "val": 1}
        expected = (
            "train-003.tar is missing",
            "train-002.tar is a Git LFS pointer",
            "train-004.tar is cut off at sample k",
        )
        assert all(part in line for part, line in zip(expected, found.problems, strict=True))
    with pytest.raises(RecipeError, match=r"(?s)is missing.*data.skip_unreadable=true"):
        ClassificationDataModule(tmp_path)
    assert len(ClassificationDataModule(tmp_path, skip_unreadable=True).train_set) == 2


def test_only_a_changed_shard_is_indexed_and_copied_again(tmp_path, cache, monkeypatch, capsys):
    scanned, scan = [], WebDataset.scan
    monkeypatch.setattr(
        WebDataset, "scan", lambda self, path, *more: (scanned.append(path.name), scan(self, path, *more))
    )
    paths = [shard(f"t-{number}.tar.gz") for number in range(3)]
    first = read(tmp_path)
    assert re.search(rf"3 shard.* copied once to {cache}.*: about 0.\d kB", capsys.readouterr().out)
    scanned.clear()
    assert (read(tmp_path), scanned, capsys.readouterr().out) == (first, [], "")
    shard(paths[1], b"new and longer", b"5")
    assert (read(tmp_path)[1][1:], scanned) == ((b"new and longer", "5"), ["t-1.tar.gz"])
    assert len(list(cache.rglob("*.images"))) == len(list(cache.rglob("*.npz"))) == 3
    for damaged in ("*.images", "*.npz", "*.*.*"):
        for path in cache.glob(f"shards/*/{damaged}"):
            os.truncate(path, 3)
        assert read(tmp_path)[::2] == first[::2]


def test_shards_that_are_read_in_place_need_no_cache_and_others_need_room(tmp_path, cache, monkeypatch):
    plain, compressed = shard("a.tar"), shard("b.tgz")
    cache.touch()
    assert len(read(plain)) == 1
    with pytest.raises(RecipeError, match=r"Cannot write to .*LIGHTNING_RECIPES_CACHE"):
        read(compressed)
    cache.unlink()
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10))
    with pytest.raises(RecipeError, match=r"copied once to .*: about .* free"):
        read(compressed)


def test_a_shard_that_changes_during_a_run_is_named(tmp_path):
    path = shard("a.tar")
    images = find_stored(path, ReadOptions())["train"]().images
    shard(path, bytes(20_000))
    with pytest.raises(RecipeError, match=r"a.tar/k.jpg: .*a.tar has changed"):
        images.source(0)


def test_many_shards_are_indexed_by_workers_and_read_through_few_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(index, "parallel_workers", lambda: 2)
    monkeypatch.setattr(shards, "_opened", shards.lru_cache(8)(shards._opened.__wrapped__))
    names = [f"t-{number:04d}.tar" for number in range(60)]
    for name in names:
        shard(name)
    assert [content.decode() for _, content, _ in read(tmp_path)] == names
    assert sum(each.path.startswith(str(tmp_path)) for each in psutil.Process().open_files()) == 8
    for name in names[30:32]:
        write_tar(tmp_path / name, {"k.jpg": b"x", "k.png": b"y"})
    with pytest.raises(RecipeError, match=r"^In sample k of .*t-0030.tar, jpg, png could each be the image"):
        read(tmp_path)


def test_a_column_key_on_data_without_columns_brings_a_warning(colours, capsys):
    ClassificationDataModule(colours, label_column="kind")
    assert "data.label_column has no effect" in capsys.readouterr().out


def test_a_shard_in_two_sets_is_refused(tmp_path, capsys):
    for number in range(3):
        shard(f"s-{number}.tar", as_file(photo(number)), b"%d" % (number % 2))
    assert len(ClassificationDataModule("s-{0..1}.tar", val_root="s-{2..2}.tar").train_set) == 2
    with pytest.raises(RecipeError, match=r"s-1.tar is in both train and val"):
        ClassificationDataModule("s-{0..1}.tar", val_root="s-{1..2}.tar")
    ClassificationDataModule(tmp_path, val_root="s-*.tar")
    assert "The val set is the training set" in capsys.readouterr().out


def test_a_url_is_refused_as_such():
    with pytest.raises(RecipeError, match="not from a URL"):
        ClassificationDataModule("s3://bucket.invalid/train-{00..10}.tar")


def test_samples_of_one_name_are_told_apart(tmp_path):
    write_wds(tmp_path / "%d.tar", [{"__key__": key, "jpg": b"x", "cls": 0} for key in "aba"])
    assert [name for name, _, _ in read(tmp_path)] == ["0.tar/a.jpg#0", "0.tar/b.jpg#1", "0.tar/a.jpg#2"]
