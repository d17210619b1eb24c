"""A gallery of known identities as Python code uses it, and where its images and their identities come from."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_recipes.base.cache import file_stamp
from lightning_recipes.base.console import progress, say, warn
from lightning_recipes.base.errors import Damaged, RecipeError, format_truncated, nearest
from lightning_recipes.base.paths import absolute, slashed
from lightning_recipes.core.predictor import as_list, path_of
from lightning_recipes.data.findings import Report, refuse
from lightning_recipes.data.formats.finding import stored_files, within_shard
from lightning_recipes.data.images import ImageSource
from lightning_recipes.data.labels.rows import RowMatcher
from lightning_recipes.data.labels.tables import read_table
from lightning_recipes.data.listing import (
    TABLE_SUFFIXES,
    FileList,
    StoredFiles,
    existing_folder,
    image_files,
    list_images,
    spread,
    visible_entries,
)
from lightning_recipes.data.table import ReadOptions
from lightning_recipes.reid.config import ReidentifierOptions, ScoringConfig
from lightning_recipes.reid.gallery import storage
from lightning_recipes.reid.gallery.search import SAME_IMAGE, Embedding, Match, find_matches
from lightning_recipes.reid.gallery.storage import TABLE, Entries, Saved, Vectors
from lightning_recipes.reid.verification import ModelId, Threshold
from lightning_recipes.schema.section import checked

Images = ImageSource | Embedding | Iterable[ImageSource | Embedding]
_PathLike = str | os.PathLike[str]

_TRIED_IMAGES = 8
_MARKET_NAME = re.compile(r"(?:([^/]*)/)?(-1|\d+)_c\d+[^/]*")
_NOBODY = ("-1", "0000")


class Embedder(Protocol):
    """What a gallery needs of a `Reidentifier`."""

    features: int
    model_id: ModelId
    scoring: ScoringConfig

    def outputs(self, images: Iterable[ImageSource]) -> Iterator[Tensor]: ...

    def threshold_finder(self, identities: Sequence[str], false_accept: float) -> Callable[[Entries], Threshold]: ...


class IdentityGallery:
    """Images of known identities, kept as their embeddings. A new one is empty, and `open` reads one.

    Wherever it takes images, it also takes the `Embedding` records of the model's `predict`.

    Args:
        model: What `load` returns for a re-identification checkpoint.
    """

    def __init__(self, model: Embedder) -> None:
        self.model = model
        self._folder: Path | None = None
        self._revision: object = None
        self._hold(Entries.empty(model.features))

    def _hold(self, entries: Entries) -> None:
        self._held, self._count = entries, len(entries)
        self._added: list[tuple[np.ndarray, str, str, str]] = []
        self._known_paths: set[str] | None = None

    @property
    def _entries(self) -> Entries:
        """All the entries. Those that `add` has collected join them only here, so that its cost stays constant."""
        if self._added:
            vectors, *columns = map(list, zip(*self._added, strict=True))
            entries = self._held + Entries(Vectors.of(np.stack(vectors)), *columns)
            latest = {path: at for at, path in enumerate(columns[0], len(self._held)) if path}
            self._hold(entries.subset([at for at, path in enumerate(entries.paths) if latest.get(path, at) == at]))
        return self._held

    def _read(self, folder: Path) -> None:
        saved = storage.read_gallery(folder)
        self._hold(usable_entries(saved, folder, self.model))
        self._folder, self._revision = folder, saved.revision

    @classmethod
    def open(cls, source: _PathLike, model: Embedder) -> "IdentityGallery":
        """Open a saved gallery, whose vectors stay on disk, or embed a folder of images or a label file."""
        gallery, source = cls(model), absolute(source)
        if is_saved_gallery(source):
            gallery._read(source)
        else:
            files, label_file = gallery_images(source)
            gallery.add(files, identities_of(files, label_file))
        return gallery

    def __len__(self) -> int:
        return self._count

    @property
    def paths(self) -> list[Path | None]:
        """Each image's path. One that was given in memory has none."""
        return [Path(path) if path else None for path in self._entries.paths]

    @property
    def identities(self) -> list[str | None]:
        """Each image's identity, where that is known."""
        return [identity or None for identity in self._entries.identities]

    def add(self, images: Images, identity: str | int | Iterable[str | int | None] | None = None) -> None:
        """Add images with one identity for all, or one for each. A file that is there already is replaced."""
        given = _as_images(images)
        each = [identity] * len(given) if isinstance(identity, str) or not np.iterable(identity) else list(identity)
        if len(each) != len(given):
            raise RecipeError(f"There are {len(each):,} identities for {len(given):,} images.")
        paths = _paths(given)
        # A record may be older than its file, so it gets no stamp.
        files = (None if isinstance(image, Embedding) else path_of(image) for image in given)
        stamps = [file_stamp(absolute(file)) if file else "" for file in files]
        names = ["" if name is None else str(name) for name in each]
        self._added += zip(embed_all(self.model, given).numpy(), paths, names, stamps, strict=True)
        if self._known_paths is None:
            self._known_paths = set(self._held.paths) - {""}
        new = set(filter(None, paths)) - self._known_paths
        self._known_paths |= new
        self._count += len(new) + paths.count("")

    def remove(self, paths: _PathLike | Iterable[_PathLike] = (), *, identity: str | int | None = None) -> int:
        """Remove these files' entries, or all those of an identity. Returns how many went."""
        held, name = self._entries, None if identity is None else str(identity)
        gone = set(_paths(as_list(paths)))
        for path in sorted(gone.difference(held.paths)):
            raise RecipeError(f"The gallery has no image {path}.")
        if name is not None and name not in held.identities:
            raise RecipeError(f"The gallery has no identity {name}.{nearest(name, set(held.identities))}")
        pairs = enumerate(zip(held.paths, held.identities, strict=True))
        self._hold(held.subset([at for at, (path, own) in pairs if path not in gone and own != name]))
        return len(held) - len(self)

    def threshold(self, false_accept: float) -> float:
        """Return the cosine that this share of strangers reach with their best match in this gallery."""
        entries = require_images(self._entries)
        return self.model.threshold_finder(entries.identities, false_accept)(entries).cosine

    def match(
        self, queries: Images, top_k: int = 10, false_accept: float | None = None, per_identity: bool = False
    ) -> list[list[Match]]:
        """Return each query's best matches, best first. A file never matches itself.

        With `per_identity`, each identity comes once, by its best image.
        """
        entries = require_images(self._entries)
        threshold = None if false_accept is None else self.threshold(false_accept)
        return search(self.model, entries, queries, top_k, threshold, per_identity)

    def save(self, folder: _PathLike | None = None, *, overwrite: bool = False) -> Path:
        """Write it, by default where it was opened or last saved. Only a gallery is replaced, unless `overwrite`.

        It is refused, unless `overwrite`, if someone else has saved there since. Another gallery that would lose
        entries is kept as a backup.
        """
        if (target := self._folder if folder is None else absolute(folder)) is None:
            raise RecipeError("This gallery has not been saved before, so `save` needs a folder.")
        with storage.editing(target, self.model.features, overwrite) as earlier:
            is_home = self._folder is not None and target.resolve() == self._folder.resolve()
            is_current = is_home and earlier.revision == self._revision
            if is_home and earlier.revision and not (is_current or overwrite):
                raise RecipeError(
                    f"The gallery in {target} has changed since this one was read, and saving would undo that. Open "
                    "it again and repeat the change, save to another folder, or pass overwrite=True."
                )
            storage.write_gallery(
                target, self._entries, self.model.model_id, earlier, lambda _: is_current, edited=True
            )
            self._read(target)
        return target


