"""Quantises a float network with no training: it fits the scales, then takes ranges and biases from images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_recipes.base.console import progress, say
from lightning_recipes.base.precision import full_precision
from lightning_recipes.int8 import arithmetic
from lightning_recipes.int8.layers import NORM, Range, layers_of_type, rounds_activations, stored_copy, weighted_layers

# A histogram of magnitudes has a bin for each positive bfloat16, so it needs no range in advance.
_BINS = 0x7F80


@torch.no_grad()
def fitted(network: nn.Module, limits: arithmetic.Limits = arithmetic.block_limits) -> nn.Module:
    """Returns a stored copy whose integers keep to the limits, with the scales at which that costs the least."""
    integers, scales = [], []
    for layer in weighted_layers(network):
        scales.append(arithmetic.fit_scale(layer.weight, limits))
        integers.append(arithmetic.constrain(arithmetic.quantize(layer.weight, scales[-1]), limits))
    return stored_copy(network, integers, scales)


def calibrate(network: nn.Module, original: nn.Module, normalize: nn.Module, batches: Sequence[Tensor]) -> None:
    """Sets a stored network's ranges, unless it has them, and correct its biases. With no images, nothing changes."""
    if not batches:
        return
    shown = partial(progress, batches, unit="batch", leave=False, delay=2)
    with full_precision(batches[0].device):
        if not rounds_activations(network):
            measure_ranges(network, normalize, shown(desc="Calibrating"))
        correct_biases(network, original, normalize, shown(desc="Correcting"))
    say(f"Calibrated on {sum(map(len, batches)):,} training images")


@torch.no_grad()
def measure_ranges(network: nn.Module, normalize: nn.Module, batches: Iterable[Tensor]) -> None:
    """Sets the ranges of a stored network whose activations are still float."""
    counts: dict[Range, Tensor] = {}

    def watch(part: Range, values: Tensor, _: Tensor) -> None:
        part.peak.copy_(torch.maximum(part.peak, arithmetic.peak(values)))
        if part.rounds:
            counts[part] = counts.get(part, 0) + _histogram(values)

    ranges = layers_of_type(network, Range)
    with _watching(ranges, watch):
        for images in batches:
            network(normalize(images))
    for part in ranges:
        part.limit = (best_limit(counts[part], part.peak) if part in counts else part.peak).to(part.peak, copy=True)
        part.peak.zero_()


@torch.no_grad()
def correct_biases(network: nn.Module, original: nn.Module, normalize: nn.Module, batches: Iterable[Tensor]) -> None:
    """Takes out the mean error that rounding adds to each channel (Nagel et al., "Data-Free Quantization").

    Each layer is compared with its original on the original's input. The correction goes into the layer's bias,
    or else into the batch norm that takes its output.
    """
    twins: dict[nn.Module, Any] = {layer: network.get_submodule(name) for name, layer in original.named_modules()}
    errors: dict[Any, list[tuple[Tensor, int]]] = defaultdict(list)
    norms: dict[Any, Any] = {}
    latest: list[Any] = [None, None]

    def compare(layer: nn.Module, values: Tensor, output: Tensor) -> None:
        twin = twins[layer]
        # The layer is linear, so its mean output is its output for the mean input.
        error = twin.unrounded(twin.input(values).mean(0, keepdim=True)) - output.mean(0, keepdim=True)
        channels = error if isinstance(layer, nn.Linear) else error.movedim(1, -1)
        errors[twin].append((channels.flatten(0, -2).mean(0) * len(values), len(values)))
        latest[:] = twin, output

    def pair(norm: nn.Module, values: Tensor, _: Tensor) -> None:
        if values is latest[1] and norm.running_mean is not None:
            norms[latest[0]] = twins[norm]

    with _watching(weighted_layers(original), compare), _watching(layers_of_type(original, NORM), pair):
        for images in batches:
            original(normalize(images))
    for layer, found in errors.items():
        error = sum(total for total, _ in found) / sum(count for _, count in found)
        # New tensors, since the old ones are the original's too.
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias - error)
        elif layer in norms:
            norms[layer].running_mean = norms[layer].running_mean + error


@contextmanager
def _watching(layers: Iterable[nn.Module], watch: Callable[[Any, Tensor, Tensor], None]) -> Iterator[None]:
    """Shows `watch` each layer with its input and its output."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(lambda part, inputs, output: watch(part, inputs[0], output))
            )
        yield


def _histogram(values: Tensor) -> Tensor:
    bins = values.abs().to(torch.bfloat16).view(torch.int16)
    # The order does not matter, so the memory is read as it lies.
    return torch.bincount(bins.as_strided([bins.numel()], [1]), minlength=_BINS)[:_BINS].cpu()


def best_limit(counts: Tensor, peak: Tensor) -> Tensor:
    """Returns the limit with the least squared error: a lower one rounds more finely and clips more."""
    used = counts.nonzero()[:, 0]
    values, weights = used.to(torch.int16).view(torch.bfloat16).double(), counts[used].double()
    limits = peak.cpu().double() * torch.linspace(1, 0.1, 91, dtype=torch.float64)[:, None]
    rounding = torch.minimum(values.square(), (limits / arithmetic.LARGEST).square() / 12)
    errors = torch.where(values > limits, (values - limits).square(), rounding) @ weights
    return limits[errors.argmin(), 0]
