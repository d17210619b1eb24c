"""Seconds per training step of the full RCAN: `train.py recipe=div2k_rcan`, beside a plain fp32 loop.

The loop trains spandrel's RCAN, which is the authors' network, with the recipe's activation and optimizer, on one
batch that is already in memory. The recipe gets `trainer.precision=auto`, which is bf16 where that is native.
"""

import csv
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from spandrel.architectures.RCAN import RCAN
from timm.optim import Lamb

from benchmarks.common import in_new_process, native_bf16, parser, print_table


def plain_loop(batch: int, steps: int, groups: int) -> list[float]:
    network = RCAN(scale=2, n_resgroups=groups, act_mode="silu")
    optimizer = Lamb(network.parameters(), 0.0032, weight_decay=0, always_adapt=True, max_grad_norm=None)
    inputs, targets, seconds = torch.rand(batch, 3, 48, 48), torch.rand(batch, 3, 96, 96), []
    for _ in range(steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.l1_loss(network(inputs.clone()), targets).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def recipe(photos: Path, batch: int, steps: int, groups: int) -> list[float]:
    """From the rates that the run logs, which count loading the batch too."""
    with tempfile.TemporaryDirectory() as run:
        line = [
            *(sys.executable, str(Path(__file__).parents[2] / "train.py"), "recipe=div2k_rcan", f"run_dir={run}"),
            *(f"data.root={photos}", f"data.batch_size={batch}", f"model.args.groups={groups}"),
            *(f"trainer.max_steps={steps + 1}", "trainer.log_every_n_steps=1", "trainer.limit_val_batches=0"),
            *("trainer.accelerator=cpu", "trainer.precision=auto"),
        ]
        subprocess.run(line, stdout=subprocess.DEVNULL, check=True)
        with Path(run, "metrics.csv").open() as file:
            return [batch / float(row["train/images_per_second"]) for row in csv.DictReader(file)][1:]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--batch", type=int, default=2)
    arguments.add_argument("--steps", type=int, default=12, help="timed steps, after one that warms up")
    arguments.add_argument("--groups", type=int, default=10, help="fewer, to try the script")
    given = arguments.parse_args()
    setting = (given.batch, given.steps, given.groups)
    plain = in_new_process(plain_loop, *setting, start="spawn")
    print(f"The plain loop: {statistics.median(plain):.2f} s a step", flush=True)
    ours = recipe(given.data / "imagenet-photos", *setting)
    rows = [
        [
            name,
            f"{(s := statistics.median(t)):.2f}",
            f"{min(t):.2f}–{max(t):.2f}",
            f"{statistics.median(plain) / s:.2f}×",
        ]
        for name, t in (("Plain loop, fp32", plain), (f"div2k_rcan, {'bf16' if native_bf16() else 'fp32'}", ours))
    ]
    print_table([f"RCAN, batch {given.batch}", "Seconds a step", "Range", "Speed"], rows)


if __name__ == "__main__":
    main()
