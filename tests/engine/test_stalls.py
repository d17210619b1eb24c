"""A rank or a worker that fails or stalls never leaves a job hanging."""

import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DataLoader

from lightning_recipes.base.system import tie_to_trainer
from lightning_recipes.base.workers import worker_options
from support.classification import tiny
from support.faults import callback
from support.forks import Job, as_under_submitit, impatient, wait_for
from support.runs import as_arguments, checkpoint, stop_at


def line(root, fault, **settings):
    keys = tiny(root, run_dir="run", trainer__max_epochs=1000, **settings)
    keys |= {f"{key}.{name}": value for key, part in fault.items() for name, value in part.items()}
    return ["train", "recipe=demo_classify", *as_arguments(keys)]


def printed():
    return Path("job.log").read_text()


def exit_status(process):
    process.join(40)
    return process.exitcode


@pytest.mark.slow
def test_a_failure_ends_a_rank_that_cannot_notice_it(colours):
    with Job(*line(colours, callback("FailsBesideADeafRank")), ranks=2, prepare=impatient) as job:
        assert job.wait(60) == [1, 1]
    assert "Rank 1 failed, so rank 0 stops too." in printed()


@pytest.mark.parametrize(("late", "how"), [(1, "asleep"), (1, "stopped"), (0, "stopped")])
@pytest.mark.slow
def test_a_long_wait_names_the_rank_and_ends_at_the_limit(late, how, colours):
    arguments = line(colours, callback("Stall", rank=late, how=how), trainer__rank_timeout_minutes=0.08)
    with Job(*arguments, ranks=2, prepare=impatient) as job:
        wait_for(Path("stalled").exists)
        assert exit_status(job.processes[1 - late]) == 1
    assert f"Waiting for rank {late} for" in printed()
    assert f"Error: Gave up waiting for rank {late} after 5 s" in printed()
    assert checkpoint("run")["global_step"] == 4


@pytest.mark.parametrize("launcher", [pytest.param("ours", marks=pytest.mark.slow), "outside"])
def test_a_second_ctrl_c_ends_the_ranks_that_wait_for_a_stopped_one(launcher, colours):
    ours = launcher == "ours"
    arguments = line(colours, callback("Stall", rank=1, how="stopped"), trainer__devices=2)
    with Job(*arguments, ranks=1 if ours else 2, prepare=impatient) as job:
        wait_for(Path("stalled").exists)
        ranks = psutil.Process(job.processes[0].pid).children()
        for _ in range(2):
            time.sleep(0.3)
            job.signal(signal.SIGINT)
        assert exit_status(job.processes[0]) == (75 if ours else 130)
        assert not any(rank.is_running() for rank in ranks)
    assert "Stopped without saving." in printed()


def test_submitits_warning_saves_before_its_own_handler_requeues(colours):
    with Job(*line(colours, stop_at(3, name="SIGUSR2")), prepare=as_under_submitit) as job:
        assert job.wait() == [255]
    result = json.loads(Path("requeued.json").read_text())
    assert (result["status"], result["step"], checkpoint("run")["global_step"]) == ("interrupted", 3, 3)


@pytest.mark.parametrize("when", ["step", "save"])
def test_a_killed_worker_is_named_as_the_cause(when, colours):
    with Job(*line(colours, callback("KillWorker", when=when), data__workers=1)) as job:
        assert job.wait(60) == [1]
    assert "Error: A loader worker died" in printed()
    assert "Traceback" not in printed()
    assert "best.ckpt" not in printed()


def test_a_worker_from_a_fork_server_obeys_its_trainer():
    with Job("--version") as job:  # Starts the server, which has imported torch.
        job.wait()
    loader = DataLoader(range(4), num_workers=1, worker_init_fn=tie_to_trainer, multiprocessing_context="forkserver")
    next(batches := iter(loader))
    [worker] = batches._workers
    assert psutil.Process(worker.pid).ppid() != os.getpid()
    worker.terminate()  # As multiprocessing does at exit, before it joins.
    assert exit_status(worker) == 0


@pytest.mark.parametrize(("default", "used"), [("fork", None), ("spawn", "spawn"), ("forkserver", "spawn")])
def test_our_workers_are_the_trainers_own_children(default, used, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: default)
    context = worker_options(2)["multiprocessing_context"]
    assert (context and context.get_start_method()) == used
    assert list(DataLoader([1], **worker_options(0))) == [1]
