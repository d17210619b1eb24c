"""The scores of classes and of tags, and what `evaluate` adds to them, from a small record of each image."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from textwrap import indent
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.functional.classification import binary_average_precision

from lightning_recipes.base.console import text_table
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification.calibration import outcomes_of, ranked_logits
from lightning_recipes.classification.confidence import MOST_CLASSES, Calibration
from lightning_recipes.core.intervals import accuracy_interval
from lightning_recipes.core.scoring import Columns, Records, compute_on_full_set
from lightning_recipes.data.table import joined

_LISTED = 10


def top5(logits: Tensor) -> Tensor:
    return logits.topk(min(5, logits.shape[1])).indices


def record(logits: Tensor, labels: Tensor) -> Records:
    loss = functional.cross_entropy(logits.float(), labels, reduction="none")
    own = logits.float().gather(1, labels.clamp(min=0)[:, None])[:, 0]
    sketch = {"ranked": ranked_logits(logits.float()), "own_logit": own}
    whole = {"class_logits": logits.float()} if logits.shape[1] <= MOST_CLASSES else {}
    return {"label": labels, "loss": loss, "guesses": top5(logits), **sketch, **whole}


class BalancedAccuracy(Metric):
    """The mean of each class's recall, over the classes that occur. `update` takes logits or labels, and targets.

    torchmetrics' macro accuracy also counts a class that is only predicted, and holds a classes × classes matrix.
    """

    higher_is_better, is_differentiable, full_state_update = True, False, False
    correct: Tensor
    total: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("correct", "total"):
            self.add_state(name, torch.zeros(num_classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        hits = ((preds.argmax(1) if preds.ndim > 1 else preds) == target).to(self.correct)
        self.correct.index_add_(0, target, hits)
        self.total.index_add_(0, target, torch.ones_like(hits))

    def compute(self) -> Tensor:
        return (self.correct / self.total).nanmean()


def classification_metrics(num_classes: int) -> nn.ModuleDict:
    return nn.ModuleDict(
        {
            "loss": MeanMetric(nan_strategy="disable"),
            "top1": MulticlassAccuracy(max(2, num_classes), average="micro", validate_args=False),
            "top5": MeanMetric(),  # Of hits: `top_k=5` would need every image's logits.
            "balanced_accuracy": BalancedAccuracy(num_classes),
        }
    )


def scores(metrics: Any, records: Records) -> dict[str, float]:
    """`metrics` is what `classification_metrics` gives."""
    guesses, labels = records["guesses"], records["label"]
    return {
        "loss": compute_on_full_set(metrics["loss"], records["loss"]),
        "top1": compute_on_full_set(metrics["top1"], guesses[:, 0], labels),
        "top5": compute_on_full_set(metrics["top5"], (guesses == labels[:, None]).any(1)),
        "balanced_accuracy": compute_on_full_set(metrics["balanced_accuracy"], guesses[:, 0], labels),
    }


def _by_class(records: Records) -> dict[int, tuple[int, int]]:
    """The images that are right and all the images, of each class that has any."""
    labels = records["label"]
    correct = Counter(labels[records["guesses"][:, 0] == labels].tolist())
    return {label: (correct[label], count) for label, count in sorted(Counter(labels.tolist()).items())}


def precision_recall_f1(hits: int, guesses: int, count: int) -> dict[str, float]:
    """Scores a class that has `count` images. One that is never guessed has a precision of 0."""
    return {"precision": hits / max(1, guesses), "recall": hits / count, "f1": 2 * hits / (guesses + count)}


def weakest_rows(per_class: dict[str, dict[str, float]], noun: str, most: int) -> list[list[str]]:
    """A header, and the scores of the classes or tags that have the lowest F1."""
    known = ("precision", "recall", "f1", "average_precision", "threshold")
    keys = [key for key in known if all(key in row for row in per_class.values())]
    weakest = sorted(per_class.items(), key=lambda item: item[1]["f1"])[:most]
    return [
        [noun, "images", *(key.replace("_", " ").replace("f1", "F1") for key in keys)],
        *([name, f"{row['count']:,}", *(f"{row[key]:.3f}" for key in keys)] for name, row in weakest),
    ]


def weakest_table(per_class: dict[str, dict[str, float]], noun: str) -> str:
    rows = weakest_rows(per_class, noun, _LISTED)
    table = text_table(rows, ["left", *["right"] * (len(rows[0]) - 1)])
    rest = f"\n  and {len(per_class) - _LISTED:,} more, which output=FILE.json writes" * (len(per_class) > _LISTED)
    return f"By {noun}, weakest first:\n{indent(table, '  ')}{rest}"


def details(records: Records, classes: Sequence[str] | None) -> dict[str, Any]:
    """The interval, each class's scores and every confusion, with lines that show the worst of them."""

    def name(label: int) -> str:
        return classes[label] if classes else str(label)

    tallies = {name(label): tally for label, tally in _by_class(records).items()}
    correct, count = map(sum, zip(*tallies.values(), strict=True))
    low, high = accuracy_interval(records["guesses"][:, 0] == records["label"], groups := records.get("group"))
    within = "" if groups is None else f" in {len(groups.unique()):,} groups"
    pairs = Counter(zip(records["label"].tolist(), records["guesses"][:, 0].tolist(), strict=True))
    confusions = [(name(label), name(guess), times) for (label, guess), times in pairs.most_common() if label != guess]
    guessed = Counter(map(name, records["guesses"][:, 0].tolist()))
    rows = {
        label: {"top1": hits / total, "count": total, **precision_recall_f1(hits, guessed[label], total)}
        for label, (hits, total) in tallies.items()
    }
    notes = [
        f"Top-1 is {correct:,} of {count:,}{within}; its 95% interval is {low:.4f} to {high:.4f}.",
        weakest_table(rows, "class"),
    ]
    if confusions:
        notes.append(
            "Confused most: " + format_truncated([f"{label} as {guess} ({n})" for label, guess, n in confusions])
        )
    return {
        "top1_interval": [low, high],
        "per_class": rows,
        "confusions": [{"label": label, "predicted": guess, "count": times} for label, guess, times in confusions],
        "notes": notes,
    }


