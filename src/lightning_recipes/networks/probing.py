"""What a trial forward pass tells about a network."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.networks.preprocessing import Normalize
from lightning_recipes.schema.spec import InputSpec


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Sets eval mode without gradients, and then gives each layer back the mode that it had."""
    modes = [(layer, layer.training) for layer in network.modules()]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def _example(network: nn.Module, spec: InputSpec) -> Tensor:
    device = next((parameter.device for parameter in network.parameters()), "cpu")
    return spec.example().to(device, torch.float32)


def choose_memory_format(network: nn.Module, spec: InputSpec) -> Normalize:
    """Put the network in channels-last if it runs that way, and return the normalisation that suits it."""
    normalize, example = Normalize(spec), _example(network, spec)
    # A network that calls `view` on a feature map works in the default layout only.
    layouts = [torch.channels_last, torch.contiguous_format]
    if torch.backends.mps.is_available():  # On Apple's GPUs, channels-last gives batch norm wrong gradients.
        layouts.remove(torch.channels_last)
    for layout in layouts:
        try:
            network.to(memory_format=layout)
            with evaluating(network):
                network(example.contiguous(memory_format=layout))
        except (RuntimeError, AssertionError, ValueError) as error:
            failure = error
        else:
            normalize.memory_format = layout
            return normalize.to(example.device)
    shape = "×".join(map(str, example.shape[1:]))
    keys = "data.image_size" if spec.size else "data.channels"  # An upscaler has no image size.
    raise RecipeError(
        f"The network cannot take images of {shape}: {first_line(failure)}. Check {keys} and model.args."
    ) from failure


def output_of(network: nn.Module, spec: InputSpec) -> Any:
    """Returns the network's output for one black image, in eval mode."""
    with evaluating(network):
        return network(_example(network, spec))


def freeze_unused(network: nn.Module, spec: InputSpec) -> None:
    """Freezes the parameters that the output does not depend on, since DDP waits for a gradient of each."""
    with evaluating(network), torch.inference_mode(False), torch.enable_grad():
        pending, seen = [network(_example(network, spec)).grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    used = {node.variable for node in seen if hasattr(node, "variable")}
    for parameter in network.parameters():
        parameter.requires_grad_(parameter in used)


def count_flops(network: nn.Module, spec: InputSpec) -> int:
    """Counts the operations of one image's forward pass. A multiply-add counts as two."""
    from torch.utils.flop_counter import FlopCounterMode  # Slow to import.

    # The counter's module tracker cannot follow parameters that want gradients while gradients are off.
    with evaluating(network), torch.enable_grad(), FlopCounterMode(display=False) as counter:
        network(_example(network, spec))
    return counter.get_total_flops()
