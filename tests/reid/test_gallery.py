import csv
import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from lightning_recipes import RecipeError, evaluate, export, load, predict
from lightning_recipes.cli import main
from lightning_recipes.core.writing import Journal
from lightning_recipes.networks import features
from lightning_recipes.reid import Embedding, IdentityGallery, Reidentifier
from lightning_recipes.reid.gallery import storage
from lightning_recipes.reid.gallery.gallery import identities_in_names
from support.reid import train_tiny, write_identities, write_image, write_market
from support.runs import REPOSITORY

FIXTURES = REPOSITORY / "tests" / "fixtures"
RELEASED = FIXTURES / "reid_run_v1"


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    return write_market(tmp_path_factory.mktemp("market"), scored=12)


@pytest.fixture(scope="module")
def run(market, tmp_path_factory):
    return train_tiny(market, run_dir=tmp_path_factory.mktemp("run"), model__neck=True, trainer__max_epochs=4).dir


@pytest.fixture(scope="module")
def other(market, tmp_path_factory):
    return train_tiny(market, run_dir=tmp_path_factory.mktemp("other"), seed=1, trainer__max_steps=1).dir


@pytest.fixture
def people(tmp_path):
    write_identities(tmp_path / "asked", 6, 1, seed=1)
    return write_identities(tmp_path / "people", 4)


@pytest.fixture
def seen(monkeypatch):
    """A 1 for each image that `predict` embeds and keeps."""
    sizes, add = [], Journal.add
    monkeypatch.setattr(Journal, "add", lambda *arguments: sizes.append(1) or add(*arguments))
    return sizes


def rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def matches(run, gallery, **more):
    found = rows(predict(run, **{"input": "asked", "gallery": gallery, "output": "m.csv", "top_k": 3} | more))
    return [row | {"score": pytest.approx(float(row["score"]), abs=1e-5)} for row in found]


def plain(found):
    return [row | {"score": row["score"].expected} for row in found]


@pytest.mark.parametrize("keys", [{}, {"scoring.rerank": True}, {"false_accept": 0.5}])
def test_a_saved_gallery_gives_the_fresh_ones_matches_with_the_images_gone(keys, run, people):
    shutil.copy(people / "person 0/0.png", "asked/copy.png")
    fresh, among_themselves = matches(run, people, **keys), matches(run, people, input=people, **keys)
    predict(run, input=people, output="saved")
    assert plain(matches(run, "saved", input=people, **keys)) == among_themselves
    assert all(row["query"] != row["match"] for row in among_themselves)
    shutil.rmtree(people)
    assert plain(matches(run, "saved", **keys)) == fresh
    assert list(fresh[0]) == ["query", "rank", "match", "score", "identity", "accepted"]
    assert all(row["identity"] == Path(row["match"]).parent.name for row in fresh)
    assert {row["accepted"] for row in fresh} == ({"true", "false"} if "false_accept" in keys else {""})


def test_a_second_run_embeds_only_what_changed(run, people, seen):
    predict(run, input=people, output="saved")
    write_image(people / "person 0/0.png", "someone else")
    write_image(people / "new/0.png", "new")
    (people / "new/bad.png").write_text("no image")
    shutil.rmtree(people / "person 3")
    for embedded in (2, 0):
        seen.clear()
        predict(run, input=people, output="saved", skip_unreadable=True)
        assert sum(seen) == embedded
    predict(run, input=people, output="fresh", skip_unreadable=True)
    assert rows("saved/paths.csv") == rows("fresh/paths.csv")
    np.testing.assert_allclose(np.load("saved/embeddings.npy"), np.load("fresh/embeddings.npy"), atol=1e-5)
    assert sorted(os.listdir("saved")) == ["embeddings.npy", "gallery.json", "paths.csv"]  # noqa: PTH208


