"""The checks of process groups. All but the first need two GPUs, or run on two CPU processes under `--short`."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import TorchElasticEnvironment

from benchmarks.gpu.one_device import NAN_KEYS, skipped_step_3
from benchmarks.gpu.plan import Plan, SignalAtStep, Skipped, calling, weights
from lightning_recipes import Interrupted, Run, train
from lightning_recipes.base import ranks
from lightning_recipes.engine.distributed.hardware import Hardware
from lightning_recipes.engine.distributed.launch import free_port, join_group, on_every_rank
from lightning_recipes.engine.distributed.watchdog import watching
from lightning_recipes.engine.trainer import RepeatableDDP
from lightning_recipes.reid import ReidModule


def one_rank(plan: Plan) -> str:
    """The rendezvous, the side group, the watchdog and DDP around a sharded head, as a job of several has them."""
    generator = torch.Generator().manual_seed(0)
    pairs = [(torch.randn(3, 32, 16, generator=generator), n % 4) for n in range(32)]

    def fit(**ddp: Any) -> dict[str, torch.Tensor]:
        torch.manual_seed(0)
        module = ReidModule({"name": "resnet18", "stages": 1}, 4, optimizer={"name": "sgd", "lr": 0.01})
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = pl.Trainer(
            accelerator=plan.device, devices=1, max_steps=3, use_distributed_sampler=False, **quiet, **ddp
        )
        trainer.fit(module, torch.utils.data.DataLoader(pairs, 8))
        return module.state_dict()

    alone = fit()
    place = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with mock.patch.dict(os.environ, place):
        join_group(Hardware(plan.device, (0,), 1, "32-true"))
        try:
            with watching(1, lambda error: print(error, file=sys.stderr)):
                strategy = RepeatableDDP(gradient_as_bucket_view=True)
                together = fit(strategy=strategy, plugins=[TorchElasticEnvironment()])
            backend, collectives = dist.get_backend(), ranks.collectives_entered()
        finally:
            dist.destroy_process_group()
    assert collectives, "the watchdog counted no collective"
    torch.testing.assert_close(together, alone, rtol=1e-2, atol=1e-3)
    return f"{collectives} collectives over {backend}, and the weights of no group"


def without_norms(num_classes: int) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Conv2d(3, num_classes, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())


def _keys(plan: Plan, devices: int, folder: str) -> dict[str, Any]:
    keys = {"trainer.devices": devices, "trainer.precision": 32, "trainer.deterministic": True, "data.workers": 0}
    return plan.keys(steps=4) | keys | {"run_dir": f"ranks/{folder}", "optimizer.name": "sgd", "optimizer.lr": 0.01}


def _classifier_keys(plan: Plan, devices: int, folder: str) -> dict[str, Any]:
    """The result does not depend on the ranks: by synchronised batch norm, or on a CPU, which has none, by no norm."""
    network = {"trainer.sync_batchnorm": True} if plan.on_gpu else {"model._target_": f"{__name__}.without_norms"}
    return _keys(plan, devices, folder) | network


def _train_all(plan: Plan) -> None:
    """Each rank's work. It asserts nothing, since a rank that fails alone would leave the other waiting."""
    train("demo_classify", _classifier_keys(plan, 2, "two"))
    train("demo_classify", _keys(plan, 2, "nan") | NAN_KEYS)
    for sharded in (True, False):
        train("demo_reid", _keys(plan, 2, f"sharded-{sharded}") | {"head.sharded": sharded})
    for recipe, keys in (("demo_classify", _classifier_keys), ("demo_reid", _keys)):
        with suppress(Interrupted):
            train(recipe, keys(plan, 2, f"cut-{recipe}") | calling(SignalAtStep, step=2))


@cache
def _runs(plan: Plan) -> Path:
    """One start of the ranks serves all the checks, since it takes longer than their steps."""
    if plan.on_gpu and torch.cuda.device_count() < 2:
        raise Skipped("it needs two GPUs")
    on_every_rank(Hardware(plan.device, (0, 1), 1, "32-true"), _train_all, plan)
    return Path("ranks").absolute()


def _assert_close(first: Run, second: Run) -> None:
    ours, theirs = ({k: v for k, v in weights(run).items() if k.startswith("network.")} for run in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-3)


def launcher(plan: Plan) -> str:
    _assert_close(Run(_runs(plan) / "two"), train("demo_classify", _classifier_keys(plan, 1, "one")))
    return "the weights of one device"


def head(plan: Plan) -> str:
    _assert_close(Run(_runs(plan) / "sharded-True"), Run(_runs(plan) / "sharded-False"))
    return "the network of a whole head under DDP"


def guard(plan: Plan) -> str:
    return skipped_step_3(Run(_runs(plan) / "nan"))


def resume(plan: Plan) -> str:
    keys = {"trainer.devices": 1, "callbacks.check": None}
    cut = [_runs(plan) / f"cut-{recipe}" for recipe in ("demo_classify", "demo_reid")]
    assert [Run(folder).result.step for folder in cut] == [2, 2], "the signal did not stop the runs"
    classifier, embedder = (train(None, keys, resume=folder) for folder in cut)
    _assert_close(classifier, Run(_runs(plan) / "two"))
    assert embedder.result.status == "finished", "the sharded head's run did not finish"
    return "the weights of the unbroken run, and the head's shards open"
