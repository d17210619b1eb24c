"""Signs that a set is not what it was taken for. Each check yields a line with the names, and the keys that mend it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_recipes.base.errors import format_truncated
from lightning_recipes.base.outputs import csv_header
from lightning_recipes.data.findings import Findings, as_keys
from lightning_recipes.data.labels.sources import BY_TABLE, account_for_sources
from lightning_recipes.data.listing import FileList, ImageList, spread
from lightning_recipes.data.table import ReadOptions, SampleTable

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


def examine(found: SampleTable, root: Path | None, options: ReadOptions, findings: Findings) -> None:
    """Looks for all the signs in a set that was read from `root`."""
    has_other_labels = root and options.kind and account_for_sources(found, root, options, findings)
    findings.doubts += _companions(found.images, has_keys=bool(options.kind))
    if found.kind:
        # Where `data.group_by` is set, inner folders that recur in the classes are likely to be its groups.
        findings.misread += () if has_other_labels or options.group_by else _wrong_level(found)
        findings.misread += [*_numbers(found), *_several_labels(found), *predicted_labels(found)]
        findings.doubts += _placeholders(found)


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
