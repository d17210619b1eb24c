import gc
import multiprocessing
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_recipes import Interrupted, RecipeError, evaluate, list_recipes, load_recipe, pack, train
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.schema.spec import InputSpec
from support import brightness
from support.classification import tiny, train_tiny
from support.databases import as_file, photo, write_photos
from support.loaders import differences, samples, tallies, tally
from support.runs import CARRY_ON, assert_identical, logged, on_ranks, stop_at, weights


@pytest.fixture
def dali():
    return pytest.importorskip("nvidia.dali", reason="DALI has no wheel for this platform")


needs_dali = pytest.mark.usefixtures("dali")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_photos(root / "train", 36)
    write_photos(root / "val", 10, seed=1)
    return root


def assert_backends_agree(root, split, limit=0.5, **settings):
    expected, found = (samples(root, split, backend=name, **settings) for name in ("torch", "dali"))
    assert found["image"].dtype == torch.uint8
    assert differences(found.pop("image"), expected.pop("image")).max() < limit
    assert_identical(found, expected)


@needs_dali
@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"image_size": [40, 28], "interpolation": "bicubic", "crop_ratio": 0.6},
        {"image_size": 64, "interpolation": "lanczos", "crop_ratio": 1.0},
        {"spec": InputSpec(resize="squash", channels=1, mean=(0.5,), std=(0.2,)), "limit": 1},
        {"image_size": [41, 28], "resize": "pad"},
    ],
)
def test_dali_gives_the_torch_loaders_samples(photos, split, settings):
    assert_backends_agree(photos, split, **settings)


@needs_dali
def test_a_training_batch_may_be_larger_than_any_that_is_scored(photos):
    assert_backends_agree(photos, "train", batch_size=257, image_size=32)


@needs_dali
def test_every_augmentation_is_kept(photos):
    groups = [
        {"min_crop_area": 0.5, "flip": 1.0, "train_scale": 1.5, "jitter": 0.4, "erasing": 0.5, "repeats": 2},
        {"shift": 3, "policy": "randaugment", "magnitude": 4, "batched": True},
        {"rotate": 30, "vertical_flip": 0.5},
    ]
    for augment in groups:
        assert_backends_agree(photos, "train", 6, augment=augment)
    # A new key must be tried here, unless the module does it or DALI refuses it. `start_scale` is tried on resuming.
    elsewhere = {"transforms", "mixup", "cutmix", "mix_off", "start_scale"}
    assert AugmentConfig.model_fields.keys() == elsewhere.union(*groups)


@needs_dali
@pytest.mark.parametrize("split", ["train", "val"])
def test_what_dali_cannot_decode_as_pillow_does_still_gives_pillows_pixels(split, tmp_path):
    pixels, turned = photo(0, 40, 46), Image.Exif()
    turned[0x0112] = 6
    files = {
        "moving.gif": as_file(pixels, "GIF"),
        "clear.png": as_file(np.dstack([pixels, pixels[..., 0]])),
        "deep.png": as_file(pixels[..., 0].astype(np.uint16) * 257),
        "print.jpg": as_file(Image.fromarray(pixels).convert("CMYK"), "JPEG"),
        "turned.jpg": as_file(pixels, "JPEG", exif=turned),
        "grey.jpg": as_file(pixels[..., 0], "JPEG"),
        "progressive.jpg": as_file(pixels, "JPEG", progressive=True),
        "rgb.jpg": as_file(pixels, "JPEG", keep_rgb=True),
        "trailer.jpg": as_file(pixels, "JPEG") + b"more",
        "misnamed.jpg": as_file(pixels),
        "web.webp": as_file(pixels, "WEBP"),
        "dot.png": as_file(pixels[:1, :1]),
    }
    for position, (name, content) in enumerate(files.items()):
        path = tmp_path / "data" / split / "ab"[position % 2] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    assert_backends_agree(tmp_path / "data", split)
    assert_backends_agree(pack("data", "decoded", {"decoded": True}), split)


@needs_dali
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("damage", ["junk", "cut", "bad table"])
def test_a_bad_file_is_named(damage, workers, tmp_path):
    path = write_photos(tmp_path / "train", 8) / "b" / "005.jpg"
    whole = path.read_bytes()
    table = whole.index(b"\xff\xc4") + 5  # Its header passes, and so DALI is the first to fail on it.
    path.write_bytes(
        {"junk": b"?", "cut": whole[:-200], "bad table": whole[:table] + b"\xff" + whole[table + 1 :]}[damage]
    )
    with pytest.raises(RecipeError, match=r"^Cannot read .*b/005\.jpg"):
        samples(tmp_path, backend="dali", workers=workers)


@needs_dali
def test_a_file_that_only_pillow_can_read_costs_no_batch(photos, monkeypatch):
    from lightning_recipes.classification import dali as backend

    files, calls = backend._files, iter(range(1000))
    spoilt = lambda plan: [np.zeros_like(part) for part in files(plan)] if next(calls) == 2 else files(plan)  # noqa: E731
    monkeypatch.setattr(backend, "_files", spoilt)
    assert_backends_agree(photos, "train")


@needs_dali
@pytest.mark.slow
def test_ten_images_on_three_ranks_are_each_scored_once_in_each_of_three_epochs(photos):
    sizes = {photos: 3, pack(photos, "packed"): 9}  # Three images in all, and three on each rank.
    jobs = [(root, {"data__backend": "dali", "data__batch_size": size}) for root, size in sizes.items()]
    for trained, scored in on_ranks(3, tallies, jobs):
        assert scored == [list(range(10))] * 3
        assert {len(epoch) for rank in trained for epoch in rank} == {12}
        assert [sorted(sum(epoch, [])) for epoch in zip(*trained, strict=True)] == [list(range(36))] * 3  # noqa: RUF017
        assert len({frozenset(epoch) for epoch in trained[0]}) == 3


