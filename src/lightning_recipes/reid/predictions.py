"""The table of `evaluate predictions=FILE`: a row for each query, or for each listed pair."""

import numpy as np

from lightning_recipes.core.scoring import Columns, Records
from lightning_recipes.reid.config import Distance
from lightning_recipes.reid.data import PairSamples, RetrievalSamples
from lightning_recipes.reid.metrics import in_file_order, label_table, listed_pairs, sides_of
from lightning_recipes.reid.retrieval import each_query, similarity_by


def query_columns(records: Records, samples: RetrievalSamples, distance: Distance) -> Columns:
    """A query that has no possible match gets no rank and no average precision."""
    features, *known = in_file_order(records)
    queries, gallery, (asking, known_labels) = sides_of(label_table(*known))
    positions = records["position"].sort().values.numpy()
    similarity = similarity_by(distance, features[queries], features[gallery])
    best, scores, places = zip(*each_query(similarity, asking, known_labels), strict=True)
    return {
        "path": [samples.query_files.path(at) for at in positions[queries].tolist()],
        "label": list(map(samples.identity, asking.identities)),
        "predicted": [samples.identity(known_labels.identities[at]) for at in best],
        "score": list(scores),
        "match": [samples.gallery_files.path(int(positions[gallery[at]]) - samples.gallery_start) for at in best],
        "rank": [None if each is None else each[0].item() for each in places],
        "average_precision": [None if each is None else (np.arange(1, len(each) + 1) / each).mean() for each in places],
    }


def pair_columns(records: Records, samples: PairSamples) -> Columns:
    firsts, cosines, same, folds = listed_pairs(records)
    first, second = (list(map(samples.files.path, records["index"][firsts + side].tolist())) for side in (0, 1))
    return {"path": first, "other": second, "same": same.tolist(), "score": cosines.tolist(), "fold": folds.tolist()}
