"""WebDataset: tar files in which the members with one name and several extensions make a sample."""

import gzip
import json
import lzma
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.text import as_text
from lightning_recipes.data.formats.index import Columns, Damage, Format, IndexWriter, Label, as_label
from lightning_recipes.data.labels.tables import find_column, several_columns
from lightning_recipes.data.listing import IMAGE_SUFFIXES

_COMPRESSED = re.compile(rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ")
_IMAGES = {suffix[1:] for suffix in IMAGE_SUFFIXES} | {"img", "image"}
_TEXTS = ("cls", "json", "txt")
_NO_SAMPLE = re.compile(r"__[^/]*__(/|$)|(.*/)?__MACOSX/")
_MOST_TEXT, _MOST_PADDING, _PROBED = 2**24, 2**20, 64


class _Member(NamedTuple):
    name: str
    start: int
    size: int
    content: bytes | None


_Sample = tuple[str, dict[str, _Member]]
"""A key, and its members by extension."""


class WebDataset(Format):
    suffixes, has_columns = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"), True
    labels_hint = (
        "WebDataset keeps a label beside each image, in NAME.cls, NAME.txt or a field of NAME.json, and "
        "data.label_column names any other. If this is an archive of class folders, unpack it, or add "
        "'data.pattern=**/{label}/*'. If a table has the labels, make that data.root."
    )

    def needs_copy(self, shard: Path) -> bool:
        with shard.open("rb") as file:
            return bool(_COMPRESSED.match(file.read(8)))

    def scan(self, shard: Path, columns: Columns, into: IndexWriter) -> None:
        for key, members in _whole_samples(shard, columns, self.needs_copy(shard)):
            if not (image := _image(members, columns, shard, key)):
                if members.keys() & {*_TEXTS, columns.label}:
                    wanted = f"no .{columns.image}" if columns.image else "no image"
                    into.faults.append((key, f"it has {wanted}, only .{', .'.join(members)}"))
                continue
            if not len(into):
                into.column_names = list(members)
                with suppress(KeyError, ValueError, RecursionError):
                    into.column_names += _fields(members["json"])
            try:
                label, source, camera = _labels(members, columns, shard) if columns.kind else (None, "", None)
            except (ValueError, RecursionError) as error:
                # The image stays, so that a copy is the same whichever label is asked for.
                label, source, camera = None, "", None
                into.faults.append((image.name, first_line(error)))
            if source:
                into.label_sources.setdefault(source, image.name)
            if image.content is None:
                into.add(image.name, label, image.start, image.size, camera)
            else:
                into.copy(image.name, label, image.content, camera)


class _Header(tarfile.TarInfo):
    """`tarfile` takes a missing or garbled header for the end of the archive."""

    __slots__ = ()

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            is_cut = first_line(error) in ("empty header", "truncated header")
            raise tarfile.ReadError("unexpected end of data" if is_cut else first_line(error)) from None


def _whole_samples(shard: Path, columns: Columns, is_compressed: bool) -> Iterator[_Sample]:
    """Yields the samples, also of a tar that was not written for WebDataset. Its first members show whether it was."""

    def start(is_dotted: bool) -> list[dict[str, _Member]]:
        samples: list[dict[str, _Member]] = []
        with suppress(Damage):  # The whole pass reports it.
            for _, members in islice(_samples(shard, Columns(kind=None), is_compressed, is_dotted, _PROBED), _PROBED):
                samples.append(members)
        return samples

    # A key ends at its first dot, as that of `k.jpg` and `k.mask.png` does. But `cat.0.jpg` has only `cat.0.cls`.
    dotted = [members for members in start(False) if any("." in extension for extension in members)]
    is_dotted = bool(dotted) and all("." in e and e not in (columns.image, columns.label) for m in dotted for e in m)
    samples = _samples(shard, columns, is_compressed, is_dotted)
    if all(any(_is_image(e, columns) for e in m) and m.keys() & {*_TEXTS, columns.label} for m in start(is_dotted)):
        yield from samples
        return
    # `tar cf` stores files in no order, so a first pass collects the labels.
    texts, keys = defaultdict[str, dict[str, _Member]](dict), set()
    with suppress(Damage):
        for key, members in _samples(shard, columns, is_compressed, is_dotted):
            texts[key] |= {extension: each for extension, each in members.items() if not _is_image(extension, columns)}
            keys |= {key} if any(_is_image(extension, columns) for extension in members) else set()
    for key, members in samples:
        if key not in keys or any(_is_image(extension, columns) for extension in members):
            yield key, texts[key] | members


def _samples(shard: Path, columns: Columns, is_compressed: bool, is_dotted: bool, most: int = 0) -> Iterator[_Sample]:
    """Yields each run of members with one key, cut after `most`. Of images, only a compressed shard's are read."""
    key, members = "", dict[str, _Member]()
    texts = {*_TEXTS, columns.label} - {columns.image} if columns.kind else set()
    try:
        with tarfile.open(shard, "r:*" if is_compressed else "r:", tarinfo=_Header, encoding="utf-8") as archive:
            file: Any = archive.fileobj
            while header := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                name = header.name.removeprefix("./")
                stem, _, extension = (str.rpartition if is_dotted else str.partition)(name.rpartition("/")[2], ".")
                if not (stem and extension and header.isfile()) or header.issparse() or _NO_SAMPLE.match(name):
                    continue
                own, extension = name[: -len(extension) - 1], extension.lower()
                if members and (own != key or extension in members or len(members) == most):
                    yield key, members
                    members = {}
                key, content = own, None
                if header.size <= _MOST_TEXT if extension in texts else is_compressed and _is_image(extension, columns):
                    content = file.read(header.size)
                members[extension] = _Member(name, header.offset_data, header.size, content)
            # This also has a compressed file compare its checksum.
            rest, size = file.read(_MOST_PADDING), file.tell()
            # A writer pads to a whole record, which has 10,240 bytes or else a power of two.
            if len(rest) >= min(_MOST_PADDING, max(tarfile.RECORDSIZE, size & -size) + 1024) or rest.strip(b"\0"):
                raise tarfile.ReadError("it goes on after a block of zeros")
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The decompressors' own have no number.
            raise
        is_cut = isinstance(error, EOFError) or "unexpected end" in str(error)
        state = "is cut off" if is_cut else f"is damaged or no tar file ({first_line(error).rstrip(':')})"
        raise Damage(f"{state} at sample {key}" if key else state) from None
    if members:
        yield key, members


def _is_image(extension: str, columns: Columns) -> bool:
    return extension == columns.image.lower() if columns.image else extension.rpartition(".")[2] in _IMAGES


def _image(members: dict[str, _Member], columns: Columns, shard: Path, key: str) -> _Member | None:
    """`jpg` is the image beside `mask.png`."""
    found = [extension for extension in members if _is_image(extension, columns)]
    if len(found) > 1 and len(found := [extension for extension in found if "." not in extension] or found) > 1:
        raise several_columns("image", found, f"sample {key} of {shard}")
    return members[found[0]] if found else None


def _labels(members: dict[str, _Member], columns: Columns, shard: Path) -> tuple[Label, str, object]:
    """The label, words for where it was found, and the camera."""
    given, is_identity = columns.label, columns.kind == "identity"
    extension = given if given in members else None if given else "cls" if "cls" in members else None
    fields = _fields(members["json"]) if "json" in members and (is_identity or not extension) else {}
    label_field, sure_field, camera_field = _recognised(tuple(fields), columns, shard)
    camera = fields.get(camera_field or "")
    if field := (None if extension else given) if given else sure_field if extension else label_field:
        value: Any = fields
        for step in [field] if field in fields else field.split("."):
            value = value.get(step) if isinstance(value, dict) else None
        return as_label(value), f"the .json field {field}" * (value is not None), camera
    if not (extension := extension or ("txt" if "txt" in members else None)):
        return None, "", camera
    text = _label_text(_short(members[extension]))
    # In a text, 007 is a name.
    is_number = re.fullmatch(r"-?\d{1,18}" if extension == "cls" else r"0|-?[1-9]\d{0,17}", text)
    return int(text) if is_number else text or None, f"the .{extension} files", camera


@lru_cache(64)
def _recognised(names: tuple[str, ...], columns: Columns, shard: Path) -> tuple[str | None, str | None, str | None]:
    """The JSON fields of the label, of an identity that wins over .cls, and of the camera."""
    label = None if columns.label else find_column(columns.kind or "label", names, shard)
    if columns.kind != "identity":
        return label, None, None
    return label, label and find_column("identity", names, shard, 1), find_column("camera", names, shard, 1)


def _short(member: _Member) -> bytes:
    if member.content is None:
        raise ValueError(f"{member.name} is not a short text")
    return member.content


@lru_cache(2**15)
def _label_text(content: bytes) -> str:
    """A shard repeats each label many times."""
    try:
        return as_text(content, "its label").strip()
    except RecipeError as error:  # The fault of one sample, not of the shard.
        raise ValueError(str(error).rstrip(".")) from None


def _fields(member: _Member) -> dict[str, Any]:
    try:
        content = json.loads(_short(member))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{member.name} is not JSON ({error})") from None
    return content if isinstance(content, dict) else {"label": content}
