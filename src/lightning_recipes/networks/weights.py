"""`init_from`: weights from our files and from other people's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated
from lightning_recipes.base.paths import utf8_name
from lightning_recipes.networks.checkpoints import Description, as_checkpoint, checkpoint_file, is_ours, read_torch_file
from lightning_recipes.networks.checksums import verify_safetensors
from lightning_recipes.networks.heads import HUB_WEIGHT_FILES, ClassNames, names_of_file
from lightning_recipes.networks.hub import in_loaded_names
from lightning_recipes.networks.layers import is_named, layers_of, load_tensors
from lightning_recipes.networks.positions import fit_positions

# Where training scripts keep the state dict inside their checkpoint.
_AVERAGED = ("state_dict_ema", "model_ema", "ema_state_dict", "params_ema", "ema")
_RAW = ("state_dict", "model_state_dict", "model", "params", "state_dict_backbone")
_WRAPPERS = (*_AVERAGED, *_RAW)
# What DDP and torch.compile put before each key, and what a TaskModule does under the user's own Trainer.
_PREFIXES = ("module.", "_orig_mod.", "network.")


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: dict[str, Tensor]
    description: Description | None = None
    """Only our own checkpoints have one."""
    classes: ClassNames | None = None
    """What another kind of file calls its outputs."""


def read_weights(path: Path) -> Weights:
    path = next(filter(Path.is_file, (path / name for name in HUB_WEIGHT_FILES)), None) or checkpoint_file(path)
    if path.suffix == ".safetensors":
        if path.is_file():
            verify_safetensors(path)
        try:
            with utf8_name(path) as name, safetensors.safe_open(name, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
                return Weights(path, tensors, classes=names_of_file(path, file.metadata() or {}))
        except (safetensors.SafetensorError, OSError) as error:
            raise RecipeError(f"{path} is missing, cut off or damaged: {first_line(error)}") from None
    content = read_torch_file(path)
    if is_ours(content):
        checkpoint = as_checkpoint(path, content)
        return Weights(path, checkpoint.weights, checkpoint.description)
    if isinstance(content, Mapping):
        content = _unwrapped(content, path)
    if not _is_state_dict(content):
        raise RecipeError(f"{path} holds no state dict, bare or under one of {', '.join(_WRAPPERS)}.")
    return Weights(path, dict(content), classes=names_of_file(path, {}))


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(item, Tensor) for item in value.values())


def _unwrapped(content: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    raw, averaged = (next((k for k in keys if _is_state_dict(content.get(k))), None) for keys in (_RAW, _AVERAGED))
    if averaged is None:
        return content[raw] if raw else content
    if raw:
        say(f"Note     {path.name} has raw and averaged weights. The average, {averaged}, is used.")
    # torch's AveragedModel keeps its count among the weights.
    return {key: value for key, value in content[averaged].items() if key != "n_averaged"}


def renamed(weights: Weights, prefixes: Mapping[str, str]) -> Weights:
    """`init_rename`. Of the prefixes that a key has, the longest counts."""

    def under(key: str, prefix: str) -> bool:
        return not prefix or f"{key}.".startswith(f"{prefix}.")

    def new_key(key: str) -> str:
        old = max((prefix for prefix in names if under(key, prefix)), key=len, default=None)
        return key if old is None else ".".join(filter(None, (names[old], key[len(old) :].lstrip("."))))

    names = {old.rstrip("."): new.rstrip(".") for old, new in prefixes.items()}
    for prefix in (prefix for prefix in names if not any(under(key, prefix) for key in weights.tensors)):
        raise RecipeError(
            f"init_rename: no key of {weights.path} starts with {prefix}. "
            f"It has {format_truncated(list(weights.tensors))}."
        )
    tensors = {new_key(key): value for key, value in weights.tensors.items()}
    if len(tensors) < len(weights.tensors):
        raise RecipeError(f"init_rename gives several keys of {weights.path} the same name.")
    return replace(weights, tensors=tensors)


def _under_own_keys(tensors: Mapping[str, Tensor], known: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without as much of a prefix that all keys share as makes most of them the network's."""
    options = [dict(tensors)]
    while len({key.partition(".")[0] for key in options[-1]}) == 1 and all("." in key for key in options[-1]):
        options.append({key.partition(".")[2]: value for key, value in options[-1].items()})
    named = ({_own_key(key, known): value for key, value in option.items()} for option in options)
    return max(named, key=lambda option: len(option.keys() & known.keys()))