def search(
    model: Embedder, gallery: Entries, queries: Images, top_k: int, threshold: float | None, per_identity: bool = False
) -> list[list[Match]]:
    top_k, given = checked(ReidentifierOptions, {"top_k": top_k}).top_k, _as_images(queries)
    vectors = embed_all(model, given)
    return list(find_matches(vectors, _paths(given), gallery, top_k, threshold, model.scoring, per_identity))


def require_images(entries: Entries) -> Entries:
    if not len(entries):
        raise RecipeError("The gallery holds no images.")
    return entries


def _as_images(images: Any) -> list[Any]:
    return [images] if isinstance(images, Embedding) else as_list(images)


def _paths(images: list[Any]) -> list[str]:
    paths = (image.path if isinstance(image, Embedding) else path_of(image) for image in images)
    return [str(absolute(path)) if path else "" for path in paths]


def embed_all(model: Embedder, images: list[Any]) -> Tensor:
    vectors = torch.empty(len(images), model.features)
    pending = [at for at, image in enumerate(images) if not isinstance(image, Embedding)]
    outputs = model.outputs(images[at] for at in pending)
    for at, vector in zip(progress(pending, desc="Embedding", unit="image", delay=2), outputs, strict=True):
        vectors[at] = vector
    for row, record in zip(vectors.numpy(), images, strict=True):
        if isinstance(record, Embedding):
            if np.shape(record.vector) != row.shape or not abs(np.linalg.norm(record.vector) - 1) < 0.01:
                raise RecipeError(f"An Embedding of this model has {len(row)} values and length 1. One has not.")
            row[:] = record.vector
    return vectors


