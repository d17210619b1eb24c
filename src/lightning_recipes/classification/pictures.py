"""What a classification run shows in its report."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_recipes.classification.calibration import Outcomes, calibration_details, from_the_top, outcomes_of
from lightning_recipes.classification.confidence import Calibration
from lightning_recipes.classification.imagenet import synsets
from lightning_recipes.classification.metrics import weakest_rows
from lightning_recipes.classification.module import ClassificationModule
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.pictures import Chart, Gallery, Grid, Picture, scored_samples, tile, training_samples
from lightning_recipes.core.scoring import Records
from lightning_recipes.data.sampling import Samples

_LISTED = 16
_LARGEST_MATRIX = 16
_BINS, _FEWEST_IN_BIN = 10, 5


def pictures(module: ClassificationModule, data: TaskDataModule) -> list[Picture]:
    found: list[Picture] = []
    for samples in scored_samples(module, data):
        details, records = module.explain(module.records[samples.name]), module.preferred(module.records[samples.name])
        found += [_by_class(details, module.multi_label), *([] if module.multi_label else [_confusions(details)])]
        if outcomes := outcomes_of(records, module.output_count):
            found.insert(0, _mistakes(module, data, samples, records, outcomes))
            found.append(_reliability(outcomes, module.calibration))
            found.append(_coverage(*outcomes.answers(module.calibration or Calibration())))
    # A fitted head sees whole images, and none of the loader's crops.
    return found if module.head_config.fit else [*found, _training(module, data)]


def _training(module: ClassificationModule, data: TaskDataModule) -> Gallery:
    batch, classes = training_samples(data, _LISTED), list(module.classes or ())
    tiles = [
        tile(image, f"{_named(label, classes)}\n{_path(data, data.train_set, int(index))}")
        for image, label, index in zip(batch["image"], batch["label"], batch["index"], strict=True)
    ]
    note = f"As the loader hands them over. Any mixing comes later, on the device. Paths start in {_root(data)}."
    return Gallery(title="Training samples", note=note, rows=[tiles])


def _root(data: TaskDataModule) -> str:
    root = Path(data.config.root or "")
    return str(root if root.is_dir() else root.parent)


def _path(data: TaskDataModule, samples: Any, index: int) -> str:
    """Returns an image's path from the data's root, since a whole path would outgrow its picture."""
    return samples.files.where(index).removeprefix(_root(data) + os.sep)


def _named(label: Tensor, classes: Sequence[str]) -> str:
    """A class, or a row of tags."""
    positions = label.nonzero()[:, 0].tolist() if label.ndim else [int(label)]
    return ", ".join(_shown(classes[position]) for position in positions) or "no tag"


def _shown(label: str) -> str:
    return synsets().get(label, label).partition(", ")[0] if label in synsets() else label


def _confusions(details: dict[str, Any]) -> Grid:
    """A matrix while it can be read, and the commonest pairs beyond that."""
    counts = Counter({(row["label"], row["predicted"]): row["count"] for row in details["confusions"]})
    sizes = {label: row["count"] for label, row in details["per_class"].items()}
    labels = list(dict.fromkeys([*sizes, *(guess for _, guess in counts)]))
    if len(labels) > _LARGEST_MATRIX:
        rows = [[_shown(a), _shown(b), f"{n} of {sizes[a]}"] for (a, b), n in counts.most_common(_LISTED)]
        return Grid(title="Commonest confusions", header=["class", "taken for", "images"], rows=rows)
    counts.update({(label, label): round(row["top1"] * row["count"]) for label, row in details["per_class"].items()})
    return Grid(
        title="Confusions",
        note="Each row is a true class, and each column a prediction.",
        header=["", *map(_shown, labels)],
        rows=[[_shown(label), *(str(counts[label, guess] or "") for guess in labels)] for label in sizes],
        shades=[[0, *(counts[label, guess] / size for guess in labels)] for label, size in sizes.items()],
    )


def _by_class(details: dict[str, Any], multi_label: bool) -> Grid:
    noun = "tag" if multi_label else "class"
    header, *rows = weakest_rows(details["per_class"], noun, 2 * _LISTED)
    is_cut = len(rows) < len(details["per_class"])
    note = "The weakest come first." + " The evaluate command writes the rest." * is_cut
    return Grid(title=f"Scores by {noun}", note=note, header=header, rows=[[_shown(n), *rest] for n, *rest in rows])


def _mistakes(
    module: ClassificationModule, data: TaskDataModule, samples: Samples, records: Records, outcomes: Outcomes
) -> Gallery:
    classes, calibration = list(module.classes or ()), module.calibration or Calibration()
    scores, right = outcomes.answers(calibration)
    guesses = calibration.tags(records["logits"])[0] if module.multi_label else records["guesses"][:, 0]
    order, tiles = scores.argsort(descending=True, stable=True), []
    for row in order[~right[order]][:_LISTED].tolist():
        index, truth = int(records["index"][row]), _named(records["label"][row], classes)
        caption = f"{_named(guesses[row], classes)} {scores[row]:.0%}\nis {truth}\n{_path(data, samples, index)}"
        tiles.append(tile(samples.sample(index, 0)["image"], caption))
    note = f"The prediction, the label and the file in {_root(data)}. To look for wrong labels, run audit."
    return Gallery(title="Most confident mistakes", note=note if tiles else "There are none.", rows=[tiles])


def _reliability(outcomes: Outcomes, calibration: Calibration | None) -> Chart:
    details, note = calibration_details(outcomes, calibration)
    temperatures = {"before": 1.0, "after": details["temperature"]} if details["temperature"] != 1 else {"model": 1.0}
    lines = {"ideal": ([0.0, 100.0], [0.0, 100.0])}
    for name, temperature in temperatures.items():
        chances, came_true = outcomes.forecasts(temperature)
        bins = (chances * _BINS).long().clamp(max=_BINS - 1)
        sizes = torch.bincount(bins)
        x, y = ((100 * bins.bincount(each.double()) / sizes)[sizes >= _FEWEST_IN_BIN] for each in (chances, came_true))
        lines[name] = x.tolist(), y.tolist()
    note = f"How often a probability came true, in %. Below the diagonal, the model is too sure. {note}"
    return Chart(title="Reliability", note=note, x_label="probability (%)", lines=lines)


def _coverage(scores: Tensor, right: Tensor) -> Chart:
    _, answered, hits = from_the_top(scores, right)
    shown = torch.linspace(0, len(answered) - 1, min(200, len(answered))).round().long()
    line = (100 * answered / len(scores))[shown].tolist(), (100 * hits / answered)[shown].tolist()
    note = (
        "The accuracy in % if only the images with the highest scores get an answer, as with predict min_precision=X."
    )
    return Chart(title="Accuracy against coverage", note=note, x_label="images answered (%)", lines={"accuracy": line})
