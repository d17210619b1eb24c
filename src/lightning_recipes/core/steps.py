"""A Trainer's place in its run, counted in optimizer steps, and the rows of its logs. An unknown length is infinite."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_recipes.base import ranks


def steps_per_epoch(trainer: Trainer) -> float:
    batches = trainer.num_training_batches
    return batches if math.isinf(batches) else max(1, math.ceil(batches / trainer.accumulate_grad_batches))


def total_steps(trainer: Trainer) -> float:
    steps = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else steps


def starts_step(trainer: Trainer, batch_idx: int) -> bool:
    """Returns whether this pass is the first of a step."""
    return batch_idx % trainer.accumulate_grad_batches == 0


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    """Returns whether the optimizer steps after this pass."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or _ends_epoch(trainer, batch_idx)


def logs_step(trainer: Trainer) -> bool:
    """Returns whether the step that has just ended gets a row in the logs.

    The last of an epoch and of the run always do.
    """
    step, per_epoch = trainer.global_step, steps_per_epoch(trainer)
    ends_epoch = trainer.is_last_batch if math.isinf(per_epoch) else step % per_epoch == 0
    every = getattr(trainer, "log_every_n_steps", 0)
    return bool(every and step % every == 0) or ends_epoch or step == trainer.max_steps


def _ends_epoch(trainer: Trainer, batch_idx: int) -> bool:
    batches = trainer.num_training_batches
    return trainer.is_last_batch if math.isinf(batches) else batch_idx + 1 == batches


def write_row(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Gives the loggers values at the count of finished steps, which is the step of a checkpoint taken now.

    `self.log` would put them a step earlier, and leave out the last step of an epoch.
    """
    for logger in trainer.loggers:
        logger.log_metrics({**values, "epoch": trainer.current_epoch}, step=trainer.global_step)


def latest_scores(module: Any, split: str) -> dict[str, float]:
    """Returns what a TaskModule has logged under `split/`. Its `scores` come first, and keep their double precision."""
    metrics = module.trainer.callback_metrics
    logged = {name: float(value) for name, value in metrics.items() if name.startswith(f"{split}/")}
    return module.scores | {name: score for name, score in logged.items() if name not in module.scores}


class RunningMeans:
    """The means of the training values since the last row of the logs.

    The sums stay on the device, so adding to them never makes the host wait. A value that is not finite is left out:
    its step is skipped and counted apart, and would spoil a whole row.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._totals = torch.zeros(2, 0)
        """Each name's sum, and its count."""

    def __bool__(self) -> bool:
        return bool(self._names)

    @torch.no_grad()
    def add(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns this rank's means so far. All names share each kernel, since the host pays for every call."""
        if not values:
            return {}
        device = next(iter(values.values())).device
        if new := [name for name in values if name not in self._names]:
            more = torch.zeros(2, len(new), device=device)
            self._totals = torch.cat([self._totals.to(device), more], 1) if self._names else more
            self._names += new
        now = torch.stack([_scalar(values.get(name), device) for name in self._names])
        finite = now.nan_to_num(0, 0, 0)
        self._totals = self._totals.to(device) + torch.stack([finite, finite == now])
        means = zip(self._names, torch.div(*self._totals.unbind()).unbind(), strict=True)
        return {name: mean for name, mean in means if name in values}

    def take(self) -> dict[str, float]:
        """Returns the means over all ranks, which then start afresh. Every rank calls it."""
        everyone, self._names = self.state_dict(), []
        sums = {name: np.sum([own[name] for own in everyone if name in own], 0) for name in everyone[0]}
        return {name: float(total / count) if count else math.nan for name, (total, count) in sums.items()}

    def state_dict(self) -> list[dict[str, list[float]]]:
        """Returns each rank's sums and counts. Every rank calls it."""
        return ranks.gather(dict(zip(self._names, self._totals.T.tolist(), strict=False)))

    def load_state_dict(self, states: list[dict[str, list[float]]]) -> None:
        own = states[ranks.rank() % len(states)]
        self._names, self._totals = list(own), torch.tensor(list(own.values())).view(-1, 2).T


def _scalar(value: Tensor | None, device: torch.device) -> Tensor:
    if value is None:
        return torch.full((), math.nan, device=device)
    value = value.reshape(()) if value.ndim else value
    if value.dtype is torch.float32 and value.device == device:
        return value
    return value.to(device, torch.float32, non_blocking=device.type == "cuda")
