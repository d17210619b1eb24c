"""What `predict` writes: the job's settings, the journal that keeps its finished rows, and folders of embeddings."""

import base64
import csv
import io
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from torch import Tensor

from lightning_recipes.base.atomic import PARTIAL, atomic_file, locked, unlinked
from lightning_recipes.base.cache import file_stamp
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import csv_header, prepare_outputs
from lightning_recipes.base.text import escaped, unescaped, write_csv
from lightning_recipes.data.listing import FileList

VECTORS, TABLE = "embeddings.npy", "paths.csv"

_CHECKSUM = "checksum"


@dataclass
class WriteJob:
    """The settings of one `predict` command, and the images that it has left out."""

    overwrite: bool = False
    skip_unreadable: bool = False
    batch_size: int = 32
    problems: dict[Path, str] = field(default_factory=dict)
    label_file: Path | None = None
    """The input, where that is a list of the images."""
    source: Path | None = None
    """The input, as it was given."""
    reused: int = 0
    """The images whose results an earlier output already holds."""

    def leave_out(self, problems: Mapping[Path, str]) -> None:
        if problems and not self.skip_unreadable:
            raise RecipeError(
                f"{next(iter(problems.values()))}\nTo go on without such images, add data.skip_unreadable=true."
            )
        self.problems |= problems

    def require_some(self, readable: int) -> None:
        if self.problems and not (readable or self.reused):
            raise RecipeError(f"No image can be read. {next(iter(self.problems.values()))}")


class Journal:
    """A CSV file that gains a row for each finished image, so that a stopped job loses none.

    A row's last cell is a checksum of the row, the model and the image's stamp. A later job takes the rows
    whose checksum still holds.
    """

    def __init__(self, file: IO[bytes], paths: Sequence[Path], header: Sequence[str], model: int) -> None:
        self._file, self._paths, self._model = file, paths, model
        self._starts = np.zeros(len(paths), np.int64)
        end = self._recall()
        file.truncate(end)
        if not end:
            file.write(_line(["path", *header, _CHECKSUM]))

    def _recall(self) -> int:
        """Find the rows that can be used, and return the end of the last."""
        self._file.seek(0)
        if not self._file.readline():
            return 0
        positions = {str(path): position for position, path in enumerate(self._paths)}
        start, end = self._file.tell(), 0
        with suppress(csv.Error):
            for row in self._rows():
                position = positions.get(row[0]) if row else None
                if position is not None and row[-1] == self._checksum(position, row[1:-1]):
                    self._starts[position], end = start, self._file.tell()
                start = self._file.tell()
        if end:  # A kill may have cut the line's end off.
            self._file.seek(end - 1)
            if self._file.read(1) != b"\n":
                last = self._starts.argmax()
                end, self._starts[last] = int(self._starts[last]), 0
        return end

    def _rows(self) -> Iterator[list[str]]:
        lines = (line.decode("utf-8", "surrogateescape") for line in iter(self._file.readline, b""))
        return ([unescaped(cell) for cell in row] for row in csv.reader(lines))

    def _checksum(self, position: int, cells: Sequence[str]) -> str:
        path = self._paths[position]
        return f"{zlib.crc32(ascii((str(path), file_stamp(path), *cells)).encode(), self._model):08x}"

    def pending(self) -> np.ndarray:
        return np.flatnonzero(self._starts == 0)

    def finished(self) -> np.ndarray:
        return np.flatnonzero(self._starts)

    def add(self, position: int, cells: Sequence[str]) -> None:
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(_line([str(self._paths[position]), *cells, self._checksum(position, cells)]))
        self._file.flush()
        self._starts[position] = start

    def cells(self, position: int) -> list[str]:
        self._file.seek(int(self._starts[position]))
        return next(self._rows())[1:-1]

    def vector(self, position: int) -> np.ndarray:
        """The embedding in a row that `embedding_cells` made."""
        return np.frombuffer(base64.b64decode(self.cells(position)[0]), "<f4")


