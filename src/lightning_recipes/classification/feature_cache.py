"""Features of images, kept on disk by the pixels and the network that gave them."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_recipes.base.cache import ANNOUNCED_BYTES
from lightning_recipes.base.console import format_size, say, warn
from lightning_recipes.base.errors import first_line
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.schema.spec import InputSpec

_VERSION = 2
_TOLERANCE = 1e-5
"""How far rounding, as on another number of threads, moves a network's output, as a share of its norm."""


def digest(tensors: Iterable[Tensor], text: str = "") -> str:
    total = hashlib.sha256(text.encode())
    for tensor in tensors:
        total.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()


class FeatureCache:
    """One SQLite file for each network, which runs may share. If it cannot be used, features are computed.

    Equal weights and layers give other features when the code or a config file changes. A row's key therefore includes
    what the network really gives for two test pictures.
    """

    def __init__(self, network_digest: str) -> None:
        self.path = cache_folder() / "features" / f"v{_VERSION}-{network_digest[:32]}.sqlite"
        self.computed, self._failures, self._variant = 0, 0, ""

    @classmethod
    def of(cls, network: nn.Module, head: str | None, spec: InputSpec, arguments: object) -> "FeatureCache":
        """Returns the cache of a network without the layer `head`. `arguments` are those that it was built with."""
        # Equal weights give other features under another activation, pooling or normalisation.
        layers = [(name, type(layer).__name__, layer.extra_repr()) for name, layer in network.named_modules()]
        settings = [layer for layer in layers if layer[0] != head], spec.mean, spec.std
        body = (tensor for key, tensor in network.state_dict().items() if not key.startswith(f"{head}."))
        return cls(digest(body, repr((settings, arguments))))

    def features(self, images: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns float32 rows on the images' device. `compute` gets the images that are new, and the test pictures."""
        self._variant = self._variant or self._find_variant(compute(_test_pictures(images)).float().cpu().flatten())
        keys = [digest([image], f"{self._variant} {image.shape}") for image in images.cpu()]
        rows = self._read(keys)
        if new := [number for number, key in enumerate(keys) if key not in rows]:
            fresh = compute(images[new]).float().cpu()
            size = fresh[0].nbytes
            if self.computed * size <= ANNOUNCED_BYTES < (self.computed + len(new)) * size:
                say(f"Note     The features in {self.path} are about to pass 1 GB, at {format_size(size)} an image.")
            rows |= self._write(dict(zip((keys[number] for number in new), fresh, strict=True)))
            self.computed += len(new)
        return torch.stack([rows[key] for key in keys]).to(images.device)

    def _find_variant(self, output: Tensor) -> str:
        """Returns the key of a stored output for the test pictures that is this one but for rounding."""
        for key, stored in self._read(["output"]).items():
            if stored.shape == output.shape and (stored - output).norm() <= _TOLERANCE * output.norm():
                return key
        self._write({(key := f"output {digest([output])}"): output})
        return key

    def _read(self, starts: list[str]) -> dict[str, Tensor]:
        """Returns the rows whose keys start so, and which pass their checksum."""
        found = self._query("SELECT * FROM features WHERE key BETWEEN ? AND ?", [(key, f"{key}~") for key in starts])
        sound = ((key, value) for key, value, crc in found if isinstance(value, bytes) and crc == _checksum(key, value))
        return {key: torch.frombuffer(bytearray(value), dtype=torch.float32) for key, value in sound}

    def _write(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        values = ((key, row.numpy().tobytes()) for key, row in rows.items())
        self._query("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", [(*row, _checksum(*row)) for row in values])
        return rows

    def _query(self, statement: str, parameters: list[Any]) -> list[Any]:
        """A damaged file is begun again. After a second failure the cache is left alone."""
        while self._failures < 2:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                    database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, value BLOB, crc32)")
                    return [row for each in parameters for row in database.execute(statement, each)]
            except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
                self._failures += 1
                if self._failures == 2:
                    warn(f"Features are not cached, since {self.path} cannot be used: {first_line(error)}")
                elif not str(error).endswith(("is locked", "is full")):
                    with suppress(OSError):
                        self.path.unlink()
        return []


def _checksum(key: object, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(ascii(key).encode()))


def _test_pictures(like: Tensor) -> Tensor:
    """Returns noise and a smooth ramp, in the shape and type of these images."""
    noise = torch.rand(like.shape[1:], generator=torch.Generator().manual_seed(0))
    pictures = torch.stack([noise, noise.flatten().sort().values.view_as(noise)])
    return (pictures * (1 if like.is_floating_point() else torch.iinfo(like.dtype).max)).to(like)
