import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

from lightning_recipes import RecipeError, export, load, pack, predict, train
from lightning_recipes.classification import Classifier
from lightning_recipes.classification.heatmaps import _as_grid
from lightning_recipes.data.images import for_scoring
from lightning_recipes.schema.spec import InputSpec
from support.classification import tiny, train_tiny, write_classes
from support.databases import photo

PLAIN = {"mean": (0, 0, 0), "std": (1, 1, 1)}


class Tokens(nn.Module):
    """Reads only its class token, into which a block averages the patches."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.ReLU(inplace=True)) for _ in range(2))

    def forward(self, images):
        patches = nn.functional.avg_pool2d(images, 4).flatten(2).mT
        tokens = self.blocks[0](torch.cat([0 * patches[:, :1], patches], 1))
        return self.blocks[1](tokens + tokens.mean(1, keepdim=True))[:, 0]


def colour_counter():
    return nn.Sequential(nn.AvgPool2d(4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize("network", [colour_counter, Tokens])
@pytest.mark.parametrize("resize", ["center", "squash", "pad"])
@pytest.mark.parametrize("tags", [False, True])
def test_each_label_is_found_where_it_is_on_the_upright_photo(network, resize, tags, tmp_path):
    pixels, turned = np.zeros((96, 192, 3), np.uint8), Image.Exif()
    pixels[16:40, 60:84, 0] = pixels[60:84, 108:132, 2] = 255
    turned[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "photo.png", exif=turned)
    spec = InputSpec(size=(64, 80), resize=resize, crop_ratio=0.9 if resize == "center" else 1, **PLAIN)
    model = Classifier(network(), spec, ["red", "green", "blue"])
    model.multi_label = tags
    for label, channel in (("red", 0), ("blue", 2)):
        heat, spot = model.heatmap(tmp_path / "photo.png", label), pixels[..., channel] > 0
        assert (heat.shape, heat.dtype, heat.max()) == ((96, 192), np.float32, 1)
        assert np.abs(np.argwhere(heat > 0.5).mean(0) - np.argwhere(spot).mean(0)).max() < 2
    assert model.heatmap(tmp_path / "photo.png", "green")[pixels.any(2)].mean() < 0.2


def test_one_layers_map_is_the_class_activation_map_above_its_mean():
    body, head = nn.Conv2d(3, 5, 1), nn.Linear(5, 3)
    network = nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).requires_grad_(False)
    model, image = Classifier(network, InputSpec(size=(24, 24), crop_ratio=1), "abc"), Image.fromarray(photo(0, 24, 24))
    maps = body(model.normalize(for_scoring(image, model.spec)[None]))[0]
    for position, label in enumerate("abc"):
        expected = torch.einsum("c,chw->hw", head.weight[position] - head.weight.mean(0), maps)
        expected = (expected - expected.mean()).relu()
        with torch.inference_mode():
            np.testing.assert_allclose(
                model.heatmap(image, label), expected / expected.max().clamp(min=1e-9), atol=1e-5
            )


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3),
        lambda: torchvision.models.VisionTransformer(64, 16, 2, 2, 8, 8, num_classes=3),
        lambda: torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [1, 1], [4, 4], num_classes=3),
        lambda: timm.create_model("test_vit3", img_size=64, num_classes=3),
        lambda: timm.create_model("test_convnext", num_classes=3),
    ],
)
def test_a_map_follows_the_weights(build):
    network, image, maps = build().eval(), photo(0, 70, 90), []
    for _ in range(2):
        for weight in network.parameters():
            nn.init.normal_(weight, std=0.3)
        maps.append(Classifier(network, InputSpec(size=(64, 64)), "abc").heatmap(image))
    assert [heat.max() for heat in maps] == [1, 1]
    assert np.abs(maps[0] - maps[1]).max() > 0.2
    assert all(weight.grad is None for weight in network.parameters())


@pytest.mark.parametrize(
    ("shape", "size", "grid"),
    [
        ((1, 197, 768), (224, 224), (768, 14, 14)),
        ((1, 261, 384), (224, 224), (384, 16, 16)),
        ((1, 129, 384), (224, 112), (384, 16, 8)),
        ((1, 37, 384), (56, 112), (384, 4, 8)),
        ((1, 56, 56, 96), (224, 224), (96, 56, 56)),
        ((1, 7, 4, 768), (224, 100), (768, 7, 4)),
        ((1, 64, 7, 4), (224, 100), (64, 7, 4)),
        ((1, 512, 1, 1), (224, 224), None),
        ((1, 1, 768), (224, 224), None),
        ((64, 49, 96), (224, 224), None),
    ],
)
def test_layouts_are_told_apart(shape, size, grid):
    found = _as_grid(torch.zeros(shape), size, nn.Identity())
    assert (None if found is None else found.shape[1:]) == grid


def test_a_swin_stage_as_wide_as_it_is_deep_has_its_channels_last():
    values = torch.rand(1, 96, 96, 96)
    assert _as_grid(values, (384, 384), nn.Linear(96, 96))[0, :, 10, 70].equal(values[0, 10, 70])


def test_a_network_may_work_in_place_but_not_leave_torch():
    network, image = colour_counter(), photo(0, 32, 32)
    hook = network.register_forward_pre_hook(lambda _, given: given[0].sub_(0.5))
    assert Classifier(network, InputSpec(size=(32, 32)), "abc").heatmap(image).max() == 1
    hook.remove()
    network.register_forward_pre_hook(lambda _, given: torch.from_numpy(given[0].numpy()))
    with pytest.raises(RecipeError, match="gradients through the whole network"):
        Classifier(network, InputSpec(size=(32, 32)), "abc").heatmap(image)


@pytest.fixture(scope="module")
def run(colours, tmp_path_factory):
    return train_tiny(colours, run_dir=tmp_path_factory.mktemp("runs") / "run").dir


def test_predict_writes_two_files_for_each_input_and_spares_others(run, tmp_path):
    write_classes(tmp_path / "new", {"a": 1, "b": 1}, size=(30, 50))
    for _ in range(2):
        predict(run, input="new", output="labels.csv", heatmaps="maps")
    written = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("maps/*/*"))
    assert written == ["maps/a/000.npy", "maps/a/000.png", "maps/b/000.npy", "maps/b/000.png"]
    np.testing.assert_array_equal(np.load("maps/b/000.npy"), load(run).heatmap("new/b/000.png"))
    assert Image.open("maps/a/000.png").size == (50, 30)
    (tmp_path / "maps/a/000.png").write_text("edited")
    for folder, words in (
        ("maps", "overwrite=true"),
        ("new", "folder of the input"),
        ("new/a", "of the input"),
        ("labels.csv", "a folder"),
    ):
        with pytest.raises(RecipeError, match=words):
            predict(run, input="new", output="other.csv", heatmaps=folder)
    assert not (tmp_path / "other.csv").exists()


def test_the_images_of_a_pack_get_maps(run, tmp_path):
    write_classes(tmp_path / "data" / "train", {"a": 2, "b": 2})
    predict(run, input=pack("data", "packed") / "train", output="labels.csv", heatmaps="maps")
    assert len(list(tmp_path.glob("maps/**/*.npy"))) == 4


def test_int8_weights_have_maps_and_an_export_says_why_it_has_none(run, colours):
    keys = tiny(colours, init_from=str(run), trainer__max_epochs=1)
    image = colours / "val" / "red" / "000.png"
    assert load(train("demo_int8", keys).dir).heatmap(image).shape == (20, 24)
    with pytest.raises(RecipeError, match="gradients, which an ONNX file"):
        predict(export(run, output="model.onnx"), input=image, output="labels.csv", heatmaps="maps")
