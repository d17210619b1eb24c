"""What a gallery's check of every row costs beside a search, and how `add` grows with the gallery. In CPU seconds."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from benchmarks.reid.gallery_search import QUERIES, ROUNDS, TOP_K, model, unit_vectors
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.reid import Embedding, IdentityGallery
from lightning_recipes.reid.gallery import storage


def seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return statistics.median(once() for _ in range(ROUNDS))


def records(count: int) -> list[Embedding]:
    return [Embedding(Path(f"/archive/{at:08d}.jpg"), row) for at, row in enumerate(unit_vectors(count, 0))]


def checking(folder: Path, size: int) -> None:
    gallery = IdentityGallery(model())
    gallery.add(records(size), "someone")
    gallery.save(folder)
    sums = storage.Manifest.model_validate_json((folder / storage.MANIFEST).read_bytes()).row_sums
    check = seconds(lambda: storage.damaged_rows(np.load(folder / "embeddings.npy", mmap_mode="r"), sums))
    rows = []
    for count in (QUERIES, 1):
        queries = [Embedding(None, query) for query in unit_vectors(count, 1)]
        search = seconds(lambda queries=queries: gallery.match(queries, TOP_K))
        rows.append([f"{count:,}", f"{search:.3f}", f"{check:.3f}", f"{check / search:.3f}"])
    print_table([f"Queries in {size:,} rows", "Search", "Check, once on opening", "Ratio"], rows)


def adding(count: int) -> list[str]:
    given, embedder = records(count), model()

    def one_at_a_time() -> None:
        gallery = IdentityGallery(embedder)
        for record in given:
            gallery.add(record, "someone")
        assert len(gallery.paths) == count

    total = seconds(one_at_a_time)
    return [f"{count:,}", f"{total:.2f}", f"{1e6 * total / count:.0f}"]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--size", type=int, default=1_000_000)
    size = arguments.parse_args().size
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        checking(Path(scratch), size)
    print()
    print_table(
        ["Images added one at a time", "Seconds", "µs each"], [adding(size // part) for part in (1000, 100, 10)]
    )


if __name__ == "__main__":
    main()
