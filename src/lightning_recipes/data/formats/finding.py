"""Finding the databases and shards that a folder, a file or a pattern names, and the set that each belongs to."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.paths import slashed
from lightning_recipes.data.findings import Report, as_keys, ignore
from lightning_recipes.data.formats.databases import find_databases, read_database
from lightning_recipes.data.formats.datasets import Datasets, dataset_readers
from lightning_recipes.data.formats.index import CacheEntry, Columns, Format, peek
from lightning_recipes.data.formats.parquet import Arrow, Parquet
from lightning_recipes.data.formats.recordio import RecordIO
from lightning_recipes.data.formats.shards import Shards, read_info, read_shards
from lightning_recipes.data.formats.tar import WebDataset
from lightning_recipes.data.labels.sheets import NoColumn
from lightning_recipes.data.labels.tables import LabelFile, find_column
from lightning_recipes.data.listing import IMAGE_SUFFIXES, SETS, ImageList, Joined, StoredFiles, is_shown, sets_named
from lightning_recipes.data.table import ReadOptions, SampleTable, Sets

Store = Path | Shards
"""Where one set is kept: in a database, or in shards."""
FORMATS: tuple[Format, ...] = (WebDataset(), Parquet(), Arrow(), RecordIO())

_DEEPEST, _MOST_STRAYS, _MOST_SHARDS = 4, 10, 1_000_000
_CIFAR = ("batches.meta", "meta")
_SURELY_A_SHARD = re.compile(r"(?<![^\W_])00\d+\b|\.rec$")
_SHARD_PART = re.compile(r"^.*?\.(tar(\.\w+)?/|tgz/|(parquet|arrow|rec)/\d+/?)", re.IGNORECASE)
_NUMBERED = re.compile(r"(|.*?[-_.])(\d+)(?:(-of-)(\d+)(-[0-9a-f]+)?)?(\.\D[^-_]*)")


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
    for split in _info_splits(store.places) if store.paths and options.kind and not options.label_column else ():
        if split.get("alt_label") and store.paths[0].name in split["filenames"]:  # It names a JSON field.
            options = replace(options, label_column=str(split["alt_label"]))
    return read_shards(store, options)


def _info_splits(places: Sequence[Path]) -> list[dict[str, Any]]:
    """Returns what timm's `_info.json` says of each split whose shards it lists."""
    splits = read_info(places)[1].get("splits")
    listed = splits.values() if isinstance(splits, dict) else ()
    return [split for split in listed if isinstance(split, dict) and isinstance(split.get("filenames"), list)]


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
    paths = (slashed(os.path.join(start, path)) for start, column in starts for path in column)  # noqa: PTH118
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
    prefix = f"{slashed(folder)}/"
    names = (part.path(at).removeprefix(prefix) for part in parts for at in range(len(part)))
    quiet = replace(options, report=ignore, kind="identity")
    return StoredFiles(folder, names, Joined(parts), partial(_labels_by_path, stores, quiet))


def _labels_by_path(stores: Iterable[Store], options: ReadOptions) -> dict[str, str]:
    labels: dict[str, str] = {}
    for store in stores:
        with suppress(NoColumn):
            found = _read(store, options)
            labels |= zip(map(found.images.path, range(len(found))), found.label_names(), strict=True)
    return labels


def format_of(path: Path) -> Format | None:
    return next((kind for kind in FORMATS if path.name.lower().endswith(kind.suffixes)), None)


def is_shard(path: Path) -> bool:
    return bool((kind := format_of(path)) and kind.holds_images(path))


def within_shard(name: str) -> str:
    """The path that a sample had as a file: its name without its shard's and its row's."""
    return _SHARD_PART.sub("", name)


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"\{.*\}|\*", str(path)) and format_of(path)) and not path.exists()


def names_shards(path: Path) -> bool:
    """Whether the path is a shard, or a pattern for some."""
    return is_pattern(path) or (path.is_file() and is_shard(path))


def find_shards(root: Path, note: Report = warn) -> dict[str, Shards]:
    """Finds each set's shards. Those named after no set are `train`. A folder of images has none."""
    paths = _expanded(root) if is_pattern(root) else _single(root) if root.is_file() else _under(root)
    if not paths:
        return {}
    top = root if root.is_dir() else Path(os.path.commonpath([path.parent for path in paths]))
    if root.is_dir():
        paths = sorted({*paths, *_gaps(paths), *_listed(paths, top)}, key=_in_order)
    sets: dict[str | None, list[Path]] = defaultdict(list)
    for path in paths:
        sets[_set_of(path.relative_to(top))].append(path)
    left_out = sets.pop(None, []) if "train" in sets else []
    for name, members in sets.items() if root.is_dir() else ():
        # The hub's `train_extra` is a split of its own beside `train`.
        if any(_prefix(path) in SETS for path in members):
            sets[name] = [path for path in members if _prefix(path) in SETS or not sets_named(_prefix(path))]
            left_out += sorted(set(members) - set(sets[name]))
    for prefix, path in {_prefix(path): path for path in left_out}.items():
        shards = f"{path.parent}/{path.name[: len(prefix)]}*{path.suffix}" if prefix else path
        fix = f"To score them, add {as_keys(test_root=shards)}"
        note(f"Shards such as {path} are named after no split of ours, and are left out. {fix}")
    return {name or "train": _as_set(members, top) for name, members in sets.items()}


