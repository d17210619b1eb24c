"""The page of an audit."""

import os
from pathlib import Path

import numpy as np

from lightning_recipes.classification.audit import Audit
from lightning_recipes.core.pictures import tile
from lightning_recipes.data.images import read_image
from lightning_recipes.data.table import parted
from lightning_recipes.reporting.rendering import render
from lightning_recipes.schema.spec import PixelRange

_LABELS, _PAIRS, _OUTLIERS = 60, 48, 30


def write_audit_page(found: Audit, target: Path, pixel_range: PixelRange | None) -> None:
    data, pairs, labels = found.data, found.duplicates, found.data.label_names()
    paths, splits = data.paths(), data.split_names()
    above = Path(os.path.commonpath([Path(path).parent for path in (min(paths), max(paths))]))

    def named(label: str) -> str:
        return (", ".join(parted(label)) or "no tag") if data.multi_label else label

    def card(index: int) -> dict[str, object]:
        images = data.images
        return {
            "picture": tile(read_image(images.source(index), 3, images.where(index), pixel_range)).png_or_jpeg,
            "path": Path(paths[index]).relative_to(above).as_posix(),
            "label": named(labels[index]),
            "split": splits[index],
        }

    across, unlike, disputed = found.differ(splits), found.differ(labels), found.disputed
    # Those that spoil a score or contradict each other matter most.
    urgent = np.argsort(~(across | unlike), kind="stable")[:_PAIRS]
    render(
        "audit.html",
        target,
        above=above,
        counts={
            "images": len(labels),
            "labels": len(disputed),
            "pairs": len(across),
            "outliers": len(found.outliers),
        },
        labels=[(card(at), named(found.suggested[at]), found.scores[at]) for at in disputed[:_LABELS].tolist()],
        pairs=[(card(int(pairs.first[n])), card(int(pairs.second[n])), pairs.similarity[n]) for n in urgent],
        outliers=list(zip(map(card, found.outliers[:_OUTLIERS].tolist()), found.distances, strict=False)),
    )
