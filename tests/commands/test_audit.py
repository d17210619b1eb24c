import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from lightning_recipes import RecipeError, audit, check, export, train
from lightning_recipes.classification import ClassificationDataModule
from lightning_recipes.classification import audit as auditing
from lightning_recipes.classification.audit import judge_labels
from lightning_recipes.cli import main
from lightning_recipes.data.listing import FileList
from lightning_recipes.data.splits.copies import SIGNATURE_SIZE
from lightning_recipes.data.table import SampleTable
from support.classification import tiny, train_tiny
from support.hub import write_model
from support.photos import copy_of, photo, pixel_network, save
from support.runs import as_arguments
from support.shards import convert

COLOURS = {"red": (120, 0, 0), "green": (0, 120, 0), "blue": (0, 0, 120)}


def tinted(number, *colours):
    tint = np.sum([COLOURS[name] for name in colours], axis=0)
    return Image.fromarray((np.asarray(photo(number)) // 2 + tint).astype(np.uint8))


def write_photos(root):
    """Two wrong labels, a copy across splits, and a stranger."""
    images = {
        f"{('train', 'train', 'val', 'test')[n % 4]}/{name}/{n}.png": tinted(n, name)
        for n, name in enumerate([*COLOURS] * 24)
    }
    images |= {"train/red/wrong.png": tinted(100, "blue"), "test/green/<b>é, wrong.png": tinted(101, "red")}
    images["val/red/copy.jpg"] = copy_of(images["train/red/0.png"], 2)
    images["train/red/stranger.png"] = Image.fromarray(np.uint8(np.eye(6)[..., None] * [255, 0, 0])).resize((60, 60), 0)
    save(root, images)
    return root


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


def keys(root, **more):
    torch.save(pixel_network(3).state_dict(), "pixels.pt")
    network = {"model._target_": "support.photos.pixel_network", "init_from": "pixels.pt", "init_exclude": ["2"]}
    data = {"root": root, "image_size": 24, "crop_ratio": 1, "workers": 0, "mean": [0] * 3, "std": [1] * 3} | more
    return network | {"trainer.accelerator": "cpu"} | {f"data.{key}": value for key, value in data.items()}


def run(root, output="audit", overwrite=False, **more):
    return audit("demo_classify", keys(root, **more), output=output, overwrite=overwrite)


def rows(name, folder="audit"):
    with Path(folder, f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def names(table, column="path"):
    return [Path(row[column]).name for row in table]


def test_it_finds_what_was_planted_in_any_split_and_changes_nothing(photos, capsys):
    (photos / "val/red/broken.png").write_bytes(b"no image")
    before = {path: path.read_bytes() for path in photos.rglob("*.*")}
    assert main(["audit", "recipe=demo_classify", *as_arguments(keys(photos)), "output=audit"]) == 0
    labels, said = rows("labels"), capsys.readouterr().out
    assert list(labels[0]) == ["path", "label", "suggested", "score", "split"]
    assert {(row["split"], row["label"], row["suggested"]) for row in labels[:2]} == {
        ("train", "red", "blue"),
        ("test", "green", "red"),
    }
    assert sorted(labels, key=lambda row: -float(row["score"])) == labels
    assert {Path(row["path"]) for row in labels} == before.keys() - {photos / "val/red/broken.png"}
    assert (names(rows("duplicates")), names(rows("duplicates"), "other")) == (["0.png"], ["copy.jpg"])
    assert names(rows("outliers"))[0] == "stranger.png"
    assert all(text in said for text in ("broken.png", "1 across splits"))
    page = Path("audit/report.html").read_text("utf-8")
    assert all(text in page for text in ("test/green/&lt;b&gt;é, wrong.png", "val/red/copy.jpg", "stranger.png"))
    assert {path: path.read_bytes() for path in photos.rglob("*.*")} == before


def test_the_corrected_table_is_a_label_file_that_keeps_the_splits_and_is_never_lost(photos, capsys):
    run(photos)
    run(photos)
    table = Path("audit/labels.csv")
    table.write_text(corrected := table.read_text("utf-8").replace("wrong.png,red", "wrong.png,blue"), "utf-8")
    before = check("demo_classify", {"data.root": photos})
    after = check("demo_classify", {"data.root": table})
    assert (after.counts, len(after.problems)) == (before.counts, len(before.problems))
    assert after.balance["train"]["blue"] == before.balance["train"]["blue"] + 1
    with pytest.raises(RecipeError, match=r"labels\.csv exists .* overwrite=true"):
        run(photos)
    with pytest.raises(RecipeError, match="would change the data"):
        run(table, overwrite=True)
    assert table.read_text("utf-8") == corrected
    assert "wrong.png" not in names(rows("labels", run(table, "again"))[:2])


@pytest.mark.parametrize("place", ["beside the labels", "in the data"])
def test_the_groups_that_it_finds_keep_shots_together(place, tmp_path, capsys):
    shots = {f"{c}/{n}_{k}.jpg": copy_of(tinted(n, c), 1 + k) for n, c in enumerate([*COLOURS] * 8) for k in range(3)}
    save(root := tmp_path / "shots", shots)
    run(root)
    if place == "in the data":
        shutil.copy("audit/groups.csv", root)
    data = ClassificationDataModule(root if place == "in the data" else tmp_path / "audit/labels.csv", group_by="group")
    files = data.train_set.files, data.scored_sets["val"][0].files
    trained, scored = ({path.name.partition("_")[0] for path in each} for each in files)
    assert (len(trained | scored), trained & scored) == (24, set())
    assert "Warning" not in capsys.readouterr().out


def test_a_wrong_label_cannot_vouch_for_itself_through_its_group():
    generator, labels = np.random.default_rng(0), np.arange(60) % 2
    things = generator.normal(size=(60, 200)) + 0.4 * labels[:, None]
    labels[0] = 1
    features = torch.tensor(things.repeat(5, 0), dtype=torch.float32)
    found = SampleTable(FileList(Path(), map(str, range(300))), ["a", "b"], labels.repeat(5))
    grouped, loose = (
        judge_labels(found, features, groups, np.arange(0, 300, 5), 5, 0)[0][:5].tolist()
        for groups in (np.arange(300) // 5, np.arange(300))
    )
    assert (grouped, loose) == (["a"] * 5, ["b"] * 5)


def test_given_groups_are_joined_by_copies_and_a_class_in_one_group_is_named(tmp_path, capsys):
    images = {f"{c}/p{n // 6}_{n}.png": tinted(n, c) for n, c in enumerate(["red", "green"] * 18)}
    save(
        tmp_path / "data", images | {"red/p1_copy.jpg": copy_of(tinted(0, "red")), "blue/p2_9.png": tinted(99, "blue")}
    )
    run(tmp_path / "data", group_by=r"(p\d+)_")
    groups = {(Path(row["path"]).name[:2], row["group"]) for row in rows("groups")}
    assert (len(groups), len({group for _, group in groups}), dict(groups)["p0"]) == (6, 5, dict(groups)["p1"])
    assert "The images of blue all fall in one fold" in capsys.readouterr().out


@pytest.mark.parametrize("several", [True, False])
def test_missing_and_false_tags_are_found_and_read_back(several, tmp_path):
    kinds = [*([name] for name in COLOURS), *[["blue", "red"], ["green", "red"]] * several] * 16
    save(tmp_path / "data", {f"{n}.png": tinted(n, *tags) for n, tags in enumerate(kinds)})
    cells = [[f"deep {name}" for name in tags] for tags in kinds]
    cells[0], cells[1] = [], ["deep blue"]
    (tmp_path / "data/labels.csv").write_text("path,tags\n" + "".join(f'{n}.png,"{c}"\n' for n, c in enumerate(cells)))
    run(tmp_path / "data", multi_label=True)
    found = {(Path(row["path"]).name, row["suggested"].strip("|")) for row in rows("labels")[:2]}
    assert found == {("0.png", "deep red"), ("1.png", "deep green")}
    given, written = (
        check("demo_classify", {"data.root": root, "data.multi_label": True}).balance
        for root in (tmp_path / "data", "audit/labels.csv")
    )
    assert given == written


@pytest.mark.parametrize("kind", ["tar", "parquet", "rec"])
def test_shards_give_the_scores_of_their_folders_and_take_corrected_labels(kind, photos, tmp_path):
    convert(photos, tmp_path / "shards", kind)
    stored, plain = (rows("labels", run(root, f"of {root.name}")) for root in (tmp_path / "shards", photos))
    assert {(r["label"], r["suggested"]) for r in stored[:2]} == {(r["label"], r["suggested"]) for r in plain[:2]}
    assert len({row["path"] for row in stored}) == len(plain)
    assert len(rows("duplicates", "of shards")) == 1
    table = tmp_path / "of shards/labels.csv"
    check_grouped = check("demo_classify", {"data.root": table, "data.group_by": "group"})
    assert not any("no such column" in line for line in check_grouped.problems)
    assert (
        check("demo_classify", {"data.root": table}).balance == check("demo_classify", {"data.root": "shards"}).balance
    )
    row = next(row for row in stored if row["split"] == "train" and row["label"] != row["suggested"])
    table.write_text(table.read_text().replace(f"{row['path']},{row['label']}", f"{row['path']},other"))
    assert check("demo_classify", {"data.root": table}).balance["train"]["other"] == 1


def test_data_with_no_training_set_is_audited_too(photos):
    shutil.rmtree(photos / "train")
    run(photos)
    assert names(rows("labels"))[0] == "<b>é, wrong.png"


def test_it_shares_its_features_with_finetune_frozen(photos, tmp_path, capsys):
    write_model(tmp_path / "model")
    settings = {"model.name": str(tmp_path / "model"), "data.root": photos, "data.image_size": 32, "data.workers": 0}
    audit(None, settings, output="audit")
    assert "Features 76 computed, 0 from" in capsys.readouterr().out
    frozen = train("finetune_frozen", settings | {"report": False})
    assert "Features 0 computed" in capsys.readouterr().out
    audit(checkpoint=frozen, output="again")
    assert "Features 0 computed, 76 from" in (said := capsys.readouterr().out)
    assert "may hide" not in said
    assert rows("labels", "again") == rows("labels")


def test_any_runs_network_serves_and_its_own_page_is_kept(photos, capsys):
    trained = train_tiny(photos, trainer__max_epochs=1)
    audit(checkpoint=trained, output="audit")
    assert "may hide their wrong labels" in capsys.readouterr().out
    assert "copy.jpg" in names(rows("duplicates"), "other")
    shutil.copy("audit/report.html", trained.dir)
    with pytest.raises(RecipeError, match="is a run, whose report"):
        audit(checkpoint=trained, output=trained.dir)


@pytest.mark.slow
def test_an_export_serves_as_the_network(photos):
    trained = train("demo_classify", tiny(photos, trainer__max_epochs=1, confidence__references=50))
    export(trained, output="model.onnx")
    audit(checkpoint="model.onnx", overrides={"data.root": photos}, output="exported")
    assert set(names(rows("labels", "exported")[:2])) == {"wrong.png", "<b>é, wrong.png"}


@pytest.mark.parametrize(
    ("recipe", "more", "output", "message"),
    [
        ("demo_classify", {}, "audit", "random weights"),
        ("reid_small", {}, "audit", "is for classification"),
        (None, {}, "photos/audit", "would change the data"),
        (None, {}, "photos", "would change the data"),
        (None, {"data.root": None}, "audit", "Add data.root"),
    ],
)
def test_what_cannot_work_is_refused_before_the_network_is_built(recipe, more, output, message, tmp_path):
    (tmp_path / "photos").mkdir()
    with pytest.raises(RecipeError, match=message):
        audit(recipe, {"data.root": tmp_path / "photos"} | more, output=tmp_path / output)


def test_it_writes_neither_among_shards_nor_over_a_runs_report(tmp_path):
    with pytest.raises(RecipeError, match="would change the data"):
        run(tmp_path / "shards/train-*.tar", "shards")
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/config.yaml").touch()
    with pytest.raises(RecipeError, match="never replaced"):
        run(tmp_path / "photos", "run", overwrite=True)


@pytest.mark.parametrize(("numbers", "message"), [([0], "at least two"), ([0, 0], "copies of one"), ([0, 1], None)])
def test_the_smallest_sets(numbers, message, tmp_path):
    save(tmp_path / "data", {f"{'ab'[at]}/{at}.png": photo(n) for at, n in enumerate(numbers)})
    if message:
        with pytest.raises(RecipeError, match=message):
            run(tmp_path / "data")
    else:
        assert len(rows("labels", run(tmp_path / "data"))) == 2


def test_outliers_are_scikit_learns_and_copies_do_not_hide_one(monkeypatch):
    monkeypatch.setattr(auditing, "_QUERIES", 25)
    features = np.random.default_rng(0).normal(1, 0.3, (200, 32)).astype(np.float32)
    features[7, :16] *= -1
    expected = NearestNeighbors(n_neighbors=5, metric="cosine").fit(features).kneighbors()[0][:, -1]
    rows = np.r_[np.arange(200), [7] * 9]
    outliers, distances = auditing.find_outliers(torch.tensor(features[rows]), rows)
    assert rows[outliers[:10]].tolist() == [7] * 10
    assert distances == pytest.approx(expected[rows[outliers]], abs=1e-5)


@pytest.mark.parametrize("size", [8, 100])
def test_features_find_a_second_shot_but_not_a_class_that_a_network_has_drawn_together(size):
    generator, strata = np.random.default_rng(0), np.arange(4 * size) % 4
    features = generator.normal(size=(4, 64))[strata] + generator.normal(0, 0.05, (len(strata), 64))
    features[4] = features[0] + generator.normal(0, 0.01, 64)
    pairs = auditing.find_duplicates(torch.tensor(features), np.zeros((len(strata), SIGNATURE_SIZE)), strata)
    assert (pairs.first.tolist(), pairs.second.tolist()) == ([0], [4])
