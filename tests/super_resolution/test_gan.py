import copy
import shutil

import numpy as np
import pytest
import pytorch_lightning as pl
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch.nn import functional

from lightning_recipes import Interrupted, RecipeError, evaluate, export, load, load_recipe, predict, train
from lightning_recipes.super_resolution.config import PerceptualConfig
from lightning_recipes.super_resolution.perceptual import PerceptualDistance
from lightning_recipes.super_resolution.pixels.resize import downscale
from support import released
from support.databases import photo
from support.hub import write_model
from support.runs import CARRY_ON, assert_identical, on_ranks, stop_at, train_until_stopped, weights
from support.super_resolution import perceptual_keys
from support.tasks import CASES, own_trainer

CASE = CASES[-1]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return released.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def keys(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    keys = {"init_from": CASE.train(root, run_dir=folder / "run").dir, "perceptual": perceptual_keys(folder)}
    keys |= {"data.root": root, "data.batch_size": 4, "data.patch_size": 6, "data.workers": 0, "discriminator.width": 2}
    return keys | {"trainer.max_steps": 6, "trainer.precision": 32, "trainer.accelerator": "cpu"}


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    return train("sr_gan", keys | {"run_dir": tmp_path_factory.mktemp("gan") / "run", "report": False})


class Gradients(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        losses = {name: value.item() for name, value in module.step_values.items() if name != "loss"}
        self.seen.append((losses, {name: weight.grad.clone() for name, weight in module.named_parameters()}))


def test_the_first_steps_are_those_of_a_loop_with_two_optimizers(tmp_path):
    module = CASE.module(
        loss={"perceptual_weight": 0.7, "gan_weight": 0.1},
        perceptual=perceptual_keys(tmp_path) | {"layers": ["0", "1"], "weights": [0.1, 1]},
        discriminator={"width": 2, "lr_scale": 3},
        optimizer={"name": "adam", "lr": 1e-2},
    )
    upscaler, critic, judge = map(copy.deepcopy, (module.network, module.discriminator, module.perceptual.network))
    own_trainer(max_steps=3, limit_val_batches=0, callbacks=[watcher := Gradients()]).fit(module, CASE.loader())

    optimizers = [torch.optim.Adam(upscaler.parameters(), 1e-2), torch.optim.Adam(critic.parameters(), 3e-2)]
    normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    for (low, high), (losses, gradients) in zip(CASE.loader(), watcher.seen, strict=True):
        output, high, expected = upscaler(low / 255), high / 255, {}
        ours, theirs = (
            judge[0](normalize(functional.interpolate(images, 32, mode="bilinear"))) for images in (output, high)
        )
        expected["loss_pixels"] = 255 * (output - high).abs().mean()
        expected["loss_perceptual"] = 0.1 * (ours - theirs).abs().mean() + (ours.relu() - theirs.relu()).abs().mean()
        expected["loss_gan"] = functional.softplus(-critic(output)).mean()
        upscaler.zero_grad()
        (expected["loss_pixels"] + 255 * (0.7 * expected["loss_perceptual"] + 0.1 * expected["loss_gan"])).backward()
        optimizers[0].step()
        critic.zero_grad()
        (real := functional.softplus(-critic(high)).mean()).backward()
        (fake := functional.softplus(critic(output.detach())).mean()).backward()
        optimizers[1].step()
        expected["loss_discriminator"] = real + fake
        assert losses == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-4)
        for prefix, network in (("network", upscaler), ("discriminator", critic)):
            for name, weight in network.named_parameters(prefix):
                torch.testing.assert_close(gradients[name], weight.grad, rtol=2e-3, atol=1e-3 * weight.grad.abs().max())


def cut_and_resumed(keys):
    whole = train("sr_gan", keys | {"run_dir": "whole"})
    with pytest.raises(Interrupted):
        train("sr_gan", keys | stop_at(3) | {"run_dir": "cut"})
    return weights(train(resume="cut", overrides=CARRY_ON).dir), weights(whole.dir)


@pytest.mark.parametrize("more", [{}, {"trainer.precision": "bf16-mixed", "trainer.accumulate_grad_batches": 2}])
def test_a_stopped_run_resumes_bit_for_bit(more, keys):
    assert_identical(*cut_and_resumed(keys | more))


@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit_on_two_ranks(keys):
    keys = keys | {"trainer.devices": 2, "report": False}
    whole = on_ranks(2, train, "sr_gan", keys | {"run_dir": "whole"})
    on_ranks(2, train_until_stopped, "sr_gan", keys | stop_at(3) | {"run_dir": "cut"})
    assert_identical(weights(on_ranks(2, train, None, CARRY_ON | {"resume": "cut"}).dir), weights(whole.dir))


def test_the_discriminator_continues_and_is_in_no_export(run, keys, monkeypatch):
    def of(folder):
        return {key: value for key, value in weights(folder).items() if key.startswith("discriminator.first")}

    more = {key: value for key, value in keys.items() if key != "discriminator.width"}
    further = train("sr_gan", more | {"init_from": run.dir, "optimizer.lr": 0, "trainer.max_steps": 1})
    assert len(of(run.dir)) == 2
    assert_identical(of(further.dir), of(run.dir))
    assert evaluate(run.dir).metrics["val/perceptual"] == pytest.approx(run.metrics["val/perceptual"], rel=1e-5)
    monkeypatch.delattr(PerceptualDistance, "__init__")
    exported = safetensors.torch.load_file(export(run.dir, output="model.safetensors", precision="fp16"))
    assert exported.keys() == load(keys["init_from"]).network.state_dict().keys()


def test_a_layer_of_the_upscaler_is_not_taken_for_the_discriminator(keys, capsys):
    own = keys | {"model._target_": "support.super_resolution.WithOwnDiscriminator", "trainer.max_steps": 1}
    first = train("sr_gan", own | {"init_from": None, "data.scale": 2})
    train("sr_gan", own | {"init_from": first.dir, "data.scale": 2})
    assert "The discriminator continues" in capsys.readouterr().out


def test_a_start_brings_its_network_and_not_how_it_was_trained(keys, root, reports, capsys):
    start = CASE.train(root, run_dir="start", **{"model.freeze": True, "data.pixel_range": [0, 200]})
    run = train("sr_gan", keys | {"init_from": start.dir, "trainer.max_steps": 1})
    config = load_recipe(None, {"resume": run.dir})
    assert (config.model.freeze, tuple(config.data.pixel_range)) == (False, (0, 200))
    assert "the start, ours" in (run.dir / "report.html").read_text()
    shutil.copytree(keys["init_from"], "start", dirs_exist_ok=True)
    train(resume=run.dir, overrides={"trainer.max_steps": 2})
    assert "the start, ours" not in (run.dir / "report.html").read_text()
    assert "The report lacks the start" in capsys.readouterr().out


def test_layers_and_sizes_are_tried_and_a_files_head_may_be_for_any_classes():
    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "weights.pt")
    keys = {"name": "squeezenet1_1", "init_from": "weights.pt"}
    assert PerceptualDistance(PerceptualConfig(**keys))(*torch.rand(2, 1, 3, 8, 8)) > 0
    with pytest.raises(RecipeError, match="none of the layers that give a tensor"):
        PerceptualDistance(PerceptualConfig(**keys, layers=["stem"]))(*torch.rand(2, 1, 3, 8, 8))
    with pytest.raises(RecipeError, match=r"do not fit perceptual\.name"):
        PerceptualDistance(PerceptualConfig(**keys | {"name": "squeezenet1_0"}))(*torch.rand(2, 1, 3, 8, 8))


