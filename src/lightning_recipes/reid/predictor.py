"""A trained embedding, ready to use, and what the `predict` command writes with it: a gallery or matches."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Lock

import numpy as np
import torch
from lightning_utilities.core.overrides import is_overridden
from torch import Tensor, nn

from lightning_recipes.base.cache import file_stamp
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.outputs import Outputs, csv_header
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import format_cell, write_csv
from lightning_recipes.core.predictor import OnnxForm, Predictor, as_list, path_of
from lightning_recipes.core.writing import TABLE, VECTORS, Journal, WriteJob, embedding_cells, output_folder
from lightning_recipes.data.images import ImageSource
from lightning_recipes.data.listing import FileList
from lightning_recipes.data.scanning import warn_of_conversion
from lightning_recipes.networks.features import unit_length
from lightning_recipes.networks.probing import output_of
from lightning_recipes.reid.config import ReidentifierOptions, ScoringConfig
from lightning_recipes.reid.facts import ReidFacts, model_id_for
from lightning_recipes.reid.gallery import storage
from lightning_recipes.reid.gallery.gallery import (
    IdentityGallery,
    Images,
    embed_all,
    embeds_alike,
    gallery_images,
    identities_of,
    is_saved_gallery,
    require_images,
    search,
    usable_entries,
)
from lightning_recipes.reid.gallery.search import Embedding, Match, find_matches, identity_sizes
from lightning_recipes.reid.gallery.storage import Entries, Saved, Vectors
from lightning_recipes.reid.gallery.strangers import OwnStrangers
from lightning_recipes.reid.networks import over_views
from lightning_recipes.reid.verification import CALIBRATING, Threshold, read_calibration
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec

_MATCH_COLUMNS = ["query", "rank", "match", "score", "identity", "accepted"]
_RELEASED_COLUMNS = _MATCH_COLUMNS[:4]


class Reidentifier(Predictor):
    """`forward` gives embeddings of length 1."""

    def __init__(
        self, network: nn.Module, spec: InputSpec, scoring: ScoringConfig, facts: ReidFacts | None = None
    ) -> None:
        super().__init__(network, spec)
        self.scoring, self.features = scoring, output_of(network, spec).shape[1]
        self.model_id = model_id_for(network, spec, scoring.flip, facts.model_id if facts else None)
        self._facts = facts or ReidFacts()
        self._calibration, self._is_calibrated = self._facts.calibration, False

    def forward(self, images: Tensor) -> Tensor:
        return unit_length(over_views(self.network, self.normalize(images), self.scoring.flip))

    def onnx_form(self) -> OnnxForm:
        return OnnxForm("embeddings", {"model_id": self.model_id, "calibration": self._calibration})

    def plain_weights(self) -> dict[str, Tensor]:
        return {key.removeprefix("backbone."): tensor for key, tensor in super().plain_weights().items()}

    def predict(self, images: ImageSource | Iterable[ImageSource]) -> list[Embedding]:
        images = as_list(images)
        return [Embedding(path_of(i), vector.numpy()) for i, vector in zip(images, self.outputs(images), strict=True)]

    def match(
        self,
        queries: Images,
        gallery: str | os.PathLike[str] | IdentityGallery | Iterable[ImageSource],
        top_k: int = 10,
        false_accept: float | None = None,
        per_identity: bool = False,
    ) -> list[list[Match]]:
        """Return each query's best matches in a saved gallery, a folder or some images. A file never matches itself."""
        checked(ReidentifierOptions, {"top_k": top_k, "false_accept": false_accept})
        if isinstance(gallery, str | os.PathLike):
            gallery = IdentityGallery.open(gallery, self)
        if isinstance(gallery, IdentityGallery):
            if (maker := gallery.model.model_id) != self.model_id:
                raise RecipeError(f"The gallery was made by {maker.contrast(self.model_id)}.")
            # Passed only where it is set, since a user's subclass may not take it.
            return gallery.match(queries, top_k, false_accept, **({"per_identity": True} if per_identity else {}))
        images = as_list(gallery)
        paths, unknown = [str(path_of(image) or "") for image in images], [""] * len(images)
        entries = Entries(Vectors.of(embed_all(self, images).numpy()), paths, unknown, unknown)
        require_images(entries)
        threshold = None if false_accept is None else self.threshold(false_accept, identity_sizes(unknown))
        return search(self, entries, queries, top_k, threshold)

    def calibrate(self, scores: str | os.PathLike[str]) -> None:
        """Take thresholds from the set that `evaluate` scored into this JSON file, and from nothing else."""
        self._calibration, self._is_calibrated = read_calibration(absolute(scores)), True

    def threshold(self, false_accept: float, sizes: Sequence[int] | np.ndarray = (1,)) -> float:
        """Return the cosine that this share of strangers reach, where the identities have so many images each.

        By default that is one image, as when two photos are compared.
        """
        checked(ReidentifierOptions, {"false_accept": false_accept})
        if (calibration := self._calibration) is None:
            raise RecipeError(
                "false_accept needs validation scores, and this model has none: it was saved by release 0.1 or "
                f"without a validation, or its weights come from elsewhere. {CALIBRATING}"
            )
        if calibration.model != self.model_id:
            raise RecipeError(
                f"The validation scores for false_accept are of {calibration.model.contrast(self.model_id)}. "
                + CALIBRATING
            )
        return calibration.threshold(false_accept, np.asarray(sizes))

    def threshold_finder(self, identities: Sequence[str], false_accept: float) -> Callable[[Entries], Threshold]:
        """Returns what finds a gallery's threshold. It raises at once if nothing can, before any image is embedded.

        The gallery's own identities are asked first, since they look more like its strangers than a validation set.
        """
        rate = float(checked(ReidentifierOptions, {"false_accept": false_accept}).false_accept or 0)
        is_chosen = self._is_calibrated or is_overridden("threshold", self, Reidentifier)
        trained, own = self._facts.trained_identities, None
        # An older run does not say whom it was trained on, so a gallery's own identities might flatter it.
        if not (is_chosen or (trained is None and self._calibration)):
            own = OwnStrangers(identities, trained, rate)
        if own and own.are_enough:
            return own.threshold
        try:
            cosine = self.threshold(rate, sizes := identity_sizes(identities))
        except RecipeError as error:
            raise RecipeError(f"{own.shortfall()} {error}" if own else str(error)) from None
        evidence, pairs = "the validation scores", self._calibration and self._calibration.curves[0].independent
        if self._facts.validates_on_trained and not is_chosen:
            evidence, pairs = f"{evidence}. Those are of identities that were trained on, so it may be more", None
        return lambda _: Threshold(cosine, rate, evidence, pairs / len(sizes) if pairs else None)

    def write(self, files: FileList, output: Path, options: ReidentifierOptions, job: WriteJob | None = None) -> None:
        job = job or WriteJob(overwrite=True)
        if options.calibration and options.false_accept is None:
            raise RecipeError("calibration turns a rate into a threshold, so it needs false_accept=X.")
        if options.gallery is None:
            for key in sorted({"top_k", "false_accept", "per_identity"} & options.model_fields_set):
                raise RecipeError(f"{key} is for matches, so it needs gallery=DIR.")
            folder = output_folder(output, "a folder for embeddings.npy and paths.csv. For matches, add gallery=DIR")
            _enrol(self, files, folder, job, options.append)
            return
        if options.append:
            raise RecipeError("append adds to the gallery that `output` names, so it takes no gallery=DIR.")
        if output.suffix.lower() != ".csv":
            output = output_folder(output, "a .csv file or a folder") / "matches.csv"
        if options.calibration:
            self.calibrate(options.calibration)
        _write_matches(self, files, output, options, job)

    def journaled(self, files: Sequence[Path], target: Path, job: WriteJob) -> AbstractContextManager[Journal]:
        """Embed the files into a journal beside `target`, from which a stopped job continues."""
        return self._journaled(files, target, ["embedding"], embedding_cells, job, self.scoring.flip)


