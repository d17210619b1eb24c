"""Images a second of `train.py recipe=imagenet_resnet`, beside a plain and a hand-tuned PyTorch loop.

Each contender runs in a fresh process, reads the same JPEG files, and is timed over the same steps after a warm-up.
"""

import csv
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torchvision
from torchvision.transforms import v2

from benchmarks.common import in_new_process, parser, print_table
from lightning_recipes import train
from lightning_recipes.base.precision import fastest_precision
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.base.workers import loader_workers

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Setting:
    root: Path
    batch: int
    window: int
    """Steps in each timed window. The first window is the warm-up."""
    windows: int
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    network: str = "resnet50"
    side: int = 224

    @property
    def workers(self) -> int:
        return loader_workers("auto", self.device)


def loop(setting: Setting, tuned: bool) -> list[float]:
    """The classic script's loop. Tuned, it has every speed-up that the recipe has, the allocator's included."""
    device, precision = setting.device, fastest_precision(setting.device) if tuned else "32-true"
    layout = torch.channels_last if tuned else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    if tuned:
        keep_freed_memory()
    steps = [v2.RandomResizedCrop(setting.side), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    steps += [] if tuned else [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    images = torchvision.datasets.ImageFolder(setting.root / "train", v2.Compose(steps))
    workers = {"num_workers": setting.workers, "persistent_workers": setting.workers > 0}
    if setting.workers:  # As in a script. This process was spawned, and would spawn its workers too.
        workers["multiprocessing_context"] = "fork"
    loader = torch.utils.data.DataLoader(
        images, setting.batch, shuffle=True, drop_last=True, pin_memory=device == "cuda", **workers
    )
    network = torchvision.models.get_model(setting.network, num_classes=len(images.classes))
    network.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=1e-4, fused=tuned or None)
    scaler = torch.amp.GradScaler(device, enabled=precision == "16-mixed")
    half = torch.float16 if precision == "16-mixed" else torch.bfloat16
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1) * 255 for values in (MEAN, STD))

    batches, rates = itertools.chain.from_iterable(itertools.repeat(loader)), []
    for _ in range(setting.windows + 1):
        start = time.perf_counter()
        for pixels, labels in itertools.islice(batches, setting.window):
            pixels, labels = pixels.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            if tuned:
                pixels = pixels.to(torch.float32, memory_format=layout).sub_(mean).div_(std)
            with torch.autocast(device, half, enabled=precision != "32-true"):
                loss = torch.nn.functional.cross_entropy(network(pixels), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        loss.item()
        rates.append(setting.batch * setting.window / (time.perf_counter() - start))
    return rates[1:]


def logged_rates(run: Path, warm_up: int) -> list[float]:
    with (run / "metrics.csv").open() as file:
        return [float(row["train/images_per_second"]) for row in csv.DictReader(file) if int(row["step"]) > warm_up]


def recipe(setting: Setting, *overrides: str, fresh: bool = True) -> list[float]:
    """The rates that the run logs, which count all the time between steps but for validating and saving."""
    with tempfile.TemporaryDirectory() as folder:
        line = [
            *("recipe=imagenet_resnet", f"model.name={setting.network}", f"data.image_size={setting.side}"),
            *(f"data.root={setting.root}", f"data.batch_size={setting.batch}", f"run_dir={folder}"),
            f"trainer.max_steps={setting.window * (setting.windows + 1)}",
            f"trainer.log_every_n_steps={setting.window}",
            *("trainer.limit_val_batches=0", "trainer.devices=1", "report=false", *overrides),
        ]
        if fresh:
            script = Path(__file__).parents[2] / "train.py"
            subprocess.run([sys.executable, script, *line], stdout=subprocess.DEVNULL, check=True)
        else:
            train(overrides=line)
        return logged_rates(Path(folder), setting.window)


def compare(setting: Setting, rounds: int, fresh: bool = True) -> dict[str, list[float]]:
    """Rounds alternate between the contenders, so that a drift of the machine's speed falls on all of them."""
    rates: dict[str, list[float]] = {"Plain fp32 loop": [], "Hand-tuned loop": [], "imagenet_resnet": []}
    timed = partial(in_new_process, loop, start="spawn") if fresh else loop
    for _ in range(rounds):
        rates["Plain fp32 loop"] += timed(setting, False)
        rates["Hand-tuned loop"] += timed(setting, True)
        rates["imagenet_resnet"] += recipe(setting, fresh=fresh)
    return rates


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--batch", type=int, default=32)
    arguments.add_argument("--steps", type=int, default=4, help="timed steps in each round")
    arguments.add_argument("--rounds", type=int, default=2)
    given = arguments.parse_args()
    setting = Setting(given.data / "imagenet-photos", given.batch, window=1, windows=given.steps)
    rates = compare(setting, given.rounds)
    ours = statistics.median(rates["imagenet_resnet"])
    rows = [
        [name, f"{statistics.median(r):.2f}", f"{min(r):.2f}–{max(r):.2f}", f"{ours / statistics.median(r):.2f}×"]
        for name, r in rates.items()
    ]
    print_table([f"ResNet-50, {fastest_precision(setting.device)}", "Images/s", "Range", "The recipe's ratio"], rows)


if __name__ == "__main__":
    main()
