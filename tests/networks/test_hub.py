import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from lightning_recipes import RecipeError, evaluate, export, load, train
from lightning_recipes.data.images import for_scoring
from lightning_recipes.networks.preprocessing import Normalize
from lightning_recipes.networks.weights import load_weights, read_weights
from lightning_recipes.networks.zoo import find_architecture
from lightning_recipes.schema.recipe import ModelConfig
from support import reid
from support.classification import tiny
from support.hub import write_model

KINDS = ("dinov2", "vit", "resnet")


def published(name, classes=5, size=None, **keys):
    architecture = find_architecture(ModelConfig(name=str(name), pretrained=True, **keys))
    spec = architecture.spec().overridden(size=size)
    return architecture.build(classes, spec, pretrained=True, keep_head=True).eval(), spec


def named(settings, name):
    return {key: value for key, value in settings.items() if key != "model._target_"} | {
        "model.name": name,
        "model.pretrained": True,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_photo_gives_what_its_own_library_gives(kind):
    theirs, processor = write_model("model", kind)
    ours, spec = published("model")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (5, 5, 3), np.uint8)).resize((40, 40))
    pixels = processor(photo, return_tensors="pt")["pixel_values"]
    prepared = Normalize(spec)(torch.as_tensor(for_scoring(photo, spec))[None])
    # The two libraries round a resized pixel differently.
    torch.testing.assert_close(prepared, pixels, atol=1.01 / 255 / min(spec.std), rtol=0)
    if kind == "dinov2":
        tokens = theirs(pixels).last_hidden_state
        ours.classifier = torch.nn.Identity()
        torch.testing.assert_close(ours(pixels), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    else:
        torch.testing.assert_close(ours(pixels), theirs(pixels).logits)


def test_a_transformer_takes_another_size():
    theirs, _ = write_model("model", "vit")
    pixels = torch.randn(2, 3, 24, 12)
    expected = theirs(pixels, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(published("model", size=(24, 12))[0](pixels), expected)


def test_a_folder_that_timm_saved():
    theirs = timm.create_model("test_vit", num_classes=5).eval()
    timm.models.save_for_hf(theirs, "model", model_config={"num_classes": 5}, safe_serialization=True)
    ours, spec = published("model")
    pixels = torch.randn(1, 3, *spec.size)
    assert (spec.size, spec.mean) == ((160, 160), (0.5, 0.5, 0.5))
    torch.testing.assert_close(ours(pixels), theirs(pixels))
    assert published("model", size=32)[0](torch.zeros(1, 3, 32, 32)).shape == (1, 5)


def test_a_transformer_that_timm_saved_with_its_size_takes_another():
    args = {"img_size": 32, "depth": 1}
    theirs = timm.create_model("vit_tiny_patch16_224", num_classes=5, **args).eval()
    timm.models.save_for_hf(theirs, "model", model_args=args, safe_serialization=True)
    theirs.set_input_size((48, 32))
    pixels = torch.randn(1, 3, 48, 32)
    torch.testing.assert_close(published("model", size=(48, 32))[0](pixels), theirs(pixels))


@pytest.mark.parametrize("kind", KINDS)
def test_the_weight_file_of_a_model_loads_by_itself(kind):
    write_model("model", kind)
    (expected, spec), weights = published("model"), read_weights(Path("model/model.safetensors"))
    architecture, pixels = find_architecture(ModelConfig(name="model")), torch.randn(2, 3, 16, 16)
    ours = architecture.build(4, spec, pretrained=False).eval()
    with pytest.raises(RecipeError, match=r"init_exclude=\[classifier"):
        load_weights(ours, weights)
    load_weights(ours, weights, ["classifier"])
    ours.classifier = expected.classifier
    torch.testing.assert_close(ours(pixels), expected(pixels))


def test_a_weight_file_as_teacher_and_as_backbone(colours, tmp_path):
    theirs, _ = write_model("model", "vit", classes=3)
    file = "model/model.safetensors"
    assert train("demo_classify", tiny(colours, teacher__name="model", teacher__init_from=file)).metrics
    settings = reid.tiny(reid.write_market(tmp_path / "people"), init_from=file, model__freeze=True)
    run = train("demo_reid", named(settings, "model"))
    torch.testing.assert_close(load(run).network.backbone.vit.state_dict(), theirs.vit.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_opens_and_exports_without_the_model_it_came_from(kind, colours):
    write_model("model", kind)
    settings = named(tiny(colours, data__image_size=16, trainer__max_epochs=1, run_dir="run", resume="auto"), "model")
    run = train("finetune", settings)
    shutil.rmtree("model")
    assert train("finetune", settings).metrics == run.metrics
    assert evaluate(run).metrics["val/loss"] == pytest.approx(run.metrics["val/loss"], abs=1e-5)
    model, pixels = load(run), torch.randint(0, 255, (3, 3, 16, 16), dtype=torch.uint8)
    session = onnxruntime.InferenceSession(export(run, output="model.onnx"))
    (given,) = session.get_inputs()
    output = session.run(
        None, {given.name: pixels.numpy() if "uint8" in given.type else pixels.numpy() / np.float32(255)}
    )
    np.testing.assert_allclose(output[0], model(pixels).detach(), atol=1e-3)


def test_as_a_backbone_for_reid(tmp_path):
    write_model("model")
    reid.write_market(tmp_path / "people")
    run = train("demo_reid", named(reid.tiny(tmp_path / "people", data__image_size=[16, 8]), "model"))
    shutil.rmtree("model")
    assert evaluate(run).metrics == pytest.approx(run.metrics)
    assert run.result.start.keys() == run.metrics.keys()


def test_code_that_comes_with_a_model_is_never_run():
    write_model("model", "vit")
    Path("model/own.py").write_text("open('ran', 'w')")
    config = json.loads(Path("model/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    Path("model/config.json").write_text(json.dumps(config))
    assert type(published("model")[0]).__name__ == "ViTForImageClassification"
    Path("model/config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(RecipeError, match="needs code of its own"):
        published("model")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [({"num_hidden_layer": 1}, "Did you mean num_hidden_layers"), ({"hidden_size": 8}, "do not fit")],
)
def test_bad_arguments(args, message):
    write_model("model", "vit")
    with pytest.raises(RecipeError, match=message):
        published("model", args=args)


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_a_file_that_lacks_part_of_the_body_is_refused(library):
    if library == "timm":
        timm.models.save_for_hf(timm.create_model("test_vit", num_classes=5), "model", safe_serialization=True)
    else:
        write_model("model", "resnet")
    tensors = safetensors.torch.load_file("model/model.safetensors")
    lost = [key for key in sorted(tensors) if tensors[key].ndim > 1 and ".1." in key][-1]
    kept = {key: tensor.clone() for key, tensor in tensors.items() if key != lost}
    safetensors.torch.save_file(kept, "model/model.safetensors")
    architecture = find_architecture(ModelConfig(name="model", pretrained=True))
    with pytest.raises(RecipeError, match=f"(?s)do not fit its config.*{lost}"):
        architecture.build(3, architecture.spec(), pretrained=True)


def test_a_new_last_norm_is_named(capsys):
    timm.models.save_for_hf(timm.create_model("test_vit", num_classes=5), "model", safe_serialization=True)
    architecture = find_architecture(ModelConfig(name="model", pretrained=True, args={"global_pool": "avg"}))
    architecture.build(3, architecture.spec(), pretrained=True)
    assert "without a head. The file has no fc_norm" in capsys.readouterr().out


@pytest.mark.parametrize("gated", ["config.json", "model.safetensors"])
def test_a_gated_model_asks_to_log_in(gated, monkeypatch, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        try:
            with pytest.raises(RecipeError, match=r"is gated.*hf auth login"):
                published("someone/model" if gated == "config.json" else "timm/test_resnet.r160_in1k")
        finally:
            server.shutdown()
