"""Signs that a set is not what it was taken for. Each gives a line with the names, and the keys that mend it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.outputs import csv_header, is_unedited
from lightning_recipes.base.text import read_text
from lightning_recipes.data.findings import BY_TABLE, OR_NO_GROUPS, Findings, as_keys, off_the_account
from lightning_recipes.data.labels.rows import FileFinder
from lightning_recipes.data.labels.sheets import Sheet, sidecar_sheet
from lightning_recipes.data.labels.tables import is_group_title, label_keys, open_table, titles_for
from lightning_recipes.data.listing import (
    SETS,
    FileList,
    Folder,
    ImageList,
    is_image_name,
    sets_named,
    split_of_table,
    spread,
    subfolders,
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


_STORAGE = re.compile(r"(?i)0\d{4,}|(.*[ _-])?(part|shard|chunk|batch|fold|images)[ _-]?\d+")
_JSON_LABEL = re.compile(r'(?i)"(labels?|class(es)?|choices?|categor\w+|identity)"\s*:')
_PATIENT = re.compile(r"(?i)(patient|subject|case|study)[ _-]?\d+")
_MOST_FILES, _MOST_BYTES, _MOST_ROWS, _MOST_SIDECARS = 20, 50_000_000, 20_000, 200


def examine(found: SampleTable, root: Path | None, options: ReadOptions, findings: Findings) -> None:
    """Looks for all the signs in a set that was read from `root`."""
    has_other_labels = root and options.kind and report_unused_tables(found, root, options, findings)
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
        examples = format_truncated([f"{name} (beside {other})" for name, other in pairs.items()], 2)
        fix = f" To leave them out, add {as_keys(leave_out=sorted(globs))}" * has_keys
        yield f"{images.folder} seems to hold masks or the like, and each is taken for an image: {examples}.{fix}"


# Tables that were not used


@off_the_account()
def report_unused_tables(found: SampleTable, root: Path, options: ReadOptions, findings: Findings) -> bool:
    """Reports the tables in and beside `root` that say more of these images than was read, and whether any has labels.

    Raises where the set's labels are folders that only store the images.
    """
    if type(found.images) is not FileList or not root.is_dir() or found.source == "data.pattern":
        return False
    role, alike = options.kind or "label", defaultdict(list)
    for table in _tables_around(found, root, findings):
        columns = {}
        with suppress(RecipeError):  # Most files that are no tables end here.
            columns = (sheet := open_table(table, ["path", role], ReadOptions())).top(_MOST_ROWS)
        # The first two are in the outputs of `predict` and `audit`.
        if {"score", "similarity", plain(options.group_by or "") or None} & set(map(plain, columns)):
            continue
        title, rows = _naming_column(columns, found)
        if len(set(rows.values())) < max(2, min(len(found), len(columns.get(title, ()))) / 4):
            findings.misreadings += _json_of_another_shape(table, found)
            continue
        others = {other: [cells[row] for row in rows] for other, cells in columns.items() if other != title}
        if keys := _keys_for(sheet, title, others, found.labels[list(rows.values())].tolist(), found, role):
            alike[str(keys)].append((sheet, keys))
            if table is sheet:  # Tables that lie with sidecars repeat them.
                break
        else:
            _report_further_columns(sheet, others, found, options, findings)
    lines = [_unused_labels([sheet for sheet, _ in each], each[0][1], found, root) for each in alike.values()]
    is_storage = (_STORAGE.fullmatch(name) or (role == "label" and _PATIENT.fullmatch(name)) for name in found.classes)
    if lines and found.is_in_folders and all(is_storage):
        folders = f"The folders {format_truncated(found.classes, 3)} in {found.images.folder}"
        raise RecipeError(f"{folders} seem only to store the images. {lines[0]}")
    findings.misreadings += lines
    return bool(lines)


def _tables_around(found: SampleTable, root: Path, findings: Findings) -> list[Path | Sheet]:
    """Returns the sidecars and the files that were not read, from the images' own folder up to the one above `root`."""
    images, sidecars, paths = found.images, None, list[Path]()
    with suppress(RecipeError):
        sampled = map(images.name, spread(len(images), _MOST_SIDECARS))
        sidecars = None if found.source else sidecar_sheet(images.folder, sampled)
    shared = Path(os.path.commonpath([*map(images.path, spread(len(images), 2))] or [str(root)]))
    inner = [place for place in (*reversed(shared.parents), shared) if root in place.parents]
    for place in (root, *inner, root.parent):
        with suppress(RecipeError, OSError):  # The folder above need not be ours to read.
            paths += [path for path in Folder(place).tables_around() if path.stat().st_size <= _MOST_BYTES]
    unread = [path for path in dict.fromkeys(paths) if path not in (*findings.label_files, found.source)]
    return [*filter(None, [sidecars]), *(path for path in unread[:_MOST_FILES] if not is_unedited(path))]


def _naming_column(columns: dict[str, list[str]], found: SampleTable) -> tuple[str, dict[int, int]]:
    """Returns the column that names most of a set's images, and for each such row the image's position."""

    def stem(path: str) -> str:
        return path.replace("\\", "/").rpartition("/")[2].partition(".")[0].casefold()

    images, split, best = found.images, SETS.get(found.images.folder.name.lower()), ("", dict[int, int]())
    titles = titles_for("path", columns, 2) or [t for t, cells in columns.items() if 2 * len(set(cells)) > len(cells)]
    stems = {stem(cell) for title in titles for cell in columns[title]}
    own = [index for index, name in enumerate(images.names() if stems else ()) if stem(name) in stems]
    finder = FileFinder(list(map(images.name, own)))
    for title in titles:
        rows = {}
        for row, cell in enumerate(columns[title]):
            # A path through the folder of another split names other images.
            parts = cell.replace("\\", "/").split("/")
            is_foreign = split and any(SETS.get(part.lower(), split) != split for part in parts[:-1])
            if cell and not is_foreign and (fitting := finder.find("/".join(parts))):
                rows[row] = own[fitting[0]]
        best = max(best, (title, rows), key=lambda each: len(set(each[1].values())))
    return best