def is_saved_gallery(source: Path) -> bool:
    """A folder's images count in place of embeddings that are only theirs, since the images may be newer."""
    if not (source.is_dir() and storage.is_saved(source)):
        return False
    if not any(image_files(source)):
        return True
    with suppress(Damaged):
        saved = storage.read_gallery(source)
        has_others = not all(Path(path).is_relative_to(source) for path in saved.entries.paths)
        return bool(saved.model) and (saved.edited or has_others)
    return False


def usable_entries(saved: Saved, folder: Path, model: Embedder) -> Entries:
    """Return a saved gallery's entries, unless some are damaged or another model made them."""
    entries, maker = saved.entries, saved.model
    if damaged := [entries.paths[at] or f"an image of {entries.identities[at]!r}" for at in saved.damaged_rows]:
        raise Damaged(
            f"The gallery in {folder} is damaged: the embeddings of {format_truncated(damaged, 3)} have changed "
            "since it was saved. Restore it, or enrol those images again with "
            f"`predict input=DIR output={folder} append=true`."
        )
    other = maker.contrast(model.model_id) if maker and maker != model.model_id else None
    is_alike = not other and entries.vectors.width == model.features and embeds_alike(entries, model)
    if maker is None and is_alike is None:
        warn(f"{folder} does not say which model made it, and its images are gone. It is taken to be this model's.")
    elif maker is None and not is_alike:
        other = "another model"
    elif is_alike is False and not other:
        warn(f"The gallery in {folder} seems to be made by {model.model_id.contrast(model.model_id)}. Enrol it again.")
    if other:
        raise RecipeError(
            f"The gallery in {folder} was made by {other}, so its embeddings do not compare. Use the same model and "
            f"keys, or make it again with `predict input=DIR output={folder}`."
        )
    if maker is None and not any(entries.identities) and len(entries):
        top = len(slashed(os.path.commonpath(entries.paths)).rstrip("/")) + 1
        entries = replace(entries, identities=identities_in_names([slashed(path)[top:] for path in entries.paths]))
    return entries


def embeds_alike(entries: Entries, model: Embedder) -> bool | None:
    """Tells whether this model gives the saved embeddings again. None means that their images are gone or changed."""
    is_alike = None
    for at in spread(len(entries), _TRIED_IMAGES):
        if entries.paths[at] and entries.stamps[at] in ("", file_stamp(Path(entries.paths[at]))):
            with suppress(RecipeError):
                [vector] = model.outputs([entries.paths[at]])
                cosine = functional.cosine_similarity(vector[None], torch.from_numpy(entries.vectors[[at]]))
                if is_alike := cosine.item() > SAME_IMAGE:
                    break
    return is_alike


