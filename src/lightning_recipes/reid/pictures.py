"""The pictures that a re-identification run shows in its report."""

import numpy as np

from lightning_recipes.core.pictures import Chart, Gallery, Picture, Tile, scored_samples, tile, training_samples
from lightning_recipes.core.scoring import Records
from lightning_recipes.reid.config import Distance
from lightning_recipes.reid.data import PairSamples, ReidDataModule, RetrievalSamples, TrainSamples
from lightning_recipes.reid.metrics import histograms, listed_pairs
from lightning_recipes.reid.module import ReidModule
from lightning_recipes.reid.retrieval import similarity_by

_QUERIES, _MATCHES = 8, 8
_PAIRS = 4
_BARS = 64
_NARROWEST = 92
"""The width of a tile under which a file's name takes two lines."""


def pictures(module: ReidModule, data: ReidDataModule) -> list[Picture]:
    found: list[Picture] = []
    for samples in scored_samples(module, data):
        records = module.records[samples.name]
        if not records["embedding"].isfinite().all():
            continue
        if isinstance(samples, RetrievalSamples):
            found.append(_ranked(samples, records, module.scoring_config.distance))
        elif isinstance(samples, PairSamples):
            found.append(_hardest(samples, records))
        found.append(_distributions(records))
    found.append(_training(data))
    height, width = module.spec.size or (1, 1)
    for picture in (picture for picture in found if isinstance(picture, Gallery)):
        picture.height = max(picture.height, min(2, height // width) * _NARROWEST)
    return found


def _training(data: ReidDataModule) -> Gallery:
    batch, samples = training_samples(data), data.train_set
    captions, note = [f"no. {label}" for label in batch["label"].tolist()], "With each one's identity."
    if isinstance(samples, TrainSamples):
        captions = [samples.caption(index) for index in batch["index"].tolist()]
        note = f"With each one's identity, and its path in {samples.files.folder}."
    return Gallery(title="Training samples", note=note, rows=[list(map(tile, batch["image"], captions))])


def _tile(samples: RetrievalSamples | PairSamples, index: int, text: str, right: bool | None = None) -> Tile:
    return tile(samples.sample(index, 0)["image"], f"{text}\n{samples.path(index)}", right)


def _ranked(samples: RetrievalSamples, records: Records, distance: Distance) -> Gallery:
    """Shows queries at even spaces through the set, so that the choice flatters nothing."""
    queries, indices, rows = records["is_query"].nonzero()[:, 0], records["index"].tolist(), []
    similarity = similarity_by(distance, records["embedding"], records["embedding"])
    for query in queries[np.unique(np.linspace(0, len(queries) - 1, _QUERIES).astype(int))]:
        same = records["label"] == records["label"][query]
        allowed = (records["in_gallery"] & ~(same & (records["camera"] == records["camera"][query]))).nonzero()[:, 0]
        scores, places = similarity(slice(query, query + 1))[0, allowed].topk(min(_MATCHES, len(allowed)))
        found = zip(allowed[places], scores, strict=True)
        matches = [_tile(samples, indices[at], f"{score:.2f}", bool(same[at])) for at, score in found]
        rows.append([_tile(samples, indices[query], "query"), *matches])
    folders = " and ".join(dict.fromkeys(str(files.folder) for files in (samples.query_files, samples.gallery_files)))
    measure = "cosine" if distance == "cosine" else "negated distance"
    note = (
        f"Best first, with their {measure} and their path in {folders}. A solid green frame is the same identity, a "
        "dashed red one another."
    )
    return Gallery(title="Queries and their matches", note=note, rows=rows)


def _hardest(samples: PairSamples, records: Records) -> Gallery:
    firsts, cosines, same, _ = listed_pairs(records)
    order, indices, rows = cosines.argsort(), records["index"].tolist(), []
    for word, pairs in (("same", order[same[order]]), ("different", order[~same[order]][::-1])):
        shown = [(firsts[pair] + side, f"{word} {cosines[pair]:.2f}") for pair in pairs[:_PAIRS] for side in (0, 1)]
        rows.append([_tile(samples, indices[at], text) for at, text in shown])
    note = (
        "The least alike pairs of one identity, then the most alike pairs of two. Each image has the pair's cosine "
        f"and its own place in {samples.files.folder}."
    )
    return Gallery(title="Hardest pairs", note=note, rows=rows)


def _distributions(records: Records) -> Chart:
    counts = histograms(records).reshape(2, _BARS, -1).sum(2)
    cosines = ((np.arange(_BARS) + 0.5) * 2 / _BARS - 1).tolist()
    kinds = zip(("different identities", "same identity"), counts, strict=True)
    lines = {f"{kind} ({row.sum():,} pairs)": (cosines, (row / row.sum()).tolist()) for kind, row in kinds if row.any()}
    note = "The share of each kind of pair at each cosine. Where the two overlap, no threshold tells them apart."
    return Chart(title="Same or different", note=note, x_label="cosine", lines=lines)
