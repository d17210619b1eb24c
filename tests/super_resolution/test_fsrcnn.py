import numpy as np
import pytest
import torch
from PIL import Image
from skimage.color import rgb2ycbcr
from torch import nn

from lightning_recipes import RecipeError, evaluate
from lightning_recipes.super_resolution import LumaMSELoss, SuperResolutionDataModule
from lightning_recipes.super_resolution.architectures.fsrcnn import FSRCNN
from lightning_recipes.super_resolution.pixels.resize import Bicubic, downscale
from support.super_resolution import write_photos


def ycbcr(images):
    return rgb2ycbcr(images.detach().permute(0, 2, 3, 1).numpy())


def test_it_has_the_papers_count_of_weights():
    assert sum(weight.numel() for weight in FSRCNN(3).parameters() if weight.ndim == 4) == 12_464


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 8])
def test_its_last_layer_is_torchs_transposed_convolution_and_its_reach_holds(scale):
    network, features = FSRCNN(scale), torch.rand(2, 56, 7, 6)
    torch.testing.assert_close(network.tail(features), nn.ConvTranspose2d.forward(network.tail, features))
    images = torch.rand(1, 3, 31, 31, requires_grad=True)
    network(images)[..., 15 * scale : 16 * scale, 15 * scale : 16 * scale].sum().backward()
    assert (images.grad.nonzero()[:, 2:] - 15).abs().max() <= network.reach


def test_colour_is_bicubics_and_the_loss_sees_luma_alone():
    images, targets = torch.rand(2, 3, 9, 9), torch.rand(2, 3, 18, 18)
    outputs = FSRCNN(2)(images)
    np.testing.assert_allclose(ycbcr(outputs)[..., 1:], ycbcr(Bicubic(2)(images))[..., 1:], atol=1e-3)
    expected = np.square((ycbcr(outputs) - ycbcr(targets))[..., 0] * 255 / 219).mean()
    assert LumaMSELoss()(outputs, targets).item() == pytest.approx(expected, rel=1e-4)


def test_patches_come_from_each_copy_that_holds_one(tmp_path):
    file, *_ = write_photos(tmp_path / "train", 1)
    photo = Image.open(file).convert("RGB").resize((60, 40))
    photo.save(file)
    augment = {"shrunk_copies": [0.5, 0.3], "flip": 0, "quarter_turns": False}
    samples = SuperResolutionDataModule(tmp_path, augment=augment, patch_size=10, splits=["train"]).train_set
    assert (len(samples), len(samples.images)) == (1, 2)
    low, high = samples.aligned(1)
    assert np.abs(high - np.asarray(photo.resize((30, 20), Image.Resampling.BICUBIC), float)).mean() < 0.5
    assert np.array_equal(low, downscale(high, 2))
    patches = [samples.sample(0, 0)["target"].permute(1, 2, 0).numpy() for _ in range(60)]
    from_copy = [any(np.array_equal(patch, high[:, left : left + 20]) for left in range(11)) for patch in patches]
    assert 18 < sum(from_copy) < 42


def test_weights_for_another_scale_are_not_scored(tmp_path):
    write_photos(tmp_path / "photos", 2)
    torch.save(FSRCNN(2).state_dict(), "x2.pt")
    keys = {"init_from": "x2.pt", "data.val_root": tmp_path / "photos"}
    assert evaluate(recipe="t91_fsrcnn", overrides=keys).metrics["val/count"] == 2
    with pytest.raises(RecipeError, match="is for another scale"):
        evaluate(recipe="t91_fsrcnn", overrides=keys | {"data.scale": 3})
