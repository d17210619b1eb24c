"""Symmetric 8-bit arithmetic on plain tensors, and the constraint that frees seven bits of each block.

A weight tensor has its output channels first, and one scale for each. A block is eight weights that follow one
another in the tensor's logical order, which does not depend on its memory format.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BLOCK = 8
LARGEST = 127
SMALL = (-64, 63)
"""The integers whose two highest bits are equal, so that one of the two is free."""

Limits = Callable[[Tensor], tuple[Tensor, Tensor]]
"""A function from weights to the lowest and highest integer that each may become."""

_SMALLEST_SCALE = 1e-12
# A power of two so small that rounding to its multiples leaves a float as it is.
_NO_ROUNDING = 2.0**-60


def peak(values: Tensor) -> Tensor:
    """Returns the largest magnitude, without a copy of the values."""
    return torch.maximum(values.amax(), -values.amin())


def by_channel(scale: Tensor, weight: Tensor) -> Tensor:
    return scale.view(-1, *[1] * (weight.ndim - 1))


def max_scale(weight: Tensor, per_channel: bool = False) -> Tensor:
    """Returns max|w|/127, of each channel or of the whole tensor."""
    largest = weight.abs().amax(tuple(range(1, weight.ndim))) if per_channel else peak(weight).expand(len(weight))
    return (largest / LARGEST).clamp_min(_SMALLEST_SCALE)


def _steps(weight: Tensor, scale: Tensor) -> Tensor:
    return (weight / by_channel(scale, weight)).round_().clamp_(-LARGEST, LARGEST)


def quantize(weight: Tensor, scale: Tensor) -> Tensor:
    return _steps(weight.detach(), scale).to(torch.int8)


def dequantize(integers: Tensor, scale: Tensor) -> Tensor:
    return integers.to(scale.dtype).mul_(by_channel(scale, integers))


class _RoundWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, scale: Tensor) -> Tensor:
        return _steps(weight, scale).mul_(by_channel(scale, weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _RoundActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: Tensor, limit: Tensor) -> Tensor:
        clipped = values.clamp(-limit, limit)
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(clipped == values)
        return clipped.div_(scale).round_().mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


def round_weight(weight: Tensor, scale: Tensor) -> Tensor:
    """Returns what the weight's integers stand for. The gradient passes straight through."""
    return _RoundWeight.apply(weight, scale)


def round_activation(values: Tensor, limit: Tensor) -> Tensor:
    """Rounds to 255 levels in ±`limit`; a limit of 0 means none. The gradient passes where nothing is clipped."""
    known = limit > 0
    scale, limit = torch.where(known, limit / LARGEST, _NO_ROUNDING), torch.where(known, limit, math.inf)
    # Half precision cannot tell 255 levels apart after the division.
    return _RoundActivation.apply(values.to(limit.dtype), scale, limit)


def block_limits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the limits that keep the first seven weights of each block small. They broadcast against `weight`."""
    # Where each channel starts a block, one channel's limits serve them all.
    rows = weight if math.prod(weight.shape[1:]) % BLOCK else weight[:1]
    last = torch.arange(rows.numel(), device=weight.device).view(rows.shape) % BLOCK == BLOCK - 1
    low, high = (torch.where(last, free, small) for free, small in zip((-LARGEST, LARGEST), SMALL, strict=True))
    return torch.empty_like(rows).copy_(low), torch.empty_like(rows).copy_(high)


def full_limits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the whole range as limits, for weights that carry no check bits."""
    return weight.new_tensor(-LARGEST), weight.new_tensor(LARGEST)


def constrain(integers: Tensor, limits: Limits = block_limits) -> Tensor:
    return integers.clamp(*limits(integers))


def count_large(integers: Tensor) -> Tensor:
    """Returns how many of the weights break the constraint."""
    return (constrain(integers) != integers).sum()


def project(weight: Tensor, scale: Tensor) -> Tensor:
    """Returns the nearest float weights that lie within the constraint's limits."""
    low, high = block_limits(weight)
    return weight.clamp(low * by_channel(scale, weight), high * by_channel(scale, weight))


@torch.no_grad()
def throttle(weight: Tensor, scale: Tensor) -> Tensor:
    """Moves each float weight whose integer is large to the limit, in place. Returns the integers from before."""
    steps = _steps(weight, scale)
    allowed = constrain(steps)
    torch.where(allowed == steps, weight, allowed.mul_(by_channel(scale, weight)), out=weight)
    return steps.to(torch.int8)


@torch.no_grad()
def fit_scale(weight: Tensor, limits: Limits = block_limits) -> Tensor:
    """Returns each channel's scale with the least squared error, when its integers are clamped to the limits."""
    rows = weight.flatten(1)
    # Pieces that stay in the cache, and start on a block.
    count = BLOCK * max(1, 2**17 // (BLOCK * rows.shape[1]))
    return torch.cat([_fit_rows(piece, *limits(piece)) for piece in rows.split(count)])


def _fit_rows(rows: Tensor, low: Tensor, high: Tensor) -> Tensor:
    unclamped = torch.maximum(rows / low, rows / high).amax(1).clamp_min(_SMALLEST_SCALE)
    # A finer grid rounds better and clamps more. One a little coarser can fit a designed filter, such as (1, -2, 1).
    trials = unclamped * torch.arange(68, 31, -1, device=rows.device)[:, None] / 64
    errors = []
    for trial in trials:
        exact = rows / trial[:, None]
        errors.append(torch.linalg.vector_norm(exact.round().clamp_(low, high).sub_(exact), dim=1) * trial)
    return trials.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
