"""Work beside the main thread: loader processes and a pool of threads."""

import linecache
import multiprocessing
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import Any, TypeVar

from lightning_recipes.base.console import progress
from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.system import tie_to_trainer

T = TypeVar("T")
R = TypeVar("R")

_GUARD = re.compile(r"__name__\s*(==|!=|in\b)|[=!]=\s*__name__")
_LARGEST_CHUNK = 64
_MOST_WORKERS = 16
"""They decode more than one GPU trains on. Each holds about four open files, and a process often may hold 1,024."""


def usable_cores() -> int:
    """Returns the cores that this process may use: by its affinity, and by a container's quota."""
    import joblib  # Checking a config needs no NumPy.

    return joblib.cpu_count()


def parallel_workers() -> int:
    """Returns how many processes or threads to use for work that has the machine to itself."""
    return min(_MOST_WORKERS, usable_cores())


def cores_per_rank(local_ranks: int, world_size: int) -> int:
    """A rank's share of its node's cores, or of its SLURM task's. One task may hold all of a node's ranks."""
    environ = os.environ
    if "SLURM_STEP_ID" not in environ or "SLURM_CPUS_PER_TASK" not in environ:
        return max(1, usable_cores() // local_ranks)
    ranks_in_task = max(1, world_size // int(environ.get("SLURM_STEP_NUM_TASKS", 1)))
    return max(1, min(usable_cores(), int(environ["SLURM_CPUS_PER_TASK"])) // ranks_in_task)


def loader_workers(setting: int | str, device_type: str, devices: int = 1, nodes: int = 1) -> int:
    """What `data.workers` means for one of a node's `devices`."""
    if isinstance(setting, int):
        return setting
    cores = cores_per_rank(devices, devices * nodes)
    # On a CPU the network needs the cores more than the loader does.
    return min(_MOST_WORKERS, cores // 8 if device_type == "cpu" else max(1, cores - 1))


def worker_options(workers: int) -> dict[str, Any]:
    """Returns a DataLoader's arguments for so many workers, which live exactly as long as this process needs them."""
    methods = multiprocessing.get_all_start_methods()
    if multiprocessing.get_start_method(allow_none=True) not in (None, *methods):
        multiprocessing.set_start_method(None, force=True)  # In a job of joblib's it is `loky`, which torch cannot use.
    forks = (multiprocessing.get_start_method(allow_none=True) or methods[0]) == "fork"
    # A fork server, Python 3.14's default, dies of a scheduler's warning, and torch's workers then follow it.
    context = _SpawnContext() if workers and not forks else None
    return {"num_workers": workers, "worker_init_fn": tie_to_trainer, "multiprocessing_context": context}


class _SpawnedWorker(SpawnProcess):
    """Imports the user's script, as Python's do, unless that has no `__main__` guard and so would train again."""

    def start(self) -> None:
        script = sys.modules["__main__"]
        file = getattr(script, "__file__", None)
        if not file or any(map(_GUARD.search, linecache.getlines(file, vars(script)))):
            return super().start()
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            return super().start()
        except pickle.PicklingError as error:
            raise RecipeError(
                f"The loader's workers need something that {file} defines ({first_line(error)}). Put the script's "
                'work under `if __name__ == "__main__":`, or set data.workers=0.'
            ) from None
        finally:
            sys.modules["__main__"] = script


class _SpawnContext(SpawnContext):
    Process = _SpawnedWorker


def unchanged(batch: Any) -> Any:
    """Collates for a data set that makes whole batches. Unlike a lambda, it can be sent to a worker."""
    return batch


class _Work:
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __getitem__(self, item: Any) -> Any:
        return self.work(item)


def in_workers(work: Callable[[T], R], items: Iterable[T], workers: int, pin_memory: bool = False) -> Iterator[R]:
    """Yields `work` of each item, in order, from loader processes. With no workers this process does it."""
    if not workers:
        return map(work, items)
    import torch

    options = {"collate_fn": unchanged, "pin_memory": pin_memory, "generator": torch.Generator()}
    return iter(torch.utils.data.DataLoader(_Work(work), None, sampler=items, **options, **worker_options(workers)))  # type: ignore[arg-type]


def in_threads(work: Callable[[T], R], items: Sequence[T], title: str, delay: float = 2) -> list[R]:
    """`work` of each image, in order, with a progress bar. Reading and decoding both release the interpreter."""
    threads = parallel_workers()
    size = max(1, min(_LARGEST_CHUNK, len(items) // (4 * threads)))

    def chunk(start: int) -> list[R]:
        return [work(item) for item in items[start : start + size]]

    pool, results = ThreadPoolExecutor(threads), list[R]()
    # Reading an image swaps the warning filters, and threads would leave them swapped.
    with warnings.catch_warnings(), progress(total=len(items), desc=title, unit="image", delay=delay) as bar:
        warnings.simplefilter("ignore")
        try:
            for done in pool.map(chunk, range(0, len(items), size)):
                bar.update(len(done))
                results += done
        finally:
            pool.shutdown(cancel_futures=True)
    return results
