"""What a release promises, as data that can be recorded and compared.

`support.released_files` records it, with the files that the release writes.
"""

import csv
import dataclasses
import inspect
import json
import re
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

import numpy as np
from PIL import Image

import lightning_recipes as recipes
from lightning_recipes.cli import main

MODULES = ["", ".extend", ".classification", ".super_resolution", ".reid", ".int8"]
COMMANDS = ["list", "keys", "train", "check", "pack", "evaluate", "predict", "export", "protect", "faults", "report"]
COMMANDS += ["audit"]
FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = ["release_0_1", "release_0_2"]

_SMALL = {"data.batch_size": 6, "data.workers": 0, "trainer.accelerator": "cpu", "trainer.precision": 32}
_SMALL |= {"trainer.max_steps": 8, "trainer.val_check_interval": 4, "trainer.log_every_n_steps": 2, "report": False}
_SMALL |= {"schedule.warmup": 2, "trainer.enable_progress_bar": False}
_CONVNET = {"model.args.widths": [4], "data.image_size": 8}
_VIT = {"model.name": "timm/vit_tiny_patch16_224", "data.image_size": 16, "optimizer.decay_norm_and_bias": False}
_VIT |= {"model.args": {"embed_dim": 6, "depth": 1, "patch_size": 8}, "optimizer.weight_decay": 0.1}
RUNS = {
    "classification": ("demo_classify", _CONVNET | {"ema.decay": 0.9, "augment.mixup": 0.5}),
    "transformer": ("demo_classify", _VIT),
    "super_resolution": ("demo_sr", {"model.args": {"blocks": 1, "width": 4}, "data.patch_size": 6}),
    "reid": (
        "demo_reid",
        {"model._target_": "torch.nn.Flatten", "model.features": 4, "model.stages": 4, "data.image_size": 4}
        | {"data.images_per_identity": 2},
    ),
    "int8": ("demo_int8", _CONVNET | {"quant.mode": "admm", "quant.float_phase": 2}),
}
# From release 0.2 on. A path that starts with @ lies in the folder of `write_inputs`.
LATER_RUNS = {
    "held_out": ("demo_classify", _CONVNET | {"data.root": "@large", "data.test_fraction": 0.2}),
    "grouped": (
        "demo_classify",
        _CONVNET | {"data.root": "@patients/labels.csv", "data.group_by": "patient", "data.folds": 3, "data.fold": 1},
    ),
    "tags": ("demo_classify", _CONVNET | {"data.root": "@tagged/labels.csv", "data.multi_label": True}),
    "held_out_identities": ("demo_reid", RUNS["reid"][1] | {"data.root": "@large", "data.val_fraction": 0.4}),
    "held_out_pairs": ("demo_sr", RUNS["super_resolution"][1] | {"data.root": "@pairs"}),
    "frozen": ("finetune_frozen", {"model.name": "@dinov2"}),
    "transformers": ("finetune", {"model.name": "@vit", "data.image_size": 16}),
    "spandrel": ("sr_photo", {"model.args": {"num_feat": 4, "num_conv": 1}, "data.patch_size": 6}),
}
STOPPED_AT = 5


