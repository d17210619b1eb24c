import numpy as np
from PIL import Image
from torch import nn

from lightning_recipes import train


def write_image(path, identity, seed=0):
    """A noisy image whose identity shows in its colour."""
    colour = np.random.default_rng(list(str(identity).encode())).integers(40, 215, 3)
    noise = np.random.default_rng([seed, *path.name.encode()]).normal(0, 40, (16, 8, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((colour + noise).clip(0, 255).astype(np.uint8)).save(path)


def write_market(folder, identities=7, scored=3, names=("bounding_box_train", "query", "bounding_box_test")):
    """Six images of each identity, from three cameras. Of a scored identity, two are queries."""
    for identity in range(1, identities + scored + 1):
        for shot in range(6):
            part = names[0 if identity <= identities else 1 if shot < 2 else 2]
            write_image(folder / part / f"{identity:04d}_c{shot % 3 + 1}s1_{shot:06d}_00.png", identity)
    return folder


def write_identities(folder, count, images=3, seed=0):
    for identity in range(count):
        for shot in range(images):
            write_image(folder / f"person {identity}" / f"{shot}.png", identity, seed)
    return folder


def plain_backbone():
    """No batch norm and no dropout, so that how a batch is split changes nothing."""
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def tiny(root, **more):
    """Overrides for a run of well under a second. Write `a__b` for `a.b`."""
    return {
        "data.root": root,
        "data.batch_size": 12,
        "data.images_per_identity": 2,
        "data.image_size": [8, 4],
        "data.workers": 0,
        "model._target_": f"{__name__}.plain_backbone",
        "model.features": 6,
        "model.neck": False,
        "optimizer.name": "sgd",
        "optimizer.lr": 0.01,
        "trainer.max_epochs": 2,
        "trainer.accelerator": "cpu",
        "trainer.precision": 32,
        "trainer.enable_progress_bar": False,
    } | {key.replace("__", "."): value for key, value in more.items()}


def train_tiny(root, **more):
    return train("demo_reid", tiny(root, **more))


def small(config, folder):
    """Overrides that shrink a recipe, and an image to predict."""
    write_market(folder, 2, 2)
    overrides = {"data.root": folder, "data.batch_size": 8, "data.image_size": [32, 16], "model.pretrained": False}
    if config.model.name.startswith("iresnet"):
        overrides["model.name"] = "iresnet18"
    if config.model.whiten:
        overrides["model.name"] = "resnet18"
    return overrides, min((folder / "query").iterdir())
