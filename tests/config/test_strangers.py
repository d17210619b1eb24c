"""Files that someone else made."""

import pytest
import torch

from lightning_recipes import RecipeError, load, load_recipe, train
from lightning_recipes.base.text import write_csv
from lightning_recipes.data.labels.tables import read_table
from support.classification import tiny
from support.runs import checkpoint


@pytest.fixture
def content(colours):
    settings = {key: value for key, value in tiny(colours).items() if key != "model._target_"}
    return checkpoint(train("demo_classify", settings | {"trainer.max_steps": 1}))


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"_target_": "os.mkdir", "args": {"path": "made"}}},
        {"model": {"_target_": "torchvision.models.resnet.torch.hub.load"}},
        {"task": "os.mkdir"},
    ],
)
def test_a_checkpoint_may_not_name_other_code(change, content, tmp_path):
    content["lightning_recipes"]["config"] |= change
    torch.save(content, "theirs.ckpt")
    with pytest.raises(RecipeError, match="add trust=true"):
        load("theirs.ckpt")
    assert not (tmp_path / "made").exists()


def test_loading_ignores_training_parts_and_resolves_no_interpolation(content):
    config = content["lightning_recipes"]["config"]
    config |= {"recipe": "${oc.env:NOT_SET}", "callbacks": {"x": {"_target_": "os.mkdir"}}}
    torch.save(content, "theirs.ckpt")
    assert load("theirs.ckpt").classes == ["blue", "green", "red"]


def test_a_resume_may_name_lightnings_parts_only(colours):
    run = train("demo_classify", tiny(colours))
    path = run.dir / "config.yaml"
    text = path.read_text()
    path.write_text(text.replace("callbacks: {}", "callbacks: {x: {_target_: pytorch_lightning.callbacks.Timer}}"))
    assert "x" in load_recipe(None, {"resume": run.dir}).callbacks
    path.write_text(text.replace("callbacks: {}", "callbacks: {x: {_target_: os.mkdir}}"))
    with pytest.raises(RecipeError, match=r"callbacks\.x\._target_=os\.mkdir"):
        train(resume=run)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: " + "[" * 40 + "]" * 40, "nested more than 32"),
        ("a: " + "[" * 2000 + "]" * 2000, "nested more than 32"),
        ("k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12)), "100,000 values"),
        ("#" * 1_000_001, "more than 1,000,000 bytes"),
    ],
    ids=["deep", "very deep", "aliases", "long"],
)
def test_a_config_past_the_limits_is_refused(text, words, tmp_path):
    (tmp_path / "big.yaml").write_text(text)
    with pytest.raises(RecipeError, match=words):
        load_recipe("big.yaml")


def test_a_checkpoint_whose_config_holds_itself_is_refused(content):
    config = content["lightning_recipes"]["config"]
    config["again"] = config
    torch.save(content, "theirs.ckpt")
    with pytest.raises(RecipeError, match="nested more than"):
        load("theirs.ckpt")


def test_a_file_of_another_kind_is_named_as_such(tmp_path):
    (tmp_path / "notes.ckpt").write_text("epoch 3 looked good")
    torch.save({"state_dict": {"weight": torch.zeros(1)}}, "lightning.ckpt")
    for name, words in (
        ("notes", "is not a PyTorch checkpoint"),
        ("lightning", "not a checkpoint of lightning_recipes"),
    ):
        with pytest.raises(RecipeError, match=words):
            load(f"{name}.ckpt")


def test_names_stay_text_in_a_spreadsheet_and_come_back_whole(tmp_path):
    labels = ["=1+1", "@home", "+ve", "-ve", "'=quoted", "-1", "o'clock"]
    write_csv(tmp_path / "out.csv", ["path", "label"], [[f"={n}.png", label] for n, label in enumerate(labels)])
    cells = [cell for row in (tmp_path / "out.csv").read_text().splitlines() for cell in row.split(",")]
    assert [cell for cell in cells if cell[0] in "=@+-"] == ["-1"]
    table = read_table(tmp_path / "out.csv", ["path", "label"])
    assert (table.columns["label"], table.columns["path"][0]) == (labels, "=0.png")
