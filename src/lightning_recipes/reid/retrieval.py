"""Ranks a gallery for each query, under the standard protocol of re-identification."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_recipes.base import ranks
from lightning_recipes.reid.config import Distance

METRICS = ("rank1", "rank5", "rank10", "map", "minp")

JUNK = -1
"""The identity of a gallery image that counts neither for nor against any query."""

Similarity = Callable[[slice], Tensor]
"""The similarities of a run of queries to the whole gallery, in a tensor that the caller may overwrite."""

# Similarities held at a time. Fewer rows than this would slow the matrix product.
_CHUNK_ELEMENTS, _FEWEST_ROWS = 2**22, 128

# MKL takes up to twice as long over one very wide product as over its parts.
_PRODUCT_WIDTH = 2048


@dataclass(frozen=True)
class Labels:
    """The labels of the queries or of the gallery. Where there are no cameras, each image is a camera of its own."""

    identities: np.ndarray
    cameras: np.ndarray


def chunks(count: int, width: int) -> list[slice]:
    size = max(_FEWEST_ROWS, _CHUNK_ELEMENTS // max(1, width))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def own_chunks(count: int, width: int, shared: bool) -> list[slice]:
    """Returns the chunks, or this rank's part of them if `shared`. They are the same on any number of ranks."""
    spans = chunks(count, width)
    return spans[ranks.rank() :: ranks.world_size()] if shared else spans


def similarity_by(distance: Distance, queries: Tensor, gallery: Tensor) -> Similarity:
    """Returns the cosines, or the negated Euclidean distances."""
    if distance == "cosine":
        return cosine_similarity(queries, gallery)
    # The squares that the distance is computed from would lose its digits far from the origin.
    known = gallery.float() - (centre := gallery.float().mean(0))
    return lambda span: torch.cdist(queries[span].float() - centre, known).neg_()


def cosine_similarity(queries: Tensor, gallery: Tensor) -> Similarity:
    parts = functional.normalize(gallery.float()).split(_PRODUCT_WIDTH)

    def similarity(span: slice) -> Tensor:
        some = functional.normalize(queries[span].float())
        cosines = some.new_empty(len(some), len(gallery))
        for part, columns in zip(parts, cosines.split(_PRODUCT_WIDTH, 1), strict=True):
            torch.mm(some, part.T, out=columns)
        return cosines

    return similarity


def has_match(queries: Labels, gallery: Labels) -> np.ndarray:
    """Returns, for each query, whether the gallery shows its identity from another camera."""
    if not len(gallery.identities):
        return np.zeros(len(queries.identities), bool)
    order = np.lexsort((gallery.cameras, gallery.identities))
    first, last = (np.searchsorted(gallery.identities[order], queries.identities, side) for side in ("left", "right"))
    lowest, highest = (gallery.cameras[order].take(at, mode="clip") for at in (first, last - 1))
    return (queries.identities != JUNK) & (first < last) & ((lowest != queries.cameras) | (highest != queries.cameras))


def score(similarity: Similarity, queries: Labels, gallery: Labels, *, shared: bool = False) -> dict[str, float]:
    """Returns the retrieval scores. If `shared`, every rank calls it alike and does a part of the work."""
    mine = own_chunks(len(queries.identities), len(gallery.identities), shared)
    found = dict(_match_places(similarity, mine, queries, gallery))
    if shared:
        found = {query: places for part in ranks.gather(found) for query, places in part.items()}
    counts = {"count": len(found), "unmatched": len(queries.identities) - len(found)}
    if not found:
        return counts | dict.fromkeys(METRICS, float("nan"))
    lists = [found[query] for query in sorted(found)]
    sizes, places = np.array([len(places) for places in lists]), np.concatenate(lists)
    starts = sizes.cumsum() - sizes
    precision = (np.arange(1, len(places) + 1) - np.repeat(starts, sizes)) / places
    means = {f"rank{k}": np.heaviside(k - places[starts], 1) for k in (1, 5, 10)}
    means |= {"map": np.add.reduceat(precision, starts) / sizes, "minp": precision[starts + sizes - 1]}
    return counts | {name: float(values.mean()) for name, values in means.items()}


def each_query(
    similarity: Similarity, queries: Labels, gallery: Labels
) -> Iterator[tuple[int, float, np.ndarray | None]]:
    """Yields each query's best gallery image, their similarity, and its matches' places if it has any."""
    for span in chunks(len(queries.identities), len(gallery.identities)):
        rows = similarity(span)
        places = dict(_match_places(lambda _, rows=rows: rows, [span], queries, gallery))  # type: ignore[misc]
        for query, row in enumerate(rows.numpy(), span.start):
            is_own = (gallery.identities == queries.identities[query]) & (gallery.cameras == queries.cameras[query])
            row[is_own] = -np.inf
            yield int(row.argmax()), float(row.max()), places.get(query)


def _match_places(
    similarity: Similarity, spans: list[slice], queries: Labels, gallery: Labels
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each query that has matches, with their places in its ranking, ascending from 1."""
    order = np.argsort(gallery.identities, kind="stable")
    cameras, junk = gallery.cameras[order], np.flatnonzero(gallery.identities == JUNK)
    first, last = (np.searchsorted(gallery.identities[order], queries.identities, side) for side in ("left", "right"))
    possible = has_match(queries, gallery)
    for span in spans:
        rows = similarity(span).numpy(force=True)
        rows[:, junk] = -np.inf
        for query in np.flatnonzero(possible[span]) + span.start:
            row, same = rows[query - span.start], slice(first[query], last[query])
            elsewhere = cameras[same] != queries.cameras[query]
            row[order[same][~elsewhere]] = -np.inf
            yield int(query), _places(row, order[same][elsewhere])


def _places(row: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Returns the matches' places.

    A place counts the images ahead, so only those ahead of the worst match are sorted.
    """
    values = row[matches]
    ahead = row[row >= values.min()]
    if not len(ahead):  # A diverged network's NaN must not pass for a perfect ranking.
        return np.full(len(matches), np.nan)
    ahead.sort()
    after = ahead.searchsorted(values, "right")
    places = len(ahead) + 1 - after
    for tied in (after - ahead.searchsorted(values) > 1).nonzero()[0]:
        places[tied] += np.count_nonzero(row[: matches[tied]] == values[tied])
    places.sort()
    return places
