import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from torchvision.transforms import InterpolationMode, v2

from lightning_recipes import RecipeError, load_recipe
from lightning_recipes.classification import augment
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.classification.module import ClassificationModule
from lightning_recipes.schema.spec import InputSpec, scoring_view
from support.classification import train_tiny
from support.runs import assert_identical

SPEC = InputSpec(size=(24, 20), crop_ratio=1.0)
GREY = (124, 116, 104)
STYLE = {"interpolation": InterpolationMode.BILINEAR, "fill": GREY}


@pytest.fixture
def pixels():
    return torch.randint(256, (3, 24, 20), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ({"policy": "autoaugment"}, v2.AutoAugment(**STYLE)),
        ({"policy": "randaugment", "magnitude": 15}, v2.RandAugment(magnitude=15, **STYLE)),
        ({"policy": "trivialaugment"}, v2.TrivialAugmentWide(**STYLE)),
        ({"jitter": 0.4}, v2.ColorJitter(0.4, 0.4, 0.4)),
        ({"erasing": 0.7}, v2.Compose([v2.PILToTensor(), v2.RandomErasing(0.7, value=GREY), v2.ToPILImage()])),
    ],
)
def test_each_key_gives_torchvisions_transform(keys, reference, pixels):
    original, changed = pixels.clone(), 0
    for seed in range(12):
        torch.manual_seed(seed)
        ours = augment.distort(pixels, SPEC, AugmentConfig(**keys))
        torch.manual_seed(seed)
        assert_identical(ours, v2.PILToTensor()(reference(v2.ToPILImage()(original))))
        changed += not torch.equal(ours, original)
    assert changed > 5
    assert_identical(pixels, original)


def test_a_shift_takes_every_window_of_the_mirrored_image_and_no_other(pixels):
    padded = functional.pad(pixels, [1] * 4, "reflect")
    windows = [padded[:, y : y + 24, x : x + 20] for y in range(3) for x in range(3)]
    expected = {view.numpy().tobytes() for window in windows for view in (window, window.flip(2))}
    image, config = Image.fromarray(pixels.permute(1, 2, 0).numpy()), AugmentConfig(shift=1)
    torch.manual_seed(0)
    assert {augment.for_training(image, SPEC, config).numpy().tobytes() for _ in range(200)} == expected


@pytest.mark.parametrize("keys", [{"mixup": 0.8}, {"cutmix": 1.0}, {"mixup": 0.8, "cutmix": 1.0}])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_share_is_how_much_of_each_image_is_left(keys, count):
    images = torch.arange(1.0, count + 1).view(-1, 1, 1, 1).repeat(1, 3, 9, 14)
    own, blended = images.mean((1, 2, 3)), set()
    np.random.seed(0)
    for _ in range(20):
        mixed, share = augment.mix(images, AugmentConfig(**keys))
        torch.testing.assert_close(mixed.mean((1, 2, 3)), share * own + (1 - share) * own.roll(1))
        blended.add(not torch.equal(mixed, mixed.round()))
    assert_identical(images.mean((1, 2, 3)), own)
    assert count == 1 or blended == {name == "mixup" for name in keys}


@pytest.mark.parametrize("length", [{"trainer__max_epochs": 4}, {"trainer__max_steps": 16, "data__workers": 1}])
def test_crops_grow_in_stages_to_their_full_size(length, colours):
    watch = {"callbacks__sizes": {"_target_": "support.tricks.Sizes"}}
    run = train_tiny(colours, data__image_size=16, augment__start_scale=0.5, **length, **watch)
    assert np.loadtxt(run.dir / "widths").tolist() == [8] * 3 + [10] * 3 + [12] * 3 + [14] * 3 + [16] * 4


def test_a_network_of_one_size_is_refused_other_crops_at_once():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 24 * 20, 2))
    with pytest.raises(RecipeError, match=r"cannot train on crops of 12×10.*start_scale=null"):
        ClassificationModule(network, spec=SPEC, augment={"start_scale": 0.5})


def test_repeated_images_differ_and_are_not_neighbours(colours):
    data = ClassificationDataModule(colours, batch_size=12, image_size=8, augment={"repeats": 4})
    batches = list(data.train_dataloader())
    assert len(torch.cat([batch["index"] for batch in batches]).unique()) == 12
    for batch in batches:
        assert batch["index"].unique(return_counts=True)[1].tolist() == [4, 4, 4]
        assert (batch["index"] != batch["index"].roll(1)).all()
        assert len(batch["image"].unique(dim=0)) == 12


@pytest.mark.parametrize("keys", [{}, {"shift": 1, "erasing": 1.0}])
def test_keeping_images_in_memory_changes_no_pixel(keys, colours):
    kept, read = (
        ClassificationDataModule(colours, batch_size=48, image_size=8, augment=keys, in_memory=flag).train_dataloader()
        for flag in (True, False)
    )
    for _ in range(2):
        assert_identical(next(iter(kept))["image"], next(iter(read))["image"])


def test_the_second_recipe_has_torchvisions_sizes():
    config = load_recipe("imagenet_resnet_v2")
    spec = InputSpec(crop_ratio=config.data.crop_ratio)
    assert augment.crop_size(spec, config.augment, 0) == (176, 176)
    assert scoring_view(500, 500, spec)[0] == (232, 232)
