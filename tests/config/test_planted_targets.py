"""A `_target_` is planted at every place in each kind of stored file, and nothing that opens the file calls it."""

import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnx
import pytest
import safetensors
import safetensors.torch
import timm
import torch
import yaml

import lightning_recipes as recipes
from lightning_recipes.int8.storage import read_protected, write_protected
from lightning_recipes.networks.checkpoints import Description
from support import planted
from support.hub import write_model
from support.released import write_data
from support.tasks import CASES

PAYLOAD = {"_target_": "support.planted.Tripwire"}
SHAPES = [PAYLOAD, [PAYLOAD], {"inner": [[{"deep": PAYLOAD}]]}]
QUICK = {"data.workers": 0, "data.batch_size": 6, "trainer.max_steps": 1, "trainer.enable_progress_bar": False}


def planted_in(value, everywhere):
    """Yields a copy of `value` for each place and shape. JSON that lies inside a string has places too.

    Without `everywhere` only mappings gain a key, and no value is replaced.
    """
    yield from SHAPES if everywhere else ()
    if isinstance(value, dict):
        yield from (value | {"act_layer": shape} for shape in (SHAPES if everywhere else SHAPES[1:2]))
        yield from [value | PAYLOAD] * everywhere
        yield from (value | {key: new} for key, item in value.items() for new in planted_in(item, everywhere))
    elif isinstance(value, list) and value and everywhere:
        yield from ([new, *value[1:]] for new in planted_in(value[0], everywhere))
    elif isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError):
            yield from map(json.dumps, planted_in(json.loads(value), everywhere))


def in_text_file(path, parse=json.loads, write=json.dumps):
    return parse(path.read_text()), lambda new: path.write_text(write(new))


def in_checkpoint(path):
    content = torch.load(path, weights_only=True)
    keys = content.keys() & {"lightning_recipes", "hyper_parameters", "datamodule_hyper_parameters"}
    return {key: content[key] for key in keys}, lambda new: torch.save(content | dict(new), path)


def in_onnx(path):
    def write(new):
        onnx.helper.set_model_props(model, {key: v if isinstance(v, str) else json.dumps(v) for key, v in new.items()})
        onnx.save(model, path)

    model = onnx.load(path)
    return {entry.key: entry.value for entry in model.metadata_props}, write


def in_safetensors(path):
    def write(new):
        metadata = {key: value if isinstance(value, str) else json.dumps(value) for key, value in new.items()}
        safetensors.torch.save_file(tensors, path, metadata)

    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata(), write


def model_commands(root, file=None, overrides=None, kind="classification", **model):
    """Each command that takes a model."""
    model |= {"checkpoint": file, "overrides": overrides or {}}
    output = "out" if kind in ("reid", "super_resolution") else "out.csv"
    data = model | {"overrides": model["overrides"] | {"data.root": root, "data.workers": 0}}
    return [
        partial(recipes.load, **model),
        partial(recipes.predict, **model, input=root / "val/c0", output=output, overwrite=True),
        partial(recipes.evaluate, **data),
        partial(recipes.export, **model, output="out.safetensors", overwrite=True),
    ]


def trainings(root, recipe, *starts):
    quick = QUICK | {"data.root": root, "report": False}
    return [partial(recipes.train, recipe, quick | keys) for keys in starts]


def write_timm(folder="model"):
    args = {"depth": 1, "embed_dim": 8, "num_heads": 1, "img_size": 16, "patch_size": 8}
    network = timm.create_model("test_vit", num_classes=3, **args)
    network.pretrained_cfg = network.pretrained_cfg | {"input_size": (3, 16, 16)}
    timm.models.save_for_hf(network, folder, model_args=args, safe_serialization=True)


def a_run(root, kind):
    """A run of a task, or of a hub model, with a part of a library's in each section that can name one."""
    if kind in ("timm", "transformers"):
        write_timm() if kind == "timm" else write_model("model", "vit")
        return recipes.train("demo_classify", QUICK | {"data.root": root, "model.name": "model", "run_dir": "run"})
    case = next(case for case in CASES if case.name == kind)
    keys = {"reid": {"model._target_": None, "model.name": "timm/test_resnet"}}.get(kind, {})
    parts = {"callbacks.timer._target_": "pytorch_lightning.callbacks.Timer", "run_dir": "run"}
    return case.train(root, **keys, **parts, **({"metrics.added": case.metric} if kind == "classification" else {}))


def a_checkpoint(root, kind):
    run = a_run(root, kind)
    file, task = run.dir / "checkpoints/last.ckpt", run.result.task
    (run.dir / "checkpoints/best.ckpt").unlink()
    case = next(case for case in CASES if case.name == task)
    again = recipes.load_recipe(run.dir / "config.yaml", {"run_dir": None})
    commands = [*model_commands(root, file, kind=kind), partial(case.kind.load_from_checkpoint, file), resuming(run)]
    commands += [partial(recipes.report, run), *trainings(root, again, {"init_from": file})]
    if task == "classification":
        commands += trainings(root, "demo_classify", {"teacher.checkpoint": file})
        commands += [partial(recipes.audit, None, {"data.root": root}, checkpoint=file, output="audit", overwrite=True)]
        int8 = trainings(root, "imagenet_qat", {"init_from": file})
        int8 += [partial(recipes.protect, file, output="out.int8", overwrite=True)]
        int8 += [partial(recipes.faults, file, {"rates": [1e-3], "repeats": 1}, output="faults", overwrite=True)]
        commands += int8 if kind == task else [partial(refused_once_built, command) for command in int8]
    return [in_checkpoint(file)], commands


