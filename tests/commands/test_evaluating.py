"""The rows of `evaluate predictions=FILE` give the scores back."""

import csv
from pathlib import Path

import numpy as np
import pytest

from lightning_recipes import RecipeError, evaluate, load
from support import released
from support.classification import train_tiny
from support.tasks import CASES

RECOMPUTED = {
    "val/top1": lambda row: row["label"] == row["predicted"],
    "val/map": lambda row: float(row["average_precision"]),
    "val/psnr": lambda row: float(row["psnr"]),
}


def rows_of(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_task_has_a_row_for_each_image(case, tmp_path):
    root = released.write_data(tmp_path / "data")
    scores, rows = evaluate(case.train(root).dir, predictions="rows.csv").metrics, rows_of("rows.csv")
    assert sorted(Path(row["path"]) for row in rows) == sorted(root.glob("val/*/*"))
    assert np.mean([*map(RECOMPUTED[case.score], rows)]) == pytest.approx(scores[case.score], abs=1e-5)
    if case.name != "super_resolution":
        assert list(rows[0])[:4] == ["path", "label", "predicted", "score"]
        assert all(row["label"] == Path(row["path"]).parent.name for row in rows)
    if case.name == "reid":
        assert all(row["match"] != row["path"] and Path(row["match"]).parent.name == row["predicted"] for row in rows)
        assert all((row["rank"] == "1") == (row["label"] == row["predicted"]) for row in rows)


@pytest.mark.parametrize("tags", [False, True])
def test_a_classifiers_rows_are_what_predict_says(tags, colours):
    run = train_tiny(colours, data__multi_label=tags).dir
    evaluate(run, predictions="rows.csv")
    rows = rows_of("rows.csv")
    found = load(run).predict([row["path"] for row in rows])
    assert [row["predicted"] for row in rows] == [each.label for each in found]
    assert [float(row["score"]) for row in rows] == pytest.approx([each.score for each in found], abs=1e-4)
    with pytest.raises(RecipeError, match=r"should name a \.csv file"):
        evaluate(run, predictions="rows.json")
