"""Runs that an earlier release wrote. Never make them again: add a folder when a format gets a new version.

The pack and the protected file beside them are opened by those formats' own tests.
"""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lightning_recipes import Run, evaluate, load, report, train
from lightning_recipes.reid.head.sharded import ShardedHead
from support.runs import REPOSITORY, assert_identical, checkpoint

FIXTURES = REPOSITORY / "tests" / "fixtures"


def test_a_stored_checkpoint_gives_the_answer_that_it_gave():
    [prediction] = load(FIXTURES / "run_v1").predict(np.arange(64, dtype=np.uint8).reshape(8, 8) * 4)
    assert (prediction.label, prediction.score) == ("1", pytest.approx(0.19715, abs=1e-4))


@pytest.mark.parametrize("name", ["run_v1", "reid_run_v1", "sr_run_v1", "int8_run_v1"])
def test_a_stored_run_scores_reports_and_resumes(name, monkeypatch):
    run = Run(shutil.copytree(FIXTURES / name, "run"))
    scores = evaluate(run).metrics
    released = {key: value for key, value in scores.items() if not key.startswith(("val/eer", "val/tar_"))}
    assert released == pytest.approx({key: run.metrics[key] for key in released}, abs=3e-3)
    assert scores.get("val/loss") == pytest.approx(run.metrics.get("val/loss"), abs=1e-4)
    assert ("Most confident mistakes" if "val/top1" in scores else "Training samples") in report(run).read_text()
    # The demo's files are written anew here, and another PNG encoder may give them other bytes.
    saved = checkpoint(run)["lightning_recipes"]["facts"]["fingerprint"]
    monkeypatch.setattr("lightning_recipes.data.splits.saved.SavedSplit.fingerprint", lambda *arguments: saved)
    length = {"trainer.max_epochs": 3} if name == "run_v1" else {"trainer.max_steps": 6}
    assert train(resume=run, overrides=length).result.step == (66 if name == "run_v1" else 6)


def test_a_stored_head_loads_with_its_momentum():
    [file] = FIXTURES.glob("reid_run_v1/checkpoints/shards-*/*")
    head = ShardedHead(4, 60, name="am_softmax")
    optimizer = torch.optim.SGD(head.parameters(), 0.1, 0.9)
    head.load(file.parent, optimizer)
    found = {"weight": head.weight.data, "optimizer.momentum_buffer": optimizer.state[head.weight]["momentum_buffer"]}
    assert_identical(found, load_file(file))
