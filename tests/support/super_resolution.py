import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from lightning_recipes import Interrupted, evaluate, train
from lightning_recipes.super_resolution.pixels.bitmaps import Bitmap, write_bitmap
from support.classification import plain_network
from support.runs import CARRY_ON, stop_at

TINY = {
    "rcan": {"groups": 2, "blocks": 2, "width": 8, "reduction": 4},
    "edsr": {"blocks": 2, "width": 8},
    "compact": {"blocks": 1, "width": 8},
}


def photo(height=40, width=44, channels=3, seed=0, dtype=np.uint8):
    """H×W×C: flat patches with sharp edges, and a little noise."""
    generator = np.random.default_rng(seed)
    patches = generator.uniform(0.1, 0.9, (height // 7 + 1, width // 5 + 1, channels)).repeat(7, 0).repeat(5, 1)
    values = patches[:height, :width] + generator.normal(0, 0.01, (height, width, channels))
    return (values * np.iinfo(dtype).max).astype(dtype)


def save(path, pixels):
    write_bitmap(Bitmap(pixels), path)
    return path


def read(path):
    with Image.open(path) as image:
        return np.array(image)


def write_photos(folder, count, seed=0, **options):
    return [save(folder / f"{n:04d}.png", photo(seed=1000 * seed + n, **options)) for n in range(count)]


class Own(nn.Module):
    """A user's network, with running statistics and a part that is always frozen."""

    def __init__(self, scale, channels=3):
        super().__init__()
        self.fixed = nn.Conv2d(channels, 4, 1).requires_grad_(False)
        self.features = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.tail = nn.Sequential(nn.Conv2d(4, channels * scale**2, 3, padding=1), nn.PixelShuffle(scale))

    def forward(self, images):
        return self.tail(self.features(self.fixed(images)))


class WithOwnDiscriminator(Own):
    def __init__(self, scale, channels=3):
        super().__init__(scale, channels)
        self.discriminator = nn.Linear(1, 1).requires_grad_(False)


class Blocks(nn.Module):
    """A user's network that takes only multiples of `side`."""

    def __init__(self, scale, side=2):
        super().__init__()
        convolution = nn.Conv2d(3 * side**2, 3 * (side * scale) ** 2, 1)
        self.layers = nn.Sequential(nn.PixelUnshuffle(side), convolution, nn.PixelShuffle(side * scale))
        self.reach = side

    def forward(self, images):
        return self.layers(images)


def tiny(root, network="edsr", **more):
    """Overrides for a run of well under a second. Write `a__b` for `a.b`."""
    model = {"model._target_": f"{__name__}.Own"}
    if network != "own":
        model = {"model.name": network, **{f"model.args.{key}": value for key, value in TINY[network].items()}}
    return {
        **model,
        "data.root": root,
        "data.batch_size": 4,
        "data.patch_size": 8,
        "data.workers": 0,
        "trainer.max_steps": 4,
        "trainer.accelerator": "cpu",
        "trainer.precision": 32,
        "trainer.enable_progress_bar": False,
    } | {key.replace("__", "."): value for key, value in more.items()}


def train_tiny(root, network="edsr", **more):
    return train("demo_sr", tiny(root, network, **more))


def broken_and_resumed(root, network, step, folder, **more):
    with pytest.raises(Interrupted):
        train("demo_sr", tiny(root, network, run_dir=folder, **more) | stop_at(step))
    return train(resume=folder, overrides=CARRY_ON)


def warm_start(origin, tail_only_steps):
    return {
        "init_from": origin,
        "data__scale": 4,
        "schedule__tail_only_steps": tail_only_steps,
        "optimizer__name": "sgd",
        "optimizer__lr": 1e-4,
        "optimizer__weight_decay": 0.5,
        "checkpointing__keep_every_steps": 2,
    }


def on_two_ranks(root, origin):
    torch.set_num_threads(1)
    dropping = {**warm_start(origin, 2), "model__args__stochastic_depth": 0.9}
    return {
        "warm": train_tiny(root, "rcan", trainer__accumulate_grad_batches=2, **warm_start(origin, 2)),
        "scores": evaluate(origin).metrics,
        "unbroken": train_tiny(root, "rcan", **dropping),
        "resumed": broken_and_resumed(root, "rcan", 1, "broken", **dropping),
        "skipping": train_tiny(root, "rcan", model__args__stochastic_depth=0.9, model__args__drop_by="batch"),
        "own": train_tiny(root, "own", schedule__tail_only_steps=2),
    }


def small(config, folder):
    """Overrides that shrink a recipe, and an image to predict."""
    image, *_ = write_photos(folder, 4)
    model = {f"model.args.{key}": value for key, value in TINY.get(config.model.name, {}).items()}
    if config.loss.gan_weight:
        model = {"model.name": "compact", "perceptual": perceptual_keys(folder.parent), "discriminator.width": 2}
    return {"data.root": folder, "data.batch_size": 2, "data.patch_size": 8, **model}, image


def perceptual_keys(folder):
    """The `perceptual.*` keys of a tiny network, whose weights are written to the folder."""
    torch.save(plain_network(1000).state_dict(), folder / "perceptual.pt")
    return {"_target_": "support.classification.plain_network", "init_from": str(folder / "perceptual.pt")}
