"""Without trust, a stored config chooses no place to write or send to. Nothing here opens a connection."""

from pathlib import Path

import pytest
import torch
import yaml

from lightning_recipes import Interrupted, RecipeError, train
from lightning_recipes.schema.trust import remember, require_trust
from support.classification import tiny
from support.runs import CARRY_ON, checkpoint, stop_at


def logger(kind, **arguments):
    return {"logger": {"x": {"_target_": f"pytorch_lightning.loggers.{kind}", **arguments}}}


def callback(kind, **arguments):
    return {"callbacks": {"x": {"_target_": f"pytorch_lightning.callbacks.{kind}", **arguments}}}


FETCHING = {"_target_": "timm.models.resnet18", "cache_dir": "elsewhere"}


@pytest.mark.parametrize(
    "config",
    [
        callback("ModelCheckpoint", dirpath="elsewhere"),
        callback("ModelCheckpoint", dirpath="run/../elsewhere"),
        callback("ModelCheckpoint", dirpath="run/link"),
        callback("ModelCheckpoint", dirpath="run/extra", filename="../../x"),
        callback("ModelCheckpoint", filename="{epoch:/>9}"),
        callback("OnExceptionCheckpoint", _args_=["elsewhere"]),
        callback("SpikeDetection"),
        callback("LambdaCallback", on_train_start=callback("ModelCheckpoint", dirpath="x")["callbacks"]["x"]),
        logger("CSVLogger", save_dir=""),
        logger("CSVLogger", name="/elsewhere"),
        logger("CSVLogger", name="D:/elsewhere"),
        logger("TensorBoardLogger", sub_dir="a/../../.."),
        logger("TensorBoardLogger", save_dir="memory://run"),
        logger("WandbLogger"),
        logger("MLFlowLogger", tracking_uri="sqlite:///elsewhere.db"),
        {"trainer": {"model_registry": "theirs"}},
        {"model": {"name": "timm/resnet18", "args": {"pretrained_cfg_overlay": {"file": "elsewhere"}}}},
        {"module": {"part": [FETCHING]}},
        *(
            {section: {"_target_": target, "argument": logger("CSVLogger", save_dir="x")["logger"]["x"]}}
            for section, target in {"loss": "torch.nn.L1Loss", "schedule": "torch.optim.lr_scheduler.StepLR"}.items()
        ),
        {"metrics": {"x": {"_target_": "torchmetrics.MinMaxMetric", "base_metric": FETCHING}}},
    ],
)
def test_a_place_needs_trust_unless_the_user_has_chosen_it_before(config, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / "cache"))
    Path("run").mkdir()
    Path("run/link").symlink_to(tmp_path)
    with pytest.raises(RecipeError, match="add trust=true"):
        require_trust(config, tmp_path / "run/config.yaml", False)
    require_trust(config, tmp_path / "run/config.yaml", True)
    remember(config)
    require_trust(config, tmp_path / "run/config.yaml", False)


def test_what_stays_in_the_run_needs_none(tmp_path):
    for config in (
        callback("ModelCheckpoint", monitor="val/top1", filename="{epoch:02d}-{val/top1:.2f}"),
        callback("ModelCheckpoint", dirpath=str(tmp_path / "run/extra")),
        logger("CSVLogger", name="plain", version=3),
    ):
        assert require_trust(config, tmp_path / "run/config.yaml", False) is None


def stopped(colours, parts):
    keys = {key: value for key, value in tiny(colours, run_dir="run").items() if key != "model._target_"}
    with pytest.raises(Interrupted):
        train("demo_classify", keys | parts | stop_at(5))
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["callbacks"]["stop"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))


def test_ones_own_run_resumes_and_someone_elses_writes_nothing_outside(colours, tmp_path, monkeypatch):
    stopped(colours, callback("ModelCheckpoint", dirpath=str(tmp_path / "kept")))
    before = list(Path("kept").iterdir())
    with monkeypatch.context() as another_user:
        another_user.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path / "theirs"))
        with pytest.raises(RecipeError, match=r"a place of its choice: callbacks\.x\.dirpath="):
            train(resume="run")
    assert list(Path("kept").iterdir()) == before
    assert train(resume="run", overrides=CARRY_ON).result.step == 8
    assert [path.name for path in Path("kept").iterdir()] == ["epoch=1-step=8.ckpt"]


def test_a_stored_state_or_lock_leads_to_no_other_file(colours, tmp_path):
    stopped(colours, callback("ModelCheckpoint"))
    Path("mine.txt").write_text("precious")
    content = checkpoint("run")
    [state] = [state for key, state in content["callbacks"].items() if key.startswith("ModelCheckpoint")]
    state["best_model_path"] = f"{state['dirpath']}/../../mine.txt"
    torch.save(content, "run/checkpoints/last.ckpt")
    Path("run/.lock").unlink()
    Path("run/.lock").symlink_to(tmp_path / "mine.txt")
    assert train(resume="run").result.step == 8
    assert Path("mine.txt").read_text() == "precious"
