import base64
import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.metrics import log_loss, precision_recall_fscore_support
from sklearn.neighbors import NearestNeighbors

from lightning_recipes import Interrupted, RecipeError, evaluate, export, load, predict, protect, report, train
from lightning_recipes.classification import Classifier, metrics
from lightning_recipes.classification.calibration import (
    calibration_error,
    fit_calibration,
    fit_temperature,
    outcomes_of,
)
from lightning_recipes.classification.confidence import References
from lightning_recipes.classification.config import ClassifierOptions
from lightning_recipes.core.writing import WriteJob
from lightning_recipes.data.images import for_scoring, read_image
from lightning_recipes.data.listing import list_images
from support.classification import tiny, train_tiny, write_classes
from support.runs import CARRY_ON, assert_identical, checkpoint, stop_at, weights


def overconfident(count, classes, factor):
    """Logits whose softmax is the labels' true distribution once they are divided by `factor`."""
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(count, classes, generator=generator)
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    return factor * logits, labels, outcomes_of(metrics.record(factor * logits, labels), classes)


@pytest.mark.parametrize(("classes", "factor"), [(10, 2.5), (10, 0.4), (1000, 2.0), (1000, 0.7)])
def test_the_temperature_and_the_error_are_those_of_the_whole_logits(classes, factor):
    logits, labels, outcomes = overconfident(1500, classes, factor)
    exact = minimize_scalar(lambda t: torch.nn.functional.cross_entropy(logits / t, labels).item(), bounds=(0.1, 9)).x
    temperature = fit_temperature(outcomes)
    assert temperature == pytest.approx(exact, rel=0.01) == pytest.approx(factor, rel=0.08)
    chances = (logits.double() / temperature).softmax(1)
    assert outcomes.loss(temperature) / 1500 == pytest.approx(
        log_loss(labels, chances, labels=range(classes)), rel=2e-3
    )
    scores, guesses = chances.max(1)
    gaps = np.histogram(scores, 15, (0, 1), weights=scores - (guesses == labels).double())[0]
    assert calibration_error(outcomes, temperature) == pytest.approx(abs(gaps).sum() / 1500, abs=2e-3)
    assert calibration_error(outcomes, temperature) < calibration_error(outcomes, 1) / 2


def test_chance_and_a_faultless_set_do_not_mislead_the_temperature():
    assert fit_temperature(overconfident(100, 10, 1.0)[2]) == 1
    labels = torch.arange(30) % 3
    faultless = outcomes_of(metrics.record(torch.eye(3)[labels], labels), 3)
    assert 0.95 < faultless.forecasts(fit_temperature(faultless))[0].max() < 0.99
    assert outcomes_of(metrics.record(torch.full((30, 3), torch.nan), labels), 3) is None


@pytest.mark.parametrize("wanted", [0.3, 0.8, 0.95, 1.0])
def test_a_cutoff_answers_as_many_images_as_its_precision_allows(wanted):
    outcomes = overconfident(400, 10, 2.0)[2]
    calibration = fit_calibration(outcomes)
    scores, right = outcomes.answers(calibration)
    most = max(int((scores >= s).sum()) for s in scores if right[scores >= s].double().mean() >= wanted)
    cutoff = calibration.cutoff_for(wanted)
    assert int((scores >= cutoff.score).sum()) == most == round(400 * cutoff.coverage)


def test_scores_by_class_equal_scikit_learns():
    logits, labels, _ = overconfident(200, 6, 1.0)
    logits[:, 5] = -99
    details = metrics.details(metrics.record(logits, labels), None)
    rows, printed = details["per_class"].values(), details["notes"][1].splitlines()
    assert printed[1].split() == ["class", "images", "precision", "recall", "F1"]
    assert printed[2].split() == ["5", str(int((labels == 5).sum())), "0.000", "0.000", "0.000"]
    found = [[row[key] for row in rows] for key in ("precision", "recall", "f1", "count")]
    np.testing.assert_allclose(found, precision_recall_fscore_support(labels, logits.argmax(1), zero_division=0))


def test_distances_equal_scikit_learns_and_the_limit_holds_on_new_images():
    training, held_out, new = (torch.randn(2500, 16, generator=torch.Generator().manual_seed(0)) + 1).split(
        [500, 1000, 1000]
    )
    expected = NearestNeighbors(n_neighbors=5, metric="cosine").fit(training).kneighbors(new)[0][:, -1]
    for usual in (held_out, None):
        references = References.of(training, usual)
        found = references.measure(torch.device("cpu"))(new)
        np.testing.assert_allclose(found, expected, atol=3e-3)
        assert (found > references.limit(0.1)).float().mean() == pytest.approx(0.1, abs=0.03)


@pytest.fixture(scope="module")
def colours(colours, tmp_path_factory):
    """With validation images that lie between two classes, so that there are mistakes to abstain from."""
    root = shutil.copytree(colours, tmp_path_factory.mktemp("blends") / "set")
    for name in (f"{number:03d}.png" for number in range(10, 16)):
        red, green = (Image.open(root / "val" / colour / name) for colour in ("red", "green"))
        Image.blend(red, green, 0.62).save(root / "val/red" / name)
    return root


