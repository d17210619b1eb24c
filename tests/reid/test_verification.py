"""Verification scores against scikit-learn's, and thresholds against simulated strangers."""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from sklearn.metrics import roc_curve
from sklearn.model_selection import KFold
from torch.nn import functional

from lightning_recipes import RecipeError
from lightning_recipes.base import ranks
from lightning_recipes.reid import VerificationScores, retrieval
from lightning_recipes.reid.retrieval import Labels, cosine_similarity
from lightning_recipes.reid.verification import (
    AllPairs,
    Calibration,
    ModelId,
    curves_of_set,
    error_rates,
    fold_of_each,
    pair_scores,
)
from support.runs import on_each


def sklearn_rates(cosines, same):
    false, true, _ = roc_curve(same, cosines, drop_intermediate=False)
    rates = {"eer": brentq(lambda rate: 1 - rate - np.interp(rate, false, true), 0, 1)}
    powers = [power for power in range(1, 9) if (~same).sum() >= 5 * 10**power]
    return rates | {f"tar_1e-{power}": true[false <= 10.0**-power + 1e-15].max() for power in powers}


def people(count, images, seed, noise=0.7):
    generator = torch.Generator().manual_seed(seed)
    identities = torch.arange(count).repeat_interleave(images)
    centres = torch.randn(count, 24, generator=generator)[identities]
    return functional.normalize(centres + noise * torch.randn(centres.shape, generator=generator)), identities


@on_each(1, 2, 3)
def test_the_rates_are_scikit_learns():
    """Some cases have few distinct cosines, some have many within one bin of the histogram, and some have junk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "_CHUNK_ELEMENTS", 1)
        patch.setattr(retrieval, "_FEWEST_ROWS", 8)
        for seed, scale in enumerate([0.2, 1e-5, 0.2, 0.1] * 2):
            generator = np.random.default_rng(seed)
            sides = [Labels(generator.integers(-1, 9, size), generator.integers(3, size=size)) for size in (61, 150)]
            (first, second), (here, there) = (np.ix_(*(vars(side)[key] for side in sides)) for key in vars(sides[0]))
            same = first == second
            table = (scale * (generator.normal(size=same.shape) + 2 * same)).clip(-1, 1).astype(np.float32)
            table = table.round(1) if seed % 4 == 2 else table
            counted = (first != -1) & (second != -1) & ~(same & (here == there))
            pairs = AllPairs(lambda span, table=table: torch.tensor(table[span]), *sides, shared=True)
            assert error_rates(pairs) == pytest.approx(sklearn_rates(table[counted], same[counted]), abs=1e-9)
            alone = AllPairs(pairs.similarity, *sides)
            assert curves_of_set(pairs) == curves_of_set(alone)


@on_each(1, 2)
def test_the_metric_scores_all_ranks_embeddings():
    (embeddings, identities), metric = people(12, 5, 0, noise=1.5), VerificationScores()
    metric.update(*(each.tensor_split(ranks.world_size())[ranks.rank()] for each in (embeddings, identities)))
    others = ~np.eye(60, dtype=bool)
    expected = sklearn_rates(
        (embeddings @ embeddings.T).numpy()[others], (identities == identities[:, None]).numpy()[others]
    )
    assert {name: value.item() for name, value in metric.compute().items()} == pytest.approx(expected, abs=1e-6)


def test_ten_fold_accuracy_takes_each_threshold_from_the_other_folds():
    generator = np.random.default_rng(0)
    same = generator.random(603) < 0.5
    cosines, accuracies = generator.normal(0.3 * same, 0.15).astype(np.float32), []
    for others, own in KFold(10).split(cosines):
        values = np.sort(cosines[others].astype(float))
        thresholds = ((values[1:] + values[:-1]) / 2)[::-1]
        best = max(thresholds, key=lambda threshold: np.mean((cosines[others] > threshold) == same[others]))
        accuracies.append(np.mean((cosines[own] > best) == same[own]))
    expected = {"count": 603, "accuracy": np.mean(accuracies), "accuracy_std": np.std(accuracies)}
    assert pair_scores(cosines, same, fold_of_each(603)) == pytest.approx(expected | sklearn_rates(cosines, same))


@pytest.fixture(scope="module")
def calibration():
    embeddings, identities = people(150, 8, 0)
    labels = Labels(identities.numpy(), np.arange(len(identities)))
    curves = curves_of_set(AllPairs(cosine_similarity(embeddings, embeddings), labels, labels))
    return Calibration(model=ModelId(weights=""), curves=curves)


@pytest.mark.parametrize(("count", "images"), [(1, 1), (10, 1), (500, 1), (50, 6), (40, 12)])
@pytest.mark.parametrize("rate", [0.3, 0.05])
def test_the_share_of_strangers_accepted_is_the_rate_for_any_gallery(count, images, rate, calibration):
    strangers, gallery = people(4000, 1, 1)[0], people(count, images, 2)[0]
    accepted = (strangers @ gallery.T).amax(1) >= calibration.threshold(rate, np.full(count, images))
    assert accepted.float().mean().item() == pytest.approx(rate, rel=0.3)


def test_the_lowest_rate_that_a_refusal_names_is_taken(calibration):
    sizes = np.full(3000, 2)
    with pytest.raises(RecipeError, match="too small") as refusal:
        calibration.threshold(1e-3, sizes)
    least = float(str(refusal.value).partition("Use false_accept=")[2].split()[0])
    assert calibration.threshold(least, sizes) > calibration.threshold(2 * least, sizes)
    with pytest.raises(RecipeError, match="too small"):
        calibration.threshold(0.8 * least, sizes)
