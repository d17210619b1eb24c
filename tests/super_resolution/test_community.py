from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from spandrel import ModelLoader
from spandrel.architectures import ESRGAN, SPAN, Compact, DnCNN, DRUNet, MixDehazeNet
from torch import nn

from lightning_recipes import Interrupted, RecipeError, evaluate, export, load, load_recipe, train
from lightning_recipes.super_resolution.module import SuperResolutionModule
from support.runs import CARRY_ON, assert_identical, stop_at, weights
from support.super_resolution import Blocks, photo, tiny, write_photos

NETWORKS = {
    "Compact": lambda: Compact.Compact(num_feat=8, num_conv=2, upscale=3),
    "SPAN": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=4, upscale=2, norm=False),
    "ESRGAN": lambda: ESRGAN.ESRGAN(in_nc=12, num_filters=8, num_blocks=1, scale=4, shuffle_factor=2),
    "DnCNN": lambda: DnCNN.DnCNN(in_nc=1, out_nc=1, nc=4, nb=8, act_mode="R"),
    "DRUNet": lambda: DRUNet.DRUNet(in_nc=4, out_nc=3, nc=[4, 4, 4, 4], nb=2),
    "MixDehazeNet": lambda: MixDehazeNet.MixDehazeNet(embed_dims=[8] * 5, depths=[1] * 5),
}


def their_file(name, file="theirs.pth", wrapper="params_ema"):
    torch.manual_seed(0)
    torch.save({wrapper: NETWORKS[name]().state_dict()}, file)
    return file