def _keys_for(
    sheet: Sheet, title: str, columns: dict[str, list[str]], labels: list[int], found: SampleTable, role: str
) -> dict[str, Any]:
    """Returns the keys that read a table's labels, if those group the images otherwise. New names are no news."""

    def agrees(*titles: str) -> bool:
        cells = list(zip(*(columns[each] for each in titles), strict=True))
        pairs = set(zip(cells, labels, strict=True))
        if len(pairs) == 1 < len(found.classes) and len(labels) < _MOST_SIDECARS:  # One class alone shows nothing.
            return cells[0] == (found.classes[labels[0]],)
        return len(pairs) == len(set(cells)) == len(set(labels))

    known = titles_for(role, columns)
    if role == "clean":
        paths = [title, *(other for other in columns if all(map(is_image_name, columns[other])))]
        image, clean = sorted(paths[:2], key=lambda each: bool(titles_for(role, [each]))) if paths[1:] else ("", "")
        return {"image_column": image, "label_column": clean} if clean and not found.inputs else {}
    if not known and (found.source or any(map(agrees, columns))):
        return {}
    keys: dict[str, Any] = {"label_column": known[0]} if known else label_keys(columns, role)
    if not keys or agrees(*np.atleast_1d(keys["label_column"])):
        return {}
    is_recognised = sheet.has_header and (titles_for("path", [title]) or is_image_name(sheet.top(1)[title][0]))
    return keys if is_recognised else keys | {"image_column": title}


def _unused_labels(sheets: Sequence[Sheet], keys: dict[str, Any], found: SampleTable, root: Path) -> str:
    paths = [sheet.path for sheet in sheets]
    if paths[0].is_file() and not any(split_of_table(path, loosely=True) for path in paths):
        keys = {"root": paths[0]} | keys
    elif root not in paths[0].parents:
        keys = {"root": root.parent} | keys
    taken = f"the {found.nouns} come from {found.source or 'the folders'}" if found.kind else "each image stands alone"
    right = f"If the folders are right, say so with {as_keys(pattern='{label}/**')}. " * found.is_in_folders
    return (
        f"{format_truncated(paths, 3)} {'is' if len(paths) == 1 else 'are'} not used: {taken}. The columns are "
        f"{format_truncated(sheets[0].header, 20)}. {right}To use the labels there, add {as_keys(**keys)}"
    )


def _report_further_columns(
    sheet: Sheet, columns: dict[str, list[str]], found: SampleTable, options: ReadOptions, findings: Findings
) -> None:
    """Reports the splits and groups in a table that brings no new labels."""
    path, home, titles = sheet.path, found.images.folder, titles_for("split", columns)
    # A list that is named after a split which has a folder is about that folder.
    near = subfolders(home.parent if home.name.lower() in SETS else path.parent)
    with_folder = {split for name in near for split in sets_named(name)}
    splits = {SETS.get(cell.lower()) for title in titles for cell in columns[title]}
    splits = splits or {split_of_table(path, loosely=True)} - with_folder
    groups = [title for title in columns if is_group_title(title) and len(set(columns[title])) > 1]
    if SETS.get(home.name.lower(), "train") == "train" and splits - {"train", None}:
        series = (each for each in path.parent.glob(f"*{path.suffix}") if _without_split(each) == _without_split(path))
        lists = {split_of_table(each, loosely=True): each for each in series}
        roots = {"root": "train", "val_root": "val", "test_root": "test"}
        keys: dict[str, Any] = {"root": path} if titles else {k: lists[s] for k, s in roots.items() if s in lists}
        if found.kind and not (titles_for(found.kind, columns) or (columns and not sheet.has_header)):
            keys["pattern"] = "**/{label}/*"
        fix = f"To keep to its split, add {as_keys(**keys)}" if "root" in keys else BY_TABLE.format("split")
        findings.misreadings.append(f"{path} is not used, so what it lists may be trained on. {fix}")
    elif groups and options.group_by is None and found.groups is None:
        findings.warnings.append(
            f"{path} is not used, and its column {groups[0]} may hold groups that no split should part. {OR_NO_GROUPS} "
            f"If they are groups, add {as_keys(group_by=groups[0])}"
        )
    elif found.is_in_folders and columns and path.is_file():
        has_labels = titles_for(found.kind or "", columns)
        tail = f"For the labels in {path}, make that the root" if has_labels else f"{path} has no {found.kind} column"
        say(f"Note     The folders are the {found.nouns}. {tail}.")


def _without_split(path: Path) -> list[str]:
    return [word for word in re.findall(r"[a-z]+|\d+", path.stem.lower()) if word not in SETS]


def _json_of_another_shape(path: Path | Sheet, found: SampleTable) -> Iterator[str]:
    """Notices a tool's own JSON that speaks of labels and names some of the images."""
    if found.is_in_folders and isinstance(path, Path) and path.suffix.lower() == ".json":
        text = read_text(path)
        names = re.findall(r'[^"/=\\]+\.\w{3,4}(?=")', text[:1_000_000]) if _JSON_LABEL.search(text) else []
        if len(_naming_column({"path": names}, found)[1]) > 1:
            yield f"{path} is not used: the {found.nouns} come from the folders. {BY_TABLE.format('label')}"
