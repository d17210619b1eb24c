"""Loading weights from our files and from other people's, as `init_from` does."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated
from lightning_recipes.base.paths import utf8_name
from lightning_recipes.networks.architecture import HUB_WEIGHT_FILES, ClassNames, names_of_file
from lightning_recipes.networks.checkpoints import (
    Description,
    as_checkpoint,
    checkpoint_file,
    has_description,
    read_torch_file,
    verify_safetensors,
)
from lightning_recipes.networks.hub import in_loaded_names
from lightning_recipes.networks.layers import is_named, layers_of, load_tensors
from lightning_recipes.schema.limits import SPARE_TENSORS, SPARE_VALUES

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
    if has_description(content):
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
    """Applies `init_rename`. The longest prefix that a key has counts."""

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
    """Strips the prefix that all keys share, as far as gives the most keys that the network knows."""
    options = [dict(tensors)]
    while len({key.partition(".")[0] for key in options[-1]}) == 1 and all("." in key for key in options[-1]):
        options.append({key.partition(".")[2]: value for key, value in options[-1].items()})
    named = ({_own_key(key, known): value for key, value in option.items()} for option in options)
    return max(named, key=lambda option: len(option.keys() & known.keys()))


def _renaming(spare: Mapping[str, Tensor], lacking: Mapping[str, Tensor]) -> dict[str, str]:
    """Finds the prefixes that turn the file's spare keys into the lacking ones, if their shapes agree in order."""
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
    """Strips wrappers from a key. Classic scripts also wrap inner parts: `features.module.0.weight`."""
    while key not in known and key.startswith(_PREFIXES):
        key = key.partition(".")[2]
    return key if key in known else key.replace(".module.", ".")


def under_network_keys(network: nn.Module, weights: Weights) -> dict[str, Tensor]:
    """Returns the tensors without wrappers' prefixes, and under the names that the network's library gives them."""
    given = _under_own_keys(weights.tensors, network.state_dict())
    return given if weights.description else in_loaded_names(network, given)


def load_weights(
    network: nn.Module, weights: Weights, exclude: Sequence[str] = (), optional: Sequence[str] = ()
) -> None:
    """Loads strictly, but for the keys that `exclude` names, and lists those.

    `optional` holds the prefixes of layers that stay as they are if the file has nothing of them.
    """
    wanted, given = network.state_dict(), under_network_keys(network, weights)
    absent = tuple(prefix for prefix in optional if not any(key.startswith(prefix) for key in given))
    given |= {key: value for key, value in wanted.items() if key.startswith(absent)}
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
    """Extends a head for `old` classes with the network's own rows for the further ones."""
    tensors = dict(weights.tensors)
    for key, wanted in network.state_dict().items():
        given = tensors.get(key)
        if given is not None and given.shape == (old, *wanted.shape[1:]) and wanted.ndim and len(wanted) > old:
            tensors[key] = torch.cat([given, wanted[old:]])
    return replace(weights, tensors=tensors)


def fit_positions(network: nn.Module, given: dict[str, Tensor], old_size: tuple[int, int] | None) -> dict[str, Tensor]:
    """Resamples position embeddings to the network's grid. Without `old_size`, the old grid is taken as square."""
    fitted = {}
    for key, wanted in network.named_parameters():
        owner, _, name = key.rpartition(".")
        old = given.get(key)
        if old is None or name not in ("pos_embed", "pos_embedding") or (old.shape == wanted.shape and not old_size):
            continue
        grid = _grid(network, owner)
        if not grid or not old.ndim == wanted.ndim == 3 or old.shape[2] != wanted.shape[2]:
            continue
        extra = wanted.shape[1] - math.prod(grid)
        patches = old.shape[1] - extra
        rows = round(math.sqrt(max(1, patches) * (old_size[0] / old_size[1] if old_size else 1)))
        if patches > 0 and patches % rows == 0 and (before := (rows, patches // rows)) != grid:
            from timm.layers import resample_abs_pos_embed

            fitted[key] = resample_abs_pos_embed(old, list(grid), list(before), num_prefix_tokens=extra)
            say(f"Note     {key} is resampled from {before[0]}×{before[1]} patches to {grid[0]}×{grid[1]}.")
    return fitted


def _grid(network: nn.Module, owner: str) -> tuple[int, int] | None:
    """Returns the rows and columns of patches, as timm or torchvision keeps them."""
    inner: Any = network.get_submodule(owner)
    outer: Any = network.get_submodule(owner.rpartition(".")[0])
    if size := getattr(getattr(inner, "patch_embed", None), "grid_size", None):
        return size[0], size[1]
    if hasattr(outer, "image_size") and hasattr(outer, "patch_size"):
        return (outer.image_size // outer.patch_size,) * 2
    return None


_BY_SHAPE = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full)


class _OverBudget(BaseException):
    """Not an Exception, which the code that builds a network may catch."""


class _Budget(TorchFunctionMode):
    """Counts the tensors that are made and their values, before each is allocated."""

    def __init__(self, tensors: int, values: float) -> None:
        super().__init__()
        self.tensors, self.values = tensors, values

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _BY_SHAPE:
            shape = kwargs.get("size", args[0] if args and isinstance(args[0], tuple | list) else args)
            self.tensors, self.values = self.tensors - 1, self.values - math.prod(shape)
        elif function is torch.linspace:
            self.values -= kwargs["steps"] if "steps" in kwargs else args[2]
        elif function is torch.arange and len(args) == 1:
            self.values -= args[0]
        if self.tensors < 0 or self.values < 0:
            raise _OverBudget
        return function(*args, **kwargs)


def build_for(weights: Mapping[str, Tensor], path: Path, build: Callable[[], nn.Module]) -> nn.Module:
    """Calls `build`, unless its network is far larger than the `weights` from `path` that are meant to fill it."""
    # Storage is counted, since a tensor with a stride of 0 has more values than the file holds.
    stored = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() // t.itemsize for t in weights.values()}
    held = min(sum(stored.values()), sum(tensor.numel() for tensor in weights.values()))
    tensors, values = SPARE_TENSORS + 4 * len(weights), SPARE_VALUES + 2 * held
    try:
        with _Budget(tensors, values):
            return build()
    except _OverBudget:
        pass
    # It may be cut from a larger one, as a ResNet's first stages are. The meta device gives shapes without memory.
    try:
        with torch.device("meta"), _Budget(tensors, math.inf):
            wanted = sum(tensor.numel() for tensor in build().state_dict().values())
        excess = f"{wanted:,} values" if wanted > values else None
    except _OverBudget:
        excess = f"more than {tensors:,} tensors"
    except (RecipeError, RuntimeError, TypeError) as error:
        excess = f"more than {values:,} values ({first_line(error)[:200]})"
    if excess:
        raise RecipeError(
            f"The weights in {path} do not fit the network that its config describes. That has {excess}, and the "
            f"file has {held:,} values in {len(weights):,} tensors."
        )
    return build()
