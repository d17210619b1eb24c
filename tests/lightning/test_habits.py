"""What users of plain LightningModules are used to doing."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchmetrics import Accuracy, ClasswiseWrapper
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Normalize, PILToTensor, ToTensor

from lightning_recipes import RecipeError, load, report
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule
from lightning_recipes.reid import ReidModule
from support.classification import plain_network
from support.reid import plain_backbone, write_identities
from support.runs import on_ranks
from support.tasks import Steps, own_trainer

NETWORK = {"_target_": "support.classification.plain_network"}


def pairs():
    images = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(images, torch.arange(16) % 3), 4)


def rates(module):
    own_trainer(callbacks=[steps := Steps()], max_epochs=1).fit(module, pairs())
    return steps.rates


def test_an_overridden_forward_is_what_trains():
    class Zero(ClassificationModule):
        def forward(self, images):
            return 0 * super().forward(images)

    own_trainer(callbacks=[steps := Steps()]).fit(Zero(NETWORK, 3), pairs())
    assert steps.losses == pytest.approx([torch.tensor(3.0).log().item()] * 8)


def test_overrides_that_leave_something_out_are_named(capsys):
    class Careful(ClassificationModule):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)

    class Hasty(ReidModule):
        def on_train_batch_end(self, *arguments):
            pass

        def forward(self, images):
            return super().forward(images)

    Careful(NETWORK, 3)
    assert not capsys.readouterr().out
    Hasty(plain_backbone(), 3)
    said = capsys.readouterr().out
    assert "does not call super().on_train_batch_end" in said
    assert "forward is not called by `losses`" in said


def test_a_group_keeps_its_own_rate():
    class Extra(ClassificationModule):
        def configure_optimizers(self):
            built = super().configure_optimizers()
            built.add_param_group({"params": [torch.nn.Parameter(torch.zeros(1))], "lr": 1e-6})
            return built

    module = Extra(NETWORK, 3, optimizer={"lr": 1e-3}, schedule={"warmup": 0.5})
    assert rates(module) == pytest.approx([0, 5e-7, 1e-6, 1e-6])


def test_a_scheduler_of_ones_own_starts_from_the_peak():
    class Own(ClassificationModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()["optimizer"]
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)]

    assert rates(Own(NETWORK, 3, schedule={"warmup": 1})) == [0.1] * 4


class WithRate(ClassificationModule):
    def __init__(self, lr=0.01, learning_rate=1e-7, **arguments):
        super().__init__(**{"network": NETWORK, "num_classes": 3} | arguments)
        self.save_hyperparameters()
        self.lr = lr


def test_a_rate_reaches_hparams_and_yields_to_one_given_on_loading():
    module = WithRate()
    module.lr = 0.05
    assert module.hparams.learning_rate == 0.05
    (trainer := own_trainer()).fit(module, pairs())
    trainer.save_checkpoint("last.ckpt")
    assert WithRate.load_from_checkpoint("last.ckpt").lr == 0.05
    assert WithRate.load_from_checkpoint("last.ckpt", lr=1e-5).lr == 1e-5


def test_class_weights_as_a_tensor_are_saved():
    loss = {"_target_": "torch.nn.CrossEntropyLoss", "weight": torch.tensor([1.0, 2.0, 3.0])}
    (trainer := own_trainer()).fit(ClassificationModule(NETWORK, 3, loss=loss), pairs())
    trainer.save_checkpoint("last.ckpt")
    assert ClassificationModule.load_from_checkpoint("last.ckpt").own_loss.weight.tolist() == [1, 2, 3]


def test_a_tuned_batch_size_is_used(colours):
    data = ClassificationDataModule(colours, batch_size=2, image_size=8, workers=0)
    module = ClassificationModule(NETWORK, 3, spec=data.spec)
    size = Tuner(own_trainer()).scale_batch_size(module, datamodule=data, max_trials=2, steps_per_trial=1)
    assert len(next(iter(data.train_dataloader()))["label"]) == size > 2


def wrapped_scores():
    torch.manual_seed(0)
    each = ClasswiseWrapper(Accuracy("multiclass", num_classes=3, average=None))
    module = ClassificationModule(
        plain_network(3), metrics={"each": each, "twice": 2 * Accuracy("multiclass", num_classes=3)}
    )
    return own_trainer().validate(module, pairs(), verbose=False)[0]


def test_metrics_that_hold_metrics_work_on_two_ranks():
    alone = wrapped_scores()
    assert alone["val/twice"] == pytest.approx(2 * alone["val/top1"])
    assert on_ranks(2, wrapped_scores) == pytest.approx(alone)


class Weighted(nn.Module):
    """A loss with a buffer, which fits every task and counts its calls."""

    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Buffer(torch.tensor(2.0)), 0

    def forward(self, outputs, targets):
        self.calls += 1
        return self.weight * outputs.square().mean()


def test_a_loss_is_passed_as_an_object(case, root, capsys):
    trainer, loss = own_trainer(max_steps=2), Weighted()
    trainer.fit(case.module(loss=loss), case.data(root))
    assert loss.calls == 2
    trainer.save_checkpoint("last.ckpt")
    assert case.kind.load_from_checkpoint("last.ckpt", loss=loss).own_loss is loss
    assert "Warning" not in capsys.readouterr().out
    assert case.kind.load_from_checkpoint("last.ckpt").own_loss is None
    assert "pass loss= again" in capsys.readouterr().out
    assert load("last.ckpt", trust=True)


def test_class_weights_give_torchs_own_loss():
    loss, (images, labels) = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2])), next(iter(pairs()))
    for given in (loss, lambda logits, targets: loss(logits, targets)):
        module = ClassificationModule(NETWORK, 3, loss=given)
        assert module.losses((images, labels))["loss"] == loss(module(images), labels)
    with pytest.raises(RecipeError, match="is a class"):
        ClassificationModule(NETWORK, 3, loss=nn.CrossEntropyLoss)


@pytest.mark.parametrize("held_out", [False, True])
def test_the_test_set_is_read_when_it_is_asked_for(case, root, held_out):
    shutil.copytree(root, "data")
    if held_out and case.name == "reid":
        write_identities(Path("data/train"), 12)
    if not held_out:
        with pytest.raises(RecipeError, match="has no test"):
            own_trainer().test(case.module(), case.data("data"))
        Path("data/val").rename("data/test")
        shutil.copytree(root / "val", "data/val")
    keys = {"test_fraction": 0.3} if held_out else {}
    module, data = case.module(), case.data("data", **keys)
    scores = own_trainer().test(module, datamodule=data, verbose=False)
    assert scores == own_trainer().test(module, case.data("data", splits=["train", "test"], **keys), verbose=False)
    assert scores[0]["test/count"] > 0


@pytest.mark.parametrize(
    ("steps", "size", "warning"),
    [
        ([ToTensor()], 24, "Use PILToTensor()"),
        ([PILToTensor()], 24, None),
        ([ToTensor(), Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])], 24, None),
        ([PILToTensor()], 32, "spec={'size': (24, 24)}"),
    ],
)
def test_a_loader_whose_pixels_differ_from_those_of_load_is_named(steps, size, warning, root, capsys):
    loader = DataLoader(ImageFolder(root / "train", Compose(steps)), 6)
    own_trainer().fit(ClassificationModule(NETWORK, 3, spec={"size": (size, size)}), loader, loader)
    printed = capsys.readouterr().out
    assert printed.count("Warning") == bool(warning)
    assert (warning or "") in printed


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_a_plain_loaders_names_are_kept_and_its_logs_make_a_report(logger, root):
    loader = DataLoader(Subset(ImageFolder(root / "train", PILToTensor()), range(0, 24, 2)), 6)
    trainer = own_trainer(logger=logger("logs"), enable_checkpointing=True)
    trainer.fit(module := ClassificationModule(NETWORK, 3, spec={"size": (24, 24)}), loader, loader)
    assert load(trainer.log_dir).classes == ["c0", "c1", "c2"]
    page = report(trainer.log_dir).read_text()
    assert f"val/loss<b>{module.scores['val/loss']:.4f}</b>" in page
    assert "<figcaption>loss</figcaption>" in page
    assert "does not name the data" in page


def test_a_trainers_report_has_pictures_of_our_data(case, root):
    for _ in range(2):
        trainer = own_trainer(logger=CSVLogger("logs"), enable_checkpointing=True, max_epochs=1)
        trainer.fit(case.module(), case.data(root))
    assert "Training samples" in report(trainer.log_dir).read_text()
    assert "version_1" in report("logs/lightning_logs").read_text()


class Drawing(Dataset):
    """Its pixels are draws from each global generator."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        colour = [random.randrange(256), np.random.randint(256), torch.randint(256, ()).item()]
        return np.full((8, 8, 3), colour, np.uint8), index % 2


def test_numpy_and_random_follow_the_seed_in_any_worker():
    def colours(workers, seed):
        sets = {"train": Drawing(), "val": Drawing()}
        data = ClassificationDataModule(sets, batch_size=4, image_size=8, workers=workers, seed=seed)
        return torch.cat([batch["image"][:, :, 0, 0] for batch in data.train_dataloader()])

    first = colours(0, seed=1)
    assert torch.equal(first, colours(2, seed=1))
    assert (first != colours(0, seed=2)).any(0).all()
    assert all(len(channel.unique()) > 8 for channel in first.T)