def test_a_kill_at_any_rename_leaves_a_whole_gallery(run, people, monkeypatch):
    """The folder is copied as it stands before each rename, which is what a kill there would leave."""
    model, copies = load(run), count()
    predict(run, input=people, output="saved")
    old = IdentityGallery.open("saved", model).paths
    write_image(people / "a/0.png", "new")
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            move = getattr(Path, name)
            patch.setattr(
                Path, name, lambda *a, move=move: shutil.copytree("saved", f"kill{next(copies)}") and move(*a)
            )
        predict(run, input=people, output="saved")
    new, states = IdentityGallery.open("saved", model).paths, []
    for folder in sorted(Path().glob("kill*")):
        gallery = IdentityGallery.open(folder, model)
        states.append([old, new].index(gallery.paths))
        found = gallery.match([np.array(Image.open(path)) for path in gallery.paths], top_k=1)
        assert [best.path for (best,) in found] == gallery.paths
        predict(run, input=people, output=folder)
        assert {p.name: p.read_bytes() for p in folder.iterdir()} == {
            p.name: p.read_bytes() for p in Path("saved").iterdir()
        }
    assert states == [0, 0, 0, 0, 1, 1, 1]


def test_another_models_gallery_is_refused(run, other, people, seen):
    predict(run, input=people, output="saved")
    with pytest.raises(RecipeError, match="made by another model"):
        matches(other, "saved")
    with pytest.raises(RecipeError, match=r"this model under scoring\.flip=false"):
        matches(run, "saved", **{"scoring.flip": True})
    seen.clear()
    predict(other, input=people, output="saved")
    assert sum(seen) == 12
    assert matches(other, "saved")


def test_an_export_shares_its_checkpoints_gallery_and_threshold(run, people):
    predict(run, input=people, output="saved")
    export(run, {"trainer.limit_val_batches": 0}, output="model.onnx")
    assert plain(matches("model.onnx", "saved", false_accept=0.5)) == matches(run, "saved", false_accept=0.5)


def test_the_embeddings_of_release_0_1_serve_as_a_gallery(run, other, people, capsys):
    files, expected = sorted(people.rglob("*.png")), matches(run, people)
    Path("saved").mkdir()
    np.save("saved/embeddings.npy", [each.vector for each in load(run).predict(files)])
    Path("saved/paths.csv").write_text("".join(f"{line}\r\n" for line in ["path", *files]))
    with pytest.raises(RecipeError, match="made by another model"):
        matches(other, "saved")
    predict(run, {"append": True}, input="asked", output=shutil.copytree("saved", "grown"))
    assert not Path("grown/backup").exists()
    shutil.rmtree(people)
    assert plain(matches(run, "saved")) == expected
    assert "does not say which model" in capsys.readouterr().out
    assert len(rows(predict(run, input="asked", output="saved") / "paths.csv")) == 6


def test_a_stored_gallery_opens():
    gallery = IdentityGallery.open(FIXTURES / "gallery_v1", load(RELEASED))
    [[best]] = gallery.match(np.full((8, 4, 3), 255, np.uint8), top_k=1)
    assert (gallery.identities, best.identity, best.score) == (["black", "white"], "white", pytest.approx(1, abs=1e-4))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("embeddings.npy", lambda content: content[:-9], "damaged"),
        ("embeddings.npy", lambda content: content[:-24] + bytes(24), "have changed since"),
        ("paths.csv", lambda content: b"".join(content.splitlines(True)[:-1]), "has 11 rows"),
        ("paths.csv", lambda content: content.replace(b"0.png", b"7.png"), "have changed since"),
        ("gallery.json", lambda content: content[:30], "damaged"),
        ("gallery.json", lambda content: content.replace(b'version": 1', b'version": 2'), "format version 2"),
    ],
)
def test_a_damaged_gallery_is_refused(name, change, message, run, people):
    path = predict(run, input=people, output="saved") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(RecipeError, match=message):
        matches(run, "saved")


