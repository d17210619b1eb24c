"""Signs that a set is not what it was taken for. Each gives a line with the names, and the keys that mend it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.outputs import csv_header
from lightning_recipes.base.text import read_text
from lightning_recipes.data.findings import Findings, as_keys
from lightning_recipes.data.labels.columns import is_group_title, label_keys, match_titles, open_table, read_table
from lightning_recipes.data.labels.rows import FileFinder
from lightning_recipes.data.labels.sheets import TABLE_SUFFIXES, NotATable, Sheet, sidecar_sheet
from lightning_recipes.data.listing import (
    SETS,
    FileList,
    ImageList,
    image_files,
    is_image_name,
    sets_named,
    spread,
    visible_entries,
)
from lightning_recipes.data.table import ReadOptions, SampleTable, plain

_MOST_NAMES = 20_000
_GROUP = re.compile(
    r"(?i)(fold|part|partition|batch|shard|chunk|split|subset|set|images|cam|camera|view|session|day)[ _-]?\d+"
    r"|(cam|camera|fold|part)[ _-][a-z]|fold[ _-]?[a-z]|.*[ _-](part|shard|chunk)[ _-]?\d+"
)
_DATE_OR_CAMERA = re.compile(r"(?i)(19|20)\d\d([ _.-]?\d\d){0,2}|c\d+")
_PLACEHOLDER = re.compile(
    r"un(label+ed|known|sorted|classified|identified|assigned|annotated|tagged|categori[sz]ed)(images|data)?"
    r"|no(label|labels|class|id|identity)|not(label+ed|identified)|to(label|sort|do)|tbd|nan|null|n/a|\?+"
)
_NO_IDENTITY = re.compile(r"none|junk|distractors?|others?|strangers?")
_MASK = "(?:mask|seg|segmentation|label|gt|groundtruth|annotation|depth|thumb|thumbnail|preview|overlay|trimap|matte)s?"
_MASK_IN_PATH = re.compile(rf"(?i)[ _.-]{_MASK}(?:[ _-]?\d)?$|(?<![^/]){_MASK}(?:/|[ _.-](?=[^/]*$))")
_REAL = "(?:images?|imgs?|rgb|photos?|jpegimages|sat)"
_REAL_IN_PATH = re.compile(rf"(?i)(?<![^/]){_REAL}[/ _.-]|[ _.-]{_REAL}$")
SIDE_FOLDER = re.compile(r"(?i)annotations?|annos?|labels?|meta(data)?|lists?|splits?|csvs?|image_?sets?")
BY_TABLE = "Write the table with `check … output=table.csv`, edit its {} column, and train on that file."
"""The fix for what no key can say."""

_TABLE_EXTRAS = re.compile(r"^labels[ _-]?|[ _-]?(labels|annotations|list|set|data)$")
_ANSWERS = re.compile(r"(?i)submission|solution|predictions")
"""In the names of files that hold a model's answers."""
_STORAGE = re.compile(r"(?i)0\d{4,}|(.*[ _-])?(part|shard|chunk|batch|fold|images)[ _-]?\d+")
_PATIENTS = re.compile(r"(?i)(patient|subject|case|study)[ _-]?\d+")
_MOST_FILES, _MOST_BYTES, _MOST_ROWS, _MOST_SIDECARS = 20, 50_000_000, 20_000, 200


def examine(found: SampleTable, root: Path | None, options: ReadOptions, findings: Findings) -> None:
    """Looks for all the signs in a set that was read from `root`."""
    has_other_labels = root and options.kind and account_for_sources(found, root, options, findings)
    findings.warnings += _companions(found.images, has_keys=bool(options.kind))
    if found.kind:
        # Where `data.group_by` is set, inner folders that recur in the classes are likely to be its groups.
        findings.misreadings += () if has_other_labels or options.group_by else _wrong_level(found)
        findings.misreadings += [*_numbers(found), *_several_labels(found), *predicted_labels(found)]
        findings.warnings += _placeholders(found)


def predicted_labels(found: SampleTable) -> Iterator[str]:
    """A table that `predict` wrote into the data wins over the folders, and its model then scores 1."""
    path = found.source
    if isinstance(path, Path) and path.is_file() and csv_header(path)[:3] == ["path", "label", "score"]:
        yield (
            f"The {found.nouns} come from {path}, which looks like an output of `predict`: a model's answers, not the "
            f"truth. If it is meant, remove its column score. To read the folders, add {as_keys(pattern='{label}/**')}"
        )


