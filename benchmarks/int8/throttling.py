"""The time of a training step with throttling, beside one of plain QAT."""

import statistics
import time

import timm
import torch

from benchmarks.common import native_bf16, print_table
from benchmarks.int8.common import int8_parser
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.int8.module import Int8Module


def step(module: Int8Module, optimizer: torch.optim.Optimizer, batch: tuple) -> tuple[float, float]:
    """The seconds of the whole step, and of the part in which the modes differ."""
    start = time.perf_counter()
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled=native_bf16()):
        loss = module.losses(batch)["loss"]
    loss.backward()
    optimizer.step()
    stepped = time.perf_counter()
    module.after_step()
    end = time.perf_counter()
    return end - start, end - stepped


def main() -> None:
    arguments = int8_parser(__doc__)
    arguments.add_argument("--batch", type=int, default=16)
    arguments.add_argument("--steps", type=int, default=8)
    options, rows = arguments.parse_args(), []
    keep_freed_memory()
    for network in options.networks:
        runs, times = {}, {"qat": [], "wot": []}
        for mode in times:
            module = Int8Module(timm.create_model(f"{network}.a1_in1k", pretrained=True), quant={"mode": mode})
            runs[mode] = module, torch.optim.SGD(module.parameters(), 1e-4, 0.9, weight_decay=1e-4, fused=True)
        batch = module.spec.example(options.batch).random_(), torch.randint(1000, [options.batch])
        for turn in range(options.steps + 1):
            for mode in sorted(runs, reverse=turn % 2 == 1):
                times[mode].append(step(*runs[mode], batch))
        # The first step warms up.
        qat, wot = ([statistics.median(part) for part in zip(*found[1:], strict=True)] for found in times.values())
        rows.append([network, *(f"{1000 * seconds:,.0f}" for seconds in (qat[0], wot[0], qat[1], wot[1]))])
        rows[-1].append(f"{wot[0] / qat[0]:.3f}")
        print(*rows[-1], flush=True)
    print_table(["Network", "QAT step (ms)", "WOT step", "QAT after the optimizer", "WOT after it", "Ratio"], rows)


if __name__ == "__main__":
    main()