def test_with_no_start_it_says_what_to_train_first(root, keys):
    with pytest.raises(RecipeError, match="misspelt does not exist"):
        train("sr_gan", keys | {"init_from": "misspelt"})
    with pytest.raises(RecipeError, match="does not bring its network"):
        train("sr_gan", keys | {"init_from": export(keys["init_from"], output="bare.safetensors")})
    with pytest.raises(RecipeError, match="Train recipe=sr_photo first"):
        train("sr_gan", {"data.root": root})


def test_the_report_shows_the_start_and_photos_with_no_truth(keys, tmp_path, reports):
    (tmp_path / "poor").mkdir()
    (tmp_path / "poor" / "broken.png").write_text("no image")
    Image.fromarray(photo(0, 30, 200)).convert("LA").save(tmp_path / "poor" / "scan.png")
    page = (train("sr_gan", keys | {"data.preview_root": "poor"}).dir / "report.html").read_text()
    for words in ("Bicubic, the start, ours and the truth", "at full size", "start\nscan.png", "val/perceptual"):
        assert words in page


def test_an_output_is_resized_to_the_scale_that_is_asked(run):
    Image.fromarray(pixels := photo(0, 21, 30)).save("small.png")
    predict(run.dir, ["scale=1.5"], input="small.png", output="large.png")
    expected = load(run.dir).predict(pixels)[0].image.resize((45, 32), Image.Resampling.BICUBIC)
    assert np.abs(np.asarray(Image.open("large.png")).astype(int) - expected).max() <= 2
    assert load(run.dir).predict(pixels, scale=1)[0].pixels.shape == pixels.shape
    with pytest.raises(RecipeError, match="scale"):
        predict(run.dir, ["scale=true"], input="small.png", output="same.png")


