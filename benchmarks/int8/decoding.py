"""The time to check and decode a network's protected weights, beside its fp32 forward pass on two images."""

import statistics
import timeit
from pathlib import Path

import numpy as np
import timm
import torch

from benchmarks.common import print_table
from benchmarks.int8.common import int8_parser, protected_file
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.int8.storage import IN_PLACE, flipped, is_weight, random_flips, read_protected, to_blocks


def measure(network: str, path: Path) -> dict[str, float]:
    stored = IN_PLACE.encode(to_blocks(t for key, t in read_protected(path).weights.items() if is_weight(key)))
    faulty = flipped(stored, random_flips(8 * len(stored), 1e-4, np.random.default_rng(0)))
    model = timm.create_model(f"{network}.a1_in1k", pretrained=True).eval().to(memory_format=torch.channels_last)
    images = torch.randn(2, 3, 224, 224).to(memory_format=torch.channels_last)
    jobs = {
        "Forward pass": lambda: model(images),
        "Check and decode": lambda: IN_PLACE.decode(stored),
        "The same at a bit-error rate of 1e-4": lambda: IN_PLACE.decode(faulty),
        "Read the whole file, with its checksums": lambda: read_protected(path),
    }
    with torch.inference_mode():
        return {name: statistics.median(timeit.repeat(job, number=1, repeat=17)[2:]) for name, job in jobs.items()}


def main() -> None:
    options, rows = int8_parser(__doc__, ("resnet50",)).parse_args(), []
    keep_freed_memory()
    for network in options.networks:
        times = measure(network, protected_file(options, network))
        rows += [[network, name, f"{1000 * t:.1f}", f"{times['Forward pass'] / t:.2f}×"] for name, t in times.items()]
    print_table(["Network", "", "Time (ms)", "Speed"], rows)


if __name__ == "__main__":
    main()
