"""Restoration's layouts: finding the clean images, and pairing each with its degraded input."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import cast

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.checks import Folder
from lightning_recipes.data.findings import as_keys
from lightning_recipes.data.listing import SETS, FileList, image_files, sets_named, subfolders
from lightning_recipes.data.table import SampleTable, Sets
from lightning_recipes.data.walker import Walker
from lightning_recipes.super_resolution.config import SuperResolutionDataConfig
from lightning_recipes.super_resolution.pixels.bitmaps import upright_size

_PUBLISHED = ("DIV2K", "FLICKR2K")
_HIGH_FOLDER = re.compile(r"(?i)(?P<prefix>(.*_)?)(hr|hq|gt|gtmod\d+)")
_LOW_FOLDER = re.compile(r"(?i)(?P<prefix>(.*_)?)(lr|lq)(?P<bicubic>_?bic(ubic)?)?(_?x(?P<scale>\d))?")
_HIGH_NAME = re.compile(r"(?i)(?<![a-z])(hr|hq|gt|high(_?res)?|target)(?![a-z])")
_LOW_NAME = re.compile(
    r"(?i)(?<![a-z])(?:lr|lq|low(?:_?res)?|input)(?:[_-]?x([2348])|([2348]))?(?![a-z\d])|(?<=[\d_-])x([2348])$"
)
_LOW_WORD = re.compile(r"(?i)(?<![a-z])(lr|lq|low(_?res)?|inputs?)(?![a-z])")
_CLEAN_WORD = re.compile(
    r"(?i)hr|hq|gt|high(res)?|targets?|clean|clear|sharp|mean|norain|ref(erence)?|ground.*|orig.*|"
)
_MOST_NAMES = 20_000


class PairWalker(Walker):
    kind = "clean"
    config: SuperResolutionDataConfig

    def from_folder(self, root: Path) -> Sets:
        """Names the images from the root where that holds one album alone, as released runs remember them."""
        sets, inner = super().from_folder(root), subfolders(root)
        if (
            list(sets) != ["train"]
            or len(inner) > 1
            or SETS.keys() & set(map(str.lower, inner))
            or self._by_folders(root, inner)
        ):
            return sets
        if not ((table := sets["train"]()).inputs or table.source):
            table = replace(table, images=FileList(root, (path.removeprefix(f"{root}/") for path in table.paths())))
        return {"train": lambda: table}

    def published(self, top: Folder) -> Sets:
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
        return sets | {"train": lambda: SampleTable.concat({str(at): read() for at, read in enumerate(parts)})}

    def read_folder(self, folder: Folder, subfolders: Sequence[str], split: str) -> SampleTable:
        sets = (
            self.published(folder)
            if len(subfolders) == len(folder.folders)
            else self._by_folders(folder.path, subfolders)
        )
        if len(sets) > 1 and split not in sets:
            raise RecipeError(f"{folder.path} is part of a data set with no {split} split. Name the folder of one set.")
        return (
            sets.get(split, next(iter(sets.values())))()
            if sets
            else self._read(folder.path, None, folder.files(subfolders))
        )

    def has_test_labels(self, test: Folder, train: Sequence[str]) -> bool:
        return True

    def finish(self, table: SampleTable) -> SampleTable:
        """Turns rows of an input and its clean image into pairs. A row with one image has a clean one."""
        if any(table.classes):
            if not all(table.classes):
                lone = table.images.where(table.label_names().tolist().index(""))
                raise RecipeError(f"{table.source} names no clean image for {lone}, and does for others. Fill it in.")
            table = replace(
                table, images=FileList(table.images.folder, table.label_names()), inputs=cast(FileList, table.images)
            )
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
            fix = f"Name one, as in {as_keys(root=folder / names[0])}"
            raise RecipeError(
                f"{folder} holds several sets of high-resolution images: {format_truncated(names)}. {fix}"
            )
        return {split or "train": partial(self._read_high, folder, name) for split, [name] in found.items()}

    def _read_high(self, folder: Path, name: str) -> SampleTable:
        high = _unwrapped(folder / name)
        return self._read(high, _low_folder(folder, name, self.config.scale), image_files(high))

    def _read(self, high: Path, low: Path | None, listed: Iterator[str]) -> SampleTable:
        """Reads a set's pairs in order of name. Without inputs, bicubic is to make them."""
        if not (names := list(listed)):
            raise RecipeError(f"{high} holds no images.")
        # `data.leave_out` is applied later, where it is noticed if an entry matches nothing.
        kept = [name for name in names if not self.is_left_out(name)]
        if low is None:
            partners = {} if self.config.pair_names is False else self._partners_by_name(high, kept)
            return _pairs(high, high, partners) if partners else SampleTable.unlabelled(FileList(high, names))
        scale = self.config.scale
        inputs = [name for name in image_files(low) if not self.is_left_out(name)]
        # One folder may hold the inputs of every scale.
        wanted = [name for name in inputs if not re.search(rf"x(?!{scale})[2348]$", _stem(name))]
        partners = self._partners(high, kept, low, inputs, lambda stem: (f"{stem}x{scale}", f"{stem}_x{scale}", stem))
        if not partners:
            raise RecipeError(f"No image in {high} has a partner in {low}. Partners have the same name.")
        taken = set(map(_stem, partners.values()))
        self.findings.missing += [
            f"{low / name} has no partner in {high}." for name in wanted if _stem(name) not in taken
        ]
        return _pairs(high, low, partners)

    def _partners(
        self, high: Path, names: Sequence[str], low: Path, inputs: Sequence[str], spell: Callable[[str], Sequence[str]]
    ) -> dict[str, str]:
        """Returns each clean image's input. `spell` lists the names, without extension, that it may have."""
        by_stem, partners = defaultdict(list), {}
        for name in inputs:
            by_stem[_stem(name)].append(name)
        for name in names:
            files = next((by_stem[stem] for stem in spell(_stem(name)) if stem in by_stem), [])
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

        stems = set(map(_stem, names))
        inputs = {stem for name in names for stem in spell(_stem(name))} & stems
        targets = [name for name in names if clean in f"{_stem(name)}." and _stem(name) not in inputs]
        if not inputs:
            raise RecipeError(
                f"data.pair_names pairs no images in {folder}: none has {degraded} where another has {clean}."
            )
        partners, by_split = (
            self._partners(folder, targets, folder, names, spell),
            defaultdict[str | None, dict[str, str]](dict),
        )
        for name, partner in partners.items():
            words = (word for part in name.split("/")[:-1][:2] for word in sets_named(part) if word in self.splits)
            by_split[next(words, None)][name] = partner
        lone = {*names} - {*targets, *partners.values()} | set(by_split.pop(None, ()) if "train" in by_split else ())
        self.findings.notes += [f"{folder / name} is in no pair or no split, and is left out." for name in sorted(lone)]
        return {split or "train": partial(_pairs, folder, folder, pairs) for split, pairs in by_split.items()}

    def _partners_by_name(self, folder: Path, names: list[str]) -> dict[str, str]:
        """Pairs such as `1_HR.png` and `1_LR2.png`. There are none unless they make up most of the folder."""
        inputs: dict[str, dict[int | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        targets: dict[str, tuple[str, bool]] = {}
        scale, findings = self.config.scale, self.findings
        for name in names:
            (key, low), (high_key, high) = _without_word(name, _LOW_NAME), _without_word(name, _HIGH_NAME)
            if low and not high:
                inputs[key][next((int(digit) for digit in low.groups() if digit), None)].append(name)
            else:
                targets[name] = high_key, high is not None
        paired = {name: inputs[key] for name, (key, _) in targets.items() if key in inputs}
        is_named = paired and all(targets[name][1] for name in paired) and len(paired) >= len(inputs) / 2
        if not (is_named and len(paired) > 1) and 2 * len(paired) <= len(targets):
            return {}
        if not (scales := {found for by_scale in paired.values() for found in by_scale}) & {scale, None}:
            other = min(filter(None, scales))
            raise RecipeError(f"{folder} holds no inputs for data.scale={scale}. Set data.scale={other}.")
        partners = {}
        for name, (_, is_marked) in targets.items():
            fitting = name in paired and (paired[name].get(scale) or paired[name].get(None))
            if fitting and len(fitting) == 1:
                partners[name] = fitting[0]
            elif fitting:
                findings.errors.append(f"{folder / name} has several partners: {format_truncated(fitting)}.")
            elif is_marked or name in paired:
                findings.missing.append(f"{folder / name} has no partner for data.scale={scale}.")
            else:
                findings.notes.append(f"{folder / name} is in no pair, and is left out.")
        keys = {key for key, _ in targets.values()}
        alone = (name for key in inputs if key not in keys for found in inputs[key].values() for name in found)
        findings.missing += [f"{folder / name} has no high-resolution partner." for name in alone]
        return partners


def check_for_pairs(table: SampleTable) -> str | None:
    """Returns a warning if images that are all taken for clean ones pair up by name, and raises where that is sure."""
    images = table.images
    names = [images.name(index) for index in range(min(len(images), _MOST_NAMES))]
    alike: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        parts = re.findall(r"[a-zA-Z]+|\d+|/", _stem(name))
        for word in {"", *filter(str.isalpha, parts)}:
            alike[tuple(part for part in parts if part != word)][word] = name
    # With more than a few words for one name, they are albums or classes whose files are numbered alike.
    pairs = [(a, b, each[a], each[b]) for each in alike.values() if len(each) < 5 for a in each for b in each if a < b]
    counts = Counter(pair[:2] for pair in pairs)
    sure = [
        pair
        for pair in pairs
        if any(map(_LOW_WORD.fullmatch, pair[:2])) and all(pair[:2]) and any(map(_CLEAN_WORD.fullmatch, pair[:2]))
    ]
    likely = [pair for pair in pairs if counts[pair[:2]] >= max(2, len(names) / 4.5)]
    if not (pairs := sure or sorted(likely, key=lambda pair: not any(map(_CLEAN_WORD.fullmatch, pair[:2])))):
        for inner in sorted({part for name in names for part in name.split("/")[:-1] if _LOW_FOLDER.fullmatch(part)}):
            raise RecipeError(
                f"{inner} in {images.folder} seems to hold low-resolution inputs, which would be taken for clean "
                f"images. Name a folder that holds HR and LR side by side, or add {as_keys(leave_out=[inner])}"
            )
        return None
    degraded, clean, low, high = pairs[0]
    if _CLEAN_WORD.fullmatch(degraded) and not (clean and _CLEAN_WORD.fullmatch(clean) and not degraded):
        degraded, clean, low, high = clean, degraded, high, low
    if not (clean and degraded):
        # What is left of the longer name without the shorter, with the character after it.
        start = next(at for at, (a, b) in enumerate(zip(low, high, strict=False)) if a != b)
        more = len(_stem(low)) - len(_stem(high))
        degraded, clean = low[start : start + max(more, 0) + 1], high[start : start + max(-more, 0) + 1]
    scale = max(1, round(upright_size(images.folder / high)[0] / upright_size(images.folder / low)[0]))
    line = (
        f"{images.folder / low} seems to be the input of another image here, {high}, yet each is taken for a clean "
        f"one. If none is an input, set data.pair_names=false. To pair them, the input first, add "
        f"{as_keys(pair_names=[degraded, clean], scale=scale)}"
    )
    if sure:
        raise RecipeError(line)
    return line


def pairs_of(table: SampleTable) -> Iterator[tuple[Path, Path | None]]:
    """Yields each clean image with its input, which is None where that is to be made."""
    return zip(cast(FileList, table.images), table.inputs or repeat(None), strict=False)


def _pairs(high: Path, low: Path, partners: Mapping[str, str]) -> SampleTable:
    return SampleTable.unlabelled(FileList(high, partners), inputs=FileList(low, partners.values()))


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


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
        raise RecipeError(f"{low} holds no inputs for data.scale={scale}. Set data.scale={other}. {bicubic}")
    fix = as_keys(pair_names=[fitting[0].relative_to(folder).as_posix() if fitting else strays[0], high])
    if fitting:
        raise RecipeError(
            f"{folder} holds several sets of ×{scale} inputs: {format_truncated(fitting)}. Name one, as in {fix}"
        )
    raise RecipeError(f"{folder / strays[0]} seems to hold inputs. To use them, add {fix}. {bicubic}")
