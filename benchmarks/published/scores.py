"""Recipes that are trained to their published score, and other people's weights in our scoring."""

import shutil
import statistics
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from benchmarks.published import sources
from benchmarks.published.sources import Proof, near
from lightning_recipes import evaluate, load, train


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
    keys = {"data.root": data / "market1501/Market-1501-v15.09.15", "model.name": "osnet_x0_25", "init_from": file}
    # These are what its authors' code gives. They published 91.2 and 75.0, by Euclidean distance.
    for distance, rank1, mean_precision in (("euclidean", 91.18, 74.94), ("cosine", 91.48, 77.39)):
        scores = evaluate(recipe="market1501_bot", overrides=keys | {"scoring.distance": distance}).metrics
        what = f"OSNet ×0.25's weights: Market-1501, rank-1 by {distance} distance"
        yield near(what, rank1, 100 * scores["val/rank1"], 0.05, "%")
        yield near("The same: mAP", mean_precision, 100 * scores["val/map"], 0.05, "%")


def fast_reid(data: Path, runs: Path) -> Iterator[Proof]:
    """Its published files are on no hub, so each of its configs gets random weights."""
    photo, differences = Image.open(min(data.glob("market1501/*/query/*.jpg"))), []
    pixels = torch.tensor(np.array(photo.resize((128, 256), Image.Resampling.BICUBIC))).permute(2, 0, 1)[None].float()
    runs.mkdir(parents=True, exist_ok=True)
    for method, body in product(("bagtricks", "AGW", "sbs"), ("R50", "R50-ibn", "R101-ibn")):
        theirs = sources.fast_reid(f"{method}_{body}")
        torch.save({"model": theirs.state_dict()}, file := runs / "fast_reid.pth")
        keys = {"model.name": f"resnet{body[1:].removesuffix('-ibn')}", "model.last_stride": 1, "init_from": file}
        [ours] = load(recipe="market1501_bot", overrides=keys).predict(photo)
        differences.append(np.abs(functional.normalize(theirs(pixels.clone()))[0].detach().numpy() - ours.vector).max())
    what = "fast-reid's nine ResNet configs: the largest difference in an embedding"
    yield Proof(what, "0", f"{max(differences):.0e}", max(differences) < 1e-4)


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
