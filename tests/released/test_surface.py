"""A program that was written against a release keeps working."""

import json
import shutil
from importlib import import_module

import pytest

from lightning_recipes import evaluate, load, report, train
from support import released

each_release = pytest.mark.parametrize("release", released.RELEASES)
# None stands for the seed of `seed_everything`, which is 0 until that is called.
SAME_DEFAULTS = {("seed", "0"): "None"}
# Further formats are read, and so listed.
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
SAME_DEFAULTS["suffixes", repr(_SUFFIXES)] = repr((*_SUFFIXES, ".heic", ".heif", ".hif", ".avif"))


def recorded(release, part):
    return json.loads((released.FIXTURES / release / f"{part}.json").read_text())


def breaks(then, now):
    """How a call that fitted the parameters `then` could fail or change with those of `now`."""
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    for place, (name, kind, default) in enumerate(then):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in now]:
                yield f"lost {kind}"
        elif name not in places:
            yield f"lost {name}"
        elif kind != "KEYWORD_ONLY" and places[name][:2] != (place, kind):
            yield f"moved {name}"
        elif default is not None and places[name][2] not in (default, SAME_DEFAULTS.get((name, default), default)):
            yield f"changed the default of {name}"
    new = [each for each in now if each[0] not in [name for name, _, _ in then]]
    yield from (f"requires {name}" for name, kind, default in new if default is None and not kind.startswith("VAR_"))


@each_release
def test_each_name_takes_the_arguments_that_it_took(release):
    faults = []
    for path, members in recorded(release, "names").items():
        module, _, name = path.rpartition(".")
        assert name in import_module(module).__all__
        value = getattr(import_module(module), name)
        for member, parameters in members.items():
            if member and not (hasattr(value, member) or member in released.fields(value)):
                faults.append(f"{path}.{member} is gone")
            elif parameters:
                now = released.parameters(getattr(value, member) if member else value)
                faults += [f"{path}.{member} {fault}" for fault in breaks(parameters, now)]
    assert faults == []


def restricted(now, then):
    """Without the keys that were added since. Arguments of constructors are never left out."""
    if not (isinstance(now, dict) and isinstance(then, dict)):
        return now
    return {key: now[key] if key == "args" else restricted(now[key], value) for key, value in then.items()}


@pytest.fixture(scope="module")
def configs():
    return released.configs()


@each_release
def test_each_recipe_resolves_to_its_released_values(release, configs):
    now, then = configs, recorded(release, "configs")
    if release == "release_0_1":  # These differed from the sources that they name. A released run keeps its own config.
        then["div2k_rcan"]["model"]["args"] |= {"res_scale": 0.1, "upsampler_activation": True}
        then["div2k_rcan"]["trainer"]["precision"] = now["div2k_rcan"]["trainer"]["precision"]
        then["market1501_bot"]["schedule"]["warmup_lr"] = 3.5e-6
    assert restricted(now, then) == then
    for name, config in then.items():
        added = now[name]["optimizer"].keys() - config["optimizer"].keys()
        assert not added & {"momentum", "nesterov", "betas", "eps"}, name


@each_release
def test_each_command_keeps_its_arguments(release):
    now = released.arguments()
    for command, arguments in recorded(release, "arguments").items():
        assert set(arguments) <= set(now[command]), command


def test_each_table_keeps_its_columns(tmp_path):
    now = released.columns(tmp_path)
    for table, columns in (each for release in released.RELEASES for each in recorded(release, "columns").items()):
        if " " in table or table == "result.json":  # These are read by name.
            assert set(columns) <= set(now[table]), table
        else:
            assert now[table][: len(columns)] == columns, table


def test_the_released_notebooks_task_runs_unchanged(colours, tmp_path):
    shutil.copy(released.FIXTURES / "release_0_1" / "notebook_task.py", tmp_path)
    recipe = "task: notebook_task.Turns\nmonitor: val/top1\ndata: {batch_size: 16}\ntrainer: {max_epochs: 1}"
    (tmp_path / "turns.yaml").write_text(recipe)
    run = train("turns.yaml", {"data.root": colours, "trainer.accelerator": "cpu"})
    train(resume=run, overrides={"trainer.max_epochs": 2})
    assert (run.result.step, run.metrics["val/count"]) == (6, 101)
    assert evaluate(run).metrics == run.metrics
    assert load(run).predict(colours / "val/red/000.png")[0] in range(4)
    assert "Training samples" in report(run).read_text()
