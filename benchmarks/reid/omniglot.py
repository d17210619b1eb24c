"""`reid_small` with the overrides of docs/reid.md on omniglot-reid, against a plain loop."""

import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from benchmarks.common import native_bf16, parser, print_table
from lightning_recipes import train
from lightning_recipes.base.system import keep_freed_memory
from lightning_recipes.reid.metrics import retrieval_scores

OVERRIDES = {
    "data.image_size": 64,
    "data.batch_size": 64,
    "model.stages": 3,
    "model.last_stride": 2,
    "model.features": 256,
    "head.name": "am_softmax",
    "augment.flip": 0,
    "augment.shift": 0,
    "augment.affine": 0.2,
    "scoring.flip": False,
    "optimizer.lr": 2e-3,
}
NETWORK = "resnet18.a1_in1k"
BATCH, SHIFT = 64, 5


def in_memory(folder: Path) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    paths = sorted(folder.glob("*.png"))
    pixels = np.stack([Image.open(path).convert("RGB").resize((64, 64), Image.Resampling.BILINEAR) for path in paths])
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    images = ((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
    identities, cameras = zip(*(path.name.partition("s")[0].split("_c") for path in paths), strict=True)
    return images, torch.tensor(list(map(int, identities))), list(map(int, cameras))


def plain_loop(root: Path, epochs: int) -> dict[str, float]:
    torch.manual_seed(0)
    images, identities, _ = in_memory(root / "bounding_box_train")
    classes, labels = identities.unique(return_inverse=True)
    backbone = timm.create_model(NETWORK, pretrained=True, num_classes=256)
    network = nn.Sequential(backbone, nn.BatchNorm1d(256)).to(memory_format=torch.channels_last)
    weight = nn.Parameter(0.01 * torch.randn(len(classes), 256))
    optimizer = torch.optim.AdamW([*network.parameters(), weight], 2e-3)
    steps = len(images) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=epochs * steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
            shifted = images[batch].roll(torch.randint(-SHIFT, SHIFT + 1, (2,)).tolist(), (2, 3))
            with torch.autocast("cpu", enabled=native_bf16()):
                features = network(shifted.contiguous(memory_format=torch.channels_last))
            cosines = functional.normalize(features.float()) @ functional.normalize(weight).T
            logits = 30 * (cosines - 0.35 * functional.one_hot(labels[batch], len(classes)))
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
            schedule.step()
    network.eval()
    sides, cameras = [], {}
    for side, name in (("query", "query"), ("gallery", "bounding_box_test")):
        images, identities, cameras[f"{side}_cameras"] = in_memory(root / name)
        with torch.no_grad():
            sides += [torch.cat([network(batch) for batch in images.split(BATCH)]), identities]
    return retrieval_scores(*sides, **cameras)


def recipe(root: Path, epochs: int) -> dict[str, float]:
    length = {"trainer.max_epochs": epochs, "trainer.check_val_every_n_epoch": epochs}
    with tempfile.TemporaryDirectory() as folder:
        run = train("reid_small", OVERRIDES | length | {"data.root": root, "run_dir": folder})
        return {name.removeprefix("val/"): score for name, score in run.metrics.items()}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--epochs", type=int, default=10)
    options = arguments.parse_args()
    keep_freed_memory()
    timm.create_model(NETWORK, pretrained=True)  # Neither side is timed on the download.
    rows = []
    for contender in (recipe, plain_loop):
        start = time.perf_counter()
        scores = contender(options.data / "omniglot-reid", options.epochs)
        seconds = time.perf_counter() - start
        rows.append([contender.__name__, f"{scores['rank1']:.3f}", f"{scores['map']:.3f}", f"{seconds:.0f}"])
        print(rows[-1], flush=True)
    print_table(["", "Rank-1", "mAP", "Seconds"], rows)


if __name__ == "__main__":
    main()
