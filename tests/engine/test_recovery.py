"""Resuming a run whose files are missing or damaged, and runs in awkward surroundings."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_recipes import (
    Interrupted,
    RecipeError,
    Run,
    evaluate,
    export,
    load,
    pack,
    predict,
    protect,
    report,
    train,
)
from support import reid
from support.classification import tiny, write_classes
from support.damage import close_the_pipe, flip_a_weight, use_ascii
from support.forks import Job
from support.runs import CARRY_ON, as_arguments, assert_identical, checkpoint, logged, on_ranks, stop_at, weights
from support.scenarios import resume_past_damaged_files
from support.soak import tensors


def settings(root):
    return tiny(root, "noisy_network", trainer__max_epochs=3, checkpointing__keep_every_steps=3)


@pytest.fixture(scope="module")
def made(colours, tmp_path_factory):
    """An unbroken run, and one that was stopped at step 10."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.raises(Interrupted):
        train("demo_classify", settings(colours) | stop_at(10) | {"run_dir": folder / "stopped", "report": False})
    return train("demo_classify", settings(colours) | {"run_dir": folder / "unbroken"}), folder / "stopped"


@pytest.fixture
def saved(made):
    """The checkpoints of a copy of the stopped run."""
    return shutil.copytree(made[1], Path("run")) / "checkpoints"


def cut(path):
    path.write_bytes(path.read_bytes()[:1000])


@pytest.mark.parametrize("harm", [Path.unlink, cut, flip_a_weight])
def test_a_resume_continues_from_the_newest_sound_checkpoint(harm, made, saved, capsys):
    harm(saved / "last.ckpt")
    flip_a_weight(saved / "step_00000009.ckpt")
    newest = max(6, checkpoint("run", "best")["global_step"])
    run = train(resume="run", overrides=CARRY_ON)
    printed = capsys.readouterr().out
    assert f"the newest sound checkpoint, at step {newest}." in printed
    assert f"Resumed  after step {newest}" in printed
    assert (saved / "last.ckpt.damaged").exists() == (harm is not Path.unlink)
    for name in ("last", "best"):
        assert_identical(weights(run, name), weights(made[0], name))
    assert logged(run) == logged(made[0])


def test_with_no_sound_checkpoint_or_a_newer_format_nothing_is_touched(saved):
    content = checkpoint("run")
    content["lightning_recipes"]["format_version"] = 99
    torch.save(content, saved / "last.ckpt")
    with pytest.raises(RecipeError, match="Upgrade"):
        train(resume="run", overrides=CARRY_ON)
    for path in list(saved.iterdir()):
        flip_a_weight(path)
    before = {path: path.read_bytes() for path in saved.iterdir()}
    with pytest.raises(RecipeError, match="no sound checkpoint"):
        train(resume="run", overrides=CARRY_ON)
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


@pytest.mark.parametrize("harm", [Path.unlink, cut, flip_a_weight])
def test_a_lost_best_checkpoint_is_replaced_by_the_best_that_is_left(harm, made, saved, capsys):
    content = checkpoint("run")
    content["callbacks"]["Checkpointer"]["best_score"] = 2.0  # No later score would beat it.
    torch.save(content, saved / "last.ckpt")
    harm(saved / "best.ckpt")
    run = train(resume="run", overrides=CARRY_ON)
    assert "best.ckpt is" in capsys.readouterr().out
    assert_identical(weights(run), weights(made[0]))
    assert (run.result.best_step, run.metrics["val/top1"]) == (12, logged(run)[-1]["val/top1"])


def test_a_finished_run_gets_its_best_checkpoint_back(made):
    run = Run(shutil.copytree(made[0].dir, "run"))
    flip_a_weight(run.dir / "checkpoints/best.ckpt")
    with pytest.raises(RecipeError, match=r"best\.ckpt is damaged: it fails its checksum"):
        evaluate(run)
    assert evaluate(train(resume=run)).metrics["val/top1"] == run.metrics["val/top1"] == logged(run)[-1]["val/top1"]


@pytest.mark.parametrize("junk", [b"\0" * 30, b"\xff\xfe junk", b'"'])
@pytest.mark.parametrize("line", [0, 1])
def test_a_damaged_metrics_file_loses_only_its_damaged_rows(junk, line, made, saved, capsys):
    lines = Path("run/metrics.csv").read_bytes().splitlines(keepends=True)
    lines[line] = junk + lines[line]
    Path("run/metrics.csv").write_bytes(b"".join(lines))
    Path("run/.result.json.0123abcd.partial").touch()
    run = train(resume="run", overrides=CARRY_ON)
    assert "metrics.csv is damaged" in capsys.readouterr().out
    assert logged(run) == logged(made[0])[1 if line else 2 :]
    assert Path("run/metrics.csv.damaged").read_bytes() == b"".join(lines)
    assert not list(run.dir.glob("*.partial"))


