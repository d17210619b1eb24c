"""The split of the classes over the ranks, and the head's files, which any number of ranks can write and read.

`torch.distributed.checkpoint` would do, but its index is a pickle, and opening a checkpoint must run no code.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer

from lightning_recipes.base import ranks
from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import RecipeError, first_line, refuse_newer
from lightning_recipes.base.paths import utf8_name
from lightning_recipes.networks.checkpoints import CHECKSUM_KEY, checksum, verify_safetensors
from lightning_recipes.reid.head.rowwise import group_of

FORMAT_VERSION = 1
# Of each tensor in a file. It bounds the memory that saving and loading add.
_FILE_ELEMENTS = 2**24
_FILE_NAME = re.compile(r"rows-(\d+)-(\d+)\.safetensors")
_STATE = "optimizer."


def shares(count: int, parts: int) -> list[range]:
    """Returns consecutive runs whose lengths differ by at most one."""
    size, longer = divmod(count, parts)
    return [range(*ends) for ends in pairwise(part * size + min(part, longer) for part in range(parts + 1))]


def own_share(count: int) -> range:
    return shares(count, ranks.world_size())[ranks.rank()]


def copy_overlap(source: Any, given: range, target: Tensor, wanted: range) -> None:
    """Copies the classes that both have. `source` holds the rows of `given`, and `target` those of `wanted`."""
    start, stop = max(given.start, wanted.start), min(given.stop, wanted.stop)
    if start < stop:
        target[start - wanted.start : stop - wanted.start] = source[start - given.start : stop - given.start]


def save(folder: Path, weight: Tensor, held: range, num_classes: int, optimizer: Optimizer | None) -> None:
    """Saves `weight`, which has the rows of `held`. Each rank writes only its share, also of a replicated head."""
    if ranks.run_on_rank_zero(lambda: any(folder.glob("rows-*"))):
        raise RecipeError(f"{folder} holds a saved head already. Save to a new folder, then remove the old one.")
    state = optimizer.state.get(weight, {}) if optimizer else {}
    tensors = {"weight": weight.detach()} | {_STATE + key: value for key, value in state.items() if value is not None}
    metadata = {"kind": "head", "format_version": str(FORMAT_VERSION), "num_classes": str(num_classes)}
    share, size = own_share(num_classes), max(1, _FILE_ELEMENTS // weight.shape[1])
    failure = None
    try:
        for start in share[::size]:
            stop = min(start + size, share.stop)
            span = slice(start - held.start, stop - held.start)
            with atomic_file(folder / f"rows-{start}-{stop}.safetensors") as draft:
                _write(
                    {key: (value[span] if value.ndim else value).cpu() for key, value in tensors.items()},
                    draft,
                    metadata,
                )
    except RecipeError as error:
        failure = error
    if failure := next(filter(None, ranks.gather(failure)), None):
        raise failure


def _write(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # What the umask allows. safetensors' own file is for its owner alone.
    try:
        save_file(tensors, path, metadata | {CHECKSUM_KEY: str(checksum(tensors))})
    except SafetensorError as error:
        raise OSError(first_line(error)) from error
    path.chmod(mode)


@torch.no_grad()
def load(folder: Path, weight: Tensor, held: range, num_classes: int, optimizer: Optimizer | None) -> None:
    files = _files(folder, num_classes, weight.shape[1])
    own = {given: path for given, path in files.items() if given.start < held.stop and held.start < given.stop}
    checked = list(own.values()) or [next(iter(files.values()))]
    for path in checked:
        verify_safetensors(path)
    targets = {"weight": weight}
    if optimizer:
        targets |= _restore_state(optimizer, weight, checked[0])
    for given, path in own.items():
        with _opened(path) as file:
            for key, target in targets.items():
                copy_overlap(file.get_slice(key), given, target, held)


def _restore_state(optimizer: Optimizer, weight: Tensor, path: Path) -> dict[str, Tensor]:
    """Reads the counters, which every file has, and returns the tensors that the rows' state goes into."""
    group, state, targets = group_of(optimizer, weight), optimizer.state[weight], {}
    with _opened(path) as file:
        for key in file.keys():  # noqa: SIM118
            if (name := key.removeprefix(_STATE)) == key:
                continue
            if file.get_slice(key).get_shape():
                targets[key] = state[name] = state[name] if name in state else torch.empty_like(weight)
            else:
                on_device = group.get("fused") or group.get("capturable")
                state[name] = file.get_tensor(key).to(weight.device if on_device else "cpu", copy=True)
    return targets


def _files(folder: Path, num_classes: int, features: int) -> dict[range, Path]:
    """Returns the files by their classes, once it is sure that they make up this head."""
    matches = filter(None, (_FILE_NAME.fullmatch(path.name) for path in folder.glob("rows-*")))
    named = sorted((int(match[1]), int(match[2]), folder / match[0]) for match in matches)
    if not named:
        raise RecipeError(f"{folder} holds no saved head.")
    with _opened(named[0][2]) as file:
        saved = int(file.metadata()["num_classes"]), file.get_slice("weight").get_shape()[1]
    if saved != (num_classes, features):
        raise RecipeError(
            f"{folder} holds a head of {saved[0]:,} classes × {saved[1]} features, and this one has "
            f"{num_classes:,} × {features}."
        )
    starts, stops, _ = zip(*named, strict=True)
    for reached, start in zip((0, *stops), (*starts, num_classes), strict=True):
        if reached != start:
            raise RecipeError(
                f"{folder} lacks the file that starts at row {reached:,}. Copy the whole folder; on several nodes "
                "it must lie on a shared file system."
            )
    return {range(start, stop): path for start, stop, path in named}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with utf8_name(path) as name, safe_open(name, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != "head":
                raise RecipeError(f"{path} is not part of a saved head.")
            refuse_newer(path, int(metadata["format_version"]), FORMAT_VERSION)
            yield file
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise RecipeError(f"{path} is cut off or damaged: {first_line(error)}") from None
