"""Time and memory of one step of the head (forward, backward, SGD with momentum), against plain PyTorch."""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import product

import torch
from torch.nn import functional

from benchmarks.common import in_new_process, print_table, resident
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.core.optimization import build_optimizer
from lightning_recipes.reid.head.rowwise import gradient_values
from lightning_recipes.reid.head.sharded import ShardedHead
from lightning_recipes.schema.optimizer import OptimizerConfig

FEATURES, BATCH = 256, 256
Built = tuple[Callable[[torch.Tensor, torch.Tensor], torch.Tensor], torch.optim.Optimizer]


def plain(classes: int, rate: float) -> Built:
    weight = torch.empty(classes, FEATURES).normal_(0, 0.01).requires_grad_()

    def loss(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        used = weight
        if rate < 1:
            priority = torch.rand(classes).index_fill_(0, labels, 2)
            rows = priority.topk(round(rate * classes), sorted=False).indices.sort().values
            used, labels = weight.index_select(0, rows), torch.searchsorted(rows, labels)
        cosines = functional.linear(functional.normalize(features), functional.normalize(used))
        cosines[torch.arange(len(labels)), labels] -= 0.35
        return functional.cross_entropy(30 * cosines, labels)

    return loss, torch.optim.SGD([weight], lr=0.1, momentum=0.9, fused=True)


def ours(classes: int, rate: float) -> Built:
    """Built as ReidModule builds it."""
    head = ShardedHead(FEATURES, classes, name="am_softmax", sample_rate=rate)
    optimizer = build_optimizer([{"params": [head.weight]}], OptimizerConfig(name="sgd", lr=0.1))
    head.prepare_optimizer(optimizer)
    return lambda features, labels: head(features, labels).loss, optimizer


def measure(build: Callable[..., Built], classes: int, rate: float, steps: int, bf16: bool) -> tuple[float, float]:
    """The median seconds after a warm-up step, and the peak memory as a multiple of the weights."""
    keep_freed_memory()  # As train.py does; the baselines get it too.
    before, seconds = resident("VmRSS"), []
    loss, optimizer = build(classes, rate)
    for _ in range(steps + 1):
        features = torch.randn(BATCH, FEATURES, requires_grad=True)
        labels = torch.randint(classes, (BATCH,))
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=bf16):
            value = loss(features, labels)
        value.backward()
        if build is ours:  # A run's guard against non-finite steps reads the gradient once more.
            torch.nn.utils.get_total_norm([gradient_values(optimizer.param_groups[0]["params"][0])])
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), (resident("VmHWM") - before) / (4 * classes * FEATURES)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--classes", type=int, default=1_000_000)
    arguments.add_argument("--precisions", nargs="+", choices=("fp32", "bf16"), default=["fp32", "bf16"])
    arguments.add_argument("--quick", action="store_true", help="time half as many steps")
    options, rows = arguments.parse_args(), []
    # With the steps that the rival and the head each get.
    cases = {"Exact, against dense AM-softmax": (1, 2, 3), "Sampled at 0.1, against plain sampling": (0.1, 5, 9)}
    for precision, (name, (rate, *counts)) in product(options.precisions, cases.items()):
        results = []
        for build, count in zip((plain, ours), counts, strict=True):
            steps = (count + 1) // 2 if options.quick else count
            results.append(in_new_process(measure, build, options.classes, rate, steps, precision == "bf16"))
        (theirs, their_memory), (own, memory) = results
        figures = f"{theirs:.2f}", f"{own:.2f}", f"{theirs / own:.2f}×", f"{their_memory:.2f}×", f"{memory:.2f}×"
        rows.append([name, precision, *figures])
        print(rows[-1], flush=True)
    print_table(["", "", "Rival, s", "Head, s", "Speed", "Rival's memory / weights", "Head's memory / weights"], rows)


if __name__ == "__main__":
    main()
