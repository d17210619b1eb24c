"""What a command may replace, what it keeps after a failure, and the keys that it warns of."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from lightning_recipes import RecipeError, check, evaluate, export, faults, load, pack, predict, protect, report
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.cli import main
from lightning_recipes.core import predictor as predictors
from lightning_recipes.data.formats.databases import read_database
from lightning_recipes.data.images import read_image
from support import released
from support.classification import tiny, train_tiny
from support.damage import kill_in_the_third_batch
from support.forks import Job
from support.runs import REPOSITORY, as_arguments
from support.tasks import CASES

BICUBIC = {"recipe": "sr_small", "overrides": {"model.name": "bicubic"}}
SKIP = {"data.skip_unreadable": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return released.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def runs(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {case.name: case.train(root, run_dir=folder / case.name).dir for case in CASES if case.name != "int8"}


@pytest.fixture
def run(runs):
    return shutil.copytree(runs["classification"], Path("run").absolute())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rows(path):
    with Path(path).open(newline="", errors="surrogateescape") as file:
        return list(csv.reader(file))[1:]


WRITERS = {
    "labels.csv": lambda runs, root, **more: predict(
        runs["classification"], input=root / "val", output="labels.csv", **more
    ),
    "m.csv": lambda runs, root, **more: predict(
        runs["reid"], input=root / "val", gallery=root / "val", output="m.csv", **more
    ),
    "e/embeddings.npy": lambda runs, root, **more: predict(runs["reid"], input=root / "val", output="e", **more),
    "e/paths.csv": lambda runs, root, **more: predict(runs["reid"], input=root / "val", output="e", **more),
    "s.json": lambda runs, root, **more: evaluate(runs["classification"], output="s.json", **more),
    "rows.csv": lambda runs, root, **more: evaluate(runs["classification"], predictions="rows.csv", **more),
    "w.safetensors": lambda runs, root, **more: export(runs["classification"], output="w.safetensors", **more),
    "w.int8": lambda runs, root, **more: protect(runs["classification"], output="w.int8", **more),
    "f/trials.csv": lambda runs, root, **more: faults(runs["classification"], output="f", rates=0.1, repeats=1, **more),
    "page.html": lambda runs, root, **more: report(runs["classification"], runs["reid"], output="page.html", **more),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_command_replaces_its_own_output_and_others_only_when_told(name, runs, root, monkeypatch):
    monkeypatch.setattr("lightning_recipes.reporting.page.curve_charts", lambda *_: [])
    target, theirs = Path(name), b"path,label\na.png,cat\n"
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(theirs)
    with pytest.raises(RecipeError, match=f"{name} exists and is not .* overwrite=true"):
        WRITERS[name](runs, root)
    assert contents(".") == {target: theirs}
    WRITERS[name](runs, root, overwrite=True)
    size = target.stat().st_size
    assert size > len(theirs)
    target.with_name(f".{target.name}.0123abcd.partial").write_text("what a kill left")
    WRITERS[name](runs, root)
    assert (target.stat().st_size, list(Path().rglob("*.partial"))) == (size, [])


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.startswith("e/")])
def test_an_edited_output_is_refused_or_where_that_is_unknown_kept(name, runs, root, monkeypatch, tmp_path_factory):
    monkeypatch.setattr("lightning_recipes.reporting.page.curve_charts", lambda *_: [])
    WRITERS[name](runs, root)
    target = Path(name)
    edited = target.read_bytes()[:-1] + b" "
    target.write_bytes(edited)
    with pytest.raises(RecipeError, match=r"as it was written.*overwrite=true"):
        WRITERS[name](runs, root)
    assert target.read_bytes() == edited
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", str(tmp_path_factory.mktemp("another machine")))
    with suppress(RecipeError):  # A format with a checksum of its own still shows the edit.
        WRITERS[name](runs, root)
    assert edited in contents(".").values()


def test_an_output_that_the_cache_does_not_know_leaves_no_copy_if_it_is_the_same(run, root, monkeypatch):
    predict(run, input=root / "val", output="out/labels.csv")
    monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", "another machine")
    predict(run, input=root / "val", output="out/labels.csv")
    assert list(contents("out")) == [Path("out/labels.csv")]


def test_export_never_replaces_the_weights_that_it_starts_from(run):
    start = export(run, output="w.safetensors")
    before, keys = start.read_bytes(), {"model.args.widths": [4], "model.name": "convnet", "init_from": start}
    with pytest.raises(RecipeError, match=r"init_from.*overwrite=true"):
        export(None, keys, recipe="demo_classify", output=start, precision="fp16")
    assert start.read_bytes() == before


@pytest.mark.slow
def test_export_never_replaces_a_graph_that_another_tool_has_edited(run, monkeypatch):
    import onnx

    model = onnx.load(export(run, {"trainer.limit_val_batches": 0}, output="model.onnx"))
    model.graph.name = "edited"
    onnx.save(model, "model.onnx")
    for cache in (os.environ["LIGHTNING_RECIPES_CACHE"], "another machine"):
        monkeypatch.setenv("LIGHTNING_RECIPES_CACHE", cache)
        with pytest.raises(RecipeError, match="overwrite=true"):
            export(run, output="model.onnx")


@pytest.mark.parametrize(
    ("name", "sweep"), [("report.html", []), ("summary.json", []), ("sweep.csv", ["-m"]), ("multirun.yaml", ["-m"])]
)
def test_training_refuses_a_folder_in_which_it_would_replace_a_file(name, sweep, root, capsys):
    Path(name).write_text("mine")
    assert main(["train", *sweep, "recipe=demo_classify", *as_arguments(tiny(root)), "run_dir=."])
    assert name in capsys.readouterr().err
    assert contents(".") == {Path(name): b"mine"}


def test_an_empty_file_is_replaced_and_an_annotated_table_or_others_weights_are_not(run, root):
    Path("labels.csv").touch()
    assert len(rows(predict(run, input=root / "val", output="labels.csv", top_k=2))) == 9
    Path("labels.csv").write_text("path,label,score,checked\n")
    with pytest.raises(RecipeError, match="overwrite=true"):
        predict(run, input=root / "val", output="labels.csv")
    assert main(["predict", "checkpoint=run", f"input={root}/val", "output=labels.csv", "overwrite=true"]) == 0
    safetensors.torch.save_file({"weight": torch.ones(1)}, "theirs.safetensors")
    Path("theirs.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    for name in ("theirs.safetensors", "theirs.onnx"):
        with pytest.raises(RecipeError, match="overwrite=true"):
            export(run, output=name)


def test_a_runs_and_a_packs_own_files_are_never_replaced(run, root):
    packed = pack(root, "packed")
    Path("link").symlink_to(run)
    Path("alias.csv").symlink_to(run / "metrics.csv")
    before = contents(".")
    for command, arguments in [
        (predict, {"input": root / "val", "output": run / "metrics.csv"}),
        (predict, {"input": root / "val", "output": "link/metrics.csv"}),
        (predict, {"input": root / "val", "output": "alias.csv"}),
        (evaluate, {"output": packed / "train/pack.json"}),
        (evaluate, {"output": run / "result.json"}),
        (evaluate, {"output": run / "summary.json"}),
        (evaluate, {"output": run / "job.json"}),
        (protect, {"output": run / "checkpoints/best.ckpt"}),
        (protect, {"output": packed / "val/data.mdb"}),
    ]:
        with pytest.raises(RecipeError, match="never replaced"):
            command(run, overwrite=True, **arguments)
    assert contents(".") == before
    assert predict(run, input=root / "val", output=run / "labels.csv").is_file()


def test_pack_replaces_only_a_pack_and_only_when_told(root, run):
    packed = pack(root, "packed")
    with pytest.raises(RecipeError, match="overwrite=true"):
        pack(root, packed)
    manifest = (packed / "train/pack.json").read_text()
    pack(root, packed, {"decoded": True}, overwrite=True)
    assert (packed / "train/pack.json").read_text() != manifest
    assert sorted(path.name for path in packed.iterdir()) == ["train", "val"]
    (packed / "notes.txt").write_text("mine")
    before = contents(".")
    for source, target in ((root, packed), (root, run), (packed / "train", packed)):
        with pytest.raises(RecipeError, match="exists already"):
            pack(source, target, overwrite=True)
    assert contents(".") == before


def test_upscaling_leaves_the_originals_alone():
    for folder, side in (("LR", 4), ("HR", 8)):
        Path(folder).mkdir()
        for name in "ab":
            Image.new("RGB", (side, side), (side, 0, 0)).save(f"{folder}/{name}.png")
    Path("HR/a.png").unlink()
    before = contents(".")
    with pytest.raises(RecipeError, match=r"HR/b\.png exists.*overwrite=true"):
        predict(input="LR", output="HR", **BICUBIC)
    assert contents(".") == before
    predict(input="LR", output="HR", overwrite=True, **BICUBIC)
    assert Image.open("HR/b.png").getpixel((0, 0)) == (4, 0, 0)


@pytest.mark.parametrize("name", ["8.png", "8.jpg", "8.tif", "8.webp", "8.bmp", "16.png", "16.tif"])
def test_upscaling_can_be_run_again(name):
    Image.fromarray(np.zeros((4, 4), f"uint{Path(name).stem}")).save("small.png")
    predict(input="small.png", output=name, **BICUBIC)
    Image.fromarray(np.zeros((5, 5), f"uint{Path(name).stem}")).save("small.png")
    assert Image.open(predict(input="small.png", output=name, **BICUBIC)).size == (10, 10)


@pytest.fixture
def spoilt(root):
    """Nine images, of which the eighth is corrupt."""
    shutil.copytree(root / "val", "in")
    bad = sorted(Path("in").absolute().glob("*/*"))[7]
    bad.write_bytes(b"junk")
    return bad


def outputs_of(task, runs, overrides=None):
    """What each form of `predict` writes, by name."""
    forms = {"classification": [{"output": "out/labels.csv"}], "super_resolution": [{"output": "out"}]}
    forms["reid"] = [{"output": "out"}, {"output": "out", "gallery": "in"}]
    for form in forms[task]:
        predict(runs[task], overrides, input="in", **form)
    found = contents("out")
    shutil.rmtree("out")
    return found


@pytest.mark.parametrize("task", ["classification", "reid", "super_resolution"])
def test_an_unreadable_image_stops_predict_or_is_left_out_by_name(task, runs, spoilt, capsys):
    with pytest.raises(RecipeError, match=rf"(?s){spoilt}.*data\.skip_unreadable=true"):
        outputs_of(task, runs)
    assert sum(len(rows(path)) if path.suffix == ".partial" else 1 for path in contents("out")) in (7, 8)
    skipped = outputs_of(task, runs, SKIP | {"data.batch_size": 1, "data.workers": 2})
    printed = capsys.readouterr().out
    assert f"Left out 1 image(s) that cannot be read:\nCannot read {spoilt}" in printed
    assert "for 8 image(s)" in printed
    assert not [path for path in skipped if path.suffix == ".partial"]
    spoilt.unlink()
    expected = outputs_of(task, runs)
    assert skipped.keys() == expected.keys()
    assert outputs_of(task, runs, SKIP | {"data.batch_size": 1, "data.workers": 2}) == outputs_of(
        task, runs, {"data.batch_size": 1}
    )
    spoilt.write_bytes(b"junk")
    assert outputs_of(task, runs, SKIP) == expected


def test_predict_continues_after_a_kill_with_what_still_holds(run, root, monkeypatch):
    shutil.copytree(root / "val", "in")
    files = sorted(Path("in").absolute().glob("*/*"))
    line = ["predict", "checkpoint=run", "input=in", "output=out.csv", "data.batch_size=3"]
    with Job(*line, prepare=kill_in_the_third_batch) as job:
        assert job.wait() == [-signal.SIGKILL]
    journal = Path("out.csv.partial").read_bytes()
    assert [row[0] for row in rows("out.csv.partial")] == list(map(str, files[:6]))

    read, decoded = predictors.read_input, []
    monkeypatch.setattr(predictors, "read_input", lambda path, spec: decoded.append(path) or read(path, spec))
    shutil.copy(files[8], files[1])
    Path("out.csv.partial").write_bytes(journal[:-1])
    assert main(line) == 0
    assert decoded == [files[at] for at in (1, 5, 6, 7, 8)]
    assert not Path("out.csv.partial").exists()
    expected = load(run).predict(files)
    assert [(row[0], row[1]) for row in rows("out.csv")] == [(str(each.path), each.label) for each in expected]
    assert [float(row[2]) for row in rows("out.csv")] == pytest.approx([each.score for each in expected], abs=1e-5)

    decoded.clear()
    Path("out.csv.partial").write_bytes(journal)
    assert main([*line, "data.image_size=12"]) == 0
    assert decoded == files


def test_a_task_of_the_users_gets_the_same_rules(colours):
    shutil.copy(REPOSITORY / "tests/fixtures/release_0_1/notebook_task.py", "turning.py")
    Path("turns.yaml").write_text("task: turning.Turns\nmonitor: val/top1\ntrainer: {max_steps: 1, accelerator: cpu}")
    assert main(["train", "recipe=turns.yaml", f"data.root={colours}", "run_dir=run"]) == 0
    shutil.copytree(colours / "val/red", "in")
    Path("in/000.png").write_bytes(b"junk")
    for _ in range(2):
        assert len(rows(predict("run", SKIP, input="in", output="out.csv"))) == 32
    Path("out.csv").write_text("path,turns\nmine.png,1\n")
    with pytest.raises(RecipeError, match="overwrite=true"):
        predict("run", SKIP, input="in", output="out.csv")


def test_a_key_without_effect_is_named(run, root, capsys):
    def warnings(command, *keys):
        assert main([command, *keys]) == 0
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]

    predicting = ["predict", "checkpoint=run", f"input={root}/val", "output=out.csv"]
    assert warnings(*predicting, "machine=cpu", "data.workers=0", "data.image_size=8", "data.batch_size=2") == []
    assert warnings(*predicting, "optimizer.lr=1", "data.root=x", "trainer.precision=bf16", "augment.flip=0") == [
        "Warning: optimizer.lr, data.root, trainer.precision, augment.flip have no effect on predict."
    ]
    assert "runs on one device" in warnings(*predicting, "trainer.devices=2")[0]
    assert warnings("evaluate", "checkpoint=run", f"data.root={root}", "trainer.limit_val_batches=1") == []
    assert warnings("evaluate", "checkpoint=run", "trainer.precision=32", "score_in_fp32=false") == []
    assert warnings("evaluate", "checkpoint=run", "trainer.precision=32", "compile=true", "data.balance=1") == [
        "Warning: trainer.precision, compile, data.balance have no effect on evaluate."
    ]
    assert warnings("export", "checkpoint=run", "output=w.safetensors", "optimizer.lr=2") == [
        "Warning: optimizer.lr has no effect on export."
    ]
    assert warnings("protect", "checkpoint=run", "output=w.int8", "seed=1", "ema.decay=0.9") == [
        "Warning: ema.decay has no effect on protect."
    ]
    assert (
        "calibration_images has no effect"
        in warnings("protect", "checkpoint=w.int8", "output=w.int8", "calibration_images=4")[0]
    )
    assert "quality has no effect" in warnings("pack", f"input={root}", "output=packed", "quality=50")[0]


def test_train_and_check_name_a_key_without_effect_too(root, capsys):
    def warnings():
        return [line for line in capsys.readouterr().out.splitlines() if "no effect" in line]

    keys = {"data.root": root, "data.image_size": 8, "data.batch_size": 6, "trainer.limit_val_batches": 1}
    check("demo_classify", keys | {"optimizer.lr": 1, "augment.flip": 0})
    assert warnings() == ["Warning: optimizer.lr, augment.flip have no effect on check."]
    idle = {"ema.every": 2, "augment.magnitude": 3, "schedule.name": "cosine", "schedule.final_lr": 0.001}
    expected = [
        "Warning: ema.every has no effect without ema.decay.",
        "Warning: augment.magnitude has no effect without augment.policy=randaugment.",
    ]
    train_tiny(root, **keys, **idle)
    assert warnings() == expected
    line = ["train", "recipe=demo_classify", *as_arguments(tiny(root, **keys, **idle))]
    assert main(line) == 0
    assert warnings() == expected
    assert main([*line, "ema.decay=0.9", "augment.policy=randaugment"]) == 0
    assert warnings() == []


@pytest.mark.parametrize("in_memory", [2**31, 0])
def test_faults_decodes_its_set_once(in_memory, colours, monkeypatch):
    run, decoded = train_tiny(colours), []
    monkeypatch.setattr("lightning_recipes.exporting.data._IN_MEMORY_BYTES", in_memory)
    monkeypatch.setattr("lightning_recipes.commands.faults._draw", lambda *_: None)
    sample = ClassSamples.sample
    monkeypatch.setattr(ClassSamples, "sample", lambda self, *at: decoded.append(self.name) or sample(self, *at))
    results = faults(run, output="out", rates=0.1, repeats=3)
    assert decoded.count("val") == 101
    assert results[0].top1[0] == pytest.approx(evaluate(protect(run, output="w.int8")).metrics["val/top1"])
    decoded.clear()
    assert faults(run, {"data.workers": 2}, output="out", rates=0.1, repeats=3) == results
    assert decoded == []


def test_one_image_starts_no_worker(run, root, monkeypatch):
    monkeypatch.setattr("torch.utils.data.DataLoader", None)
    assert len(rows(predict(run, {"data.workers": 4}, input=root / "val/c0/0.bmp", output="one.csv"))) == 1


def test_pack_converts_by_the_pixel_range_and_warns_without_one(capsys):
    for name in "ab":
        Path("deep/train", name).mkdir(parents=True)
        Image.fromarray(np.array([[0, 1023]], np.uint16)).save(f"deep/train/{name}/0.png")
    pack("deep", "flat", {"decoded": True})
    assert "'pixel_range=[0,1023]'" in capsys.readouterr().out
    images = read_database(pack("deep", "full", {"pixel_range": [0, 1023]}) / "train", print).images
    assert np.asarray(read_image(images.source(0), 1)).tolist() == [[0, 255]]


def test_one_image_imports_nothing_that_only_training_needs(root):
    arguments = [f"checkpoint={REPOSITORY}/tests/fixtures/run_v1", f"input={root}/val/c0/0.bmp", "output=one.csv"]
    script = (
        f"import sys; from lightning_recipes.cli import main; main(['predict', *{arguments}]); "
        "print(sys.modules.keys() & {'pytorch_lightning', 'timm', 'torchmetrics'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "set()"
    assert len(rows("one.csv")) == 1
