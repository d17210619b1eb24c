"""Exact search by cosine in one pass over a gallery, and the matches that a user gets."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.cache import file_stamp
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import full_precision
from lightning_recipes.reid.config import ScoringConfig
from lightning_recipes.reid.gallery.storage import BLOCK, Entries, Vectors
from lightning_recipes.reid.lanes import in_lanes, product
from lightning_recipes.reid.retrieval import chunks

SAME_IMAGE = 0.98
"""A cosine that two embeddings of one image exceed, also where one is from the model's int8 export."""

_QUERIES = 1024
_GROUP = 16


@dataclass(frozen=True)
class Embedding:
    path: Path | None
    """It is None for an image that was given in memory."""
    vector: np.ndarray
    """It is float32 and of length 1, so that a dot product is a cosine."""


@dataclass(frozen=True)
class Match:
    position: int
    """The image's place in the gallery."""
    path: Path | None
    score: float
    """The cosine similarity; with re-ranking, 1 − the re-ranked distance."""
    identity: str | None = None
    accepted: bool | None = None
    """Whether the cosine reaches the threshold for `false_accept`. None where no rate was given."""


def identity_sizes(identities: Sequence[str]) -> np.ndarray:
    """Count each identity's images. An image with no identity may show anyone, so it counts as one of its own."""
    counts = Counter(identities)
    unknown = counts.pop("", 0)
    return np.concatenate([np.fromiter(counts.values(), np.int64), np.ones(unknown, np.int64)])


def find_matches(
    queries: Tensor, paths: Sequence[str], gallery: Entries, top_k: int, threshold: float | None, scoring: ScoringConfig
) -> Iterator[list[Match]]:
    """Yield each query's matches, best first, but for its own file. `paths` are the queries'."""
    with full_precision(queries.device):
        scores, positions = nearest_rows(queries, gallery.vectors, top_k + 1)
        if not (scores < 1.1).all():
            raise RecipeError("Some cosines are out of range: the model has diverged, or the gallery is damaged.")
        found = zip(paths, scores.numpy(), positions.numpy(), strict=True)
        own = np.array([_own_position(gallery, *each) for each in found], np.int64)
        cosines = scores
        if scoring.rerank and len(queries):
            scores, positions, cosines = _reranked(queries, own, gallery, positions.shape[1], scoring)
    for itself, *row in zip(own, positions, scores, cosines, strict=True):
        yield [
            Match(
                at,
                Path(path) if (path := gallery.paths[at]) else None,
                score,
                gallery.identities[at] or None,
                None if threshold is None else cosine >= threshold,
            )
            for at, score, cosine in zip(*(each.tolist() for each in row), strict=True)
            if at != itself
        ][:top_k]


def _own_position(gallery: Entries, path: str, cosines: np.ndarray, positions: np.ndarray) -> int:
    """Find the query's own file in the gallery, or return -1. Following every path's links would take too long."""
    for cosine, at in zip(cosines, positions, strict=True) if path else ():
        other = gallery.paths[at]
        if cosine > SAME_IMAGE:
            if other and _real(other) == _real(path):
                return at
        # A new photo may have taken its name.
        elif other == path and gallery.stamps[at] in ("", file_stamp(Path(path))):
            return at
    return -1


def _real(path: str) -> str:
    return os.path.realpath(Path(path).expanduser())


def _reranked(queries: Tensor, own: np.ndarray, gallery: Entries, count: int, scoring: ScoringConfig) -> list[Tensor]:
    """Return the best scores, their positions and their cosines. It takes the whole gallery into memory."""
    from lightning_recipes.reid.metrics import reranked_similarity

    features, rows = torch.from_numpy(np.concatenate([gallery.vectors[:], queries.numpy()[own < 0]])), own.copy()
    rows[own < 0] = np.arange(len(gallery), len(features))
    similarity, parts = reranked_similarity(features, rows, np.arange(len(gallery)), scoring), []
    for span in chunks(len(rows), len(gallery)):
        scores, positions = similarity(span).topk(count)
        parts.append((scores, positions, (queries[span] @ features.T).gather(1, positions)))
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def nearest_rows(queries: Tensor, gallery: Vectors, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's `count` highest cosines and their positions, best first. All vectors have length 1."""
    count = min(count, len(gallery))

    def search(starts: range) -> tuple[Tensor, Tensor]:
        best = queries.new_full((len(queries), count), -torch.inf)
        positions = torch.zeros(len(queries), count, dtype=torch.int64)
        parts = list(zip(*(each.split(_QUERIES) for each in (queries, best, positions)), strict=True))
        for start in starts:
            block = torch.from_numpy(gallery[start : start + BLOCK])
            for some, held, places in parts:
                better, cosines, columns = _candidates(product(some, block.T), held[:, -1:], count)
                both = torch.cat([held[better], cosines], 1), torch.cat([places[better], columns + start], 1)
                held[better], places[better] = _best(*both, count)
        return best, positions

    found = in_lanes(search, range(0, len(gallery), BLOCK), queries.device)
    cosines, positions = (torch.cat(each, 1) for each in zip(*found, strict=True))
    return _best(cosines, positions, count)


def _best(cosines: Tensor, positions: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ordered, order = cosines.sort(dim=1, descending=True, stable=True)
    return ordered[:, :count], positions.gather(1, order[:, :count])


def _candidates(cosines: Tensor, worst: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries that beat their `worst` match, with their best cosines and those columns.

    After the first blocks they are few. A group of columns is looked into only if its highest cosine is good enough.
    """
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
