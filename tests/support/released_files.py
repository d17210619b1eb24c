"""The files that a release stores, and what it answers from them.

To pin a new release, run `python -m support.released_files FOLDER` with that release installed and a new FOLDER.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import pytorch_lightning as pl
import torch

import lightning_recipes as recipes
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule
from lightning_recipes.reid import IdentityGallery
from support import released
from support.hub import write_model
from support.tasks import own_trainer


class Stop(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == released.STOPPED_AT:
            os.kill(os.getpid(), signal.SIGTERM)


def write_shard(inputs, path):
    """The same bytes and time on every machine, since an index is named by its shard's size and time."""
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as shard:
        for number, file in enumerate(sorted(inputs.glob("data/val/*/*"))):
            for suffix, content in (("bmp", file.read_bytes()), ("cls", file.parent.name[1:].encode())):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                shard.addfile(member, BytesIO(content))
    os.utime(path, (10**9, 10**9))
    return path.parent


def own_fit(inputs, epochs, ckpt_path=None):
    """Trains under the user's Trainer, and returns it."""
    data = ClassificationDataModule(inputs / "large", image_size=8, batch_size=6, workers=0, group_by=False, seed=0)
    module = ClassificationModule({"name": "convnet", "args": {"widths": [4]}}, 5, spec=data.spec)
    (trainer := own_trainer(max_epochs=epochs)).fit(module, data, ckpt_path=ckpt_path)
    return trainer


def _write_files(inputs, target):
    """The finished runs of `released.columns` lie in `inputs`."""
    target.mkdir()
    for name, run in (("calibrated", "classification"), ("reid", "reid"), ("tags", "tags")):
        shutil.copy(inputs / run / "checkpoints/best.ckpt", target / f"{name}.ckpt")
    for run in ("classification", "reid", "super_resolution", "int8", "held_out"):
        recipes.export(inputs / run, output=target / f"{run}.onnx")
    recipes.export(inputs / "spandrel", output=target / "spandrel.safetensors")
    recipes.protect(inputs / "int8", output=target / "protected.int8")
    recipes.predict(inputs / "reid", input=inputs / "data/train", output=target / "gallery")
    recipes.evaluate(inputs / "reid", {"data.root": inputs / "large"}, output=target / "calibration.json")
    recipes.pack(inputs / "data", target / "pack", {"max_side": 12})
    recipes.pack(inputs / "data", target / "decoded_pack", {"max_side": 8, "decoded": True, "task": "reid"})
    ClassificationDataModule(write_shard(inputs, inputs / "shards/train-0.tar"))
    shutil.copytree(next((inputs / "cache/shards").iterdir()), target / "shard_index", ignore=_SCRATCH)
    own_fit(inputs, 1).save_checkpoint(target / "own_trainer.ckpt")


def _photos(inputs):
    return sorted(inputs.glob("data/val/*/0.bmp")) + sorted(inputs.glob("large/c4/[01].bmp"))


def _labels(file, **options):
    def answer(files, inputs):
        found = recipes.load(files / file).predict(_photos(inputs), **options)
        return [
            value for each in found for value in (each.label, each.score, each.accepted, each.reason, each.distance)
        ]

    return answer


def _matches(file):
    def answer(files, inputs):
        model = recipes.load(files / file, trust=True)  # Its network is a `_target_`.
        found = IdentityGallery.open(files / "gallery", model).match(_photos(inputs), top_k=1)
        own_threshold = model.threshold(false_accept=0.3)
        model.calibrate(files / "calibration.json")
        best = [value for [match] in found for value in (match.identity, match.score)]
        return [*best, own_threshold, model.threshold(false_accept=0.1)]

    return answer


def _scores(file, root, split="val"):
    def answer(files, inputs):
        keys = {"data.root": files / root if "pack" in root else inputs / root, "data.workers": 0}
        return recipes.evaluate(files / file, keys, split=split, trust=True).metrics

    return answer


ANSWERS = {
    "calibrated": _labels("calibrated.ckpt", min_precision=0.5, false_reject=0.2),
    "calibrated export": _labels("classification.onnx", min_precision=0.5, false_reject=0.2),
    "int8 export": _labels("int8.onnx"),
    "protected": _labels("protected.int8"),
    "own trainer": _labels("own_trainer.ckpt"),
    "tags": _scores("tags.ckpt", "tagged/labels.csv"),
    "gallery": _matches("reid.ckpt"),
    "gallery by the export": _matches("reid.onnx"),
    "upscaler export": _scores("super_resolution.onnx", "data"),
    "spandrel export": _scores("spandrel.safetensors", "pairs"),
    "held-out set of an export": _scores("held_out.onnx", "large", "test"),
    "pack": _scores("calibrated.ckpt", "pack"),
    "decoded pack": _scores("reid.ckpt", "decoded_pack"),
}
"""Each takes the folder of stored files and that of `released.write_inputs`, and returns JSON data."""

_SCRATCH = shutil.ignore_patterns("tensorboard", ".*")


def _write_json(path, content):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def record(target):
    with tempfile.TemporaryDirectory(prefix="release-") as name:
        folder = Path(name)
        os.environ["LIGHTNING_RECIPES_CACHE"] = str(folder / "cache")
        (out := folder / "recorded").mkdir()
        for part in (released.names, released.configs, released.arguments):
            _write_json(out / f"{part.__name__}.json", part())
        _write_json(out / "columns.json", released.columns(folder))
        for kind in ("dinov2", "vit"):
            write_model(folder / kind, kind)
        for run in released.RUNS | released.LATER_RUNS:
            with suppress(recipes.Interrupted):
                released.start(
                    run, folder, folder / "stopped" / run, {"callbacks.stop._target_": f"{__spec__.name}.Stop"}
                )
            shutil.copytree(folder / "stopped" / run, out / run, ignore=_SCRATCH)
            if not (folder / run).exists():
                released.start(run, folder, folder / run)
            unbroken = torch.load(folder / run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
            torch.save(unbroken, out / f"{run}_unbroken.pt")
        _write_files(folder, out / "files")
        _write_json(out / "answers.json", {name: answer(out / "files", folder) for name, answer in ANSWERS.items()})
        shutil.copytree(out, target)


if __name__ == "__main__":
    torch.set_num_threads(1)
    record(Path(sys.argv[1]))
