"""Runs that a release stopped in mid-epoch end with the weights that it would have reached."""

import shutil

import pytest
import torch

from lightning_recipes import Run, report, train
from support import released
from support.runs import CARRY_ON, logged, weights

STORED = [("release_0_1", name) for name in released.RUNS]
STORED += [(release, name) for release in released.RELEASES[1:] for name in released.RUNS | released.LATER_RUNS]


def resumed(run, name, inputs):
    root = released.settings(name, inputs)[1]["data.root"]
    return train(resume=run, overrides=CARRY_ON | {"data.root": root}, trust=True)


@pytest.mark.parametrize(("release", "name"), STORED)
def test_it_resumes_to_the_end(release, name, inputs):
    run = Run(shutil.copytree(released.FIXTURES / release / name, "run"))
    assert (run.result.status, run.result.step) == ("interrupted", released.STOPPED_AT)
    earlier = logged(run)
    resumed(run, name, inputs)

    assert (run.result.status, run.result.step) == ("finished", 8)
    assert logged(run)[: len(earlier)] == earlier
    assert logged(run)[-1]["step"] == 8
    assert len({row["val/count"] for row in logged(run) if "val/count" in row}) == 1
    ours, theirs = weights(run), torch.load(released.FIXTURES / release / f"{name}_unbroken.pt", weights_only=True)
    for key, tensor in theirs.items():
        # Another CPU rounds otherwise, which can move an int8 weight by a step.
        torch.testing.assert_close(ours[key], tensor, rtol=1e-3, atol=2e-4 if tensor.is_floating_point() else 1)
    if release == "release_0_1":  # Drawing is slow, so the later ones have a test of their own.
        assert "Training samples" in report(run, trust=True).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), STORED[len(released.RUNS) :])
def test_it_gets_a_report(release, name, inputs):
    run = resumed(shutil.copytree(released.FIXTURES / release / name, "run"), name, inputs)
    assert "Training samples" in report(run, trust=True).read_text()
