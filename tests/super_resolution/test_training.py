import re

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_recipes import Interrupted, RecipeError, load, train
from lightning_recipes.super_resolution.data import SuperResolutionDataModule
from lightning_recipes.super_resolution.module import SuperResolutionModule
from support.runs import CARRY_ON, assert_identical, logged, on_ranks, stop_at, weights
from support.super_resolution import (
    broken_and_resumed,
    on_two_ranks,
    photo,
    save,
    tiny,
    train_tiny,
    warm_start,
    write_photos,
)


def body(state):
    return {key: value for key, value in state.items() if not key.startswith("network.tail.")}


def moved(before, after):
    return {key for key in before.keys() & after.keys() if not torch.equal(before[key], after[key])}


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
def test_the_demo_beats_bicubic_even_when_cut_short(scale, capsys):
    keys = {"data.scale": scale, "trainer.max_steps": 80, "trainer.accelerator": "cpu", "data.workers": 0}
    metrics = train("demo_sr", keys).metrics
    assert metrics["val/psnr"] > metrics["val/psnr_bicubic"] + 0.1
    assert "warn" not in "".join(capsys.readouterr()).lower()


def test_the_loss_is_l1_in_grey_levels():
    flat = torch.full((1, 3, 4, 4), 100, dtype=torch.uint8)
    targets = torch.tensor([97, 109], dtype=torch.uint8).repeat(1, 3, 8, 4)
    assert SuperResolutionModule("bicubic", 2).losses((flat, targets))["loss"].item() == pytest.approx(6, abs=1e-3)


def test_a_warm_start_trains_the_tail_and_then_everything(photos, rcan_run, capsys):
    run = train_tiny(photos, "rcan", **warm_start(rcan_run.dir, 2))
    origin, switch, end = weights(rcan_run), weights(run, "step_00000002"), weights(run)
    assert "Left out of best.ckpt: tail.0.0.weight" in capsys.readouterr().out
    assert_identical(body(switch), body(origin))
    assert "network.tail.1.weight" in moved(origin, switch)
    assert moved(switch, end) == {key for key in end if "_mean" not in key}
    assert load(run).predict(photo(5, 6))[0].pixels.shape == (20, 24, 3)


@pytest.mark.parametrize(("step", "optimizer"), [(1, "lamb"), (2, "adam"), (3, "adam")])
def test_resume_is_exact_across_the_switch(step, optimizer, photos, rcan_run):
    keys = warm_start(rcan_run.dir, 2) | {"optimizer__name": optimizer, "model__args__stochastic_depth": 0.5}
    unbroken = train_tiny(photos, "rcan", data__workers=step % 2, **keys)
    assert_identical(weights(broken_and_resumed(photos, "rcan", step, "broken", **keys)), weights(unbroken))


def test_sr_small_resumes_exactly(photos):
    unbroken = train("sr_small", tiny(photos, "compact"))
    with pytest.raises(Interrupted):
        train("sr_small", tiny(photos, "compact", run_dir="broken") | stop_at(2))
    assert_identical(weights(train(resume="broken", overrides=CARRY_ON)), weights(unbroken))


def test_resume_notices_an_added_image(tmp_path):
    files = write_photos(tmp_path / "data", 4)
    with pytest.raises(Interrupted):
        train("demo_sr", tiny(tmp_path / "data", run_dir="run") | stop_at(1))
    save(files[0].with_name("new.png"), photo(seed=9))
    with pytest.raises(RecipeError, match="not what this run started with"):
        train(resume="run", overrides=CARRY_ON)


def test_a_users_network_keeps_its_statistics_while_the_tail_trains(photos):
    origin = train_tiny(photos, "own")
    assert_identical(body(weights(train_tiny(photos, "own", **warm_start(origin.dir, 4)))), body(weights(origin)))


@pytest.mark.slow
def test_two_ranks_equal_one(photos, rcan_run, capfd):
    alone = train_tiny(photos, "rcan", **warm_start(rcan_run.dir, 2))
    results = on_ranks(2, on_two_ranks, photos, rcan_run.dir)
    torch.testing.assert_close(weights(results["warm"]), weights(alone), rtol=1e-4, atol=1e-6)
    assert_identical(body(weights(results["warm"], "step_00000002")), body(weights(rcan_run)))
    assert results["scores"] == pytest.approx(rcan_run.metrics, abs=1e-6)
    assert_identical(weights(results["resumed"]), weights(results["unbroken"]))
    assert results["own"].result.status == results["skipping"].result.status == "finished"
    assert len(EventAccumulator(str(results["warm"].dir / "tensorboard")).Reload().Tags()["images"]) == 3
    assert "warn" not in "".join(capfd.readouterr()).lower()


def test_each_named_set_is_scored_and_pictured_at_each_interval(photos, tmp_path):
    write_photos(tmp_path / "second", 5, seed=2)
    sets = {"Set5": photos / "val", "mine": tmp_path / "second"}
    run = train_tiny(photos, "compact", data__val_root=sets, trainer__val_check_interval=3)
    assert run.result.monitor == "val/Set5/psnr"
    assert (run.metrics["val/Set5/count"], run.metrics["val/mine/count"]) == (3, 5)
    assert [row["step"] for row in logged(run) if "val/mine/ssim_bicubic" in row] == [3, 4]
    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert len(events.Tags()["images"]) == 3 + 4
    assert [(image.step, image.width) for image in events.Images("val/mine/crop_0")] == [(3, 132), (4, 132)]


def test_a_grey_network_trains_and_scores_on_what_only_sixteen_bits_show(tmp_path, capsys):
    for n in range(4):  # All of the picture lies within one 8-bit level.
        save(tmp_path / f"{n}.png", 257 * 100 - 120 + photo(channels=1, seed=n).astype(np.uint16))
    keys = {"data__channels": 1, "scoring__bits": 16, "trainer__precision": "auto", "trainer__max_steps": 1}
    run = train_tiny(tmp_path, "compact", optimizer__lr=0, **keys)
    assert 0.005 < logged(run)[0]["train/loss"] < 0.1
    assert 60 < run.metrics["val/psnr"] < 90
    said = capsys.readouterr().out
    assert "trains in fp32" in said
    assert "on the grey plane, 16-bit images" in said


@pytest.mark.filterwarnings("ignore")
def test_the_parts_work_under_a_plain_trainer_in_mixed_precision(photos):
    data = SuperResolutionDataModule(photos, scale=3, patch_size=8, batch_size=2, workers=0)
    module = SuperResolutionModule("compact", 3, optimizer={"name": "adam", "lr": 1e-3})
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_steps=2, accelerator="cpu", precision="bf16-mixed", **quiet)
    trainer.fit(module, data)
    (scores,) = trainer.validate(module, data, verbose=False)
    assert 0 < abs(scores["val/psnr"] - scores["val/psnr_bicubic"]) < 1
    assert module.crops["val/crop_0"].shape == (3, 42, 3 * 46)


def test_the_reports_pictures_name_their_files(photos, reports):
    page = (train_tiny(photos, "compact").dir / "report.html").read_text()
    assert re.search(r"target\n000\d\.png", page)
    assert "truth\n0002.png" in page
    assert f"Paths start in {photos / 'val'}." in page
