"""Other people's code, imported from the folder of data sets. None of it is part of this project."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

DATA_VARIABLE = "LIGHTNING_RECIPES_PROOF_DATA"


class Proof(NamedTuple):
    """A row of the table."""

    what: str
    theirs: str
    ours: str
    holds: bool


def near(what: str, theirs: float, ours: float, tolerance: float, unit: str) -> Proof:
    return Proof(what, f"{theirs:g}{unit}", f"{ours:.2f}{unit}", abs(ours - theirs) <= tolerance)


@contextmanager
def imported(folder: Path, name: str) -> Iterator[ModuleType]:
    """Imports a script beside its helpers. They are forgotten afterwards, since many have a `utils`."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is missing")
    try:
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            yield importlib.import_module(name)
    finally:
        for key, module in list(sys.modules.items()):
            places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
            if any(str(place).startswith(str(folder)) for place in places):
                del sys.modules[key]


def _folder(name: str) -> Path:
    return Path(os.environ[DATA_VARIABLE], name)


# The `model._target_` of each published file.


def resnet20(num_classes: int) -> nn.Module:
    with imported(_folder("pytorch_resnet_cifar10"), "resnet") as source:
        return source.ResNet(source.BasicBlock, [3, 3, 3], num_classes)


def mobilefacenet() -> nn.Module:
    # The file imports the settings of a training head, which its repository lacks.
    sys.modules["custom_config"] = SimpleNamespace(device=torch.device("cpu"), num_classes=1, emb_size=128)
    with imported(_folder("MobileFaceNet"), "mobilefacenet") as source:
        return source.MobileFaceNet()


def fast_reid(config: str) -> nn.Module:
    """Builds one of its Market-1501 configs, with no norm and no power left at its neutral start."""
    with imported(folder := _folder("fast-reid"), "fastreid.modeling") as source:
        settings = importlib.import_module("fastreid.config").get_cfg()
        settings.merge_from_file(str(folder / f"configs/Market1501/{config}.yml"))
        settings.merge_from_list(
            ["MODEL.DEVICE", "cpu", "MODEL.BACKBONE.PRETRAIN", False, "MODEL.HEADS.NUM_CLASSES", 9]
        )
        network = source.build_model(settings)
    for name, values in network.named_parameters():
        if values.ndim == 1:
            values.data.uniform_(*(1.5, 4) if name.endswith(".p") else (0.1, 0.5))
    for _ in range(30):  # The norms take statistics, without which random weights overflow.
        network.heads.bottleneck(network.heads.pool_layer(network.backbone(torch.randn(2, 3, 64, 32))))
    return network.eval()


def imdn(upscale: int) -> nn.Module:
    with imported(_folder("IMDN"), "model.architecture") as source:
        return source.IMDN(upscale=upscale)
