"""Each path that a command touches is found by watching it. A link or someone's file there must cost nothing."""

import os
import re
import shutil
import sys
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import mkdtemp

import pytest

from lightning_recipes import cli
from support import released
from support.classification import tiny
from support.hub import write_model
from support.runs import as_arguments
from support.tasks import CASES

CLASSIFIER, EMBEDDER = "checkpoint={runs}/classification", "checkpoint={runs}/reid"
TRAIN = " ".join(["recipe=demo_classify", *as_arguments(tiny("@data", trainer__max_epochs=1))]).replace(
    "@data", "{data}"
)
QUICK = {
    "labels": f"predict {CLASSIFIER} input={{data}}/val output=out/labels.csv",
    "embeddings": f"predict {CLASSIFIER} input={{data}}/val embeddings=true output=out",
    "gallery": f"predict {EMBEDDER} input={{data}}/val output=out",
    "matches": f"predict {EMBEDDER} input={{data}}/val gallery={{data}}/val output=out",
    "upscaled": "predict recipe=sr_small model.name=bicubic input={data}/val/c0/0.bmp output=out",
    "pack": "pack input={data} output=out",
}
SLOW = {
    "train": f"train {TRAIN} report=true run_dir=out",
    "logger": f"train {TRAIN} logger.csv._target_=pytorch_lightning.loggers.CSVLogger run_dir=out",
    "sweep": f"train -m {TRAIN} seed=1,2 run_dir=out",
    "tuner": f"train -m {TRAIN} hydra/sweeper=optuna hydra.sweeper.n_trials=1 seed=1,2 run_dir=out",
    "append": f"predict {EMBEDDER} input={{data}}/val append=true output=out",
    "check": "check recipe=demo_classify data.root={data} output=out/table.csv",
    "audit": "audit data.root={data} model.name={runs}/hub data.workers=0 output=out",
    "evaluate": f"evaluate {CLASSIFIER} output=out/scores.json",
    "safetensors": f"export {CLASSIFIER} output=out/model.safetensors",
    "onnx": f"export {CLASSIFIER} trainer.limit_val_batches=0 output=out/model.onnx",
    "protect": f"protect {CLASSIFIER} output=out/model.int8",
    "faults": f"faults {CLASSIFIER} rates=0.1 repeats=1 output=out",
    "report": "report {runs}/classification {runs}/reid output=out/page.html",
}
RANDOM_PART = re.compile(r"\.[0-9a-f]{8}(?=\.partial)")
LINKS = {"link to a file": "notes.txt", "link to a folder": "photos", "link to nothing": "new"}

_watchers = []


def _on_event(event, arguments):
    changes = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree")
    if _watchers and (changes or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        paths = arguments[: 2 if event == "os.rename" else 1]
        _watchers[0].update(Path(os.fsdecode(path)).absolute() for path in paths if not isinstance(path, int))


sys.addaudithook(_on_event)


@contextmanager
def watching():
    _watchers.append(touched := set())
    try:
        yield touched
    finally:
        _watchers.clear()


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    data, runs = released.write_data(tmp_path_factory.mktemp("data")), tmp_path_factory.mktemp("runs")
    for case in CASES:
        if case.name in ("classification", "reid"):
            case.train(data, run_dir=runs / case.name, report=False)
    return {"data": data, "runs": runs}


def paths_touched(line):
    """Returns what the command leaves, and what it touches on the way. A draft also stands under its bare name."""
    work = Path.cwd()
    with watching() as touched:
        assert cli.main(line) == 0
    names = {str(path.relative_to(work)) for path in touched | set(work.rglob("*")) if work in path.parents}
    names = {name for name in names if "out" in name.split("/")[0] and "tfevents" not in name}
    names = {RANDOM_PART.sub(part, name) for name in names for part in ("", ".0123abcd")}
    # Of a draft's contents, and of what lies under a link that is not followed, the top is enough.
    return sorted(name for name in names if name != "out" and ".partial/" not in name)


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in Path(folder).rglob("*")}


def plant(kind, name, outside):
    for file in (outside / "photos/holiday/1.jpg", outside / "photos/paths.csv", outside / "notes.txt"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("Someone's only copy.")
    shutil.rmtree(path := Path(name), ignore_errors=True)
    path.unlink(missing_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "file":
        path.write_text(f"Someone's {name}\n")
    else:
        path.symlink_to(outside / LINKS[kind])


def harm_done(line, names, kind, received=None):
    """Yields each path at which this kind of plant is lost, or leads to a change outside.

    Paths of one depth are tried together. Where the command refuses some, the others are tried again without them.
    """
    # Only we make names with a random part, and we clear what a kill has left under them.
    names = [name for name in names if kind != "file" or not RANDOM_PART.search(name)]
    top, groups = Path.cwd(), [[name for name in names if name.count("/") == depth] for depth in range(1, 5)]
    for group in filter(None, groups):
        os.chdir(trial := Path(mkdtemp(dir=top)))
        if received:
            shutil.copytree(received, "out")
        outside = {name: trial / "outside" / str(number) for number, name in enumerate(group)}
        for name in group:
            plant(kind, name, outside[name])
        before = {name: contents(outside[name]) for name in group}
        with redirect_stderr(StringIO()) as error:
            refused = cli.main(line)  # Never with a traceback.
        left = b"".join(filter(None, contents("out").values()))
        for name in group:
            if contents(outside[name]) != before[name] or (kind == "file" and f"'s {name}\n".encode() not in left):
                yield name, kind
        if refused and len(group) > 1:
            named = [name for name in group if re.search(rf"\b{re.escape(Path(name).name)}\b", error.getvalue())]
            first = named if 0 < len(named) < len(group) else group[: len(group) // 2]
            groups += [first, [name for name in group if name not in first]]
    os.chdir(top)


def test_every_command_that_writes_is_tried():
    tried = {line.split()[0] for line in (QUICK | SLOW).values()}
    assert tried == cli._COMMANDS.keys() - {"list", "keys"}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_link_or_a_file_in_the_way_costs_nothing(name, places, reports, monkeypatch):
    monkeypatch.setattr("lightning_recipes.reporting.page.curve_charts", lambda *_: [])
    if name == "audit":
        write_model(places["runs"] / "hub")
    line = (QUICK | SLOW)[name].format(**places).split()
    # A sweep's jobs are runs, which are tried by themselves.
    names = [path for path in paths_touched(line) if not re.match(r"out/\d+/(?!.*job\.json)", path)]
    assert len(names) > 1
    assert [harm for kind in (*LINKS, "file") for harm in harm_done(line, names, kind)] == []


@pytest.mark.parametrize(
    ("first", "again"),
    [
        (QUICK["gallery"], f"predict {EMBEDDER} input={{data}}/train output=out"),
        pytest.param(QUICK["pack"], QUICK["pack"] + " overwrite=true", marks=pytest.mark.slow),
        pytest.param(f"train {TRAIN} run_dir=out", "train resume=out trainer.max_epochs=2", marks=pytest.mark.slow),
        pytest.param(f"train {TRAIN} run_dir=out", "report out", marks=pytest.mark.slow),
    ],
    ids=["gallery", "pack", "resume", "report"],
)
def test_a_link_in_a_received_folder_leads_nowhere(first, again, places):
    assert cli.main(first.format(**places).split()) == 0
    received, line = shutil.copytree("out", Path("received").absolute()), again.format(**places).split()
    names = paths_touched(line)
    assert [harm for kind in LINKS for harm in harm_done(line, names, kind, received)] == []
