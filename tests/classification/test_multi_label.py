import csv

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve, precision_recall_fscore_support
from torch.nn import functional

from lightning_recipes import RecipeError, evaluate, export, faults, load, predict, protect, report, train
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule, Teacher, metrics
from lightning_recipes.classification.augment import mix
from lightning_recipes.classification.calibration import fit_calibration, outcomes_of
from lightning_recipes.classification.probe import fit_linear
from lightning_recipes.schema.spec import InputSpec
from support.classification import plain_network, train_tiny
from support.hub import write_model
from support.runs import on_ranks
from support.tags import TAGS, write_tagged

KEYS = {"data__multi_label": True, "optimizer__lr": 0.05, "trainer__max_epochs": 6, "augment__min_crop_area": 0.8}


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    root = tmp_path_factory.mktemp("tagged")
    write_tagged(root, {"train": 60, "val": 50, "test": 30}, wrong=0.04)
    return root


@pytest.fixture(scope="module")
def run(tagged, tmp_path_factory):
    auroc = {"metrics__auroc": {"_target_": "torchmetrics.AUROC"}}
    return train_tiny(tagged, run_dir=tmp_path_factory.mktemp("tags") / "run", ema__decay=0.5, **KEYS, **auroc)


def random_records(count=300):
    generator = torch.Generator().manual_seed(0)
    tags = torch.rand(count, 5, generator=generator) < torch.tensor([0.5, 0.2, 0.1, 0.01, 0.0])
    return metrics.tag_record((30 * (torch.randn(count, 5, generator=generator) + 2 * tags - 2)).round(), tags)


def test_scores_equal_scikit_learns():
    records = random_records()
    calibration = fit_calibration(outcomes_of(records, 5))
    logits, tags = records["logits"][:, :4], records["label"][:, :4]
    given = ((records["logits"] / calibration.temperature).sigmoid() >= torch.tensor(calibration.thresholds))[:, :4]
    scores = metrics.tag_scores(records, calibration)
    assert scores["map"] == pytest.approx(average_precision_score(tags, logits))
    assert scores["f1"] == pytest.approx(f1_score(tags, given, average="macro"))
    rows = metrics.tag_details(records, list("abcde"), calibration)["per_class"]
    found = [[row[key] for row in rows.values()] for key in ("precision", "recall", "f1", "count")]
    np.testing.assert_allclose(found, precision_recall_fscore_support(tags, given, zero_division=0))
    for tag, name in enumerate("abc"):
        precision, recall, _ = precision_recall_curve(tags[:, tag], logits[:, tag])
        assert rows[name]["f1"] == pytest.approx(np.max(2 * precision * recall / (precision + recall + 1e-12)))
    assert calibration.thresholds[3] == calibration.thresholds[4]  # Too rare for one of their own.


def test_the_loss_is_binary_cross_entropy_on_smoothed_and_mixed_targets():
    torch.manual_seed(0)
    spec, teacher = InputSpec(size=(8, 8)), plain_network(3)
    keys = {"loss": {"label_smoothing": 0.2}, "augment": {"mixup": 1.0}, "multi_label": True}
    module = ClassificationModule(plain_network(3), spec=spec, teacher=Teacher(teacher, spec, temperature=2), **keys)
    images, tags = torch.randn(6, 3, 8, 8), torch.randint(2, (6, 3)).float()
    np.random.seed(1)
    values = module.losses((images, tags))
    np.random.seed(1)
    mixed, share = mix(images, module.augment_config)
    targets = 0.8 * (share * tags + (1 - share) * tags.roll(1, 0)) + 0.1
    torch.testing.assert_close(values["loss_hard"], functional.binary_cross_entropy(module(mixed).sigmoid(), targets))
    theirs, ours = (torch.distributions.Bernoulli(logits=network(mixed) / 2) for network in (teacher, module))
    torch.testing.assert_close(values["loss_soft"], 4 * torch.distributions.kl_divergence(theirs, ours).mean())
    with pytest.raises(RecipeError, match="multi_label=True"):
        ClassificationModule(plain_network(3), spec=spec).losses((images, tags))


