"""A network's features: finding its head, extracting what the head takes, caching that, and searching it by cosine."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base import ranks
from lightning_recipes.base.cache import ANNOUNCED_BYTES
from lightning_recipes.base.console import format_size, progress, say, warn
from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.parallel import blocks_in_parallel
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.networks.probing import evaluating
from lightning_recipes.schema.spec import InputSpec

_VERSION = 2
_TOLERANCE = 1e-5
"""How far rounding, as on another number of threads, moves a network's output, as a share of its norm."""
_BLOCK, _QUERIES, _GROUP = 2048, 1024, 16
"""The rows and the queries that a search compares at a time, and the columns that it passes over together."""

Forward = Callable[[Tensor], Any]

# Finding the head


class Head(NamedTuple):
    """The linear layer that a network runs last."""

    name: str
    layer: nn.Linear
    gives_logits: bool
    """Whether its output is the network's, with nothing done to it afterwards."""


def all_logits(output: Any) -> list[Tensor]:
    """Returns the main output first, then any auxiliary ones."""
    if isinstance(output, Tensor):
        return [output]
    return [part for part in (output.values() if isinstance(output, Mapping) else output) if part is not None]


def find_head(network: nn.Module, images: Tensor, forward: Forward | None = None) -> Head | None:
    """Finds the head by a trial pass. `forward` runs the network, where a module around it should."""
    with evaluating(network), torch.compiler.set_stance("force_eager"):
        logits, last = _trace(network, images, forward)
    if last is None:
        return None
    name = next(name for name, layer in network.named_modules() if layer is last.layer)
    return Head(name, last.layer, torch.equal(last.output, logits))


class _Call(NamedTuple):
    layer: nn.Linear
    features: Tensor
    output: Tensor


def _trace(network: nn.Module, images: Tensor, forward: Forward | None) -> tuple[Tensor, _Call | None]:
    """Returns the logits, and the last call of a linear layer."""
    last: list[_Call | None] = [None]

    def keep(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        last[0] = _Call(layer, inputs[0], output)

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(keep))
        logits = all_logits((network if forward is None else forward)(images))[0]
    return logits, last[0]


# Extracting


def logits_and_features(network: nn.Module, images: Tensor, forward: Forward | None = None) -> tuple[Tensor, Tensor]:
    """Returns the logits, and what the head takes. An ONNX export gives that as its second output."""
    if exported := getattr(network, "all_outputs", None):
        logits, *others = exported(images)
        if not others:
            raise RecipeError("This export has no embeddings. Export a run with confidence.references above 0.")
        return logits, others[0]
    logits, last = _trace(network, images, forward)
    if last is None or last.output.shape[1:] != logits.shape[1:]:
        raise RecipeError("The network does not end in a linear layer, so it has no features to take.")
    return logits, last.features


def unit_length(rows: Tensor) -> Tensor:
    """Does what `functional.normalize` does, whose export needs an operator that OpenCV 4 gets wrong."""
    return rows / rows.norm(dim=1, keepdim=True).clamp(min=1e-12)


def extract_features(
    compute: Forward, batches: Iterable[Any], count: int, keep: Sequence[str] = (), title: str = "Features"
) -> dict[str, Tensor]:
    """Returns the float32 `features` of `count` batches' images, and their tensors `keep`, joined on the CPU."""
    return concatenate(
        {"features": compute(batch["image"]).float().cpu()} | {key: batch[key].cpu() for key in keep}
        for batch in progress(batches, desc=title, total=count, leave=False, delay=2)
    )


def concatenate(parts: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Joins the tensors of each key. A part may be empty, as that of a rank with no images is."""
    filled = [part for part in parts if part]
    return {key: torch.cat([part[key] for part in filled]) for key in filled[0]} if filled else {}


# Caching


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

    def say_use(self, title: str, images: int, since: int = 0) -> None:
        """Prints how many of so many images were computed on all ranks, once `computed` was at `since`."""
        computed = sum(ranks.gather(self.computed - since))
        say(f"{title:8} {computed:,} computed, {images - computed:,} from the cache")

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


# Searching


class Rows(Protocol):
    """A tensor, or a table that reads its rows only when it is sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Any: ...


def nearest_rows(queries: Tensor, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's `count` highest cosines and their positions, best first. All vectors have length 1."""
    count = min(count, len(rows))

    def search(starts: range) -> tuple[Tensor, Tensor]:
        best = queries.new_full((len(queries), count), -torch.inf)
        positions = torch.zeros_like(best, dtype=torch.int64)
        parts = list(zip(*(each.split(_QUERIES) for each in (queries, best, positions)), strict=True))
        for start in starts:
            block = torch.as_tensor(rows[start : start + _BLOCK])
            for some, held, places in parts:
                better, cosines, columns = _candidates(some @ block.T, held[:, -1:], count)
                both = torch.cat([held[better], cosines], 1), torch.cat([places[better], columns + start], 1)
                held[better], places[better] = _best(*both, count)
        return best, positions

    found = blocks_in_parallel(search, range(0, len(rows), _BLOCK), queries.device)
    cosines, positions = (torch.cat(each, 1) for each in zip(*found, strict=True))
    return _best(cosines, positions, count)


def _best(cosines: Tensor, positions: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ordered, order = cosines.sort(dim=1, descending=True, stable=True)
    return ordered[:, :count], positions.gather(1, order[:, :count])


def _candidates(cosines: Tensor, worst: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries that beat their `worst` match, with their best cosines and those columns.

    After the first blocks they are few. A group of columns is looked into only if its highest cosine is good enough.
    """
    if not cosines.is_cpu:  # An accelerator would lose more by waiting for the host than it could skip.
        return torch.arange(len(cosines), device=cosines.device), *cosines.topk(min(count, cosines.shape[1]))
    # NumPy finds a row's maximum several times as fast as torch. NaN counts as better, so that the caller sees it.
    better = (torch.from_numpy(cosines.numpy().max(1)) <= worst[:, 0]).logical_not_().nonzero()[:, 0]
    cosines = cosines.index_select(0, better)
    if spare := -cosines.shape[1] % _GROUP:
        cosines = functional.pad(cosines, (0, spare), value=-torch.inf)
    groups = cosines.shape[1] // _GROUP
    peaks = cosines.unflatten(1, (_GROUP, groups)).amax(1)
    promising = (peaks <= worst[better]).logical_not_().sum(1)
    chosen = peaks.topk(min(count, int(promising.max())) if len(better) else 0).indices
    columns = (chosen[:, None] + groups * torch.arange(_GROUP)[:, None]).flatten(1)
    found, places = cosines.gather(1, columns).topk(min(count, columns.shape[1]))
    return better, found, columns.gather(1, places)
