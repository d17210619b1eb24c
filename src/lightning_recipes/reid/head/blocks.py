"""The statistics that a softmax needs of one shard's logits, found a block of classes at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_recipes.base.parallel import blocks_in_parallel
from lightning_recipes.base.precision import is_mixed, without_autocast

_SMALLEST_NORM = 1e-12


def block_rows(device: torch.device, width: int) -> int:
    """Returns the rows in a block.

    On a CPU it should stay in the cache; on a GPU, dwarf the cost of a kernel's start.
    """
    return max(256, (2**19 if device.type == "cpu" else 2**25) // width)


def empty_rows(count: int, like: Tensor) -> Tensor:
    """Returns uninitialised rows.

    NumPy asks Linux for huge pages, which are far cheaper to touch for the first time.
    """
    if _suits_numpy(like) and count:
        return torch.from_numpy(np.empty((count, like.shape[1]), np.float32))
    return like.new_empty(count, like.shape[1])


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Copies out rows. NumPy copies a row at once, in two thirds of the time that torch takes over its elements."""
    if _suits_numpy(table):
        return torch.from_numpy(table.numpy(force=True).take(rows.numpy(), 0))
    return table.index_select(0, rows)


def put_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    if _suits_numpy(table):
        table.numpy(force=True)[rows.numpy()] = values.numpy(force=True)
    else:
        table.index_copy_(0, rows, values)


