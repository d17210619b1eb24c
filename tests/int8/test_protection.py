import csv
import json
import shutil
import struct
import zlib
from pathlib import Path

import pytest
import torch
from PIL import Image

from lightning_recipes import RecipeError, evaluate, export, faults, load, predict, protect
from lightning_recipes.cli import main
from support.classification import write_classes
from support.int8 import integers_of, large, train_float, train_from
from support.runs import REPOSITORY, assert_identical, weights

CPU = {"trainer.accelerator": "cpu"}


@pytest.fixture(scope="module")
def protected(int8_runs, tmp_path_factory):
    return protect(int8_runs["wot"].dir, CPU, output=tmp_path_factory.mktemp("protected") / "model.int8")


def header_of(path):
    raw = path.read_bytes()
    [size] = struct.unpack_from("<I", raw, 16)
    return json.loads(raw[20 : 20 + size]), 20 + size


def damaged(path, *bits):
    """A copy with flips, counted from the end of the header."""
    raw, start = bytearray(path.read_bytes()), header_of(path)[1]
    for bit in bits:
        raw[start + bit // 8] ^= 1 << bit % 8
    Path("damaged.int8").write_bytes(raw)
    return Path("damaged.int8")


def state(path):
    return load(path).network.state_dict()


def test_the_file_holds_the_scored_integers_at_one_byte_each(protected, int8_runs, colours):
    run = int8_runs["wot"]
    assert_identical(state(protected), state(run.dir))
    assert evaluate(protected, CPU).metrics["val/loss"] == run.metrics["val/loss"]
    header, start = header_of(protected)
    integers = integers_of(weights(run, "best"))
    assert any(tensor.numel() % 8 for tensor in integers.values())
    # Read as the docs describe it: but for bit 6 of seven bytes in eight, the bytes are the weights.
    body = torch.frombuffer(bytearray(protected.read_bytes()), dtype=torch.int8)[start:]
    for entry in header["parts"][0]["tensors"]:
        expected = integers.pop(entry["name"]).flatten()
        assert torch.equal(body[: len(expected)] | 0x40, expected | 0x40)
        body = body[-(-len(expected) // 8) * 8 :]
    assert not integers
    tables = [predict(model, CPU, input=colours / "val", output=f"{n}.csv") for n, model in enumerate([protected, run])]
    assert tables[0].read_text() == tables[1].read_text()


def test_single_errors_anywhere_are_corrected_and_reported(protected, capsys):
    last = 8 * (protected.stat().st_size - header_of(protected)[1]) - 1
    bad = damaged(protected, 7, 64 + 6, 200, last - 2000, last)
    capsys.readouterr()
    assert_identical(state(bad), state(protected))
    assert capsys.readouterr().out.count("Corrected 5 flipped bit(s)") == 1
    assert evaluate(bad, CPU).details["file"] == {"activations": "int8", "corrected": 5, "zeroed": {}, "wrong": []}
    assert protect(bad, CPU, output=bad).read_bytes().endswith(protected.read_bytes()[header_of(protected)[1] :])


def test_a_double_error_is_zeroed_and_reported_by_each_command(protected, colours, capsys):
    bad, expected = damaged(protected, 64 + 3, 64 + 40), state(protected)
    first = expected["stem.0.integers"] = expected["stem.0.integers"].contiguous()
    first.view(-1)[8:16] = 0
    assert_identical(state(bad), expected)
    for command in (["evaluate"], ["predict", f"input={colours / 'val/red'}", "output=out.csv"]):
        capsys.readouterr()
        assert main([*command, f"checkpoint={bad}"]) == 0
        assert "double error and were zeroed, in stem.0.integers" in capsys.readouterr().out
    with pytest.raises(RecipeError, match="would hide them"):
        protect(bad, CPU, output="again.int8")


def test_three_flips_in_a_block_do_not_pass_for_one(protected):
    assert evaluate(damaged(protected, 0, 1, 2), CPU).details["file"]["wrong"] == ["stem.0.integers"]


def test_a_bad_header_a_cut_off_file_and_a_newer_version_each_have_a_message(protected):
    raw, end = protected.read_bytes(), header_of(protected)[1]
    newer = struct.pack("<I", 2) + raw[16:end]
    cases = [
        *(
            (raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :], "fails its checksum")
            for at in (0, 9, 12, 16, 50, end - 1)
        ),
        (raw[:10], "cut off"),
        (raw[:100], "cut off"),
        (raw[:-1], "cut off"),
        (raw + b"\0", "damaged"),
        (raw[:8] + struct.pack("<I", zlib.crc32(newer)) + newer + raw[end:], "format version 2"),
    ]
    for content, words in cases:
        Path("bad.int8").write_bytes(content)
        with pytest.raises(RecipeError, match=words):
            load("bad.int8")


@pytest.mark.parametrize("source", ["float", "qat"])
def test_other_runs_are_fitted_with_no_training(source, float_run, int8_runs, capsys):
    run = float_run if source == "float" else int8_runs["qat"]
    assert main(["protect", f"checkpoint={run.dir}", "output=model.int8", "trainer.accelerator=cpu"]) == 0
    printed, result = capsys.readouterr().out, evaluate("model.int8", CPU)
    assert f"{run.metrics['val/top1']:.4f}\nTop-1 after (protected): {result.metrics['val/top1']:.4f}" in printed
    assert result.metrics["val/loss"] == pytest.approx(run.metrics["val/loss"], abs=0.02)
    assert result.details["file"]["activations"] == "int8"
    assert sum(map(large, integers_of(state("model.int8")).values())) == 0


def test_without_training_images_activations_stay_float_and_the_file_says_so(float_run, colours, capsys):
    shutil.copytree(colours / "val", "scored/val")
    for root, scored in ((None, False), ("scored", True)):
        path = protect(float_run.dir, CPU | {"data.root": root}, output="model.int8")
        assert header_of(path)[0]["activations"] == "float"
        assert ("Top-1 after" in capsys.readouterr().out) == scored
    images = torch.rand(4, 3, 12, 12)
    torch.testing.assert_close(load(path)(images), load(float_run.dir)(images), atol=0.1, rtol=0)
    assert "activations of model.int8 are float" in capsys.readouterr().out
    assert header_of(protect(path, CPU | {"data.root": colours}, output="later.int8"))[0]["activations"] == "int8"


def test_data_without_splits_keeps_the_runs_own_and_a_run_outlives_its_data(colours, capsys):
    shutil.copytree(colours / "val", "flat")
    run = train_float("flat", trainer__max_epochs=1)
    assert evaluate(protect(run.dir, CPU, output="model.int8"), CPU).metrics["val/count"] == run.metrics["val/count"]
    assert f"Calibrated on {101 - run.metrics['val/count']} training images" in capsys.readouterr().out
    shutil.rmtree("flat")
    assert header_of(protect(run.dir, CPU, output="model.int8"))[0]["activations"] == "float"
    assert "no longer in" in capsys.readouterr().out


@pytest.mark.parametrize(("write", "name"), [(protect, "model.int8"), (export, "model.onnx")])
def test_a_file_knows_its_runs_held_out_photos_in_another_place(write, name, tmp_path, capsys):
    write_classes(tmp_path / "flat", {"blue": 10, "red": 10}, size=(90, 90))  # The first hash read 16 kB of a file.
    run = train_float("flat", trainer__max_epochs=1, data__batch_size=4)
    path = write(run.dir, CPU, output=name)
    capsys.readouterr()
    assert evaluate(path, CPU | {"data.root": shutil.move("flat", "moved")}).metrics["val/count"] == 4
    assert "Warning" not in capsys.readouterr().out


def test_a_file_of_version_1_still_opens():
    model = load(REPOSITORY / "tests/fixtures/protected_v1.int8")
    expected = json.loads((REPOSITORY / "tests/fixtures/protected_v1.json").read_text())
    assert model.classes == expected["classes"]
    logits = model(torch.linspace(0, 1, 3 * 12 * 12).view(1, 3, 12, 12))[0]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=0.02)


def test_training_can_start_from_a_protected_file(protected, int8_runs):
    run = train_from(protected, "wot", trainer__max_epochs=1)
    assert run.metrics["val/top1_start"] == int8_runs["wot"].metrics["val/top1"]


def test_bad_input_is_refused_and_nothing_is_lost(float_run, protected):
    best = float_run.dir / "checkpoints/best.ckpt"
    for command, overrides, output, words in [
        (protect, {}, best, "is not a protected file"),
        (protect, {}, float_run.dir, "it is a folder"),
        (protect, {"data.root": "nowhere"}, "model.int8", "nowhere does not exist"),
        (protect, {"data.val_root": "nowhere"}, "model.int8", "nowhere does not exist"),
        (faults, {}, best, "not a folder"),
        (faults, {"data.root": None}, "out", "needs a validation set"),
        (faults, {"rates": [2]}, "out", "rates"),
        (faults, {"schemes": "ecc"}, "out", "'secded' or 'in_place'"),
    ]:
        with pytest.raises(RecipeError, match=words):
            command(float_run.dir, CPU | overrides, output=output)
    assert not list(Path().iterdir())


def test_faults_compares_four_schemes_on_the_same_seeded_flips(protected, int8_runs):
    line = [
        "faults",
        f"checkpoint={protected}",
        "output=out",
        "rates=[1e-3,5e-2]",
        "repeats=3",
        "trainer.accelerator=cpu",
    ]
    assert main(line) == 0
    rows = list(csv.DictReader(Path("out/faults.csv").read_text().splitlines()))
    costs = {row["scheme"]: float(row["space_cost"]) for row in rows}
    assert costs == {"none": 0, "parity": 0.125, "secded": 0.125, "in_place": 0}
    assert {float(row["top1_mean"]) for row in rows[:4]} == {int8_runs["wot"].metrics["val/top1"]}
    assert len(Path("out/trials.csv").read_text().splitlines()) == 1 + 3 * len(rows) == 1 + 3 * 12
    with Image.open("out/faults.png") as picture:
        assert picture.width > 500

    results = faults(protected, CPU, output="again", rates=[5e-2, 1e-3], repeats=3)
    assert Path("again/trials.csv").read_text() == Path("out/trials.csv").read_text()
    found = {(result.scheme, result.rate): result for result in results}
    assert found["none", 1e-3].flips == found["in_place", 1e-3].flips
    assert len(set(found["none", 5e-2].flips)) > 1
    assert sum(found["in_place", 1e-3].wrong_weights) < sum(found["none", 1e-3].wrong_weights)
    assert found["none", 5e-2].mean < found["none", 0].mean
