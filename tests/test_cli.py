import csv
import inspect
import json
import shutil
import subprocess
import sys

import pytest
import torch

import lightning_recipes
from lightning_recipes import Run, list_recipes
from lightning_recipes.cli import main
from lightning_recipes.commands.faults import FaultOptions
from lightning_recipes.commands.pack import PackOptions
from lightning_recipes.commands.protect import ProtectOptions
from lightning_recipes.exporting.writing import ExportOptions
from lightning_recipes.schema.tasks import find_task, own_tasks
from support.classification import tiny, train_tiny, write_classes
from support.runs import as_arguments, command


def arguments(root, **more):
    return ["recipe=demo_classify", *as_arguments(tiny(root, **more))]


def refusal(capsys, *line):
    capsys.readouterr()
    assert main(list(map(str, line))) == 1
    message = capsys.readouterr().err
    assert message.startswith("Error: ")
    assert "Traceback" not in message
    return message


def test_each_commands_help_shows_all_its_own_keys(capsys):
    options = {"export": [ExportOptions], "pack": [PackOptions], "protect": [ProtectOptions], "faults": [FaultOptions]}
    options["predict"] = [find_task(name).predict_options_type for name in own_tasks()]
    for name in (*options, "evaluate", "audit", "report"):
        arguments = inspect.signature(getattr(lightning_recipes, name)).parameters.keys()
        keys = {*arguments, *(key for kind in options.get(name, ()) for key in kind.model_fields)}
        assert main([name, "--help"]) == 0
        shown = capsys.readouterr().out
        assert [key for key in keys - {"overrides", "options", "runs"} if f"{key}=" not in shown] == [], name