def test_identities_come_from_a_label_file(run, tmp_path):
    for name in "abc":
        write_image(tmp_path / "flat" / f"{name}.png", name)
    Path("flat/who.csv").write_text("file;person\nb.png;=Bo\na.png;Åsa\n", "utf-16")
    assert [row["identity"] for row in rows(predict(run, input="flat", output="all") / "paths.csv")] == [
        "Åsa",
        "'=Bo",
        "",
    ]
    predict(run, input="flat/who.csv", output="listed")
    for source in ("listed", "flat/who.csv"):
        assert IdentityGallery.open(source, load(run)).identities == ["=Bo", "Åsa"]
        assert matches(run, source, input="flat/b.png")[0]["identity"] == "Åsa"


def test_other_tables_in_the_folder_and_a_shards_name_give_no_identities(run, people, seen):
    expected = [f"person {number // 3}" for number in range(12)]
    with tarfile.open("people.tar", "w") as archive:
        for path in sorted(people.rglob("*.png")):
            archive.add(path, path.relative_to(people))
    (people / "empty.csv").touch()
    (people / "old.csv").write_text("path,identity\ngone.png,ann\n")
    for source, embedded in ((people, 12), ("people.tar", 12), ("people.tar", 0)):
        seen.clear()
        found = rows(predict(run, input=source, output="saved") / "paths.csv")
        assert ([row["identity"] for row in found], sum(seen)) == (expected, embedded)


@pytest.mark.parametrize(
    ("names", "identities"),
    [
        ("ann/1.jpg bo/day/2.jpg loose.jpg", ["ann", "bo", ""]),
        ("ann/1.jpg ann/2.jpg", ["ann", "ann"]),
        ("archive/ann/1.jpg archive/bo/1.jpg", ["ann", "bo"]),
        ("0002_c1s1_1.jpg 0000_c1s1_1.jpg -1_c2s1_1.jpg", ["0002", "", ""]),
    ],
)
def test_identities_come_from_names(names, identities):
    assert identities_in_names(names.split()) == identities


def test_python_code_adds_removes_matches_and_saves(run, other, people):
    model, pixels = load(run), np.array(Image.open("asked/person 5/0.png"))
    gallery = IdentityGallery.open(predict(run, input=people, output="saved"), model)
    gallery.add(pixels, "guest")
    gallery.add(model.predict(["people/person 0/0.png"]), ["renamed"])
    assert (gallery.remove(identity="person 1"), gallery.remove("people/person 2/0.png"), len(gallery)) == (3, 1, 9)
    before = gallery.match([pixels, "asked/person 0/0.png"], top_k=99)
    assert (before[0][0].identity, before[0][0].path, len(before[0])) == ("guest", None, 9)
    assert {match.identity for match in before[1]} == {"guest", "renamed", "person 0", "person 2", "person 3"}
    gallery.save()
    assert model.match([pixels, "asked/person 0/0.png"], "saved", top_k=99) == before
    with pytest.raises(RecipeError, match=r"were edited.*person 0/0\.png"):
        predict(run, input=people, output="saved")
    gallery.add("people/person 0/0.png", "person 0")
    gallery.save()
    with pytest.raises(RecipeError, match="added from memory"):
        predict(other, input=people, output="saved")
    assert IdentityGallery.open(predict(run, input=people, output="saved"), model).identities[12:] == ["guest"]
    assert len(IdentityGallery.open(IdentityGallery(model).save("empty"), model)) == 0
    for call, message in [
        (lambda: gallery.remove(identity="gest"), "Did you mean guest"),
        (lambda: gallery.remove("nowhere.png"), "has no image"),
        (lambda: gallery.add([pixels], ["a", "b"]), "2 identities for 1 images"),
        (lambda: gallery.add(Embedding(None, np.ones(3))), "has 6 values"),
        (lambda: IdentityGallery(model).match(pixels), "holds no images"),
        (lambda: IdentityGallery(model).save(), "needs a folder"),
        (lambda: load(other).match(pixels, gallery), "another model"),
        (lambda: matches(run, "empty"), "holds no images"),
    ]:
        with pytest.raises(RecipeError, match=message):
            call()


