"""Re-identification's layouts: a folder for each identity, names such as Market-1501's, and MSMT17's lists."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.checks import Folder, split_of_table
from lightning_recipes.data.findings import Findings, as_keys
from lightning_recipes.data.formats.caffe2 import Database
from lightning_recipes.data.formats.datasets import Datasets
from lightning_recipes.data.formats.finding import has_identities
from lightning_recipes.data.formats.packs import find_databases
from lightning_recipes.data.labels.columns import is_sure, open_table, read_table
from lightning_recipes.data.labels.rows import RowMatcher
from lightning_recipes.data.listing import FileList, image_files
from lightning_recipes.data.table import ReadOptions, SampleTable, Sets
from lightning_recipes.data.walker import Walker

DISTRACTOR = ""
"""The identity of images that stay in a gallery and match nothing."""

_JUNK = "-1"
_MARKET = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
_VERI = {"train": "image_train", "query": "image_query", "gallery": "image_test"}
_MSMT_LISTS = {"train": ("train", "val"), "query": ("query",), "gallery": ("gallery",)}
_LABELLED_NAME = re.compile(r"(-1|\d+)_c(\d+)")
_MSMT_NAME = re.compile(r"\d+_\d+_(\d+)_")


class IdentityWalker(Walker):
    kind, splits = "identity", ("train", "val", "test", "query", "gallery")

    def find(self, root: Path | Datasets) -> Sets:
        sets = super().find(root)
        if "query" in sets and "gallery" not in sets and "test" in sets:
            sets["gallery"] = sets.pop("test")
        if ("query" in sets) != ("gallery" in sets):
            has, lacks = ("queries", "gallery") if "query" in sets else ("a gallery", "queries")
            raise RecipeError(f"{self.key}={root} has {has} and no {lacks}. Scoring takes both.")
        return sets

    def published(self, top: Folder) -> Sets:
        for names in (_MARKET, _VERI):
            if names["train"] in top.folders or names["gallery"] in top.folders:
                present = {split: top.path / name for split, name in names.items() if name in top.folders}
                return {split: partial(self._read_named, path, names is _MARKET) for split, path in present.items()}
        if listed := {
            split: lists for split, lists in _MSMT_LISTS.items() if top.path / f"list_{split}.txt" in top.tables
        }:
            return {split: partial(self._read_msmt, top.path, lists) for split, lists in listed.items()}
        if "train_all" in top.folders:  # As layumi's prepare.py leaves Market-1501, where val has one image of each.
            folders = self.split_folders(top) | {"train": Folder(top.path / "train_all")}
            return {s: partial(self.read_folder, each, each.folders, s) for s, each in folders.items() if s != "val"}
        return self.from_stored(top.path) if find_databases(top.path) else {}

    def labels_itself(self, folder: Folder, subfolders: Sequence[str]) -> bool:
        return any(map(_LABELLED_NAME.match, folder.images[:1])) or super().labels_itself(folder, subfolders)

    def leading_tables(self, top: Folder, folder: Folder | None, split: str | None) -> list[Path]:
        tables = [path for path in top.tables if path.suffix.lower() in (".csv", ".tsv", ".jsonl")]
        inside = [path for path in (folder.tables if folder else ()) if path.name == "metadata.jsonl"]
        return [path for path in tables if split_of_table(path) == split] or inside

    def read_folder(self, folder: Folder, subfolders: Sequence[str], split: str) -> SampleTable:
        """Reads a folder for each identity. Where all files are named as Market-1501's, the names give the cameras."""
        names = list(folder.files(subfolders))
        parts = (name.rpartition("/") for name in names)
        if all((match := _LABELLED_NAME.match(base)) and parent in ("", match[1]) for parent, _, base in parts):
            return self._read_named(folder.path, False, names)
        if loose := [name for name in folder.images if not self.is_left_out(name)]:
            self.findings.errors.append(
                f"{folder.path} has images with no identity: {format_truncated(loose)}. List them in a CSV file of "
                f"path, identity and camera, or say where their names have it, as in {as_keys(pattern='{label}_*')}"
            )
        return _table(folder.path, ((name, name.partition("/")[0], None) for name in names if "/" in name), None)

    def _read_named(self, folder: Path, has_distractors: bool, names: Iterable[str] | None = None) -> SampleTable:
        def rows() -> Iterator[tuple[str, str, int]]:
            for name in image_files(folder) if names is None else names:
                if match := _LABELLED_NAME.match(base := name.rpartition("/")[2]):
                    yield name, DISTRACTOR if has_distractors and not int(match[1]) else match[1], int(match[2])
                elif not self.is_left_out(name):
                    self.findings.errors.append(
                        f"{folder / name} is not named IDENTITY_cCAMERA_..., as 0002_c1s1_000451_03.jpg is. To go on "
                        f"without it, add {as_keys(leave_out=[base])}"
                    )

        return _table(folder, rows(), f"the file names in {folder}")

    def _read_msmt(self, root: Path, lists: tuple[str, ...]) -> SampleTable:
        kind, report = "train" if "train" in lists else "test", self.findings.errors.append
        folder = root / kind if (root / kind).is_dir() else root / f"mask_{kind}_v2"
        if not folder.is_dir():
            raise RecipeError(f"{root} has MSMT17's lists, and neither {kind} nor {folder.name} with the images.")
        matcher = RowMatcher(folder, self.findings.missing.append, report)
        self.findings.label_files |= set(root.glob("list_*.txt"))

        def rows() -> Iterator[tuple[str, str, int]]:
            for path in filter(Path.is_file, (root / f"list_{name}.txt" for name in lists)):
                file = read_table(path, ["path", "identity"], report=report)
                for row, written in enumerate(file.columns["path"]):
                    name = matcher.only(file, row, matcher.candidates(written, folder))
                    if name and (match := _MSMT_NAME.match(name.rpartition("/")[2])):
                        yield name, file.columns["identity"][row], int(match[1])
                    elif name:
                        report(f"{file.where(row)}: {name} is not named IDENTITY_NUMBER_CAMERA_..., as MSMT17's are.")

        return _table(folder, rows(), root / f"list_{lists[0]}.txt")

    def finish(self, table: SampleTable) -> SampleTable:
        """Leaves out junk, so that it is never decoded, and a pack's names for the identities of its other sets."""
        images = table.images
        if table.cameras is None and not isinstance(images, Database | FileList):
            # Samples of shards that kept Market-1501's file names have their cameras in those.
            matches = (_LABELLED_NAME.match(images.name(index).rpartition("/")[2]) for index in range(len(images)))
            named = [int(match[2]) for match in takewhile(bool, matches) if match]
            table = replace(table, cameras=np.array(named) if len(named) == len(images) else None)
        if not len(rows := np.flatnonzero(np.array([name != _JUNK for name in table.classes], bool)[table.labels])):
            raise RecipeError(f"{images.folder} holds no labelled images. Expected {images.folder}/IDENTITY/IMAGE.")
        return replace(table.take(rows), kind="identity")


def _table(folder: Path, rows: Iterable[tuple[str, str, int | None]], source: Path | str | None) -> SampleTable:
    names, identities, cameras = list(zip(*rows, strict=True)) or ((), (), ())
    known = None if None in cameras else np.array(cameras)
    return SampleTable.unlabelled(FileList(folder, names), cameras=known, source=source).with_labels(identities)


def is_distractor(table: SampleTable) -> np.ndarray:
    return np.array([name == DISTRACTOR for name in table.classes])[table.labels]


def is_distinctive(root: Path) -> bool:
    """Whether the data has queries, cameras or a column of identities. A folder per identity looks like classes."""
    with suppress(RecipeError):
        if (in_shards := has_identities(root)) is not None:
            return in_shards
        sets = IdentityWalker(None, Findings()).find(root)
        if "query" in sets or (first := next(iter(sets.values()))()).cameras is not None:
            return True
        titles = open_table(first.source, ["path"], ReadOptions()).header if isinstance(first.source, Path) else []
        return any(is_sure("identity", title) for title in titles) and not any(is_sure("label", t) for t in titles)
    return False
