"""The matches that a user gets from a gallery."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_recipes.base.cache import file_stamp
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import full_precision
from lightning_recipes.networks.features import nearest_rows
from lightning_recipes.reid.config import ScoringConfig
from lightning_recipes.reid.gallery.storage import Entries
from lightning_recipes.reid.retrieval import chunks

SAME_IMAGE = 0.98
"""A cosine that two embeddings of one image exceed, also where one is from the model's int8 export."""


@dataclass(frozen=True)
class Embedding:
    """A re-identification model's output for one image."""

    path: Path | None
    """It is None for an image that was given in memory."""
    vector: np.ndarray
    """It is float32 and of length 1, so that a dot product is a cosine."""


@dataclass(frozen=True)
class Match:
    """An image of a gallery that resembles a query."""

    position: int
    """The image's place in the gallery."""
    path: Path | None
    score: float
    """The cosine similarity; with re-ranking, 1 − the re-ranked distance."""
    identity: str | None = None
    """Whom it shows, if the gallery knows."""
    accepted: bool | None = None
    """Whether the cosine reaches the threshold for `false_accept`. None where no rate was given."""


def identity_sizes(identities: Sequence[str]) -> np.ndarray:
    """Count each identity's images. An image with no identity may show anyone, so it counts as one of its own."""
    counts = Counter(identities)
    unknown = counts.pop("", 0)
    return np.concatenate([np.fromiter(counts.values(), np.int64), np.ones(unknown, np.int64)])


def find_matches(
    queries: Tensor,
    paths: Sequence[str],
    gallery: Entries,
    top_k: int,
    threshold: float | None,
    scoring: ScoringConfig,
    per_identity: bool = False,
) -> Iterator[list[Match]]:
    """Yield each query's matches, best first, but for its own file. `paths` are the queries'."""
    # At worst the largest identities come first, with all their images.
    ahead = np.sort(identity_sizes(gallery.identities))[::-1][: top_k - 1].sum() if per_identity else top_k - 1
    count = int(ahead) + 2
    # Re-ranking takes the other queries into account.
    for span in [slice(None)] if scoring.rerank else chunks(len(queries), count):
        for ranking in _rankings(queries[span], paths[span], gallery, count, scoring):
            best: dict[object, Match] = {}
            for at, score, cosine in ranking:
                identity, path = gallery.identities[at] or None, gallery.paths[at]
                if (key := identity if per_identity and identity else at) not in best:
                    accepted = None if threshold is None else cosine >= threshold
                    best[key] = Match(at, Path(path) if path else None, score, identity, accepted)
                if len(best) == top_k:
                    break
            yield list(best.values())


def _rankings(
    queries: Tensor, paths: Sequence[str], gallery: Entries, count: int, scoring: ScoringConfig
) -> Iterator[list[tuple[int, float, float]]]:
    """Yield the position, score and cosine of each query's `count` best images, and leave out its own file."""
    with full_precision(queries.device):
        scores, positions = nearest_rows(queries, gallery.vectors, count)
        if not (scores < 1.1).all():
            raise RecipeError("Some cosines are out of range: the model has diverged, or the gallery is damaged.")
        found = zip(paths, scores.numpy(), positions.numpy(), strict=True)
        own = np.array([_own_position(gallery, *each) for each in found], np.int64)
        cosines = scores
        if scoring.rerank and len(queries):
            scores, positions, cosines = _reranked(queries, own, gallery, positions.shape[1], scoring)
    for itself, *row in zip(own, positions, scores, cosines, strict=True):
        yield [match for match in zip(*(each.tolist() for each in row), strict=True) if match[0] != itself]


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
