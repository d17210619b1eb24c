import os
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_recipes import RecipeError
from lightning_recipes.super_resolution.data import SuperResolutionDataModule
from lightning_recipes.super_resolution.pixels import cache
from support.super_resolution import photo, save, write_photos


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def decoded(store, monkeypatch):
    names, read = [], cache.read_bitmap
    monkeypatch.setattr(cache, "read_bitmap", lambda path, *more: names.append(Path(path).name) or read(path, *more))
    return names


def images(root, **keys):
    return SuperResolutionDataModule(root, splits=["val"], **keys).scored_sets["val"][0]


def assert_holds(samples, *expected):
    for index, pixels in enumerate(expected):
        np.testing.assert_array_equal(samples.aligned(index)[1], pixels)


def test_each_file_is_decoded_once_and_its_folder_is_left_alone(tmp_path, decoded):
    files = write_photos(tmp_path / "data", 3)
    (tmp_path / "data").chmod(0o555)
    images(tmp_path / "data")
    sent = pickle.dumps(images(tmp_path / "data", scale=4))
    assert len(sent) < photo().nbytes
    assert_holds(pickle.loads(sent), *(photo(seed=n) for n in range(3)))
    assert sorted(decoded) == [file.name for file in files]
    assert sorted((tmp_path / "data").iterdir()) == files


def test_a_changed_file_is_noticed_even_with_its_old_size_and_time(tmp_path, store, decoded):
    save(tmp_path / "data/a.bmp", photo())
    file = save(tmp_path / "data/b.bmp", photo())
    assert_holds(images(tmp_path / "data"), photo(), photo())
    before = file.stat()
    file.write_bytes(save(tmp_path / "new.bmp", photo(seed=1)).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_holds(images(tmp_path / "data"), photo(), photo(seed=1))
    assert sorted(decoded) == ["a.bmp", "b.bmp", "b.bmp"]
    assert len(list(store.rglob("*.npy"))) == 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_build_that_is_killed_in_mid_write_carries_on(tmp_path, store, decoded, monkeypatch):
    write_photos(tmp_path / "data", 3)
    monkeypatch.setattr("lightning_recipes.base.workers.usable_cores", lambda: 1)
    if (child := os.fork()) == 0:
        whole = np.save

        def die_in_the_second_image(file, pixels):
            whole(file, pixels)
            if len(decoded) == 2:
                file.truncate(200)
                os.kill(os.getpid(), 9)

        try:
            np.save = die_in_the_second_image
            images(tmp_path / "data")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9
    assert len(list(store.rglob("*.partial"))) == 1
    assert_holds(images(tmp_path / "data"), *(photo(seed=n) for n in range(3)))
    assert decoded == ["0001.png", "0002.png"]
    assert not list(store.rglob("*.partial"))


def test_a_damaged_or_emptied_cache_is_built_again(tmp_path, store):
    write_photos(tmp_path / "data", 2)
    images(tmp_path / "data")
    for length, entry in zip((0, 50, 200, 500), store.rglob("*.npy"), strict=True):
        os.truncate(entry, length)
    samples = images(tmp_path / "data")
    assert_holds(samples, photo())
    shutil.rmtree(store)
    assert_holds(samples, photo(), photo(seed=1))


def test_there_may_be_more_images_than_open_files(tmp_path, store):
    write_photos(tmp_path / "data", 30, height=16, width=16)
    samples, limits = images(tmp_path / "data"), resource.getrlimit(resource.RLIMIT_NOFILE)
    with Path(os.devnull).open() as lowest_free:
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free.fileno() + 20, limits[1]))
    try:
        assert_holds(samples, *(photo(16, 16, seed=n) for n in range(30)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_cut_off_files_and_an_unwritable_cache_are_named(tmp_path, store):
    for file in write_photos(tmp_path / "data", 3)[1:]:
        os.truncate(file, 500)
    with pytest.raises(RecipeError, match=r"(?s)0001\.png.*0002\.png"):
        images(tmp_path / "data")
    shutil.rmtree(store)
    store.write_text("a file in the way")
    with pytest.raises(RecipeError, match=r"^Cannot write .* Set LIGHTNING_RECIPES_CACHE"):
        images(tmp_path / "data")


def test_threads_never_read_headers_at_once(tmp_path, store, monkeypatch):
    """NumPy parses them with `ast`, which Python 3.11 does not guard against other threads."""
    load, is_locked = np.load, []
    monkeypatch.setattr(
        np, "load", lambda *a, **k: is_locked.append(cache._ONE_HEADER_AT_A_TIME.locked()) or load(*a, **k)
    )
    write_photos(tmp_path / "data", 3)
    images(tmp_path / "data")
    assert set(is_locked) == {True}