@pytest.fixture(scope="module")
def run(colours, tmp_path_factory):
    """So short that it is far too unsure."""
    keys = {"confidence__references": 30, "model__args__width": 16, "trainer__max_epochs": 1}
    return train_tiny(colours, run_dir=tmp_path_factory.mktemp("confidence") / "run", **keys)


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_the_score_is_the_calibrated_probability(run, colours, capsys):
    model, files = load(run), sorted((colours / "val").glob("*/*.png"))
    details = evaluate(run).details["val"]["calibration"]
    assert details["temperature"] == model.calibration.temperature != 1
    assert details["error_after"] < details["error_before"]
    assert re.search(r"calibration error is 0\.\d+ before, and 0\.\d+ after", capsys.readouterr().out)
    expected = (torch.stack(list(model.outputs(files))) / details["temperature"]).softmax(1).amax(1)
    assert [found.score for found in model.predict(files)] == pytest.approx(expected.tolist(), abs=1e-5)
    assert evaluate(run, {"data.val_root": colours / "train"}).details["val"]["calibration"]["temperature"] != 1


def test_a_test_set_fits_nothing(colours, tmp_path):
    for split, name in (("train", "train"), ("val", "test")):
        (tmp_path / "set").mkdir(exist_ok=True)
        (tmp_path / "set" / name).symlink_to(colours / split)
    run = train_tiny(tmp_path / "set", checkpointing__best="last", confidence__references=20, trainer__max_epochs=1)
    model = load(run)
    assert (run.metrics["val/count"], model.calibration, len(model.references.usual)) == (101, None, 20)
    with pytest.raises(RecipeError, match="min_precision needs"):
        model.predict(colours / "val/red/000.png", min_precision=0.9)
    with pytest.raises(RecipeError, match=r"confidence\.references"):
        load(run.dir / "checkpoints/last.ckpt").predict(colours / "val/red/000.png", false_reject=0.1)


def test_predict_abstains_and_says_why(run, colours, tmp_path):
    write_classes(tmp_path / "new", {"red": 6}, seed=5)
    stripes = np.indices((20, 24, 3)).sum(0) // 2 % 2 * 255 * np.array([1, 0, 1])
    Image.fromarray(stripes.astype(np.uint8)).save(tmp_path / "new/stripes.png")
    rows = table(predict(run, ["false_reject=0.02", "top_k=2"], input=tmp_path / "new", output="new.csv"))
    assert list(rows[0]) == ["path", "label", "score", "label_2", "score_2", "accepted", "reason", "distance"]
    assert [(row["accepted"], row["reason"]) for row in rows] == [("true", "")] * 6 + [("false", "unfamiliar")]

    model = load(run)
    wanted = model.calibration.cutoffs[-1]
    assert wanted.coverage < 1
    rows = table(predict(run, input=colours / "val", output="new.csv", min_precision=wanted.precision))
    accepted = [f"/{row['label']}/" in row["path"] for row in rows if row["accepted"] == "true"]
    assert (np.mean(accepted), len(accepted) / 101) == pytest.approx((wanted.precision, wanted.coverage))
    assert {row["reason"] for row in rows} == {"", "unsure"}
    found = model.predict([row["path"] for row in rows], min_precision=wanted.precision)
    assert [each.reason for each in found] == [row["reason"] for row in rows]


def test_predict_writes_embeddings(run, colours):
    model, folder = load(run), predict(run, ["embeddings=true"], input=colours / "val/red", output="vectors")
    files, vectors = [row["path"] for row in table(folder / "paths.csv")], np.load(folder / "embeddings.npy")
    np.testing.assert_allclose(vectors, model.embed(files), atol=1e-6)
    model.network = model.network[:-1]
    np.testing.assert_allclose(
        vectors, torch.nn.functional.normalize(torch.stack(list(model.outputs(files)))), atol=1e-6
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 5e-3), ("int8", 0.05)])
def test_an_export_scores_abstains_and_embeds_as_its_run_does(run, colours, precision, tolerance):
    export(run, {"trainer.limit_val_batches": 0}, output="model.onnx", precision=precision)
    original, exported, files = load(run), load("model.onnx"), sorted((colours / "val").glob("*/*.png"))
    assert (exported.calibration, exported.references) == (original.calibration, original.references)
    np.testing.assert_allclose(exported.embed(files), original.embed(files), atol=tolerance)
    options = {"min_precision": original.calibration.cutoffs[-1].precision, "false_reject": 0.03}
    ours, theirs = (model.predict(files, **options) for model in (original, exported))
    assert {found.reason for found in theirs} == {"", "unsure", "unfamiliar"}
    if precision == "fp32":
        assert [found.score for found in theirs] == pytest.approx([found.score for found in ours], abs=tolerance)
        assert sum(a.reason != b.reason for a, b in zip(ours, theirs, strict=True)) <= 1  # One lies on the limit.
        details = evaluate("model.onnx").details["val"]["calibration"]
        assert details == pytest.approx(evaluate(run).details["val"]["calibration"], abs=tolerance)


