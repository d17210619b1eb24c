"""Each command of the README and of the manual's walks runs, in order, on a little data and the real networks."""

import csv
import glob
import shlex
import shutil
from pathlib import Path

import pytest

from lightning_recipes.base.paths import cache_folder
from lightning_recipes.cli import main
from support.classification import write_classes
from support.reid import write_identities
from support.runs import REPOSITORY
from support.super_resolution import photo, save, write_photos

# Each page, and the heading at which its walk ends.
WALKS = {
    "README.md": None,
    "docs/classification.md": "## Recipes",
    "docs/distillation.md": None,
    "docs/inspection.md": None,
    "docs/int8.md": "## ",
    "docs/reid.md": "## Galleries",
    "docs/super-resolution.md": "## The community's files",
}
PLACES = {"/data/imagenet": "my_photos", "/data/people": "people", "~/photos": "sharp_photos"}


def commands(page):
    text = (REPOSITORY / page).read_text().replace("\\\n", " ")
    text = text.partition(f"\n{WALKS[page]}")[0] if WALKS[page] else text
    for written, place in (PLACES | {"$people": str(cache_folder() / "demo/people")}).items():
        text = text.replace(written, place)
    lines = (line.removeprefix("$ ") for block in text.split("```")[1::2] for line in block.splitlines())
    starts = ("python train.py", "lightning-recipes ", "mkdir ", "cp ")
    return [shlex.split(line, comments=True) for line in lines if line.startswith(starts)]


def write_data():
    for split, count in (("train", 16), ("val", 12), ("test", 2)):
        write_classes(Path("my_photos", split), dict.fromkeys(("blue", "green", "red"), count), seed=count)
    write_classes(Path("labelled"), dict.fromkeys(("blue", "green", "red"), 10))
    for name in ("new_photos", "new_tiles", "photos", "sharp_photos", "small_photos", "poor_photos"):
        write_photos(Path(name), 6, seed=len(name), height=80, width=96)
    save(Path("small.jpg"), photo())
    write_classes(Path("tiles"), {"free": 60, "crack": 60})
    with Path("tiles.csv").open("w", newline="") as file:
        rows = ([path, path.parent.name, at // 2] for at, path in enumerate(sorted(Path("tiles").glob("*/*"))))
        csv.writer(file).writerows([["path", "label", "tile"], *rows])
    for seed, name in enumerate(("people", "known", "queries")):
        write_identities(Path(name), 24, seed=seed)


def shortened(words):
    """A demo runs as it is. Any other recipe takes two small steps, or its one."""
    recipe = next(word for word in words if word.startswith("recipe="))
    if "demo" in recipe:
        return words
    size = [] if any(name in recipe for name in ("sr_", "denoise")) else ["data.image_size=56"]
    return [*words, *size, "data.batch_size=8", *([] if "frozen" in recipe else ["trainer.max_steps=2"])]


@pytest.mark.slow
@pytest.mark.parametrize("page", WALKS)
def test_each_command_of_a_walk_runs(page, reports):
    write_data()
    found = commands(page)
    assert len(found) >= 3
    for program, *words in found:
        if program == "mkdir":
            Path(*words).mkdir()
        elif program == "cp":
            for file in (file for pattern in words[:-1] for file in glob.glob(pattern)):  # noqa: PTH207
                shutil.copy(file, words[-1])
        else:
            assert main(["train", *shortened(words[1:])] if program == "python" else words) == 0, words
