"""How many strangers `false_accept` lets in, and how many of the enrolled are named: on omniglot-reid, and on LFW.

Half of the scored identities are enrolled. Their other images should be named, and none of the other half's accepted.
The characters' network held out 34 identities, and the threshold that those give stands beside the gallery's own.
The faces' network is MobileFaceNet, with its published weights.
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.common import parser, print_table
from benchmarks.published import sources
from benchmarks.reid.omniglot import OVERRIDES
from lightning_recipes import load, train
from lightning_recipes.reid import Embedding, IdentityGallery, Reidentifier

DRAWS = 10
People = dict[str, list[Embedding]]


def embedded(model: Reidentifier, files: list[Path], identity: Callable[[Path], str]) -> People:
    people = defaultdict(list)
    for record in model.predict(files):
        people[identity(record.path)].append(record)
    return people


def trial(model: Reidentifier, people: People, images: int, rate: float, seed: int, validated: bool) -> list[float]:
    """Returns the shares of strangers accepted, of the enrolled named, and of strangers by the validation's cosine."""
    names = np.random.default_rng(seed).permutation(sorted(people))
    enrolled, others = np.array_split(names, 2)
    gallery = IdentityGallery(model)
    for name in enrolled:
        gallery.add(people[name][:images], name)
    strangers = [best for (best,) in gallery.match([each for name in others for each in people[name]], 1, rate)]
    known = [(name, each) for name in enrolled for each in people[name][images:]]
    found = zip(known, gallery.match([each for _, each in known], 1, rate), strict=True)
    named = [best.accepted and best.identity == name for (name, _), (best,) in found]
    shares = [np.mean([best.accepted for best in strangers]), np.mean(named)]
    if validated:
        cosine = model.threshold(rate, [images] * len(enrolled))
        shares.append(np.mean([best.score >= cosine for best in strangers]))
    return shares


def row(name: str, model: Reidentifier, people: People, images: int, rate: float, validated: bool) -> list[object]:
    shares = np.array([trial(model, people, images, rate, seed, validated) for seed in range(DRAWS)]).T
    cells = [f"{each.mean():.4f} ({each.min():.4f} to {each.max():.4f})" for each in shares]
    return [name, images, rate, *cells, *[""] * (not validated)]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--run", type=Path, help="where the run is kept; it is trained unless it is there")
    options = arguments.parse_args()
    data, root = options.data, options.data / "omniglot-reid"
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch, "run")
        if not run.exists():
            keys = {"data.root": root, "data.val_fraction": 0.25, "run_dir": run}
            train("reid_small", OVERRIDES | keys | {"trainer.max_epochs": 10, "trainer.check_val_every_n_epoch": 10})
        model = load(run)
    files = [file for name in ("bounding_box_test", "query") for file in sorted((root / name).glob("*.png"))]
    people = embedded(model, files, lambda path: path.name.partition("_")[0])
    cases = ((16, 0.3), (16, 0.1), (16, 0.03), (4, 0.1), (4, 0.03), (1, 0.1))
    rows = [row("omniglot-reid", model, people, images, rate, validated=True) for images, rate in cases]

    os.environ[sources.DATA_VARIABLE] = str(data)
    keys = {"model._target_": f"{sources.__name__}.mobilefacenet", "scoring.flip": False}
    model = load(recipe="arcface", overrides=keys | {"init_from": data / "MobileFaceNet/weights/mobilefacenet.pt"})
    people = embedded(model, sorted(data.glob("lfw-pairs-aligned/data/*/*")), lambda path: path.parent.name)
    rows += [row("LFW", model, people, 2, rate, validated=False) for rate in (0.1, 0.01)]
    header = ["Images enrolled", "false_accept", "Strangers accepted", "Enrolled named", "Strangers, by validation"]
    print_table(["Set", *header], rows)
    print(f"\nThe mean and the range over {DRAWS} draws of the enrolled half.")


if __name__ == "__main__":
    main()