def _line(cells: Sequence[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(map(escaped, cells))
    return text.getvalue().encode("utf-8", "surrogateescape")


def journal_path(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL)


@contextmanager
def journal_for(
    target: Path, paths: Sequence[Path], header: Sequence[str], model: int, job: WriteJob
) -> Iterator[Journal]:
    """The journal beside `target`. It is removed once the block has written that, and kept if the block fails."""
    path = journal_path(target)
    with locked(target.parent, target.name):
        prepare_outputs([unlinked(path)], _is_journal, "an unfinished output", job.overwrite)
        journal = None
        try:
            with path.open("ab+") as file:
                journal = Journal(file, paths, header, model)
                yield journal
            path.unlink(missing_ok=True)
        except (RecipeError, OSError) as error:
            problem = str(error) if isinstance(error, RecipeError) else f"Cannot write {path}: {error.strerror}."
            if journal and (count := len(journal.finished())):
                problem += f"\nThe results of {count:,} image(s) are kept in {path}, and the next run continues there."
            elif journal:
                path.unlink(missing_ok=True)
            raise RecipeError(problem) from None


def _is_journal(path: Path) -> bool:
    return csv_header(path)[-1] == _CHECKSUM


def embedding_cells(vectors: Tensor) -> Iterator[list[str]]:
    """A journal's rows for a batch of embeddings."""
    return ([base64.b64encode(vector.tobytes()).decode()] for vector in vectors.numpy().astype("<f4"))


def output_folder(output: Path, wanted: str) -> Path:
    if output.is_file() or output.suffix.lower() in (".csv", ".npy", ".npz", ".json", ".txt"):
        raise RecipeError(f"output={output} should name {wanted}.")
    return output


def holds_embeddings(folder: Path) -> bool:
    """Whether the folder has plain embeddings with their table of paths. Either file alone could be anyone's."""
    vectors = folder / VECTORS
    return csv_header(folder / TABLE) == ["path"] and any(map(Path.is_file, (vectors, journal_path(vectors))))


def write_embeddings(
    folder: Path, shape: tuple[int, int], blocks: Iterable[np.ndarray], columns: Mapping[str, Iterable[object]]
) -> None:
    """Write the vectors a block at a time, and the table that names their rows."""
    with atomic_file(folder / VECTORS) as draft, draft.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.writelines(block.astype("<f4").tobytes() for block in blocks)
        file.flush()
        write_csv(folder / TABLE, list(columns), zip(*columns.values(), strict=True))


def png_paths(files: FileList, folder: Path) -> list[Path]:
    """Returns a PNG's path under `folder` for each input, with the input's name and subfolders."""
    names = [Path(*(part for part in PurePosixPath(name).parts if part not in ("/", ".."))) for name in files.names()]
    # a.jpg beside a.png becomes a.jpg.png. Some file systems ignore case.
    stems = Counter(str(name.with_suffix("")).lower() for name in names)
    clashes = [stems[str(name.with_suffix("")).lower()] > 1 and name.suffix != ".png" for name in names]
    return [
        folder / f"{name if clash else name.with_suffix('')}.png" for name, clash in zip(names, clashes, strict=True)
    ]


def protect_inputs(files: FileList, targets: Iterable[Path], output: Path, key: str) -> None:
    """Refuses to write into the folder of the inputs, or over one of them. `key` is what names `output`."""
    if output.is_dir() and output.samefile(files.folder):
        raise RecipeError(f"{key}={output} is the folder of the input, which is never written to. Name another.")
    inputs = {_identity(path) for path in files if os.path.exists(path)}  # noqa: PTH110 (It may lie in a shard.)
    for target in targets:
        if target.exists() and _identity(target) in inputs:
            raise RecipeError(f"{target} is an input, and inputs are never overwritten. Name another {key}.")


def _identity(path: Path) -> tuple[int, int]:
    """Returns what identifies a file through links, and in any spelling."""
    status = path.stat()
    return status.st_dev, status.st_ino
