"""`arcface` with a small network from random weights, on the people of LFW's first five folds.

It is scored on the pairs of the other five, which show other people. Its start is the same run at a rate of 0.
"""

import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.common import parser, print_table
from lightning_recipes import train

KEYS = {"model.name": "resnet18", "model.stages": 3, "model.features": 128, "model.neck": True}
KEYS |= {"data.image_size": 56, "data.batch_size": 64, "augment.shift": 3}
FOLD_LINES, EPOCHS = 600, 10


def divide(faces: Path, pairs: Path, folder: Path) -> None:
    """Writes `train` with a folder for each person, and `scored` with its own `pairs.txt`."""
    scored = pairs.read_text().splitlines()[1 + 5 * FOLD_LINES :]
    names = {word for line in scored for word in line.split()}
    for person in faces.iterdir():
        shutil.copytree(person, folder / ("scored" if person.name in names else "train") / person.name)
    (folder / "scored/pairs.txt").write_text("\n".join(["5\t300", *scored]))


def main() -> None:
    data, rows = parser(__doc__).parse_args().data, []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        divide(data / "lfw-pairs-aligned/data", data / "sphereface_pytorch/data/pairs.txt", folder)
        keys = KEYS | {"data.root": folder / "train", "data.val_root": folder / "scored/pairs.txt"}
        runs = {
            "Its start": {"optimizer.lr": 0, "trainer.max_steps": 30},  # The batch norms take the data's statistics.
            f"{EPOCHS} epochs": {"trainer.max_epochs": EPOCHS, "trainer.check_val_every_n_epoch": EPOCHS},
        }
        for name, length in runs.items():
            start = time.perf_counter()
            scores = train("arcface", keys | length | {"run_dir": folder / name}).metrics
            seconds = time.perf_counter() - start
            rows.append([name, f"{scores['val/accuracy']:.1%}", f"{scores['val/eer']:.1%}", f"{seconds:.0f}"])
    print_table(["arcface", "Accuracy", "Equal error rate", "Seconds"], rows)


if __name__ == "__main__":
    main()