def _in_order(path: Path) -> list[str | int]:
    """Shard 2 comes before shard 10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", str(path)))]


def _set_of(path: Path) -> str | None:
    folders = [name.lower() for name in path.parts[:-1]]
    exact = [SETS[name] for name in folders if name in SETS]
    named = sets_named(path.name) or sets_named("/".join(folders))
    # `train_val` is neither, but `imagenet-train-val-0.tar` says what its last word does.
    is_compound = len(set(sets_named(_prefix(path).rpartition("-")[2]))) > 1
    return next(reversed(exact or ([] if is_compound else named)), None)


def _prefix(path: Path) -> str:
    """Returns a shard's name without its number and extension."""
    return re.sub(r"([-_]?\d+([-_].*)?)?(\..*)?$", "", path.name, count=1).lower()


def _as_set(paths: Sequence[Path], top: Path) -> Shards:
    kinds = {format_of(path): path for path in paths}
    # The hub keeps each variant of a data set in a folder of its own.
    variants = {path.parent: path for path in paths if sets_named(path.name)}
    for several in (kinds, variants):
        if len(several) > 1 and (several is kinds or len({path.name for path in paths}) < len(paths)):
            first, second, *_ = several.values()
            raise RecipeError(
                f"{top} holds two sets of shards, with {first} and {second}. Name one by its folder, or by a pattern "
                f"such as '{first.parent}/*{first.suffix}'."
            )
    absent = [path for path in paths if not path.is_file()]
    folder = paths[0].parent
    places = [place for place in (folder, *folder.parents) if place.is_relative_to(top)]
    places += [top.parent] if top.name.lower() in (*SETS, "data") else []
    lines = [f"The shard {path} is missing. Fetch it, or name those that you want with a pattern." for path in absent]
    [kind] = filter(None, kinds)
    return Shards(kind, sorted(set(paths) - set(absent), key=_in_order), places, lines)


def _expanded(pattern: Path) -> list[Path]:
    """What braces name must exist. A star takes what there is."""
    try:
        names = list(islice(braceexpand(str(pattern), escape=False), _MOST_SHARDS))
    except ValueError:
        raise RecipeError(f"The braces in {pattern} do not match, as in train-{{000..146}}.tar they do.") from None
    starred = ([name] if "*" not in name else glob.glob(glob.escape(name).replace("[*]", "*")) for name in names)  # noqa: PTH207
    paths = list(dict.fromkeys(Path(name) for found in starred for name in found))
    if not any(map(Path.is_file, paths)):
        if re.search(r"\b(https?|s3|gs|az|hf):/|\bpipe:", str(pattern)):
            raise RecipeError("Shards are read from a file system, and not from a URL. Download them, or mount it.")
        raise RecipeError(f"No file matches {pattern}." + (f" The first would be {paths[0]}." if paths else ""))
    return paths


def _single(path: Path) -> list[Path]:
    """A shell expands braces that are not quoted, and then only the last shard arrives."""
    if not is_shard(path):
        return []
    if (series := _series(path)) and (count := sum(_series(other) == series for other in path.parent.iterdir())) > 1:
        warn(f"Only {path.name} is read, of {count:,} such shards. For more, name the folder, or a pattern in quotes.")
    return [path]


def _under(root: Path) -> list[Path]:
    shards, images, series = [], [], dict[object, bool]()
    for path in _files(root, _DEEPEST):
        if format_of(path):
            shards.append(path)
        elif path.name.lower().endswith(IMAGE_SUFFIXES):
            images.append(path)
        if len(images) > _MOST_STRAYS or path.name in _CIFAR:
            return []
    for path in shards:  # One file answers for its series.
        if (key := (path.parent, _series(path) or path.name)) not in series:
            series[key] = is_shard(path)
    shards = [path for path in shards if series[path.parent, _series(path) or path.name]]
    if images and not any(_SURELY_A_SHARD.search(path.name) for path in shards):
        return []
    if images:
        say(f"Note     The shards in {root} are read, which leaves out {format_truncated(sorted(images), 3)}.")
    return shards


def _files(folder: Path, depth: int) -> Iterator[Path]:
    """Unsorted and lazily, so that a folder of a million identities is not listed."""
    try:
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if is_shown(entry.name)):
                if not os.path.isdir(entry.path):  # noqa: PTH112 (Path's raises on a link that cannot be followed.)
                    yield Path(entry.path)
                elif depth and not folder.resolve().is_relative_to(os.path.realpath(entry.path)):
                    yield from _files(Path(entry.path), depth - 1)
    except OSError:  # Whichever layout reads the folder says what is wrong with it.
        return


def _series(path: Path) -> tuple[str, int, str | None, str] | None:
    """What the shards of a numbered series have in common: the start, the digits, the count and the end."""
    match = _NUMBERED.fullmatch(path.name)
    return (match[1], len(match[2]), match[4], match[6]) if match else None


def _gaps(paths: Sequence[Path]) -> Iterator[Path]:
    """The shards that a numbered series lacks. One series may be spread over the folders of several splits."""
    found: dict[tuple[str, int, str | None, str], dict[int, Path]] = defaultdict(dict)
    for path in sorted(paths):
        if (series := _series(path)) and (match := _NUMBERED.fullmatch(path.name)):
            found[series].setdefault(int(match[2]), path)
    for (start, digits, count, end), present in found.items():
        low, high = min(present), max(present)
        if count:
            low = 1 if high == int(count) else 0
            high = low + int(count) - 1
        elif len(str(low)) == digits and low > 1:  # Years and dates have no leading zeros.
            continue
        path = present[min(present)]
        for number in range(low, high + 1) if count or high - low < 100 * len(present) else ():
            path = present.get(number, path)
            if number not in present:
                yield path.with_name(f"{start}{number:0{digits}}{f'-of-{count}' if count else ''}{end}")


def _listed(paths: Sequence[Path], top: Path) -> Iterator[Path]:
    """Yields the shards that `_info.json` lists for each split that is there at all."""
    for split in _info_splits([top]):
        if set(paths).intersection(listed := [top / name for name in map(str, split["filenames"]) if "/" not in name]):
            yield from filter(format_of, listed)
