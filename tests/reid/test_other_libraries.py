"""Weight files in other libraries' layouts give the embeddings that those libraries' networks compute."""

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional

from lightning_recipes import RecipeError, load, train
from lightning_recipes.reid.networks import DEPTHS, IResNet
from support.reid import write_market

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 30, 3), np.uint8))
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
KEYS = {"model.name": "resnet18", "model.pretrained": False, "data.image_size": [64, 32], "scoring.flip": False}
KEYS |= {"model.last_stride": 1}


def pixels(size, resample=Image.Resampling.BILINEAR):
    return torch.tensor(np.array(IMAGE.resize(size, resample))).permute(2, 0, 1)[None] / 255


def used(network):
    """With batch norms that are no identity."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (layer.running_mean, layer.bias.data):
                values.normal_(0, 0.2)
            for values in (layer.running_var, layer.weight.data):
                values.uniform_(0.7, 1.4)
    return network.eval()


def under(**parts):
    return {
        f"{name.replace('__', '.')}.{key}": v for name, part in parts.items() for key, v in part.state_dict().items()
    }


def resnet(last_stride):
    network = used(torchvision.models.resnet18())
    network.fc = nn.Identity()
    network.layer4[0].conv1.stride = network.layer4[0].downsample[0].stride = (last_stride, last_stride)
    return network


def strong_baseline():
    base, neck = resnet(1), used(nn.BatchNorm1d(512))
    base.relu = nn.Identity()
    return under(base=base, bottleneck=neck, classifier=nn.Linear(512, 9)), neck(base((pixels((32, 64)) - MEAN) / STD))


def fast_reid(features=0):
    backbone = resnet(1)
    backbone.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True)
    neck = used(nn.Sequential(*[nn.Conv2d(512, 16, 1, bias=False)] * bool(features), nn.BatchNorm2d(features or 512)))
    state = under(backbone=backbone, heads__bottleneck=neck) | {"heads.weight": torch.ones(9, features or 512)}
    mean, std = (MEAN / 2, STD * 2) if features else (MEAN, STD)
    state |= {"pixel_mean": 255 * mean[None], "pixel_std": 255 * std[None]} if features else {}
    pooled = backbone((pixels((32, 64), Image.Resampling.BICUBIC) - mean) / std)
    return {"model": state, "epoch": 119}, neck(pooled[..., None, None]).flatten(1)


def torchreid(features=0):
    network = resnet(1 if features else 2)
    if features:
        network.fc = used(nn.Sequential(nn.Linear(512, features), nn.BatchNorm1d(features), nn.ReLU()))
    network.classifier = nn.Linear(features or 512, 9)
    return {"state_dict": under(module=network), "rank1": np.float32(0.9)}, network((pixels((32, 64)) - MEAN) / STD)


@pytest.mark.parametrize(
    ("library", "keys"),
    [
        (strong_baseline, {}),
        (strong_baseline, {"model.name": "timm/resnet18.a1_in1k"}),
        (fast_reid, {}),
        (lambda: fast_reid(16), {}),
        (torchreid, {"model.last_stride": 2}),
        (torchreid, {"model.last_stride": 2, "init_exclude": ["classifier"]}),
        (lambda: torchreid(16), {}),
    ],
)
def test_the_embedding_is_the_librarys(library, keys, capsys):
    content, expected = library()
    torch.save(content, "theirs.pth")
    [found] = load(recipe="reid_small", overrides=KEYS | {"init_from": "theirs.pth"} | keys).predict(IMAGE)
    torch.testing.assert_close(torch.tensor(found.vector), functional.normalize(expected)[0], atol=1e-5, rtol=0)
    assert "last_stride" not in capsys.readouterr().out


def test_a_run_keeps_the_librarys_form_and_what_cannot_match_is_said(tmp_path, capsys):
    content, _ = strong_baseline()
    torch.save(content, "theirs.pth")
    keys = KEYS | {"init_from": "theirs.pth"}
    short = {"data.root": write_market(tmp_path / "data", 2, 2), "data.batch_size": 8, "trainer.max_steps": 1}
    run = train("reid_small", keys | short | {"model.features": 8, "data.workers": 0, "trainer.precision": 32})
    assert isinstance(load(run.dir).network.backbone.relu, nn.Identity)
    load(recipe="reid_small", overrides=keys | {"model.last_stride": 2})
    assert "with model.last_stride=1, and here it is 2" in capsys.readouterr().out
    with pytest.raises(RecipeError, match="it would be random"):
        load(recipe="reid_small", overrides=keys | {"model.features": 8})
    torch.save(fast_reid()[0]["model"] | {"heads.pool_layer.p": torch.ones(1)}, "theirs.pth")
    with pytest.raises(RecipeError, match=r"Not in the network: heads\.pool_layer\.p"):
        load(recipe="reid_small", overrides=keys)


def paper_iresnet18(state, images):
    """BN, convolution, BN, PReLU, convolution, BN in each unit; then BN, a linear layer and BN."""

    def norm(x, name):
        return functional.batch_norm(
            x, *(state[f"{name}.{k}"] for k in ("running_mean", "running_var", "weight", "bias"))
        )

    def conv(x, name, stride=1):
        return functional.conv2d(x, weight := state[f"{name}.weight"], None, stride, weight.shape[2] // 2)

    x = functional.prelu(norm(conv(images, "conv1"), "bn1"), state["prelu.weight"])
    for unit, stride in ((f"layer{stage}.{at}", 2 - at) for stage in range(1, 5) for at in range(2)):
        y = norm(conv(norm(x, f"{unit}.bn1"), f"{unit}.conv1"), f"{unit}.bn2")
        y = norm(conv(functional.prelu(y, state[f"{unit}.prelu.weight"]), f"{unit}.conv2", stride), f"{unit}.bn3")
        x = y + (norm(conv(x, f"{unit}.downsample.0", 2), f"{unit}.downsample.1") if stride == 2 else x)
    return norm(functional.linear(norm(x, "bn2").flatten(1), state["fc.weight"], state["fc.bias"]), "features")


def test_insightfaces_weights_load_into_the_arcface_recipe():
    state = used(IResNet(DEPTHS["iresnet18"], (112, 112))).state_dict()
    torch.save(state, "backbone.pth")
    [found] = load(recipe="arcface", overrides={"model.name": "iresnet18", "init_from": "backbone.pth"}).predict(IMAGE)
    face = pixels((112, 112)) * 2 - 1
    expected = functional.normalize(paper_iresnet18(state, torch.cat([face, face.flip(3)])).sum(0), dim=0)
    torch.testing.assert_close(torch.tensor(found.vector), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "count"), [("iresnet18", 24_025_600), ("iresnet50", 43_590_848), ("iresnet100", 65_156_160)]
)
def test_an_iresnet_has_insightfaces_parameter_count(name, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in IResNet(DEPTHS[name], (112, 112)).parameters()) == count
