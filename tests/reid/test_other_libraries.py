"""Weight files in other libraries' layouts give the embeddings that those libraries' networks compute."""

from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional

from lightning_recipes import RecipeError, export, load, train
from lightning_recipes.reid.architectures.iresnet import DEPTHS, IResNet
from lightning_recipes.reid.architectures.osnet import OSNETS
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
    again = keys | short | {"model.features": 8, "data.workers": 0, "trainer.precision": 32, "run_dir": run.dir}
    assert train("reid_small", again, resume="auto").metrics == run.metrics
    frozen = load(recipe="reid_frozen", overrides={"model.name": "resnet18", "model.features": 8, "init_from": run.dir})
    assert isinstance(frozen.network.backbone.relu, nn.Identity)
    assert "was trained with model.last_stride=1, and here it is 2" in capsys.readouterr().out
    load(recipe="reid_small", overrides=keys | {"model.last_stride": 2})
    assert "with model.last_stride=1, and here it is 2" in capsys.readouterr().out
    with pytest.raises(RecipeError, match="it would be random"):
        load(recipe="reid_small", overrides=keys | {"model.features": 8})
    torch.save(fast_reid()[0]["model"] | {"backbone.layer1.0.se.fc.0.weight": torch.ones(1)}, "theirs.pth")
    with pytest.raises(RecipeError, match=r"Not in the network: backbone\.layer1\.0\.se"):
        load(recipe="reid_small", overrides=keys)


class HalfInstanceNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.IN, self.BN = nn.InstanceNorm2d(width // 2, affine=True), used(nn.BatchNorm2d(width // 2))
        self.IN.weight.data.uniform_(0.5, 1.5)

    def forward(self, maps):
        return torch.cat([norm(half) for norm, half in zip((self.IN, self.BN), maps.chunk(2, 1), strict=True)], 1)


def non_local_layers(width):
    layers = nn.ModuleDict({name: nn.Conv2d(width, 1, 1) for name in ("theta", "phi", "g")})
    layers["W"] = used(nn.Sequential(nn.Conv2d(1, width, 1), nn.BatchNorm2d(width)))
    return layers


def attended(layers, maps):
    """The paper's dot-product form, with its matrix of each position against each."""
    theta, phi, g = (layers[name](maps).flatten(2) for name in ("theta", "phi", "g"))
    mixed = torch.einsum("nci,ncj,ndj->ndi", theta, phi, g) / g.shape[2]
    return maps + layers["W"](mixed.unflatten(2, maps.shape[2:]))


def fast_reid_variant(ibn, non_local, power, saves_power):
    net, neck = used(torchvision.models.resnet50()), used(nn.BatchNorm2d(2048))
    net.fc, net.maxpool = nn.Identity(), nn.MaxPool2d(3, 2, ceil_mode=True)
    net.layer4[0].conv2.stride = net.layer4[0].downsample[0].stride = (1, 1)
    after = {}
    for block in (*net.layer1, *net.layer2, *net.layer3, *net.layer4):
        block.bn3.weight.data *= 0.2
    for block in (*net.layer1, *net.layer2, *net.layer3) * ibn:
        block.bn1 = HalfInstanceNorm(block.conv1.out_channels)
    if non_local:
        net.NL_2, net.NL_3 = (nn.ModuleList(map(non_local_layers, widths)) for widths in ([512] * 2, [1024] * 3))
        after = dict(zip((*net.layer2[2:], *net.layer3[3:]), (*net.NL_2, *net.NL_3), strict=True))
    maps = net.maxpool(net.bn1(net.conv1((pixels((32, 64), Image.Resampling.BICUBIC) - MEAN) / STD)).relu())
    for block in (*net.layer1, *net.layer2, *net.layer3, *net.layer4):
        maps = attended(after[block], block(maps)) if block in after else block(maps)
    pooled = maps.pow(power).mean((2, 3), keepdim=True).pow(1 / power)
    state = under(backbone=net, heads__bottleneck__0=neck) | {"heads.weight": torch.ones(9, 2048)}
    return state | ({"heads.pool_layer.p": torch.tensor([power])} if saves_power else {}), neck(pooled).flatten(1)


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        pytest.param((True, False, 1.0, False), {}, id="bagtricks_ibn"),
        pytest.param((False, True, 3.0, False), {}, id="agw"),
        pytest.param((False, True, 1.0, False), {"model.pooling": "average"}, id="non_local_alone"),
        pytest.param((True, True, 2.4, True), {"model.name": "timm/resnet50"}, id="sbs_ibn"),
    ],
)
def test_fast_reids_variants_load_as_they_are(variant, keys):
    state, expected = fast_reid_variant(*variant)
    torch.save({"model": state}, "theirs.pth")
    keys = KEYS | {"model.name": "resnet50", "init_from": "theirs.pth"} | keys
    [found] = load(recipe="reid_small", overrides=keys).predict(IMAGE)
    torch.testing.assert_close(torch.tensor(found.vector), functional.normalize(expected)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.ibn": True, "model.non_local": True, "model.pooling": "gem"},
        pytest.param({"model.name": "osnet_ibn_x1_0"}, marks=pytest.mark.slow),
    ],
)
def test_the_added_layers_train_export_and_start_another_run(keys, tmp_path):
    short = {"data.root": write_market(tmp_path / "data", 2, 2), "data.batch_size": 8, "data.workers": 0}
    short |= {"trainer.max_steps": 2, "trainer.precision": 32, "data.image_size": [64, 32], "model.pretrained": False}
    name = {"model.name": keys.get("model.name", "resnet18")}
    run = train("reid_small", short | name | keys)
    [ours] = load(run.dir).predict(IMAGE)
    exported = export(run.dir, {"trainer.limit_val_batches": 0}, output="model.onnx")
    for other in (load(exported), load(recipe="reid_small", overrides=short | name | {"init_from": run.dir})):
        np.testing.assert_allclose(other.predict(IMAGE)[0].vector, ours.vector, atol=1e-4)


