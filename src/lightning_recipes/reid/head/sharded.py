"""A softmax classifier whose classes are split over the ranks."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.reid.config import HeadConfig
from lightning_recipes.reid.head import rowwise, shards
from lightning_recipes.reid.head.blocks import Blocks, block_rows, empty_rows
from lightning_recipes.schema.section import checked

_MARGIN_AND_SCALE = {"softmax": (0.0, 1.0), "am_softmax": (0.35, 30.0), "arcface": (0.5, 64.0)}
_ROWS_PER_SEED = 1024


class HeadOutput(NamedTuple):
    """What a `ShardedHead` gives for a batch."""

    loss: Tensor
    """The mean over the global batch, the same on every rank. A replicated head's is over this rank's batch."""
    top1: Tensor
    """The share of those samples whose own class has the largest logit, before the margin."""


class ShardedHead(nn.Module):
    """Cross-entropy over classes that are split among the ranks, equal to the dense loss over the global batch.

    Build it once the process group exists; without one it is a single shard. Every rank must call it alike.

    Args:
        features: The size of an embedding.
        num_classes: Over all ranks.
        label_smoothing: The share of each target that is spread over all classes.
        seed: Sets the initial rows, which do not depend on the number of ranks.
        block_size: Classes whose logits are held at a time. By default what suits the device.
        **head: The `head.*` keys of a recipe: `name`, `margin`, `scale`, `sharded`, `sample_rate` and
            `logits_budget_mib`.
    """

    def __init__(
        self,
        features: int,
        num_classes: int,
        *,
        label_smoothing: float = 0.0,
        seed: int = 0,
        block_size: int | None = None,
        **head: Any,
    ) -> None:
        super().__init__()
        self.config = config = checked(HeadConfig, head, "head.")
        if min(features, num_classes, 1 if block_size is None else block_size) < 1 or not 0 <= label_smoothing <= 1:
            raise RecipeError("A head needs positive features, num_classes and block_size, and smoothing in [0, 1].")
        margin, scale = _MARGIN_AND_SCALE[config.name]
        self.margin, self.scale = margin if config.margin is None else config.margin, config.scale or scale
        self.num_classes, self.label_smoothing, self.block_size = num_classes, label_smoothing, block_size
        self.world_size = ranks.world_size()
        self.classes = shards.own_share(num_classes) if config.sharded else range(num_classes)
        """The classes whose rows this rank holds."""
        deviation = 0.001 if config.name == "softmax" else 0.01
        try:
            self.weight = nn.Parameter(_initial_rows(self.classes, features, seed, deviation))
        except MemoryError:
            raise RecipeError(
                f"Out of memory for a shard of {len(self.classes):,} classes × {features:,} features, which training "
                "holds two to four times. Use more trainer.devices, or lower model.features or data.num_classes."
            ) from None

    def extra_repr(self) -> str:
        return f"{self.config.name}, classes {self.classes.start:,} to {self.classes.stop:,} of {self.num_classes:,}"

    def forward(self, features: Tensor, labels: Tensor, *, equal_batches: bool = False) -> HeadOutput:
        """Takes this rank's N×D features and N labels.

        N may differ from rank to rank. `equal_batches` promises that it does not, which saves a message between hosts.
        """
        self._check(features, labels)
        features, labels, sharded = features.to(self.weight.dtype), labels.long(), self.config.sharded
        if on_sphere := self.config.name != "softmax":
            features = self.scale * functional.normalize(features)
        if sharded:
            # The loss is the global one already, and DDP is about to divide the backbone's gradient by the ranks.
            batch = GlobalBatch.of(labels, equal_batches)
            features, labels = batch.gather(features, gain=self.world_size), batch.gather(labels)
        internals.assert_on_device(
            ((labels >= 0) & (labels < self.num_classes)).all(), "A label is not a class of the head."
        )
        rows, targets = self._sample(labels - self.classes.start)
        size = self.block_size or block_rows(features.device, max(features.shape))
        budget = self.config.logits_budget_mib * 2**20
        blocks = Blocks(targets, rows, size, on_sphere, self.label_smoothing > 0, accumulates=sharded, budget=budget)
        statistics = blocks.statistics(features, self.weight)
        return self._cross_entropy(*(stacked(statistics) if sharded else statistics[None]).unbind(1))

    def _check(self, features: Tensor, labels: Tensor) -> None:
        if features.shape[1:] != self.weight.shape[1:] or labels.shape != features.shape[:1]:
            raise RecipeError(
                f"The head takes N×{self.weight.shape[1]} features and N labels, not {list(features.shape)} and "
                f"{list(labels.shape)}."
            )
        if self.config.sharded and self.world_size != ranks.world_size():
            raise RecipeError(
                f"The head was built for {self.world_size} rank(s) and runs on {ranks.world_size()}. Build it after "
                "init_process_group; under Lightning, in the module's `setup`."
            )

    def _sample_size(self, classes: int, batch: int) -> int:
        """Allows a class per sample, so that the size never depends on the labels, and a share of the rest."""
        own = min(classes, batch)
        return own + math.ceil(self.config.sample_rate * (classes - own)) if self.training else classes

    def _sample(self, targets: Tensor) -> tuple[Tensor | None, Tensor]:
        """Returns the rows to use, and the targets as positions among them."""
        count = len(self.classes)
        if self.config.sample_rate == 1 or not self.training:
            return None, targets
        here = (targets >= 0) & (targets < count)
        # The extra entry takes the classes of other ranks.
        priority = torch.rand(count + 1, device=targets.device).index_fill_(0, targets.where(here, count), 2)
        rows = priority[:count].topk(self._sample_size(count, len(targets)), sorted=False).indices.sort().values
        return rows, torch.searchsorted(rows, targets).where(here, -1)

    def _cross_entropy(self, peaks: Tensor, masses: Tensor, targets: Tensor, totals: Tensor) -> HeadOutput:
        """Returns the loss from the statistics of `Blocks`, each shards × samples."""
        peaks, plain = peaks.detach(), targets.sum(0)
        target, rival = self._with_margin(plain), peaks.amax(0)
        top = torch.maximum(rival, target.detach())
        log_sum = top + ((masses * (peaks - top).exp()).sum(0) + (target - top).exp()).log()
        expected = target
        if self.label_smoothing:
            shares = shards.shares(self.num_classes, len(peaks))
            in_use = sum(self._sample_size(len(share), len(target)) for share in shares)
            expected = target.lerp((totals.sum(0) - plain + target) / in_use, self.label_smoothing)
        return HeadOutput((log_sum - expected).mean(), (plain > rival).float().mean())

    def _with_margin(self, logits: Tensor) -> Tensor:
        margin = self.margin
        if self.config.name != "arcface":
            return logits - self.scale * margin
        cosine = logits / self.scale
        sine = (1 - cosine.square()).clamp_min(1e-7).sqrt()
        turned = cosine * math.cos(margin) - sine * math.sin(margin)
        # Past an angle of π the cosine would rise again, so a fixed margin takes over.
        return self.scale * turned.where(cosine > -math.cos(margin), cosine - margin * math.sin(margin))

    # Training around the head

    def keep_out_of_ddp(self, model: nn.Module) -> None:
        """Tells DDP to ignore the shard. Call it on a model that contains this head, before DDP wraps that model."""
        names = [name for name, parameter in model.named_parameters() if parameter is self.weight]
        if self.config.sharded:
            internals.keep_out_of_ddp(model, names)

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        """Refuses an optimizer that has no row-wise form, and has any other update only the sampled rows."""
        if self.config.sharded:
            rowwise.require_row_wise(type(optimizer))
        if self.config.sample_rate < 1:
            rowwise.update_rows_only(optimizer, self.weight)

    def share_overflow(self, parameters: Iterable[Tensor]) -> None:
        """Spoils a gradient on every rank if one shard's is not finite, so that all skip the step.

        Call it between the backward pass and the loss scaler, with the optimizer's parameters.
        """
        if not self.config.sharded or self.world_size == 1:
            return
        zero_or_nan = summed(self._own_gradient().sum() * 0)
        gradients = (rowwise.gradient_values(parameter) for parameter in parameters if parameter.grad is not None)
        if (gradient := next((values for values in gradients if values.numel()), None)) is not None:
            gradient[(0,) * gradient.ndim].add_(zero_or_nan)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        """Clips as torch does, over `parameters` and all shards. Returns the norm, which is the same on every rank."""
        gradients = [p.grad for p in parameters if p is not self.weight and p.grad is not None]
        # Row by row: one running fp32 sum over millions of rows loses its last digits.
        own = self._own_gradient()
        square = own.norm(dim=1).square().sum()
        square = summed(square) if self.config.sharded else square
        norm = (square + nn.utils.get_total_norm(gradients).square()).sqrt()
        internals.multiply_each_([*gradients, own], (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _own_gradient(self) -> Tensor:
        return self.weight.detach()[:0] if self.weight.grad is None else rowwise.gradient_values(self.weight)

    def save(self, folder: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Writes this rank's rows, and their optimizer state. Give all ranks the same new or empty folder."""
        shards.save(Path(folder), self.weight, self.classes, self.num_classes, optimizer)

    def load(self, folder: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Reads this rank's rows from what any number of ranks saved. Load the optimizer's other state first."""
        shards.load(Path(folder), self.weight, self.classes, self.num_classes, optimizer)


def _initial_rows(classes: range, features: int, seed: int, deviation: float) -> Tensor:
    """Draws a shard's rows. Each run of classes has its own seed, so that a rank draws little more than its own."""
    rows = empty_rows(len(classes), torch.empty(0, features))
    for run in range(classes.start // _ROWS_PER_SEED, math.ceil(classes.stop / _ROWS_PER_SEED)):
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([seed, run]).generate_state(1)[0]))
        drawn = torch.empty(_ROWS_PER_SEED, features, device="cpu").normal_(0, deviation, generator=generator)
        shards.copy_overlap(drawn, range(run * _ROWS_PER_SEED, (run + 1) * _ROWS_PER_SEED), rows, classes)
    return rows


