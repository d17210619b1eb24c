"""The one way in to data that is kept in databases, shards or Datasets, for every task and command."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.data.findings import Report, ignore
from lightning_recipes.data.formats.datasets import Datasets, dataset_readers
from lightning_recipes.data.formats.finding import find_shards, format_of
from lightning_recipes.data.formats.index import CacheEntry, peek
from lightning_recipes.data.formats.packs import find_databases, read_database
from lightning_recipes.data.formats.shard_sets import Shards, read_info, read_shards
from lightning_recipes.data.formats.source import Columns, NoColumn, find_column
from lightning_recipes.data.labels.tables import LabelFile
from lightning_recipes.data.listing import ImageList, Joined
from lightning_recipes.data.stored_files import StoredFiles
from lightning_recipes.data.table import ReadOptions, SampleTable, Sets

Store = Path | Shards
"""Where one set is kept: in a database, or in shards."""


def find_stored(root: Path | Datasets, options: ReadOptions, note: Report = warn) -> Sets:
    """Returns nothing where the data is not kept in these formats. Nothing is indexed until a set is read."""
    if not isinstance(root, Path):
        return dataset_readers(root, options)
    stores = _stores(root, note)
    if stores and not any(isinstance(each, Shards) and each.kind.has_columns for each in stores.values()):
        for key in (key for key in ("image_column", "label_column") if getattr(options, key)):
            warn(f"data.{key} has no effect on {root}, whose records have no columns.")
    if options.kind and len(stores) > 1 and isinstance(test := stores.get("test"), Shards) and test.paths:
        with suppress(RecipeError):  # Whatever reads the set says what is wrong with it.
            if test.lack_labels(Columns.of(options)):
                say(f"Note     The test shards, such as {test.paths[0].name}, have no labels and are left alone.")
                del stores["test"]
    return {name: partial(_read, store, options) for name, store in stores.items()}


def _stores(root: Path, note: Report = warn) -> dict[str, Store]:
    return {**((root.is_dir() and find_databases(root)) or find_shards(root, note))}


def _read(store: Store, options: ReadOptions) -> SampleTable:
    if isinstance(store, Path):
        return read_database(store, options.report, options.raw_order)
    # timm's `_info.json` may name the JSON field that labels a split.
    splits = read_info(store.places)[1].get("splits") if store.paths and options.kind else None
    for split in splits.values() if isinstance(splits, dict) and not options.label_column else ():
        if isinstance(split, dict) and split.get("alt_label") and store.paths[0].name in (split.get("filenames") or ()):
            options = replace(options, label_column=str(split["alt_label"]))
    return read_shards(store, options)


def has_identities(root: Path) -> bool | None:
    """Whether shards have queries, cameras or a column of identities. None where the data is not in shards."""
    if (root.is_dir() and find_databases(root)) or not (sets := find_shards(root, ignore)):
        return None
    kind, paths, *_ = next(iter(sets.values()))
    if "query" in sets or not paths:
        return "query" in sets
    start = peek(CacheEntry(kind, paths[0], Columns(kind="identity")))
    columns = [source.rpartition(" ")[2] for source in start.label_sources]
    return bool(len(start.cameras) or find_column("identity", columns, root, 1))


def stored_files(root: Path, options: ReadOptions) -> StoredFiles | None:
    """Returns every image of every set, with or without a label, for `predict`."""
    return _as_files(list(_stores(root).values()), options)


def stored_behind(
    files: Iterable[LabelFile], options: ReadOptions, others: Callable[[Path], Sets]
) -> StoredFiles | None:
    """Returns the stored images that the rows of label files lead into, as `val-003.tar/0042.jpg` does.

    `others` finds the sets of a folder in a format of the task's own.
    """

    @cache
    def holder(folder: str) -> Path:
        return next(place for place in (Path(folder), *Path(folder).parents) if os.path.exists(place))  # noqa: PTH110

    starts = [(file.path.parent, file.columns["path"]) for file in files if file.path.parent.is_dir()]
    paths = (os.path.join(start, path) for start, column in starts for path in column)  # noqa: PTH118
    if not (first := next(paths, "")) or os.path.isfile(first):  # noqa: PTH113
        return None
    place = holder(first.rpartition("/")[0])
    if not (_stores(place, ignore) or others(place) if place.is_dir() else format_of(place)):
        return None
    places = sorted({place, *(holder(path.rpartition("/")[0]) for path in paths)})
    stores: list[Store] = [Shards(kind, [each], []) for each in places if (kind := format_of(each))]
    stores += [store for each in places if each.is_dir() for store in _stores(each, ignore).values()]
    return _as_files(stores, options, [] if stores else [read().images for read in others(place).values()])


def _as_files(stores: Sequence[Store], options: ReadOptions, more: Sequence[ImageList] = ()) -> StoredFiles | None:
    bare = replace(options, kind=None, label_column=None)
    if not (parts := [*(_read(store, bare).images for store in stores), *more]):
        return None
    folder = Path(os.path.commonpath([part.folder for part in parts]))
    names = (part.path(at).removeprefix(f"{folder}/") for part in parts for at in range(len(part)))
    quiet = replace(options, report=ignore, kind="identity")
    return StoredFiles(folder, names, Joined(parts), partial(_labels_by_path, stores, quiet))


def _labels_by_path(stores: Iterable[Store], options: ReadOptions) -> dict[str, str]:
    labels: dict[str, str] = {}
    for store in stores:
        with suppress(NoColumn):
            found = _read(store, options)
            labels |= zip(map(found.images.path, range(len(found))), found.label_names(), strict=True)
    return labels
