import csv
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from lightning_recipes import RecipeError, evaluate, export, load, predict, protect, train
from lightning_recipes.classification.predictor import Classifier
from lightning_recipes.cli import main
from lightning_recipes.core.predictor import OnnxForm
from lightning_recipes.data.images import for_scoring, read_image
from lightning_recipes.exporting import graphs
from support import brightness
from support.int8 import train_float, train_from
from support.runs import REPOSITORY


@pytest.fixture(scope="module")
def run(colours, tmp_path_factory):
    return train_float(colours, run_dir=tmp_path_factory.mktemp("run"))


def both_outputs(path, model, colours):
    """onnxruntime's and ours on the validation images, and the kinds of node that onnxruntime ran."""
    images = torch.stack([for_scoring(read_image(file), model.spec) for file in colours.glob("val/*/*")])
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    [logits] = onnxruntime.InferenceSession(path, options).run(["logits"], {"images": (images / 255).numpy()})
    return logits, model(images).detach().numpy(), Counter(n.op_type for n in onnx.load("optimized.onnx").graph.node)


def test_a_float_run_exports_quietly_and_describes_itself(run, colours, capfd):
    assert main(["export", f"checkpoint={run.dir}", "output=model.onnx"]) == 0
    printed = capfd.readouterr()
    assert printed.err == ""
    assert re.search(rf"val/top1 +{run.metrics['val/top1']:.4f} +{run.metrics['val/top1']:.4f}", printed.out)
    theirs, ours, _ = both_outputs("model.onnx", load(run.dir), colours)
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load("model.onnx").metadata_props}
    assert metadata["classes"] == ["blue", "green", "red"]
    assert {"size": [12, 12], "range": [0, 1], "layout": "NCHW"}.items() <= metadata["input"].items()
    assert b"site-packages" not in Path("model.onnx").read_bytes()


def test_the_manuals_example_needs_no_torch_and_gives_predicts_results_for_turned_photos(run, colours):
    example = (REPOSITORY / "docs/export.md").read_text().partition("```python")[2].partition("```")[0]
    export(run, {"trainer.limit_val_batches": 0}, output="model.onnx")
    Path("photos").mkdir()
    for number, file in enumerate(sorted(colours.glob("val/*/*"))[::5]):
        image, exif = Image.open(file).resize((17 + 5 * number, 31)), Image.Exif()
        image.paste("white", (0, 0, 9, 9))
        exif[0x0112] = 1 + number % 8
        image.save(f"photos/{number:02}.jpg", exif=exif)
    rows = list(csv.DictReader(predict("model.onnx", input="photos", output="labels.csv").read_text().splitlines()))
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'torchvision', 'lightning_recipes', 'onnx']))\n"
    said = subprocess.check_output([sys.executable, "-c", blocked + example, *(row["path"] for row in rows)], text=True)
    found = [line.split()[-2:] for line in said.splitlines()]
    assert [label for label, _ in found] == [row["label"] for row in rows]
    assert [float(score) for _, score in found] == pytest.approx([float(row["score"]) for row in rows], abs=6e-4)
    assert len({row["label"] for row in rows}) == 3


@pytest.mark.parametrize(("precision", "kind"), [("fp16", onnx.TensorProto.FLOAT16), ("int8", onnx.TensorProto.INT8)])
def test_smaller_precisions_store_such_weights_and_are_scored_as_they_run(run, colours, capsys, precision, kind):
    assert main(["export", f"checkpoint={run.dir}", "output=model.onnx", f"precision={precision}", "opset=20"]) == 0
    printed, model = capsys.readouterr().out, onnx.load("model.onnx")
    onnx.checker.check_model(model)
    assert {entry.domain: entry.version for entry in model.opset_import}[""] == 20
    kernels = {tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) == 4 and tensor.dims[0] > 1}
    assert kernels & {kind, onnx.TensorProto.FLOAT} == {kind}
    theirs, ours, kinds = both_outputs("model.onnx", load(run.dir), colours)
    assert 0 < np.linalg.norm(theirs - ours) < 0.05 * np.linalg.norm(ours)
    assert bool(kinds["QLinearConv"]) == (precision == "int8")
    labels = torch.tensor([load(run).classes.index(file.parent.name) for file in colours.glob("val/*/*")])
    loss = float(torch.nn.functional.cross_entropy(torch.from_numpy(theirs), labels))
    scores = evaluate("model.onnx").metrics
    assert scores["val/loss"] == pytest.approx(loss, rel=1e-3)
    assert re.search(rf"val/loss +{run.metrics['val/loss']:.4f} +{scores['val/loss']:.4f}", printed)


def test_a_damaged_file_is_refused_or_gives_the_original_and_one_saved_again_opens(run, colours):
    export(run, {"trainer.limit_val_batches": 0}, output="model.onnx", opset=17)
    assert onnx.load("model.onnx").opset_import[0].version == 17
    onnx.checker.check_model("model.onnx")
    content, image = Path("model.onnx").read_bytes(), next(colours.glob("val/*/*"))
    expected, generator, refused = load("model.onnx").predict([image]), np.random.default_rng(0), 0
    for place in [*generator.integers(len(content), size=30), *range(-16, 0, 3)]:
        damaged = bytearray(content)
        damaged[place] ^= 1 << generator.integers(8)
        Path("damaged.onnx").write_bytes(damaged)
        try:
            found = load("damaged.onnx").predict([image])
        except RecipeError:
            refused += 1
        else:
            assert found == expected
    assert refused >= 30
    onnx.save(onnx.load("model.onnx"), "again.onnx")
    assert load("again.onnx").predict([image]) == expected