def test_a_classifiers_weights_start_a_network_with_further_layers():
    torch.save(used(torchvision.models.resnet18()).state_dict(), "imagenet.pth")
    keys = KEYS | {"init_from": "imagenet.pth"}
    plain, longer = (load(recipe="reid_small", overrides=keys | more) for more in ({}, {"model.non_local": True}))
    np.testing.assert_allclose(longer.predict(IMAGE)[0].vector, plain.predict(IMAGE)[0].vector, atol=1e-6)
    assert load(recipe="reid_small", overrides=keys | {"model.pooling": "gem"}).network.backbone.avgpool.p == 3
    for key in ({"model.ibn": True}, {"model.non_local": True}):
        with pytest.raises(RecipeError, match="is for ResNets"):
            load(recipe="reid_small", overrides={"model.name": "osnet_x0_25", "model.pretrained": False} | key)


@pytest.mark.parametrize(
    ("name", "count"),
    [("osnet_x1_0", 2_169_508), ("osnet_x0_75", 1_285_754), ("osnet_x0_5", 630_034), ("osnet_x0_25", 201_864)],
)
def test_an_osnet_has_torchreids_parameter_count(name, count):
    assert sum(parameter.numel() for parameter in OSNETS[name](num_classes=1)[:-1].parameters()) == count


def batch_norm(state, x, name):
    return functional.batch_norm(x, *(state[f"{name}.{k}"] for k in ("running_mean", "running_var", "weight", "bias")))


def paper_osnet(state, images):
    """Each block sums four gated streams of 1 to 4 light convolutions, between two pointwise ones."""

    norm = partial(batch_norm, state)

    def conv(x, name, stride=1):
        weight = state[f"{name}.weight"]
        groups = x.shape[1] // weight.shape[1]
        return functional.conv2d(x, weight, state.get(f"{name}.bias"), stride, weight.shape[2] // 2, 1, groups)

    def unit(x, name, stride=1):
        return norm(conv(x, f"{name}.conv", stride), f"{name}.bn")

    x = functional.max_pool2d(unit(images, "conv1", 2).relu(), 3, 2, 1)
    for stage, at in ((f"conv{stage}", at) for stage in (2, 3, 4) for at in (0, 1)):
        block, total = f"{stage}.{at}", 0
        for stream in (["a"], ["b.0", "b.1"], ["c.0", "c.1", "c.2"], ["d.0", "d.1", "d.2", "d.3"]):
            y = unit(x, f"{block}.conv1").relu()
            for name in (f"{block}.conv2{each}" for each in stream):
                y = norm(conv(conv(y, f"{name}.conv1"), f"{name}.conv2"), f"{name}.bn").relu()
            hidden = conv(y.mean((2, 3), keepdim=True), f"{block}.gate.fc1").relu()
            total = total + y * conv(hidden, f"{block}.gate.fc2").sigmoid()
        x = (unit(total, f"{block}.conv3") + (x if at else unit(x, f"{block}.downsample"))).relu()
        x = functional.avg_pool2d(unit(x, f"{stage}.2.0").relu(), 2) if at and stage != "conv4" else x
    pooled = unit(x, "conv5").relu().mean((2, 3))
    return norm(functional.linear(pooled, state["fc.0.weight"], state["fc.0.bias"]), "fc.1").relu()


def test_torchreids_osnet_loads_as_it_is():
    state = used(OSNETS["osnet_x0_25"](num_classes=751)).state_dict()
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, "osnet.pth")
    [found] = load(recipe="market1501_bot", overrides={"model.name": "osnet_x0_25", "init_from": "osnet.pth"}).predict(
        IMAGE
    )
    expected = functional.normalize(paper_osnet(state, (pixels((128, 256)) - MEAN) / STD))[0]
    torch.testing.assert_close(torch.tensor(found.vector), expected, atol=1e-4, rtol=0)


def paper_iresnet18(state, images):
    """BN, convolution, BN, PReLU, convolution, BN in each unit; then BN, a linear layer and BN."""

    norm = partial(batch_norm, state)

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
