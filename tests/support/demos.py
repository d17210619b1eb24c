"""Each demo is trained, stopped, resumed, used and exported, with spawned workers. It needs only the package.

It has no `__main__` guard, as many people's scripts have none. `--like-windows` hides what only POSIX has from our
code, in the workers too. The other arguments name the demos to run, and `--no-workers` makes it quick.
"""

import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

if "--like-windows" in sys.argv:
    hider = Path(__file__).resolve().with_name("like_windows")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(hider), os.environ.get("PYTHONPATH")]))
    exec((hider / "sitecustomize.py").read_text(), {"__name__": "sitecustomize"})

import numpy as np
import torch
from PIL import Image

import lightning_recipes
from lightning_recipes import Interrupted, export, load, predict, train
from lightning_recipes.core.module import TaskModule

OUTPUTS = {"demo_classify": "labels.csv", "demo_int8": "labels.csv", "demo_reid": "gallery", "demo_sr": "larger"}
CPU = {"trainer.accelerator": "cpu"}  # A hosted Mac lists a GPU that cannot be used.
ALONE, WORKERS = (CPU | {"data.workers": count} for count in (0, int("--no-workers" not in sys.argv)))


def ctrl_c_at_step_3(module, *arguments, hook=TaskModule.on_train_batch_end):
    hook(module, *arguments)
    if module.global_step == 3:
        signal.raise_signal(signal.SIGINT)


def weights(run):
    return torch.load(run.dir / "checkpoints/last.ckpt", map_location="cpu", weights_only=True)["state_dict"]


def check(name):
    keys = {"trainer.max_steps": 6, "trainer.limit_val_batches": 1, "checkpointing.every_steps": 2}
    keys |= {"trainer.enable_progress_bar": False}
    unbroken = train(name, keys | ALONE | {"run_dir": "unbroken"})
    assert (unbroken.dir / "report.html").is_file()
    with mock.patch.object(TaskModule, "on_train_batch_end", ctrl_c_at_step_3), suppress(Interrupted):
        train(name, keys | WORKERS | {"run_dir": "cut", "report": False, "trainer.limit_val_batches": 0})
        raise AssertionError("Ctrl-C did not stop the run")
    torch.testing.assert_close(weights(train(resume="cut")), weights(unbroken), rtol=0, atol=0)

    photos = [Path("photos", f"é {number}.png") for number in range(2)]
    Path("photos").mkdir()
    for photo, pixels in zip(photos, np.random.default_rng(0).integers(256, size=(2, 40, 40, 3)), strict=True):
        Image.fromarray(pixels.astype(np.uint8)).save(photo)
    predict(unbroken.dir, WORKERS, input="photos", output=OUTPUTS[name])
    export(unbroken.dir, {"trainer.limit_val_batches": 0}, output="model.onnx")
    predict("model.onnx", ALONE, input="photos", output=f"onnx-{OUTPUTS[name]}")
    predict(unbroken.dir, ALONE, input="photos", output=OUTPUTS[name])  # It replaces its own files.
    assert all(Path(output).exists() for output in (OUTPUTS[name], f"onnx-{OUTPUTS[name]}"))
    assert len(load(unbroken.dir).predict(photos)) == 2


for found in pkgutil.walk_packages(lightning_recipes.__path__, "lightning_recipes."):
    if not found.name.endswith("__main__"):
        import_module(found.name)
multiprocessing.set_start_method("spawn")
home = Path.cwd()
for demo in [word for word in sys.argv[1:] if word in OUTPUTS] or OUTPUTS:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        try:
            check(demo)
        finally:
            os.chdir(home)
    print(f"PASSED {demo}")
