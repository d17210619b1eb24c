import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from lightning_recipes import RecipeError
from lightning_recipes.classification import batch_augment
from lightning_recipes.classification.augment import distort, shift_and_flip
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.schema.spec import InputSpec
from support.databases import photo
from support.loaders import differences, samples

COUNT, SIZE = 120, (40, 56)
IMAGES = torch.from_numpy(np.stack([photo(seed, *SIZE) // 2 + 40 for seed in range(COUNT)])).permute(0, 3, 1, 2)


def each_seeded(work):
    results = []
    for seed, image in enumerate(IMAGES):
        torch.manual_seed(seed)
        results.append(work(image))
    return default_collate(results)


@pytest.mark.parametrize(
    ("keys", "interpolation", "worst"),
    [
        ({"shift": 5, "erasing": 0.5}, "bilinear", 0),
        ({"jitter": 0.4}, "bilinear", 0.5),
        ({"vertical_flip": 0.5}, "bilinear", 0),
        ({"rotate": 180, "vertical_flip": 0.5}, "bilinear", 0.5),
        ({"policy": "trivialaugment"}, "bilinear", 0.5),
        ({"policy": "trivialaugment"}, "nearest", 1),
        ({"policy": "trivialaugment"}, "lanczos", 1),
        ({"policy": "autoaugment"}, "bilinear", 1.5),
        ({"policy": "randaugment", "magnitude": 15, "jitter": 0.2, "erasing": 0.5, "shift": 2}, "bilinear", 2),
    ],
)
def test_a_batch_gets_what_torchvision_does_to_each_image(keys, interpolation, worst):
    config, spec = AugmentConfig(**keys), InputSpec(interpolation=interpolation)

    def one_by_one(image):
        return distort(shift_and_flip(image, config.shift, config.flip) if config.shift else image, spec, config)

    expected = each_seeded(one_by_one)
    drawn = each_seeded(lambda _: batch_augment.draw(SIZE, spec, config))
    assert differences(expected, IMAGES).mean() > 5
    assert differences(batch_augment.apply(IMAGES.clone(), drawn, spec), expected).max() <= worst


def test_no_operation_waits_for_the_device():
    config = AugmentConfig(policy="autoaugment", jitter=0.2, erasing=0.5, shift=2)
    drawn = each_seeded(lambda _: batch_augment.draw(SIZE, InputSpec(), config))
    drawn["steps"][:, -1, 0] = torch.arange(COUNT) % len(batch_augment._NAMES)
    result = batch_augment.apply(IMAGES.to("meta"), drawn, InputSpec())
    assert (result.shape, result.dtype, result.device.type) == (IMAGES.shape, torch.uint8, "meta")


MIXUP = {"jitter": 0.4, "policy": "autoaugment", "erasing": 0.5}


@pytest.mark.parametrize("more", [{}, {"shift": 2}])
def test_the_torch_loader_gives_the_same_samples_either_way(more, colours):
    plain, batched = (samples(colours, augment=MIXUP | more | {"batched": value}) for value in ("auto", True))
    assert plain["index"].equal(batched["index"])
    assert plain["label"].equal(batched["label"])
    assert 0 < differences(plain["image"], batched["image"]).mean() < 0.5
    assert differences(samples(colours, augment=more)["image"], batched["image"]).median() > 10
    assert samples(colours, augment=MIXUP | more | {"batched": True}, workers=2)["image"].equal(batched["image"])


@pytest.mark.parametrize(
    ("device", "keys", "place"),
    [
        ("cuda", {}, "cuda"),
        ("cuda", {"policy": "timm_randaugment"}, None),
        ("mps", {}, None),
        ("mps", {"batched": True}, "cpu"),
        ("cpu", {}, None),
    ],
)
def test_only_cuda_distorts_the_batch_itself(device, keys, place, colours, monkeypatch):
    data = ClassificationDataModule(colours, augment=MIXUP | keys, batch_size=4, image_size=24, workers=0)
    monkeypatch.setattr(data, "_device", lambda: torch.device(device))
    assert getattr(data.train_dataloader(), "device", None) == (place and torch.device(place))
    assert not hasattr(data.val_dataloader()[0], "device")


@pytest.mark.parametrize("keys", [{"augment": {"batched": True}}, {"on_device": True}])
def test_a_policy_that_no_batch_can_get_is_refused(keys, colours):
    augment = keys.get("augment", {}) | {"policy": "timm_randaugment", "shift": 0}
    with pytest.raises(RecipeError, match="one image at a time"):
        ClassificationDataModule(colours, **keys | {"augment": augment})