@needs_dali
@pytest.mark.parametrize("limits", [{}, {"trainer__limit_train_batches": 2, "trainer__limit_val_batches": 2}])
def test_sanity_checks_and_limits_leave_no_epoch_short(photos, limits):
    settings = {"data__batch_size": 3, "trainer__num_sanity_val_steps": 1, **limits}
    [trained], scored = tally(photos, data__backend="dali", data__workers=1, **settings)
    assert [len(epoch) for epoch in trained] == [6 if limits else 36] * 3
    assert scored == [list(range(6 if limits else 10))] * 3
    assert ([trained], scored) == tally(photos, **settings)


@needs_dali
def test_a_worker_can_collect_garbage_though_it_inherits_a_dead_pipeline(photos):
    data = ClassificationDataModule(photos, splits=["val"], backend="dali", workers=0, image_size=24)
    gc.disable()
    try:
        cycle = data.val_dataloader()
        cycle.append(cycle)
        list(cycle[0])
        del cycle
        worker = multiprocessing.get_context("fork").Process(target=gc.collect)
        worker.start()
    finally:
        gc.enable()
    worker.join(30)
    worker.kill()
    assert worker.exitcode == 0


@needs_dali
def test_a_new_head_is_probed_through_dali(photos):
    keys = {"init_from": train_tiny(photos, "noisy_network"), "init_exclude": "6", "head.probe": True}
    runs = [
        train_tiny(photos, "noisy_network", data__backend=name, optimizer__lr=0, **keys) for name in ("torch", "dali")
    ]
    heads = [weights(run)["network.6.weight"].flatten() for run in runs]
    assert torch.cosine_similarity(*heads, dim=0) > 0.99


@needs_dali
@pytest.mark.parametrize(("step", "workers"), [(3, 0), (4, 2)])
def test_a_dali_run_resumes_bit_for_bit(step, workers, photos):
    augment = {"policy": "trivialaugment", "erasing": 0.5, "mixup": 0.2, "start_scale": 0.5}
    settings = tiny(photos, "noisy_network", data__backend="dali", trainer__max_epochs=3, augment=augment)
    unbroken = train("demo_classify", settings)
    with pytest.raises(Interrupted):
        train("demo_classify", settings | stop_at(step) | {"run_dir": "run", "data.workers": workers})
    resumed = train(resume="run", overrides=CARRY_ON)
    assert_identical(weights(resumed), weights(unbroken))
    assert logged(resumed) == logged(unbroken)
    assert evaluate(resumed.dir, {"data.backend": "torch"}).metrics["val/loss"] == pytest.approx(
        resumed.metrics["val/loss"], abs=0.01
    )


@needs_dali
def test_the_augmentations_of_every_classification_recipe_load(photos):
    recipes = [load_recipe(name) for name in list_recipes()]
    chosen = [recipe for recipe in recipes if recipe.data.backends == ("torch", "dali")]
    assert len(chosen) > 3
    for recipe in (recipe for recipe in chosen if not recipe.augment.needs_workers):
        keys = {"data.backend": "dali", "data.on_device": False, "data.root": photos, "data.batch_size": 12}
        data = load_recipe(recipe, keys).data
        settings = data.model_dump() | {"workers": 0, "image_size": 32}
        module = ClassificationDataModule(**settings, augment=recipe.augment, splits=["train"])
        assert next(iter(module.train_dataloader()))["image"].shape[:2] == (12, 3)


def test_the_gpu_graph_fits_dalis_schemas(dali):
    """Building it takes a driver. Defining it checks each operator's arguments and backend."""
    from lightning_recipes.classification.dali import define

    [images] = define(InputSpec(), 8, 2, gpu=1)._graph_out
    assert images.device == "gpu"
    assert images.source.inputs[0].source._op.device == "mixed"


@pytest.mark.parametrize("cropped", [True, False])
def test_the_gpu_is_never_asked_for_a_crop_with_fancy_upsampling(cropped, dali, monkeypatch):
    """nvJPEG refuses that for most camera JPEGs, and DALI then decodes on the CPU without a word."""
    from lightning_recipes.classification.dali import define, import_dali

    calls = []
    for name in ("image", "image_slice"):
        decode = getattr(import_dali().fn.decoders, name)
        spy = lambda *given, decode=decode, **keys: calls.append(keys) or decode(*given, **keys)  # noqa: E731
        monkeypatch.setattr(import_dali().fn.decoders, name, spy)
    define(InputSpec(), 8, 2, gpu=0, cropped=cropped)
    [keys] = calls
    assert (keys["device"], "start" in keys, keys["jpeg_fancy_upsampling"]) == ("mixed", cropped, not cropped)


def test_without_dali_the_error_says_how_to_install_it(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(RecipeError, match="pip install nvidia-dali-cuda120"):
        train_tiny(photos, data__backend="dali")
    assert train_tiny(pack(photos, "packed")).metrics["val/count"] == 10


def test_a_task_without_dali_refuses_it(tmp_path):
    (tmp_path / "brightness.yaml").write_text(brightness.RECIPE)
    with pytest.raises(RecipeError, match=r"^This task has no data.backend=dali"):
        load_recipe("brightness.yaml", ["data.backend=dali"])
