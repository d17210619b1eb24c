"""Ranking runs, with the mean and spread of those that differ only in their fold or seed."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.engine.run_folder.result import Result
from lightning_recipes.networks.checkpoints import read_checkpoint
from lightning_recipes.schema.tasks import find_task, own_tasks

JOB_FILE = "job.json"
"""The file in the folder of a sweep's job that holds its overrides and how it ended."""

REPEAT_KEYS = ("data.fold", "data.split_seed", "seed")
"""Runs that differ in these alone measure one setting again."""

_SAME_IMAGES = {"fold", "split_seed", "batch_size", "workers", "balance", "image_size", "patch_size", "in_memory"}
"""Runs whose `data` keys differ in these alone should find the same images and labels."""


@dataclass(frozen=True)
class Trial:
    """One run among several."""

    folder: Path
    keys: Mapping[str, str]
    status: str
    result: Result | None
    """None for a job that failed before it had started."""

    @property
    def monitor(self) -> str:
        return self.result.monitor if self.result else ""

    @property
    def score(self) -> float | None:
        return self.result.metrics.get(self.monitor) if self.result and self.status == "finished" else None

    @cached_property
    def data(self) -> tuple[str, str] | None:
        """What a scored run asked of its data, and the fingerprint of what it found. Release 0.2 saved none."""
        try:
            saved = read_checkpoint(self.folder, verify=False).description
        except RecipeError:
            return None
        if self.score is None or not (found := saved.facts.get("source_fingerprint")):
            return None
        keys = {key: value for key, value in saved.config["data"].items() if key not in _SAME_IMAGES}
        sets = [list(saved.facts["split"][part]) for part in ("held_names", "scored")]
        return json.dumps([saved.config["task"], keys, sets], sort_keys=True), found


@dataclass(frozen=True)
class Setting:
    """Runs that differ only in their fold or seed."""

    trials: Sequence[Trial]

    @property
    def scored(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.score is not None]

    @property
    def monitor(self) -> str:
        return max(trial.monitor for trial in self.trials)

    @property
    def mean(self) -> float | None:
        """None if the data changed between the runs: folds then overlap, and leave images out."""
        return _mean(self.scored) if self.scored and not _by_changed_data(self.trials) else None

    def spread(self, key: str) -> float | None:
        """The sample standard deviation over one key's values, each with the mean of its runs."""
        means = [_mean(trials) for trials in _grouped(self.scored, [key])]
        return statistics.stdev(means) if len(means) > 1 and self.mean is not None else None


class Ranking:
    """Settings, best first. A mean that lacks some runs comes after the whole ones, and cannot win."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        keys = dict.fromkeys(key for trial in trials for key in trial.keys)
        self.varied = [key for key in keys if len(_grouped(trials, [key])) > 1]
        self.repeated = [key for key in REPEAT_KEYS if key in self.varied]
        others = [key for key in self.varied if key not in REPEAT_KEYS]
        self.naming = _telling(trials, others)
        """The keys that it takes to tell the settings apart."""
        groups = _grouped(trials, others) if self.repeated else [[trial] for trial in trials]
        self._most = max(map(len, groups))
        self._signs = {trial.monitor: _sign(trial.result) for trial in trials if trial.result}
        self.settings = sorted(map(Setting, groups), key=self._place)
        self.warnings = [
            f"The data changed between runs: {format_truncated(first)} saw other images or labels than "
            f"{format_truncated(others)}. Their "
            "scores do not compare, so they give no mean and no winner. Run them all again, in a new run_dir."
            for first, others in _by_changed_data(trials)
        ]

    @property
    def trials(self) -> list[Trial]:
        return [trial for setting in self.settings for trial in setting.trials]

    def _is_whole(self, setting: Setting) -> bool:
        return len(setting.scored) == self._most

    def _place(self, setting: Setting) -> tuple[bool, str, bool, float]:
        cost = (setting.mean or 0) * self._signs.get(setting.monitor, 0)
        return setting.mean is None, setting.monitor, not self._is_whole(setting), cost

    def wins(self, setting: Setting) -> bool:
        """Settings compete with those that have the same monitor. All that tie for first place win."""
        rivals = [each for each in self.settings if each.monitor == setting.monitor]
        can_win = self._is_whole(setting) and self._signs[setting.monitor] and len(rivals) > 1 and not self.warnings
        return bool(can_win) and self._place(setting) == self._place(rivals[0])

    def count(self, setting: Setting) -> str:
        return str(self._most) if self._is_whole(setting) else f"{len(setting.scored)} of {self._most}"

    def name(self, trial: Trial, with_repeats: bool = True) -> str:
        """What differs from the other runs, as it would be typed."""
        keys = self.naming + self.repeated * with_repeats
        return " ".join(f"{key}={trial.keys[key]}" for key in keys if key in trial.keys)


def _mean(trials: Iterable[Trial]) -> float:
    return statistics.fmean(trial.score or 0 for trial in trials)


def _by_changed_data(trials: Sequence[Trial]) -> list[tuple[list[str], list[str]]]:
    """Splits runs that asked for the same data and saw it change: those that agree with the first, and the rest."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        if trial.data:
            found[trial.data[0]][trial.data[1]].append(trial.folder.name)
    states = (each.values() for each in found.values())
    return [(first, [name for names in rest for name in names]) for first, *rest in states if rest]


def _grouped(trials: Sequence[Trial], keys: Sequence[str]) -> list[list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[tuple(map(trial.keys.get, keys))].append(trial)
    return list(groups.values())


def _telling(trials: Sequence[Trial], keys: Sequence[str]) -> list[str]:
    """Another optimizer changes many keys, and its name says it all."""
    kept: list[str] = []
    for key in sorted(keys, key=lambda key: (key != "recipe", not key.endswith((".name", "._target_")))):
        if len(_grouped(trials, [*kept, key])) > len(_grouped(trials, kept)):
            kept.append(key)
    return kept


def _sign(result: Result) -> int:
    """What makes a better score a lower one, or 0 if that is not known."""
    direction = result.direction
    if direction is None and result.task in own_tasks():
        known, metric = find_task(result.task).directions, result.monitor.rpartition("/")[2]
        direction = known.get(metric) or known.get(metric.rpartition("_")[0])
    return {"min": 1, "max": -1, None: 0}[direction]