def refused_once_built(command):
    """The hub models here are vision transformers, which int8 builds before it turns them down."""
    with pytest.raises(recipes.RecipeError, match="Int8 needs"):
        command()


def resuming(run):
    def resume():
        shutil.rmtree("copy", ignore_errors=True)
        recipes.train(resume=shutil.copytree(run.dir, "copy"), overrides={"trainer.max_steps": 9, "report": False})

    return resume


def a_run_folder(root, kind):
    run = a_run(root, kind)
    files = [in_text_file(run.dir / "config.yaml", yaml.safe_load, yaml.safe_dump)]
    files += [in_text_file(path) for path in run.dir.glob("*.json")]
    return files, [resuming(run), partial(recipes.report, run, overwrite=True), partial(recipes.load, run)]


def a_hub_folder(root, kind):
    write_timm() if kind == "timm" else write_model("model", "vit", classes=3)
    content, write = in_text_file(Path("model/config.json"))
    names = ["c0", "c1", "c2"]  # A teacher needs them.
    write(content | ({"label_names": names} if kind == "timm" else {"id2label": dict(enumerate(names))}))
    named = {"model.name": "model", "model.pretrained": True}
    commands = [*model_commands(root, overrides=named, recipe="finetune"), partial(recipes.load, "model")]
    commands += trainings(root, "finetune", named) + trainings(root, "demo_classify", {"teacher.name": "model"})
    commands += trainings(
        root, "reid_small", named | {"model.stages": 4, "model.last_stride": 2, "data.images_per_identity": 2}
    )
    return [in_text_file(path) for path in Path("model").glob("*.json")], commands


def an_export(root, kind):
    file = recipes.export(a_run(root, kind), output="model.onnx")
    return [in_onnx(file)], model_commands(root, file, kind=kind)[:-1]  # An export cannot be exported.


def exported_weights(root, kind):
    file = recipes.export(a_run(root, kind), output="model.safetensors")
    keys = {"init_from": file, "model.name": "model"}
    return [in_safetensors(file)], model_commands(root, overrides=keys, recipe="finetune")


def a_protected_file(root, kind):
    def write(new):
        write_protected(file, network.state_dict(), Description.model_construct(**new), calibrated=True)

    file = recipes.protect(a_run(root, kind), output="model.int8")
    network, description = recipes.load(file).network, read_protected(file).description.model_dump()
    return [(description, write)], [*model_commands(root, file), *trainings(root, "imagenet_qat", {"init_from": file})]


def a_gallery(root, kind):
    run = a_run(root, kind)
    gallery = recipes.predict(run, input=root / "train", output="gallery")
    recipes.evaluate(run, output="scores.json")
    search = partial(recipes.predict, run, input=root / "val/c0", output="out.csv", gallery=gallery, overwrite=True)
    commands = [search, partial(search, calibration="scores.json", false_accept=0.99)]
    commands += [partial(recipes.predict, run, input=root / "train", output=gallery)]
    return [in_text_file(path) for path in (*gallery.glob("*.json"), Path("scores.json"))], commands


def a_pack(root, kind):
    recipes.pack(root, output="packed")
    keys = {"data.root": "packed"}
    commands = [*trainings("packed", "demo_classify", {}), partial(recipes.check, "demo_classify", keys)]
    return [in_text_file(path) for path in Path("packed/train").glob("*.json")], commands


TASKS = [case.name for case in CASES]
KINDS = [
    *((a_checkpoint, kind) for kind in ("timm", "transformers", *TASKS)),
    *((a_run_folder, kind) for kind in ("timm", "reid")),
    *((a_hub_folder, kind) for kind in ("timm", "transformers")),
    *((an_export, kind) for kind in ("classification", "reid", "super_resolution")),
    (exported_weights, "timm"),
    (a_protected_file, "classification"),
    (a_gallery, "reid"),
    (a_pack, None),
]


def open_planted(files, commands, everywhere):
    planted.calls.clear()
    for command in commands:  # Each works on the clean file, so a refusal below is the planted value's.
        command()
    count = 0
    for content, write in files:
        for changed in planted_in(content, everywhere):
            with suppress(TypeError, ValueError, AttributeError):  # The format cannot hold it there.
                write(changed)
            for command in commands:
                with suppress(Exception):
                    command()
                count += 1
                assert not planted.calls, (command, changed)
        write(content)
    assert count > len(commands)


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "kind"), KINDS)
def test_no_command_calls_what_is_planted_anywhere(stored, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_recipes.reporting.page.curve_charts", lambda *_: [])  # They are slow to draw.
    files, commands = stored(write_data(tmp_path / "data"), kind)
    open_planted(files, commands, everywhere=False)
    open_planted(files, commands[:1], everywhere=True)


@pytest.mark.parametrize("stored", [a_checkpoint, a_hub_folder])
def test_loading_calls_nothing_that_is_planted_in_a_timm_model(stored, tmp_path):
    files, commands = stored(write_data(tmp_path / "data"), "timm")
    open_planted(files, commands[:1], everywhere=False)


def test_the_tripwire_is_built_from_the_users_own_config():
    write_timm()
    with suppress(recipes.RecipeError):
        recipes.load(recipe="finetune", overrides={"model.name": "model", "model.args.act_layer": [PAYLOAD]})
    assert planted.calls
