"""What the `predict` command writes: a gallery, or a table of matches."""

from __future__ import annotations

import os
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
import torch

from lightning_recipes.base.cache import file_stamp
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.outputs import Outputs, csv_header
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import write_csv
from lightning_recipes.core.writing import TABLE, VECTORS, Journal, WriteJob
from lightning_recipes.data.listing import FileList
from lightning_recipes.data.scanning import warn_of_conversion
from lightning_recipes.reid.config import ReidentifierOptions
from lightning_recipes.reid.gallery import storage
from lightning_recipes.reid.gallery.gallery import is_saved_gallery, usable_entries
from lightning_recipes.reid.gallery.identities import gallery_images, identities_of
from lightning_recipes.reid.gallery.search import find_matches, identity_sizes
from lightning_recipes.reid.gallery.storage import Entries, Saved, Vectors

if TYPE_CHECKING:
    from lightning_recipes.reid.predictor import Reidentifier

_MATCH_COLUMNS = ["query", "rank", "match", "score", "identity", "accepted"]
_RELEASED_COLUMNS = _MATCH_COLUMNS[:4]
_ACCEPTED = {True: "true", False: "false", None: ""}


class _JournalTable:
    """A journal's vectors by the images' positions, read as they are needed."""

    def __init__(self, journal: Journal, count: int, width: int) -> None:
        self.journal, self.shape = journal, (count, width)
        self._reading = Lock()  # The search has several threads, and the journal one file position.

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        with self._reading:
            return np.stack([self.journal.vector(at) for at in positions])


def enrol(model: Reidentifier, files: FileList, folder: Path, job: WriteJob, append: bool) -> None:
    """Make `folder` the gallery of these files, or add them to it. It keeps the embeddings of the unchanged ones."""
    paths, stamps, source = list(map(str, files)), list(map(file_stamp, files)), job.source or files.folder
    with storage.editing(folder, model.features, job.overwrite) as saved:
        given = dict(zip(paths, identities_of(files, job.label_file), strict=True))
        earlier = _reusable(saved, folder, model, job.overwrite, append)
        known = {path: at for at, path in enumerate(earlier.paths) if path}
        if append:  # A file that comes alone, or without its folder, does not say who is in it.
            given |= {path: earlier.identities[at] for path, at in known.items() if given.get(path) == ""}
        if saved.edited and not job.overwrite:
            _refuse_lost_edits(saved.entries, folder, given, None if append else files.folder)
        rows = np.array([known.get(path, -1) for path in paths], np.int64)
        stale = np.flatnonzero(
            [at < 0 or not now or earlier.stamps[at] != now for at, now in zip(rows, stamps, strict=True)]
        )
        rows[stale] = len(earlier) + np.arange(len(stale))
        job.reused = len(paths) - len(stale)

        def is_input(path: str) -> bool:
            return not append and (path in given or Path(path).is_relative_to(source))

        with model.journaled(files.subset(stale), folder / VECTORS, job) as journal:
            vectors = earlier.vectors + Vectors.of(_JournalTable(journal, len(stale), model.features))
            readable = np.delete(np.arange(len(paths)), stale[journal.pending()]).tolist()
            new = Entries(vectors.subset(rows), paths, [given[path] for path in paths], stamps).subset(readable)
            # What Python code added from memory has no file that could have been removed.
            enrolled = set(new.paths)
            kept = earlier.subset([at for at, p in enumerate(earlier.paths) if not p or (append and p not in enrolled)])
            entries = kept + new if append else new + kept
            storage.write_gallery(folder, entries, model.model_id, saved, is_input, edited=append and saved.edited)
    if len(earlier):
        others = f"{len(kept):,} others kept" if append else f"{len(known.keys() - enrolled):,} dropped"
        say(f"Gallery  {len(new) - job.reused:,} embedded, {job.reused:,} unchanged, {others}")


