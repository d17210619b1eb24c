import csv
import shutil
from pathlib import Path

import pytest

from lightning_recipes import Run, load_recipe, train
from lightning_recipes.cli import main
from support.classification import tiny
from support.forks import Job
from support.runs import as_arguments


def sweep(root, *more):
    line = ["train", "-m", "recipe=demo_classify", *as_arguments(tiny(root)), "run_dir=sweep", *more]
    with Job(*line) as job:
        [status] = job.wait()
    assert "Traceback" not in Path("job.log").read_text()
    with Path("sweep/sweep.csv").open() as file:
        return status, list(csv.DictReader(file))


def test_running_a_sweep_again_skips_finished_jobs_and_resumes_the_others(colours):
    stop = ["callbacks.stop._target_=support.runs.SignalAt", "callbacks.stop.step=99,5,98"]
    status, table = sweep(colours, *stop)
    assert (status, [row["status"] for row in table]) == (75, ["finished", "interrupted"])
    written = Path("sweep/0/checkpoints/last.ckpt").stat().st_mtime_ns
    status, table = sweep(colours, *stop)
    assert (status, [row["status"] for row in table]) == (0, ["finished"] * 3)
    assert Path("sweep/0/checkpoints/last.ckpt").stat().st_mtime_ns == written
    assert "Resumed  after step 5" in Path("sweep/1/train.log").read_text()


@pytest.mark.slow
def test_optuna_optimises_the_monitor_in_its_direction(colours):
    tuner = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "optimizer.lr=interval(0.001,0.3)"]
    status, table = sweep(colours, *tuner, "monitor=val/loss")
    scores = [Run(f"sweep/{job}").metrics["val/loss"] for job in range(3)]
    assert (status, [float(row["score"]) for row in table], len(set(scores))) == (0, scores, 3)
    assert f"best_value: {min(scores)}" in Path("sweep/optimization_results.yaml").read_text()
    _, table = sweep(colours, *tuner, "trainer.max_steps=1", "seed=1")
    assert (
        f"best_value: {max(float(row['score']) for row in table)}"
        in Path("sweep/optimization_results.yaml").read_text()
    )


@pytest.mark.slow
def test_submitit_runs_jobs_in_local_mode(colours):
    status, table = sweep(colours, "hydra/launcher=submitit_local", "seed=1,2")
    assert (status, [(row["seed"], row["status"]) for row in table]) == (0, [("1", "finished"), ("2", "finished")])


def test_a_page_of_the_users_outlasts_a_sweep(colours):
    Path("sweep").mkdir()
    Path("sweep/report.html").write_text("mine")
    status, table = sweep(colours, "seed=1,2", "report=true", "trainer.max_steps=1")
    assert (status, len(table), Path("sweep/report.html").read_text()) == (0, 2, "mine")


def test_a_changed_grid_finds_its_finished_jobs(colours):
    _, before = sweep(colours, "seed=1,2")
    status, after = sweep(colours, "seed=3,1")
    assert (status, [(row["job"], row["seed"]) for row in after]) == (0, [("0", "1"), ("0_2", "3")])
    assert after[0] == before[0]


def test_zero_is_a_number_and_a_key_can_be_deleted(colours):
    status, _ = sweep(colours, "optimizer.momentum=0,0.5", "optimizer.dampening=0", "~optimizer.nesterov")
    extras = [load_recipe(f"sweep/{job}/config.yaml").optimizer.model_extra for job in (0, 1)]
    assert (status, extras) == (0, [{"momentum": 0, "dampening": 0}, {"momentum": 0.5, "dampening": 0}])


def test_an_experiment_can_hold_its_own_sweep(colours):
    Path("conf/experiment").mkdir(parents=True)
    sweeps = "hydra: {mode: MULTIRUN, sweeper: {params: {schedule: 'glob(co*)', seed: '3'}}}"
    Path("conf/experiment/grid.yaml").write_text(f"# @package _global_\n{sweeps}")
    line = ["train", "-cd", "conf", "+experiment=grid", "recipe=demo_classify", *as_arguments(tiny(colours))]
    with Job(*line, "run_dir=sweep") as job:
        assert job.wait() == [0], Path("job.log").read_text()
    configs = [load_recipe(f"sweep/{job}/config.yaml") for job in (0, 1)]
    assert [(config.schedule.name, config.seed) for config in configs] == [("constant", 3), ("cosine", 3)]


def test_cross_validation_closes_with_its_mean_and_a_page(colours):
    status, table = sweep(colours, "data.folds=2", "data.fold=range(2)", "monitor=val/loss", "report=true")
    mean = f"{sum(float(row['score']) for row in table) / 2:.4f}"
    assert (status, Run("sweep/0").result.direction) == (0, "min")
    assert Path("job.log").read_text().splitlines()[-2].split()[:3] == ["2", "val/loss", mean]
    assert all(text in Path("sweep/report.html").read_text() for text in (mean, "data.fold=1"))


def test_a_photo_that_is_added_between_folds_is_named_in_place_of_the_mean(colours):
    root = shutil.copytree(colours, Path("photos").absolute())
    add = {
        "_target_": "support.runs.CopyAfterFit",
        "source": root / "val/red/000.png",
        "target": root / "train/red/new.png",
    }
    keys = [f"callbacks.add.{key}={value}" for key, value in add.items()]
    sweep(root, "data.folds=2", "data.fold=range(2)", "trainer.max_epochs=1", *keys)
    means, _, warning = Path("job.log").read_text().rpartition("Sweep folder")
    assert means.splitlines()[-1].split() == ["2", "val/top1"]
    assert "The data changed between runs" in warning


@pytest.mark.slow
def test_trust_reaches_each_job(colours, monkeypatch):
    teacher = train("demo_classify", tiny(colours, run_dir="teacher"))
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(Path("another_machine").absolute()))
    keys = [f"teacher.checkpoint={teacher.dir}", "seed=0,1", "trainer.max_epochs=1", "model.args.width=5"]
    line = ["train", "-m", "recipe=demo_classify", *as_arguments(tiny(colours)), "run_dir=sweep", *keys]
    assert main(line) == 1
    assert main([*line, "trust=true"]) == 0
    assert sorted(path.name for path in Path("sweep").glob("[0-9]*")) == ["0", "1"]
