"""A step of `cifar10_airbench` beside its author's script, and the crops that `data.on_device` makes.

That script needs CUDA and fp16. Its network and optimizers run here in fp32, with a batch that is ready beforehand.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.classification.throughput import logged_rates
from benchmarks.common import parser, print_table
from lightning_recipes import load_recipe, train
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.classification import ClassificationDataModule

BATCH, STEPS = 2000, 4


def their_step(script: Path) -> float:
    # Emulated bf16 would add a third to their step, so their Muon gets fp32 as ours does.
    code = (
        script.read_text().partition("if __name__")[0].replace("@torch.compile", "").replace(".bfloat16()", ".clone()")
    )
    names: dict[str, Any] = {}
    exec(code, names)
    network = names["CifarNet"]().float().to(memory_format=torch.channels_last)
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    optimizers = [
        names["Muon"]([weight for weight in trained if weight.ndim == 4], 0.24, 0.6, nesterov=True),
        torch.optim.SGD([weight for weight in trained if weight.ndim < 4], 0.053, 0.85, nesterov=True, fused=True),
    ]
    images = torch.randn(BATCH, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    labels, seconds = torch.randint(10, (BATCH,)), []
    for _ in range(STEPS):
        start = time.perf_counter()
        torch.nn.functional.cross_entropy(network(images), labels, label_smoothing=0.2, reduction="sum").backward()
        for optimizer in optimizers:
            optimizer.step()
        network.zero_grad()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def our_step(root: Path) -> float:
    keys = {"data.root": root, "trainer.max_steps": STEPS + 1, "trainer.log_every_n_steps": 1, "report": False}
    keys |= {"trainer.accelerator": "cpu", "trainer.precision": 32, "trainer.limit_val_batches": 0}
    with tempfile.TemporaryDirectory() as folder:
        return BATCH / statistics.median(logged_rates(train("cifar10_airbench", keys | {"run_dir": folder}).dir, 1))


def crops_per_cpu_second(root: Path, recipe: str, **keys: Any) -> str:
    config = load_recipe(recipe)
    settings = config.data.model_dump() | {"root": root, "workers": 0} | keys
    loader = ClassificationDataModule(**settings, augment=config.augment, splits=["train"]).train_dataloader()
    for _ in range(2):  # The first epoch decodes.
        start = time.process_time()
        count = sum(len(batch["label"]) for batch in loader)
    return f"{count / (time.process_time() - start):,.0f}"


def main() -> None:
    data = parser(__doc__).parse_args().data
    keep_freed_memory()
    root = data / "cifar10-12k"
    theirs, ours = their_step(data / "cifar10-airbench/airbench94_muon.py"), our_step(root)
    rows: list[list[object]] = [["Seconds a step", f"{ours:.2f} ({ours / theirs:.2f}×)", f"Its script: {theirs:.2f}"]]
    torch.set_num_threads(1)
    for recipe in ("cifar10_airbench", "cifar10"):
        fast, slow = (crops_per_cpu_second(root, recipe, on_device=on, in_memory=True) for on in (True, False))
        rows.append([f"Crops per CPU-second, as `{recipe}` makes them", fast, f"`data.in_memory`: {slow}"])
    print_table(["", "Ours", "Baseline"], rows)


if __name__ == "__main__":
    main()