def _reusable(saved: Saved, folder: Path, model: Reidentifier, overwrite: bool, append: bool) -> Entries:
    """The sound entries of a saved gallery, if this model made them."""
    sound, maker = saved.entries, saved.model
    sound = sound.subset(np.delete(np.arange(len(sound)), saved.damaged_rows).tolist())
    if append and saved.error:
        raise saved.error
    if append and len(sound):
        return usable_entries(Saved(sound, maker), folder, model)
    if maker == model.model_id:
        return sound
    if maker and "" in sound.paths and not overwrite:
        raise RecipeError(
            f"The gallery in {folder} was made by {maker.contrast(model.model_id)}, and has images that were added "
            "from memory and cannot be embedded again. Choose another output, or add overwrite=true to lose them."
        )
    if maker:
        say(f"Note     {folder} was made by {maker.contrast(model.model_id)}, so every image is embedded again.")
    return Entries.empty(model.features)


def _refuse_lost_edits(entries: Entries, folder: Path, given: dict[str, str], source: Path | None) -> None:
    """A file that is missing from the `source` folder was removed. One from elsewhere was added by someone."""
    lost = [
        path
        for path, identity in zip(entries.paths, entries.identities, strict=True)
        if (given[path] != identity if path in given else path and source and not Path(path).is_relative_to(source))
    ]
    if lost:
        raise RecipeError(
            f"The identities in {folder / TABLE} were edited, and those of {format_truncated(lost, 3)} would be "
            "lost. Put them in a label file, choose another output, or add overwrite=true to lose them."
        )


def write_matches(
    model: Reidentifier, queries: FileList, target: Path, options: ReidentifierOptions, job: WriteJob
) -> None:
    def is_own(path: Path) -> bool:
        return csv_header(path) in (_MATCH_COLUMNS, _RELEASED_COLUMNS)

    outputs = Outputs([target], is_own, "a table of matches", job.overwrite)
    source, files = absolute(str(options.gallery)), FileList(queries.folder, ())
    if saved := usable_entries(storage.read_gallery(source), source, model) if is_saved_gallery(source) else None:
        identities = saved.identities
    else:
        files, label_file = gallery_images(source)
        warn_of_conversion(files, model.spec.pixel_range)
        identities = identities_of(files, label_file)
    threshold, paths = _threshold(model, options, identities), list(map(str, files))
    images, rows = _one_table(queries, files)
    with model.journaled(images, target, job) as journal:
        vectors, read = Vectors.of(_JournalTable(journal, len(images), model.features)), journal.finished()
        stored, usable = read[read < len(paths)].tolist(), np.flatnonzero(np.isin(rows, read))
        gallery = saved or Entries(vectors, paths, identities, [""] * len(paths)).subset(stored)
        job.require_some(min(len(gallery), len(usable)))
        asked = [str(queries[at]) for at in usable]
        features = torch.from_numpy(vectors[rows[usable]])
        found = find_matches(features, asked, gallery, options.top_k, threshold, model.scoring)
        lines = (
            [query, rank, match.path, f"{match.score:.6f}", match.identity, _ACCEPTED[match.accepted]]
            for query, matches in zip(asked, found, strict=True)
            for rank, match in enumerate(matches, 1)
        )
        with outputs.writing():
            write_csv(target, _MATCH_COLUMNS, lines)


def _threshold(model: Reidentifier, options: ReidentifierOptions, identities: list[str]) -> float | None:
    if options.false_accept is None:
        return None
    threshold = model.threshold(options.false_accept, identity_sizes(identities))
    say(
        f"Accepting a cosine of {threshold:.3f} or more, which a share of {options.false_accept:g} of strangers are "
        f"expected to reach in this gallery of {len(identities):,} images."
    )
    return threshold


def _one_table(queries: FileList, gallery: FileList) -> tuple[list[Path], np.ndarray]:
    """The gallery and then the queries that are not in it, and each query's place among those."""
    known = {os.path.realpath(path): position for position, path in enumerate(gallery)}
    rows = np.array([known.get(os.path.realpath(path), -1) for path in queries], np.int64)
    others = np.flatnonzero(rows < 0)
    rows[others] = len(gallery) + np.arange(len(others))
    return [*gallery, *(queries[at] for at in others.tolist())], rows
