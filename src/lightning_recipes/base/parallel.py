"""Sharing the blocks of a head or a gallery among a CPU's cores.

A block is small so that it stays in one core's cache. torch's own threads would split each operation on it, and then
spend much of their time waiting for each other. Here each core gets a run of whole blocks and works alone.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from typing import TypeVar

import torch

T = TypeVar("T")

_FEWEST_BLOCKS = 4
"""Each core gets at least so many. With fewer, one block more or less leaves too many cores idle."""


def blocks_in_parallel(work: Callable[[range], T], starts: range, device: torch.device) -> list[T]:
    """Runs `work` on consecutive parts of `starts`, without gradients. The parts do not depend on timing."""
    cores = torch.get_num_threads()
    # Only OpenMP keeps a thread count for each thread.
    if (
        device.type != "cpu"
        or not 1 < cores <= len(starts) / _FEWEST_BLOCKS
        or not torch.backends.openmp.is_available()
    ):
        return [work(starts)]
    parts = (starts[len(starts) * core // cores : len(starts) * (core + 1) // cores] for core in range(cores))
    pool, inference = _pool(cores, os.getpid()), torch.is_inference_mode_enabled()

    def run(part: range) -> T:
        with torch.inference_mode(inference), torch.no_grad():
            return work(part)

    jobs = [pool.submit(run, part) for part in parts]
    wait(jobs)  # Also after a failure, so that nothing goes on writing to the caller's tensors.
    return [job.result() for job in jobs]


@lru_cache(maxsize=1)
def _pool(cores: int, process: int) -> ThreadPoolExecutor:
    """Returns threads in which torch uses one core each. A forked process needs its own."""
    pool, together = ThreadPoolExecutor(cores, "blocks"), threading.Barrier(cores)
    threads = torch.get_num_threads()

    def use_one_core(_: int) -> None:
        torch.get_num_threads()  # A thread's first call takes over the process's count, so that must come first.
        torch.set_num_threads(1)
        together.wait()

    list(pool.map(use_one_core, range(cores)))
    torch.set_num_threads(threads)  # Threads that start later would otherwise get one core too.
    return pool