def test_the_fit_is_a_logistic_regression_for_each_tag():
    torch.manual_seed(0)
    features = torch.randn(120, 4)
    tags = (features[:, :2] + torch.randn(120, 2) > 0.5).long()
    weight, bias = fit_linear(features, tags, 2, penalty=0.01)
    scaled = (features - features.mean(0)) / features.var(0, correction=0).sum().sqrt()
    expected = [LogisticRegression(C=50).fit(scaled, column).predict_proba(scaled)[:, 1] for column in tags.T]
    np.testing.assert_allclose((features @ weight.T + bias).sigmoid().T, expected, atol=0.01)


def test_training_scoring_and_predicting_agree(run, tagged):
    assert (run.result.monitor, run.metrics["val/map"] > 0.8, run.metrics["val/auroc"] > 0.8) == ("val/map", True, True)
    again = evaluate(run).metrics
    assert again == pytest.approx({name: run.metrics[name] for name in again})
    for _ in range(2):  # The second replaces the first.
        table = predict(run, input=tagged / "test", output="tags.csv")
    with table.open() as found, (tagged / "test/labels.csv").open() as truth:
        rows, labels = list(csv.DictReader(found)), [row["labels"].split() for row in csv.DictReader(truth)]
    assert list(rows[0]) == ["path", "label", "score", *(f"score:{tag}" for tag in TAGS)]
    tags = [[tag in own for tag in TAGS] for own in labels]
    given = [[tag in row["label"].split("|") for tag in TAGS] for row in rows]
    assert evaluate(run, split="test").metrics["test/f1"] == pytest.approx(f1_score(tags, given, average="macro"))
    found = load(run).predict(sorted((tagged / "test").glob("*.png")))
    assert ["|".join(each.tags) for each in found] == [row["label"] for row in rows]
    assert ClassificationDataModule(table, multi_label=True).classes == TAGS


def test_an_export_gives_the_same_tags(run, tagged):
    exported, files = export(run, output="model.onnx"), sorted((tagged / "test").glob("*.png"))
    assert [each.tags for each in load(exported).predict(files)] == [each.tags for each in load(run).predict(files)]
    scores = evaluate(exported).metrics
    assert scores == pytest.approx({name: run.metrics[name] for name in scores}, abs=1e-5)


def test_the_commands_that_count_top1_refuse_tags(run):
    for command, output in ((protect, "model.safetensors"), (faults, "faults.json")):
        with pytest.raises(RecipeError, match="one label an image"):
            command(run, output=output)


@pytest.mark.slow
def test_two_ranks_give_the_same_scores(run):
    assert on_ranks(2, evaluate, run, {"trainer.devices": 2}).metrics == pytest.approx(evaluate(run).metrics)


def test_the_report_shows_tags(run):
    page = report(run, output="page.html").read_text()
    assert [title for title in ("Scores by tag", "Reliability", "\nis ", "\nval/0") if title not in page] == []


def test_the_kind_of_a_head_cannot_change(run, tagged, colours):
    with pytest.raises(RecipeError, match="multi_label cannot change"):
        load(run, ["data.multi_label=false"])
    with pytest.raises(RecipeError, match=r"trained with data\.multi_label=true"):
        train_tiny(colours, init_from=run.dir)
    with pytest.raises(RecipeError, match=r"differ in data\.multi_label"):
        train_tiny(colours, teacher__checkpoint=run.dir)


@pytest.mark.parametrize("recipe", ["finetune_frozen", "finetune"])
def test_the_recipes_for_own_photos_serve_tags(recipe, tagged):
    write_model("model")
    keys = {"data.root": tagged, "data.multi_label": True, "data.balance": 0.5, "model.name": "model"}
    run = train(recipe, keys | {"data.workers": 0, "trainer.accelerator": "cpu", "trainer.max_steps": 1})
    assert run.metrics["val/map"] > 0.8
    found = load(run).predict(tagged / "test/000.png", min_precision=0.8, false_reject=0.1)
    assert found[0].distance >= 0


def test_under_ones_own_trainer(tagged):
    data = ClassificationDataModule(tagged, multi_label=True, image_size=12, batch_size=20, workers=0)
    network = {"_target_": "support.classification.plain_network"}
    module = ClassificationModule(network, 3, spec=data.spec, multi_label=True, augment={"cutmix": 1.0})
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(module, data)
    saved = trainer.checkpoint_callback.best_model_path
    assert evaluate(saved).metrics == pytest.approx(module.scores)
    assert load(saved).calibration == ClassificationModule.load_from_checkpoint(saved).calibration == module.calibration
    assert len(module.calibration.thresholds) == 3