def _wrong_level(found: SampleTable) -> Iterator[str]:
    if not found.is_in_folders or len(found.classes) < 2:
        return
    inner: dict[str, set[str]] = defaultdict(set)
    for index in spread(len(found), _MOST_NAMES):
        top, *middle, _ = found.images.name(index).split("/")
        inner[top].update(middle[:1])
    counts = Counter(name for names in inner.values() for name in names)
    shared = sorted(name for name, count in counts.items() if count >= max(2, 0.8 * len(inner)))
    are_labels = (
        # An identity is often filed by view or by clip, and has fewer of those than there are identities.
        len(shared) > (len(inner) if found.kind == "identity" else 1)
        and len(shared) >= 0.5 * len(counts)
        and not any(re.fullmatch(f"(?i){_MASK}", name) for name in shared)
        and not all(_GROUP.fullmatch(name) or _DATE_OR_CAMERA.fullmatch(name) for name in shared)
    )
    opening = (
        f"The folders {format_truncated(found.classes, 3)} in {found.images.folder} are taken for the {found.nouns}, "
        "but"
    )
    if are_labels:
        fix = f"If they are, add {as_keys(pattern='*/{label}/**')}"
        yield (
            f"{opening} the inner folders {format_truncated(shared)} recur in them and look like the {found.nouns}. "
            f"{fix}"
        )
    elif all(map(_GROUP.fullmatch, found.classes)):
        fix = "Say where the paths have the label with data.pattern, or list the labels yourself"
        yield f"{opening} are named like folds, parts or cameras. {fix}. {BY_TABLE.format('label')}"


def _placeholders(found: SampleTable) -> Iterator[str]:
    counts = np.bincount(found.labels, minlength=len(found.classes))
    largest = int(counts.argmax())
    for position, name in enumerate(found.classes):
        plain = re.sub(r"[\s_-]", "", name.casefold())
        # Where -1 stands beside 0 and 1, it is a class like them.
        suspect = bool(_PLACEHOLDER.fullmatch(plain)) or (name == "-1" and len(found.classes) > 3)
        if found.kind == "identity" and name:
            suspect |= bool(_NO_IDENTITY.fullmatch(plain))
            if position == largest:
                is_huge = counts[largest] >= max(20 * np.median(counts), len(found) / 5)
                suspect |= bool(re.match(r"(?i)new([ _-]|$)", name) or is_huge)
        if suspect:
            yield (
                f"The {found.noun} {name} ({counts[position]:,} of {len(found):,} images) seems to stand for images "
                f"with no label, yet counts as one. To leave it out, add {as_keys(leave_out=[name])}"
            )


