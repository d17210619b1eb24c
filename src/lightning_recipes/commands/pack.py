"""The `pack` command: a data set as Caffe2 databases."""

import io
import math
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import lmdb
import numpy as np
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt

from lightning_recipes.base.atomic import atomic_dir
from lightning_recipes.base.console import format_size, progress, say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.targets import accepts
from lightning_recipes.base.workers import in_workers, parallel_workers
from lightning_recipes.config.overrides import Overrides, as_mapping, nest, parse
from lightning_recipes.data.decoding import encoded_bytes
from lightning_recipes.data.formats.databases import is_pack, record_key, write_manifest, write_record
from lightning_recipes.data.formats.finding import is_pattern
from lightning_recipes.data.images import read_image
from lightning_recipes.data.scanning import SAMPLED, conversion_losses
from lightning_recipes.data.table import SampleTable
from lightning_recipes.engine.process import quiet_lightning, translate_errors
from lightning_recipes.schema.data import GroupBy, LowAndHigh, TagKeys
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import as_range
from lightning_recipes.schema.tasks import find_task, own_tasks

_CHUNK, _SAMPLED, _PAGE = 16, 48, 4096


class PackOptions(TagKeys):
    task: str | None = None
    """The task whose layouts `input` is read by. By default the one that recognises it."""
    max_side: PositiveInt | None = None
    """Shrink each image whose longer side is above this."""
    decoded: bool = False
    """Store pixels, which need no decoding and take several times the space."""
    quality: Annotated[int, Field(ge=1, le=100)] = 95
    """The quality of the JPEGs that `max_side` shrinks. Other formats are stored without loss."""
    pixel_range: LowAndHigh | None = None
    """The stored values that mean black and white. With it, each image is converted to 8 bits."""
    group_by: GroupBy = None
    """A column that the pack is to keep, where it is not recognised as one of groups."""
    closed_set: bool | None = None
    """Re-identification: whether `val` and `test` show the training identities. By default it is recognised."""
    workers: NonNegativeInt | Literal["auto"] = "auto"
    """Processes that read and decode. They change no result."""


def pack(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    overrides: Overrides = None,
    *,
    overwrite: bool = False,
) -> Path:
    """Write a data set in a form that loads fast, and return its folder, which serves as `data.root`.

    The overrides are `max_side`, `decoded`, `quality`, `pixel_range`, `workers` and `task`, and the `data` keys that
    say how to read a set, such as `label_column` and `skip_unreadable`.
    With `overwrite`, an earlier pack is replaced once the new one is whole. No other folder ever is.
    """
    # Messages suggest the keys as a recipe has them.
    values = {key.removeprefix("data."): value for key, value in as_mapping(overrides).items()}
    options = checked(PackOptions, nest(parse(values, PackOptions)))
    root, target = absolute(input), absolute(output)
    if not (root.exists() or is_pattern(root)):
        raise RecipeError(f"input={root} does not exist.")
    if target.resolve().is_relative_to(root.resolve()):
        raise RecipeError(f"output={target} lies in the data set, where it would be taken for a part of it.")
    if root.resolve().is_relative_to(target.resolve()):
        raise RecipeError(f"output={target} exists already, and holds the input. Name a new or empty folder.")
    if "quality" in options.model_fields_set and (options.decoded or not options.max_side):
        warn("quality has no effect: it is for the JPEGs that max_side shrinks, unless they are stored decoded.")
    with translate_errors(), _drafting(target, overwrite) as draft:
        task, sets = _read(root, options)
        sets = _with_one_class_list(sets)
        size = sum(_estimate(found, options) for found in sets.values())
        counts = ", ".join(f"{len(found.images):,} {name}" for name, found in sets.items())
        classes = len(next(iter(sets.values())).classes)
        say(f"Packing {counts} images with {classes:,} labels, read as {task} data: about {format_size(size)}")
        if size > (free := shutil.disk_usage(draft).free):
            raise RecipeError(
                f"output={target} has {format_size(free)} free. Choose another disk, or set a lower max_side."
            )
        for name, found in sets.items():
            _write_set(draft / name, found, options)
        written = sum(path.stat().st_size for path in draft.glob("*/*"))
    say(f"Wrote {format_size(written)}. Train on it with data.root={target}")
    return target


def _read(root: Path, options: PackOptions) -> tuple[str, dict[str, SampleTable]]:
    """A task that is sure of the layout reads it. Otherwise the first that packs at all does."""
    tasks = {name: find_task(name) for name in ([options.task] if options.task else own_tasks())}
    with redirect_stdout(io.StringIO()):  # What a task says of data that is not its own would mislead.
        sure = [name for name, task in tasks.items() if task.recognises(root)]
    for name in sure or tasks:
        read: Any = tasks[name].sets_to_pack
        if sets := read(root, options.skip_unreadable, **({"keys": options} if accepts(read, "keys") else {})):
            return name, sets
    raise RecipeError(f"task={options.task} has no data that can be packed.")


