"""`sr_gan` beside the `sr_photo` run that it starts from, in the features of networks that its loss does not use.

It scores the degraded Set5, and photos from `imagenet-val`, which no run trains on or is tuned on.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import parser, print_table
from benchmarks.super_resolution.restoration import cpu_seconds
from lightning_recipes import evaluate

JUDGES = ("facebook/dinov2-small", "microsoft/resnet-50")
PHOTOS = 24


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=Path, help="keep the runs in this folder, and use those that it has")
    given = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs, rows, held_out = given.runs or Path(folder), [], Path(folder, "photos")
        held_out.mkdir()
        for photo in sorted(given.data.glob("imagenet-val/val/*/*"))[::18][:PHOTOS]:
            shutil.copy(photo, held_out)
        sets = {"Set5": str(given.data / "restoration/Set5-worn"), "photos": str(held_out)}
        for recipe, keys in (("bicubic", None), ("sr_photo", []), ("sr_gan", [f"init_from={runs / 'sr_photo'}"])):
            asked = {"data.val_root": sets, "loss.perceptual_weight": 1}
            if keys is None:  # It shows what a step on these scales is worth.
                seconds, score, asked = 0.0, partial(evaluate, None, recipe="sr_photo"), asked | {"model.name": recipe}
            else:
                seconds = cpu_seconds(recipe, given.data / "imagenet-photos", runs / recipe, keys)
                score = partial(evaluate, runs / recipe)
            scores = [score(asked | {"perceptual.name": judge}).metrics for judge in JUDGES]
            for name in sets:
                distances = (f"{each[f'val/{name}/perceptual']:.4f}" for each in scores)
                rows.append([recipe, name, f"{scores[0][f'val/{name}/psnr']:.2f}", *distances, f"{seconds:.0f}"])
    print_table(["×2", "Set", "PSNR", *JUDGES, "CPU seconds"], rows)


if __name__ == "__main__":
    main()
