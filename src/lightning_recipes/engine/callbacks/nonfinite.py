"""The guard that keeps a step with a non-finite loss or gradient from changing anything."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core import steps

# Weights that have blown up fail every step; a bad batch fails one.
_BROKEN_AFTER = 3
# Bytes of weights and optimizer state. Beyond it, a copy for undoing a step costs more than waiting does.
_LARGEST_COPY = 2**31


class SkipStep(Exception):
    """A hook raises this in `on_before_optimizer_step` to leave the weights and the optimizer as they are."""


class SkippablePrecision(Precision):
    after_step: Callable[[], None] | None = None
    """A function that `on_before_optimizer_step` may set. It is called once, straight after that step."""

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = None
        with suppress(SkipStep):
            result = super().optimizer_step(*args, **kwargs)
        after_step, self.after_step = self.after_step, None
        if after_step:
            after_step()
        return result


class NonFiniteGuard(pl.Callback):
    """Skips non-finite steps on all ranks, undoes their running statistics, and stops a run after too many in a row.

    Its flags and counts stay on the device. The host reads them at logged steps and before a save.
    """

    def __init__(self, limit: int, dynamic_scale: bool = True) -> None:
        """`limit` such steps in a row stop the run. `dynamic_scale` tells whether an fp16 loss scale can fall."""
        self.limit, self.dynamic_scale = limit, dynamic_scale
        self.loss: Tensor | None = None
        """The sum over the passes of the step under way."""
        # Skipped steps; those in a row; those in a row that a lower loss scale cannot cure.
        self.counts = torch.zeros(3, dtype=torch.int64)

    @property
    def state_key(self) -> str:
        return "Guard"  # The name under which released checkpoints hold the counts.

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts.tolist()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.counts = torch.tensor(state_dict["counts"])

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.counts = self.counts.to(pl_module.device)
        self.stepped: set[int] = set()
        """The ids of the weights that the optimizer is known to have state for."""
        self.fits_twice: bool | None = None
        # Running statistics, such as batch norm's. A layer may replace its tensor, so they are held by name.
        self.names = [
            (internals.buffers_by_name(layer), name)
            for layer in pl_module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if buffer.is_floating_point() and buffer.ndim <= 1
        ]

    def _statistics(self) -> list[Tensor]:
        return [values if (values := buffers[name]).ndim else values.view(1) for buffers, name in self.names]

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if steps.starts_step(trainer, batch_idx):
            self.loss, self.before = None, torch.cat(self._statistics()) if self.names else torch.empty(0)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        self.loss = loss.detach() if self.loss is None else self.loss + loss.detach()

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        gradients = (weight.grad for group in optimizer.param_groups for weight in group["params"])
        device = pl_module.device
        losses = [] if self.loss is None else [self.loss.to(device, torch.float32, copy=True)]
        checked = (losses, [gradient for gradient in gradients if gradient is not None])
        flags = torch.stack([internals.any_not_finite(tensors, device) for tensors in checked]).long()
        if trainer.world_size > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX)
        plugin = trainer.precision_plugin
        scaler = getattr(plugin, "scaler", None)
        on_host = _is_on_host(pl_module)
        if on_host and not any([*flags.tolist(), *self.counts.tolist()[1:]]):
            return
        bad = flags.max()
        incurable = flags[0] if scaler and self.dynamic_scale else bad
        total, in_a_row, incurable_in_a_row = self.counts
        self.counts = torch.stack([total + bad, (in_a_row + 1) * bad, (incurable_in_a_row + 1) * incurable])

        if self.names and (not on_host or bad):
            statistics = self._statistics()
            kept = torch.where(bad.bool(), self.before, torch.cat(statistics))
            internals.copy_each_(statistics, kept.split([len(values) for values in statistics]))
        if scaler:  # The loss scaler skips the step itself.
            return
        if not on_host and all(group.get("fused") for group in optimizer.param_groups):
            internals.skip_fused_step(optimizer, bad.float())
        elif not on_host and isinstance(plugin, SkippablePrecision) and self._can_undo(optimizer):
            plugin.after_step = StepUndo(optimizer, bad.bool())
        elif bad:
            raise SkipStep
        elif not on_host:
            self.stepped.update(map(id, stepped_weights(optimizer)))

    def _can_undo(self, optimizer: Optimizer) -> bool:
        """Returns whether the step's tensors can be copied beforehand. A weight's first step only creates its state."""
        weights = stepped_weights(optimizer)
        if not self.stepped.issuperset(map(id, weights)) or any(weight.grad.is_sparse for weight in weights):
            return False
        if self.fits_twice is None:
            self.fits_twice = sum(tensor.nbytes for tensor in stepped_tensors(optimizer)) <= _LARGEST_COPY
            self.fits_twice = all(ranks.gather(self.fits_twice))
        return self.fits_twice

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        logged = pl_module.logs_step()
        if not (steps.ends_step(trainer, batch_idx) and (logged or _is_on_host(pl_module))):
            return
        total, in_a_row, _ = self.counts.tolist()
        if total and logged:
            pl_module.log("train/skipped_steps", float(total), logger=False, batch_size=1)
            steps.write_row(trainer, {"train/skipped_steps": total})
        if in_a_row >= self.limit or (trainer.global_step >= steps.total_steps(trainer) and self.is_broken()):
            raise RecipeError(
                f"The loss or its gradient was not finite in {in_a_row} steps in a row, up to step "
                f"{trainer.global_step:,}. The checkpoints from before are kept. Try a lower optimizer.lr, "
                "schedule.warmup, trainer.gradient_clip_val, optimizer.loss_scale=dynamic or trainer.precision=32."
            )

    def is_broken(self) -> bool:
        """Returns whether the weights as they stand must not replace a good checkpoint."""
        return int(self.counts[2]) >= _BROKEN_AFTER


def _is_on_host(module: pl.LightningModule) -> bool:
    """Returns whether reading a flag is free."""
    return module.device.type == "cpu"


def stepped_weights(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def stepped_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Returns what a step changes on the device: the weights that have a gradient, and their state."""
    return [
        tensor
        for weight in stepped_weights(optimizer)
        for tensor in (weight, *optimizer.state.get(weight, {}).values())
        if isinstance(tensor, Tensor) and tensor.device == weight.device
    ]


class StepUndo:
    """Takes a bad step back on the device, so that the host need not know.

    It is made before a step and called after it. Step counters that the optimizer keeps on the host still advance.
    """

    @torch.no_grad()
    def __init__(self, optimizer: Optimizer, bad: Tensor) -> None:
        self.optimizer, self.bad = optimizer, bad
        tensors = stepped_tensors(optimizer)
        self.before = [torch.empty_like(tensor) for tensor in tensors]
        internals.copy_each_(self.before, tensors)
        for tensor in tensors:
            if tensor.grad is not None:  # An optimizer that factorises a matrix would raise on NaN.
                tensor.grad.masked_fill_(bad, 0)

    @torch.no_grad()
    def __call__(self) -> None:
        tensors = stepped_tensors(self.optimizer)  # The step may have replaced some.
        if len(tensors) == len(self.before):
            for before, after in zip(self.before, tensors, strict=True):
                torch.where(self.bad, before, after, out=after)
        elif self.bad:
            raise RuntimeError(f"{type(self.optimizer).__name__} added to its state in a step that must be undone.")
