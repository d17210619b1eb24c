"""Re-identification's layouts, and its splits, which hold out whole identities."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.findings import Findings, as_keys
from lightning_recipes.data.formats.databases import Database, find_databases
from lightning_recipes.data.formats.datasets import Datasets
from lightning_recipes.data.formats.finding import has_identities
from lightning_recipes.data.labels.rows import RowMatcher
from lightning_recipes.data.labels.tables import open_table, read_table, titles_for
from lightning_recipes.data.listing import TABLE_SUFFIXES, FileList, Folder, image_files, split_of_table
from lightning_recipes.data.scanning import content_hashes, digest
from lightning_recipes.data.splits.holdout import Masks, choose, cut_groups, linked
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.data.table import ReadOptions, SampleTable, Sets
from lightning_recipes.data.walker import Walker
from lightning_recipes.reid.config import ReidDataConfig
from lightning_recipes.reid.layouts.pairs import ListedPairs, holds_pickled_images, is_pair_list, read_pairs

DISTRACTOR = ""
"""The identity of images that stay in a gallery and match nothing."""

_JUNK = "-1"
_MARKET = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
_VERI = {"train": "image_train", "query": "image_query", "gallery": "image_test"}
_MSMT_LISTS = {"train": ("train", "val"), "query": ("query",), "gallery": ("gallery",)}
_LABELLED_NAME = re.compile(r"(-1|\d+)_c(\d+)")
_MSMT_NAME = re.compile(r"\d+_\d+_(\d+)_")


class IdentityWalker(Walker):
    kind, splits = "identity", ("train", "val", "test", "query", "gallery", "database")

    def find(self, root: Path | Datasets) -> Sets:
        sets = super().find(root)
        is_closed = getattr(self.config, "closed_set", None)
        if "database" in sets and "train" not in sets:  # The known animals, as wildlife sets call them.
            sets["train"], is_closed = sets.pop("database"), is_closed is not False
            if "query" in sets and not sets.keys() & {"test", "gallery"}:
                sets["test"] = sets.pop("query")
        elif "database" in sets:
            if "gallery" in sets:
                raise RecipeError(f"{self.key}={root} has both a database and a gallery. Leave one out.")
            sets["gallery"] = sets.pop("database")
            if "query" not in sets and "test" in sets:
                sets["query"] = sets.pop("test")
        if "query" in sets and "gallery" not in sets and "test" in sets:
            sets["gallery"] = sets.pop("test")
        if ("query" in sets) != ("gallery" in sets):
            has, lacks = ("queries", "gallery") if "query" in sets else ("a gallery", "queries")
            raise RecipeError(f"{self.key}={root} has {has} and no {lacks}. Scoring takes both.")
        # With no test set, `val` is the user's own choice and follows no published protocol.
        scored = sets.keys() & {"val", "test"} if "train" in sets and (is_closed or "test" in sets) else ()
        return sets | {split: cache(partial(_by_own_protocol, sets, split, is_closed)) for split in scored}

    def known_layout(self, top: Folder) -> Sets:
        for names in (_MARKET, _VERI):
            if names["train"] in top.folders or names["gallery"] in top.folders:
                present = {split: top.path / name for split, name in names.items() if name in top.folders}
                return {split: partial(self._read_named, path, names is _MARKET) for split, path in present.items()}
        if listed := [split for split in _MSMT_LISTS if top.path / f"list_{split}.txt" in top.tables]:
            return {split: partial(self._read_msmt, top.path, _MSMT_LISTS[split]) for split in listed}
        if "train_all" in top.folders:  # As layumi's prepare.py leaves Market-1501, where val has one image of each.
            folders = self.split_folders(top) | {"train": Folder(top.path / "train_all")}
            return {s: partial(self.read_folder, each, each.folders, s) for s, each in folders.items() if s != "val"}
        return self.from_stored(top.path) if find_databases(top.path) else {}

    def labels_itself(self, folder: Folder, subfolders: Sequence[str]) -> bool:
        return any(map(_LABELLED_NAME.match, folder.images[:1])) or super().labels_itself(folder, subfolders)

    def leading_tables(self, top: Folder, folder: Folder | None, split: str | None) -> list[Path]:
        tables = [path for path in top.tables if path.suffix.lower() in (".csv", ".tsv", ".jsonl")]
        inside = [path for path in (folder.tables if folder else ()) if path.name == "metadata.jsonl"]
        return [path for path in tables if split_of_table(path, splits=self.splits) == split] or inside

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
            matches = (_LABELLED_NAME.match(name.rpartition("/")[2]) for name in images.names())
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
        return bool(titles_for("identity", titles, 1)) and not titles_for("label", titles, 1)
    return False


class ReidSplits(Splits):
    val_share, unit = 0.1, "identities"
    walker_type = IdentityWalker
    file_suffixes = (*TABLE_SUFFIXES, ".bin")
    config: ReidDataConfig

    def find(self, root: Path | Datasets, key: str, findings: Findings) -> Sets:
        """A query and a gallery are the test set, and the validation set too unless identities are to be held out."""
        if isinstance(root, Path) and is_pair_list(root):
            return dict.fromkeys(("val", "test"), cache(partial(read_pairs, root)))
        parts = IdentityWalker(self.config, findings, key).find(root)
        if "query" in parts:
            queries, gallery = parts.pop("query"), parts.pop("gallery")

            def benchmark() -> SampleTable:
                return replace(gallery(), queries=queries())

            holds_out = key == "data.root" and "train" in parts and self._holds_out_val(parts["train"])
            parts = dict.fromkeys(["test"] if holds_out else ["val", "test"], benchmark) | parts
        return parts

    @cached_property
    def _own_lists(self) -> list[Path]:
        """The lists of pairs that a face set ships with, LFW's first. They validate it if nothing else is to."""
        root, held_out = self.config.root, self.saved and "val" in self.saved.held_names
        if not (root and Path(root).is_dir()) or self._asks_for("val") or "val" in self._readers:
            return []
        if held_out and self.saved and self.saved.root == root:  # A run keeps to the split that it started with.
            return []
        lists = filter(holds_pickled_images, Path(root).glob("[!.]*.bin"))
        return sorted(lists, key=lambda path: (path.stem != "lfw", path.name))

    def _has(self, split: str) -> bool:
        return super()._has(split) or (split == "val" and bool(self._own_lists))

    def _given(self, split: str, findings: Findings | None = None) -> dict[str, SampleTable]:
        if split == "val" and self._own_lists:
            return {f"val/{path.stem}": read_pairs(path) for path in self._own_lists}
        sets = super()._given(split, findings)
        if self.config.closed_set and getattr(self.config, f"{split}_root", None):
            if "train" not in self._readers:
                raise self._lacks("train")
            ranked = (name for name, found in sets.items() if found.kind and not (found.queries or found.gallery))
            sets |= {name: _against(sets[name], name, [self._readers["train"]()]) for name in ranked}
        return sets

    def _with_groups(self, name: str, found: SampleTable) -> SampleTable:
        return found if isinstance(found, ListedPairs) else super()._with_groups(name, found)

    def readable(self, name: str, found: SampleTable) -> SampleTable:
        """A list of pairs is scored whole, or its folds would not be the published ones."""
        return found if isinstance(found, ListedPairs) else super().readable(name, found)

    def validates_on_benchmark(self) -> bool:
        """Whether the data's own queries and gallery, which are its test set, are the validation set too."""
        if self.config.val_root:
            return self.config.val_root in (self.config.root, self.config.test_root)
        return "test" in self._readers and self._readers["test"] is self._readers.get("val")

    def _holds_out_val(self, train: Callable[[], SampleTable]) -> bool:
        """A saved run does so on its own data only."""
        asked = bool(self.config.val_fraction or self.fold)
        if not (self.saved and asked):
            return asked
        return "val" in self.saved.recall(train().images, self.names(train()), self.config.root)

    def names(self, found: SampleTable) -> np.ndarray:
        return _hashes(found.classes)[found.labels]

    def leaks(self, found: SampleTable, held: np.ndarray) -> Iterator[str]:
        """None are sought: an identity is the group that shots, clips and folders belong to."""
        return iter(())

    def cut(self, found: SampleTable, shares: dict[str, float], groups: np.ndarray | None) -> Masks:
        """Identities that have a group in common are held out together."""
        fold, seed, total = self.fold, self.config.split_seed, len(found.classes)
        usable = self._matchable(found, needed=2 * len(shares))
        counts, room = {}, min(len(usable), total - 2) - 2 * len(shares)
        for split, share in shares.items():
            # Each split takes 2 identities, and more while there is room.
            more = min(room, max(0, min(self.config.max_held_out, round(share * total)) - 2))
            counts[split], room = np.array([2 + more]), room - more
        units, alike = _hashes(found.classes), np.zeros(len(usable), np.int64)
        if groups is None:
            chosen = choose(units[usable], counts, seed)
            chosen = fold.take(chosen, units[usable], alike, seed, "identities") if fold else chosen
        else:
            people = ~is_distractor(found)
            units[found.labels[people]] = linked(units[found.labels[people]], groups[people])
            chosen = cut_groups(units[usable], alike, {s: n[0] / len(usable) for s, n in counts.items()}, seed, fold)
        taken = {split: np.isin(units, units[usable[mask]]) for split, mask in chosen.items()}
        for split, mask in taken.items():
            if chosen[split].sum() < 2:
                cause = f"Its {len(np.unique(units)):,} group(s) leave" if groups is not None else "data.folds leaves"
                raise RecipeError(
                    f"{found.images.folder} has {total:,} identities. {cause} fewer than the 2 that a {split} set "
                    "needs. Use fewer folds, a larger fraction or smaller groups."
                )
            held = f"{mask.sum():,} of {total:,} identities are held out as {split}"
            say(f"Note     {held}; each image queries the others.")
        return {split: mask[found.labels] for split, mask in taken.items()}

    def _matchable(self, found: SampleTable, needed: int) -> np.ndarray:
        """The labels of the identities whose images can find one another."""
        views = found.cameras if self.config.cameras and found.cameras is not None else np.arange(len(found.labels))
        # Whichever view an identity keeps here, it has a match if another of its images differs from that.
        one_view = np.zeros(len(found.classes), np.int64)
        one_view[found.labels] = views
        usable = np.unique(found.labels[(views != one_view[found.labels]) & ~is_distractor(found)])
        if needed > min(len(usable), len(found.classes) - 2):
            how = "two cameras (data.cameras=false asks for two images)" if views is found.cameras else "two images"
            raise RecipeError(
                f"{found.images.folder} has {len(found.classes):,} identities, {len(usable):,} of them with at "
                f"least {how}. Holding some out takes {needed} of those, and 2 more to train on. Add data, name "
                "data.val_root, or train without scores with trainer.limit_val_batches=0."
            )
        return usable

    def train_set(self, validates: bool) -> SampleTable:
        found = super().train_set(validates)
        if DISTRACTOR in found.classes:
            say("Note     Identity 0000 marks distractors, so its images are not trained on.")
            found = found.subset(~is_distractor(found))
        if len(found.classes) < 2:
            raise RecipeError(
                f"{found.images.folder} leaves {len(found.classes)} identity to train on, and it takes at least 2. "
                "Is data.root the folder that holds one folder per identity?"
            )
        return found


