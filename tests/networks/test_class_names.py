"""A head's outputs meet the data's classes by name, or else in the order that the data states."""

import csv
import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf
from PIL import Image

from lightning_recipes import RecipeError, evaluate, export, load, predict, train
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule
from lightning_recipes.classification.config import TeacherConfig
from lightning_recipes.classification.teacher import build_teacher
from support.classification import plain_network, tiny, write_classes
from support.hub import write_model
from support.shards import embedded, hub_dataset, write_wds
from support.tasks import own_trainer

NAMES = ["red", "blue", "green"]
QUICK = {"data.workers": 0, "data.batch_size": 12, "trainer.enable_progress_bar": False}


def tuned_model(colours, names=NAMES):
    """Saves a model whose outputs have these names. Returns its own library's label for each validation image."""
    network, processor = write_model("model", "vit", classes=len(names))
    paths = sorted(colours.glob("val/*/*"))
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        features = network.vit(pixels).last_hidden_state[:, 0]
        targets = torch.tensor([[float(path.parent.name == name) for name in names] for path in paths])
        network.classifier.weight.copy_(torch.linalg.lstsq(features, targets, driver="gelsd", rcond=1e-2).solution.T)
        network.config.id2label = dict(enumerate(names))
        network.save_pretrained("model")
        return {path: names[at] for path, at in zip(paths, network(pixels).logits.argmax(1).tolist(), strict=True)}


@pytest.mark.parametrize(
    "model",
    [
        {"recipe": "finetune", "model.name": "model"},
        {"recipe": "imagenet_resnet", "model.name": "model", "init_from": "model/model.safetensors"},
        {"recipe": "finetune", "model.name": "model", "init_from": "model"},
        {"checkpoint": "model"},
    ],
)
def test_a_tuned_model_scores_and_predicts_with_its_own_names(model, colours, capsys):
    theirs = tuned_model(colours, [*NAMES, "black"])
    keys = {key: value for key, value in model.items() if key not in ("recipe", "checkpoint")} | QUICK
    named = {key: model[key] for key in model.keys() - keys}
    top1 = evaluate(overrides=keys | {"data.root": colours}, **named).metrics["val/top1"]
    assert top1 == pytest.approx(sum(path.parent.name == label for path, label in theirs.items()) / 101)
    assert top1 > 0.9
    assert "match the classes by name" in capsys.readouterr().out
    with predict(overrides=keys, input=colours / "val", output="labels.csv", **named).open() as file:
        assert {Path(row["path"]): row["label"] for row in csv.DictReader(file)} == theirs


def test_a_named_head_refuses_other_classes_and_other_kinds_of_label(colours):
    tuned_model(colours, ["red", "blue", "lime"])
    for keys in ({}, {"init_from": "model/model.safetensors"}):
        with pytest.raises(RecipeError, match="It has red, blue, lime, and not green"):
            evaluate(recipe="finetune", overrides={"model.name": "model", "data.root": colours} | keys)
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"problem_type": "multi_label_classification"}))
    with pytest.raises(RecipeError, match=r"needs data\.multi_label=true"):
        load("model")
    assert load("model", {"data.multi_label": True}).multi_label


@pytest.mark.parametrize("start", [{}, {"init_from": "model"}])
@pytest.mark.parametrize(("names", "kept"), [(NAMES, True), (["red", "blue", "lime"], False), ([*NAMES, "x"], False)])
def test_fine_tuning_keeps_a_head_for_the_same_classes_only(names, kept, start, colours):
    tuned_model(colours, names)
    keys = {"model.name": "model", "data.root": colours, "trainer.max_steps": 1, "optimizer.lr": 0, "run_dir": "run"}
    model = load(run := train("finetune", QUICK | keys | start))
    theirs = hf.ViTForImageClassification.from_pretrained("model").classifier.weight
    assert model.classes == (NAMES if kept else sorted(NAMES))
    assert torch.equal(model.network.classifier.weight, theirs) == kept
    assert run.metrics["val/top1"] > 0.8


