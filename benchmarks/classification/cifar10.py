"""The `cifar10` recipe from scratch, at its own length and cut short, beside a plain PyTorch loop.

A recipe's time is that of the whole call of `train`: indexing, decoding, validation and checkpoints. The plain loop
is timed on its training steps alone, with the data in memory already.
"""

import tempfile
import time
from pathlib import Path

import torch
import torchvision
from torch.nn import functional
from torchvision.transforms import v2

from benchmarks.common import parser, print_table
from lightning_recipes import load_recipe, train
from lightning_recipes.base.system import keep_freed_memory

BATCH, PLAIN_EPOCHS = 128, 10


def in_memory(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    images = torchvision.datasets.ImageFolder(folder, v2.PILToTensor())
    return torch.stack([pixels for pixels, _ in images]) / 255, torch.tensor(images.targets)


def plain_loop(root: Path, epochs: int, limit: int | None) -> tuple[float, float]:
    """torchvision's ResNet-18 in fp32: Nesterov SGD, one cycle to 0.1, shift 2 and flip, smoothing 0.1."""
    (images, labels), (test_images, test_labels) = in_memory(root / "train"), in_memory(root / "val")
    normalize = v2.Normalize(images.mean((0, 2, 3)).tolist(), images.std((0, 2, 3)).tolist())
    padded, steps = functional.pad(normalize(images), [2] * 4, "reflect"), limit or len(labels) // BATCH
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=epochs * steps)
    start = time.perf_counter()
    for _ in range(epochs):
        for chosen in torch.randperm(len(labels))[: steps * BATCH].view(steps, BATCH):
            corners = torch.randint(5, (BATCH, 2)).tolist()
            batch = torch.stack(
                [padded[i, :, y : y + 32, x : x + 32] for i, (y, x) in zip(chosen, corners, strict=True)]
            )
            batch = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, batch.flip(3), batch)
            loss = functional.cross_entropy(network(batch), labels[chosen], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        guesses = torch.cat([network.eval()(part).argmax(1) for part in normalize(test_images).split(BATCH)])
    return (guesses == test_labels).float().mean().item(), seconds


def recipe(root: Path, epochs: int, limit: int | None) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        keys = {"trainer.max_epochs": epochs, "trainer.limit_train_batches": limit, "trainer.accelerator": "cpu"}
        run = train("cifar10", {"data.root": root, "run_dir": folder, "trainer.enable_progress_bar": False, **keys})
        return run.metrics["val/top1"], time.perf_counter() - start


def main() -> None:
    arguments = parser(__doc__)
    lengths = [6, load_recipe("cifar10").trainer.max_epochs]
    arguments.add_argument("--epochs", type=int, nargs="+", default=lengths, help="the lengths of the recipe's runs")
    arguments.add_argument("--steps", type=int, help="steps in an epoch, to try the script out")
    arguments.add_argument(
        "--plain", type=int, default=PLAIN_EPOCHS, help="epochs of the plain loop; the time of fewer is scaled up"
    )
    given = arguments.parse_args()
    keep_freed_memory()  # As the command line does. The plain loop gains from it too.
    root = given.data / "cifar10-12k"
    top1, seconds = plain_loop(root, given.plain, given.steps)
    plain = seconds * PLAIN_EPOCHS / given.plain
    score = f"{top1:.2%}" if given.plain == PLAIN_EPOCHS else f"not run: {given.plain} epoch(s) took {seconds:.1f} s"
    rows: list[list[object]] = [["Plain loop", PLAIN_EPOCHS, score, f"{plain:.0f}", "1.00"]]
    for epochs in given.epochs:
        print(*rows[-1], flush=True)
        top1, seconds = recipe(root, epochs, given.steps)
        rows.append(["cifar10", epochs, f"{top1:.2%}", f"{seconds:.0f}", f"{seconds / plain:.2f}"])
    print_table(["", "Epochs", "Top-1", "Seconds", "Share of the plain loop's time"], rows)


if __name__ == "__main__":
    main()
