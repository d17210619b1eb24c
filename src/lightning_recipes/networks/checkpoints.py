"""The checkpoint format, a Lightning checkpoint that describes itself, and reading files of tensors safely."""

import argparse
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import Damaged, RecipeError, first_line, refuse_newer
from lightning_recipes.base.paths import utf8_name
from lightning_recipes.base.system import CAN_REPLACE_OPEN_FILES
from lightning_recipes.schema.limits import check_extent
from lightning_recipes.schema.spec import InputSpec

FORMAT_VERSION = 1
DESCRIPTION_KEY = "lightning_recipes"
CHECKSUM_KEY = "crc32"
"""The checksum's key in the metadata of our safetensors files. Those of release 0.1 have none."""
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
    start_crc32: int | None = None
    """The checksum of the weights of `init_from`, by which they are known again."""
    complete: bool = False
    """Whether training ended here."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    description: Description
    weights: dict[str, Tensor]
    """The network's tensors, under its own keys."""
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
            maps = start == b"PK" and CAN_REPLACE_OPEN_FILES
            return torch.load(name, map_location="cpu", weights_only=True, mmap=maps)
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
    """Finds the best or else the last checkpoint of a run folder, or the only one of a Trainer's `log_dir`."""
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


def has_description(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get(DESCRIPTION_KEY), dict)


def as_checkpoint(path: Path, content: Any) -> Checkpoint:
    if not has_description(content):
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


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """Returns the CRC-32 of the tensors' names, types, shapes and values."""
    return _running_checksum((name, tensors[name]) for name in sorted(tensors))


def _running_checksum(tensors: Iterable[tuple[str, Tensor]]) -> int:
    value = 0
    for name, tensor in tensors:
        value = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), value)
        value = zlib.crc32(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data, value)
    return value


def verify_safetensors(path: Path) -> None:
    try:
        with utf8_name(path) as link, safe_open(link, "pt") as file:
            if (saved := (file.metadata() or {}).get(CHECKSUM_KEY)) is None:
                return
            found = _running_checksum((name, file.get_tensor(name)) for name in sorted(file.keys()))
    except (SafetensorError, OSError, RuntimeError) as error:
        raise Damaged(f"{path} is cut off or damaged: {first_line(error)}") from None
    if saved != str(found):
        raise Damaged(f"{path} is damaged: it fails its checksum. Restore it from a copy.")


def verify_archive(path: Path, tensors: bool = True) -> None:
    """`torch.save` writes a zip file with a CRC for each record, and `torch.load` never looks at them."""
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
            if sum(record.file_size for record in records) > path.stat().st_size:
                raise zipfile.BadZipFile("Its records are larger than the file")
            # torch can be told to write none.
            for record in records if any(record.CRC for record in records) else ():
                if tensors or record.filename.split("/")[1:2] != ["data"]:
                    with archive.open(record) as file:
                        while file.read(2**20):
                            pass
    except Exception as error:  # A damaged index can ask for any decoder, and each has its own errors.
        cause = "it fails its checksum" if "CRC" in str(error) else first_line(error)[:200].rstrip(".")
        raise Damaged(f"{path} is damaged: {cause}. Restore it from a copy.") from None
