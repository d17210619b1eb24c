"""Real processes, real signals and a real write failure."""

import signal
from pathlib import Path

import psutil
import pytest
import torch

from lightning_recipes import Interrupted, RecipeError, Run, train
from support import reid
from support.classification import tiny
from support.forks import Job, under_an_agent, wait_for
from support.runs import CARRY_ON, as_arguments, assert_identical, checkpoint, stop_at, weights
from support.soak import saved_step, soak, tensors

SLOWLY = {"callbacks.fault._target_": "support.faults.Slowly"}


def line(root, *more, **settings):
    return ["recipe=demo_classify", *as_arguments(tiny(root, "noisy_network", **settings)), *more]


def endless(root, **settings):
    return ["train", *line(root, *as_arguments(SLOWLY), run_dir="run", trainer__max_epochs=5000, **settings)]


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_for(lambda: all(map(gone, processes)), 30)


@pytest.mark.parametrize(("name", "ranks"), [("SIGTERM", 1), ("SIGINT", 1), ("SIGUSR1", 2)])
def test_a_signal_to_the_whole_group_saves_and_says_how_to_resume(name, ranks, colours, tmp_path):
    with Job(*endless(colours, data__workers=2), ranks=ranks) as job:
        wait_for(lambda: saved_step(tmp_path / "run") > 0)
        workers = [child for process in job.processes for child in psutil.Process(process.pid).children()]
        job.signal(getattr(signal, name))
        assert job.wait() == [75] * ranks
        assert workers
        assert all_gone(workers)
    printed, result = Path("job.log").read_text(), Run("run").result
    assert f"Stopped by {name} after step {result.step}." in printed
    assert f"lightning-recipes train resume={tmp_path / 'run'}" in printed
    assert "Traceback" not in printed
    assert (result.status, result.step) == ("interrupted", checkpoint("run")["global_step"])


def test_a_second_job_is_kept_out_until_the_first_is_dead(colours, tmp_path):
    with Job(*endless(colours, data__workers=1)) as job:
        wait_for(lambda: saved_step(tmp_path / "run") > 0)
        first = psutil.Process(job.processes[0].pid)
        with pytest.raises(RecipeError, match=f"Another job is writing.*process {first.pid}"):
            train(resume="run")
        workers = first.children()
        first.kill()
        job.wait()
        length = checkpoint("run")["global_step"] + 1
        assert train(resume="run", overrides={"trainer.max_steps": length}).result.step == length
        assert all_gone(workers)


@pytest.mark.parametrize("victim", ["parent", "rank", "nobody"])
@pytest.mark.slow
def test_no_rank_or_worker_outlives_its_run(victim, colours, tmp_path):
    with Job(*endless(colours, trainer__devices=2, data__workers=1)) as job:
        wait_for(lambda: saved_step(tmp_path / "run") > 0)
        parent = psutil.Process(job.processes[0].pid)
        family = parent.children(recursive=True)
        assert len(family) >= 4
        if victim == "nobody":  # The parent alone is asked to stop, and passes that on.
            parent.terminate()
            assert (job.wait(), Run("run").result.status) == ([75], "interrupted")
        else:
            (parent if victim == "parent" else parent.children()[-1]).kill()
        assert all_gone(family)
        if victim == "rank":
            assert job.wait() == [1]
            assert "was ended by SIGKILL" in Path("job.log").read_text()


def test_ranks_save_and_stop_when_torchrun_is_killed(colours, tmp_path):
    with Job(*endless(colours), ranks=2, prepare=under_an_agent) as job:
        wait_for(lambda: saved_step(tmp_path / "run") > 0)
        ranks = [rank for agent in job.processes for rank in psutil.Process(agent.pid).children()]
        job.processes[1].kill()
        assert len(ranks) == 2
        assert all_gone(ranks)
    assert Run("run").result.status == "interrupted"


def test_a_full_disk_leaves_the_previous_shards_and_none_of_the_new_ones(tmp_path):
    settings = reid.tiny(reid.write_market(tmp_path / "data"), data__num_classes=1000)
    fills = ["callbacks.fault._target_=support.faults.DiskFillsAt", "callbacks.fault.step=4"]
    with Job("train", "recipe=demo_reid", *as_arguments(settings), *fills, "run_dir=run") as job:
        assert job.wait() == [1]
    assert "Error: Cannot write" in Path("job.log").read_text()
    kept = {"best.ckpt", "last.ckpt", checkpoint("run")["lightning_recipes"]["shards"]}
    assert {path.name for path in Path("run/checkpoints").iterdir()} == kept
    resumed = train(resume="run", overrides={"callbacks.fault": None})
    assert_identical(tensors(resumed, "last"), tensors(train("demo_reid", settings), "last"))


def test_a_full_disk_leaves_the_previous_checkpoint(colours):
    settings = tiny(colours, model__args={"width": 256})
    fills = ["callbacks.fault._target_=support.faults.DiskFillsAt", "callbacks.fault.step=6"]
    with Job("train", "recipe=demo_classify", *as_arguments(settings), *fills, "run_dir=run") as job:
        assert job.wait() == [1]
    printed = Path("job.log").read_text()
    assert "Error: Cannot write" in printed
    assert "File too large" in printed
    assert "Traceback" not in printed
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    resumed = train(resume="run", overrides={"callbacks.fault": None})
    assert_identical(weights(resumed), weights(train("demo_classify", settings)))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_short_soak(ranks, colours, tmp_path):
    """One rank classifies, and two train a sharded head."""
    sharded = reid.tiny(reid.write_market(tmp_path / "data"), trainer__max_epochs=6)
    job = line(colours, trainer__max_epochs=6) if ranks == 1 else ["recipe=demo_reid", *as_arguments(sharded)]
    landed, in_a_save, _ = soak([*job, *as_arguments(SLOWLY)], tmp_path, ranks, kills=4)
    assert landed >= 3
    assert in_a_save


def test_ranks_agree_to_skip_a_step_that_one_of_them_spoils(colours):
    fault = ["callbacks.fault._target_=support.faults.Poison", "callbacks.fault.steps=[3]"]
    with Job("train", *line(colours, *fault, run_dir="run", checkpointing__keep_every_steps=1), ranks=2) as job:
        assert job.wait() == [0, 0]
    assert_identical(*(weights("run", f"step_{step:08d}")["network.0.weight"] for step in (2, 3)))
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_a_run_resumes_on_another_device_count(colours):
    with pytest.raises(Interrupted):
        train("demo_classify", tiny(colours, run_dir="run") | stop_at(3))
    with Job("train", "resume=run", "callbacks.stop=null", "trainer.accumulate_grad_batches=2", ranks=3) as job:
        assert job.wait() == [0, 0, 0]
    torch.testing.assert_close(weights("run"), weights(train("demo_classify", tiny(colours))))


def test_an_outside_logger_continues_its_run(colours):
    tracked = tiny(colours, run_dir="run") | {"logger.tracker._target_": "support.faults.Tracker"}
    with pytest.raises(Interrupted):
        train("demo_classify", tracked | stop_at(5))
    [file] = train(resume="run", overrides=CARRY_ON).dir.glob("tracker-*")
    assert set(file.read_text().split()) == {"4", "8"}
