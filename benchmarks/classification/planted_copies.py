"""How many of 50 resized or re-encoded copies planted in clothes `check` and `audit` find, and what else they list.

With `--exposed` the copies also have a gain of 0.4 to 1.6 and a gamma of 0.6 to 1.6.
Ten ImageNet photos are planted too, as outliers.
"""

import csv
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import parser, print_table
from lightning_recipes import audit, check

COPIES, STRANGERS = 50, 10


def exposed(image: Image.Image, generator: np.random.Generator) -> Image.Image:
    gain, gamma = generator.uniform(0.4, 1.6), np.exp(generator.uniform(np.log(0.6), np.log(1.6)))
    return Image.fromarray((255 * (gain * (np.asarray(image) / 255) ** gamma).clip(0, 1)).round().astype(np.uint8))


def plant(root: Path, generator: np.random.Generator, exposes: bool) -> set[frozenset[str]]:
    """Training images go to `val` and `test` at 0.3 to 1.5 times their size, in three formats and any quality."""
    originals, pairs = sorted(root.glob("train/*/*")), set()
    for number, at in enumerate(generator.choice(len(originals), COPIES, replace=False)):
        original, suffix = originals[at], ("jpg", "webp", "jpg", "png", "jpg")[number % 5]
        copy = root / ("val", "test")[number % 2] / original.parent.name / f"copy{number}.{suffix}"
        with Image.open(original) as image:
            scale = generator.uniform(0.3, 1.5) if number % 5 else 1
            resampling = Image.Resampling[generator.choice(["NEAREST", "BILINEAR", "BICUBIC", "LANCZOS"])]
            resized = image.resize((round(image.width * scale), round(image.height * scale)), resampling)
        (exposed(resized, generator) if exposes else resized).save(copy, quality=int(generator.integers(20, 96)))
        pairs.add(frozenset(map(str, (original, copy))))
    return pairs


def rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, help="where to keep the audit, to look at its page")
    arguments.add_argument("--exposed", action="store_true", help="change each copy's gain and gamma too")
    given, generator = arguments.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        root = shutil.copytree(given.data / "clothes", Path(scratch, "clothes"))
        planted = plant(root, generator, given.exposed)
        photos = sorted(given.data.glob("imagenet-photos/train/*/*"))
        for number, at in enumerate(generator.choice(len(photos), STRANGERS, replace=False)):
            shutil.copy(photos[at], root / "train" / "shirt" / f"stranger{number}.jpg")
        lines = [line for line in check("finetune", {"data.root": root}).problems if line.startswith("Duplicate")]
        folder = audit(None, {"data.root": root}, output=given.output or Path(scratch, "audit"))
        listed = {
            "check": {frozenset(re.findall(rf"{re.escape(str(root))}[^\s,]+", line)) for line in lines},
            "audit": {frozenset((row["path"], row["other"])) for row in rows(folder / "duplicates.csv")},
        }
        outliers = [Path(row["path"]).name for row in rows(folder / "outliers.csv")]
    print_table(
        ["Command", f"Of the {COPIES} copies", "Other pairs"],
        [[name, len(pairs & planted), len(pairs - planted)] for name, pairs in listed.items()],
    )
    for name, pairs in listed.items():
        for pair in pairs - planted:
            print(f"{name} also lists", " and ".join(sorted(pair)))
    places = [place for place, name in enumerate(outliers, 1) if name.startswith("stranger")]
    print(f"\nOf {len(outliers)} outliers, the {STRANGERS} planted ones take the places {places}.")


if __name__ == "__main__":
    main()
