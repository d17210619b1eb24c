"""Restoration's layouts: finding the clean images, pairing each with its degraded input, and checking their sizes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse, islice, repeat
from pathlib import Path
from typing import Any, cast

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.paths import slashed
from lightning_recipes.data.findings import BY_TABLE, Findings, as_keys, refuse
from lightning_recipes.data.listing import SETS, FileList, Folder, ImageList, image_files, sets_named, subfolders
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.data.table import SampleTable, Sets
from lightning_recipes.data.walker import Walker, unlabelled
from lightning_recipes.super_resolution.config import SuperResolutionDataConfig
from lightning_recipes.super_resolution.metrics import WINDOW
from lightning_recipes.super_resolution.pixels.bitmaps import upright_size

_PUBLISHED = ("DIV2K", "FLICKR2K")
_HIGH_FOLDER = re.compile(r"(?i)(?P<prefix>(.*_)?)(hr|hq|gt|gtmod\d+)")
_LOW_FOLDER = re.compile(r"(?i)(?P<prefix>(.*_)?)(lr|lq)(?P<bicubic>_?bic(ubic)?)?(_?x(?P<scale>\d))?")
_HIGH_NAME = re.compile(r"(?i)(?<![a-z])(hr|hq|gt|high(_?res)?|target)(?![a-z])")
_LOW_NAME = re.compile(
    r"(?i)(?<![a-z])(?:lr|lq|low(?:_?res)?|input)(?:[_-]?x([2348])|([2348]))?(?![a-z\d])|(?<=[\d_-])x([2348])$"
)
_LOW_WORD = re.compile(r"(?i)(?<![a-z])(lr|lq|low(_?res)?|inputs?)(?![a-z])")
_CLEAN_WORD = re.compile(r"(?i)hr|hq|gt|high(res)?|targets?|clean|clear|sharp|mean|norain|ref(erence)?|ground.*|orig.*")
_MOST_NAMES = 20_000
_Files = Mapping[Any, list[str]]


class PairWalker(Walker):
    kind = "clean"
    config: SuperResolutionDataConfig

    def from_folder(self, root: Path) -> Sets:
        """Names the images from the root where that holds one album alone, as released runs remember them."""
        sets, inner = super().from_folder(root), subfolders(root)
        is_album = list(sets) == ["train"] and len(inner) == 1 and inner[0].lower() not in SETS
        if not is_album or self._by_folders(root, inner) or (table := sets["train"]()).source:
            return sets
        names = (path.removeprefix(f"{slashed(root)}/") for path in table.paths())
        table = table if table.inputs else replace(table, images=FileList(root, names))
        return {"train": lambda: table}

    def leave_out(self, table: SampleTable, split: str) -> SampleTable:
        table = super().leave_out(table, split)
        if not (table.inputs or table.source or self.config.pair_names is False):
            self.findings.misreadings += _unpaired(table.images)
        return table

    def known_layout(self, top: Folder) -> Sets:
        """Reads `data.pair_names`, or else folders such as HR. Flickr2K beside DIV2K joins its training set: DF2K."""
        named = {name.upper(): name for name in top.folders}
        if self.options.label_column or self.options.image_column:
            return {}
        if self.config.pair_names:
            return self._by_pair_names(top.path, *self.config.pair_names)
        if any(name.lower() in SETS for name in top.folders):
            return {}
        if named.keys() == {*_PUBLISHED}:
            sets, more = (self.from_folder(_unwrapped(top.path / named[name])) for name in _PUBLISHED)
        elif {"DIV2K_TRAIN_HR", "FLICKR2K_HR"} <= named.keys():
            sets = self._by_folders(top.path, [name for name in top.folders if name != named["FLICKR2K_HR"]])
            more = self._by_folders(top.path, [named["FLICKR2K_HR"]])
        else:
            return self._by_folders(top.path, top.folders)
        parts = [each["train"] for each in (sets, more) if "train" in each]
        # Both sets' inputs are MATLAB's bicubic, so where one lacks them all can be made.
        return sets | {"train": lambda: SampleTable.concat([read() for read in parts])}

    def read_folder(self, folder: Folder, subfolders: Sequence[str], split: str) -> SampleTable:
        is_whole = len(subfolders) == len(folder.folders)
        if not (sets := self.known_layout(folder) if is_whole else self._by_folders(folder.path, subfolders)):
            return self._read(folder, subfolders, None)
        if len(sets) > 1 and split not in sets:
            raise RecipeError(f"{folder.path} is part of a data set with no {split} split. Name the folder of one set.")
        return sets.get(split, next(iter(sets.values())))()

    def has_test_labels(self, test: Folder, train: Sequence[str]) -> bool:
        return True

    def finish(self, table: SampleTable) -> SampleTable:
        """Turns rows of an input and its clean image into pairs. A row with one image has a clean one."""
        if any(table.classes):
            if not all(table.classes):
                lone = table.images.where(table.label_names().tolist().index(""))
                raise RecipeError(f"{table.source} names no clean image for {lone}, and does for others. Fill it in.")
            clean = FileList(table.images.folder, table.label_names())
            table = replace(table, images=clean, inputs=cast(FileList, table.images))
        return table.with_labels([""] * len(table), kind=None)

    def _by_folders(self, folder: Path, inner: Sequence[str]) -> Sets:
        found: dict[str | None, list[str]] = defaultdict(list)
        for name in inner:
            if match := _HIGH_FOLDER.fullmatch(name):
                # DIV2K_valid_HR names its split.
                split = SETS.get(match["prefix"][:-1].rpartition("_")[2].lower())
                # With no inputs beside it, mustang_gt is one album among others.
                is_album = match["prefix"] and not split and not any(map(_LOW_WORD.search, inner))
                if not (is_album and not all(map(_HIGH_FOLDER.fullmatch, inner))):
                    found[split].append(name)
        if any(len(names) > 1 for names in found.values()) or (None in found and len(found) > 1):
            names = sorted(name for names in found.values() for name in names)
            fix = f"Name one set, as in {as_keys(root=folder / names[0])}"
            raise RecipeError(
                f"{folder} holds several sets of high-resolution images: {format_truncated(names)}. {fix}"
            )
        return {split or "train": partial(self._read_high, folder, name) for split, [name] in found.items()}

    def _read_high(self, folder: Path, name: str) -> SampleTable:
        high, low = Folder(_unwrapped(folder / name)), _low_folder(folder, name, self.config.scale)
        for other in subfolders(folder) if low is None and self.config.pair_names is None else ():
            is_known = _HIGH_FOLDER.fullmatch(other) or _LOW_FOLDER.fullmatch(other) or sets_named(other)
            if not (is_known or self.is_left_out(other)) and any(image_files(folder / other)):
                fix = f"If it holds the inputs, add {as_keys(pair_names=[other, name])}"
                self.findings.misreadings.append(f"{folder / other} is left out. {fix}")
        return self._read(high, high.folders, low)

    def _read(self, folder: Folder, subfolders: Sequence[str], low: Path | None) -> SampleTable:
        """Reads a set's pairs in order of name. Without inputs, bicubic is to make them."""
        table, high, scale = unlabelled(folder, subfolders), folder.path, self.config.scale
        names = list(filterfalse(self.is_left_out, table.images.names()))
        if low is None:
            partners = {} if self.config.pair_names is False else self._partners_by_name(high, names)
            return _pairs(high, high, partners) if partners else table
        inputs = _by_stem(filterfalse(self.is_left_out, image_files(low)))
        spellings = {name: [_stem(name) + end for end in (f"x{scale}", f"_x{scale}", "")] for name in names}
        if not (partners := self._partners(high, low, spellings, inputs)):
            raise RecipeError(f"No image in {high} has a partner in {low}. Partners have the same name.")
        # One folder may hold the inputs of every scale.
        taken = {*map(_stem, partners.values()), *filter(re.compile(rf"x(?!{scale})[2348]$").search, inputs)}
        self.findings.missing += [f"{low / inputs[s][0]} has no partner in {high}." for s in inputs if s not in taken]
        return _pairs(high, low, partners)

    def _partners(self, high: Path, low: Path, keys: Mapping[str, Sequence[Any]], inputs: _Files) -> dict[str, str]:
        """Returns each clean image's input, which is under the first of its `keys` that `inputs` has."""
        partners = {}
        for name in keys:
            files = next((inputs[key] for key in keys[name] if key in inputs), [])
            files = [file for file in files if file.rpartition(".")[2] == name.rpartition(".")[2]] or files
            if len(files) == 1:
                partners[name] = files[0]
            elif files:
                self.findings.errors.append(f"{high / name} has several partners in {low}: {format_truncated(files)}.")
            else:
                self.findings.missing.append(f"{high / name} has no partner in {low}.")
        return partners

    def _by_pair_names(self, folder: Path, degraded: str, clean: str) -> Sets:
        """Pairs every image under a folder. Its split is the one that its first folders name."""
        names = [name for name in image_files(folder) if not self.is_left_out(name)]
        whole_word = re.compile(rf"(?<![a-zA-Z]){re.escape(clean)}(?![a-zA-Z])")

        def spell(stem: str) -> list[str]:
            path = f"{stem}."  # So that [_noisy.,.] pairs a_noisy.png with a.png.
            once = (path[: m.start()] + degraded + path[m.end() :] for m in re.finditer(re.escape(clean), path))
            spellings = [whole_word.sub(lambda _: degraded, path), *once, path.replace(clean, degraded)]
            return [spelling[:-1] for spelling in spellings if spelling != path]

        by_stem, by_split = _by_stem(names), defaultdict[str | None, dict[str, str]](dict)
        if not (inputs := {stem for name in names for stem in spell(_stem(name))} & by_stem.keys()):
            raise RecipeError(f"data.pair_names pairs nothing in {folder}: no {degraded} stands where {clean} does.")
        targets = {n: spell(_stem(n)) for n in names if clean in f"{_stem(n)}." and _stem(n) not in inputs}
        partners = self._partners(folder, folder, targets, by_stem)
        for name, partner in partners.items():
            words = (word for part in name.split("/")[:-1][:2] for word in sets_named(part) if word in self.splits)
            by_split[next(words, None)][name] = partner
        lone = {*names} - {*targets, *partners.values()} | set(by_split.pop(None, ()) if "train" in by_split else ())
        self.findings.notes += [f"{folder / name} is in no pair or no split, and is left out." for name in sorted(lone)]
        return {split or "train": partial(_pairs, folder, folder, pairs) for split, pairs in by_split.items()}

    def _partners_by_name(self, folder: Path, names: list[str]) -> dict[str, str]:
        """Finds pairs such as `1_HR.png` and `1_LR2.png`. There are none unless they make up most of the folder."""
        inputs, targets, marked = defaultdict[tuple[str, int], list[str]](list), dict[str, str](), set[str]()
        for name in names:
            (key, low), (high_key, high) = _without_word(name, _LOW_NAME), _without_word(name, _HIGH_NAME)
            if low and not high:  # The scale is 0 where the name has none.
                inputs[key, int(next(filter(None, low.groups()), 0))].append(name)
            else:
                targets[name] = high_key
                marked |= {name} if high else set()
        keys, scale = {key for key, _ in inputs}, self.config.scale
        paired = {name for name in targets if targets[name] in keys}
        if not (paired <= marked and len(paired) >= max(2, len(keys) / 2)) and 2 * len(paired) <= len(targets):
            return {}
        wanted = set(targets.values())
        if not (scales := {found for key, found in inputs if key in wanted}) & {scale, 0}:
            raise RecipeError(f"{folder} holds no inputs for ×{scale}. For those it has, set data.scale={min(scales)}.")
        clean = {name: [(key, scale), (key, 0)] for name, key in targets.items() if name in paired or name in marked}
        partners = self._partners(folder, folder, clean, inputs)
        alone = (name for (key, _), found in inputs.items() if key not in wanted for name in found)
        self.findings.missing += [f"{folder / name} has no high-resolution partner." for name in alone]
        self.findings.notes += [f"{folder / n} is in no pair, and is left out." for n in targets if n not in clean]
        return partners