@pytest.mark.parametrize("threads", [2, 1])
@pytest.mark.parametrize("top_k", [1, 3, 20, 500])
def test_the_search_is_exact(top_k, threads, monkeypatch):
    for name, value in (("_BLOCK", 22), ("_GROUP", 4), ("_QUERIES", 7)):
        monkeypatch.setattr(features, name, value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    generator = torch.Generator().manual_seed(0)
    queries, first, second = (functional.normalize(torch.randn(n, 8, generator=generator)) for n in (30, 150, 61))
    kept = torch.randperm(211, generator=generator)[:190]
    vectors = (storage.Vectors.of(first.numpy()) + storage.Vectors.of(second.numpy())).subset(kept.numpy())
    expected = (queries @ torch.cat([first, second])[kept].T).topk(min(top_k, 190))
    torch.testing.assert_close(features.nearest_rows(queries, vectors, top_k), tuple(expected))


def test_a_rate_needs_enough_validation_scores_of_this_very_model(run, market, people, capsys):
    with pytest.raises(RecipeError, match=r"too small to estimate false_accept=0\.0001 .* Use false_accept=0\.\d+ or"):
        matches(run, people, false_accept=1e-4)
    with pytest.raises(RecipeError, match="needs gallery="):
        predict(run, input=people, output="saved", false_accept=0.5)
    flip = {"scoring.flip": True}
    for model, keys, message in ((run, flip, "under scoring.flip=false"), (RELEASED, {}, "has none")):
        with pytest.raises(RecipeError, match=message):
            matches(model, people, false_accept=0.5, **keys)
        evaluate(model, keys | {"data.root": market}, output="scores.json")
        assert matches(model, people, false_accept=0.5, calibration="scores.json", **keys)[0]["accepted"]
    with pytest.raises(RecipeError, match="of another model"):
        matches(run, people, false_accept=0.5, calibration="scores.json")
    Path("scores.json").write_text(json.dumps({"details": {}}))
    with pytest.raises(RecipeError, match="holds no calibration"):
        matches(run, people, false_accept=0.5, calibration="scores.json")
    main(["predict", "--help"])
    usage = capsys.readouterr().out
    assert all(f"{key}=" in usage for key in ("top_k", "gallery", "false_accept", "calibration"))


def test_edited_identities_and_a_hidden_folder_of_the_users_are_not_lost(run, people):
    Path("saved/.next").mkdir(parents=True)
    Path("saved/.next/page.js").touch()
    table = predict(run, input=people, output="saved") / "paths.csv"
    assert Path("saved/.next/page.js").is_file()
    table.write_text(table.read_text().replace(",person 1,", ",Bo,"))
    edited = table.read_text()
    with pytest.raises(RecipeError, match=r"were edited.*person 1/0\.png.*overwrite=true"):
        predict(run, input=people, output="saved")
    assert table.read_text() == edited
    predict(run, input=shutil.copy(table, "who.csv"), output="saved")
    assert [row["identity"] for row in rows(table)].count("Bo") == 3
    table.write_text(table.read_text().replace(",Bo,", ",Al,"))
    predict(run, input=people, output="saved", overwrite=True)
    assert rows(table)[3]["identity"] == "person 1"


def test_a_file_that_python_code_enrolled_from_elsewhere_is_not_dropped(run, people):
    gallery = IdentityGallery.open(predict(run, input=people, output="saved"), load(run))
    gallery.add("asked/person 5/0.png", "Ann")
    gallery.save()
    (people / "person 0/0.png").unlink()
    with pytest.raises(RecipeError, match=r"those of \S*asked/person 5/0\.png would be lost"):
        predict(run, input=people, output="saved")
    assert len(rows(predict(run, input=people, output="saved", overwrite=True) / "paths.csv")) == 11


def test_a_new_photo_under_an_enrolled_ones_name_is_matched_with_it(run, people):
    gallery, shot = IdentityGallery(load(run)), Path(shutil.copy(people / "person 0/0.png", "shot.png"))
    gallery.add(shot, "Ann")
    os.utime(shot, (0, 0))
    assert gallery.match(shot) == [[]]
    Image.fromarray(255 - np.array(Image.open(shot))).save(shot)
    assert [match.identity for match in gallery.match(shot)[0]] == ["Ann"]


def identities(folder, model):
    return sorted(set(IdentityGallery.open(folder, model).identities))


def test_append_adds_and_drops_nothing(run, people, seen):
    predict(run, input=people, output="saved")
    shutil.rmtree(people / "person 3")
    write_image(Path("more/Ann/0.png"), "Ann")
    write_image(people / "person 0/0.png", "a better photo")
    seen.clear()
    assert main(["predict", f"checkpoint={run}", "input=more", "output=saved", "append=true"]) == 0
    assert not Path("saved/backup").exists()
    predict(run, input=people / "person 0/0.png", output="saved", append=True)
    assert (sum(seen), len(rows("saved/paths.csv")), len(rows("saved/backup/paths.csv"))) == (2, 13, 13)
    model = load(run)
    assert identities("saved", model) == ["Ann", *(f"person {number}" for number in range(4))]
    [[best]] = model.match(np.array(Image.open(people / "person 0/0.png")), "saved", top_k=1)
    assert (best.identity, best.score) == ("person 0", pytest.approx(1, abs=1e-5))


def test_append_refuses_what_it_cannot_add_to(run, other, people):
    predict(run, input=people, output="saved")
    with pytest.raises(RecipeError, match="another model"):
        predict(other, input="asked", output="saved", append=True)
    with pytest.raises(RecipeError, match="takes no gallery"):
        matches(run, "saved", append=True)
    os.truncate("saved/embeddings.npy", 200)
    with pytest.raises(RecipeError, match="damaged"):
        predict(run, input="asked", output="saved", append=True)


@pytest.mark.parametrize("how", ["another folder", "one of its files", "save", "damaged"])
def test_a_gallery_that_would_lose_entries_is_kept_as_a_backup(how, run, people, capsys):
    saved = predict(run, input=people, output="saved")
    if how == "damaged":
        os.truncate(saved / "embeddings.npy", 200)
    before = {path.name: path.read_bytes() for path in saved.iterdir()}
    if how == "save":
        IdentityGallery.open("asked", load(run)).save("saved")
    else:
        source = {"another folder": "asked", "one of its files": people / "person 0/0.png", "damaged": people}[how]
        predict(run, input=source, output="saved")
    assert f"kept in {saved / 'backup'}" in capsys.readouterr().out
    assert {path.name: path.read_bytes() for path in (saved / "backup").iterdir()} == before
    assert len(IdentityGallery.open("saved", load(run))) == {"one of its files": 1, "damaged": 12}.get(how, 6)


@pytest.mark.parametrize("removed", [1, 4])
def test_a_save_that_would_undo_anothers_is_refused(removed, run, people):
    model, saved = load(run), predict(run, input=people, output="saved")
    first, second = (IdentityGallery.open(saved, model) for _ in range(2))
    for number in range(removed):
        first.remove(identity=f"person {number}")
    first.save()
    second.add("asked/person 5/0.png", "Ann")
    with pytest.raises(RecipeError, match="has changed since"):
        second.save()
    assert identities(saved, model) == [f"person {number}" for number in range(removed, 4)]
    assert "Ann" in identities(second.save(overwrite=True), model)


def test_of_writers_at_once_each_save_that_succeeds_survives(run):
    model, succeeded = load(run), []
    IdentityGallery(model).save("saved")

    def enrol(name):
        with suppress(RecipeError):
            gallery = IdentityGallery.open("saved", model)
            gallery.add(Embedding(None, np.eye(model.features, dtype=np.float32)[0]), name)
            gallery.save()
            succeeded.append(name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enrol, map(str, range(40))))
    assert identities("saved", model) == sorted(succeeded) != []