def _numbers(found: SampleTable) -> Iterator[str]:
    names = found.classes
    numbers = [name for name in names if re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", name)]
    has_fractions = any(re.search(r"[.,]\d*[1-9]", name) for name in numbers)
    if found.kind == "label" and has_fractions and len(numbers) == len(names) > 5:
        yield (
            f"The labels from {found.source or 'the folders'} look like numbers ({format_truncated(names, 3)}), and "
            "each value "
            f"counts as a class of its own ({len(names):,} in all). We do not predict numbers (regression): round "
            "the values to a few classes."
        )


def _several_labels(found: SampleTable) -> Iterator[str]:
    if found.kind != "label" or found.multi_label or not isinstance(found.source, Path):
        return
    alone = set(found.classes)
    marked = {name: re.split(r"\s*[|;]\s*", name) for name in found.classes}
    uses = Counter(part for parts in marked.values() for part in set(parts))
    words = {name: frozenset(re.split(r"[\s,+]+", name)) for name in found.classes}
    sets = Counter(words.values())
    several = [
        name
        for name in found.classes
        if re.fullmatch(r"[\[{(].*,.*[\]})]", name)
        or (len(marked[name]) > 1 and any(uses[part] > 1 for part in marked[name]))
        or (len(words[name]) > 1 and words[name] <= alone)
        or ("," in name and all(part.strip() in alone for part in name.split(",")))
    ]
    # Tags that never stand alone: most labels are then another label and one word more.
    longer = [name for name, own in words.items() if any(own - {word} in sets for word in own)]
    if several := several or (longer if len(longer) > max(3, len(alone) / 2) else []):
        yield (
            f"{found.source} seems to have several labels in a cell, such as "
            f"{format_truncated([repr(n) for n in several], 3)}, "
            f"and each combination counts as a class of its own ({len(alone):,} in all). To learn each label "
            "by itself, add data.multi_label=true."
        )


def _companions(images: ImageList, has_keys: bool) -> Iterator[str]:
    """Notices files that are named after others: `1_mask.png` or `masks/1.png` beside `1.jpg`, or always `1.png`."""
    if not isinstance(images, FileList):
        return
    stems = {(name := images.name(index)): name.rpartition(".")[0] for index in range(min(len(images), _MOST_NAMES))}
    masks = {name: _MASK_IN_PATH.sub("", stem) for name, stem in stems.items() if _MASK_IN_PATH.search(stem)}
    real = {_REAL_IN_PATH.sub("", stem): name for name, stem in stems.items() if masks and name not in masks}
    pairs = {name: real[key] for name, stem in masks.items() if (key := _REAL_IN_PATH.sub("", stem)) in real}
    marks = {re.sub(r"\d", "?", mark) for name in pairs for mark in _MASK_IN_PATH.findall(stems[name])}
    globs = [mark[:-1] if mark[-1] == "/" else f"{mark}*" if mark[-1] in " _.-" else f"*{mark}.*" for mark in marks]
    if not pairs and 2 * sum(count > 1 for count in Counter(stems.values()).values()) >= 0.9 * len(stems):
        first: dict[str, str] = {}
        pairs = {name: other for name, stem in stems.items() if (other := first.setdefault(stem, name)) != name}
        globs = list({f"*.{name.rpartition('.')[2]}" for name in pairs})
    if len(pairs) > 1:
        yield (
            f"{images.folder} seems to hold masks or other companions of its images, and each is taken for an image "
            f"of its own: {format_truncated([f'{name} (beside {other})' for name, other in pairs.items()], 2)}."
        ) + f" To leave them out, add {as_keys(leave_out=sorted(globs))}" * has_keys


class Folder:
    """What lies directly in a folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        entries = visible_entries(path)
        self.folders = [entry.name for entry in entries if entry.is_dir()]
        self._files = [entry.name for entry in entries if not entry.is_dir()]
        self.images = list(filter(is_image_name, self._files))

    @cached_property
    def tables(self) -> list[Path]:
        """The files that may be tables, without those that belong to one image."""
        names = [name for name in self._files if name.lower().endswith(TABLE_SUFFIXES) and not name.startswith("~$")]
        stems = {*self.images, *(name.rpartition(".")[0] for name in self.images)} if names else ()
        return [self.path / name for name in names if name.rpartition(".")[0] not in stems]

    def tables_with_labels(self) -> list[Path]:
        return [path for path in self.tables if not (_ANSWERS.search(path.stem) or path.stem.lower() == "test")]

    def tables_around(self) -> list[Path]:
        """Returns the tables here and in folders such as `annotations`."""
        aside = [Folder(self.path / name) for name in self.folders if SIDE_FOLDER.fullmatch(name)]
        folders = [self, *(folder for folder in aside if len(folder.tables) <= _MOST_FILES * 5)]
        return [path for folder in folders for path in folder.tables if not _ANSWERS.search(path.stem)]

    def filled(self, subfolders: Sequence[str]) -> Iterator[str]:
        """Yields those subfolders that hold an image at some depth. Each costs a listing, so take few."""
        return (name for name in subfolders if any(image_files(self.path / name)))

    def files(self, subfolders: Sequence[str]) -> Iterator[str]:
        """Yields the images here and in these subfolders, in the order of `image_files`."""
        if len(subfolders) == len(self.folders):
            return image_files(self.path)
        others = set(self.folders) - set(subfolders)
        return (name for name in image_files(self.path) if name.partition("/")[0] not in others)


def split_of_table(path: Path, loosely: bool = False) -> str | None:
    """Returns the split that a table is named after, as `val_labels.csv` is, or loosely `Ebay_val.txt`."""
    if loosely:
        return named[0] if len(named := sets_named(path.stem)) == 1 else None
    return SETS.get(_TABLE_EXTRAS.sub("", path.stem.lower()))


class _Unused(NamedTuple):
    """A table that names a set's images."""

    sheet: Sheet
    columns: dict[str, list[str]]
    """Its other columns, in the rows that name one of them."""
    keys: dict[str, Any]
    """What reads labels from it that differ from the set's. It is empty if it has no such labels."""


def account_for_sources(found: SampleTable, root: Path, options: ReadOptions, findings: Findings) -> bool:
    """Reports the tables in and beside `root` that say more of these images than was read, and whether any has labels.

    Raises where the set's labels are folders that only store the images.
    """
    if type(found.images) is not FileList or not root.is_dir() or found.source == "data.pattern":
        return False
    home, alike = found.images.folder, defaultdict(list)
    places = dict.fromkeys([root, *reversed([p for p in (home, *home.parents) if root in p.parents]), root.parent])
    paths: list[Path] = []
    for place in places:
        with suppress(RecipeError, OSError):  # The folder above need not be ours to read.
            paths += [path for path in Folder(place).tables_around() if path.stat().st_size <= _MOST_BYTES]
    paths = [path for path in dict.fromkeys(paths) if path not in (*findings.label_files, found.source)]
    for unused in _tables_naming(found, paths[:_MOST_FILES], options, findings):
        is_inside = root in unused.sheet.path.parents
        if unused.keys:
            alike[str(unused.keys)].append(unused)
        elif is_inside:
            _report_further_columns(found, unused, root, options, findings)
    lines = [_unused_labels(found, each, root) for each in alike.values()]
    is_storage = (
        _STORAGE.fullmatch if found.kind == "identity" else lambda n: _STORAGE.fullmatch(n) or _PATIENTS.fullmatch(n)
    )
    if lines and found.is_in_folders and all(map(is_storage, found.classes)):
        raise RecipeError(
            f"The folders {format_truncated(found.classes, 3)} in {home} seem only to store the images. {lines[0]}"
        )
    findings.misreadings += lines
    return bool(lines)


def _tables_naming(
    found: SampleTable, paths: Sequence[Path], options: ReadOptions, findings: Findings
) -> Iterator[_Unused]:
    images, role, sheets = found.images, options.kind or "label", list[Sheet]()
    with suppress(RecipeError):
        if not found.source and sidecar_sheet(images.folder, map(images.name, spread(len(images), 5))):
            sheets += filter(
                None, [sidecar_sheet(images.folder, map(images.name, spread(len(images), _MOST_SIDECARS)))]
            )
    for path in paths:
        try:
            sheets.append(open_table(path, ["path", role], ReadOptions()))
        except NotATable:
            _report_json(found, path, findings)
        except RecipeError:  # Most files that are no tables end here.
            continue
    for sheet in sheets:
        with suppress(RecipeError):
            columns = sheet.top(_MOST_ROWS)
            # The first two are in the outputs of `predict` and `audit`.
            if {"score", "similarity", plain(options.group_by or "") or None} & set(map(plain, columns)):
                continue
            title, rows = _naming_column(columns, found)
            if len(set(rows.values())) < max(2, min(len(images), len(columns.get(title, ()))) / 4):
                _report_json(found, sheet.path, findings)
                continue
            others = {other: [cells[row] for row in rows] for other, cells in columns.items() if other != title}
            keys = _keys_for(sheet, title, others, found.labels[list(rows.values())].tolist(), found, role)
            yield _Unused(sheet, others, keys)
            if keys and sheet.path.name == "*.json":  # Tables that lie with sidecars repeat them.
                return


def _naming_column(columns: dict[str, list[str]], found: SampleTable) -> tuple[str, dict[int, int]]:
    """Returns the column that names most of a set's images, and for each such row the image's position."""
    images, header = found.images, list(columns)
    titled = [header[place] for place in match_titles(header, ["path"], tiers=2).get("path", ())]
    titles = titled or [title for title in header if 2 * len(set(columns[title])) > len(columns[title])]
    stems = {_stem(cell) for title in titles for cell in columns[title]}
    own = [index for index in range(len(images) if stems else 0) if _stem(images.name(index)) in stems]
    finder, split = FileFinder(list(map(images.name, own))), _split_of(found)
    best = "", dict[int, int]()
    for title in titles:
        rows = {}
        for row, cell in enumerate(columns[title]):
            # A path through the folder of another split names other images.
            parts = cell.replace("\\", "/").split("/")
            is_foreign = split and any(SETS.get(part.lower(), split) != split for part in parts[:-1])
            if cell and not is_foreign and len(fitting := finder.find("/".join(parts))) == 1:
                rows[row] = own[fitting[0]]
        best = max(best, (title, rows), key=lambda each: len(set(each[1].values())))
    return best


def _split_of(found: SampleTable) -> str | None:
    return SETS.get(found.images.folder.name.lower())


def _stem(path: str) -> str:
    return re.split(r"[/\\]", path)[-1].partition(".")[0].casefold()


def _keys_for(
    sheet: Sheet, title: str, columns: dict[str, list[str]], labels: list[int], found: SampleTable, role: str
) -> dict[str, Any]:
    """Returns the keys that read a table's labels, if those group the images otherwise. New names are no news."""

    def agrees(cells: Sequence[str]) -> bool:
        pairs = set(zip(cells, labels, strict=True))
        if len(pairs) == 1 < len(found.classes) and len(labels) < _MOST_SIDECARS:  # One class alone shows nothing.
            return cells[0] == found.classes[labels[0]]
        return len(pairs) == len(set(cells)) == len(set(labels))

    header = list(columns)
    known = [header[place] for place in match_titles(header, [role]).get(role, ())]
    if role == "clean":
        partners = [other for other in header if all(map(is_image_name, columns[other]))]
        keys = {"label_column": (known or partners)[0]} if partners and not found.inputs else {}
        return keys | {"image_column": next(t for t in (title, *partners) if t != keys["label_column"])} if keys else {}
    if known:
        keys = {} if agrees(columns[known[0]]) else {"label_column": known[0]}
    elif found.source or any(map(agrees, columns.values())):
        keys = {}
    else:
        keys = label_keys(columns, role)
        if isinstance(tags := keys.get("label_column"), list) and agrees(
            list(map(str, zip(*map(columns.get, tags), strict=True)))
        ):
            keys = {}
    is_recognised = match_titles([title], ["path"]) or is_image_name(sheet.top(1)[title][0])
    return keys | {"image_column": title} if keys and not (is_recognised and sheet.has_header) else keys


def _unused_labels(found: SampleTable, tables: Sequence[_Unused], root: Path) -> str:
    sheet, _, keys = tables[0]
    paths = [each.sheet.path for each in tables]
    if sheet.path.name != "*.json" and not any(split_of_table(path, loosely=True) for path in paths):
        keys = {"root": sheet.path} | keys
    elif root not in sheet.path.parents:
        keys = {"root": root.parent} | keys
    taken = (
        f"the {found.nouns} come from {found.source or 'the folders'}" if found.kind else "each image is a clean one"
    )
    right = f"If the folders are right, say so with {as_keys(pattern='{label}/**')}. " if found.is_in_folders else ""
    return (
        f"{format_truncated(paths, 3)} {'is' if len(paths) == 1 else 'are'} not used: {taken}. The columns are "
        f"{format_truncated(sheet.header, 20)}. {right}To use the labels there, add {as_keys(**keys)}"
    )


def _report_further_columns(
    found: SampleTable, unused: _Unused, root: Path, options: ReadOptions, findings: Findings
) -> None:
    """Reports the splits and groups in a table that brings no new labels."""
    sheet, columns, _ = unused
    path, header = sheet.path, list(columns)
    split = split_of_table(path, loosely=True)
    titles = [header[place] for place in match_titles(header, ["split"]).get("split", ())]
    splits = {SETS.get(cell.lower()) for title in titles for cell in columns[title]} or {split}
    own = _split_of(found) or "train"
    has_folder = any(split in sets_named(name) for name in Folder(root).folders)
    groups = [title for title in header if is_group_title(title) and len(set(columns[title])) > 1]
    if own == "train" and splits - {own, None} and not (has_folder and not titles):
        lists = {
            split_of_table(each, loosely=True): each
            for each in reversed(Folder(path.parent).tables)
            if each.suffix == path.suffix
        }
        keys: dict[str, Any] = (
            {"root": path}
            if titles
            else {
                "root" if name == "train" else f"{name}_root": lists[name]
                for name in ("train", "val", "test")
                if name in lists
            }
        )
        try:
            read_table(sheet, ["path", options.kind or "label"], may_guess=not sheet.has_header, report=lambda _: None)
        except NotATable:
            keys |= {"pattern": "**/{label}/*"} if found.kind else {}
        fix = f"To keep to its split, add {as_keys(**keys)}" if "root" in keys else BY_TABLE.format("split")
        findings.misreadings.append(f"{path} is not used, so what it lists may be trained on. {fix}")
    elif groups and options.group_by is None and found.groups is None:
        findings.warnings.append(
            f"{path} is not used, and its column {groups[0]} may hold groups that no split should part. If so, add "
            f"{as_keys(group_by=groups[0])}. If the images are independent, set data.group_by=false."
        )
    elif found.is_in_folders and path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
        has_labels = match_titles(header, [found.kind or ""])
        tail = f"For the labels in {path}, make that the root" if has_labels else f"{path} has no {found.kind} column"
        say(f"Note     The folders are the {found.nouns}. {tail}.")


def _report_json(found: SampleTable, path: Path, findings: Findings) -> None:
    """Reports JSON of any tool's own shape that speaks of labels and names some of the images."""
    text = read_text(path) if path.suffix.lower() == ".json" and path.is_file() and found.is_in_folders else ""
    if re.search(r'(?i)"(labels?|class(es)?|choices?|categor\w+|identity)"\s*:', text):
        names = re.findall(r'[^"/=\\]+\.\w{3,4}(?=")', text[:1_000_000])
        if len(_naming_column({"path": names}, found)[1]) > 1:
            findings.misreadings.append(
                f"{path} is not used: the {found.nouns} come from the folders. {BY_TABLE.format('label')}"
            )
