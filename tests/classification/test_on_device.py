"""`data.on_device`, and what else `cifar10_airbench` brings: alternating flips, whitening and scored views."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional

from lightning_recipes import Interrupted, RecipeError, evaluate, export, load, protect, train
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule, batch_augment, on_device
from lightning_recipes.classification.config import AugmentConfig
from lightning_recipes.data.sampling import TrainBatchSampler, hashed_draws
from lightning_recipes.schema.spec import InputSpec
from support.classification import train_tiny
from support.runs import CARRY_ON, assert_identical, stop_at, weights
from support.tasks import own_trainer

AUGMENT = {"shift": 2, "erasing": 0.5, "jitter": 0.2, "flip": "alternate"}


def module_of(root, **keys):
    return ClassificationDataModule(root, **{"batch_size": 12, "image_size": 12, "workers": 0} | keys)


def test_the_hash_is_splitmix64():
    """The first outputs of its reference implementation, from the seed 0."""
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert hashed_draws(np.array([0]), 3)[:, 0].tolist() == [(each >> 11) / 2**53 for each in expected]


def test_its_draws_have_the_distribution_of_the_workers():
    spec, config = InputSpec(size=(20, 28)), AugmentConfig(shift=3, flip=0.3, erasing=0.6)
    ours = on_device.draw_batch(np.arange(3000), 0.3, spec, config)
    theirs = [batch_augment.draw(spec.size, spec, config) for _ in range(3000)]
    for key, column in [("rows", 5), ("columns", 5), *(("erased", column) for column in range(4))]:
        first, second = (rows[:, column] * (rows[:, 2] > 0) for rows in (ours[key], np.stack([t[key] for t in theirs])))
        assert stats.ks_2samp(first, second).pvalue > 0.001, (key, column)


def test_it_has_the_torch_loaders_pixels_order_and_labels(colours):
    plain, kept = (module_of(colours, augment={"shift": 0, "flip": 1}, on_device=on) for on in (False, True))
    for loaders in (
        (each.train_dataloader() for each in (plain, kept)),
        (m.val_dataloader()[0] for m in (plain, kept)),
    ):
        for first, second in zip(*loaders, strict=True):
            assert first.pop("set") == second.pop("set")
            assert_identical(first, second)


def test_the_ranks_together_make_one_ranks_batch(colours):
    data = module_of(colours, augment=AUGMENT, on_device=True)

    def first(**place):
        draws = TrainBatchSampler(data.epoch_order, steps=4, batch_size=12, seed=0, **place)
        return next(iter(data.loader(data.train_set, draws)))["image"]

    assert torch.cat([first(rank=rank, world_size=3) for rank in range(3)]).equal(first())


def test_a_batch_is_cut_without_a_wait(colours):
    loader = module_of(colours, augment=AUGMENT, on_device=True).train_dataloader()
    loader.pixels = loader.pixels.to("meta")
    assert next(iter(loader))["image"].is_meta


@pytest.mark.parametrize("keys", [{}, {"on_device": True}, {"backend": "dali"}], ids=str)
def test_each_image_is_mirrored_in_every_other_epoch(keys, colours):
    if "backend" in keys:
        pytest.importorskip("nvidia.dali")
    data = module_of(colours, augment={"shift": 0, "flip": "alternate"}, **keys)
    data.train_dataloader()
    draws, mirrored = TrainBatchSampler(data.epoch_order, steps=4, batch_size=12, seed=0), torch.zeros(3, 48).bool()
    for epoch in range(3):
        draws.set_epoch(epoch)
        for batch in data.loader(data.train_set, draws):
            for index, image in zip(batch["index"].tolist(), batch["image"].float(), strict=True):
                plain = data.train_set.scored_view(index)
                mirrored[epoch, index] = (image.flip(2) - plain).norm() < (image - plain).norm()
    assert 14 < mirrored[0].sum() < 34
    assert (mirrored[1:] != mirrored[:-1]).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, r"augment\.shift=N"),
        ({"augment": {"shift": 1, "start_scale": 0.5}}, "crops of other sizes"),
        ({"augment": {"shift": 1}, "backend": "dali"}, "no DALI"),
        ({"augment": {"shift": 1}, "image_size": 2000}, r"48 images of 2000×2000 take 0\.58 GB.*1\.00 GB"),
    ],
)
def test_what_it_cannot_do_is_refused(keys, message, colours, monkeypatch):
    monkeypatch.setattr(on_device.psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))
    with pytest.raises(RecipeError, match=message):
        module_of(colours, on_device=True, **keys).train_dataloader()


def airbench(root):
    keys = {"data.root": root, "data.batch_size": 12, "model.args.widths": [24, 24, 24], "trainer.max_epochs": 2}
    return keys | {"trainer.precision": 32, "augment.erasing": 0.3, "trainer.limit_val_batches": 1}


def test_airbench_whitens_its_data_once_and_resumes_bit_for_bit(colours):
    unbroken = train("cifar10_airbench", airbench(colours))
    with pytest.raises(Interrupted):
        train("cifar10_airbench", airbench(colours) | stop_at(5) | {"run_dir": "run"})
    assert_identical(weights(train(resume="run", overrides=CARRY_ON).dir), weights(unbroken.dir))

    model, samples = load(unbroken.dir), module_of(colours, image_size=32, crop_ratio=1).train_set
    images = model.normalize(torch.stack([samples.scored_view(index) for index in range(48)]))
    outputs = functional.conv2d(images, model.network.whiten.weight[:12]).transpose(0, 1).flatten(1)
    moments = outputs @ outputs.T / outputs.shape[1]
    torch.testing.assert_close(moments, torch.eye(12), atol=0.1, rtol=0)

    further = train("cifar10_airbench", airbench(colours) | {"init_from": unbroken.dir, "data.root": colours / "val"})
    assert load(further.dir).network.whiten.weight.equal(model.network.whiten.weight)


def test_another_loader_is_told_to_whiten_first():
    module = ClassificationModule("airbench", 2, spec=InputSpec(size=(32, 32)))
    loader = torch.utils.data.DataLoader([(torch.randn(3, 32, 32), 1)] * 2, 2)
    with pytest.raises(RecipeError, match="initialize_from"):
        own_trainer(max_steps=1).fit(module, loader)
    module.network.initialize_from(lambda count: torch.randn(8, 3, 32, 32))
    own_trainer(max_steps=1).fit(module, loader)


def test_six_views_are_weighted_as_airbench_weights_them():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 25, 2))
    module = ClassificationModule(network, spec=InputSpec(size=(5, 5)), scoring={"flip": True, "shift": 1})
    images, expected = torch.randn(2, 3, 5, 5), 0
    for places, weight in (([0, 1, 2, 3, 4], 1 / 4), ([1, 0, 1, 2, 3], 1 / 8), ([1, 2, 3, 4, 3], 1 / 8)):
        view = images[:, :, places][:, :, :, places]
        expected += weight * (network(view) + network(view.flip(3)))
    torch.testing.assert_close(module.predict_step(images, 0), expected)


def test_scoring_prediction_and_an_export_average_the_same_views_once(colours):
    run = train_tiny(colours, scoring__flip=True, scoring__shift=2, ema__decay=0.5)
    loss, files = run.metrics["val/loss"], sorted(colours.glob("val/*/*"))
    assert abs(evaluate(run.dir, {"scoring.flip": False, "scoring.shift": 0}).metrics["val/loss"] - loss) > 1e-4
    labels = torch.tensor([("blue", "green", "red").index(file.parent.name) for file in files])
    for model in (run.dir, export(run.dir, {"trainer.limit_val_batches": 0}, output="model.onnx")):
        assert evaluate(model).metrics["val/loss"] == pytest.approx(loss, abs=1e-5)
        logits = torch.stack(list(load(model).outputs(files)))
        assert functional.cross_entropy(logits, labels).item() == pytest.approx(loss, abs=1e-5)
    with pytest.raises(RecipeError, match="part of the graph"):
        evaluate("model.onnx", {"scoring.shift": 1})


def test_what_would_fail_the_last_validation_is_refused_before_the_first_step(colours, monkeypatch):
    with pytest.raises(RecipeError, match=r"scoring\.shift=12 should be below"):
        train_tiny(colours, scoring__shift=12, **stop_at(1, "CrashAt"))
    monkeypatch.setattr(on_device.psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * 60 * 12 * 12 * 3))
    with pytest.raises(RecipeError, match="The val set does not fit"):
        train_tiny(colours, data__on_device=True, augment__shift=1, **stop_at(1, "CrashAt"))


def test_int8_runs_and_protected_files_keep_the_views(colours):
    run = train_tiny(colours, scoring__flip=True, scoring__shift=3)
    tuned = train("imagenet_qat", {"init_from": run.dir, "trainer.max_steps": 2, "data.batch_size": 12})
    assert evaluate(tuned.dir).metrics["val/loss"] == pytest.approx(tuned.metrics["val/loss"], abs=1e-6)
    protected = protect(run.dir, output="model.int8")
    assert load(protected).scoring == load(tuned.dir).scoring == load(run.dir).scoring


def test_int8_training_whitens_too_and_its_groups_know_the_weights(colours):
    keys = airbench(colours) | {"model.name": "airbench", "data.image_size": 32, "quant.float_phase": 0}
    keys |= {"optimizer.groups.fixed": {"layers": ["fc.weight"], "lr_scale": 0}, "trainer.max_epochs": 1}
    keys |= {"checkpointing.keep_every_steps": 1}
    run = train("demo_int8", keys | {"quant.mode": "qat"})
    first, last = weights(run.dir, "step_00000001"), weights(run.dir)
    assert last["network.whiten.master"].any()
    assert last["network.fc.master"].equal(first["network.fc.master"])