@pytest.mark.parametrize(("bit", "release"), [(0, None), (22, None), (30, None), (31, None), (30, "0.2")])
def test_a_flipped_bit_in_any_row_is_found_and_enrolling_again_mends_it(bit, release, run, tmp_path, seen):
    model, people = load(run), write_identities(tmp_path / "many", 24)
    saved = predict(run, input=people, output="saved")
    if release:
        manifest = json.loads((saved / "gallery.json").read_text())
        del manifest["row_sums"], manifest["paths_crc32"]
        (saved / "gallery.json").write_text(json.dumps(manifest))
    sound = np.load(saved / "embeddings.npy")
    for row in range(len(sound)):
        flipped = sound.copy()
        flipped.view(np.uint32)[row, row % model.features] ^= np.uint32(1 << bit)
        np.save(saved / "embeddings.npy", flipped)
        with pytest.raises(RecipeError, match="damaged"):
            IdentityGallery.open(saved, model)
    seen.clear()
    predict(run, input=people, output="saved")
    assert sum(seen) == (72 if release else 1)
    np.testing.assert_allclose(np.load(saved / "embeddings.npy"), sound, atol=1e-5)


def test_adding_an_image_does_not_go_over_the_others(run, monkeypatch):
    gallery, handled, subset = IdentityGallery(load(run)), [], storage.Entries.subset
    monkeypatch.setattr(storage.Entries, "subset", lambda self, at: handled.append(len(self)) or subset(self, at))
    vectors = np.eye(gallery.model.features, dtype=np.float32)
    for number in range(100):
        gallery.add(Embedding(Path(f"{number % 60}.png"), vectors[number % 2]), number)
        assert len(gallery) == min(number + 1, 60)
    assert gallery.identities == list(map(str, range(40, 100)))
    assert sum(handled) <= 100