def _hashes(identities: list[str]) -> np.ndarray:
    return np.array([digest(os.fsencode(name)) for name in identities], np.uint64)


def image_numbers(query: SampleTable, gallery: SampleTable) -> list[np.ndarray]:
    """Numbers the queries and the gallery's images, so that a query shares its number with its copies there."""
    if query is gallery:
        return [np.arange(len(gallery))] * 2
    hashes = np.concatenate([content_hashes(side.images) for side in (query, gallery)])
    return np.split(np.unique(hashes, return_inverse=True)[1], [len(query)])


def _by_own_protocol(sets: Sets, split: str, is_closed: bool | None) -> SampleTable:
    """Returns a scored set. If it mostly shows training identities, its gallery is the images of the sets before it."""
    scored = sets[split]()
    if is_closed is False:
        return scored
    train = sets["train"]()
    if not is_closed:
        if 2 * len(set(scored.classes) & set(train.classes)) <= len(scored.classes):
            return scored
        # Numbers may start anew in each split, unless one list gives them all.
        lists = ((scored.source, train.source), (scored.stated, train.stated))
        if all(map(str.isdecimal, scored.classes)) and not any(first and first == second for first, second in lists):
            say(
                f"Note     {split} has identities with the numbers of training ones. They are taken to be others. If "
                "they are the same, add data.closed_set=true."
            )
            # Under these names they stay apart in a pack or a table, which is one list.
            return replace(scored, classes=[f"{split} {number}" for number in scored.classes], stated=())
    return _against(scored, split, [sets[name]() for name in ("train", "val") if name in sets and name != split])


def _against(scored: SampleTable, name: str, known: list[SampleTable]) -> SampleTable:
    """Gives a closed set its gallery. The first of `known` is the training set."""
    gallery, shared = SampleTable.concat(known), len(set(scored.classes) & set(known[0].classes))
    say(
        f"Note     {shared:,} of the {len(scored.classes):,} {name} identities are training identities, by their "
        f"names. So the {name} images query the {len(gallery):,} known images, and their scores say nothing of new "
        "identities. data.closed_set=false matches them against each other."
    )
    return replace(scored, gallery=gallery)