def _with_one_class_list(sets: dict[str, SampleTable]) -> dict[str, SampleTable]:
    """Numbers the labels alike in every database, for readers that know nothing of `pack.json`."""
    in_order = sorted(sets, key=lambda name: name != "train")
    names = {name: found.as_cells(found.classes) for name, found in sets.items()}
    listed = (
        names[name] if sets[name].kind == "identity" or sets[name].multi_label else sets[name].in_order()
        for name in in_order
    )
    positions = {label: position for position, label in enumerate(dict.fromkeys(chain.from_iterable(listed)))}
    labels = {name: replace(found, classes=names[name]).positions_in(positions) for name, found in sets.items()}
    return {name: replace(sets[name], classes=list(positions), labels=labels[name]) for name in in_order}


@contextmanager
def _drafting(target: Path, overwrite: bool) -> Iterator[Path]:
    try:
        with atomic_dir(target, replace=overwrite and is_pack(target)) as draft:
            yield draft
    except FileExistsError:
        fix = "To replace that pack, add overwrite=true" if is_pack(target) else "Remove it"
        raise RecipeError(f"output={target} exists already. {fix}, or name a new or empty folder.") from None
    except (OSError, lmdb.Error) as error:
        cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
        raise RecipeError(f"Cannot write {target}: {cause}. No pack was left there.") from None


class _Records:
    """A set's records, some at a time. An image that cannot be read gives the reason in its place."""

    def __init__(self, found: SampleTable, options: PackOptions) -> None:
        self.found, self.options = found, options

    def __getitem__(self, indices: Sequence[int]) -> list[bytes | str]:
        return [self._record(index) for index in indices]

    def _record(self, index: int) -> bytes | str:
        try:
            return write_record(self._stored(index), int(self.found.labels[index]))
        except RecipeError as error:
            return str(error)

    def _stored(self, index: int) -> bytes | np.ndarray:
        images, options = self.found.images, self.options
        source = images.source(index)
        original = source if isinstance(source, np.ndarray) else encoded_bytes(source)
        # Also where the bytes are kept, so that they are sound.
        image = read_image(original, 3, images.where(index), as_range(options.pixel_range))
        scale = (options.max_side or math.inf) / max(image.size)
        if scale < 1:
            width, height = (max(1, round(side * scale)) for side in image.size)
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        if options.decoded or isinstance(original, np.ndarray):
            return np.asarray(image)
        if scale >= 1 and not options.pixel_range:
            return original
        file = io.BytesIO()
        lossy = scale < 1 and original.startswith(b"\xff\xd8")
        image.save(file, "JPEG" if lossy else "PNG", quality=options.quality, comment=b"")
        return file.getvalue()


def _estimate(found: SampleTable, options: PackOptions) -> int:
    """Estimates the bytes from a few images. LMDB gives whole pages to a record of over half a page."""
    count = len(found.images)
    records = _Records(found, options)[np.unique(np.linspace(0, count - 1, _SAMPLED).astype(int)).tolist()]
    pages = [(len(record) + 32) / _PAGE for record in records]
    each = _PAGE * np.mean([math.ceil(share) if share > 0.5 else 1 / int(1 / share) for share in pages])
    return 3 * _PAGE + int(count * (each + len(found.images.name(0)) + 40))


def _write_set(folder: Path, found: SampleTable, options: PackOptions) -> None:
    count, problems = len(found.images), []
    if options.decoded or options.max_side or options.pixel_range:  # What is lost now is lost for good.
        for line in conversion_losses(found.images, as_range(options.pixel_range), SAMPLED):
            warn(line.replace("data.pixel_range", "pixel_range"))
    kept: list[int] = []
    checksums: list[int] = []
    chunks = [range(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK)]
    workers = min(parallel_workers() if options.workers == "auto" else options.workers, len(chunks) - 1)
    with (
        quiet_lightning(),
        lmdb.open(os.fsencode(folder), lock=False, sync=False) as database,
        progress(total=count, desc=f"Packing {folder.name}", unit="image") as bar,
    ):
        loader = in_workers(_Records(found, options).__getitem__, chunks, workers)
        for indices, records in zip(chunks, loader, strict=True):
            used = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            if (needed := used + 2 * sum(map(len, records)) + 2**22) > database.info()["map_size"]:
                database.set_mapsize(2 ** needed.bit_length())
            with database.begin(write=True) as transaction:
                for index, record in zip(indices, records, strict=True):
                    if isinstance(record, bytes):
                        transaction.put(record_key(len(kept)), record, append=True)
                        kept.append(index)
                        checksums.append(zlib.crc32(record))
                    elif options.skip_unreadable:
                        problems.append(record)
                    else:
                        raise RecipeError(f"{record}\nTo leave out such images, add skip_unreadable=true.")
            bar.update(len(indices))
        database.sync(True)
    if not kept:
        raise RecipeError(f"No {folder.name} image can be read. {problems[0]}")
    if problems:
        warn(f"Left out {len(problems):,} {folder.name} image(s). {format_truncated(problems, 3)}")
        found = replace(found.take(np.array(kept)), classes=found.classes, labels=found.labels[kept])
    write_manifest(
        folder, found, options.model_dump(include={"max_side", "decoded", "quality", "pixel_range"}), checksums
    )