def in_spandrel(file, pixels):
    output = ModelLoader().load_from_file(file)(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    return output[0].permute(1, 2, 0).numpy() * 255


def assert_same_pixels(model, file, channels=3, **overrides):
    predictor = load(model, overrides)
    for size in ((21, 18), (3, 5)):
        pixels = photo(*size, channels)
        np.testing.assert_allclose(predictor.predict(pixels)[0].pixels, in_spandrel(file, pixels), atol=0.51)


def short(photos, **more):
    keys = {key: value for key, value in tiny(photos, **more).items() if not key.startswith("model.")}
    return keys


@pytest.mark.parametrize("name", list(NETWORKS))
def test_a_file_opens_with_no_architecture_named_and_gives_spandrels_pixels(name, capsys):
    file = their_file(name, wrapper="net" if name == "DnCNN" else "params")
    assert_same_pixels(file, file, 1 if name == "DnCNN" else 3)
    assert f"spandrel reads theirs.pth as {name}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["Compact", "SPAN", "DnCNN"])
def test_tiles_add_up_to_the_whole_image(name):
    images = torch.rand(1, 1 if name == "DnCNN" else 3, 50, 50, requires_grad=True)
    predictor = load(their_file(name))
    predictor.network(images)[0, 0, 25 * predictor.scale, 25 * predictor.scale].backward()
    seen = images.grad.abs().sum((0, 1, 2)).nonzero()
    assert predictor.tiling.is_exact
    assert 0 < (seen - 25).abs().max() <= predictor.tiling.overlap


@pytest.mark.parametrize("name", ["Compact", pytest.param("SPAN", marks=pytest.mark.slow), "DRUNet"])
def test_a_file_starts_a_run_that_resumes_without_it_and_goes_back(name, photos):
    keys = short(photos, init_from=their_file(name), optimizer__lr=1e-4, ema__decay=0.5, trainer__val_check_interval=2)
    run = train("sr_photo", keys)
    with pytest.raises(Interrupted):
        train("sr_photo", keys | {"run_dir": "broken"} | stop_at(3))
    start = evaluate("theirs.pth", {"data.root": photos, "degrade": load_recipe("sr_photo").degrade.model_dump()})
    assert run.result.start["val/psnr"] == pytest.approx(start.metrics["val/psnr"], abs=1e-3)
    Path("theirs.pth").unlink()
    assert_identical(weights(train(resume="broken", overrides=CARRY_ON)), weights(run))
    assert_same_pixels(run, export(run, output="back.safetensors"))
    assert load_recipe("sr_photo", {"init_from": run.dir}).model.name == f"spandrel/{name}"


def test_a_typed_scale_wins_over_the_files(photos, capsys):
    run = train("sr_small", short(photos, init_from=their_file("Compact"), data__scale=4))
    assert "Left out of theirs.pth: body.6.weight" in capsys.readouterr().out
    assert load(run).scale == 4


@pytest.mark.parametrize("recipe", ["sr_photo", "denoise"])
def test_a_recipes_export_opens_in_spandrel_and_here(recipe, photos):
    run = train(recipe, short(photos))
    file = export(run, output="ours.safetensors")
    assert_same_pixels(run, file)
    assert_same_pixels(file, file)


@pytest.mark.parametrize("name", ["SPAN", pytest.param("DRUNet", marks=pytest.mark.slow)])
def test_a_file_exports_to_onnx_for_any_size(name):
    assert_same_pixels(export(their_file(name), output="model.onnx"), "theirs.pth")


def test_a_file_is_read_as_data():
    torch.save({"params": NETWORKS["Compact"]().state_dict(), "hook": Path("x")}, "code.pth")
    with pytest.raises(RecipeError, match="could run code"):
        load("code.pth")


def test_what_is_no_whole_upscaler_is_refused():
    state = NETWORKS["Compact"]().state_dict()
    safetensors.torch.save_file({k: v for k, v in state.items() if k != "body.2.bias"}, "part.safetensors")
    torch.save(Compact.Compact(num_in_ch=4, num_out_ch=4, num_feat=4, num_conv=1).state_dict(), "rgba.pth")
    torch.save(nn.Linear(2, 2).state_dict(), "other.pth")
    refusals = {"part.safetensors": "spandrel cannot load", "rgba.pth": "4 channel", "other.pth": "init_from=FILE"}
    for file, message in refusals.items():
        with pytest.raises(RecipeError, match=message):
            load(file)


def test_arguments_that_spandrel_would_misread_are_pointed_out(capsys):
    with pytest.raises(RecipeError, match="Did you mean spandrel/SPAN"):
        SuperResolutionModule("spandrel/SPANN", 2)
    with pytest.raises(RecipeError, match="would not recognise"):
        SuperResolutionModule({"name": "spandrel/Compact", "args": {"act_type": "relu"}}, 2)
    SuperResolutionModule({"name": "spandrel/SPAN", "args": {"feature_channels": 4, "img_range": 1}}, 2)
    assert "do not record model.args.img_range=1" in capsys.readouterr().out


@pytest.mark.parametrize("side", [2, 5, 32])
def test_a_users_network_is_padded_to_the_multiple_that_it_needs(side):
    module, images = SuperResolutionModule(network := Blocks(2, side), 2), torch.rand(1, 3, 43, 47)
    padded = nn.functional.pad(images, (0, -47 % side, 0, -43 % side), "reflect")
    torch.testing.assert_close(module(images), Blocks.forward(network, padded)[..., :86, :94])


def test_a_network_that_needs_even_sides_serves_every_command(photos):
    run = train("demo_sr", short(photos, data__patch_size=7) | {"model._target_": "support.super_resolution.Blocks"})
    whole = load(run).predict(photo(23, 31))[0].pixels
    assert whole.shape == (46, 62, 3)
    for model in (run, export(run, output="even.onnx")):
        np.testing.assert_allclose(
            load(model, {"upscale.tile": 7}).predict(photo(23, 31))[0].pixels, whole * 1.0, atol=1
        )
        assert evaluate(model).metrics["val/psnr"] == pytest.approx(run.metrics["val/psnr"], abs=1e-3)


def test_span_takes_grey_images_without_its_rgb_mean():
    with pytest.raises(RecipeError, match=r"Check data\.channels and model\.args"):
        SuperResolutionModule({"name": "spandrel/SPAN", "args": {"feature_channels": 4}}, 2, channels=1)
    module = SuperResolutionModule(
        {"name": "spandrel/SPAN", "args": {"feature_channels": 4, "norm": False}}, 2, channels=1
    )
    assert module(torch.rand(1, 1, 5, 5)).shape == (1, 1, 10, 10)


def test_a_network_that_is_unsafe_in_fp16_is_kept_out_of_it(tmp_path, monkeypatch, capsys):
    file = their_file("DRUNet")
    assert not ModelLoader().load_from_file(file).supports_half
    with pytest.raises(RecipeError, match="unsafe in fp16"):
        export(file, output="half.onnx", precision="fp16")

    # `auto` as on an older GPU.
    monkeypatch.setattr("lightning_recipes.engine.distributed.hardware.fastest_precision", lambda _: "16-mixed")
    write_photos(tmp_path / "photos", 6)
    settings = tiny(tmp_path / "photos", init_from=file, degrade__noise=10, trainer__max_steps=1)
    settings = {key: value for key, value in settings.items() if not key.startswith(("model.", "data.scale"))}
    seen = set()
    hook = nn.modules.module.register_module_forward_hook(
        lambda layer, _, output: seen.add(output.dtype) if isinstance(layer, nn.Conv2d) else None
    )
    with hook:
        train("demo_sr", settings | {"trainer.precision": "auto"})
        assert seen == {torch.float32}
        train("demo_sr", settings | {"trainer.precision": 16})
        assert torch.float16 in seen
    assert "Warning: spandrel marks this network as unsafe in 16-mixed" in capsys.readouterr().out