@pytest.mark.parametrize("lost", [False, True])
def test_a_damaged_shard_sends_a_resume_to_the_checkpoint_before(lost, tmp_path, capsys):
    keys = reid.tiny(reid.write_market(tmp_path / "data"), checkpointing__keep_every_steps=2)
    with pytest.raises(Interrupted):
        train("demo_reid", keys | stop_at(3) | {"run_dir": "run"})
    [shard] = Path("run/checkpoints").glob(f"{checkpoint('run')['lightning_recipes']['shards']}/*")
    assert shard.stat().st_mode == Path("run/checkpoints/last.ckpt").stat().st_mode
    shard.unlink() if lost else shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))
    run = train(resume="run", overrides=CARRY_ON)
    assert f"{shard.name} is {'missing' if lost else 'damaged'}" in capsys.readouterr().out
    assert_identical(tensors(run, "last"), tensors(train("demo_reid", keys), "last"))


@pytest.mark.slow
def test_two_ranks_fall_back_to_the_same_checkpoint(tmp_path):
    unbroken, *resumed = on_ranks(2, resume_past_damaged_files, reid.write_market(tmp_path / "data"))
    for run in resumed:
        assert (run.dir / "checkpoints/last.ckpt.damaged").is_file()
        assert_identical(tensors(run, "last"), tensors(unbroken, "last"))
        assert logged(run) == logged(unbroken)


def test_many_images_that_became_one_placeholder_count_as_many(tmp_path):
    write_classes(tmp_path / "data/train", {"a": 90, "b": 90}, size=(8, 8))
    keys = {"data.val_fraction": None, "trainer.limit_val_batches": 0, "run_dir": "run"}
    with pytest.raises(Interrupted):
        train("demo_classify", tiny(tmp_path / "data") | keys | stop_at(1))
    for path in sorted(Path("data/train/a").iterdir())[:40]:
        Image.fromarray(np.zeros((8, 8), np.uint8)).save(path)
    with pytest.raises(RecipeError, match="not what this run started with"):
        train(resume="run", overrides=CARRY_ON)


@pytest.mark.parametrize("prepare", [close_the_pipe, use_ascii])
def test_a_closed_pipe_or_an_ascii_terminal_fails_no_run(prepare, colours):
    keys = as_arguments(tiny(colours, trainer__enable_progress_bar=True))
    with Job("train", "recipe=demo_classify", *keys, "run_dir=née", prepare=prepare) as job:
        assert job.wait() == [0]
    assert Run("née").result.status == "finished"
    assert "12×12" in Path("née/train.log").read_text()
    assert ("at 12x12" in Path("job.log").read_text()) == (prepare is use_ascii)
    with Job("evaluate", "checkpoint=née", "output=scores.json", prepare=prepare) as job:
        assert job.wait() == [0]
    assert Path("scores.json").is_file()


LATIN = os.fsdecode(b"caf\xe9")


def test_folders_whose_names_are_not_utf8(tmp_path, reports):
    root = tmp_path / f"{LATIN}s"
    for split in ("train", "val"):
        write_classes(root / split, {"plain": 6, "other": 6})
        (root / split / "other").rename(root / split / LATIN)
    with pytest.raises(Interrupted):
        train("demo_classify", tiny(root, run_dir=LATIN, report=True) | stop_at(1))
    run = train(resume=LATIN, overrides=CARRY_ON)
    assert "Training samples" in (run.dir / "report.html").read_text()
    assert load(run).classes == [LATIN, "plain"]
    assert evaluate(run, output=f"{LATIN}.json").metrics == run.metrics
    assert evaluate(run, {"data.root": pack(root, f"{LATIN}.pack")}).metrics == run.metrics
    assert b"/caf\xe9/000.png" in predict(run, input=root / "val", output=f"{LATIN}.csv").read_bytes()
    assert load(protect(run, output=f"{LATIN}.int8")).classes == [LATIN, "plain"]
    for _ in range(2):
        assert export(run, output=f"{LATIN}.safetensors").is_file()
    assert report(run, train("demo_classify", tiny(root, init_from=run.dir)), output="both.html").is_file()


def test_a_sharded_head_in_a_folder_whose_name_is_not_utf8(tmp_path):
    with pytest.raises(Interrupted):
        train("demo_reid", reid.tiny(reid.write_market(tmp_path / LATIN), run_dir=f"{LATIN}.run") | stop_at(1))
    assert train(resume=f"{LATIN}.run", overrides=CARRY_ON).result.status == "finished"


@pytest.mark.parametrize("prepare", [close_the_pipe, use_ascii])
def test_what_the_command_line_prints_itself_survives_them_too(prepare):
    with Job("keys", "recipe=demo_reid", prepare=prepare) as job:
        assert job.wait() == [0]
