"""1,000 queries in a saved gallery of a million, against FAISS's exact index. It needs `faiss-cpu`.

Each side starts in a fresh process from its own saved file, which is in the page cache, and gives 10 matches a query.
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import nn

from benchmarks.common import in_new_process, print_table, resident
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.reid import Embedding, IdentityGallery, Reidentifier
from lightning_recipes.reid.config import ScoringConfig
from lightning_recipes.schema.spec import InputSpec

FEATURES, QUERIES, TOP_K, ROUNDS = 256, 1000, 10, 3
Search = Callable[[np.ndarray], list[list[int]]]


def unit_vectors(count: int, seed: int) -> np.ndarray:
    vectors = np.random.default_rng(seed).standard_normal((count, FEATURES), np.float32)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return vectors


def model() -> Reidentifier:
    """It only gives the gallery its width. No image is embedded."""
    return Reidentifier(nn.Flatten(), InputSpec(size=(16, 16), channels=1, mean=(0,), std=(1,)), ScoringConfig())


def write(folder: Path, size: int) -> None:
    import faiss

    vectors, gallery, index = unit_vectors(size, 0), IdentityGallery(model()), faiss.IndexFlatIP(FEATURES)
    records = [Embedding(Path(f"/archive/person_{at // 10:06d}/{at:08d}.jpg"), row) for at, row in enumerate(vectors)]
    gallery.add(records, [record.path.parent.name for record in records])
    gallery.save(folder / "gallery")
    index.add(vectors)
    faiss.write_index(index, str(folder / "index"))


def ours(folder: Path) -> Search:
    gallery = IdentityGallery.open(folder / "gallery", model())

    def search(queries: np.ndarray) -> list[list[int]]:
        found = gallery.match([Embedding(None, query) for query in queries], TOP_K)
        return [[match.position for match in matches] for matches in found]

    return search


def rival(folder: Path) -> Search:
    import faiss

    index = faiss.read_index(str(folder / "index"))
    return lambda queries: index.search(queries, TOP_K)[1].tolist()


def measure(side: Callable[[Path], Search], folder: Path) -> tuple[float, float, int, list[list[int]]]:
    """Seconds to open, median seconds to search, the process's peak memory beside mapped files, and the matches."""
    keep_freed_memory()
    peak, done, queries = [0], threading.Event(), unit_vectors(QUERIES, 1)

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], resident("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    marks = [time.perf_counter()]
    search = side(folder)
    for _ in range(ROUNDS):
        marks.append(time.perf_counter())
        found = search(queries)
    opening, *searches = np.diff([*marks, time.perf_counter()])
    done.set()
    return opening, statistics.median(searches), peak[0], found


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--size", type=int, default=1_000_000)
    arguments.add_argument("--keep", type=Path, help="a folder for the two files, which a later run uses again")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / str(options.size)
        if not (folder / "index").exists():
            in_new_process(write, folder, options.size, start="spawn")
        sides = {"A saved gallery": ours, "FAISS's IndexFlatIP": rival}
        results = {name: in_new_process(measure, side, folder, start="spawn") for name, side in sides.items()}
    rows = [[name, f"{a:.2f}", f"{b:.2f}", f"{memory / 1e9:.2f}"] for name, (a, b, memory, _) in results.items()]
    print_table(["", "Seconds to open", "Seconds to search", "GB beside mapped files"], rows)
    first, second = results.values()
    agreeing = np.mean(np.array(first[3]) == np.array(second[3]))
    print(f"\nSearch speed against FAISS: {second[1] / first[1]:.2f}×. Matches that agree: {agreeing:.2%}")


if __name__ == "__main__":
    main()