def _renaming(spare: Mapping[str, Tensor], lacking: Mapping[str, Tensor]) -> dict[str, str]:
    """The prefixes that would turn the file's spare keys into the lacking ones, if their shapes agree in order."""
    old, new = ([key for key in keys if not key.endswith("num_batches_tracked")] for keys in (spare, lacking))
    if [spare[key].shape for key in old] != [lacking[key].shape for key in new]:
        return {}
    prefixes = {}
    for first, second in zip(old, new, strict=True):
        theirs, ours = first.split("."), second.split(".")
        while len(theirs) > 1 and ours and theirs[-1] == ours[-1]:
            del theirs[-1], ours[-1]
        prefixes[".".join(theirs)] = ".".join(ours)
    return prefixes


def _own_key(key: str, known: Mapping[str, Tensor]) -> str:
    """The key without wrappers. Classic scripts also wrap inner parts: `features.module.0.weight`."""
    while key not in known and key.startswith(_PREFIXES):
        key = key.partition(".")[2]
    return key if key in known else key.replace(".module.", ".")


def under_network_keys(network: nn.Module, weights: Weights) -> dict[str, Tensor]:
    """The file's tensors without wrappers' prefixes, and under the names that the network's library gives them."""
    given = _under_own_keys(weights.tensors, network.state_dict())
    return given if weights.description else in_loaded_names(network, given)


def load_weights(network: nn.Module, weights: Weights, exclude: Sequence[str] = ()) -> None:
    """Load strictly, but for the keys that `exclude` names, and list those."""
    wanted, given = network.state_dict(), under_network_keys(network, weights)
    given |= fit_positions(network, given, weights.description.spec.size if weights.description else None)
    keys = list({**wanted, **given})
    for pattern in exclude:
        if not any(is_named(key, [pattern]) for key in keys):
            raise RecipeError(f"init_exclude: {pattern} matches no key of the network or of {weights.path}.")
    left = [key for key in keys if is_named(key, exclude)]
    kept = [key for key in keys if key not in left]
    problems = {
        # Files from before torch 0.4.1 have no batch counters.
        "Not in the file": [k for k in kept if k not in given and not k.endswith("num_batches_tracked")],
        "Not in the network": [k for k in kept if k not in wanted],
        "Of another shape": [
            f"{k} (file {list(given[k].shape)}, network {list(wanted[k].shape)})"
            for k in kept
            if k in given and k in wanted and given[k].shape != wanted[k].shape
        ],
    }
    if any(problems.values()):
        layers = layers_of(k.split()[0] for ks in problems.values() for k in ks)
        fix = (
            f"To leave these out, add init_exclude=[{','.join([*exclude, *layers])}]."
            if len(layers) <= 5
            else "Check model.name and model.args, or name the layers to leave out in init_exclude."
        )
        spare = {
            key: value
            for key, value in weights.tensors.items()
            if any(value is given[k] for k in problems["Not in the network"])
        }
        prefixes = _renaming(spare, {key: wanted[key] for key in problems["Not in the file"]})
        if 0 < len(prefixes) <= 12:
            pairs = ",".join(f'{old}:"{new}"' if not new else f"{old}:{new}" for old, new in prefixes.items())
            fix = f"The shapes agree, so try 'init_rename={{{pairs}}}'. {fix}"
        saved = weights.description.config if weights.description else {}
        if len(layers) > 5 and (name := saved.get("model", {}).get("name")):
            fix = f"That run has model.name={name}. {fix}"
        found = " ".join(f"{kind}: {format_truncated(names)}." for kind, names in problems.items() if names)
        raise RecipeError(f"The weights in {weights.path} do not fit the network. {found} {fix}")
    load_tensors(network, {key: given[key] for key in kept if key in given})
    if left:
        say(f"Left out of {weights.path.name}: {format_truncated(left, 40)}")


def with_new_rows(weights: Weights, network: nn.Module, old: int) -> Weights:
    """A head for `old` classes, followed by the network's own rows for any more."""
    tensors = dict(weights.tensors)
    for key, wanted in network.state_dict().items():
        given = tensors.get(key)
        if given is not None and given.shape == (old, *wanted.shape[1:]) and wanted.ndim and len(wanted) > old:
            tensors[key] = torch.cat([given, wanted[old:]])
    return replace(weights, tensors=tensors)