def test_an_exports_metadata_is_enough_to_abstain(run, colours):
    """By the steps in the manual."""
    session = onnxruntime.InferenceSession(export(run, {"trainer.limit_val_batches": 0}, output="model.onnx"))
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    model, files, kept = load(run), sorted((colours / "val").glob("*/*.png")), metadata["references"]
    pixels = np.stack([for_scoring(read_image(file), model.spec) / 255 for file in files])
    logits, embeddings = session.run(["logits", "embeddings"], {"images": pixels})
    rows = np.frombuffer(base64.b64decode(kept["features"]), np.int8).reshape(-1, kept["width"]).astype(float)
    distances = NearestNeighbors(metric="cosine").fit(rows).kneighbors(embeddings, kept["neighbour"])[0][:, -1]
    least = next(score for score, precision, _ in metadata["calibration"]["cutoffs"] if precision >= 0.99)
    unsure = softmax(logits / metadata["temperature"], 1).max(1) < least
    assert [found.reason == "unsure" for found in model.predict(files, min_precision=0.99)] == unsure.tolist()
    assert [found.distance for found in model.predict(files, false_reject=0.1)] == pytest.approx(distances, abs=1e-5)


def test_the_training_images_features_can_be_left_out(run, colours, capsys):
    export(run, {"trainer.limit_val_batches": 0, "confidence.references": 0}, output="model.onnx")
    assert capsys.readouterr().err == ""
    for path in (Path("model.onnx"), protect(run, output="model.safetensors")):
        assert load(run).references.features.encode() not in path.read_bytes()
        assert load(path).calibration == load(run).calibration
    with pytest.raises(RecipeError, match="no embeddings"):
        load("model.onnx").embed(colours / "val/red/000.png")


def test_a_finished_run_gets_references_later_and_a_new_run_inherits_nothing(colours):
    first = train_tiny(colours, trainer__max_epochs=1)
    train(overrides={"confidence.references": 9}, resume=first)
    assert load(first).references is not None
    second = load(train_tiny(colours, init_from=first.dir, confidence__calibrate=False, trainer__max_epochs=1))
    assert (second.calibration, second.references) == (None, None)


def test_a_run_finishes_with_references_after_its_init_from_is_gone(run, colours):
    shutil.copytree(run.dir, "origin")
    assert load(recipe="demo_classify", overrides=tiny(colours, init_from="origin", model__args__width=16)).calibration
    with pytest.raises(Interrupted):
        train_tiny(
            colours, init_from="origin", model__args__width=16, confidence__references=9, run_dir="run", **stop_at(2)
        )
    shutil.rmtree("origin")
    assert load(train(resume="run", overrides=CARRY_ON)).references is not None


def test_a_run_that_was_killed_at_its_end_gets_its_references_on_resuming(colours, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lightning_recipes.commands.train.add_final_facts", lambda *_: None)
        run = train_tiny(colours, confidence__references=9, trainer__max_epochs=1)
    before = {key: tensor.clone() for key, tensor in weights(run, "best").items()}
    assert load(run).references is None
    train(resume=run)
    assert len(load(run).references.usual) == 101
    assert_identical(weights(run, "best"), before)
    assert checkpoint(run, "best")["lightning_recipes"]["facts"]["calibration"]["images"] == 101


def test_the_report_names_each_pictures_file(run):
    page = report(run, output="page.html").read_text()
    captions = re.findall(r'class="tile.*?<figcaption>(.*?)</figcaption>', page, re.S)
    assert len(captions) > 16
    for *_, label, path in (caption.split("\n") for caption in captions):
        assert re.fullmatch(rf"(train|val)/{label.removeprefix('is ')}/\d+\.png", path)
    assert "Reliability" in page
    assert "Accuracy against coverage" in page


class Reversed(Classifier):
    def outputs(self, images):
        return (-logits for logits in super().outputs(images))


@pytest.mark.parametrize("options", [{}, {"false_reject": 0.1}])
def test_the_predict_command_goes_through_a_subclasses_outputs(run, options, tmp_path):
    write_classes(tmp_path / "new", {"red": 3})
    (tmp_path / "new/red/001.png").write_bytes(b"broken")
    plain, files = load(run), list_images(tmp_path / "new")
    model = Reversed(plain.network, plain.spec, plain.classes).eval()
    model.references = plain.references
    model.write(files, tmp_path / "out.csv", ClassifierOptions(**options), WriteJob(skip_unreadable=True))
    least = [found.top[-1][0] for found in plain.predict([files[0], files[2]], top_k=3)]
    assert [row["label"] for row in table(tmp_path / "out.csv")] == least
