"""What a classification run shows in its report."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_recipes.classification.calibration import Outcomes, calibration_details, from_the_top, outcomes_of
from lightning_recipes.classification.confidence import Calibration
from lightning_recipes.classification.distillation import summarize
from lightning_recipes.classification.facts import NetworkSummary
from lightning_recipes.classification.flagging import SHOWN_CLASSES, screenings
from lightning_recipes.classification.heatmaps import NoHeatmap, framed, heatmap
from lightning_recipes.classification.imagenet import synsets
from lightning_recipes.classification.metrics import weakest_rows
from lightning_recipes.classification.module import ClassificationModule
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.pictures import (
    Chart,
    Gallery,
    Grid,
    Picture,
    ScoreNotes,
    scored_samples,
    tile,
    training_samples,
)
from lightning_recipes.core.scoring import Records
from lightning_recipes.data.listing import spread

_LISTED = 16
_LARGEST_MATRIX = 16
_FEW_CLASSES = 10
_BINS, _FEWEST_IN_BIN = 10, 5
_PHOTO_SIDE, _POINTS = 400, 200


def pictures(module: ClassificationModule, data: TaskDataModule) -> list[Picture]:
    found: list[Picture] = []
    for samples in scored_samples(module, data):
        details, records = module.explain(module.records[samples.name]), module.preferred(module.records[samples.name])
        found += [_by_class(details, module.multi_label), *([] if module.multi_label else [_confusions(details)])]
        if outcomes := outcomes_of(records, module.output_count):
            found.insert(0, _mistakes(module, data, samples, records, outcomes))
            found += _misses(module, records)
            found.append(_reliability(outcomes, module.calibration))
            found.append(_coverage(*outcomes.answers(module.calibration or Calibration())))
        if module.teacher_summary:
            found.insert(0, _beside_teacher(module, module.teacher_summary, module.summarize(records)))
        found.append(_score_notes(samples.name, details, module.output_count))
    # A fitted head sees the scored views, and none of the loader's crops.
    return found if module.head_config.fit else [*found, _training(module, data)]


def _beside_teacher(module: ClassificationModule, teacher: NetworkSummary, scores: dict[str, float]) -> Grid:
    shown = ["map"] if module.multi_label else ["top1", "balanced_accuracy"]
    networks = {"Teacher": teacher, "Student": summarize(module.network, module.spec, scores)}
    rows = [
        [
            name,
            *(f"{each.scores[key]:.4f}" for key in shown),
            f"{each.size / 1e6:,.1f} MB",
            f"{each.seconds * 1e3:,.1f} ms",
        ]
        for name, each in networks.items()
    ]
    note = "On the validation set. The times are PyTorch's on a CPU. An export in int8 is smaller and faster."
    return Grid(title="Teacher and student", note=note, header=["", *shown, "weights", "time for an image"], rows=rows)


def _score_notes(name: str, details: dict[str, Any], classes: int) -> ScoreNotes:
    if "chance_map" in details:
        return ScoreNotes(beside={f"{name}/map": f"{details['chance_map']:.4f} by guessing"}, hidden=[])
    counts = Counter({label: row["count"] for label, row in details["per_class"].items()})
    [(commonest, count)] = counts.most_common(1)
    guessing = {"top1": count / counts.total(), "balanced_accuracy": 1 / len(counts)}
    beside = {f"{name}/{key}": f"{score:.4f} by always guessing {_shown(commonest)}" for key, score in guessing.items()}
    return ScoreNotes(beside=beside, hidden=["top5"] if classes <= _FEW_CLASSES else [])


def _training(module: ClassificationModule, data: TaskDataModule) -> Gallery:
    batch, classes = training_samples(data, _LISTED), list(module.classes or ())
    samples, tiles = cast(ClassSamples, data.train_set), []
    for image, label, index in zip(batch["image"], batch["label"], batch["index"].tolist(), strict=True):
        name = _named(label, classes) if index < samples.labelled else "no label"
        tiles.append(tile(image, f"{name}\n{_path(data, samples, index)}"))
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
    module: ClassificationModule, data: TaskDataModule, samples: Any, records: Records, outcomes: Outcomes
) -> Gallery:
    classes, calibration = list(module.classes or ()), module.calibration or Calibration()
    (scores, right), guesses = outcomes.answers(calibration), outcomes.predictions(calibration)
    order, groups, tiles = scores.argsort(descending=True, stable=True), records.get("group", records["index"]), []
    by_group: dict[int, list[int]] = {}
    for row in order[~right[order]].tolist():
        by_group.setdefault(int(groups[row]), []).append(row)
    for row, *others in islice(by_group.values(), _LISTED):
        index, guess, label = int(records["index"][row]), guesses[row], records["label"][row]
        caption = f"{_named(guess, classes)} {scores[row]:.0%}\nis {_named(label, classes)}"
        caption += f"\n{_path(data, samples, index)}" + f"\nand {len(others):,} more of its group" * bool(others)
        # Of tags, one that was given wrongly comes before one that was missed.
        output = int(((guess != label) * (1 + guess.int())).argmax() if module.multi_label else guess)
        tiles.append(tile(_with_map(module, samples.whole_image(index), output), caption, side=2 * _PHOTO_SIDE))
    spoke_for = "a tag that is wrong or missing" if module.multi_label else "the prediction"
    note = (
        f"Each whole image, darkened where it was cropped off, and a map of what spoke for {spoke_for}. Click to "
        f"enlarge. Below are the prediction, the label and the file in {_root(data)}. To look for wrong labels, run "
        "audit."
    )
    return Gallery(title="Most confident mistakes", note=note if tiles else "There are none.", rows=[tiles], height=144)


def _with_map(module: ClassificationModule, image: Image.Image, output: int) -> Image.Image:
    """Puts the map beside the image, since it hides what it points at."""
    panels = [framed(image, module.spec, _PHOTO_SIDE)]
    with suppress(NoHeatmap):
        heat = heatmap(module.network, module.normalize, module.spec, image, output, module.multi_label)
        panels.append(framed(image, module.spec, _PHOTO_SIDE, heat))
    return Image.fromarray(np.concatenate([*map(np.asarray, panels)], axis=0 if image.width > 2 * image.height else 1))


def _misses(module: ClassificationModule, records: Records) -> list[Chart]:
    classes, lines = list(module.classes or ()), {}
    for position, screening in islice(screenings(records, module.calibration or Calibration()).items(), SHOWN_CLASSES):
        limits = screening.chances.sort().values[spread(len(screening.chances), _POINTS)]
        recall, *_, false_alarms = screening.outcomes(limits)
        lines[f"negative={_shown(classes[position])}"] = (100 * false_alarms).tolist(), (100 - 100 * recall).tolist()
    note = (
        "The misses in %, if images are flagged for not being of one of the commonest classes, as with predict "
        "min_recall=X negative=CLASS. A false alarm is a flagged image of that class."
    )
    chart = Chart(title="Misses against false alarms", note=note, x_label="false alarms (%)", lines=lines)
    return [chart] if lines else []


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
    shown = spread(len(answered), _POINTS)
    line = (100 * answered / len(scores))[shown].tolist(), (100 * hits / answered)[shown].tolist()
    note = (
        "The accuracy in % if only the images with the highest scores get an answer, as with predict min_precision=X."
    )
    return Chart(title="Accuracy against coverage", note=note, x_label="images answered (%)", lines={"accuracy": line})