class _JournalTable:
    """A journal's vectors by the images' positions, read as they are needed."""

    def __init__(self, journal: Journal, count: int, width: int) -> None:
        self.journal, self.shape = journal, (count, width)
        self._reading = Lock()  # The search has several threads, and the journal one file position.

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        with self._reading:
            return np.stack([self.journal.vector(at) for at in positions])


def _enrol(model: Reidentifier, files: FileList, folder: Path, job: WriteJob, append: bool) -> None:
    """Make `folder` the gallery of these files, or add them to it. It keeps the embeddings of the unchanged ones."""
    paths, stamps, source = list(map(str, files)), list(map(file_stamp, files)), job.source or files.folder
    with storage.editing(folder, model.features, job.overwrite) as saved:
        given = dict(zip(paths, identities_of(files, job.label_file), strict=True))
        earlier = _reusable_entries(saved, folder, model, job.overwrite, append)
        known = {path: at for at, path in enumerate(earlier.paths) if path}
        if append:  # A file that comes alone, or without its folder, does not say who is in it.
            given |= {path: earlier.identities[at] for path, at in known.items() if given.get(path) == ""}
        if append and any(earlier.identities) and not any(given.values()):
            warn("The new images have no identity. Give a folder that holds a folder for each, or a label file.")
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