def _unpaired(images: ImageList) -> Iterator[str]:
    """Yields a warning if images that are all taken for clean ones pair up by name, and raises where that is sure."""
    names, alike = list(islice(images.names(), _MOST_NAMES)), defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in names:
        parts = re.findall(r"[a-zA-Z]+|\d+|/", _stem(name))
        for word in {"", *filter(str.isalpha, parts)}:
            alike[tuple(part for part in parts if part != word)][word] = name
    # With more than a few words for one name, they are albums or classes whose files are numbered alike.
    pairs = [(a, b, each[a], each[b]) for each in alike.values() if len(each) < 5 for a in each for b in each if a != b]
    counts = Counter(pair[:2] for pair in pairs)
    sure = [pair for pair in pairs if _LOW_WORD.fullmatch(pair[0]) and _CLEAN_WORD.fullmatch(pair[1])]
    if not (likely := sure or [pair for pair in pairs if counts[pair[:2]] >= max(2, len(names) / 4.5)]):
        folders = sorted({part for name in names for part in name.split("/")[:-1]})
        for inner in filter(_LOW_FOLDER.fullmatch, folders):
            raise RecipeError(
                f"{inner} in {images.folder} seems to hold low-resolution inputs, which would be taken for clean "
                f"images. Name a folder that holds HR and LR side by side, or add {as_keys(leave_out=[inner])}"
            )
        for inner in filter(_CLEAN_WORD.fullmatch, folders):
            if other := next((name for name in names if inner not in name.split("/")), None):
                yield (
                    f"The folder {inner} is named as clean images are, yet {images.folder / other} is taken for one "
                    f"too. If it is one, set data.pair_names=false. {BY_TABLE.format('label')}"
                )
        return
    # The clean image is the one with a word for that, or else with no word.
    degraded, clean, low, high = min(likely, key=lambda pair: (not _CLEAN_WORD.fullmatch(pair[1]), bool(pair[1])))
    if not (clean and degraded):  # Take what the longer name has more, with the character after it.
        start = next(at for at, (a, b) in enumerate(zip(low, high, strict=False)) if a != b)
        more = len(_stem(low)) - len(_stem(high))
        degraded, clean = low[start : start + max(more, 0) + 1], high[start : start + max(-more, 0) + 1]
    scale = max(1, round(upright_size(images.folder / high)[0] / upright_size(images.folder / low)[0]))
    line = (
        f"{images.folder / low} seems to be the input of another image here, {high}, yet each is taken for a clean "
        f"one. If none is an input, set data.pair_names=false. To pair them, the input first, add "
        f"{as_keys(pair_names=[degraded, clean], scale=scale)}"
    )
    yield refuse(line) if sure else line


