"""Defects on magnetic tiles, in four folds by tile: the scores, where the heat maps point, and if min_recall holds.

It needs the `benchmarks` extra, for the grad-cam library. The heat maps' method was chosen on fold 0, so they are
measured on the others.
"""

import csv
import tempfile
from collections import defaultdict
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from benchmarks.classification.tile_groups import tiles_of
from benchmarks.common import parser, print_table
from lightning_recipes import evaluate, load, train
from lightning_recipes.base.text import write_csv
from lightning_recipes.classification.confidence import FlagLimit
from lightning_recipes.data.images import for_scoring, read_image

FOLDS, GOOD, NEAR = 4, "free", 15
WHOLE = {"data.resize": "squash", "data.balance": True}
SETTINGS = {
    "default": {},
    "squash": {"data.resize": "squash"},
    "pad, balance": WHOLE | {"data.resize": "pad"},
    "squash, balance": WHOLE,
    "squash, balance, 336 pixels": WHOLE | {"data.image_size": 336},
    "squash, balance, ResNet-18": WHOLE | {"model.name": "timm/resnet18.a1_in1k"},
}
EXPLAINED, BEST = ("squash, balance", "squash, balance, ResNet-18"), "squash, balance"


def predictions(run: Path) -> list[dict[str, str]]:
    evaluate(run, predictions=(table := run.parent / "rows.csv"), overwrite=True)
    with table.open() as file:
        return list(csv.DictReader(file))


def library_map(model, image: Image.Image, label: str) -> np.ndarray:
    """Grad-CAM at the layer that the library's manual names for each kind of network."""
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    layers = dict(model.network.named_modules())
    layer = layers.get("layer4") or [part for name, part in layers.items() if name.endswith("norm1")][-1]

    def as_maps(values):
        return values if values.ndim == 4 else values[:, 1:].mT.unflatten(2, (int(values.shape[1] ** 0.5), -1))

    inputs = model.normalize(for_scoring(image, model.spec)[None]).requires_grad_()
    with GradCAM(model.network, [layer], reshape_transform=as_maps) as method:
        [heat] = method(inputs, [ClassifierOutputTarget(model.classes.index(label))])
    return np.asarray(Image.fromarray(heat).resize(image.size, Image.Resampling.BILINEAR))


def pointing(runs: list[Path]) -> list[object]:
    """How often each method's peak is on a defect that was classified rightly, and within `NEAR` pixels of it."""
    distances, likeness = defaultdict(list), []
    for run in runs:
        model, random = load(run), load(run)
        for layer in random.modules():
            getattr(layer, "reset_parameters", lambda: None)()
        for row in (row for row in predictions(run) if row["correct"] == "true" and row["label"] != GOOD):
            image, mask = read_image(row["path"]), np.asarray(read_image(Path(row["path"]).with_suffix(".png"), 1))
            if mask.max() <= 127:
                continue
            away = ndimage.distance_transform_edt(mask <= 127)
            maps = {"ours": model.heatmap(image, row["label"]), "library": library_map(model, image, row["label"])}
            maps["random"] = random.heatmap(image, row["label"])
            for name, heat in maps.items():
                distances[name].append(away.flat[heat.argmax()])
            distances["centre"].append(away[image.height // 2, image.width // 2])
            likeness.append(np.corrcoef(maps["ours"].ravel(), maps["random"].ravel())[0, 1])
    shares = (f"{np.mean(each == 0):.0%}, {np.mean(each <= NEAR):.0%}" for each in map(np.array, distances.values()))
    return [len(likeness), *shares, f"{np.nanmean(likeness):.2f}"]


def recalls(table: Path, scratch: Path) -> list[list[object]]:
    """Each fold is a test set in turn. Each other one in turn sets the limit, and two are trained on."""
    with table.open() as file:
        rows = list(csv.DictReader(file))
    folds = {row["path"]: n for n in range(FOLDS) for row in predictions(scratch / f"default{n}")}
    found = defaultdict(list)
    for test, val in permutations(range(FOLDS), 2):
        splits, fold = {test: "test", val: "val"}, f"{test}{val}"
        cells = ([*row.values(), splits.get(folds[row["path"]], "train")] for row in rows)
        write_csv(parted := scratch / f"parted{fold}.csv", ["path", "label", "tile", "split"], cells)
        run = fitted(parted, scratch / f"parted{fold}", SETTINGS[BEST])
        model = load(run.dir)
        limits = model.calibration.flag_limits[model.classes.index(GOOD)]
        for got in evaluate(run.dir, split="test").details["test"]["flagging"][GOOD]:
            stated = FlagLimit.first(limits, got["min_recall"])
            (low, high), recall = got["recall_interval"], got["recall"]
            agrees = stated.low <= recall <= stated.high, stated.low <= high and low <= stated.high
            alarms = stated.false_alarms, got["false_alarms"]
            found[got["min_recall"]].append((recall, stated.recall, stated.low, stated.high, *agrees, *alarms))
    return [
        [asked, f"{min(each)[0]:.3f} to {max(each)[0]:.3f}", *(f"{mean:.3f}" for mean in np.mean(each, 0))]
        for asked, each in found.items()
    ]


def fitted(table: Path, folder: Path, keys: dict):
    common = {"data.root": table, "data.group_by": "tile", "report": False, "confidence.references": 0}
    return train("finetune_frozen", common | keys | {"run_dir": folder})


def main() -> None:
    paths, tiles = tiles_of(parser(__doc__).parse_args().data.resolve() / "tiles")
    labels = [path.parents[1].name.removeprefix("MT_").lower() for path in paths]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        scratch, scores = Path(name), defaultdict(list)
        write_csv(table := scratch / "tiles.csv", ["path", "label", "tile"], zip(paths, labels, tiles, strict=True))
        for setting, keys in SETTINGS.items():
            for fold in range(FOLDS):
                run = fitted(table, scratch / f"{setting}{fold}", keys | {"data.folds": FOLDS, "data.fold": fold})
                scores[setting].append(run.metrics["val/balanced_accuracy"])
        peaks = [[each, *pointing([scratch / f"{each}{fold}" for fold in range(1, FOLDS)])] for each in EXPLAINED]
        held = recalls(table, scratch)
    rows = [[setting, f"{np.mean(each):.3f} ± {np.std(each, ddof=1):.3f}"] for setting, each in scores.items()]
    print_table(["finetune_frozen with", "Balanced accuracy"], rows)
    methods = ["Ours", "grad-cam", "Random weights", "The centre"]
    print_table([f"Peak on the defect, and within {NEAR} px", "Images", *methods, "Correlation with random"], peaks)
    outcomes = [
        "Recalls",
        "Mean",
        "Stated",
        "From",
        "To",
        "Within that",
        "Own interval overlaps",
        "Alarms stated",
        "Found",
    ]
    print_table(["min_recall", *outcomes], held)


if __name__ == "__main__":
    main()
