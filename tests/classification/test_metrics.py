import csv

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, recall_score

from lightning_recipes import RecipeError, evaluate, load, predict
from lightning_recipes.classification import metrics
from support.classification import train_tiny


@pytest.fixture(scope="module")
def run(colours, tmp_path_factory):
    return train_tiny(colours, run_dir=tmp_path_factory.mktemp("metrics") / "run", trainer__max_steps=2)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_by_class_equal_scikit_learns():
    torch.manual_seed(0)
    names, labels = list("abcde"), torch.tensor([0] * 50 + [1] * 7 + [3] * 20 + [4] * 3)
    logits = torch.randn(80, 5) + torch.eye(5)[labels]
    records, guesses = metrics.record(logits, labels), logits.argmax(1)
    scores = metrics.scores(metrics.classification_metrics(5), records)
    assert scores["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, guesses))
    details = metrics.details(records, names)
    recalls = recall_score(labels, guesses, labels=[0, 1, 3, 4], average=None)
    found = {name: entry["top1"] for name, entry in details["per_class"].items()}
    assert found == pytest.approx(dict(zip("abde", recalls, strict=True)))
    matrix, expected = np.zeros((5, 5)), confusion_matrix(labels, guesses)
    for entry in details["confusions"]:
        matrix[names.index(entry["label"]), names.index(entry["predicted"])] = entry["count"]
    np.fill_diagonal(expected, 0)
    assert (matrix == expected).all()
    assert details["confusions"][0]["count"] == expected.max()


@pytest.mark.parametrize(
    ("correct", "count", "expected"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))]
)
def test_the_interval_is_wilsons(correct, count, expected):
    """The figures are from Newcombe, "Two-sided confidence intervals for the single proportion" (1998)."""
    assert metrics.accuracy_interval(torch.arange(count) < correct) == pytest.approx(expected, abs=5e-5)


def test_evaluate_explains_by_class_name(run, capsys):
    result = evaluate(run, output="scores.json")
    details = result.details["val"]
    counts = {name: entry["count"] for name, entry in details["per_class"].items()}
    assert counts == {"blue": 34, "green": 34, "red": 33}
    assert sum(entry["count"] for entry in details["confusions"]) == round(101 * (1 - result.metrics["val/top1"]))
    assert details["top1_interval"][0] < result.metrics["val/top1"] <= details["top1_interval"][1]
    assert "95% interval" in capsys.readouterr().out


def test_predict_gives_the_top_k(run, colours):
    model, image = load(run), colours / "val/red/000.png"
    [best], [ranked] = model.predict(image), model.predict(image, top_k=9)
    labels, scores = zip(*ranked.top, strict=True)
    assert best.top == ranked.top[:1] == ((best.label, best.score),)
    assert (sorted(labels), sorted(scores, reverse=True)) == (model.classes, list(scores))
    assert sum(scores) == pytest.approx(1)
    with predict(run, ["top_k=2"], input=image, output="top.csv").open() as file:
        header, row = csv.reader(file)
    assert header == ["path", "label", "score", "label_2", "score_2"]
    assert (row[3], float(row[4])) == (labels[1], pytest.approx(scores[1], abs=1e-6))
    with pytest.raises(RecipeError, match="top_k=0"):
        model.predict(image, top_k=0)