def _suits_numpy(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype == torch.float32


@dataclass(frozen=True)
class Blocks:
    """One pass over a shard. Logits are classes × samples, so that a block is a run of whole rows."""

    targets: Tensor
    """Each sample's class among those in use. It lies outside them where another rank has the class."""
    rows: Tensor | None
    """The shard's rows that are in use, ascending, or None for all."""
    size: int
    unit_rows: bool
    """It is true if rows are scaled to length 1."""
    with_total: bool
    accumulates: bool
    """It is true if a gradient may be added straight to `weight.grad`, which DDP's hooks would miss."""
    budget: float = 0
    """The most bytes of logits that are kept for the backward pass. If there are more, it computes them again."""

    def statistics(self, features: Tensor, weight: Tensor) -> Tensor:
        """Returns four rows with a value per sample. Only the first is constant to autograd.

        They are `peak`, the largest logit of another class; `mass`, the sum of exp(logit − peak) over those
        classes; the logit of the sample's own class, or 0 where it is not here; and the sum of all logits.
        """
        dtype = torch.get_autocast_dtype(features.device.type) if is_mixed(features.device) else weight.dtype
        size = self.count(weight) * len(features) * weight.itemsize
        keeps = size <= self.budget and torch.is_grad_enabled()
        with without_autocast(features.device):
            return _Statistics.apply(features, weight, self, dtype, keeps)

    def count(self, weight: Tensor) -> int:
        return len(weight if self.rows is None else self.rows)

    def starts(self, weight: Tensor) -> range:
        return range(0, self.count(weight), self.size)

    def at(self, weight: Tensor, start: int) -> "_Block":
        span = slice(start, min(start + self.size, self.count(weight)))
        vectors = weight[span] if self.rows is None else take_rows(weight, self.rows[span])
        inverse_norms = None
        if self.unit_rows:
            inverse_norms = vectors.norm(dim=1, keepdim=True).clamp_min_(_SMALLEST_NORM).reciprocal_()
            vectors = vectors * inverse_norms if self.rows is None else vectors.mul_(inverse_norms)
        offsets = self.targets[None] - start
        places = offsets.clamp(0, len(vectors) - 1)
        return _Block(span, vectors, inverse_norms, places, places == offsets)


@dataclass(frozen=True)
class _Block:
    span: slice
    vectors: Tensor
    inverse_norms: Tensor | None
    places: Tensor
    """The row of each sample's class, where `has_target`. A mask would make the host wait for its size."""
    has_target: Tensor

    def logits(self, features: Tensor) -> Tensor:
        """Returns the logits of D×N features, in whose precision the product is taken."""
        return (self.vectors.to(features.dtype) @ features).to(self.vectors.dtype)

    def hide_targets(self, logits: Tensor) -> Tensor:
        """Sets the logits of the samples' own classes to −inf, and returns what they were."""
        found = logits.gather(0, self.places)
        logits.scatter_(0, self.places, found.masked_fill(self.has_target, -math.inf))
        return found.where(self.has_target, 0)[0]


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, blocks: Blocks, dtype: torch.dtype, keeps: bool) -> Tensor:
        # Logits are counted in bits here, since exp2 takes half the time of exp.
        in_bits = (features / math.log(2)).to(dtype).T.contiguous()
        # By each block's start: 2 to the power of its logits less a peak, and that peak.
        kept: dict[int, tuple[Tensor, Tensor]] = {}
        # Sampled rows are slow to collect, and no larger than their gradient.
        sampled: dict[int, _Block] = {}

        def statistics(starts: range) -> Tensor:
            # Finite, so that a shard with no other class gives a mass of 0 and not NaN.
            peak = weight.new_full((len(features),), torch.finfo(weight.dtype).min)
            mass, target, total = weight.new_zeros(3, len(features))
            for block in (blocks.at(weight, start) for start in starts):
                logits = block.logits(in_bits)
                if blocks.with_total:
                    total += logits.sum(0)
                target += block.hide_targets(logits)
                earlier, peak = peak, torch.maximum(peak, logits.amax(0))
                powers = logits.sub_(peak).exp2_()
                mass = torch.addcmul(powers.sum(0), mass, (earlier - peak).exp2_())
                if keeps:
                    kept[block.span.start] = powers, peak
                if keeps and blocks.rows is not None:
                    sampled[block.span.start] = block
            return torch.stack([peak, mass, target, total])

        peaks, masses, targets, totals = torch.stack(
            blocks_in_parallel(statistics, blocks.starts(weight), weight.device), 1
        )
        peak = peaks.amax(0)
        mass = (masses * (peaks - peak).exp2_()).sum(0)
        ctx.save_for_backward(features.to(dtype), in_bits, weight, peak)
        ctx.blocks, ctx.kept, ctx.sampled = blocks, kept, sampled
        return torch.stack([peak * math.log(2), mass, targets.sum(0) * math.log(2), totals.sum(0) * math.log(2)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        (features, in_bits, weight, peak), blocks, kept = ctx.saved_tensors, ctx.blocks, ctx.kept
        _, by_mass, by_target, by_total = gradient
        by_weight = _WeightGradient(weight, blocks) if ctx.needs_input_grad[1] else None

        def through_mass(block: _Block) -> Tensor:
            if block.span.start in kept:  # It is used up, so a second backward pass computes it again.
                powers, peak_then = kept.pop(block.span.start)
                return powers.mul_(by_mass * (peak_then - peak).exp2_())
            logits = block.logits(in_bits)
            block.hide_targets(logits)
            return logits.sub_(peak).exp2_().mul_(by_mass)

        def gradients(starts: range) -> Tensor:
            by_features = weight.new_zeros(features.shape)
            for block in (ctx.sampled.pop(start, None) or blocks.at(weight, start) for start in starts):
                by_logits = through_mass(block)
                if blocks.with_total:
                    by_logits += by_total
                by_logits.scatter_add_(0, block.places, by_target.where(block.has_target, 0))
                by_logits = by_logits.to(features.dtype)
                by_features += by_logits.T @ block.vectors.to(features.dtype)
                if by_weight:
                    by_weight.add(block, (by_logits @ features).to(weight.dtype))
            return by_features

        with without_autocast(features.device):
            by_features = torch.stack(blocks_in_parallel(gradients, blocks.starts(weight), weight.device)).sum(0)
        return by_features, by_weight.finish() if by_weight else None, None, None, None


class _WeightGradient:
    """Collects the blocks' gradients without ever holding a second tensor of the weight's size."""

    def __init__(self, weight: Tensor, blocks: Blocks) -> None:
        self.weight, self.rows = weight, blocks.rows
        self.in_place = blocks.accumulates and self.rows is None and weight.is_leaf and weight.grad is not None
        self.values: Any = weight.grad if self.in_place else empty_rows(blocks.count(weight), weight)

    def add(self, block: _Block, gradient: Tensor) -> None:
        target, factor = self.values[block.span], block.inverse_norms
        if factor is None:
            factor = gradient.new_ones(())
        else:  # A row's length has no effect, so its gradient has no part along it.
            gradient.addcmul_(block.vectors, torch.linalg.vecdot(gradient, block.vectors)[:, None], value=-1)
        if self.in_place:
            target.addcmul_(gradient, factor)
        else:
            torch.mul(gradient, factor, out=target)

    def finish(self) -> Tensor | None:
        """Returns what autograd still has to add to `weight.grad`."""
        if self.rows is None:
            return None if self.in_place else self.values
        # Autograd would drop the mark that the rows are distinct, and finding that out again waits for a GPU.
        weight, marks = self.weight, {"is_coalesced": True, "check_invariants": False}
        sparse = torch.sparse_coo_tensor(self.rows[None], self.values, weight.shape, **marks)  # type: ignore[arg-type]
        weight.grad = sparse if weight.grad is None else weight.grad + sparse
        return None