# Tensors that cross ranks inside a training step. None of this makes the host wait for a GPU.


def summed(tensor: Tensor) -> Tensor:
    """Sums a tensor over the ranks, in place."""
    if ranks.world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def stacked(tensor: Tensor) -> Tensor:
    """Returns every rank's tensor along a new first axis. Only this rank's own carries a gradient."""
    parts = [tensor] * ranks.world_size()
    if len(parts) > 1:
        parts = [tensor.new_empty(tensor.shape) for _ in parts]
        dist.all_gather(parts, tensor.detach().contiguous())
        parts[ranks.rank()] = tensor
    return torch.stack(parts)


@dataclass(frozen=True)
class GlobalBatch:
    """The ranks' batches end to end. They may differ in size."""

    sizes: list[int]

    @classmethod
    def of(cls, local: Tensor, equal_batches: bool = False) -> "GlobalBatch":
        """Learns the ranks' batch sizes. Unless those are known to be equal, the hosts have to wait for each other."""
        return cls([len(local)] * ranks.world_size() if equal_batches else ranks.gather_counts(len(local)))

    def gather(self, local: Tensor, gain: float = 1.0) -> Tensor:
        """Returns all ranks' rows. A row's gradient is the sum of what the ranks give it, times `gain`."""
        return local if len(self.sizes) == 1 else _Gather.apply(local, self.sizes, gain)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, sizes: list[int], gain: float) -> Tensor:
        start = sum(sizes[: ranks.rank()])
        ctx.own, ctx.gain = slice(start, start + len(local)), gain
        padded = local.new_zeros(max(sizes), *local.shape[1:])
        padded[: len(local)] = local
        return torch.cat([part[:size] for part, size in zip(stacked(padded), sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return summed(gradient.clone(memory_format=torch.contiguous_format))[ctx.own] * ctx.gain, None, None
