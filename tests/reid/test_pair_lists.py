import csv
import io
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_recipes import RecipeError, check, evaluate, load, report
from lightning_recipes.reid.layouts.pairs import read_pairs
from lightning_recipes.reid.verification import fold_of_each, pair_scores
from support.reid import tiny, train_tiny, write_identities, write_image

# In each of ten folds, two pairs of one identity and then two of two: a name and a number for each image.
PAIRS = [
    (f"Some_One{fold}", shot, f"Some_One{(fold + step) % 10}", 3)
    for fold in range(10)
    for step in (0, 1)
    for shot in (1, 2)
]
SAME = [first == second for first, _, second, _ in PAIRS]
NAMES = [f"{name}/{name}_{shot:04d}.jpg" for pair in PAIRS for name, shot in (pair[:2], pair[2:])]


@pytest.fixture(scope="module")
def lfw(tmp_path_factory):
    root = tmp_path_factory.mktemp("lfw")
    for name in set(NAMES):
        write_image(root / "lfw_funneled" / name, name.partition("/")[0])
    lines = ([a, i, j] if a == b else [a, i, b, j] for a, i, b, j in PAIRS)
    (root / "pairs.txt").write_text("10\t2\n" + "".join("\t".join(map(str, line)) + "\n" for line in lines))
    (root / "lfw.bin").write_bytes(pickle.dumps((encoded(root), SAME), 4))
    return root


def encoded(root):
    return [(root / "lfw_funneled" / name).read_bytes() for name in NAMES]


@pytest.fixture(scope="module")
def run(lfw, tmp_path_factory):
    """As a face set ships: its lists lie beside the training data."""
    root = write_identities(tmp_path_factory.mktemp("faces"), 6)
    for name in ("agedb_30.bin", "lfw.bin"):
        shutil.copy(lfw / "lfw.bin", root / name)
    (root / "other.bin").write_bytes(b"\x80\x02 no images")
    return train_tiny(root, run_dir=tmp_path_factory.mktemp("run"))


def test_the_lists_beside_a_face_set_validate_its_run(run, lfw):
    model = load(run.dir)
    vectors = np.stack([each.vector for each in model.predict([lfw / "lfw_funneled" / name for name in NAMES])])
    expected = pair_scores((vectors[::2] * vectors[1::2]).sum(1), np.array(SAME), fold_of_each(40))
    both = {f"val/{name}/{score}": value for name in ("lfw", "agedb_30") for score, value in expected.items()}
    assert run.metrics == pytest.approx(both)
    assert evaluate(run.dir).metrics == run.metrics
    assert run.result.monitor == "val/lfw/accuracy"
    assert -1 < model.threshold(0.5) < 1
    for key in ("data.root", "data.val_root"):
        scores = evaluate(run.dir, {key: lfw / "pairs.txt"}).metrics
        assert scores == pytest.approx({f"val/{score}": value for score, value in expected.items()})
    page = report(run.dir).read_text()
    assert all(text in page for text in ("Hardest pairs", "Same or different", "image 2 of pair", "person 0/"))


@pytest.mark.slow
def test_two_ranks_score_a_list_as_one_does(run):
    assert evaluate(run.dir, {"trainer.devices": 2, "data.batch_size": 6}).metrics == pytest.approx(run.metrics)


def test_check_reads_a_list(lfw, tmp_path):
    found = check("demo_reid", tiny(write_identities(tmp_path / "data", 6), data__val_root=lfw / "lfw.bin"))
    assert (found.problems, found.counts["val"]) == ([], 80)


class Python2(pickle._Pickler):
    """It wrote bytes as strings."""

    dispatch = pickle._Pickler.dispatch | {bytes: lambda self, x: self.write(b"T" + len(x).to_bytes(4, "little") + x)}


@pytest.mark.parametrize("protocol", [2, 4, 5, "python 2"])
@pytest.mark.parametrize("as_arrays", [False, True])
def test_each_form_of_bin_file_is_read(protocol, as_arrays, lfw):
    images = encoded(lfw)
    for flags in (SAME, np.array(SAME), list(np.array(SAME)), np.array(SAME, np.int64)):
        content, file = (
            ([np.frombuffer(x, np.uint8)[:, None].copy() for x in images] if as_arrays else images, flags),
            io.BytesIO(),
        )
        (Python2(file, 2) if protocol == "python 2" else pickle.Pickler(file, protocol)).dump(content)
        Path("list.bin").write_bytes(file.getvalue())
        found = read_pairs(Path("list.bin"))
        assert ([found.images.source(at) for at in range(80)], found.same.tolist()) == (images, SAME)


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(([Runs()], [True])), "could run code"),
        (pickle.dumps(([b"a"] * 40, SAME[:20]))[:-9], "cut off or damaged"),
        (pickle.dumps({"weights": 1}), "cut off or damaged"),
        (pickle.dumps(([b"a"] * 3, [True])), "3 images for 1 pairs"),
        (pickle.dumps(([b"a"] * 40, [True] * 20)), "of both kinds"),
    ],
)
def test_a_bad_bin_file_is_refused_and_runs_nothing(content, message):
    Path("list.bin").write_bytes(content)
    with pytest.raises(RecipeError, match=message):
        read_pairs(Path("list.bin"))
    assert not Path("ran").exists()


def test_text_lists_are_read_as_people_save_them_and_their_faults_named(lfw, tmp_path):
    path = shutil.copytree(lfw, tmp_path / "lfw") / "pairs.txt"
    text, paths = path.read_text(), list(zip(NAMES[::2], NAMES[1::2], map(int, SAME), strict=True))
    for content, encoding in [
        (text.replace("\t", " ").replace("\n", "\r\n") + "\r\n", "utf-16"),
        ("".join(f"{a} {b} {same}\n" for a, b, same in paths), "utf-8"),
        ("left,right,same\n" + "".join(f"{a},{b},{same}\n" for a, b, same in paths), "utf-8-sig"),
    ]:
        path.write_text(content, encoding)
        found = read_pairs(path)
        assert [found.images.name(at) for at in range(80)] == [f"lfw_funneled/{name}" for name in NAMES]
        assert (found.same.tolist(), found.folds.tolist()) == (SAME, sorted(list(range(10)) * 4))
    for content, message in [
        (text.rstrip().rpartition("\n")[0], "announces 40 pairs and has 39"),
        (text.replace("Some_One4", "Nobody"), "line 16: there is no image Nobody/Nobody_0003"),
        (text + "one two\n", "line 42: expected"),
    ]:
        path.write_text(content)
        with pytest.raises(RecipeError, match=message):
            read_pairs(path)


def test_evaluate_writes_a_row_for_each_pair_of_each_list(run):
    evaluate(run.dir, predictions="rows.csv")
    with Path("rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["same"] == "true" for row in rows] == SAME * 2
    assert {row["set"] for row in rows} == {"val/agedb_30", "val/lfw"}
