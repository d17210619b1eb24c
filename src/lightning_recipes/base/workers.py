"""Work beside the main thread: loader processes and a pool of threads."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lightning_recipes.base.console import progress

T = TypeVar("T")
R = TypeVar("R")

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
"""Each makes a run save and stop."""
_LARGEST_CHUNK = 64


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
    return cores // 8 if device_type == "cpu" else max(1, cores - 1)


def worker_options(workers: int) -> dict[str, Any]:
    """A DataLoader's arguments for so many workers, which live exactly as long as this process needs them."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    # A fork server, Python 3.14's default, dies of a scheduler's warning, and torch's workers then follow it.
    context = "spawn" if workers and method == "forkserver" else None
    return {"num_workers": workers, "worker_init_fn": tie_to_trainer, "multiprocessing_context": context}


def unchanged(batch: Any) -> Any:
    """Collates for a data set that makes whole batches. Unlike a lambda, it can be sent to a worker."""
    return batch


def tie_to_trainer(worker: int) -> None:
    """Stop when the trainer says so or dies, and only then.

    Ctrl-C and schedulers signal the whole process group, and the step under way still needs its workers.
    """
    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_watch, args=(multiprocessing.parent_process(), os.getppid()), daemon=True).start()


def _watch(trainer: Any, parent: int) -> None:
    """The parent is the trainer, or a fork server. A forked worker's siblings keep `is_alive` true."""
    while trainer.is_alive() and os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received and received.si_pid == trainer.pid:
            break
    os._exit(0)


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
    threads = min(16, usable_cores())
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
