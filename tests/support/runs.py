import csv
import inspect
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from lightning_recipes import Interrupted, train
from lightning_recipes.base import ranks
from lightning_recipes.engine.distributed.hardware import Hardware
from lightning_recipes.engine.distributed.launch import on_every_rank
from support.forks import Job, wait_for

REPOSITORY = Path(__file__).parents[2]


def on_ranks(count, function, *arguments):
    """Call a function of a `support` module on CPU ranks, and return rank 0's result.

    `train` and `evaluate` join these ranks.
    """
    if count == 1:
        return function(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "result")
        with Job(ranks=count, log=log, prepare=partial(_as_rank, count, result, function, arguments)) as job:
            # A rank that fails can leave the others waiting.
            wait_for(lambda: not job.is_running() or any(process.exitcode for process in job.processes), 500, 0.05)
            assert job.wait(0) == [0] * count, log.read_text()
        return pickle.loads(result.read_bytes())


def _as_rank(count, file, function, arguments):
    result = on_every_rank(Hardware("cpu", tuple(range(count)), 1, "32-true"), function, *arguments)
    if ranks.rank() == 0:
        file.write_bytes(pickle.dumps(result))
    ranks.gather(None)
    sys.exit(0)


def checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.ckpt", weights_only=True)


def weights(run, name="last"):
    return checkpoint(run, name)["state_dict"]


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def logged(run, speed=False):
    """The rows of metrics.csv, without empty cells. Throughput differs from run to run, so it is opt-in."""
    with (Path(run) / "metrics.csv").open() as file:
        timed = () if speed else ("train/images_per_second", "train/data_wait")
        return [{k: float(v) for k, v in row.items() if v and k not in timed} for row in csv.DictReader(file)]


def as_arguments(overrides):
    return [f"{key}={value}".replace("'", "") for key, value in overrides.items()]


def command(*arguments, **options):
    """Run `lightning-recipes` as a process of its own."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(REPOSITORY / name) for name in ("src", "tests"))}
    line = [sys.executable, "-m", "lightning_recipes", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=environment, timeout=600, check=False, **options)


class SignalAt(pl.Callback):
    """Signals its own process, on the last rank, at the end of a step."""

    def __init__(self, step, name="SIGTERM"):
        self.step, self.number = step, getattr(signal, name)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        last_rank = trainer.global_rank == trainer.world_size - 1
        if trainer.global_step == self.step and module.ends_step(batch_idx) and last_rank:
            os.kill(os.getpid(), self.number)


class CopyAfterFit(pl.Callback):
    """Adds a file to the data, as someone might between the jobs of a sweep."""

    def __init__(self, source, target):
        self.source, self.target = source, target

    def on_fit_end(self, trainer, module):
        shutil.copy(self.source, self.target)


class CrashAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step == self.step:
            raise ZeroDivisionError("crashed on purpose")


def stop_at(step, kind="SignalAt", **arguments):
    """Overrides that stop a run. Resume it with `CARRY_ON`."""
    return {"callbacks.stop": {"_target_": f"{__name__}.{kind}", "step": step, **arguments}}


CARRY_ON = {"callbacks.stop": None}


def on_each(*counts):
    """Runs a test's body on each of these numbers of ranks. Its fixtures must be picklable."""

    def decorate(body):
        def test(count, **fixtures):
            if count == 1:
                return body(**fixtures)
            return on_ranks(count, _run_body, inspect.getfile(body), body.__name__, fixtures)

        own = inspect.signature(body)
        count = inspect.Parameter("count", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__, test.body = own.replace(parameters=[count, *own.parameters.values()]), body
        return pytest.mark.parametrize("count", counts, ids=lambda count: f"{count} ranks")(test)

    return decorate


def _run_body(file, name, fixtures):
    """Other processes cannot import a test module by the name that pytest gives it."""
    runpy.run_path(file)[name].body(**fixtures)


def train_until_stopped(recipe, overrides):
    with pytest.raises(Interrupted):
        train(recipe, overrides)
