"""What keeping freed memory gains in a ResNet-50 step on a CPU."""

import argparse
import statistics
import time

import torch
import torchvision

from benchmarks.common import in_new_process, print_table
from lightning_recipes.base.system import keep_freed_memory

ROUNDS, STEPS = 3, 4


def step_seconds(keeps: bool) -> float:
    if keeps:
        keep_freed_memory()
    network = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images, seconds = torch.randn(16, 3, 224, 224).to(memory_format=torch.channels_last), []
    for _ in range(STEPS + 1):
        start = time.perf_counter()
        network.zero_grad()
        network(images).sum().backward()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rounds = [[in_new_process(step_seconds, keeps) for keeps in (True, False)] for _ in range(ROUNDS)]
    ours, plain = map(statistics.median, zip(*rounds, strict=True))
    print_table(["Seconds", "Without", "Gain"], [[f"{ours:.2f}", f"{plain:.2f}", f"{plain / ours:.2f}×"]])


if __name__ == "__main__":
    main()
