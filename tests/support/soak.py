"""Kill each demo recipe at seeded moments, resume it, and compare it with an unbroken run: `make soak`."""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from lightning_recipes import Run, list_recipes
from support.forks import Job, wait_for
from support.runs import assert_identical, checkpoint, logged


def saved_step(folder):
    result = folder / "result.json"
    return json.loads(result.read_text())["step"] if result.exists() else -1


def drafts(folder):
    return set((folder / "checkpoints").glob(".*.partial"))


def tensors(run, name):
    content = checkpoint(run, name)
    shards = content["lightning_recipes"]["shards"]
    head = {file.name: load_file(file) for file in Path(run, "checkpoints", shards).iterdir()} if shards else {}
    return content["state_dict"], [optimizer["state"] for optimizer in content["optimizer_states"]], head


def soak(arguments, folder, ranks, kills, seed=0):
    """Returns how many kills met a running job, and how many of those left a save half done."""
    unbroken, broken, log = folder / "unbroken", folder / "broken", folder / "job.log"
    line = ["train", *arguments, "trainer.accelerator=cpu", "resume=auto"]
    saves = set()
    with Job(*line, f"run_dir={unbroken}", ranks=ranks, log=log) as job:
        wait_for(lambda: saved_step(unbroken) >= 0 or not job.is_running())
        start = time.monotonic()
        wait_for(lambda: saves.add(saved_step(unbroken)) or not job.is_running(), 900, pause=0.02)
        assert job.wait() == [0] * ranks, log.read_text()
    seconds, steps = time.monotonic() - start, Run(unbroken).result.step

    generator, landed, in_a_save = random.Random(seed), 0, 0
    # Each kill waits until the run has got so far, which spreads them over all of its phases.
    stages = sorted(saves - {-1, steps}) or [0]
    for kill in range(kills):
        stage, earlier = stages[kill * len(stages) // kills], drafts(broken)
        started = time.time()
        with Job(*line, f"run_dir={broken}", ranks=ranks, log=log) as job:

            def reached(stage=stage, started=started):
                return saved_step(broken) >= stage and (broken / "result.json").stat().st_mtime >= started

            wait_for(lambda job=job: reached() or not job.is_running(), 900)
            if kill % 4 == 1:
                wait_for(lambda job=job, old=earlier: drafts(broken) - old or not job.is_running(), 900, pause=0.0005)
            else:
                time.sleep(generator.uniform(0, seconds / len(stages) / 3))
            assert job.is_running() or job.wait() == [0] * ranks, log.read_text()
            landed += job.is_running()
        in_a_save += bool(drafts(broken) - earlier)
    with Job(*line, f"run_dir={broken}", ranks=ranks, log=log) as job:
        assert job.wait() == [0] * ranks, log.read_text()

    for name in ("last", "best"):
        assert_identical(tensors(broken, name), tensors(unbroken, name))
    assert Run(broken).result == Run(unbroken).result
    assert logged(broken) == logged(unbroken)
    return landed, in_a_save, [*stages[1:], steps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=[name for name in list_recipes() if name.startswith("demo_")])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--kills", type=int, default=20)
    given = parser.parse_args()
    torch.set_num_threads(1)
    for recipe in given.recipes:
        for ranks in given.ranks:
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                landed, in_a_save, saves = soak([f"recipe={recipe}"], Path(folder), ranks, given.kills)
            assert (landed, in_a_save > 0) == (given.kills, True), (landed, in_a_save)
            assert len(saves) >= 5, saves
            assert saves[0] <= saves[-1] / 4, saves
            print(f"{recipe} on {ranks} rank(s): identical after {landed} kills, {in_a_save} in a save", flush=True)


if __name__ == "__main__":
    sys.exit(main())