def test_list_and_help_need_no_torch():
    script = "import sys; from lightning_recipes.cli import main; main(['list']); main(['train', '--help']); "
    printed = subprocess.check_output([sys.executable, "-c", script + "assert 'torch' not in sys.modules"], text=True)
    for name, line in list_recipes().items():
        assert any(row.startswith(name) and row.endswith(line) for row in printed.splitlines())
    assert "resume=RUN" in printed


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("recipe=imagenet_resnt", "Did you mean imagenet_resnet"),
        ("optimizer.lrr=0.1", "Unknown key optimizer.lrr: SGD takes no such argument. Did you mean lr"),
        ("data.batchsize=4", "Unknown key data.batchsize. Did you mean data.batch_size"),
        ("optimiser.lr=0.1", "Unknown key optimiser.lr. Did you mean optimizer.lr"),
        ("lr=0.1", "Did you mean optimizer.lr"),
        ("trainer.max_epoch=1", "Did you mean max_epochs"),
        ("model.args.widht=3", "Did you mean width"),
        ("optimizer.lr=fast", "optimizer.lr='fast': it should be a valid number"),
        ("optimizer.momentum=high", "momentum='high'"),
        ("data.image_size=[1,2,3]", "data.image_size=[1, 2, 3]"),
        ("optimizer.lr=0.1,0.2", "add -m"),
        ("data.root=null", "Add data.root=DIR"),
        ("data.root=nowhere", "nowhere does not exist"),
        ("data.root=.", "holds no images"),
        ("trainer.devices=5", "data.batch_size=12 cannot be divided among 5"),
        ("data.num_classes=2", "less than the 3 classes"),
        ("monitor=val/psnr", "It has val/top1"),
        ("data.image_size=2", "cannot take images of 3×2×2"),
        ("model._target_=nowhere.Net", "Cannot import model._target_=nowhere.Net"),
        ("model._target_=torch.nn.Identity", "must return 3 logits"),
        ("model._target_=torch.nn.Linear", "must take the class count"),
        ("trainer.max_time={hour:1}", "trainer.max_time"),
        ("resume=nowhere", "does not exist"),
        ("--epochs", "Unknown option --epochs"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(override, words, colours, capsys, tmp_path):
    assert words in refusal(capsys, "train", *arguments(colours), override)
    assert list(tmp_path.iterdir()) == []


def test_keys_shows_values_and_meanings(capsys):
    assert main(["keys", "recipe=imagenet_resnet", "trainer.max_epochs=9"]) == 0
    printed = capsys.readouterr().out
    assert "data.batch_size=256\n    Samples per optimizer step" in printed
    assert {"optimizer.momentum=0.9", "schedule.period=3.0"} <= set(printed.splitlines())


def test_an_unknown_network_gets_the_nearest_names(colours, capsys):
    line = ["train", "recipe=imagenet_resnet", f"data.root={colours}"]
    assert "Did you mean resnet50" in refusal(capsys, *line, "model.name=resnet500")
    assert "Did you mean timm/resnet10t" in refusal(capsys, *line, "model.name=resnet10t")


def test_a_validation_class_that_training_lacks(colours, capsys, tmp_path):
    write_classes(tmp_path / "other", {"red": 1, "mauve": 1})
    assert "not trained on: mauve" in refusal(capsys, "train", *arguments(colours), "data.val_root=other")


def test_weights_that_cannot_be_downloaded(colours, capsys, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no route to host")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", offline)
    line = ["recipe=imagenet_resnet", f"data.root={colours}", "model.name=squeezenet1_1", "model.pretrained=true"]
    message = refusal(capsys, "train", *line)
    assert all(words in message for words in ("download", "squeezenet1_1", "no route", "init_from"))


def test_a_run_is_never_overwritten_and_a_cut_checkpoint_is_named(colours, capsys):
    run = train_tiny(colours, run_dir="run")
    last = run.dir / "checkpoints/last.ckpt"
    content = last.read_bytes()
    assert "already holds a run" in refusal(capsys, "train", *arguments(colours), "run_dir=run")
    assert last.read_bytes() == content
    last.unlink()
    last.write_bytes(content[: len(content) // 2])
    assert "last.ckpt is cut off" in refusal(capsys, "evaluate", f"checkpoint={last}")
    last.with_name("best.ckpt").unlink()  # A resume would fall back on it.
    assert "last.ckpt is cut off" in refusal(capsys, "train", "resume=run")


@pytest.mark.parametrize("name", ["photos (1)", "données", "2024_10", "epoch=9", "~/pets", "a,b [c]", "007"])
def test_paths_work_as_people_type_them(name, colours, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    place = tmp_path / name.removeprefix("~/")
    shutil.copytree(colours, place)
    assert main(["train", *arguments(name, trainer__max_steps=1), f"run_dir={name}/run"]) == 0
    assert main(["evaluate", f"checkpoint={name}/run", f"output={name}/scores.json"]) == 0
    assert json.loads((place / "scores.json").read_text())["metrics"] == Run(place / "run").metrics
    assert main(["predict", f"checkpoint={name}/run", f"input={name}/val", f"output={name}/labels.csv"]) == 0
    assert len((place / "labels.csv").read_text().splitlines()) == 102


@pytest.mark.slow
def test_a_sweep_on_two_devices_makes_a_folder_per_job_and_a_table(colours, tmp_path):
    line = [*arguments(colours), "optimizer.lr=0.1,-1,0.01", "trainer.devices=2", "run_dir=données (1)"]
    done = command("train", "-m", *line)
    assert (done.returncode, done.stderr) == (1, "")
    folder = tmp_path / "données (1)"
    with (folder / "sweep.csv").open() as file:
        table = list(csv.DictReader(file))
    expected = [("0.1", "finished"), ("-1", "failed"), ("0.01", "finished")]
    assert [(row["optimizer.lr"], row["status"]) for row in table] == expected
    for job, rate in (("0", 0.1), ("2", 0.01)):
        saved = torch.load(folder / job / "checkpoints/last.ckpt", weights_only=True)["lightning_recipes"]["config"]
        assert (saved["optimizer"]["lr"], saved["trainer"]["devices"]) == (rate, 2)
        assert float(table[int(job)]["score"]) == Run(folder / job).metrics["val/top1"]
    assert done.stdout.splitlines()[-5].split() == ["job", "optimizer.lr", "status", "monitor", "score"]


@pytest.mark.parametrize(
    ("habit", "ours"),
    [
        ("trainer.gpus=1", "trainer.devices=N"),
        ("trainer=cpu", "machine=cpu"),
        ("ckpt_path=last.ckpt", "resume=RUN"),
        ("logger=tensorboard", "RUN/tensorboard already"),
    ],
)
def test_another_tools_key_names_ours(habit, ours, capsys):
    assert main(["train", "recipe=demo_classify", habit]) == 1
    assert ours in capsys.readouterr().err
