"""The images of a gallery and who is in each, from a label file, the file names or the folders."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.findings import Report, refuse
from lightning_recipes.data.formats.finding import stored_files, within_shard
from lightning_recipes.data.labels.columns import read_table
from lightning_recipes.data.labels.rows import RowMatcher
from lightning_recipes.data.labels.sheets import TABLE_SUFFIXES
from lightning_recipes.data.listing import FileList, StoredFiles, existing_folder, list_images, visible_entries
from lightning_recipes.data.table import ReadOptions
from lightning_recipes.reid.gallery.storage import TABLE

_MARKET_NAME = re.compile(r"(?:([^/]*)/)?(-1|\d+)_c\d+[^/]*")
_NOBODY = ("-1", "0000")


def is_label_file(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def gallery_images(source: Path) -> tuple[FileList, Path | None]:
    """The images of a folder or of shards, or those that a label file lists, and then that file."""
    if is_label_file(source):
        return listed_images(source), source
    if stored := stored_files(source, ReadOptions()):
        return stored, None
    if not (files := list_images(existing_folder(source, "gallery"))):
        raise RecipeError(f"gallery={source} holds no images.")
    return files, None


def listed_images(label_file: Path) -> FileList:
    return FileList(label_file.parent, _listed(label_file, refuse))


def identities_of(files: FileList, label_file: Path | None) -> list[str]:
    """Each image's identity, or "" where it has none. It says where they came from."""
    names = [files.name(index) for index in range(len(files))]
    problems: list[str] = []
    # A file that merely lies in the folder may be out of date or about other images, and must not stop the job.
    path = label_file or _label_file_in(files.folder)
    listed = _listed(path, refuse if label_file else problems.append) if path else {}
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
    """From relative paths: the number in Market-1501's file names, or else the first folder, as in training."""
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


def _listed(label_file: Path, report: Report) -> dict[str, str]:
    """The identities by the images' names."""
    table = read_table(label_file, ["path", "identity"], may_be_empty=["identity"], report=report)
    matcher, listed = RowMatcher(label_file.parent, report, report), dict[str, str]()
    for row, (written, identity) in enumerate(zip(table.columns["path"], table.columns["identity"], strict=True)):
        if name := matcher.only(table, row, matcher.candidates(written, label_file.parent, label_file.stem)):
            identity = "" if identity == _NOBODY[0] else identity
            if listed.setdefault(os.path.normpath(name), identity) != identity:
                report(f"{table.where(row)}: {name} was listed before with another identity. Keep one row.")
    return listed
