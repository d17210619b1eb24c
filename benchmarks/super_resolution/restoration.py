"""`sr_photo` beside `sr_small` on degraded and clean Set5, and `denoise` beside DnCNN on Set12 with noise.

Each recipe trains on imagenet-photos. Its cost is the CPU time of the whole command on one thread.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from spandrel import ModelLoader

from benchmarks.common import parser, print_table
from lightning_recipes import evaluate

RECIPES = ("sr_small", "sr_photo", "denoise")


def cpu_seconds(recipe: str, photos: Path, run: Path, overrides: list[str]) -> float:
    """Trains the recipe, unless `run` is left from an earlier call."""
    note = run.with_suffix(".json")
    if not note.exists():
        line = [sys.executable, str(Path(__file__).parents[2] / "train.py"), f"recipe={recipe}", f"run_dir={run}"]
        line += [f"data.root={photos}", "trainer.accelerator=cpu", "data.workers=0", *overrides]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(line, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        note.write_text(json.dumps(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
    return json.loads(note.read_text())


def through_spandrel(weights: Path, pairs: Path) -> float:
    """The mean PSNR with none of our code, and a border of 1 left out."""
    model, scores = ModelLoader().load_from_file(weights), []
    for file in sorted(pairs.glob("HR/*")):
        truth, noisy = (np.array(Image.open(path).convert("L")) for path in (file, pairs / "LR" / file.name))
        output = (model(torch.from_numpy(noisy)[None, None] / 255)[0, 0] * 255).round().numpy()
        scores.append(10 * np.log10(255**2 / np.mean((output - truth)[1:-1, 1:-1] ** 2)))
    return float(np.mean(scores))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--steps", type=int, help="shorten the runs, to try the script")
    arguments.add_argument("--runs", type=Path, help="keep the runs in this folder, and use those that it has")
    arguments.add_argument("--only", choices=RECIPES, help="train this recipe into --runs, and score nothing")
    given = arguments.parse_args()
    restoration, shortened = given.data / "restoration", [f"trainer.max_steps={given.steps}"] * bool(given.steps)
    with tempfile.TemporaryDirectory() as folder:
        runs = given.runs or Path(folder)
        names = [given.only] if given.only else RECIPES
        seconds = {name: cpu_seconds(name, given.data / "imagenet-photos", runs / name, shortened) for name in names}
        if given.only:
            return
        cost = {name: f"{value:.0f} ({value / seconds['sr_small']:.2f}×)" for name, value in seconds.items()}
        sets = {"data.val_root": {"degraded": str(restoration / "Set5-worn"), "clean": str(given.data / "Set5")}}
        upscalers = {name: evaluate(runs / name, sets).metrics for name in RECIPES[:2]}
        noisy, dncnn = {"data.root": restoration / "Set12-noisy"}, restoration / "dncnn_25.pth"
        ours, theirs = (evaluate(model, noisy).metrics for model in (runs / "denoise", dncnn))

    def both(scores: dict[str, float], metric: str) -> list[str]:
        return [f"{scores[f'val/{name}/{metric}']:.3f}" for name in ("degraded", "clean")]

    rows = [["Bicubic", *both(upscalers["sr_small"], "psnr_bicubic"), ""]]
    rows += [[name, *both(scores, "psnr"), cost[name]] for name, scores in upscalers.items()]
    print_table(["×2", "Set5-worn", "Set5", "CPU seconds"], rows)
    rows = [
        ["The noisy input", f"{theirs['val/psnr_bicubic']:.3f}", ""],
        ["dncnn_25.pth in spandrel", f"{through_spandrel(dncnn, noisy['data.root']):.3f}", ""],
        ["evaluate checkpoint=dncnn_25.pth", f"{theirs['val/psnr']:.3f}", ""],
        ["denoise", f"{ours['val/psnr']:.3f}", cost["denoise"]],
    ]
    print_table(["×1", "Set12-noisy", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