def test_a_file_of_the_first_release_is_scored_and_predicts(run, colours):
    model = onnx.load(export(run, {"trainer.limit_val_batches": 0}, output="model.onnx"))
    released = {e.key: e.value for e in model.metadata_props if e.key in ("format_version", "input", "classes")}
    onnx.helper.set_model_props(model, released)
    onnx.save(model, "model.onnx")
    assert evaluate("model.onnx", {"data.root": colours}).metrics["val/top1"] == run.metrics["val/top1"]
    assert load("model.onnx").predict(next(colours.glob("val/red/*")))[0].label == "red"


def test_what_an_onnx_file_cannot_do_is_refused_with_the_cause(run, capsys):
    path = export(run, {"data.root": None, "trainer.precision": "16-mixed"}, output="model.onnx")
    assert "precision=fp16" in capsys.readouterr().out
    for command in (export, protect):
        with pytest.raises(RecipeError, match="is an export already"):
            command(path, output="again.onnx")
    with pytest.raises(RecipeError, match="is part of the graph"):
        evaluate(path, {"data.image_size": 32})
    with pytest.raises(RecipeError, match="calibrates on training images"):
        export(run, {"data.root": None}, output="small.onnx", precision="int8")
    with pytest.raises(RecipeError, match=r"needs an \.onnx file"):
        export(run, output="small.safetensors", precision="int8")
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {e.key: e.value for e in model.metadata_props} | {"format_version": "2"})
    onnx.save(model, "newer.onnx")
    del model.metadata_props[:]
    onnx.save(model, "foreign.onnx")
    Path("cut.onnx").write_bytes(path.read_bytes()[:999])
    for name, cause in {"newer": "version 2", "foreign": "lacks the metadata", "cut": "cut off"}.items():
        with pytest.raises(RecipeError, match=rf"{name}\.onnx.*{cause}"):
            load(f"{name}.onnx")


def test_an_int8_run_is_computed_in_integers_with_its_own_weights(run, colours):
    throttled = train_from(run, "wot")
    model, path = load(throttled.dir), export(throttled.dir, output="model.onnx")
    onnx.checker.check_model(path, full_check=True)
    theirs, ours, kinds = both_outputs(path, model, colours)
    assert (kinds["QLinearConv"], kinds["QGemm"], kinds["QLinearAdd"]) == (4, 1, 1)
    assert not kinds.keys() & {"Conv", "FusedConv", "Gemm", "BatchNormalization"}
    assert np.linalg.norm(theirs - ours) < 0.03 * np.linalg.norm(ours)
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    assert any(np.array_equal(array, model.network.last.integers) for array in arrays)


def test_a_protected_file_with_float_activations_exports_exactly(run, colours):
    protected = protect(run.dir, {"data.root": None}, output="model.int8")
    theirs, ours, kinds = both_outputs(export(protected, output="model.onnx"), load(protected), colours)
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
    assert "QuantizeLinear" not in kinds


def test_a_file_that_disagrees_with_pytorch_is_not_written(run, monkeypatch):
    def spoil(model):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Neg"

    monkeypatch.setattr(Classifier, "onnx_form", lambda self: OnnxForm("logits", {}, finish=spoil))
    Path("model.onnx").write_text("earlier")
    with pytest.raises(RecipeError, match="differ from PyTorch's"):
        export(run.dir, output="model.onnx", overwrite=True)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("model.onnx", "earlier")]


def test_other_formats_are_refused_and_a_task_from_outside_exports(run, colours):
    with pytest.raises(RecipeError, match=r"should name an \.onnx or a \.safetensors file"):
        export(run.dir, output="model.pt")
    Path("brightness.yaml").write_text(brightness.RECIPE)
    other = train("brightness.yaml", {"data.root": colours, "data.batch_size": 48, "trainer.accelerator": "cpu"})
    assert onnxruntime.InferenceSession(export(other.dir, output="model.onnx")).get_outputs()[0].shape == ["batch", 1]
    with pytest.raises(RecipeError, match="a task of your own"):
        load("model.onnx")
    with pytest.raises(RecipeError, match="Only classifiers"):
        protect(other.dir, output="model.int8")


def test_a_resnet_needs_nothing_that_older_runtimes_lack(colours):
    keys = {"data.root": colours, "model.pretrained": False, "data.image_size": 32, "trainer.max_steps": 1}
    run = train("finetune", keys | {"model.args.channels": [16] * 4, "data.workers": 0}).dir
    for precision, opset, version in (("fp32", 13, 7), ("int8", 18, 8)):
        model = onnx.load(
            export(run, {"trainer.limit_val_batches": 0}, output="m.onnx", opset=opset, precision=precision)
        )
        onnx.checker.check_model(model, full_check=True)
        assert model.ir_version == version
        assert not {"Expand", "Shape", "Gather"} & {node.op_type for node in model.graph.node}
        first, _, last = onnxruntime.InferenceSession("m.onnx").run(None, {"images": np.ones((2, 3, 32, 32), "f4")})
        assert first.shape == (2, 3)
        np.testing.assert_array_equal(first, last)


def test_fp16_leaves_onnxruntimes_own_choice_of_operators_in_fp32():
    given, axis = onnx.helper.make_tensor_value_info, onnx.numpy_helper.from_array(np.array(0), "axis")
    node = onnx.helper.make_node("CumSum", ["x", "axis"], ["y"])
    graph = onnx.helper.make_graph([node], "sum", [given("x", 1, [4000])], [given("y", 1, [4000])], [axis])
    model = graphs.to_fp16(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=8)
    )
    kinds = {value.name: value.type.tensor_type.elem_type for value in (*model.graph.value_info, *model.graph.input)}
    assert [kinds[node.input[0]] for node in model.graph.node if node.op_type == "CumSum"] == [onnx.TensorProto.FLOAT]
