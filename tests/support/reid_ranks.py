"""Whole runs on whatever ranks there are."""

import shutil

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import TorchElasticEnvironment

from lightning_recipes import Interrupted, evaluate, train
from lightning_recipes.base import ranks
from lightning_recipes.reid.data import ReidDataModule
from lightning_recipes.reid.module import ReidModule
from support.reid import plain_backbone, tiny, train_tiny
from support.reid_head import whole
from support.runs import CARRY_ON, stop_at

CLIPPED = {"trainer__gradient_clip_val": 0.5, "trainer__accumulate_grad_batches": 2, "loss__label_smoothing": 0.1}
SAMPLED = {
    "head__sample_rate": 0.3,
    "data__num_classes": 101,
    "trainer__precision": 16,
    "optimizer__loss_scale": 8,
    **CLIPPED,
}


def head_state(module):
    weight = module.head.weight
    state = {"weight": weight, **module.trainer.optimizers[0].state[weight]}
    return {key: whole(value) if value.ndim else value.clone() for key, value in state.items()}


class Snapshot(pl.Callback):
    """Keeps the whole head as it is before the first step and after the latest."""

    first = latest = None

    def on_train_start(self, trainer, module):
        Snapshot.first = None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        Snapshot.first = Snapshot.first or head_state(module)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        Snapshot.latest = head_state(module)


WATCH = {"callbacks.watch": {"_target_": f"{__name__}.Snapshot"}}


def own_fit(root, head=None, ckpt_path=None, plugins=(), **arguments):
    """The module under a Trainer that the runner has no part in."""
    torch.manual_seed(0)
    data = ReidDataModule(root, batch_size=12, image_size=[8, 4], workers=0, num_classes=101)
    module = ReidModule(plain_backbone(), data.num_classes, spec=data.spec, head=head, optimizer={"lr": 0.01})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    plugins = [*plugins, TorchElasticEnvironment()] if ranks.world_size() > 1 else list(plugins)
    place = {"accelerator": "cpu", "devices": ranks.world_size(), "plugins": plugins}
    trainer = pl.Trainer(enable_checkpointing=False, **place, **quiet, **arguments)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return module


def resumed_head(stopped, copy):
    """The head with which a copy of a stopped run starts again."""
    ranks.run_on_rank_zero(lambda: shutil.copytree(stopped, copy))
    train(resume=copy, overrides=CARRY_ON)
    return Snapshot.first


def everything(root, folder, reference):
    """On 2 ranks it leaves a stopped run and a plain Lightning checkpoint, which other rank counts resume."""
    count = ranks.world_size()
    results = {"scores": evaluate(reference, {"scoring.rerank": True}).metrics}
    results["run"] = train("demo_reid", tiny(root, run_dir=folder / f"clipped-{count}", **CLIPPED) | WATCH)
    results["head"] = Snapshot.latest
    if count == 2:
        results["replicated"] = train_tiny(root, run_dir=folder / "replicated", head__sharded=False, **CLIPPED)
        results["unbroken"] = train_tiny(root, run_dir=folder / "unbroken", **SAMPLED)
        with pytest.raises(Interrupted):
            train("demo_reid", tiny(root, run_dir=folder / "stopped", **SAMPLED) | WATCH | stop_at(5))
        results["saved"] = Snapshot.latest
        module = own_fit(root, max_epochs=1)
        module.trainer.save_checkpoint(folder / "own.ckpt")
        results["own saved"] = head_state(module)
    results["resumed"] = resumed_head(folder / "stopped", folder / f"resumed-{count}")
    own_fit(root, ckpt_path=folder / "own.ckpt", max_epochs=2, callbacks=Snapshot())
    return results | {"own resumed": Snapshot.first}
