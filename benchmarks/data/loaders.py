"""Training crops of 224 per CPU-second, from our loaders, torchvision's, timm's and DALI's own pipeline.

Every loader runs in this process with one thread and no workers, so the process's CPU time is all of its cost.
`imagenet_mixup` is measured as it would feed a GPU: the workers' part is timed, and the device's part apart from it.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timm.data
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.common import parser, print_table
from lightning_recipes import load_recipe, pack
from lightning_recipes.classification.batch_augment import BatchAugmentLoader
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.schema.spec import InputSpec

BATCH, SIDE = 31, 224
BASELINE, BASELINE_UINT8 = "ImageFolder, Pillow transforms", "The same, stopping at uint8"
TIMM, TIMM_POLICY = "timm's loader", "timm's loader with AutoAugment"
PLAIN, MIXUP = "Ours, JPEG files", "Ours, imagenet_mixup, the workers' part"
WHOLE_MIXUP = "Ours, imagenet_mixup, all in the workers"
TARGETS = {PLAIN: (TIMM, 1.5), MIXUP: (TIMM_POLICY, 1.8)}

Epoch = Callable[[int], Iterable[torch.Tensor]]
"""Yields the batches of images of the epoch with this number."""


def image_folder(root: Path, *last: Callable) -> Epoch:
    steps = transforms.Compose([transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), *last])
    loader = DataLoader(ImageFolder(root / "train", steps), BATCH, shuffle=True, drop_last=True)
    return lambda _: (images for images, _ in loader)


def timm_loader(root: Path, policy: str | None = None) -> Epoch:
    """Without its colour jitter, and without its prefetcher's normalisation, which a GPU would do."""
    settings = {"is_training": True, "color_jitter": None, "interpolation": "bilinear", "device": torch.device("cpu")}
    images = timm.data.create_dataset("", str(root), split="train")
    prefetcher = timm.data.create_loader(
        images, (3, SIDE, SIDE), BATCH, num_workers=0, persistent_workers=False, auto_augment=policy, **settings
    )
    return lambda _: (images for images, _ in prefetcher.loader)


def dali_alone(root: Path) -> Epoch:
    """DALI's own reader, crops and flips, up to uint8."""
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size=BATCH, num_threads=1, device_id=None, exec_async=False, exec_pipelined=False)
    with pipeline:
        files, _ = fn.readers.file(file_root=str(root / "train"), shuffle_after_epoch=True, name="files")
        crops = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
        pipeline.set_outputs(fn.flip(fn.resize(crops, size=[SIDE, SIDE]), horizontal=fn.random.coin_flip()))
    steps = pipeline.epoch_size("files") // BATCH
    return lambda _: (torch.from_numpy(pipeline.run()[0].as_array()) for _ in range(steps))


def mixup(batched: bool) -> AugmentConfig:
    return load_recipe("imagenet_mixup", {"augment.batched": batched}).augment


def our_loader(root: Path, **keys: Any) -> Any:
    return ClassificationDataModule(root, splits=["train"], batch_size=BATCH, workers=0, **keys).train_dataloader()


def ours(root: Path, backend: str = "torch", augment: AugmentConfig | None = None) -> Epoch:
    loader = our_loader(root, backend=backend, augment=augment)

    def epoch(number: int) -> Iterator[torch.Tensor]:
        loader.sampler.set_epoch(number)
        return (
            batch["image"] for batch in (loader.from_workers() if isinstance(loader, BatchAugmentLoader) else loader)
        )

    return epoch


def device_seconds(root: Path) -> float:
    """CPU seconds a crop for the device's part of `imagenet_mixup`, with this CPU as the device."""
    loader = our_loader(root, augment=mixup(batched=True))
    batches = [batch for _ in range(3) for batch in loader.from_workers()]
    start = time.process_time()
    count = sum(len(loader.finish(batch)["image"]) for batch in batches)
    return (time.process_time() - start) / count


def contenders(root: Path, scratch: Path, only_targets: bool) -> dict[str, Epoch]:
    normalize = transforms.Normalize(InputSpec().mean, InputSpec().std)
    epochs = {
        BASELINE: image_folder(root, transforms.ToTensor(), normalize),
        BASELINE_UINT8: image_folder(root, transforms.PILToTensor()),
        TIMM: timm_loader(root),
        TIMM_POLICY: timm_loader(root, "original"),
        PLAIN: ours(root),
        MIXUP: ours(root, augment=mixup(batched=True)),
        WHOLE_MIXUP: ours(root, augment=mixup(batched=False)),
    }
    if only_targets:
        return epochs
    kinds = {"original": {}, "resized": {"max_side": 320}, "decoded": {"decoded": True}}
    packs = {kind: pack(root, scratch / kind, options) for kind, options in kinds.items()}
    epochs |= {
        "Ours, pack of the original bytes": ours(packs["original"]),
        "Ours, pack with max_side=320": ours(packs["resized"]),
        "Ours, decoded pack": ours(packs["decoded"]),
    }
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        epochs |= {"data.backend=dali, JPEG files": ours(root, "dali"), "DALI's own pipeline": dali_alone(root)}
    return epochs


def crops_per_cpu_second(epoch: Epoch, numbers: range) -> float:
    start = time.process_time()
    count = sum(len(images) for number in numbers for images in epoch(number))
    return count / (time.process_time() - start)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=7)
    arguments.add_argument("--epochs", type=int, default=4, help="in each round")
    arguments.add_argument("--targets", action="store_true", help="leave out the packs and DALI")
    given = arguments.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        epochs = contenders(given.data / "imagenet-photos", Path(scratch), given.targets)
        rates: dict[str, list[float]] = {name: [] for name in epochs}
        for epoch in epochs.values():
            crops_per_cpu_second(epoch, range(1))
        # Rounds alternate between the loaders, so that a drift of the machine's speed falls on all of them.
        for turn in range(given.rounds):
            for name, epoch in epochs.items():
                rates[name].append(crops_per_cpu_second(epoch, range(turn * given.epochs, (turn + 1) * given.epochs)))
            print(f"Round {turn + 1}:", *(f"{values[-1]:.0f}" for values in rates.values()), flush=True)
    medians = {name: statistics.median(values) for name, values in rates.items()}
    rows = [
        [name, f"{medians[name]:,.0f}", f"{min(values):,.0f}–{max(values):,.0f}"]
        + [f"{medians[name] / medians[baseline]:.2f}×" for baseline in (BASELINE, BASELINE_UINT8)]
        for name, values in rates.items()
    ]
    print_table(["Loader", "Crops per CPU-second", "Range", "Against the first", "Against the second"], rows)
    rows = []
    for name, (rival, target) in TARGETS.items():
        ratios = [mine / theirs for mine, theirs in zip(rates[name], rates[rival], strict=True)]
        rows.append(
            [name, rival, f"{statistics.median(ratios):.2f}×", f"{min(ratios):.2f}–{max(ratios):.2f}", f"{target}×"]
        )
    print_table(["Loader", "Rival", "Median of the rounds", "Range", "Target"], rows)
    here = device_seconds(given.data / "imagenet-photos")
    saved = 1 - medians[WHOLE_MIXUP] / medians[MIXUP]
    print(
        f"\nThe device takes over {saved:.0%} of the workers' time for imagenet_mixup. With this CPU as the device, "
        f"that costs {here * 1e3:.2f} ms a crop."
    )


if __name__ == "__main__":
    main()
