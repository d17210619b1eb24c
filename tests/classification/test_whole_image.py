import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageOps

from lightning_recipes import RecipeError, evaluate, export, load, load_recipe, pack
from lightning_recipes.classification import batch_augment
from lightning_recipes.classification.augment import for_training
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.data.images import for_scoring, to_tensor
from lightning_recipes.schema.spec import InputSpec, visible_part
from support.classification import train_tiny, write_classes
from support.databases import photo, write_photos
from support.loaders import samples
from support.runs import REPOSITORY


@pytest.mark.parametrize("shape", [(40, 120), (120, 40), (64, 64)])
def test_scoring_sees_what_pillow_makes_of_the_whole_image(shape):
    image, spec = Image.fromarray(photo(0, *shape)), InputSpec(size=(30, 30), crop_ratio=1)
    squashed, padded = (for_scoring(image, spec.overridden(resize=rule)) for rule in ("squash", "pad"))
    assert squashed.equal(to_tensor(image.resize((30, 30), Image.Resampling.BILINEAR)))
    assert padded.equal(to_tensor(ImageOps.pad(image, (30, 30), Image.Resampling.BILINEAR)))
    assert visible_part(*image.size, spec.overridden(resize="pad"))[0] == (0, 0, *image.size)


def test_a_thread_of_an_image_is_padded_too():
    line = for_scoring(Image.new("RGB", (900, 2), "white"), InputSpec(size=(16, 16), resize="pad", crop_ratio=1))
    assert line[0].sum(1).tolist().count(16 * 255) == 1


@pytest.mark.parametrize("resize", ["center", "squash", "pad"])
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_training_crops_reach_the_ends_of_a_long_image(resize, suffix, tmp_path):
    pixels = np.zeros((40, 200, 3), np.uint8)
    pixels[:, :20] = 255
    Image.fromarray(pixels).save(file := tmp_path / f"long{suffix}")
    spec, config = InputSpec(size=(32, 32), resize=resize), AugmentConfig(min_crop_area=1, flip=0)
    crops = torch.stack([for_training(file, spec, config) for _ in range(8)])
    bright = (crops[:, 0] > 128).sum((1, 2))
    assert bright.tolist() == [{"center": 0, "squash": 3 * 32, "pad": 3 * 6}[resize]] * 8


@pytest.mark.parametrize("resize", ["squash", "pad"])
def test_a_pack_gives_its_folders_pixels(resize, tmp_path):
    write_photos(tmp_path / "data" / "train", 8)
    write_photos(tmp_path / "data" / "val", 4, seed=1)
    packed = pack("data", "packed", {"decoded": True})
    assert samples(packed, "val", resize=resize)["image"].equal(samples("data", "val", resize=resize)["image"])


def test_the_rule_holds_in_prediction_and_in_an_export(colours, capsys):
    run = train_tiny(colours, data__resize="pad", data__image_size=[12, 20])
    model, file = load(run.dir), export(run.dir, output="model.onnx")
    assert (model.spec.resize, model.spec.crop_ratio) == ("pad", 1)
    described = {entry.key: json.loads(entry.value) for entry in onnx.load(file).metadata_props}
    assert described["input"]["resize"] == "pad"
    assert evaluate(file).metrics["val/loss"] == pytest.approx(run.metrics["val/loss"], abs=1e-5)
    assert "may not hold" not in capsys.readouterr().out
    assert load(run.dir, {"data.resize": "squash"}).spec.resize == "squash"
    assert "may not hold" in capsys.readouterr().out


def test_asking_for_the_whole_image_drops_the_recipes_crop():
    assert load_recipe("imagenet_deit", {"data.resize": "pad"}).data.crop_ratio is None
    assert load_recipe("imagenet_deit", {"data.resize": "pad", "data.crop_ratio": 0.9}).data.crop_ratio == 0.9


@pytest.mark.parametrize(
    ("size", "keys", "said"), [((20, 60), {}, True), ((20, 22), {}, False), ((20, 60), {"data__resize": "pad"}, False)]
)
def test_a_run_says_when_the_crop_discards_much(size, keys, said, tmp_path):
    write_classes(tmp_path / "data", {"a": 8, "b": 8}, size=size)
    log = (train_tiny(tmp_path / "data", trainer__max_epochs=1, **keys).dir / "train.log").read_text()
    assert ("discards 67% of each image" in log, "discards" in log) == (said, said)


def test_an_operation_that_the_batch_does_not_know_is_refused(monkeypatch):
    monkeypatch.setattr(batch_augment, "operations", lambda *_: [torch.nn.Identity()])
    with pytest.raises(RecipeError, match="Identity cannot run on a batch"):
        batch_augment.draw((8, 8), InputSpec(), AugmentConfig())


@pytest.mark.parametrize("resize", ["center", "squash", "pad"])
def test_the_manuals_script_makes_our_pixels(resize):
    script = (REPOSITORY / "docs/export.md").read_text().partition("def pixels")[2].partition("\nfor path")[0]
    exec(f"def pixels{script}", names := {"Image": Image, "ImageOps": ImageOps, "np": np})
    spec = InputSpec(size=(30, 37), resize=resize, crop_ratio=0.9)
    for shape in ((50, 121), (121, 50)):
        (image := Image.fromarray(photo(0, *shape))).save("photo.png")
        np.testing.assert_allclose(
            names["pixels"]("photo.png", spec.model_dump())[0] * 255, for_scoring(image, spec), atol=1e-3
        )
