"""The retrieval and verification scores as torchmetrics `Metric`s, and k-reciprocal re-ranking."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.reid.config import Distance, ScoringConfig
from lightning_recipes.reid.retrieval import (
    METRICS,
    Labels,
    Similarity,
    chunks,
    cosine_similarity,
    score,
    similarity_by,
)
from lightning_recipes.reid.verification import (
    BINS,
    AllPairs,
    Curve,
    bin_of,
    curves_of_list,
    curves_of_set,
    error_rates,
)
from lightning_recipes.schema.section import checked

_NO_CAMERA = -(2**62)


def retrieval_scores(
    query_features: Any,
    query_identities: Any,
    gallery_features: Any,
    gallery_identities: Any,
    *,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    distance: Distance = "cosine",
) -> dict[str, float]:
    """Returns `rank1`, `rank5`, `rank10`, `map` and `minp` from tensors or arrays, by `cosine` or `euclidean`.

    Left out of a query's gallery are junk (identity -1) and images of its own identity and camera. Ties go to
    the earlier image. `count` is the queries scored, and `unmatched` those that have no possible match.
    To score a set against itself, give each image a camera of its own.
    """
    if (query_cameras is None) != (gallery_cameras is None):
        raise RecipeError("Give the cameras of both the queries and the gallery, or of neither.")
    features, labels = [], []
    sides = (query_features, query_identities, query_cameras), (gallery_features, gallery_identities, gallery_cameras)
    for side, (vectors, identities, cameras) in enumerate(sides):
        cameras = np.full(len(identities), side) if cameras is None else cameras
        if not len(vectors) == len(identities) == len(cameras):
            raise RecipeError("Each embedding needs one identity and, where there are cameras, one camera.")
        features.append(torch.as_tensor(vectors).detach())
        labels.append(Labels(*(torch.as_tensor(values).numpy(force=True) for values in (identities, cameras))))
    distance = checked(ScoringConfig, {"distance": distance}).distance
    return score(similarity_by(distance, *features), labels[0], labels[1])


def label_table(
    identities: Tensor, cameras: Tensor | None, is_query: Tensor | None, in_gallery: Tensor | None
) -> Tensor:
    identities = identities.long()
    given = ((identities, 0), (cameras, _NO_CAMERA), (is_query, 1), (in_gallery, 1))
    columns = [torch.full_like(identities, default) if each is None else each for each, default in given]
    return torch.stack([column.long() for column in columns], 1)


def sides_of(table: Tensor) -> tuple[np.ndarray, np.ndarray, tuple[Labels, Labels]]:
    """Returns the rows of a `label_table` that are queries, those that are the gallery, and the labels of both."""
    identities, cameras, is_query, in_gallery = table.T.numpy(force=True)
    cameras = np.where(cameras == _NO_CAMERA, _NO_CAMERA - np.arange(len(cameras)), cameras)
    queries, gallery = np.flatnonzero(is_query), np.flatnonzero(in_gallery)
    labels = Labels(identities[queries], cameras[queries]), Labels(identities[gallery], cameras[gallery])
    return queries, gallery, labels


class _EmbeddingScores(Metric):
    """Collects a set's embeddings with their labels."""

    is_differentiable, full_state_update = False, False
    embeddings: list[Tensor]
    labels: list[Tensor]

    def __init__(self, shared: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shared = shared
        for name in ("embeddings", "labels"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(
        self,
        embeddings: Tensor,
        identities: Tensor,
        cameras: Tensor | None = None,
        is_query: Tensor | None = None,
        in_gallery: Tensor | None = None,
    ) -> None:
        """Adds a batch. By default each image is both a query and in the gallery, and has a camera of its own."""
        self.embeddings.append(embeddings)
        self.labels.append(label_table(identities, cameras, is_query, in_gallery))

    def _features(self) -> Tensor:
        """Returns all the embeddings. A single part is not copied, since it may take gigabytes."""
        is_whole = isinstance(self.embeddings, list) and len(self.embeddings) == 1
        return self.embeddings[0] if is_whole else dim_zero_cat(self.embeddings)


class RetrievalScores(_EmbeddingScores):
    """Computes `retrieval_scores` as a Metric: `update` takes embeddings, and `compute` gives a mapping of scores.

    Args:
        scoring: The `scoring.*` keys of a recipe. With `rerank`, scores such as `map_reranked` are added.
        shared: Every rank holds all the embeddings when it computes, and so does a part of the work.
        **kwargs: Those of every Metric.
    """

    higher_is_better = True

    def __init__(
        self, scoring: ScoringConfig | Mapping[str, Any] | None = None, shared: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(shared, **kwargs)
        self.scoring = checked(ScoringConfig, scoring, "scoring.")

    def compute(self) -> dict[str, Tensor]:
        features, (queries, gallery, labels) = self._features(), sides_of(dim_zero_cat(self.labels))
        similarity = similarity_by(self.scoring.distance, features[queries], features[gallery])
        scores = score(similarity, *labels, shared=self.shared)
        if self.scoring.rerank and scores["count"]:
            reranked = score(
                reranked_similarity(features.cpu(), queries, gallery, self.scoring), *labels, shared=self.shared
            )
            scores |= {f"{name}_reranked": reranked[name] for name in METRICS}
        return _as_tensors(scores)


class VerificationScores(_EmbeddingScores):
    """The equal error rate `eer`, and the true-accept rates `tar_1e-1`, `tar_1e-2` and so on, over all pairs.

    It takes the `update` of `RetrievalScores` and leaves out the same pairs.

    Args:
        shared: Every rank holds all the embeddings when it computes, and so does a part of the work.
        **kwargs: Those of every Metric.
    """

    def compute(self) -> dict[str, Tensor]:
        features, (queries, gallery, labels) = self._features(), sides_of(dim_zero_cat(self.labels))
        if not features.isfinite().all():
            return _as_tensors({"eer": np.nan})
        similarity = cosine_similarity(features[queries], features[gallery])
        return _as_tensors(error_rates(AllPairs(similarity, *labels, shared=self.shared)))


def _as_tensors(scores: Mapping[str, float]) -> dict[str, Tensor]:
    return {name: torch.tensor(v, dtype=None if isinstance(v, int) else torch.float64) for name, v in scores.items()}


def reranked_similarity(
    features: Tensor, queries: np.ndarray, gallery: np.ndarray, config: ScoringConfig
) -> Similarity:
    """Returns 1 − the distance after k-reciprocal re-ranking (Zhong et al., 2017).

    `queries` and `gallery` index `features`, and may share images. The matrices are sparse, so that no images × images
    array is held.
    """
    features = functional.normalize(features.float())
    nearest, farthest = _neighbours(features, max(config.rerank_k1 + 1, config.rerank_k2))
    codes = _encode(features, farthest, _expanded(nearest, config.rerank_k1))
    averaged = _links(nearest[:, : config.rerank_k2])
    codes = (averaged @ codes) / min(config.rerank_k2, len(features))
    by_column, gallery_features = codes[gallery].tocsc(), features[gallery]

    def similarity(span: slice) -> Tensor:
        some = queries[span]
        shared = torch.from_numpy(np.stack([_intersection(codes, query, by_column) for query in some]))
        original = (2 - 2 * features[some] @ gallery_features.T) / farthest[some, None]
        return 1 - torch.lerp(1 - shared / (2 - shared), original, config.rerank_lambda)

    return similarity


def _neighbours(features: Tensor, count: int) -> tuple[np.ndarray, Tensor]:
    """Returns each image's nearest, itself first, and its squared distance to the farthest."""
    # Filled in place: small results that lay between the large freed blocks would keep malloc from reusing those.
    nearest = torch.empty(len(features), min(count, len(features)), dtype=torch.int64)
    farthest = features.new_empty(len(features))
    for span in chunks(len(features), len(features)):
        cosines = features[span] @ features.T
        farthest[span] = (2 - 2 * cosines.amin(1)).clamp_min(1e-6)
        cosines.diagonal(span.start).fill_(2)  # Also ahead of its own copies.
        nearest[span] = cosines.topk(nearest.shape[1]).indices
    return nearest.numpy(), farthest


def _links(nearest: np.ndarray) -> sparse.csr_array:
    count, each = nearest.shape
    starts = np.arange(count + 1) * each
    return sparse.csr_array((np.ones(nearest.size, np.float32), nearest.flatten(), starts), (count, count))


def _expanded(nearest: np.ndarray, k: int) -> sparse.csr_array:
    """Returns each image's reciprocal neighbours, joined by their own closer ones where over two thirds are shared."""
    wide, close = (links.multiply(links.T) for links in (_links(nearest[:, : n + 1]) for n in (k, round(k / 2))))
    shared = (wide @ close.T).multiply(wide).tocsr()
    shared.data = (3 * shared.data > 2 * close.sum(1)[shared.indices]).astype(np.float32)
    return ((wide + shared @ close) > 0).tocsr()


def _encode(features: Tensor, farthest: Tensor, members: sparse.csr_array) -> sparse.csr_array:
    """Returns rows that sum to 1, with more weight on nearer members."""
    rows, columns = members.nonzero()
    cosines = features.new_empty(len(rows))
    for span in chunks(len(rows), features.shape[1]):
        cosines[span] = torch.linalg.vecdot(features[rows[span]], features[columns[span]])
    weights = ((2 * cosines - 2) / farthest[rows]).exp().numpy()
    weights /= np.bincount(rows, weights)[rows]
    return sparse.csr_array((weights, (rows, columns)), members.shape)


def _intersection(codes: sparse.csr_array, query: int, gallery: sparse.csc_array) -> np.ndarray:
    """Returns the sum of the element-wise minimum of the query's code and each gallery image's."""
    own = slice(*codes.indptr[query : query + 2])
    theirs = gallery[:, codes.indices[own]]
    smaller = np.minimum(theirs.data, np.repeat(codes.data[own], np.diff(theirs.indptr)))
    return np.bincount(theirs.indices, smaller, gallery.shape[0]).astype(np.float32)


def is_list(records: Mapping[str, Tensor]) -> bool:
    return "pair" in records


def in_file_order(records: Mapping[str, Tensor]) -> list[Any]:
    """Return the arguments of `RetrievalScores.update`. Ties are broken by the order of the files."""
    order = records["position"].argsort() if "position" in records else slice(None)
    keys = ("embedding", "label", "camera", "is_query", "in_gallery")
    return [records[key][order] if key in records else None for key in keys]


def listed_pairs(records: Mapping[str, Tensor]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the first image's row, the cosine, `same` and the fold of each pair whose images were both scored."""
    first = (records["pair"][:-1] == records["pair"][1:]).nonzero()[:, 0]
    vectors = functional.normalize(records["embedding"].float())
    cosines = torch.linalg.vecdot(vectors[first], vectors[first + 1])
    return first.numpy(), cosines.numpy(), records["same"][first].numpy(), records["fold"][first].numpy()


def _all_pairs(records: Mapping[str, Tensor], shared: bool) -> AllPairs:
    features, *known = in_file_order(records)
    queries, gallery, labels = sides_of(label_table(*known))
    return AllPairs(cosine_similarity(features[queries], features[gallery]), *labels, shared=shared)


def stranger_curves(records: Mapping[str, Tensor]) -> list[Curve]:
    """Every rank calls it. It is empty where the records have no pairs of different identities."""
    if "embedding" not in records or not records["embedding"].isfinite().all():
        return []
    if is_list(records):
        _, cosines, same, _ = listed_pairs(records)
        return curves_of_list(cosines[~same])
    return curves_of_set(_all_pairs(records, shared=True)) if "label" in records else []


def histograms(records: Mapping[str, Tensor]) -> np.ndarray:
    """Return what `AllPairs.histograms` does, on one rank."""
    if not is_list(records):
        return _all_pairs(records, shared=False).histograms()
    _, cosines, same, _ = listed_pairs(records)
    return np.stack([np.bincount(bin_of(cosines[kind]), minlength=BINS) for kind in (~same, same)])
