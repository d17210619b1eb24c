"""The error-correcting codes over blocks of eight bytes, and the protected file that uses them.

A stored array starts with its blocks, and any separate check bytes follow, one for each block. The codes that
correct are Hsiao's: each bit has its own syndrome of odd weight, so two flips never look like none or like one.
"""

import json
import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import RecipeError, format_truncated, refuse_newer
from lightning_recipes.base.text import to_json
from lightning_recipes.int8.arithmetic import BLOCK
from lightning_recipes.networks.checkpoints import Checkpoint, Description

_WORD = np.dtype("<u8")
_NONE = np.empty(0, np.intp)


class Decoded(NamedTuple):
    data: np.ndarray
    corrected: np.ndarray = _NONE
    """The blocks that had one flipped bit."""
    zeroed: np.ndarray = _NONE
    """The blocks with damage that was seen and could not be undone."""


class Code(ABC):
    """Takes and gives flat uint8 arrays of whole blocks, and never changes its argument."""

    check_bytes = 0
    """The number of separate check bytes for each block."""

    @property
    def space_cost(self) -> float:
        return self.check_bytes / BLOCK

    def stored_size(self, data_size: int) -> int:
        return data_size // BLOCK * (BLOCK + self.check_bytes)

    @abstractmethod
    def encode(self, data: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def decode(self, stored: np.ndarray) -> Decoded: ...

    def _split(self, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = len(stored) // (BLOCK + self.check_bytes) * BLOCK
        return stored[:size].copy(), stored[size:]


class Unprotected(Code):
    def encode(self, data: np.ndarray) -> np.ndarray:
        return data.copy()

    def decode(self, stored: np.ndarray) -> Decoded:
        return Decoded(stored.copy())


class Parity(Code):
    """A parity bit for each byte. A byte that fails is zeroed."""

    check_bytes = 1

    def encode(self, data: np.ndarray) -> np.ndarray:
        return np.concatenate([data, np.packbits(np.bitwise_count(data) & 1)])

    def decode(self, stored: np.ndarray) -> Decoded:
        data, checks = self._split(stored)
        wrong = np.flatnonzero(np.bitwise_count(data) & 1 != np.unpackbits(checks))
        data[wrong] = 0
        return Decoded(data, zeroed=np.unique(wrong // BLOCK))


def _pieces(words: np.ndarray) -> Iterator[slice]:
    """Returns spans that stay in the cache over several passes."""
    size = 2**14
    return (slice(start, start + size) for start in range(0, len(words), size))


def _of_weight(weights: Sequence[int], bits: int) -> list[int]:
    return [value for weight in weights for value in range(1 << bits) if value.bit_count() == weight]


class _Hsiao(Code):
    def __init__(self, columns: Sequence[int], bits: int) -> None:
        """`columns` holds the syndrome of each of a word's 64 bits, from the lowest."""
        self._rows = [sum((column >> row & 1) << bit for bit, column in enumerate(columns)) for row in range(bits)]
        self._flips = np.zeros(1 << bits, _WORD)
        self._flips[columns] = [1 << bit for bit in range(len(columns))]
        # A syndrome of one bit is a flip of that check bit.
        self._single = np.isin(np.arange(1 << bits), [*columns, *_of_weight([1], bits)])

    def _syndromes(self, words: np.ndarray) -> np.ndarray:
        syndromes = np.zeros(len(words), np.uint8)
        for piece in _pieces(words):
            for position, row in enumerate(self._rows):
                syndromes[piece] |= (np.bitwise_count(words[piece] & np.uint64(row)) & 1) * np.uint8(1 << position)
        return syndromes

    def _repair(self, words: np.ndarray, syndromes: np.ndarray) -> Decoded:
        hit = np.flatnonzero(syndromes != 0)
        single = self._single[syndromes[hit]]
        words[hit] = np.where(single, words[hit] ^ self._flips[syndromes[hit]], 0)
        return Decoded(words.view(np.uint8), hit[single], hit[~single])


class SecDed(_Hsiao):
    """The (72, 64) code of ECC memory. A block with two flips is zeroed."""

    check_bytes = 1

    def __init__(self) -> None:
        super().__init__(_of_weight([3, 5], 8)[:64], 8)

    def encode(self, data: np.ndarray) -> np.ndarray:
        return np.concatenate([data, self._syndromes(data.view(_WORD))])

    def decode(self, stored: np.ndarray) -> Decoded:
        data, checks = self._split(stored)
        words = data.view(_WORD)
        return self._repair(words, self._syndromes(words) ^ checks)


class InPlace(_Hsiao):
    """The (64, 57) code. Bit 6 of each of a block's first seven bytes, a copy of the sign, becomes a check bit."""

    _PLACES = range(6, 56, 8)
    _CHECKS = np.uint64(sum(1 << place for place in _PLACES))

    def __init__(self) -> None:
        # Seven bits have exactly 64 values of odd weight.
        checks, others = iter(_of_weight([1], 7)), iter(_of_weight([3, 5, 7], 7))
        super().__init__([next(checks if bit in self._PLACES else others) for bit in range(64)], 7)
        spread = [sum((value >> row & 1) << place for row, place in enumerate(self._PLACES)) for value in range(128)]
        self._spread = np.array(spread, _WORD)

    def encode(self, data: np.ndarray) -> np.ndarray:
        words = data.view(_WORD)
        if ((words ^ words >> 1) & self._CHECKS).any():
            raise ValueError("One of the first seven weights of a block lies outside [-64, 63].")
        words = words & ~self._CHECKS
        return (words | self._spread[self._syndromes(words)]).view(np.uint8)

    def decode(self, stored: np.ndarray) -> Decoded:
        words = stored.copy().view(_WORD)
        decoded = self._repair(words, self._syndromes(words))
        for piece in _pieces(words):
            part = words[piece]
            part ^= (part ^ part >> 1) & self._CHECKS
        return decoded


SECDED, IN_PLACE = SecDed(), InPlace()
SCHEMES: dict[str, Code] = {"none": Unprotected(), "parity": Parity(), "secded": SECDED, "in_place": IN_PLACE}


def random_flips(bits: int, rate: float, generator: np.random.Generator) -> np.ndarray:
    """Returns the positions, in order, of the bits that flip when each does so with the chance `rate`."""
    found, last = [_NONE], -1
    while rate and last < bits:
        # The gaps between flips are geometric, so the work follows their count and not the array's size.
        found.append(last + np.cumsum(generator.geometric(rate, 2**12).clip(max=bits + 1)))
        last = found[-1][-1]
    positions = np.concatenate(found)
    return positions[positions < bits]


def flipped(stored: np.ndarray, positions: np.ndarray) -> np.ndarray:
    result = stored.copy()
    np.bitwise_xor.at(result, positions >> 3, (1 << (positions & 7)).astype(np.uint8))
    return result


# The protected file: a checksummed JSON header, the weights under the in-place code, and the other tensors.
# docs/int8.md gives the layout. Each tensor starts on a block, and zeros fill its last one.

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
    """Returns the tensors' bytes in logical order."""
    return np.concatenate([np.pad(data, (0, -len(data) % BLOCK)) for data in map(_bytes, tensors)])


def from_blocks(data: np.ndarray, forms: Iterable[tuple[torch.dtype, Sequence[int]]]) -> list[Tensor]:
    """Returns views of `data`, one for each type and shape."""
    tensors, start = [], 0
    for dtype, shape in forms:
        size = math.prod(shape) * dtype.itemsize
        tensors.append(torch.from_numpy(data)[start : start + size].view(dtype).view(tuple(shape)))
        start += _padded(size)
    return tensors


def is_weight(key: str) -> bool:
    return key.rpartition(".")[2] == "integers"


def write_protected(path: Path, state: Mapping[str, Tensor], description: Description, calibrated: bool) -> None:
    """Writes the protected file, from the state of a stored network that meets the constraint."""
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
    """Checks the file's magic. A flip or two in it still counts, so that the file is called damaged and not foreign."""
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
    """Checks and decodes the file. The result's `notes` and `details` say what had to be repaired."""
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
