"""What two tricks for CPUs gain: keeping freed memory, and multiplying blocks of rows with NumPy's OpenBLAS."""

import argparse
import multiprocessing
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import torch
import torchvision

from benchmarks.common import print_table
from benchmarks.reid import sharded_head
from lightning_recipes.base.memory import keep_freed_memory
from lightning_recipes.networks import features
from lightning_recipes.reid.head import blocks

ROUNDS, STEPS = 3, 4


def resnet_step(with_trick: bool) -> float:
    if with_trick:
        keep_freed_memory()
    network = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images, seconds = torch.randn(16, 3, 224, 224).to(memory_format=torch.channels_last), []
    for _ in range(STEPS + 1):
        start = time.perf_counter()
        network.zero_grad()
        network(images).sum().backward()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def head_step(with_trick: bool) -> float:
    with nullcontext() if with_trick else patch.object(blocks, "product", torch.matmul):
        return sharded_head.measure(sharded_head.ours, 300_000, 1, STEPS, bf16=False)[0]


def search(with_trick: bool) -> float:
    keep_freed_memory()
    queries, rows = (torch.nn.functional.normalize(torch.randn(count, 256)) for count in (1000, 1_000_000))
    with nullcontext() if with_trick else patch.object(features, "product", torch.matmul):
        return min(timeit.repeat(lambda: features.nearest_rows(queries, rows, 5), number=1, repeat=STEPS))


def in_new_process(step: Callable[[bool], float], with_trick: bool) -> float:
    """The allocator's setting cannot be taken back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(step, with_trick).result()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for name, step in (
        ("Keeping freed memory, in a ResNet-50 step", resnet_step),
        ("OpenBLAS, in a head's", head_step),
        ("OpenBLAS, in a gallery's search", search),
    ):
        rounds = [[in_new_process(step, with_trick) for with_trick in (True, False)] for _ in range(ROUNDS)]
        ours, plain = map(statistics.median, zip(*rounds, strict=True))
        rows.append([name, f"{ours:.2f}", f"{plain:.2f}", f"{plain / ours:.2f}×"])
    print_table(["", "Seconds", "Without", "Gain"], rows)


if __name__ == "__main__":
    main()