def test_the_keys_of_a_network_that_no_loss_uses_are_named(run, capsys):
    evaluate(run.dir, {"loss.gan_weight": 0, "loss.perceptual_weight": 0, "perceptual.name": "resnet18"})
    assert "perceptual.name has no effect without loss.perceptual_weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "layers"),
    [("resnet18", ["relu", "layer1", "layer2", "layer3", "layer4"]), ("timm/test_vit", 4), ("dinov2", 2)],
)
def test_any_kind_of_network_gives_a_distance_that_grows_with_noise(name, layers, tmp_path):
    if name == "dinov2":
        write_model(tmp_path, name)
        config = PerceptualConfig(name=str(tmp_path))
    else:
        network = torchvision.models.resnet18() if name == "resnet18" else timm.create_model(name[5:])
        torch.save(network.state_dict(), "weights.pt")
        config = PerceptualConfig(name=name, init_from="weights.pt")
    distance, clean = PerceptualDistance(config), torch.rand(1, 1, 40, 600).expand(3, -1, -1, -1)
    found = distance.score(clean + torch.tensor([0, 0.02, 0.2]).view(3, 1, 1, 1) * torch.randn(1, 1, 40, 600), clean)
    assert 0 == found[0] < found[1] < found[2]
    assert distance(*torch.rand(2, 1, 3, 4, 4)) > 0
    assert layers in (list(distance.layers), len(distance.layers))


def test_vgg19_is_compared_at_the_last_convolution_of_real_esrgans_stages():
    distance = PerceptualDistance(PerceptualConfig(name="vgg19"))
    with torch.device("meta"):
        vars(distance)["network"] = network = torchvision.models.vgg19()
    pools = [at for at, layer in enumerate(network.features) if isinstance(layer, torch.nn.MaxPool2d)]
    assert distance.layers == {
        f"features.{at - 2}": weight for at, weight in zip(pools, (0.1, 0.1, 1, 1, 1), strict=True)
    }


def test_a_metric_that_a_user_had_called_perceptual_keeps_its_name(root):
    metric = {
        "metrics.perceptual._target_": "torchmetrics.image.PeakSignalNoiseRatio",
        "metrics.perceptual.data_range": 1,
    }
    run = CASE.train(root, **metric, monitor="val/perceptual")
    assert run.metrics["val/perceptual"] > 5


def test_lpips_works_through_metrics(run, monkeypatch):
    """Its backbone has random weights here, since the real ones would be downloaded."""
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

    state = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    (run.dir.parent / "large").mkdir()
    Image.fromarray(truth := photo(0, 64, 64)).save(run.dir.parent / "large" / "a.png")
    arguments = {"net_type": "squeeze", "normalize": True}
    part = {"_target_": "torchmetrics.image.LearnedPerceptualImagePatchSimilarity", **arguments}
    keys = {"metrics.lpips": part, "data.val_root": run.dir.parent / "large", "degrade.clean": 1}
    [ours] = load(run.dir).predict(downscale(truth, 2))
    pair = (torch.from_numpy(image).permute(2, 0, 1)[None] / 255 for image in (ours.pixels, truth))
    expected = LearnedPerceptualImagePatchSimilarity(**arguments)(*pair).item()
    assert evaluate(run.dir, keys).metrics["val/lpips"] == pytest.approx(expected, rel=1e-3)