def pairs_of(table: SampleTable) -> Iterator[tuple[Path, Path | None]]:
    """Yields each clean image with its input, which is None where that is to be made."""
    return zip(cast(FileList, table.images), table.inputs or repeat(None), strict=False)


def _pairs(high: Path, low: Path, partners: Mapping[str, str]) -> SampleTable:
    return SampleTable.unlabelled(FileList(high, partners), inputs=FileList(low, partners.values()))


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _by_stem(names: Iterable[str]) -> _Files:
    files = defaultdict(list)
    for name in names:
        files[_stem(name)].append(name)
    return files


def _without_word(name: str, word: re.Pattern[str]) -> tuple[str, re.Match[str] | None]:
    """Returns what partners have in common, the path without the extension and the word, and then the word."""
    folder, _, stem = _stem(name).rpartition("/")
    *_, match = None, *word.finditer(stem)
    rest = stem[: match.start()] + stem[match.end() :] if match else stem
    return f"{folder}/{re.sub(r'[ _.-]+', '_', rest).strip('_')}", match


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often doubles its folder."""
    return folder / folder.name if subfolders(folder) == [folder.name] else folder


def _low_folder(folder: Path, high: str, scale: int) -> Path | None:
    """Returns the folder of inputs at this scale beside `high`, or None if bicubic is to make them."""
    fitting, other_scales, strays, names = [], [], [], subfolders(folder)
    prefixes = {name: match["prefix"].lower() for name in names if (match := _HIGH_FOLDER.fullmatch(name))}
    for name in names:
        match, is_published = _LOW_FOLDER.fullmatch(name), name.upper().startswith(_PUBLISHED)
        if _LOW_WORD.search(name) and not (is_published or (match and match["prefix"].lower() in prefixes.values())):
            strays.append(name)
        if match and match["prefix"].lower() == prefixes[high]:
            low = _unwrapped(folder / name)
            by_scale = {int(inner[1]): low / inner for inner in subfolders(low) if re.fullmatch(r"[xX]\d", inner)}
            by_scale = by_scale or {int(match["scale"] or scale): low}
            fitting += [by_scale[scale]] if scale in by_scale else []
            other_scales += [] if match["bicubic"] or is_published else [(low, min(by_scale))]
    if len(fitting) == 1 or not (fitting or strays or other_scales):
        return next(iter(fitting), None)
    bicubic = f"To have the inputs made by bicubic, set {as_keys(root=folder / high)}"
    if not (fitting or strays):
        low, other = other_scales[0]
        raise RecipeError(f"{low} holds no inputs for ×{scale}. For those it has, set data.scale={other}. {bicubic}")
    names = [fitting[0].relative_to(folder).as_posix() if fitting else strays[0], high]
    lack = f"holds several sets of ×{scale} inputs: {format_truncated(fitting)}" if fitting else "seems to hold inputs"
    fix = f"To take {names[0]} as the inputs, add {as_keys(pair_names=names)}"
    raise RecipeError(f"{folder if fitting else folder / strays[0]} {lack}. {fix}. {bicubic}")


class SuperResolutionSplits(Splits):
    val_share, most_val_images = 0.05, 20  # Whole images are slow to score.
    walker_type = PairWalker
    config: SuperResolutionDataConfig


def usable(
    sets: dict[str, SampleTable], config: SuperResolutionDataConfig, border: int | None, findings: Findings
) -> dict[str, SampleTable]:
    """The sets without the images that `data.skip_small` leaves out. `border` is what scoring leaves out."""
    scale, kept = config.scale, {}
    border = scale if border is None else border
    for name, found in sets.items():
        if name == "train":
            least, purpose = config.patch_size * scale, f"a patch (data.patch_size={config.patch_size} at ×{scale})"
        else:
            least, purpose = math.ceil((2 * border + WINDOW) / scale) * scale, "what can be scored"
        small = {}
        for position, (high, low) in enumerate(pairs_of(found)):
            with findings.listing():
                if min(size := _fitting_size(high, low, scale)) < least:
                    small[position] = f"{high} is {_shown(size)}, smaller than {purpose}: {least}×{least}."
        if not config.skip_small:
            findings.errors += [
                f"{line} To leave such images out, set data.skip_small=true." for line in small.values()
            ]
        elif len(small) == len(found.images):
            findings.errors.append(f"No {name} image is large enough. {small[0]}")
        elif small:
            say(f"Left out as too small: {format_truncated([found.images.where(position) for position in small], 100)}")
        kept[name] = found.subset(~np.isin(np.arange(len(found.images)), list(small)))
    return kept


def _fitting_size(high: Path, low: Path | None, scale: int) -> tuple[int, int]:
    size, low_size = upright_size(high), low and upright_size(low)
    if low_size and any(abs(small * scale - large) >= scale for small, large in zip(low_size, size, strict=True)):
        ratio = size[0] // low_size[0]
        fix = f" For that ratio, set data.scale={ratio}." * (size == (ratio * low_size[0], ratio * low_size[1]))
        raise RecipeError(f"{low} is {_shown(low_size)}, which is not 1/{scale} of its partner's {_shown(size)}.{fix}")
    return size


def _shown(size: tuple[int, int]) -> str:
    return f"{size[1]}×{size[0]}"
