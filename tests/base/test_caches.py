"""Every cache gives one result, whether it is cold, warm, stale or damaged."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lightning_recipes
from lightning_recipes import RecipeError, load, pack, predict, train
from lightning_recipes.classification import ClassificationDataModule
from lightning_recipes.data.demos import resolve_demo
from lightning_recipes.super_resolution import SuperResolutionDataModule
from lightning_recipes.super_resolution.pixels.cache import _mapped
from support import released
from support.classification import PooledNetwork
from support.runs import REPOSITORY, weights
from support.shards import convert


def replace_unnoticed(path, content):
    """As `cp -p` does with a file of the same size and time."""
    before = path.stat()
    assert len(content) == before.st_size
    assert content != path.read_bytes()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def samples_of(root):
    found = ClassificationDataModule(root, image_size=8, splits=["val"]).scored_sets["val"][0]
    return [(int(each["label"]), each["image"].tolist()) for each in (found.sample(at, 0) for at in range(len(found)))]


class Cache:
    """`result` goes through the cache, and `change_source` makes what it holds stale."""

    def __init__(self, monkeypatch):
        self.data, self.monkeypatch = released.write_data(Path("data").absolute()), monkeypatch

    def files(self):
        return sorted(filter(Path.is_file, Path("cache", self.folder).rglob("[!.]*")))

    def change_source(self):
        replace_unnoticed(self.data / "val/c0/0.bmp", (self.data / "val/c1/1.bmp").read_bytes())


class Pixels(Cache):
    folder = "pixels-v1"

    def result(self):
        found = SuperResolutionDataModule(self.data / "val", splits=["val"]).scored_sets["val"][0]
        _mapped.cache_clear()  # As in a new process.
        return [[pixels.tolist() for pixels in found.aligned(at)] for at in range(len(found))]


class Tars(Cache):
    folder, kind = "shards", "tar"

    def result(self):
        return samples_of("shards" if Path("shards").exists() else convert(self.data, Path("shards"), self.kind))

    def change_source(self):
        """An image moves to another class. A tar file keeps its size."""
        (self.data / "val/c0/0.bmp").rename(self.data / "val/c1/9.bmp")
        for path in convert(self.data, Path("changed"), self.kind).rglob("val*"):
            shard, content = Path("shards", *path.parts[1:]), path.read_bytes()
            if self.kind == "tar":
                replace_unnoticed(shard, content)
            else:
                shard.write_bytes(content)


class Parquet(Tars):
    kind = "parquet"


class Databases(Cache):
    folder = "databases"

    def result(self):
        self.monkeypatch.setattr("lightning_recipes.data.formats.databases._VERIFIED_ONCE_BYTES", 0)
        try:
            return samples_of("packed" if Path("packed").exists() else pack(self.data, "packed"))
        except RecipeError as error:
            return str(error)

    def change_source(self):
        content = bytearray(Path("packed/val/data.mdb").read_bytes())
        content[-1] ^= 1
        replace_unnoticed(Path("packed/val/data.mdb"), content)


class Features(Cache):
    folder = "features"

    def result(self):
        keys = {"data.root": self.data, "data.image_size": 8, "data.workers": 0, "trainer.accelerator": "cpu"}
        keys |= {
            "model._target_": "support.classification.PooledNetwork",
            "model.pretrained": False,
            "head.penalty": 0.1,
        }
        run = train("finetune_frozen", keys)
        return run.metrics, [tensor.tolist() for tensor in weights(run).values()]

    def change_source(self):
        self.monkeypatch.setattr(PooledNetwork, "pool", lambda _, maps: maps.amax((2, 3)))


class Demo(Cache):
    folder = "demo"

    def result(self):
        folder = Path(resolve_demo("demo:few", {"few": released.write_data}))
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.bmp")}

    def change_source(self):
        """It has none, so an earlier version's set stands in."""
        Image.new("RGB", (4, 4)).save("cache/demo/few/val/c0/older.bmp")


