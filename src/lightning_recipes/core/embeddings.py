"""Writing embeddings as `embeddings.npy`, with `paths.csv` to name its rows."""

import base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import csv_header, prepare_outputs
from lightning_recipes.base.text import write_csv
from lightning_recipes.core.writing import Journal, journal_path


def embedding_cells(vectors: Tensor) -> Iterator[list[str]]:
    """A journal's rows."""
    return ([base64.b64encode(vector.tobytes()).decode()] for vector in vectors.numpy().astype("<f4"))


def vector_bytes(journal: Journal, position: int) -> bytes:
    return base64.b64decode(journal.cells(position)[0])


def output_folder(output: Path, wanted: str) -> Path:
    if output.is_file() or output.suffix.lower() in (".csv", ".npy", ".npz", ".json", ".txt"):
        raise RecipeError(f"output={output} should name {wanted}.")
    return output


def write_embeddings(
    files: Sequence[Path], folder: Path, embedded: Callable[[Path], AbstractContextManager[Journal]], overwrite: bool
) -> None:
    """`embedded` yields the journal that lies beside the file that it is given, filled with `embedding_cells`."""
    vectors, paths = folder / "embeddings.npy", folder / "paths.csv"

    def is_own(path: Path) -> bool:
        """Either file alone could be anyone's."""
        return csv_header(paths) == ["path"] and (vectors.is_file() or journal_path(vectors).is_file())

    prepare_outputs([vectors, paths], is_own, "part of earlier embeddings", overwrite)
    with embedded(vectors) as journal, atomic_file(vectors) as draft, draft.open("wb") as file:
        read = journal.finished()
        shape = len(read), len(vector_bytes(journal, read[0])) // 4 if len(read) else 0
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.writelines(vector_bytes(journal, at) for at in read)
        file.flush()
        write_csv(paths, ["path"], ([files[at]] for at in read))
