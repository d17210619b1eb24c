"""The head's penalty and top-1's interval count a group's images as one piece of evidence."""

import numpy as np
import pytest
import torch

from lightning_recipes import evaluate, train
from lightning_recipes.classification import metrics
from lightning_recipes.classification.probe import choose_penalty
from support.photos import save, shot


def interval(hits, groups=None):
    records = metrics.record(torch.eye(2)[torch.tensor(hits).long()], torch.ones(len(hits), dtype=torch.int64))
    return metrics.details(records | ({} if groups is None else {"group": torch.tensor(groups)}), None)["top1_interval"]


def coverage(count, spread, trials, grouped=True):
    """Groups of 1 to 12 images each have an accuracy of their own, which is 0.8 on average."""
    generator, covered = np.random.default_rng(0), 0
    for _ in range(trials):
        groups = np.repeat(np.arange(count), generator.integers(1, 13, count))
        hits = generator.random(len(groups)) < generator.beta(0.8 * spread, 0.2 * spread, count)[groups]
        low, high = metrics.accuracy_interval(torch.tensor(hits), torch.tensor(groups) if grouped else None)
        covered += low <= 0.8 <= high
    return covered / trials


@pytest.mark.parametrize(("count", "spread"), [(8, 0.5), (20, 0.5), (20, 5), (20, 500)])
def test_the_interval_covers_the_truth_however_alike_a_groups_images_are(count, spread):
    """In the long run the cases cover 93.7, 94.6, 95.7 and 98.1%. The limits lie three standard errors beyond those."""
    assert 0.92 <= coverage(count, spread, 2000) <= 0.99


def test_an_interval_that_ignores_the_groups_misses_the_truth():
    assert coverage(20, 0.5, 100, grouped=False) < 0.8


def test_groups_of_one_change_nothing_and_one_group_says_little():
    hits = np.arange(30) % 4 > 0
    assert interval(hits, np.arange(30)) == interval(hits)
    assert np.diff(interval(hits, np.zeros(30, int))) > 0.8
    assert interval(np.ones(30, bool), np.arange(30) // 6)[0] < 0.57  # What five images would give.


@pytest.mark.parametrize("as_tags", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_penalty_is_not_chosen_for_learning_groups_by_heart(as_tags):
    torch.manual_seed(0)
    groups = np.arange(240) // 6
    features, labels = torch.randn(40, 64)[groups] + 0.05 * torch.randn(240, 64), torch.tensor(groups % 2)
    problem = features, torch.eye(2)[labels].long() if as_tags else labels, 2, True, torch.ones(2)
    assert choose_penalty(*problem) <= 0.001
    assert choose_penalty(*problem, groups) == 0.3
    assert choose_penalty(*problem, np.zeros(240, int)) > 0


def test_a_run_and_its_evaluation_use_the_groups(tmp_path, capsys):
    save(
        tmp_path / "data", {f"{'ab'[n % 2]}/thing{n}_{take}.png": shot(n, take) for n in range(30) for take in range(4)}
    )
    keys = {"model": {"name": None, "_target_": "support.photos.pixel_network", "pretrained": False}}
    keys |= {"data.root": "data", "data.group_by": r"thing(\d+)", "data.image_size": 12, "data.workers": 0}
    run = train("finetune_frozen", keys | {"trainer.accelerator": "cpu"})
    assert "penalty 0.3, by cross-validation on the training groups" in capsys.readouterr().out
    low, high = evaluate(run).details["val"]["top1_interval"]
    assert "of 24 in 6 groups" in capsys.readouterr().out
    assert high - low > 0.6
