"""`reid_frozen` beside its untrained backbone: on the nyala, on omniglot-reid and on a part of Market-1501.

A third of the nyala are held out, in three ways. The other two sets are scored on their own queries, at about their
images' own size.
"""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import parser, print_table
from lightning_recipes import evaluate, train

MARKET_IDENTITIES = 80


def part_of_market(whole: Path, part: Path) -> Path:
    """Copies the first identities of the training set and of the queries, and the latter's gallery images."""
    for folder, chooser in (("bounding_box_train",) * 2, ("query",) * 2, ("bounding_box_test", "query")):
        (part / folder).mkdir(parents=True)
        for identity in sorted({file.name[:4] for file in (whole / chooser).glob("*.jpg")})[:MARKET_IDENTITIES]:
            for file in (whole / folder).glob(f"{identity}_*.jpg"):
                shutil.copy(file, part / folder)
    return part


def row(name: str, keys: dict[str, Any], run: Path) -> list[object]:
    start = time.perf_counter()
    fitted = train("reid_frozen", keys | {"run_dir": run}).metrics
    seconds, untrained = time.perf_counter() - start, evaluate(recipe="reid_frozen", overrides=keys).metrics
    scores = (f"{each['val/rank1']:.3f} / {each['val/map']:.3f}" for each in (untrained, fitted))
    return [name, *scores, f"{fitted['val/map'] / untrained['val/map']:.2f}×", f"{seconds:.0f}"]


def main() -> None:
    data = parser(__doc__).parse_args().data
    nyala = {"data.root": data / "wildlife_reidentification/Nyala_Data_Zero/train", "data.val_fraction": 1 / 3}
    with tempfile.TemporaryDirectory() as scratch:
        market = part_of_market(data / "market1501/Market-1501-v15.09.15", Path(scratch, "market"))
        jobs = {f"Nyala, split {seed}": nyala | {"data.split_seed": seed} for seed in range(3)}
        jobs["omniglot-reid"] = {"data.root": data / "omniglot-reid", "data.image_size": 112}
        jobs["A part of Market-1501"] = {"data.root": market, "data.image_size": [140, 70]}
        rows = [row(name, keys, Path(scratch, str(at))) for at, (name, keys) in enumerate(jobs.items())]
    print_table(["Rank-1 / mAP", "Untrained", "reid_frozen", "mAP", "Seconds"], rows)


if __name__ == "__main__":
    main()
