"""How many of 50 labels that were made wrong in clothes `audit` ranks first, beside cleanlab on the same features.

It needs the `benchmarks` extra. Each method sees the same images, features and labels.
"""

import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from benchmarks.common import parser, print_table
from lightning_recipes import audit
from lightning_recipes.base.text import write_csv
from lightning_recipes.classification.audit import describe_images, read_pooled
from lightning_recipes.classification.facts import ClassificationFacts
from lightning_recipes.data.table import SampleTable
from lightning_recipes.engine.models import open_model

WRONG, SEEDS, DEPTHS = 50, (0, 1, 2), (50, 100)


def read(root: Path) -> tuple[SampleTable, np.ndarray]:
    model = open_model(None, "finetune_frozen", {"data.root": root}, False)
    data = read_pooled(model.config.data)
    network = model.task.initial_network(model.spec, ClassificationFacts(classes=data.classes))
    described = describe_images(data.images, network, model.spec, model.config.model.args, torch.device("cpu"), 32, 0)
    return data, described["features"].numpy()


def by_audit(data: SampleTable, labels: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as scratch:
        table, names = Path(scratch, "labels.csv"), np.array(data.classes)[labels]
        write_csv(table, ["path", "label", "split"], zip(data.paths(), names, data.split_names(), strict=True))
        positions = {path: position for position, path in enumerate(data.paths())}
        with (audit(None, {"data.root": table}, output=Path(scratch, "audit")) / "labels.csv").open() as file:
            return np.array([positions[row["path"]] for row in csv.DictReader(file)])


def by_rivals(features: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """cleanlab gets the probabilities of the probe whose penalty gives the least out-of-fold loss."""
    from cleanlab.rank import get_label_quality_scores

    folds, rows = StratifiedKFold(5, shuffle=True, random_state=0), np.arange(len(labels))
    probes = [LogisticRegression(C=c, max_iter=300) for c in (0.001, 0.003, 0.01, 0.03, 0.1)]
    guesses = (cross_val_predict(probe, features, labels, cv=folds, method="predict_proba") for probe in probes)
    best = max(guesses, key=lambda guess: np.log(guess[rows, labels]).sum())
    methods = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
    return {f"cleanlab, {name}": get_label_quality_scores(labels, best, method=name).argsort() for name in methods}


def main() -> None:
    data, features = read(parser(__doc__).parse_args().data / "clothes")
    count, found = len(data.classes), {}
    for seed in SEEDS:
        generator, labels = np.random.default_rng(seed), data.labels.copy()
        wrong = generator.choice(np.flatnonzero(data.split_names() == "train"), WRONG, replace=False)
        labels[wrong] = (labels[wrong] + generator.integers(1, count, WRONG)) % count
        for name, ranking in ({"audit": by_audit(data, labels)} | by_rivals(features, labels)).items():
            found.setdefault(name, []).append([np.isin(ranking[:depth], wrong).sum() for depth in DEPTHS])
    print_table(
        [f"Of {WRONG} wrong labels among {len(features):,}, by seed", *(f"In the first {depth}" for depth in DEPTHS)],
        [[name, *(", ".join(map(str, each)) for each in np.transpose(hits))] for name, hits in found.items()],
    )


if __name__ == "__main__":
    main()