def _bitmap(path, side, label, n, count):
    """Whole-number arithmetic, so that every machine writes the same bytes."""
    y, x, channel = np.ogrid[:side, :side, :3]
    pixels = 40 + 90 * (channel == label % 3) + (x * (n + 2) + y * (count + label) + x * y // 5) % 120
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def write_data(root):
    for split, count in (("train", 8), ("val", 3)):
        for label in range(3):
            for n in range(count):
                _bitmap(root / split / f"c{label}" / f"{n}.bmp", 24, label, n, count)
    return root


def write_inputs(folder):
    """Writes the data of all runs. All but `data` have no splits, and files of more than 16 KB."""
    write_data(folder / "data")
    tables = {"patients": ["path,label,patient"], "tagged": ["path,labels"]}
    for label in range(5):
        for n in range(6):
            for name in (f"large/c{label}/{n}.bmp", *(f"{root}/{label}{n}.bmp" for root in tables)):
                _bitmap(folder / name, 80, label, n, 6)
            tables["patients"].append(f"{label}{n}.bmp,c{label},p{label}{n // 2}")
            tables["tagged"].append(f"{label}{n}.bmp,t{label % 3}{'|odd' * (n % 2)}")
    for root, lines in tables.items():
        (folder / root / "labels.csv").write_text("\n".join(lines) + "\n")
    for n in range(10):
        _bitmap(folder / f"pairs/HR/{n}.bmp", 160, n, n, 10)
        _bitmap(folder / f"pairs/LR/{n}.bmp", 80, n, n, 10)
    return folder


def settings(name, inputs):
    """Returns a run's recipe and overrides, given the folder of `write_inputs`."""
    recipe, overrides = (RUNS | LATER_RUNS)[name]
    keys = _SMALL | {"data.root": "@data"} | overrides
    return recipe, {key: str(inputs / value[1:]) if str(value)[0] == "@" else value for key, value in keys.items()}


def start(name, inputs, run_dir, more=None):
    recipe, overrides = settings(name, inputs)
    return recipes.train(recipe, overrides | {"run_dir": run_dir} | (more or {}))


def parameters(function):
    """Each as a name, a kind and a default. What is not a function has none."""
    found = (
        inspect.signature(function).parameters.values() if inspect.isroutine(function) and callable(function) else ()
    )
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def fields(kind):
    declared = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {*(field.name for field in declared), *getattr(kind, "model_fields", ())}


def _members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("lightning_recipes")]
    names = {name for base in own for name in vars(base) if name == "__init__" or not name.startswith("_")}
    return {name: parameters(getattr(kind, name, None)) for name in sorted(names | fields(kind))}


def names():
    found = {}
    for module in map(import_module, (f"lightning_recipes{name}" for name in MODULES)):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _members(value) if inspect.isclass(value) else {"": parameters(value)}
    return found


def configs():
    return {name: recipes.load_recipe(name).model_dump(mode="json") for name in recipes.list_recipes()}


def arguments():
    found = {}
    for command in COMMANDS:
        with redirect_stdout(StringIO()) as text:
            main([command, "--help"])
        found[command] = sorted(set(re.findall(r"([a-z][\w.]*)=", text.getvalue())))
    return found


def columns(folder):
    """Of each table that the commands write, after running them in `folder`."""
    root, found = write_inputs(folder) / "data", {}

    def header(path):
        return next(csv.reader(path.read_text().splitlines()))

    for name in (*RUNS, "tags"):
        run = start(name, folder, folder / name)
        found[f"{name} metrics.csv"] = header(run.dir / "metrics.csv")
        found[f"{name} scores"] = list(run.metrics)
        result = recipes.evaluate(run)
        found[f"{name} evaluate"], found[f"{name} details"] = list(result.metrics), list(result.details["val"])
    found["result.json"] = list(json.loads((run.dir / "result.json").read_text()))
    labels = recipes.predict(folder / "classification", input=root / "val", output=folder / "labels.csv", top_k=2)
    matches = recipes.predict(
        folder / "reid", input=root / "val", output=folder / "matches.csv", gallery=root / "train"
    )
    embeddings = recipes.predict(folder / "reid", input=root / "val", output=folder / "embeddings")
    recipes.faults(folder / "int8", {"rates": [1e-3], "repeats": 1}, output=folder / "faults")
    tags = recipes.predict(folder / "tags", input=root / "val", output=folder / "predicted_tags.csv")
    recipes.train(resume=folder / "classification", overrides={"confidence.references": 12})
    abstained = recipes.predict(
        folder / "classification", input=root / "val", output=folder / "abstained.csv", false_reject=0.2
    )
    audit = recipes.audit(checkpoint=folder / "classification", output=folder / "audit")
    found |= {f"audit/{path.name}": header(path) for path in sorted(audit.glob("*.csv"))}
    job = [f"data.root={root}", "data.batch_size=6", "data.workers=0", "trainer.max_steps=1", "report=false"]
    main(["train", "-m", "recipe=demo_classify", *job, "seed=0,1", f"run_dir={folder / 'sweep'}"])
    tables = [labels, tags, abstained, matches, embeddings / "paths.csv", folder / "sweep/sweep.csv"]
    return found | {path.name: header(path) for path in (*tables, *folder.glob("faults/*.csv"))}
