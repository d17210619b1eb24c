import json
from importlib import import_module

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torchvision

from lightning_recipes import evaluate, export, load, load_recipe, train
from support.runs import assert_identical


def small_run(recipe, folder, **more):
    config = load_recipe(recipe)
    overrides, image = import_module(f"support.{config.task}").small(config, folder)
    return train(recipe, {"trainer.max_steps": 2, "trainer.precision": 32} | overrides | more), image


def test_an_upscaler_takes_any_height_and_width(tmp_path):
    run, _ = small_run("div2k_rcan", tmp_path / "data")
    session, model = onnxruntime.InferenceSession(export(run, output="model.onnx")), load(run)
    assert json.loads(session.get_modelmeta().custom_metadata_map["scale"]) == model.scale
    pixels = np.random.default_rng(0).integers(256, size=(23, 71, 3), dtype=np.uint8)
    [upscaled] = session.run(["upscaled"], {"images": pixels.transpose(2, 0, 1)[None] / np.float32(255)})[0]
    np.testing.assert_allclose(upscaled.transpose(1, 2, 0) * 255, model.predict(pixels)[0].pixels, atol=0.51)


def test_embeddings_equal_predicts_and_the_backbone_loads_plainly(tmp_path):
    run, _ = small_run("reid_small", tmp_path / "data")
    session, model = onnxruntime.InferenceSession(export(run, output="model.onnx")), load(run)
    pixels = np.random.default_rng(0).integers(256, size=(*model.spec.size, 3), dtype=np.uint8)
    [vector] = session.run(["embeddings"], {"images": pixels.transpose(2, 0, 1)[None] / np.float32(255)})[0]
    np.testing.assert_allclose(vector, model.predict(pixels)[0].vector, atol=1e-4)
    saved = safetensors.torch.load_file(export(run, output="model.safetensors"))
    left = timm.create_model("resnet18", num_classes=0).load_state_dict(saved, strict=False)
    assert left.missing_keys == []
    assert {key.partition(".")[0] for key in left.unexpected_keys} <= {"project", "neck"}


@pytest.mark.parametrize(
    ("recipe", "name", "plain"),
    [
        ("imagenet_resnet", "squeezenet1_1", lambda: torchvision.models.squeezenet1_1(num_classes=2)),
        ("imagenet_resnet", "timm/test_resnet", lambda: timm.create_model("test_resnet", num_classes=2)),
        ("demo_int8", "timm/test_resnet", lambda: timm.create_model("test_resnet", num_classes=2)),
    ],
)
def test_safetensors_load_into_the_plain_network(recipe, name, plain, tmp_path):
    run, _ = small_run(recipe, tmp_path / "data", **{"model.name": name})
    path, network, model = export(run, output="weights.safetensors"), plain(), load(run)
    network.load_state_dict(safetensors.torch.load_file(path))
    for key, layer in network.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            assert_identical(layer.weight.data, model.network.get_submodule(key).weight.data)
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["classes"]) == model.classes


@pytest.mark.parametrize(
    ("recipe", "more", "integers"),
    [
        ("sr_small", {}, "QuantizeLinear"),
        ("reid_small", {"scoring.flip": True, "model.stages": 1}, "QuantizeLinear"),
        ("imagenet_resnet", {"model.name": "timm/test_vit", "model.args.depth": 1}, "MatMulInteger"),
    ],
)
def test_each_task_scores_its_onnx_file_and_goes_to_int8(recipe, more, integers, tmp_path):
    run, image = small_run(recipe, tmp_path / "data", **more)
    unscored = {"trainer.limit_val_batches": 0}
    path = export(run, unscored, output="model.onnx")
    assert evaluate(path).metrics == pytest.approx(evaluate(run).metrics, rel=1e-3)
    small = export(run, unscored, output="int8.onnx", precision="int8")
    assert integers in {node.op_type for node in onnx.load(small).graph.node}
    ours, theirs = (output_for(image, load(model)) for model in (run, small))
    assert 0 < (theirs - ours).norm() < 0.15 * ours.norm()


def output_for(image, model):
    return next(model.outputs([image])) if model.spec.size else torch.from_numpy(model.predict(image)[0].pixels).float()


def test_safetensors_in_fp16_hold_the_rounded_weights(tmp_path, capsys):
    run, _ = small_run("sr_small", tmp_path / "data")
    saved = safetensors.torch.load_file(export(run, output="weights.safetensors", precision="fp16"))
    assert_identical(saved, {key: tensor.half() for key, tensor in load(run).network.state_dict().items()})
    assert "val/psnr" in capsys.readouterr().out.partition("Wrote")[2]


@pytest.mark.parametrize(("loss", "warns"), [(0.05, False), (0.3, True)])
def test_psnr_is_held_to_a_tenth_of_a_decibel(loss, warns, tmp_path, monkeypatch, capsys):
    run, _ = small_run("demo_sr", tmp_path / "data")
    scores = iter([{"val/psnr": 35.0}, {"val/psnr": 35.0 - loss}])
    monkeypatch.setattr("lightning_recipes.engine.trainer.score", lambda *_: next(scores))
    export(run, output="half.safetensors", precision="fp16")
    assert ("well below" in capsys.readouterr().out) == warns
