"""Made-up photos, which differ as much as real ones do, and copies and further shots of them."""

import io

import numpy as np
from PIL import Image
from torch import nn


def photo(number, size=(64, 48)):
    """Smooth blobs of colour. The number decides which."""
    coarse = np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def shot(number, take):
    """Another shot of the same thing: a little brighter or darker, and with noise of its own."""
    generator = np.random.default_rng([number, take])
    pixels = np.asarray(photo(number)) * generator.uniform(0.95, 1.05) + generator.normal(0, 6, (48, 64, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def copy_of(image, scale=1.0, kind="JPEG", quality=60):
    file = io.BytesIO()
    image.resize((round(image.width * scale), round(image.height * scale))).save(file, kind, quality=quality)
    return Image.open(file)


def exposed(image, gain, gamma=1.0):
    return image.point(lambda value: round(255 * min(1, gain * value / 255) ** gamma))


def save(root, images):
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)


def pixel_network(num_classes):
    """Its features are the pixels, so its head can learn each photo by heart."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(6), nn.Flatten(), nn.Linear(108, num_classes))
