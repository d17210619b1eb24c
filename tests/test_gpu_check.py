"""`make gpu-check` stays alive without a GPU."""

from functools import partial
from pathlib import Path

import pytest

from lightning_recipes import list_recipes
from support.forks import Job, run_script
from support.runs import REPOSITORY


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    from benchmarks.gpu import one_device

    return one_device


@pytest.mark.slow
def test_every_check_runs_shortened():
    with Job(prepare=partial(run_script, "benchmarks.gpu.check", "--short")) as job:
        assert job.wait() == [0], Path("job.log").read_text()
    table = Path("job.log").read_text().rpartition("| --- |")[2]
    assert table.count("| passed |") >= 30
    assert "| skipped |" not in table.replace("DALI | skipped |", "")


def test_a_check_runs_by_its_name():
    with Job(prepare=partial(run_script, "benchmarks.gpu.check", "--short", "--only", "Heat maps")) as job:
        assert job.wait() == [0], Path("job.log").read_text()
    assert "| Heat maps | passed |" in Path("job.log").read_text()


def test_each_demo_is_held_to_its_score(gpu_check):
    assert gpu_check.FLOORS.keys() == {name for name in list_recipes() if name.startswith("demo_")}
    assert gpu_check.held_to_score("demo_classify", {"val/top1": 0.98})
    with pytest.raises(AssertionError, match=r"0\.1080, and should be above 0\.97"):
        gpu_check.held_to_score("demo_classify", {"val/top1": 0.108})
    with pytest.raises(AssertionError, match="should be above 30"):
        gpu_check.held_to_score("demo_sr", {"val/psnr": 29.0, "val/psnr_bicubic": 30.0})
