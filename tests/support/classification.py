import numpy as np
import torch
from PIL import Image
from torch import nn

from lightning_recipes import train
from support.hub import write_model


def write_classes(folder, counts, seed=0, size=(20, 24), suffix=".png"):
    """Noisy images whose class shows in their colour."""
    generator = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        colour = np.random.default_rng(list(name.encode())).integers(40, 215, 3)
        for position in range(count):
            pixels = (colour + generator.normal(0, 40, (*size, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{position:03d}{suffix}")


def plain_network(num_classes, width=4):
    """No batch norm and no dropout, so that how a batch is split changes nothing."""
    return nn.Sequential(
        nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)
    )


def noisy_network(num_classes):
    """Has all the state and randomness that a resume could get wrong."""
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(4, num_classes))


def tiny(root, network="plain_network", **more):
    """Overrides for a run of well under a second: 4 steps an epoch on `colours`. Write `a__b` for `a.b`."""
    return {
        "data.root": root,
        "data.batch_size": 12,
        "data.image_size": 12,
        "data.workers": 0,
        "model._target_": f"{__name__}.{network}",
        "trainer.max_epochs": 2,
        "trainer.accelerator": "cpu",
        "report": False,
        "trainer.precision": 32,
        "trainer.enable_progress_bar": False,
    } | {key.replace("__", "."): value for key, value in more.items()}


def train_tiny(root, network="plain_network", **more):
    return train("demo_classify", tiny(root, network, **more))


def small(config, folder):
    """Overrides that shrink a recipe, and an image to predict."""
    for split in ("train", "val"):
        write_classes(folder / split, {"a": 4, "b": 4})
    overrides = {"data.root": folder, "data.batch_size": 4, "data.image_size": 32, "model.pretrained": False}
    if config and config.model.name == "facebook/dinov2-small":
        write_model(folder.parent / "model")
        overrides["model.name"] = str(folder.parent / "model")
    if config and config.recipe == "distill":
        overrides["model.name"] = "timm/test_efficientnet"
    if getattr(config, "teacher", None):
        torch.save(plain_network(2).state_dict(), folder / "teacher.pt")
        overrides["teacher"] = {"_target_": f"{__name__}.plain_network", "init_from": folder / "teacher.pt"}
    return overrides, folder / "val" / "a" / "000.png"


def assembled_network(num_classes, activation, pool):
    return nn.Sequential(nn.Conv2d(3, 4, 3), activation(), pool, nn.Flatten(), nn.Linear(4, num_classes))


class PooledNetwork(nn.Module):
    """Its pooling is code, which neither its layers nor its weights show."""

    def __init__(self, num_classes):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, num_classes)

    def pool(self, maps):
        return maps.mean((2, 3))

    def forward(self, images):
        return self.head(self.pool(self.body(images).relu()))
