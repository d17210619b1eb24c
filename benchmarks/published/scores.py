"""Recipes that are trained to their published score, and other people's weights in our scoring."""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.published import sources
from benchmarks.published.sources import Proof, near
from lightning_recipes import evaluate, train


def _trained(recipe: str, keys: dict[str, Any], runs: Path, seed: int = 0) -> Any:
    """A run that is in `runs` already is continued, or taken as it is."""
    return train(recipe, keys | {"seed": seed, "run_dir": runs / f"{recipe}_{seed}"}, resume="auto").metrics


def cifar10_airbench(data: Path, runs: Path) -> Iterator[Proof]:
    keys = {"data.root": data / "CIFAR-10-dataset"}
    scores = [100 * _trained("cifar10_airbench", keys, runs, seed)["val/top1"] for seed in (0, 1)]
    mean, each = statistics.mean(scores), " and ".join(f"{score:.2f}" for score in scores)
    yield Proof("`cifar10_airbench`, trained: top-1", "94.01%", f"{mean:.2f}%, of {each}", mean >= 93.8)


def t91_fsrcnn(data: Path, runs: Path) -> Iterator[Proof]:
    keys = {"data.root": data / "dcscn-super-resolution/data/yang91", "data.val_root": data / "Set5"}
    score = _trained("t91_fsrcnn", keys, runs)["val/psnr"]
    yield Proof("`t91_fsrcnn`, trained: Set5 at ×2", "36.94 dB", f"{score:.2f} dB", score >= 36.94)


def _scored(recipe: str, network: str, file: Path, keys: dict[str, Any]) -> Any:
    model = {"model._target_": f"{sources.__name__}.{network}", "init_from": file}
    return evaluate(recipe=recipe, overrides=model | keys).metrics


def resnet20(data: Path, runs: Path) -> Iterator[Proof]:
    file = data / "pytorch_resnet_cifar10/pretrained_models/resnet20-12fca82f.th"
    scores = _scored("cifar10", "resnet20", file, {"data.root": data / "CIFAR-10-dataset"})
    yield near("ResNet-20's weights: CIFAR-10", 91.73, 100 * scores["val/top1"], 0.02, "%")


def mobilefacenet(data: Path, runs: Path) -> Iterator[Proof]:
    if not (faces := runs / "lfw").exists():  # A list of pairs lies beside its images.
        shutil.copytree(data / "lfw-pairs-aligned/data", faces)
    pairs = shutil.copy(data / "sphereface_pytorch/data/pairs.txt", faces)
    keys = {"data.val_root": pairs, "scoring.flip": False, "data.batch_size": 64}
    scores = _scored("arcface", "mobilefacenet", data / "MobileFaceNet/weights/mobilefacenet.pt", keys)
    # Its author aligned the faces with another detector. The standard error of these 6,000 pairs is 0.1.
    yield near("MobileFaceNet's weights: LFW", 99.48, 100 * scores["val/accuracy"], 0.25, "%")


def osnet(data: Path, runs: Path) -> Iterator[Proof]:
    file = data / "Yolov5_StrongSORT_OSNet/strong_sort/deep/checkpoint/osnet_x0_25_market1501.pth"
    keys = {"data.root": data / "market1501/Market-1501-v15.09.15", "data.image_size": [256, 128]}
    keys |= {"data.interpolation": "bilinear", "model.features": None, "model.neck": False}
    scores = _scored("market1501_softmax", "osnet", file, keys)
    # These are what its authors' code gives by cosine. They published 91.2 and 75.0, by Euclidean distance.
    yield near("OSNet ×0.25's weights: Market-1501, rank-1 by cosine", 91.48, 100 * scores["val/rank1"], 0.05, "%")
    yield near("The same: mAP", 77.39, 100 * scores["val/map"], 0.05, "%")


def imdn(data: Path, runs: Path) -> Iterator[Proof]:
    scores = _scored("sr_small", "imdn", data / "IMDN/checkpoints/IMDN_x2.pth", {"data.val_root": data / "Set5"})
    yield near("IMDN's weights: Set5 at ×2", 38.0, scores["val/psnr"], 0.01, " dB")


def dncnn(data: Path, runs: Path) -> Iterator[Proof]:
    keys = {"data.val_root": data / "restoration/Set12-noisy"}
    scores = evaluate(data / "restoration/dncnn_25.pth", keys).metrics
    yield near("DnCNN's weights: seven of Set12, beside spandrel", 30.21, scores["val/psnr"], 0.01, " dB")


def mcunet(data: Path, runs: Path) -> Iterator[Proof]:
    file = data / "networks/mcunet/mcunet-320kb-1mb.pth"
    keys = {"model.name": "mcunet", "model.args.structure": str(file.with_suffix(".json")), "init_from": file}
    scores = evaluate(recipe="imagenet_resnet", overrides=keys | {"data.root": data / "imagenet-val"}).metrics
    what = "MCUNet's weights: 434 ImageNet photos, beside its authors' code"
    yield near(what, 73.5, 100 * scores["val/top1"], 0.25, "%")
