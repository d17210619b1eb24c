"""Thresholds from a gallery's own identities, and matches by identity."""

import csv
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_recipes import RecipeError, evaluate, load, predict
from lightning_recipes.reid import Embedding, IdentityGallery, Reidentifier
from lightning_recipes.reid.config import ScoringConfig
from lightning_recipes.reid.facts import ReidFacts, name_checksum
from lightning_recipes.schema.spec import InputSpec
from support.reid import train_tiny, write_identities, write_market

WIDTH = 12


def model(facts=None):
    return Reidentifier(nn.Flatten(), InputSpec(size=(2, 2)), ScoringConfig(), facts)


def people(count, images):
    vectors = functional.normalize(torch.randn(count, 1, WIDTH) + 0.4 * torch.randn(count, images, WIDTH), dim=2)
    return [Embedding(None, each) for each in vectors.flatten(0, 1).numpy()], np.arange(count).repeat(images).tolist()


def gallery_of(records, names, facts=None):
    gallery = IdentityGallery(model(facts))
    gallery.add(records, names)
    return gallery


@pytest.mark.parametrize(("count", "images", "unknown"), [(20, 6, 0), (80, 1, 0), (60, 4, 40)])
def test_strangers_are_accepted_as_often_as_was_asked(count, images, unknown):
    shares, covered = [], []
    for _ in range(60):
        gallery = gallery_of(*people(count, images))
        gallery.add(people(unknown, 1)[0] if unknown else [])
        shares.append(np.mean([best.accepted for (best,) in gallery.match(people(400, 1)[0], 1, 0.1)]))
        low, high = re.search(r"from (\S+) to (\S+)", str(gallery._entries.thresholds[0.1])).groups()
        covered.append(float(low) <= shares[-1] <= float(high))
    assert np.mean(shares) == pytest.approx(0.1, abs=0.025)
    assert np.mean(covered) > 0.9


def test_the_threshold_follows_the_gallery_and_needs_enough_identities_that_were_not_trained_on():
    records, names = people(60, 4)
    gallery = gallery_of(records[:100], names[:100])
    before = gallery.threshold(0.1)
    gallery.add(records[100:], names[100:])
    assert before != gallery.threshold(0.1) == gallery_of(records, names).threshold(0.1)
    trained = ReidFacts(trained_identities=[name_checksum(str(name)) for name in range(45)])
    for lacking, rate in (
        (gallery, 0.01),
        (gallery_of(records, None), 0.1),
        (gallery_of(records, names, trained), 0.1),
    ):
        with pytest.raises(
            RecipeError, match=r"support false_accept=0\.02 or|that were not trained on, and this one has (0|15)"
        ):
            lacking.threshold(rate)


@pytest.mark.parametrize("rerank", [False, True])
def test_each_identity_comes_once_by_its_best_image(rerank):
    records, names = people(8, 9)
    gallery = gallery_of(records, [name if name else None for name in names])
    gallery.model.scoring = ScoringConfig(rerank=rerank)
    queries = people(5, 1)[0] + records[::20]
    for found, everyone in zip(gallery.match(queries, 4, per_identity=True), gallery.match(queries, 99), strict=True):
        firsts = {match.identity or match.position: match for match in reversed(everyone)}.values()
        assert found == sorted(firsts, key=everyone.index)[:4]


def test_the_command_says_where_its_threshold_came_from(tmp_path, capsys):
    market = write_market(tmp_path / "market", 20, 18)
    run, enrolled = train_tiny(market).dir, write_identities(tmp_path / "enrolled", 24)

    def printed(gallery, **keys):
        predict(run, input=market / "query", gallery=gallery, false_accept=0.3, output="m.csv", top_k=3, **keys)
        return capsys.readouterr().out

    assert re.search(r"going by 24 of the gallery's own .* may be from 0\.\d+ to", printed(enrolled, per_identity=True))
    with (tmp_path / "m.csv").open() as file:
        assert len({(row["query"], row["identity"]) for row in csv.DictReader(file)}) == 3 * 36
    assert re.search(r"going by the validation scores\. The true share may be", printed(market / "bounding_box_train"))
    own = IdentityGallery.open(enrolled, loaded := load(run)).threshold(0.3)
    evaluate(run, output="scores.json")
    assert "going by the validation scores" in printed(enrolled, calibration="scores.json")
    loaded.calibrate("scores.json")
    assert own != IdentityGallery.open(enrolled, loaded).threshold(0.3) == loaded.threshold(0.3, [3] * 24)
