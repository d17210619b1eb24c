"""Data sets of numbered images, whose samples can be told apart after any shuffle."""

import numpy as np
from PIL import Image

from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.data.images import read_image


def write(root, files):
    """A number becomes an image of that grey; a pair adds its side. Text and bytes are written as they are."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int | tuple):
            grey, side = content if isinstance(content, tuple) else (content, 8)
            Image.new("L", (side, side), grey).save(path, "PNG")
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def samples(data):
    """By set, each image's number with its class."""
    sets = [data.train_set, *data.scored_sets["val"], *data.scored_sets["test"]]
    return {
        found.name: [(grey(found.files, index), data.classes[label]) for index, label in enumerate(found.labels)]
        for found in sets
        if found
    }


def read(root, **keys):
    return samples(ClassificationDataModule(root, **keys))


def grey(images, index):
    return int(np.asarray(read_image(images.source(index))).max())
