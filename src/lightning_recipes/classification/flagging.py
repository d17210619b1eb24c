"""Misses against false alarms, when images are flagged for not being of one class, such as that of good parts."""

from collections.abc import Sequence
from textwrap import indent
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.console import text_table
from lightning_recipes.classification.confidence import MOST_CLASSES, Calibration, FlagLimit
from lightning_recipes.core.intervals import share_intervals
from lightning_recipes.core.scoring import Records

_RECALLS = np.array([*range(50, 800, 50), *range(800, 1000, 10), 995, 998, 999, 1000]) / 1000
_SHOWN_RECALLS, SHOWN_CLASSES = (0.8, 0.9, 0.95, 0.99), 3


class Screening(NamedTuple):
    """A set's images, with one class taken as the negative one."""

    chances: Tensor
    """Each image's probability of that class."""
    is_negative: Tensor
    groups: Tensor | None

    def limits(self) -> list[FlagLimit]:
        """Returns the lowest limit for each of a range of recalls.

        A new group is as likely to be the hardest as any of the n known ones. So a limit that catches all of those is
        expected to catch n / (n + 1), and each recall is lowered by that factor.
        """
        others, everyone = self.chances[~self.is_negative].sort().values, self.chances.sort().values
        known = len(others if self.groups is None else self.groups[~self.is_negative].unique())
        gain = known / (known + 1) / len(others)  # Of expected recall, for each image that is caught.
        ranks = np.unique(np.ceil(_RECALLS / gain - 1e-9).clip(max=len(others))).astype(int)
        last = others[ranks - 1]
        # Halfway to the next image, so that rounding moves none of these across the limit.
        following = functional.pad(everyone, (0, 1), value=1.0)[torch.searchsorted(everyone, last, right=True)]
        limits = (last + following) / 2
        _, *measured = self.outcomes(limits)
        rounded = (column.round(4).tolist() for column in measured)
        return list(map(FlagLimit, limits.tolist(), (ranks * gain).round(6).tolist(), *rounded))

    def outcomes(self, limits: Tensor) -> tuple[np.ndarray, ...]:
        """Returns each limit's recall, the two ends of its interval, and the share of negatives that it flags."""
        flagged, is_other = self.chances[:, None] <= limits, ~self.is_negative
        low, high = share_intervals(flagged[is_other], None if self.groups is None else self.groups[is_other])
        recall, false_alarms = (flagged[rows].sum(0).numpy() / int(rows.sum()) for rows in (is_other, ~is_other))
        return recall, low, high, false_alarms


def screenings(records: Records, calibration: Calibration) -> dict[int, Screening]:
    """Returns one for each class or tag that some images have and others lack, the commonest first."""
    labels, logits = records["label"], records.get("class_logits", records.get("logits"))
    if logits is None or logits.shape[1] > MOST_CLASSES:
        return {}
    chances = calibration.probabilities(logits.double(), multi_label=labels.ndim == 2)
    members = labels if labels.ndim == 2 else labels[:, None] == torch.arange(logits.shape[1])
    counts, order = members.sum(0).sort(descending=True, stable=True)
    return {
        position: Screening(chances[:, position].contiguous(), members[:, position], records.get("group"))
        for position in order[(counts > 0) & (counts < len(labels))].tolist()
    }


def flagging_details(
    records: Records, classes: Sequence[str] | None, calibration: Calibration | None
) -> tuple[dict[str, Any], list[str]]:
    """Returns what `min_recall` gives on this set for each negative class, and a table of it for the commonest."""
    fitted = calibration.flag_limits if calibration else {}
    details, rows = {}, [["negative", *(f"min_recall={recall}" for recall in _SHOWN_RECALLS)]]
    for position, screening in screenings(records, calibration or Calibration()).items():
        if not (limits := fitted.get(position) if fitted else screening.limits()):
            continue
        chosen = torch.tensor([FlagLimit.first(limits, each).limit for each in _SHOWN_RECALLS], dtype=torch.float64)
        found = zip(_SHOWN_RECALLS, *(column.tolist() for column in screening.outcomes(chosen)), strict=True)
        marks = ["*" if each > limits[-1].recall else " " for each in _SHOWN_RECALLS]
        name = classes[position] if classes else str(position)
        details[name] = [
            {"min_recall": asked, "recall": recall, "recall_interval": [low, high], "false_alarms": false_alarms}
            for asked, recall, low, high, false_alarms in found
        ]
        cells = (f"{1 - row['recall']:.1%} / {row['false_alarms']:.1%}" for row in details[name])
        rows.append([name, *map(str.__add__, marks, cells)])
    table = text_table(rows := rows[: 1 + SHOWN_CLASSES], ["left", *["right"] * len(_SHOWN_RECALLS)])
    if any(cell.startswith("*") for row in rows for cell in row[1:]):
        table += "\n* The images or groups are too few to promise this recall."
    source = "the run's validation set" if fitted else "this very set"
    return details, [f"Misses / false alarms, with limits from {source}:\n{indent(table, '  ')}"] if details else []