def binary_cross_entropy(logits: Tensor, tags: Tensor, smoothing: float = 0.0, reduction: str = "mean") -> Tensor:
    """Smoothing spreads its share of each target evenly over yes and no."""
    targets = tags.float() * (1 - smoothing) + smoothing / 2
    return functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction=reduction)


def tag_record(logits: Tensor, tags: Tensor) -> Records:
    loss = binary_cross_entropy(logits, tags, reduction="none").mean(1)
    return {"label": tags.bool(), "loss": loss, "logits": logits.float()}


def _by_tag(records: Records, calibration: Calibration | None) -> dict[int, dict[str, float]]:
    """Scores each tag that some image has."""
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


def tag_scores(records: Records, calibration: Calibration | None) -> dict[str, float]:
    rows = _by_tag(records, calibration).values()

    def mean(key: str) -> float:
        return sum(row[key] for row in rows) / len(rows) if rows else math.nan

    return {"loss": records["loss"].double().mean().item(), "map": mean("average_precision"), "f1": mean("f1")}


def tag_details(records: Records, classes: Sequence[str] | None, calibration: Calibration | None) -> dict[str, Any]:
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


def prediction_columns(records: Records, classes: Sequence[str], calibration: Calibration) -> Columns:
    """Returns each image's label, the prediction and its probability as `predict` gives them, and if it is right."""
    if not (outcomes := outcomes_of(records, len(classes))):
        raise RecipeError("There are no predictions to write: the network's outputs are not finite, or were not kept.")

    def names(labels: Tensor) -> list[str]:
        if labels.ndim == 1:
            return [classes[label] for label in labels.tolist()]
        return [joined(sorted(compress(classes, row))) for row in labels.tolist()]

    scores, right = outcomes.answers(calibration)
    return {
        "label": names(records["label"]),
        "predicted": names(outcomes.predictions(calibration)),
        "score": scores.tolist(),
        "correct": right.tolist(),
    }
