"""The `check` command: read a whole data set as a recipe would, and list all that is wrong."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_recipes.base.console import say, text_table, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.outputs import Outputs
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import write_csv
from lightning_recipes.config.checks import warn_of_unused
from lightning_recipes.config.compose import Recipe, load_recipe
from lightning_recipes.config.overrides import Overrides, as_mapping
from lightning_recipes.data.listing import ImageList, Joined
from lightning_recipes.data.scanning import conversion_losses, decode_all
from lightning_recipes.data.splits.copies import SIGNATURE_SIZE, find_copies, signature
from lightning_recipes.data.splits.holdout import components
from lightning_recipes.data.table import SampleTable
from lightning_recipes.schema.tasks import find_task

_MOST_CLASSES, _MOST_ALIKE = 40, 10


@dataclass(frozen=True)
class Checkup:
    """What `check` found."""

    problems: list[str]
    """A line each. The data is sound if there are none."""
    counts: dict[str, int]
    """The images in each set."""
    balance: dict[str, dict[str, int]]
    """The images in each class of each set, where the task has classes."""


def check(
    recipe: Recipe | None = None,
    overrides: Overrides = None,
    *,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Checkup:
    """Decode every image of a recipe's data, and print the class balance and each problem, the gravest first.

    `output` is a CSV file for the table of samples as it was understood, which can be edited and used as `data.root`.
    One that has been edited is replaced only with `overwrite`.
    """
    config = load_recipe(recipe, values := as_mapping(overrides))
    warn_of_unused("check", values, config, from_checkpoint=False)
    target = absolute(output) if output else None
    if target and target.suffix.lower() != ".csv":
        raise RecipeError(f"output={target} should end in .csv.")
    outputs = Outputs([target] if target else [], None, "a table from `check`", overwrite)
    task = find_task(config.task)(config)
    spec = task.initial_spec()
    inventory = task.inventory(spec)
    sets, problems, hashes, signatures = inventory.images, list(inventory.problems), [], []
    if target and inventory.tables:  # Before the slow part.
        with outputs.writing():
            _write_table(inventory.tables, target)
    elif target:
        warn(f"{target} is not written, since no set was read.")
    found_here: list[str] = []
    for name, images in sets.items():
        signatures.append(np.zeros((len(images), SIGNATURE_SIZE), np.float16))
        failures, found = decode_all(images, f"Reading {name}", spec.pixel_range, partial(_sign, signatures[-1]))
        hashes.append(found)
        found_here += failures.values()
    if sets:
        found_here += _duplicates(sets, np.concatenate(hashes), np.concatenate(signatures))
        found_here += conversion_losses(Joined(list(sets.values())), spec.pixel_range)
    last = len(problems) - inventory.minor_count
    problems = list(dict.fromkeys([*problems[:last], *found_here, *problems[last:]]))

    counts = {name: len(images) for name, images in sets.items()}
    if inventory.labels_summary:
        say(f"Labels   {inventory.labels_summary}")
    if balance := {name: classes for name, classes in inventory.balance.items() if classes}:
        say(_balance_table(balance))
    if problems:
        say("\n".join(_folded(problems)))
    read = ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "0"
    say(f"Found {f'{len(problems):,} problem(s)' if problems else 'no problems'} in {read} images.")
    return Checkup(problems, counts, balance)


def _write_table(sets: Mapping[str, SampleTable], target: Path) -> None:
    """Writes a row for each sample. In restoration, `path` is the input and `label` the clean image, if it has one."""
    parts: dict[str, SampleTable] = {}
    for name, found in sets.items():
        if found.queries:
            parts |= {"query": found.queries, "gallery": replace(found, queries=None)}
        elif type(found) is SampleTable:  # A list of pairs has no row for each image.
            parts[name] = found
    extra = {
        "group": any(p.groups is not None for p in parts.values()),
        "camera": any(p.cameras is not None for p in parts.values()),
    }

    def rows(name: str, found: SampleTable) -> Iterator[Sequence[object]]:
        paths, clean = (
            [each.path(at) for at in range(len(each))] for each in (found.inputs or found.images, found.images)
        )
        columns = {
            "group": found.group_names(),
            "camera": [""] * len(found) if found.cameras is None else found.cameras,
        }
        labels, split = clean if found.inputs else found.as_cells(found.label_names()), name.partition("/")[0]
        return zip(
            paths, labels, [split] * len(found), *(columns[title] for title in extra if extra[title]), strict=True
        )

    header = ["path", "label", "split", *(title for title in extra if extra[title])]
    write_csv(target, header, (row for name, found in parts.items() for row in rows(name, found)))
    say(f"Wrote {target}. It can be edited, and used as data.root.")


def _folded(problems: Sequence[str]) -> Iterator[str]:
    """Yields the first few lines of each kind. Lines are of a kind if they differ only in their names and numbers."""
    kinds = defaultdict(list)
    for line in problems:
        kinds[" ".join(re.findall(r"(?<!\S)[A-Za-z]+(?=[.,:]?(?:\s|$))", line)[:3])].append(line)
    for lines in kinds.values():
        if len(lines) > _MOST_ALIKE + 1:
            lines[_MOST_ALIKE:] = [f"  … and {len(lines) - _MOST_ALIKE:,} more like these."]
        yield from lines


def _sign(signatures: np.ndarray, index: int, image: Image.Image) -> None:
    signatures[index] = signature(image)


def _duplicates(sets: Mapping[str, ImageList], hashes: np.ndarray, signatures: np.ndarray) -> Iterator[str]:
    """A line for each picture that is in more than one split, under any name, at any size and in any format."""
    images, sizes, names = Joined(list(sets.values())), list(map(len, sets.values())), list(sets)
    homes = np.repeat(np.arange(len(sets)), sizes)
    splits = np.unique([name.partition("/")[0] for name in names], return_inverse=True)[1][homes]
    if not splits.any():
        return
    copies, read = find_copies(signatures), np.flatnonzero(hashes)
    # A flat picture has no signature, and is known by its pixels alone.
    _, firsts, same = np.unique(hashes[read], return_index=True, return_inverse=True)
    pictures = components(len(images), np.r_[copies.first, read], np.r_[copies.second, read[firsts[same]]])
    spread = np.bincount(np.unique(np.stack([pictures, splits]), axis=1)[0])
    members = defaultdict(list)
    for index in np.flatnonzero(spread[pictures] > 1).tolist():
        members[pictures[index]].append(index)
    for indices in members.values():
        places = defaultdict(list)
        for index in indices:
            places[names[homes[index]]].append(images.where(index))
        kind = "" if len(set(hashes[indices])) == 1 else ", resized or re-encoded"
        yield f"Duplicate across splits{kind}: " + " = ".join(
            f"{format_truncated(at)} ({name})" for name, at in places.items()
        )


def _balance_table(balance: Mapping[str, Mapping[str, int]]) -> str:
    """Every class, or the largest and the smallest of many."""
    first = next(iter(balance.values()))
    classes = sorted({name for counts in balance.values() for name in counts}, key=lambda c: (-first.get(c, 0), c))
    rows = [[name, *(f"{counts.get(name, 0):,}" for counts in balance.values())] for name in classes]
    if len(rows) > _MOST_CLASSES + 1:
        half = _MOST_CLASSES // 2
        rows[half:-half] = [[f"({len(rows) - _MOST_CLASSES:,} more)", *["..."] * len(balance)]]
    return text_table([["class", *balance], *rows], ["left", *["right"] * len(balance)])
