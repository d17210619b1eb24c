"""The loss and the scores of tags. Its functions answer to those of the classifier's own `metrics`."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional
from torchmetrics.functional.classification import binary_average_precision

from lightning_recipes.classification.confidence.calibration import Calibration
from lightning_recipes.classification.metrics import precision_recall_f1, weakest_table
from lightning_recipes.core.scoring import Records


def binary_cross_entropy(logits: Tensor, tags: Tensor, smoothing: float = 0.0, reduction: str = "mean") -> Tensor:
    """Smoothing spreads its share of each target evenly over yes and no."""
    targets = tags.float() * (1 - smoothing) + smoothing / 2
    return functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction=reduction)


def record(logits: Tensor, tags: Tensor) -> Records:
    loss = binary_cross_entropy(logits, tags, reduction="none").mean(1)
    return {"label": tags.bool(), "loss": loss, "logits": logits.float()}


def _by_tag(records: Records, calibration: Calibration | None) -> dict[int, dict[str, float]]:
    """Of each tag that some image has."""
    logits, tags = records["logits"].double(), records["label"]
    calibration = calibration or Calibration()
    given = calibration.tags(logits)[0]
    hits, guesses, counts = (column.sum(0).tolist() for column in (given & tags, given, tags))
    return {
        tag: {
            "average_precision": _average_precision(logits[:, tag], tags[:, tag]),
            **precision_recall_f1(hits[tag], guesses[tag], count),
            "threshold": calibration.thresholds[tag] if calibration.thresholds else 0.5,
            "count": count,
        }
        for tag, count in enumerate(counts)
        if count
    }


def _average_precision(logits: Tensor, tags: Tensor) -> float:
    if logits.isnan().any():
        return math.nan
    # As ranks in [0, 1): torchmetrics would take the sigmoid of logits, under which large ones tie.
    return binary_average_precision(logits.unique(return_inverse=True)[1].double() / len(logits), tags.long()).item()


def scores(records: Records, calibration: Calibration | None) -> dict[str, float]:
    rows = _by_tag(records, calibration).values()

    def mean(key: str) -> float:
        return sum(row[key] for row in rows) / len(rows) if rows else math.nan

    return {"loss": records["loss"].double().mean().item(), "map": mean("average_precision"), "f1": mean("f1")}


def details(records: Records, classes: Sequence[str] | None, calibration: Calibration | None) -> dict[str, Any]:
    """Each tag's scores, with lines that show the worst of them."""
    rows = {classes[tag] if classes else str(tag): row for tag, row in _by_tag(records, calibration).items()}
    tags = records["label"]
    right, count = int(((calibration or Calibration()).tags(records["logits"])[0] == tags).all(1).sum()), len(tags)
    chance = sum(row["count"] for row in rows.values()) / max(1, len(rows)) / count
    source = "were chosen on the run's validation set" if calibration else "are 0.5"
    notes = [
        f"All the tags are right in {right:,} of {count:,} images. Guessing would have a mAP of about {chance:.4f}.",
        weakest_table(rows, "tag"),
        f"The thresholds {source}.",
    ]
    return {"exact_match": right / count, "chance_map": chance, "per_class": rows, "notes": notes}
