"""Turns a network's convolutions and linear layers into 8-bit ones: simulated for training, or stored.

A layer keeps its own class beneath ours, so whatever its `forward` does with `self.weight` still happens.
"""

import copy
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.int8 import arithmetic

MARKS = "lightning_recipes"
"""The ONNX domain of the marks that an export leaves for `qdq.py`."""

NORM = internals.BatchNorm
_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)

M = TypeVar("M", bound=nn.Module)


def _mark(name: str, like: Tensor, *inputs: Tensor) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{MARKS}::{name}", (like, *inputs), dtype=torch.float32, shape=like.shape, version=1
    )


class Range(nn.Module):
    """The span of an activation. A `limit` of 0 is one that was never measured, and leaves it float."""

    limit: Tensor
    peak: Tensor

    def __init__(self, rounds: bool, device: torch.device) -> None:
        """A layer's input is rounded. Its output is only measured, for a runtime that hands integers on."""
        super().__init__()
        self.rounds = rounds
        self.register_buffer("limit", torch.zeros((), device=device))
        self.register_buffer("peak", torch.zeros((), device=device), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return _mark("Round" if self.rounds else "Span", values, self.limit)
        if self.training:
            self.peak.copy_(torch.maximum(self.peak, arithmetic.peak(values.detach())))
        return arithmetic.round_activation(values, self.limit) if self.rounds else values


class Measured(nn.Module):
    """A layer whose output has a range. Batch norms are such, since a runtime folds them into a convolution."""

    output: Range
    enabled = True
    """While it is false, the layer computes in float."""

    def forward(self, values: Tensor) -> Tensor:
        values = super().forward(values)
        return self.output(values) if self.enabled else values

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()


class Int8Layer(Measured):
    input: Range
    scale: Tensor
    """One for each output channel. They are all equal where the scale is the tensor's."""

    def forward(self, values: Tensor) -> Tensor:
        return self.unrounded(self.input(values) if self.enabled else values)

    def unrounded(self, values: Tensor) -> Tensor:
        """Returns the output for an input that is taken as it is."""
        return super().forward(values)


class Simulated(Int8Layer):
    """Trains float master weights through their rounding."""

    master: nn.Parameter

    @property
    def weight(self) -> Tensor:
        return arithmetic.round_weight(self.master, self.scale) if self.enabled else self.master


class Stored(Int8Layer):
    """Holds the real integers."""

    integers: Tensor
    trainable: bool

    @property
    def weight(self) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return _mark("Weight", self.integers, self.scale)
        return arithmetic.dequantize(self.integers, self.scale)


@cache
def _mixed(ours: type, theirs: type) -> Any:
    return type(f"{ours.__name__}{theirs.__name__}", (ours, theirs), {})


def _blank(ours: type, theirs: type) -> nn.Module:
    return object.__new__(_mixed(ours, theirs))


def _become(layer: nn.Module, ours: type, device: torch.device) -> None:
    layer.__class__ = _mixed(ours, type(layer).__bases__[1] if isinstance(layer, Measured) else type(layer))
    for name in ("input", "output") if isinstance(layer, Int8Layer) else ("output",):
        if not hasattr(layer, name):
            layer.add_module(name, Range(name == "input", device).train(layer.training))


def layers_of_type(network: nn.Module, kind: type[M]) -> list[M]:
    return [part for part in network.modules() if isinstance(part, kind)]


def weighted_layers(network: nn.Module) -> list[Any]:
    """Returns the convolutions and linear layers. A network that keeps matrices anywhere else is refused."""
    found = [layer for layer in network.modules() if isinstance(layer, _WEIGHTED)]
    own = {tensor for layer in found for name, tensor in layer.named_parameters() if name in ("weight", "master")}
    others = [name for name, tensor in network.named_parameters() if tensor.squeeze().ndim > 1 and tensor not in own]
    if others or not found:
        what = f"has other weights too: {format_truncated(others, 3)}" if others else "has none"
        raise RecipeError(
            f"Int8 needs a network made of convolutions and linear layers, and this one {what}. Choose another, "
            "such as a ResNet."
        )
    return found


def measure_norms(network: nn.Module) -> None:
    device = next(network.buffers()).device
    for norm in layers_of_type(network, NORM):
        _become(norm, Measured, device)


def simulate(network: nn.Module) -> None:
    """Makes a float or a stored network trainable in int8, in place. A stored one keeps its scales and ranges."""
    for layer in weighted_layers(network):
        if isinstance(layer, Simulated):
            continue
        if isinstance(layer, Stored):
            master = nn.Parameter(layer.weight, layer.trainable)
            del layer.integers
        else:
            master = layer.weight
            del layer.weight
            layer.register_buffer("scale", arithmetic.max_scale(master.detach()))
        _become(layer, Simulated, master.device)
        layer.register_parameter("master", master)
    measure_norms(network)


def is_stored(network: nn.Module) -> bool:
    return bool(layers_of_type(network, Stored))


def rounds_activations(network: nn.Module) -> bool:
    return any(layer.input.limit > 0 for layer in layers_of_type(network, Int8Layer))


def set_enabled(network: nn.Module, enabled: bool) -> None:
    for layer in layers_of_type(network, Measured):
        layer.enabled = enabled


def stored_copy(
    network: nn.Module, integers: Sequence[Tensor] | None = None, scales: Sequence[Tensor] | None = None
) -> nn.Module:
    """Returns the network with real integers, in eval mode. It shares all its other tensors with the original.

    `integers` and `scales` hold a tensor for each weighted layer. By default they are the network's own.
    """
    shared: dict[int, Any] = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    twin = copy.deepcopy(network, shared)
    simulate(twin)
    for position, layer in enumerate(weighted_layers(twin)):
        master = layer.master
        del layer.master
        layer.trainable = master.requires_grad
        if scales is not None:
            layer.scale = scales[position]
        layer.register_buffer("integers", integers[position] if integers else arithmetic.quantize(master, layer.scale))
        _become(layer, Stored, master.device)
    set_enabled(twin, True)
    return twin.eval()


@torch.no_grad()
def update_ranges(ranges: Iterable[Range], momentum: float) -> None:
    """Moves each limit towards the peak that any rank has seen since the last call, or starts it there."""
    limits, peaks = zip(*((part.limit, part.peak) for part in ranges), strict=True)
    old, seen = torch.stack(limits), torch.stack(peaks).nan_to_num(0, 0)
    if ranks.world_size() > 1:
        dist.all_reduce(seen, dist.ReduceOp.MAX)
    new = torch.where(old > 0, old.lerp(seen, 1 - momentum), seen)
    # A layer that did not run, or overflowed, keeps its limit.
    internals.copy_each_(list(limits), list(torch.where(seen > 0, new, old).unbind()))
    internals.zero_each_(list(peaks))
