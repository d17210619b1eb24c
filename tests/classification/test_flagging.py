import csv
import json

import numpy as np
import onnx
import pytest
import torch
from sklearn.metrics import roc_curve

from lightning_recipes import RecipeError, evaluate, export, load, predict
from lightning_recipes.classification.confidence import Calibration, FlagLimit
from lightning_recipes.classification.flagging import Screening, screenings
from lightning_recipes.cli import main
from support.classification import train_tiny, write_classes


def drawn(generator, groups, each):
    """Half of the groups are negative. A group's images are much alike."""
    is_negative = np.arange(groups).repeat(each) % 2 == 0
    odds = 2 * is_negative + generator.normal(size=groups).repeat(each) + generator.normal(0, 0.3, groups * each)
    return Screening(
        torch.tensor(odds).sigmoid(), torch.tensor(is_negative), torch.arange(groups).repeat_interleave(each)
    )


@pytest.mark.parametrize("each", [1, 6])
def test_new_groups_get_the_recall_that_was_asked_for(each):
    generator = np.random.default_rng(0)
    world, stated = (
        drawn(generator, 20_000, 1),
        [FlagLimit.first(drawn(generator, 80, each).limits(), 0.9) for _ in range(200)],
    )
    limits, _, low, high, _ = np.array(stated).T
    found = world.outcomes(torch.tensor(limits))[0]
    assert found.mean() == pytest.approx(0.905, abs=0.015)
    assert ((low <= found) & (found <= high)).mean() > 0.92


def test_the_limits_lie_on_the_roc_curve():
    screening = drawn(np.random.default_rng(0), 300, 1)
    alarms, recalls, _ = roc_curve(~screening.is_negative, -screening.chances, drop_intermediate=False)
    for limit in screening.limits():
        assert limit.false_alarms == pytest.approx(alarms[np.argmax(recalls >= limit.recall)], abs=1e-4)


def test_a_tag_can_be_the_negative_class():
    tags = torch.tensor([[1, 0, 1], [1, 0, 1], [0, 0, 1], [0, 0, 1]], dtype=torch.bool)
    found = screenings({"label": tags, "logits": 4.0 * tags - 2}, Calibration())
    assert list(found) == [0]
    assert found[0].limits()[-1] == pytest.approx((0.5, 2 / 3, 0.3424, 1, 0), abs=1e-4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    write_classes(root / "train", {"007": 8, "dent": 8, "rust": 8})
    write_classes(root / "val", {"007": 30, "dent": 20, "rust": 19}, seed=1)
    return train_tiny(root, run_dir=root / "run", trainer__max_epochs=1, optimizer__lr=1e-4).dir


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_predict_evaluate_and_the_metadata_agree(run, tmp_path, capsys):
    images = run.parent / "val"
    assert not main(
        ["predict", f"checkpoint={run}", f"input={images}", "output=a.csv", "min_recall=0.9", "negative=007"]
    )
    rows = rows_of(tmp_path / "a.csv")
    flagged, good = np.array([[row["flagged"] == "true", "/007/" in row["path"]] for row in rows]).T
    assert (list(rows[0]), flagged[~good].sum()) == (["path", "label", "score", "flagged"], 36)
    assert f"flags {flagged[good].mean():.1%} of the images of 007" in capsys.readouterr().out
    shown = evaluate(run).details["val"]["flagging"]["007"][1]
    assert (shown["min_recall"], shown["recall"], shown["false_alarms"]) == (0.9, 36 / 39, flagged[good].mean())

    paths, file = [row["path"] for row in rows], export(run, output="model.onnx")
    for model in (load(run), load(file)):
        assert [each.flagged for each in model.predict(paths, min_recall=0.9, negative="007")] == flagged.tolist()
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(file).metadata_props}
    limit = next(row[0] for row in metadata["calibration"]["flag_limits"]["0"] if row[1] >= 0.9)
    chances = (torch.stack(list(model.outputs(paths))).double() / metadata["temperature"]).softmax(1)
    assert (chances[:, 0] <= limit).tolist() == flagged.tolist()


def test_what_cannot_be_promised_is_said(run, colours, capsys):
    image = colours / "val" / "red" / "000.png"
    for options, words in (({"min_recall": 0.9}, "go together"), ({"min_recall": 0.9, "negative": "ok"}, "007, dent")):
        with pytest.raises(RecipeError, match=words):
            predict(run, input=image, output="a.csv", **options)
    load(run).predict(image, min_recall=0.999, negative="007")
    assert "too few to show min_recall=0.999. Expect about 97.5%" in "".join(capsys.readouterr())
    with pytest.raises(RecipeError, match="limits from a validation set"):
        load(train_tiny(colours, checkpointing__best="last").dir).predict(image, min_recall=0.9, negative="red")