def is_label_file(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def gallery_images(source: Path) -> tuple[FileList, Path | None]:
    """Return the images of a folder or of shards, or those that a label file lists, and then that file."""
    if is_label_file(source):
        return listed_images(source), source
    if stored := stored_files(source, ReadOptions()):
        return stored, None
    if not (files := list_images(existing_folder(source, "gallery"))):
        raise RecipeError(f"gallery={source} holds no images.")
    return files, None


def listed_images(label_file: Path) -> FileList:
    return FileList(label_file.parent, _read_label_file(label_file, refuse))


def identities_of(files: FileList, label_file: Path | None) -> list[str]:
    """Return each image's identity, or "" where it has none, and say where they came from."""
    names = [files.name(index) for index in range(len(files))]
    problems: list[str] = []
    # A file that merely lies in the folder may be out of date or about other images, and must not stop the job.
    path = label_file or _label_file_in(files.folder)
    listed = _read_label_file(path, refuse if label_file else problems.append) if path else {}
    if any(name in listed for name in names):
        identities, source = [listed.get(name, "") for name in names], str(path)
        if problems:
            warn(f"{len(problems):,} row(s) of the label file are not used. {problems[0]}")
    elif isinstance(files, StoredFiles) and any(identities := files.identities()):
        source = f"the labels in {files.folder}"
    else:
        source = f"the names in {files.folder}"
        # A shard's own name, which starts each of its images' paths, is nobody's.
        identities = identities_in_names(list(map(within_shard, names)) if isinstance(files, StoredFiles) else names)
    if known := list(filter(None, dict.fromkeys(identities))):
        unknown = f"; {count:,} image(s) have none" if (count := identities.count("")) else ""
        say(f"Labels   {format_truncated(known)}: the identities, from {source}{unknown}")
    return identities


def identities_in_names(names: Sequence[str]) -> list[str]:
    """Take from relative paths the number in Market-1501's file names, or else the first folder, as in training."""
    matches = map(_MARKET_NAME.fullmatch, names)
    if all(match and match[1] in (None, match[2]) for match in matches):
        numbers = (name.rpartition("/")[2].partition("_")[0] for name in names)
        return ["" if number in _NOBODY else number for number in numbers]
    folders = [name.partition("/")[0] if "/" in name else "" for name in names]
    if len(set(folders)) == 1 and folders[0]:  # It may be the one folder that an archive unpacks to.
        inner = identities_in_names([name.partition("/")[2] for name in names])
        return inner if len(set(inner)) > 1 else folders
    return folders


def _label_file_in(folder: Path) -> Path | None:
    found = []
    for path in (Path(entry.path) for entry in visible_entries(folder)):
        if path.suffix.lower() in (".csv", ".tsv", ".jsonl") and path.name != TABLE:
            with suppress(RecipeError):
                read_table(path, ["path", "identity"], may_be_empty=["identity"], report=lambda _: None)
                found.append(path)
    if len(found) > 1:
        warn(
            f"{folder} has several label files: {format_truncated([path.name for path in found])}. To use one, "
            "name it instead."
        )
    return found[0] if len(found) == 1 else None


def _read_label_file(label_file: Path, report: Report) -> dict[str, str]:
    """Return the identities by the images' names."""
    table = read_table(label_file, ["path", "identity"], may_be_empty=["identity"], report=report)
    matcher, listed = RowMatcher(label_file.parent, report, report), dict[str, str]()
    for row, (written, identity) in enumerate(zip(table.columns["path"], table.columns["identity"], strict=True)):
        if name := matcher.only(table, row, matcher.candidates(written, label_file.parent, label_file.stem)):
            identity = "" if identity == _NOBODY[0] else identity
            if listed.setdefault(slashed(os.path.normpath(name)), identity) != identity:
                report(f"{table.where(row)}: {name} was listed before with another identity. Keep one row.")
    return listed
