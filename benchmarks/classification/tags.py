"""`finetune_frozen` on the tags of scenes, beside scikit-learn's logistic regression on the same features.

A random fifth is the test set. The probe chooses its penalty on the validation photos, and gives a tag from 0.5.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.multiclass import OneVsRestClassifier

from benchmarks.common import parser, print_table
from lightning_recipes import Run, evaluate, train
from lightning_recipes.data.sampling import BatchIndices
from lightning_recipes.engine.models import open_model


def features_and_tags(run: Run) -> list[tuple[np.ndarray, np.ndarray]]:
    """Of the run's train, val and test sets. The features come from its cache."""
    model = open_model(run, None, {}, trust=True)
    data = model.task.data(model.spec, ["train", "val", "test"], model.facts)
    module = model.task.module(model.network, model.spec, model.facts, training=False)
    data.train_set.augment = None
    sets = []
    for samples in (data.train_set, *data.scored_sets["val"], *data.scored_sets["test"]):
        batches = [samples[BatchIndices(part)] for part in np.array_split(np.arange(len(samples)), len(samples) // 32)]
        features = torch.cat([module.features(batch["image"]) for batch in batches])
        sets.append((features.numpy(), torch.cat([batch["label"] for batch in batches]).numpy()))
    return sets


def probe(run: Run) -> list[float]:
    training, (val_features, val_tags), (features, tags) = features_and_tags(run)
    fits = [OneVsRestClassifier(LogisticRegression(C=c, max_iter=1000)).fit(*training) for c in np.logspace(-3, 0, 4)]
    best = max(fits, key=lambda fit: average_precision_score(val_tags, fit.decision_function(val_features)))
    return [
        average_precision_score(tags, best.decision_function(features)),
        f1_score(tags, best.predict(features), average="macro"),
    ]


def main() -> None:
    labels = Path(parser(__doc__).parse_args().data, "scenes", "tags.csv").resolve()
    keys = {"data.root": labels, "data.multi_label": True, "data.image_size": 112, "data.test_fraction": 0.2}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(3):
            run = train("finetune_frozen", keys | {"data.split_seed": seed, "run_dir": f"{folder}/{seed}"})
            scores = evaluate(run, split="test").metrics
            rows.append([seed, *(f"{score:.4f}" for score in (scores["test/map"], scores["test/f1"], *probe(run)))])
    print_table(["Split seed", "mAP", "Macro F1", "The probe's mAP", "The probe's macro F1"], rows)


if __name__ == "__main__":
    main()