def test_a_tuned_model_teaches_in_the_students_order(colours):
    tuned_model(colours)
    model, pixels = load("model"), torch.rand(2, 3, 16, 16)
    teacher = build_teacher(TeacherConfig(name="model"), sorted(NAMES), model.spec)
    torch.testing.assert_close(teacher.logits(pixels), model(pixels)[:, [1, 2, 0]])


def stated(kind, colours, names=NAMES):
    """The same images as shards whose labels are positions in `names`."""
    for split in ("train", "val"):
        paths = sorted(colours.glob(f"{split}/*/*"))
        labels = [names.index(path.parent.name) for path in paths]
        if kind == "parquet":
            table = hub_dataset(embedded(paths), label=(labels, datasets.ClassLabel(names=names)))
            table.to_parquet(f"shards/{split}-00000-of-00001.parquet")
        else:
            samples = [{"__key__": f"{n}", "png": p.read_bytes(), "cls": labels[n]} for n, p in enumerate(paths)]
            write_wds(Path(f"shards/{split}-%03d.tar"), samples, per_shard=200)
            Path("shards/classes.txt").write_text("\n".join(names))
    return Path("shards")


def save_bare(run, names):
    """The run's weights, with an output for each of `names`. One that it has not learnt never wins."""
    model = load(run)
    state, rows = model.network.state_dict(), [model.classes.index(name) if name in NAMES else 0 for name in names]
    never = torch.tensor([0 if name in NAMES else 100 for name in names])
    torch.save(state | {"4.weight": state["4.weight"][rows], "4.bias": state["4.bias"][rows] - never}, "bare.pt")


@pytest.fixture(scope="module")
def run(colours, tmp_path_factory):
    return train("demo_classify", tiny(colours, trainer__max_epochs=6, run_dir=tmp_path_factory.mktemp("run")))


def scored(root, file):
    return evaluate(recipe="demo_classify", overrides=tiny(root, init_from=file)).metrics["val/top1"]


@pytest.mark.parametrize("names", [NAMES, ["red", "black", "blue", "green"]])
@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_weights_without_names_follow_the_order_that_the_data_states(kind, names, run, colours, capsys):
    assert run.metrics["val/top1"] > 0.9
    save_bare(run, names)
    assert scored(root := stated(kind, colours, names), "bare.pt") == run.metrics["val/top1"]
    assert f"in the order that the data states: {', '.join(names)}" in capsys.readouterr().out
    # Weights with names do not.
    assert evaluate(run, {"data.root": root}).metrics["val/top1"] == run.metrics["val/top1"]
    assert scored(root, export(run, output="named.safetensors")) == run.metrics["val/top1"]


def test_a_saved_module_keeps_its_order_under_the_users_trainer(run, colours):
    data = ClassificationDataModule(stated("parquet", colours), batch_size=12, workers=0, spec=load(run).spec)
    assert data.classes == NAMES
    module = ClassificationModule.load_from_checkpoint(run.dir / "checkpoints/best.ckpt")
    [scores] = own_trainer().validate(module, data, verbose=False)
    assert scores["val/top1"] == pytest.approx(run.metrics["val/top1"])
    assert data.classes == sorted(NAMES)


@pytest.mark.parametrize("recipe", ["finetune", "finetune_frozen"])
def test_fine_tuning_takes_a_files_body_whatever_its_head(recipe, run, colours, tmp_path, capsys):
    torch.save((theirs := plain_network(1000)).state_dict(), "theirs.pt")
    write_classes(tmp_path / "others", {"a": 10, "b": 10, "c": 10})
    keys = {"model.pretrained": True, "trainer.max_steps": 1, "optimizer.lr": 0, "resume": "auto"}
    for number, (start, body) in enumerate({"theirs.pt": theirs, run.dir: load(run).network}.items()):
        settings = tiny(tmp_path / "others", init_from=start, run_dir=f"run{number}") | keys
        del settings["trainer.max_epochs"]
        model = load(tuned := train(recipe, settings))
        assert model.classes == ["a", "b", "c"]
        assert torch.equal(model.network[0].weight, body[0].weight)
        assert "Head     4 is new" in capsys.readouterr().out
        assert train(recipe, settings).result == tuned.result
    with pytest.raises(RecipeError, match="do not fit the network"):
        evaluate(recipe=recipe, overrides=tiny(colours, init_from="theirs.pt"))
