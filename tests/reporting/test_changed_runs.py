"""Runs on data that changed between them give no mean."""

import shutil
from pathlib import Path

import pytest

from lightning_recipes import report
from lightning_recipes.reporting.ranking import Ranking, Trial
from support.released import write_data
from support.tasks import CASES

CHANGES = {
    "added": lambda: shutil.copy("data/val/c0/0.bmp", "data/train/c0/new.bmp"),
    "removed": lambda: Path("data/train/c0/0.bmp").unlink(),
    "moved": lambda: Path("data/train/c0/0.bmp").rename("data/train/c1/moved.bmp"),
    "overwritten": lambda: shutil.copy("data/val/c0/0.bmp", "data/train/c0/0.bmp"),
}


@pytest.fixture
def root(tmp_path):
    root = write_data(tmp_path / "data") / "train"
    for label in range(3):  # Re-ID needs several identities in each fold.
        shutil.copytree(root.with_name("val") / f"c{label}", root / f"d{label}")
    return root


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_folds_share_a_fingerprint_until_the_data_changes(case, change, root):
    def fingerprint(fold):
        return case.data(root, folds=2, fold=fold, group_by=False).facts.source_fingerprint

    before = fingerprint(0)
    assert fingerprint(1) == before
    CHANGES[change]()
    assert fingerprint(1) != before


def test_there_is_no_mean_and_no_winner(root):
    def trial(name, fold, balance):
        run = CASES[0].train(root, run_dir=name, data__folds=2, data__fold=fold, data__balance=balance)
        return Trial(run.dir, {"data.fold": str(fold), "data.balance": str(balance)}, "finished", run.result)

    trials = [trial("a", 0, 0), trial("b", 1, 0), trial("c", 0, 1)]
    assert not Ranking(trials).warnings
    CHANGES["added"]()
    ranking = Ranking([*trials, trial("d", 1, 1)])
    assert [setting.mean is None for setting in ranking.settings] == [False, True]
    assert not any(map(ranking.wins, ranking.settings))
    assert "saw other images or labels than d" in ranking.warnings[0]
    assert "The data changed between runs" in report("c", "d", output="page.html").read_text()
