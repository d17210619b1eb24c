"""A tiny module, DataModule and run of each task, for tests that hold for all of them."""

from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

from lightning_recipes import train
from lightning_recipes.base import ranks
from lightning_recipes.classification import ClassificationDataModule, ClassificationModule
from lightning_recipes.int8 import Int8Module
from lightning_recipes.reid import ReidDataModule, ReidModule
from lightning_recipes.super_resolution import SuperResolutionDataModule, SuperResolutionModule


@dataclass(frozen=True)
class Case:
    """The data is `support.released.write_data`'s: 24 training and 9 validation images of 3 classes."""

    name: str
    kind: type
    arguments: tuple[Any, ...]
    data_kind: type
    data_keys: dict[str, Any]
    score: str
    recipe: str
    metric: dict[str, Any]
    """One that the task does not have."""
    loss: dict[str, Any]

    def module(self, kind=None, **keywords):
        torch.manual_seed(0)
        return (kind or self.kind)(*self.arguments, **({"optimizer": {"lr": 1e-3}} | keywords))

    def data(self, root, **keywords):
        return self.data_kind(root, **({"batch_size": 6, "workers": 0} | self.data_keys | keywords))

    def pairs(self, count):
        """Samples for a plain DataLoader."""
        generator = torch.Generator().manual_seed(0)
        images = torch.randint(256, (count, 3, 16, 16), dtype=torch.uint8, generator=generator)
        if self.name == "super_resolution":
            return [(image[:, ::2, ::2], image) for image in images]
        return [(image, position % 3) for position, image in enumerate(images)]

    def loader(self, count=12, batch_size=4):
        return DataLoader(self.pairs(count), batch_size=batch_size)

    def train(self, root, **more):
        """A run of two epochs of four steps. Write `a__b` for `a.b`."""
        keys = {f"data.{key}": value for key, value in self.data_keys.items()}
        keys |= {f"model.{key}": value for key, value in self.arguments[0].items()}
        keys |= {"data.root": root, "data.batch_size": 6, "data.workers": 0, "optimizer.lr": 1e-3, "schedule.warmup": 0}
        keys |= {"trainer.max_epochs": 2, "trainer.limit_train_batches": 4, "trainer.val_check_interval": 4}
        keys |= {"trainer.accelerator": "cpu", "trainer.precision": 32, "trainer.enable_progress_bar": False}
        keys |= {"reid": {"data.images_per_identity": 2}, "int8": {"quant.float_phase": 0}}.get(self.name, {})
        return train(self.recipe, keys | {key.replace("__", "."): value for key, value in more.items()})


_CLASSIFIER = ({"name": "convnet", "args": {"widths": [4]}}, 3), ClassificationDataModule, {"image_size": 8}, "val/top1"
_CLASSIFIERS_PARTS = {"_target_": "torchmetrics.F1Score", "average": "macro"}, {"_target_": "torch.nn.MultiMarginLoss"}
CASES = [
    Case("classification", ClassificationModule, *_CLASSIFIER, "demo_classify", *_CLASSIFIERS_PARTS),
    Case("int8", Int8Module, *_CLASSIFIER, "demo_int8", *_CLASSIFIERS_PARTS),
    Case(
        "reid",
        ReidModule,
        ({"_target_": "support.reid.plain_backbone", "features": 4, "stages": 4}, 3),
        ReidDataModule,
        {"image_size": 8},
        "val/map",
        "demo_reid",
        {"_target_": "torchmetrics.clustering.CalinskiHarabaszScore"},
        {"_target_": "torch.nn.CrossEntropyLoss"},
    ),
    Case(
        "super_resolution",
        SuperResolutionModule,
        ({"name": "compact", "args": {"blocks": 1, "width": 4}}, 2),
        SuperResolutionDataModule,
        {"patch_size": 6},
        "val/psnr",
        "demo_sr",
        {"_target_": "torchmetrics.MeanAbsoluteError"},
        {"_target_": "torch.nn.functional.mse_loss"},
    ),
]


def own_trainer(**arguments):
    """A quiet Trainer on the ranks that there are, for two epochs of at most four steps."""
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    place = {"accelerator": "cpu", "devices": ranks.world_size()}
    place |= {"plugins": [TorchElasticEnvironment()]} if ranks.world_size() > 1 else {}
    return pl.Trainer(
        **(quiet | place | {"max_epochs": 2, "limit_train_batches": 4, "num_sanity_val_steps": 0} | arguments)
    )


class Steps(pl.Callback):
    """Keeps each step's rate, loss and sample indices."""

    def __init__(self):
        self.rates, self.losses, self.batches = [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append(optimizer.param_groups[-1]["lr"])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())
        self.batches.append(batch["index"].tolist() if isinstance(batch, dict) else None)


class OwnSteps(ClassificationModule):
    """A subclass as a Lightning user writes one, with none of our hooks."""

    def __init__(self, *arguments, weight=1.0, **keywords):
        super().__init__(*arguments, **keywords)
        self.weight = weight

    def training_step(self, batch, batch_idx):
        return self.weight * torch.nn.functional.cross_entropy(self(batch["image"]), batch["label"])

    def validation_step(self, batch, batch_idx):
        hits = self(batch["image"]).argmax(1) == batch["label"]
        self.log("val/top1", hits.float().mean(), batch_size=len(hits))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.004)


def _with_own_rate(kind):
    return type(
        f"Own{kind.__name__}",
        (kind,),
        {"configure_optimizers": lambda self: torch.optim.AdamW(self.parameters(), lr=0.004)},
    )


globals().update({f"Own{case.kind.__name__}": _with_own_rate(case.kind) for case in CASES})


def plain_loader_scores():
    """By task, the scores of 11 and of 2 samples; and what each rank printed."""
    found = {}
    with redirect_stdout(StringIO()) as printed:
        for case in CASES:
            found[case.name] = []
            for count in (11, 2):
                added = {"added": case.metric} if count > 2 or case.name != "reid" else {}
                added |= {"auroc": {"_target_": "torchmetrics.AUROC"}} if case.name == "classification" else {}
                own_trainer().validate(module := case.module(metrics=added), case.loader(count, 2), verbose=False)
                assert len({repr(scores) for scores in ranks.gather(module.scores)}) == 1
                found[case.name].append(module.scores)
            own_trainer(max_steps=1).fit(case.module(), case.loader())
    return found, ranks.gather(printed.getvalue())