def _reusable_entries(saved: Saved, folder: Path, model: Reidentifier, overwrite: bool, append: bool) -> Entries:
    """Return the sound entries of a saved gallery, if this model made them."""
    sound, maker = saved.entries, saved.model
    sound = sound.subset(np.delete(np.arange(len(sound)), saved.damaged_rows).tolist())
    if append and saved.error:
        raise saved.error
    if append and len(sound):
        return usable_entries(Saved(sound, maker), folder, model)
    if maker == model.model_id and embeds_alike(sound, model) is not False:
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


def _write_matches(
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
    paths, rate = list(map(str, files)), options.false_accept
    if rate:
        model.threshold_finder(identities, rate)  # It may refuse the rate.
    images, rows = _gallery_then_queries(queries, files)
    with model.journaled(images, target, job) as journal:
        vectors, read = Vectors.of(_JournalTable(journal, len(images), model.features)), journal.finished()
        stored, usable = read[read < len(paths)].tolist(), np.flatnonzero(np.isin(rows, read))
        gallery = saved or Entries(vectors, paths, identities, [""] * len(paths)).subset(stored)
        job.require_some(min(len(gallery), len(usable)))
        asked = [str(queries[at]) for at in usable]
        features = torch.from_numpy(vectors[rows[usable]])
        if threshold := model.threshold_finder(gallery.identities, rate)(gallery) if rate else None:
            say(str(threshold))
        cosine = threshold.cosine if threshold else None
        found = find_matches(features, asked, gallery, options.top_k, cosine, model.scoring, options.per_identity)
        lines = (
            list(map(format_cell, (query, rank, match.path, match.score, match.identity, match.accepted)))
            for query, matches in zip(asked, found, strict=True)
            for rank, match in enumerate(matches, 1)
        )
        with outputs.writing():
            write_csv(target, _MATCH_COLUMNS, lines)


def _gallery_then_queries(queries: FileList, gallery: FileList) -> tuple[list[Path], np.ndarray]:
    """Return the gallery and then the queries that are not in it, and each query's place among those."""
    known = {os.path.realpath(path): position for position, path in enumerate(gallery)}
    rows = np.array([known.get(os.path.realpath(path), -1) for path in queries], np.int64)
    others = np.flatnonzero(rows < 0)
    rows[others] = len(gallery) + np.arange(len(others))
    return [*gallery, *(queries[at] for at in others.tolist())], rows
