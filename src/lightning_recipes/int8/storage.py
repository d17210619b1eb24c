"""The protected file: a checksummed JSON header, the weights under the in-place code, and the other tensors.

docs/int8.md gives the layout. Each tensor starts on a block, and zeros fill its last one.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import RecipeError, format_truncated, refuse_newer
from lightning_recipes.base.text import to_json
from lightning_recipes.int8.arithmetic import BLOCK
from lightning_recipes.int8.codes import IN_PLACE, SECDED, Code
from lightning_recipes.networks.checkpoints import Checkpoint, Description

FORMAT_VERSION = 1
KIND = "protected"

_MAGIC = b"\x89LR-INT8"
# The magic, the checksum of all that follows it up to the header's end, the version, and the header's size.
_START = struct.Struct("<8sIII")
_CHECKED_FROM = 12
_CODES: dict[str, Code] = {"in_place_64_57": IN_PLACE, "secded_72_64": SECDED}
_DType = Literal["int8", "uint8", "bool", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


class _Entry(BaseModel):
    name: str
    dtype: _DType
    shape: list[NonNegativeInt]
    crc32: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize


class _Part(BaseModel):
    code: Literal["in_place_64_57", "secded_72_64"]
    tensors: list[_Entry]

    @property
    def stored_size(self) -> int:
        return _CODES[self.code].stored_size(sum(_padded(entry.size) for entry in self.tensors))


class _Header(BaseModel):
    description: Description
    activations: Literal["int8", "float"]
    parts: list[_Part]


def _padded(size: int) -> int:
    return size + -size % BLOCK


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def to_blocks(tensors: Iterable[Tensor]) -> np.ndarray:
    """The tensors' bytes in logical order."""
    return np.concatenate([np.pad(data, (0, -len(data) % BLOCK)) for data in map(_bytes, tensors)])


def from_blocks(data: np.ndarray, forms: Iterable[tuple[torch.dtype, Sequence[int]]]) -> list[Tensor]:
    """Views of `data`, one for each type and shape."""
    tensors, start = [], 0
    for dtype, shape in forms:
        size = math.prod(shape) * dtype.itemsize
        tensors.append(torch.from_numpy(data)[start : start + size].view(dtype).view(tuple(shape)))
        start += _padded(size)
    return tensors


def is_weight(key: str) -> bool:
    return key.rpartition(".")[2] == "integers"


def write_protected(path: Path, state: Mapping[str, Tensor], description: Description, calibrated: bool) -> None:
    """`state` is that of a stored network that meets the constraint."""
    parts, bodies = [], []
    for (name, code), weights in zip(_CODES.items(), (True, False), strict=True):
        tensors = {key: tensor for key, tensor in state.items() if is_weight(key) == weights}
        entries = [
            {"name": key, "dtype": str(t.dtype).removeprefix("torch."), "shape": t.shape, "crc32": _checksum(t)}
            for key, t in tensors.items()
        ]
        parts.append(_Part.model_validate({"code": name, "tensors": entries}))
        bodies.append(code.encode(to_blocks(tensors.values())))
    description = description.model_copy(update={"kind": KIND, "format_version": FORMAT_VERSION, "weights_prefix": ""})
    header = _Header(description=description, activations="int8" if calibrated else "float", parts=parts)
    text = to_json(header.model_dump()).encode()
    text += b" " * (-(_START.size + len(text)) % BLOCK)
    checksum = zlib.crc32(_START.pack(_MAGIC, 0, FORMAT_VERSION, len(text))[_CHECKED_FROM:] + text)
    with atomic_file(path) as draft, draft.open("wb") as file:
        file.writelines([_START.pack(_MAGIC, checksum, FORMAT_VERSION, len(text)), text, *(b.data for b in bodies)])


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(_bytes(tensor).data)


def is_protected(path: Path) -> bool:
    """A flip or two in the magic still counts, so that the file is called damaged and not foreign."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_MAGIC))
    except OSError:
        return False
    return (int.from_bytes(start, "little") ^ int.from_bytes(_MAGIC, "little")).bit_count() <= 2


def _read_header(path: Path, raw: bytes) -> tuple[_Header, int]:
    magic, checksum, version, size = _START.unpack_from(raw.ljust(_START.size))
    end = _START.size + size
    if end > len(raw):
        raise RecipeError(f"{path} is cut off or damaged: it ends inside its header. Restore it from a copy.")
    if magic != _MAGIC or zlib.crc32(raw[_CHECKED_FROM:end]) != checksum:
        raise RecipeError(f"{path} is damaged: its header fails its checksum. Restore it from a copy.")
    refuse_newer(path, version, FORMAT_VERSION)
    try:
        header = _Header.model_validate(json.loads(raw[_START.size : end]))
    except (ValueError, RecursionError):
        raise RecipeError(f"{path} is damaged: its description is incomplete.") from None
    if (expected := end + sum(part.stored_size for part in header.parts)) != len(raw):
        what = "is cut off" if len(raw) < expected else "is damaged"
        raise RecipeError(f"{path} {what}: it has {len(raw):,} bytes, and its header describes {expected:,}.")
    return header, end


def read_protected(path: Path) -> Checkpoint:
    """Check and decode the file. What had to be repaired is in the result's `notes` and `details`."""
    raw = path.read_bytes()
    header, start = _read_header(path, raw)
    state: dict[str, Tensor] = {}
    corrected, zeroed, wrong = 0, {}, []
    for part in header.parts:
        decoded = _CODES[part.code].decode(np.frombuffer(raw, np.uint8, part.stored_size, start))
        start += part.stored_size
        corrected += len(decoded.corrected)
        tensors = from_blocks(decoded.data, ((getattr(torch, entry.dtype), entry.shape) for entry in part.tensors))
        ends = np.cumsum([_padded(entry.size) // BLOCK for entry in part.tensors])
        losses = np.diff(np.searchsorted(decoded.zeroed, ends), prepend=0).tolist()
        for entry, tensor, lost in zip(part.tensors, tensors, losses, strict=True):
            state[entry.name] = tensor
            if lost:
                zeroed[entry.name] = lost
            elif _checksum(tensor) != entry.crc32:  # Three flips in a block can pass for one.
                wrong.append(entry.name)
    notes = [f"Corrected {corrected:,} flipped bit(s) in {path}."] if corrected else []
    if zeroed:
        notes.append(
            f"Warning: {sum(zeroed.values()):,} block(s) of {path} had a double error and were zeroed, in "
            f"{format_truncated(list(zeroed))}. Restore the file from a copy."
        )
    if wrong:
        notes.append(
            f"Warning: {path} has more errors than its code can find, and wrong values remain in "
            f"{format_truncated(wrong)}. Restore the file from a copy."
        )
    if header.activations == "float":
        notes.append(f"The activations of {path.name} are float: it was protected without training images.")
    details = {"activations": header.activations, "corrected": corrected, "zeroed": zeroed, "wrong": wrong}
    return Checkpoint(path, header.description, state, tuple(notes), details)
