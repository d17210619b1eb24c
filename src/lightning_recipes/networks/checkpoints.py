"""The checkpoint format: a Lightning checkpoint that describes itself and is data, not code."""

import argparse
import pickle
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import Damaged, RecipeError, first_line, refuse_newer
from lightning_recipes.base.paths import utf8_name
from lightning_recipes.networks.checksums import verify_archive
from lightning_recipes.schema.limits import check_extent
from lightning_recipes.schema.spec import InputSpec

FORMAT_VERSION = 1
DESCRIPTION_KEY = "lightning_recipes"
TRAINER_LOG_MARK = "hparams.yaml"
"""The file by which the `log_dir` of the user's own Trainer is known."""


# Training scripts save their arguments and their best score beside the weights. These hold data and run nothing.
_SCALAR = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, np.dtype, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")),
    *(type(np.dtype(kind)) for kind in ("float64", "float32", "int64", "int32")),
]


class Description(BaseModel):
    """All that is needed to rebuild the network without its recipe or its data."""

    kind: str = "checkpoint"
    format_version: int = FORMAT_VERSION
    config: dict[str, Any]
    spec: InputSpec
    facts: dict[str, Any]
    step: int = 0
    metrics: dict[str, int | float] = {}
    """The scores of these very weights, where they were validated."""
    start: dict[str, int | float] = {}
    """The scores before the first step, where the run began with trained weights."""
    weights_prefix: str = "network."
    weights_variant: str | None = None
    """Which weights those are, where the run keeps several."""
    shards: str | None = None
    """The folder beside the file that holds what each rank kept to itself."""
    shard_files: list[str] = []
    """The files in that folder."""
    complete: bool = False
    """Whether training ended here."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    description: Description
    weights: dict[str, Tensor]
    """The network's, under its own keys."""
    notes: tuple[str, ...] = ()
    """What a command that opens the file must tell its user, such as damage that was repaired."""
    details: dict[str, Any] = field(default_factory=dict)
    """The same as JSON data, for `evaluate`'s result."""
    network: Callable[[], nn.Module] | None = None
    """Opens the network of a file that holds a whole one, and not its weights."""


def read_torch_file(path: Path, verify: bool = True) -> Any:
    """Open a file that `torch.save` wrote without running code from it. Tensors are mapped, not copied.

    Without `verify` only the tensors' checksums are left unchecked, for a caller that wants the rest.
    """
    if not path.is_file():
        raise RecipeError(f"{path} does not exist.")
    try:
        with path.open("rb") as file:
            start = file.read(2)
        if not start or (start == b"PK" and not zipfile.is_zipfile(path)):
            raise Damaged(f"{path} is cut off: it was not written or copied to its end.")
        if start != b"PK" and not start.startswith(b"\x80"):
            raise Damaged(f"{path} is not a PyTorch checkpoint, or is damaged.")
        if start == b"PK":
            verify_archive(path, verify)
        with warnings.catch_warnings(), torch.serialization.safe_globals(_PLAIN_DATA), utf8_name(path) as name:
            warnings.simplefilter("ignore")
            return torch.load(name, map_location="cpu", weights_only=True, mmap=start == b"PK")
    except pickle.UnpicklingError:
        raise RecipeError(
            f"{path} holds Python objects besides weights, and opening it could run code. If you trust it, "
            "load it yourself and save its state dict alone."
        ) from None
    except PermissionError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None
    except (RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError, zipfile.BadZipFile) as error:
        raise Damaged(f"{path} is cut off or damaged: {first_line(error)}") from None


def write_torch_file(path: Path, content: Any) -> None:
    with atomic_file(path) as draft, draft.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch reports a failed write as an odd file position, and leaves the cause behind it.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def checkpoint_file(path: Path) -> Path:
    """A file as it is; of a run folder, its best checkpoint, or its last; of a Trainer's `log_dir`, its only one."""
    if not path.is_dir():
        return path
    for name in ("best.ckpt", "last.ckpt"):
        if (path / "checkpoints" / name).is_file():
            return path / "checkpoints" / name
    if (path / TRAINER_LOG_MARK).is_file() and (found := sorted(path.glob("checkpoints/*.ckpt"))):
        if len(found) > 1:
            raise RecipeError(f"{path} holds {len(found)} checkpoints. Name one, such as {found[-1]}.")
        return found[0]
    raise RecipeError(f"{path} holds no checkpoint: expected checkpoints/best.ckpt or checkpoints/last.ckpt.")


def is_ours(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get(DESCRIPTION_KEY), dict)


def as_checkpoint(path: Path, content: Any) -> Checkpoint:
    if not is_ours(content):
        raise RecipeError(
            f"{path} is not a checkpoint of lightning_recipes. To use its weights, give recipe=NAME init_from=FILE."
        )
    version = content[DESCRIPTION_KEY].get("format_version")
    if isinstance(version, int):
        refuse_newer(path, version, FORMAT_VERSION)
    check_extent(content[DESCRIPTION_KEY].get("config"), f"The config in {path}")
    try:
        description = Description.model_validate(content[DESCRIPTION_KEY])
        state, prefix = content["state_dict"], description.weights_prefix
    except (ValidationError, KeyError):
        raise Damaged(f"{path} is damaged: its description is incomplete.") from None
    weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    return Checkpoint(path, description, weights)


def read_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """Open a checkpoint file, or a run folder's best. Leave out `verify` only where the weights are not used."""
    path = checkpoint_file(path)
    return as_checkpoint(path, read_torch_file(path, verify))
