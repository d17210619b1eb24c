"""`finetune` with its default settings on 1,000 CIFAR images, beside a linear probe on the same backbone.

Both learn from the first 100 training images of each class, and choose their settings from those alone.
"""

import math
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torchvision.datasets import ImageFolder

from benchmarks.common import parser, print_table
from lightning_recipes import load, load_recipe, train
from lightning_recipes.base.system import keep_freed_memory


def copy_some(source: Path, target: Path, part: slice) -> Path:
    for folder in sorted(source.iterdir()):
        (target / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[part]:
            shutil.copy(file, target / folder.name)
    return target


def linear_probe(name: str, size: int | None, photos: Path, test: Path) -> tuple[np.ndarray, float]:
    """Which test images it gets right, and its time to learn. The penalty is chosen by cross-validation."""
    start = time.perf_counter()
    network = timm.create_model(name, pretrained=True, num_classes=0).eval().to(memory_format=torch.channels_last)
    settings = timm.data.resolve_model_data_config(network) | ({"input_size": (3, size, size)} if size else {})

    @torch.no_grad()
    def features(folder: Path) -> tuple[np.ndarray, list[int]]:
        images = ImageFolder(folder, timm.data.create_transform(**settings))
        batches = (pixels for pixels, _ in torch.utils.data.DataLoader(images, 32))
        return torch.cat([network(b.to(memory_format=torch.channels_last)) for b in batches]).numpy(), images.targets

    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": np.logspace(-2, 1, 7)}).fit(*features(photos))
    seconds = time.perf_counter() - start
    inputs, labels = features(test)
    return search.predict(inputs) == labels, seconds


def finetuned(photos: Path, test: Path, run_dir: Path, overrides: list[str]) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    run = train("finetune", [f"data.root={photos}", f"run_dir={run_dir}", *overrides])
    seconds = time.perf_counter() - start
    files = [Path(path) for path, _ in ImageFolder(test).samples]
    return np.array([found.label == found.path.parent.name for found in load(run).predict(files)]), seconds


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("overrides", nargs="*", help="changes to the recipe, such as data.image_size=64")
    arguments.add_argument("--each", type=int, default=100, help="training images of each class")
    arguments.add_argument("--tune", action="store_true", help="score other training images, not the val folder")
    given = arguments.parse_args()
    root, config = given.data / "cifar10-12k", load_recipe("finetune", given.overrides)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        photos = copy_some(root / "train", Path(folder, "photos"), slice(given.each))
        test = copy_some(root / "train", Path(folder, "test"), slice(-100, None)) if given.tune else root / "val"
        theirs, their_time = linear_probe(config.model.name.removeprefix("timm/"), config.data.image_size, photos, test)
        print(f"Linear probe: {theirs.mean():.2%}", flush=True)
        ours, our_time = finetuned(photos, test, Path(folder, "run"), given.overrides)
    gains = ours.astype(float) - theirs
    margin = 1.96 * gains.std(ddof=1) / math.sqrt(len(gains))
    rows = [
        ["Linear probe", f"{theirs.mean():.2%}", f"{their_time:.0f}", ""],
        ["finetune", f"{ours.mean():.2%}", f"{our_time:.0f}", f"{100 * gains.mean():+.1f} ± {100 * margin:.1f}"],
    ]
    print_table([f"{len(gains):,} test images", "Top-1", "Seconds to learn", "Points gained (95%, paired)"], rows)


if __name__ == "__main__":
    main()
