"""How near the groups that `audit` finds come to the true ones, on tiles that were each shot at several exposures.

No tile is named. Sorting by the number in the file names, and cutting at wide gaps, gives approximate groups.
"""

import csv
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import parser, print_table
from lightning_recipes import audit, train
from lightning_recipes.base.text import write_csv

GAP, FOLDS = 120, 3


def tiles_of(root: Path) -> tuple[list[Path], list[int]]:
    """Returns the photos, and the number of each one's tile."""
    paths = sorted(root.glob("MT_*/Imgs/*.jpg"), key=lambda path: int(path.stem.rpartition("_")[2]))
    numbers = [int(path.stem.rpartition("_")[2]) for path in paths]
    return paths, (np.diff(numbers, prepend=numbers[0]) > GAP).cumsum().tolist()


def main() -> None:
    paths, tiles = tiles_of(root := parser(__doc__).parse_args().data.resolve() / "tiles")
    with tempfile.TemporaryDirectory() as scratch:
        keys = {"data.root": root, "data.pattern": "{label}/Imgs/*.jpg"}
        with (audit(None, keys, output=Path(scratch, "audit")) / "groups.csv").open() as file:
            found = {row["path"]: row["group"] for row in csv.DictReader(file)}
        groups = {"image": list(range(len(paths))), "found": [found[str(path)] for path in paths], "tile": tiles}
        labels, table = [path.parents[1].name for path in paths], Path(scratch, "table.csv")
        write_csv(table, ["path", "label", *groups], zip(paths, labels, *groups.values(), strict=True))

        def score(by: str, fold: int) -> float:
            keys = {"data.root": table, "data.image_column": "path", "data.group_by": by, "report": False}
            keys |= {"data.folds": FOLDS, "data.fold": fold, "run_dir": Path(scratch, f"{by}{fold}")}
            return train("finetune_frozen", keys).metrics["val/balanced_accuracy"]

        scores = {by: statistics.mean(score(by, fold) for fold in range(FOLDS)) for by in groups}
    print_table(
        [f"{len(paths):,} images, grouped by", "Groups", f"Balanced accuracy over {FOLDS} folds"],
        [[by, len(set(names)), f"{scores[by]:.3f}"] for by, names in groups.items()],
    )


if __name__ == "__main__":
    main()