class Gallery(Cache):
    """The embeddings that a gallery keeps for its next update."""

    def files(self):
        return sorted(filter(Path.is_file, Path("cache/gallery").glob("*")))

    def result(self):
        model = REPOSITORY / "tests/fixtures/reid_run_v1"
        output = Path(os.environ["LIGHTNING_RECIPES_CACHE"], "gallery")
        predict(model, {"data.batch_size": 1}, input=self.data / "val", output=output)
        found = load(model).match(self.data / "train/c0/0.bmp", output)[0]
        return [(match.path, match.identity, match.score) for match in found]


def flipped(content):
    return bytes(byte ^ (at % 97 == 96 or at == len(content) // 2) for at, byte in enumerate(content))


DAMAGE = {
    "emptied": lambda content: b"",
    "cut off": lambda content: content[: len(content) // 2],
    "flipped": flipped,
    "flipped at the end": lambda content: content[:-9] + flipped(content[-9:]),
}
CACHES = [Pixels, Tars, Parquet, Databases, Features, Demo, Gallery]


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch):
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(Path("cache").absolute()))


def test_every_cache_is_tried():
    """`outputs` and `trusted` hold records of what was done, and `scoring` lasts for one command."""
    source = "".join(path.read_text() for path in Path(lightning_recipes.__file__).parent.rglob("*.py"))
    named = set(re.findall(r'(?:CacheFile\(|reserve\(|cache_folder\(\) / |_KIND = )"([\w-]+)"', source))
    assert named - {"outputs", "trusted", "scoring"} == {kind.folder for kind in CACHES if kind is not Gallery}


@pytest.mark.parametrize("kind", CACHES)
def test_cold_warm_damaged_and_stale_give_one_result(kind, monkeypatch, capsys):
    cache = kind(monkeypatch)
    cold = cache.result()
    stamps = {path: path.stat().st_mtime_ns for path in cache.files()}
    assert stamps
    assert cache.result() == cold
    assert kind is Gallery or stamps == {path: path.stat().st_mtime_ns for path in cache.files()}

    for damage in DAMAGE.values():
        for suffix in sorted({path.suffix for path in cache.files()}):
            for path in (path for path in cache.files() if path.suffix == suffix):
                path.write_bytes(damage(path.read_bytes()))
            assert cache.result() == cold, (damage, suffix)
    assert "not cached" not in capsys.readouterr().out

    cache.change_source()
    stale = cache.result()
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(Path("another").absolute()))
    assert stale == cache.result()
    assert stale != cold or kind is Demo


@pytest.mark.parametrize("row", [np.full(4, np.nan, "f4").tobytes(), bytes(8), bytes(16), b"", None, "text"])
def test_a_damaged_row_of_features_is_computed_again(row, monkeypatch, capsys):
    cache = Features(monkeypatch)
    cold = cache.result()
    with closing(sqlite3.connect(*cache.files())) as database, database:
        database.execute("UPDATE features SET value = ? WHERE rowid IN (3, 4)", [row])
    for computed in (2, 0):
        capsys.readouterr()
        assert cache.result() == cold
        assert f"Features {computed} computed" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [Pixels, Parquet, Features])
def test_a_run_says_so_before_it_writes_much(kind, monkeypatch, capsys):
    for module in ("base.cache", "networks.features"):
        monkeypatch.setattr(f"lightning_recipes.{module}.ANNOUNCED_BYTES", 100)
    cache = kind(monkeypatch)
    for is_cold in (True, False):
        cache.result()
        assert bool(re.search(rf"Note .*cache/{kind.folder}", capsys.readouterr().out)) == is_cold


def test_a_disk_without_room_is_refused_before_anything_is_decoded(monkeypatch):
    cache, usage = Pixels(monkeypatch), shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10))
    with pytest.raises(RecipeError, match="LIGHTNING_RECIPES_CACHE"):
        cache.result()
    assert not cache.files()
