"""Finding image files, with an account of what is left out, and lists that hold millions of images in little memory."""

import errno
import hashlib
import io
import os
import re
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import slashed
from lightning_recipes.base.workers import unchanged
from lightning_recipes.data.findings import Findings, pass_over, refuse

IMAGE_SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
IMAGE_SUFFIXES += (".ppm", ".pgm", ".heic", ".heif", ".hif", ".avif")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".parquet")
SIDE_FOLDER = re.compile(r"(?i)annotations?|annos?|labels?|meta(data)?|lists?|splits?|csvs?|image_?sets?")
_ANSWERS = re.compile(r"(?i)submission|solution|predictions")  # Such files hold a model's answers.
_HASHED_ROWS, _MOST_TABLES = 256, 100
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SETS = SPLIT_WORDS | {"query": "query", "queries": "query", "gallery": "gallery"}
"""The words for splits, and for re-identification's queries and gallery."""
Labels = Callable[[], dict[str, str]]
"""Reads the labels of stored images, by their paths."""
_TOKEN = re.compile(r"\{(\w+)\}|(\*\*/?|[*?]|\[[^]]+\])|(.)", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def split_named(word: str) -> str | None:
    return SPLIT_WORDS.get(word.lower())


def set_named(word: str, splits: Collection[str]) -> str | None:
    """Returns the set that a word stands for. The names of a task's own `splits` stand for themselves."""
    return SETS.get(word := word.lower(), word if word in splits else None)


def sets_named(name: str) -> list[str]:
    """Returns the sets that the words of a name stand for, as `val` does in `ilsvrc12_val_lmdb`."""
    return [SETS[word] for word in re.findall("[a-z]+", name.lower()) if word in SETS]


def split_of_table(path: Path, loosely: bool = False, splits: Collection[str] = ()) -> str | None:
    """Returns the split that a table is named after, as `val_labels.csv` is, or loosely `Ebay_val.txt`."""
    if loosely:
        return named[0] if len(named := sets_named(path.stem)) == 1 else None
    return set_named(re.sub(r"^labels[ _-]?|[ _-]?(labels|annotations|list|set|data)$", "", path.stem.lower()), splits)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def existing_folder(path: str | Path | None, key: str) -> Path:
    if path is None:
        raise RecipeError(f"No data set was given. Add {key}=DIR.")
    folder = Path(path)
    if not folder.is_dir():
        raise RecipeError(f"{key}={folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    return folder


def is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without hidden ones, those that operating systems leave, and links that go astray."""
    try:
        with os.scandir(folder) as entries:
            shown = [e for e in entries if is_shown(e.name)]
    except OSError as error:
        raise RecipeError(f"Cannot list {folder}: {error.strerror}.") from None
    return [entry for entry in sorted(shown, key=lambda entry: entry.name) if _is_usable(entry)]


def _is_usable(entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_file() or entry.is_dir(follow_symlinks=False):
            return True
        if entry.is_dir():
            target = os.path.realpath(entry.path)
            if not any(above.resolve().is_relative_to(target) for above in Path(entry.path).absolute().parents):
                return True
            why = "a link that leads back up"
        else:
            entry.stat()
            why = "a pipe, socket or device"
    except OSError as error:
        # An image whose disk is not mounted must stop the run, as any missing image does.
        if entry.name.lower().endswith(IMAGE_SUFFIXES) and error.errno == errno.ENOENT:
            return True
        why = "a loop of links" if error.errno == errno.ELOOP else f"a link that cannot be followed: {error.strerror}"
    pass_over(entry, why)
    return False


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if entry.is_dir()]


def image_files(
    folder: str | Path, prefix: str = "", suffixes: tuple[str, ...] = IMAGE_SUFFIXES, _above: tuple[str, ...] = ()
) -> Iterator[str]:
    """The images at any depth, in a fixed order, as relative paths with forward slashes."""
    if (real := os.path.realpath(folder)) in _above:  # A junction on Windows can loop too, and is no link.
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from image_files(entry.path, f"{prefix}{entry.name}/", suffixes, (*_above, real))
        elif entry.name.lower().endswith(suffixes):
            yield prefix + entry.name
        else:
            pass_over(entry)


def list_images(folder: Path) -> "FileList":
    """Returns all the images under a folder, and says which files it leaves out."""
    with (findings := Findings()).accounting(expects_annotations=False):
        files = FileList(folder, image_files(folder))
    findings.raise_or_warn()
    return files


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
        """The files that may be tables of labels, without those that belong to one image."""
        names = [name for name in self._files if name.lower().endswith(TABLE_SUFFIXES) and not name.startswith("~$")]
        stems = {*self.images, *(name.rpartition(".")[0] for name in self.images)} if names else ()
        return [self.path / name for name in names if not (name.rpartition(".")[0] in stems or _ANSWERS.search(name))]

    def tables_around(self) -> list[Path]:
        """Returns the tables here and in folders such as `annotations`."""
        aside = [Folder(self.path / name).tables for name in self.folders if SIDE_FOLDER.fullmatch(name)]
        return self.tables + [path for tables in aside if len(tables) <= _MOST_TABLES for path in tables]

    def filled(self, subfolders: Sequence[str]) -> Iterator[str]:
        """Yields those subfolders that hold an image at some depth. Each costs a listing, so take few."""
        return (name for name in subfolders if any(image_files(self.path / name)))

    def files(self, subfolders: Sequence[str]) -> Iterator[str]:
        """Yields the images here and in these subfolders, in the order of `image_files`."""
        others = set(self.folders) - set(subfolders)
        return (name for name in image_files(self.path) if not others or name.partition("/")[0] not in others)


class ImageList(ABC):
    """Images in a fixed order: files, a database's records or rows of an array. It must survive pickling."""

    folder: Path
    """Where they are kept."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """What an image is called within the folder, wherever that moves."""

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    @abstractmethod
    def source(self, index: int) -> Path | bytes | np.ndarray:
        """What `read_image` takes: a path, encoded bytes, or H×W×C pixels."""

    def where(self, index: int) -> str:
        """An image's place, for messages."""
        return f"{self.name(index)} in {self.folder}"

    def path(self, index: int) -> str:
        """Returns an image's path, which for a stored image leads through its shard."""
        return slashed(os.path.normpath(os.path.join(self.folder, self.name(index))))  # noqa: PTH118 (Path is slow.)

    def subset(self, indices: Iterable[int]) -> "ImageList":
        return _Subset(self, np.fromiter(indices, np.int64))

    def shard_files(self) -> Sequence[Path]:
        """The shards or the database that the images are stored in."""
        return ()

    def column_names(self) -> Sequence[str]:
        """What is stored with the first image, as names for `column`."""
        return ()

    def column(self, name: str) -> np.ndarray | None:
        """A value that is stored with each image, as text that is empty where it lacks. None if there is none such."""
        return None

    def fingerprint(self, *labels: Any) -> str:
        """Digests the names and labels, so it stays the same when the folder moves. Sparse tags count as dense."""
        digest = hashlib.sha256(self.joined_names())
        for values in labels:
            for start in range(0, values.shape[0], _HASHED_ROWS):
                rows = values[start : start + _HASHED_ROWS]
                digest.update((rows if isinstance(rows, np.ndarray) else rows.toarray()).astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def joined_names(self) -> bytes:
        """All the names, each followed by a zero byte."""
        return _joined(map(os.fsencode, self.names()))


def _joined(names: Iterable[bytes]) -> bytes:
    text = io.BytesIO()
    text.writelines(name + b"\0" for name in names)
    return text.getvalue()


def spread(count: int, most: int | None) -> list[int]:
    """Up to `most` of so many positions, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most or count)).round().astype(int).tolist()


class _View(ImageList):
    """Images that other lists hold."""

    @abstractmethod
    def _find(self, index: int) -> tuple[ImageList, int]: ...

    def name(self, index: int) -> str:
        part, index = self._find(index)
        return part.name(index)

    def source(self, index: int) -> Path | bytes | np.ndarray:
        part, index = self._find(index)
        return part.source(index)

    def where(self, index: int) -> str:
        part, index = self._find(index)
        return part.where(index)

    def path(self, index: int) -> str:
        part, index = self._find(index)
        return part.path(index)


class Joined(_View):
    """Several lists, one after the other."""

    def __init__(self, parts: Sequence[ImageList]) -> None:
        self.folder, self._parts = parts[0].folder, parts
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def _find(self, index: int) -> tuple[ImageList, int]:
        part = bisect(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]

    def joined_names(self) -> bytes:
        return b"".join(part.joined_names() for part in self._parts)


class _Subset(_View):
    def __init__(self, whole: ImageList, indices: np.ndarray) -> None:
        self.folder, self._whole, self._indices = whole.folder, whole, indices

    def __len__(self) -> int:
        return len(self._indices)

    def _find(self, index: int) -> tuple[ImageList, int]:
        return self._whole, int(self._indices[index])

    def shard_files(self) -> Sequence[Path]:
        return self._whole.shard_files()

    def column_names(self) -> Sequence[str]:
        return self._whole.column_names()

    def column(self, name: str) -> np.ndarray | None:
        return None if (values := self._whole.column(name)) is None else values[self._indices]


class FileList(ImageList, Sequence[Path]):
    """Paths under one folder, kept in two arrays.

    Forked workers share these. They would each end up copying a list of strings, since reading a Python
    object writes to its reference count.
    """

    def __init__(self, folder: Path, names: Iterable[str] | bytes) -> None:
        """Takes the names, or what `joined_names` gives."""
        self.folder, self._text = folder, names if isinstance(names, bytes) else _joined(map(os.fsencode, names))
        self._ends = np.flatnonzero(np.frombuffer(self._text, np.uint8) == 0)

    @staticmethod
    def of_text(folder: Path, text: bytes) -> "FileList":
        """Does what the constructor does with bytes. It is kept for the programs that call it."""
        return FileList(folder, text)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        return self.source(index)

    def name(self, index: int) -> str:
        """The path relative to the folder."""
        return os.fsdecode(self._encoded(index))

    def _encoded(self, index: int) -> bytes:
        end = self._ends.item(index)
        return self._text[self._text.rfind(0, 0, end) + 1 : end]

    def source(self, index: int) -> Path:
        return self.folder / self.name(index)

    def where(self, index: int) -> str:
        return os.path.join(self.folder, self.name(index))  # noqa: PTH118 (For each sample, a Path is slow.)

    def reaches_out(self) -> bool:
        """Whether a label file has led to images outside the folder."""
        return self._text.startswith((b"../", b"/")) or b"\0../" in self._text or b"\0/" in self._text

    def subset(self, indices: Iterable[int]) -> "FileList":
        return FileList(self.folder, _joined(map(self._encoded, indices)))

    def joined_names(self) -> bytes:
        return self._text


@dataclass(frozen=True)
class StoredImage:
    """An image inside a shard, where its file's path would stand. `read_image` takes it."""

    path: Path
    source: Callable[[], Path | bytes | np.ndarray] = field(compare=False, repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def __reduce__(self) -> tuple[Any, ...]:
        """Sends a worker the one image, or why it cannot be read, and not the index of them all."""
        try:
            return StoredImage, (self.path, partial(unchanged, self.source()))
        except RecipeError as error:
            return StoredImage, (self.path, partial(refuse, str(error)))

    def stat(self) -> os.stat_result:
        """Returns the status of the file that holds it."""
        places = (place for parent in self.path.parents for place in (parent / "data.mdb", parent))
        return next(filter(os.path.isfile, places), self.path).stat()


class StoredFiles(FileList):
    """The images of shards as predictors take a folder's. A path leads through the shard: `val-003.tar/0042.jpg`."""

    def __init__(self, folder: Path, names: Iterable[str], images: ImageList, labels: Labels) -> None:
        super().__init__(folder, names)
        self._images, self._labels = images, labels

    def identities(self) -> list[str]:
        """The identity that is stored with each image, or "". The first call may index the shards again."""
        known = self._labels()
        return [known.get(f"{slashed(self.folder)}/{name}", "") for name in self.names()]

    def __getitem__(self, index: Any) -> Any:
        return StoredImage(self.folder / self.name(index), partial(self.source, range(len(self))[index]))

    def source(self, index: int) -> Any:
        return self._images.source(index)

    def subset(self, indices: Iterable[int]) -> "StoredFiles":
        kept = list(indices)
        return StoredFiles(self.folder, map(self.name, kept), self._images.subset(kept), self._labels)


@lru_cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Turns a glob with {fields} into a regular expression. One with no slash matches a name in any folder."""
    parts, seen = [] if "/" in pattern else [_WILDCARDS["**/"]], set()
    for name, wildcard, letter in _TOKEN.findall(pattern.removeprefix("./")):
        if name:
            parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+?)")
            seen.add(name)
        else:
            letters = re.escape(wildcard[1:-1]).replace(r"\-", "-")
            parts.append(_WILDCARDS.get(wildcard, f"[{re.sub('^!', '^', letters)}]") if wildcard else re.escape(letter))
    return re.compile("".join(parts), re.DOTALL)


def leaves_out(entries: Sequence[str]) -> Callable[[str], bool]:
    """Returns a test of whether a path has a file or folder that one of these globs matches."""
    globs = (re.sub("[{}]", "?", entry).strip("/") for entry in entries)
    either = re.compile("|".join(f"{compile_pattern(f'**/{glob}').pattern}(?:/.*)?" for glob in globs) or "(?!)")
    return lambda path: bool(either.fullmatch(path))
