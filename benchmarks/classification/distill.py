"""From a frozen DINOv2-small to MCUNet as an int8 file, on `clothes` with few labels and with all.

`DATA/networks/mcunet` holds `mcunet-320kb-1mb.json` and `.pth`. Settings were chosen on `val`, and `test` is scored.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import parser, print_table
from lightning_recipes import evaluate, export, train
from lightning_recipes.base.text import write_csv

FEW = 10


def write_labels(clothes: Path, table: Path, draw: int | None) -> Path:
    """Labels `val`, `test`, and a draw of the training photos or else all of them."""
    generator, rows = np.random.default_rng(draw), []
    for folder in sorted(clothes.glob("*/*")):
        photos, split = sorted(folder.iterdir()), folder.parent.name
        chosen = generator.permutation(len(photos))[: FEW if split == "train" and draw is not None else None]
        rows += ([photos[at], folder.name, split] for at in sorted(chosen))
    write_csv(table, ["path", "label", "split"], rows)
    return table


def mcunet(data: Path) -> dict[str, object]:
    stem = data / "networks/mcunet/mcunet-320kb-1mb"
    return {"model.name": "mcunet", "model.args.structure": f"{stem}.json", "init_from": f"{stem}.pth"}


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def measure(data: Path, folder: Path, draw: int | None, student: dict[str, object]) -> list[object]:
    labels = write_labels(data / "clothes", folder / "labels.csv", draw)
    teacher = train("finetune_frozen", {"data.root": labels, "run_dir": folder / "teacher", "resume": "auto"}).dir
    keys = {"teacher.checkpoint": teacher, "data.unlabelled_root": data / "clothes/train"}
    start = cpu_seconds()
    run = train("distill", student | keys | {"run_dir": folder / "student"}).dir
    file = export(run, output=folder / "student.onnx", precision="int8")
    minutes = (cpu_seconds() - start) / 60
    scores = (f"{evaluate(model, split='test').metrics['test/top1']:.1%}" for model in (teacher, run, file))
    return [*scores, f"{file.stat().st_size / 1e6:.2f} MB", f"{minutes:.1f}"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--draws", nargs="+", default=["0", "1", "2", "all"], help="seeds of the labels, or all")
    arguments.add_argument("--default-student", action="store_true", help="the recipe's own network, not MCUNet")
    arguments.add_argument("--keep", type=Path, help="a folder for the runs")
    given = arguments.parse_args()
    data, rows = given.data.resolve(), []
    with tempfile.TemporaryDirectory() as scratch:
        for draw in given.draws:
            (folder := Path(given.keep or scratch).resolve() / draw).mkdir(parents=True, exist_ok=True)
            student = {} if given.default_student else mcunet(data)
            rows.append([draw, *measure(data, folder, None if draw == "all" else int(draw), student)])
    print_table(["Labels", "Teacher", "Student", "As int8", "File", "CPU minutes"], rows)


if __name__ == "__main__":
    main()