def change_the_networks_code(monkeypatch):
    forward = Reidentifier.forward
    monkeypatch.setattr(Reidentifier, "forward", lambda self, images: forward(self, 255 - images.flip(1)))


def test_a_change_in_the_networks_code_is_noticed(run, people, monkeypatch, capsys):
    predict(run, input=people, output="saved")
    change_the_networks_code(monkeypatch)
    matches(run, "saved")
    assert "under other code" in capsys.readouterr().out
    for name in ("saved", "fresh"):
        predict(run, input=people, output=name)
    np.testing.assert_array_equal(np.load("saved/embeddings.npy"), np.load("fresh/embeddings.npy"))


def test_unfinished_rows_are_not_reused_after_a_change_in_the_code(run, people, monkeypatch, capsys):
    (bad := people / "z.png").write_text("No image.")
    with pytest.raises(RecipeError, match="are kept in"):
        predict(run, {"data.batch_size": 2}, input=people, output="saved")
    bad.unlink()
    change_the_networks_code(monkeypatch)
    predict(run, input=people, output="saved")
    assert "Continuing" not in capsys.readouterr().out


def test_images_in_its_folder_never_hide_what_else_a_gallery_holds(run, people):
    predict(run, input=people, output="saved")
    before = matches(run, "saved")
    shutil.copy(people / "person 0/0.png", "saved/logo.png")
    assert plain(matches(run, "saved")) == before


def test_losing_every_entry_or_an_added_column_makes_a_backup(run, people):
    predict(run, input=people, output="saved")
    lines = Path("saved/paths.csv").read_text().splitlines()
    Path("saved/paths.csv").write_text("".join(f"{line},note\n" for line in lines))
    predict(run, input=people, output="saved")
    assert rows("saved/backup/paths.csv")[0]["note"] == "note"
    for path in list(people.glob("*/*.png")):
        path.rename(path.with_stem(f"new {path.stem}"))
    predict(run, input=people, output="saved")
    assert len(rows("saved/backup-2/paths.csv")) == len(lines) - 1


def test_appending_images_with_no_identity_brings_a_warning(run, people, capsys):
    predict(run, input=people, output="saved")
    predict(run, input="asked/person 5", output="saved", append=True)
    assert "have no identity" in capsys.readouterr().out
