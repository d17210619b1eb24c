"""Choosing a network's layers by name and by depth."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError, format_truncated

_FROZEN = "frozen_statistics"


def is_named(key: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the key, or a layer that holds it."""
    return any(fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern.rstrip('.')}.*") for pattern in patterns)


def layers_of(keys: Iterable[str]) -> list[str]:
    """Lists the layers that hold these tensors, each once."""
    return list(dict.fromkeys(key.rsplit(".", 1)[0] for key in keys))


def load_tensors(network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Loads some of a network's tensors. They go inside its own state dict, whose version marks MNASNet requires."""
    state = network.state_dict()
    state.update(tensors)
    network.load_state_dict(state)


def freeze(network: nn.Module, layers: bool | Sequence[str]) -> None:
    """Applies `model.freeze`. True means the network's `frozen_body`, or else all but the last layer with weights."""
    if not layers:
        return
    if layers is True:
        layers = getattr(network, "frozen_body", True)
    keys = list(network.state_dict())
    if isinstance(layers, bool):
        last = [name for name, _ in network.named_parameters()][-1].rpartition(".")[0]
        frozen = {key for key in keys if key.rpartition(".")[0] != last}
    else:
        for pattern in (pattern for pattern in layers if not any(is_named(key, [pattern]) for key in keys)):
            parts = list(dict.fromkeys(".".join(key.split(".")[:-1][:2]) or key for key in keys))
            raise RecipeError(
                f"model.freeze: {pattern} matches no layer. The network has {format_truncated(parts, 12)}."
            )
        frozen = {key for key in keys if is_named(key, layers)}
    for name, parameter in network.named_parameters():
        if name in frozen:
            parameter.requires_grad_(False)
    # By name, since Lightning may replace the layers with synchronised ones.
    vars(network)[_FROZEN] = [key.removesuffix(".running_mean") for key in frozen if key.endswith(".running_mean")]


def hold_statistics(network: nn.Module) -> None:
    """Keep the batch norms that `freeze` named in eval mode."""
    for name in vars(network).get(_FROZEN, ()):
        network.get_submodule(name).training = False


def depths_below_output(network: nn.Module) -> dict[nn.Parameter, int]:
    """Counts the blocks above each parameter's own. A block is a numbered layer, such as `blocks.3`.

    Layers before the first block count as one, and so do those after the last. In a network with no numbered layer,
    each of the outermost layers is a block.
    """
    blocks = {name: _block_of(network, name) for name, _ in network.named_parameters()}
    if not any(blocks.values()):
        blocks = {name: ".".join(name.split(".")[: 1 + name.startswith("backbone.")]) for name in blocks}
    runs: list[tuple[str, list[nn.Parameter]]] = []
    for name, parameter in network.named_parameters():
        block = blocks[name]
        if not runs or runs[-1][0] != block:
            runs.append((block, []))
        runs[-1][1].append(parameter)
    return {parameter: depth for depth, (_, members) in enumerate(reversed(runs)) for parameter in members}


def _block_of(network: nn.Module, key: str) -> str:
    """Names the outermost numbered layer that holds a parameter: `blocks.3`, or a sequence's `encoder_layer_3`."""
    names, parent = key.split(".")[:-1], network
    for position, name in enumerate(names):
        if name.isdigit() or (name[-1].isdigit() and isinstance(parent, nn.Sequential)):
            return ".".join(names[: position + 1])
        parent = parent.get_submodule(name)
    return ""


def is_transformer(network: nn.Module) -> bool:
    layers = list(network.modules())
    attends = any("Attention" in type(layer).__name__ for layer in layers)
    return attends and any(isinstance(layer, nn.LayerNorm | nn.RMSNorm) for layer in layers)


def blocks_of(network: nn.Module) -> set[nn.Module]:
    """Returns the parts that stand in a row of their like and have layers of their own, such as residual blocks."""
    rows = (part for part in network.modules() if isinstance(part, nn.Sequential | nn.ModuleList))
    return {block for row in rows for block in row if any(True for _ in block.children())}
