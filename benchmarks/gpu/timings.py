"""The timed part of `make gpu-check`: ResNet-50, RCAN and the head beside plain loops, and airbench's whole run."""

import statistics
import time
from collections.abc import Callable

import pytorch_lightning as pl
import torch
from timm.optim import Lamb
from torch.nn import functional

from benchmarks.classification import throughput
from benchmarks.gpu.plan import Plan, write_photos
from lightning_recipes import train
from lightning_recipes.reid import ShardedHead
from lightning_recipes.super_resolution.networks import RCAN


def resnet_setting(plan: Plan) -> throughput.Setting:
    size = {"batch": 2, "side": 32, "network": "resnet18"} if plan.short else {"batch": 128}
    return throughput.Setting(plan.photos, window=plan.window, windows=3, device=plan.device, **size)


def resnet(plan: Plan) -> str:
    rates = throughput.compare(resnet_setting(plan), rounds=1, fresh=not plan.short)
    return ", ".join(f"{name} {statistics.median(values):,.0f}" for name, values in rates.items()) + " images/s"


def _seconds_a_step(plan: Plan, loss: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer) -> float:
    """After as many steps of warm-up. The forward pass is in bf16 on a GPU."""
    steps = 1 if plan.short else 10
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(plan.device, torch.bfloat16, enabled=plan.on_gpu):
                value = loss()
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        assert value.isfinite(), "the loss is not finite"
    return (time.perf_counter() - start) / steps


def rcan(plan: Plan) -> str:
    """The plain loop has one batch ready on the device, and the recipe reads its own."""
    shape = {"activation": "silu"} | ({"groups": 1, "blocks": 1, "width": 16} if plan.short else {})
    batch, side = (2, 8) if plan.short else (16, 48)
    network = RCAN(2, **shape).to(plan.device)
    small, large = (torch.rand(batch, 3, size, size, device=plan.device) for size in (side, 2 * side))
    plain = _seconds_a_step(plan, lambda: functional.l1_loss(network(small).float(), large), Lamb(network.parameters()))

    window = 1 if plan.short else 10  # More than its two workers prefetch.
    keys = plan.keys(steps=3 * window) | {"trainer.log_every_n_steps": window, "trainer.limit_val_batches": 0}
    keys |= {"data.root": "demo:shapes", "data.scale": 2, "data.batch_size": batch, "data.patch_size": side}
    run = train("div2k_rcan", keys | {"model.args": shape})
    ours = statistics.median(throughput.logged_rates(run.dir, window))
    return f"plain loop {batch / plain:,.0f}, div2k_rcan {ours:,.0f} patches/s"


def head(plan: Plan) -> str:
    classes, width, batch = (1000, 8, 4) if plan.short else (500_000, 512, 256)
    features = torch.randn(batch, width, device=plan.device, requires_grad=True)
    labels = torch.randint(classes, (batch,), device=plan.device)

    def timed(rate: float | None) -> str:
        layer = ShardedHead(width, classes, sample_rate=rate) if rate else torch.nn.Linear(width, classes, bias=False)
        optimizer = torch.optim.SGD(layer.to(plan.device).parameters(), 0.01, 0.9, fused=True)
        if isinstance(layer, ShardedHead):
            layer.prepare_optimizer(optimizer)

        def loss() -> torch.Tensor:
            return layer(features, labels).loss if rate else functional.cross_entropy(layer(features), labels)

        return f"{_seconds_a_step(plan, loss, optimizer) * 1e3:.1f} ms"

    return f"{classes:,} classes: dense {timed(None)}, ours {timed(1.0)}, a tenth sampled {timed(0.1)}"


class Stopwatch(pl.Callback):
    """Times what airbench does: the steps and the final scoring, once the data is on the device."""

    seconds = 0.0

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.start = time.perf_counter()

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        Stopwatch.seconds = time.perf_counter() - self.start


def airbench(plan: Plan) -> str:
    """The images are made up, so there is no score. As in airbench, a first run warms the kernels up."""
    for split, count in (("train", 50_000), ("val", 10_000)):
        write_photos(plan.folder / "small", 16 if plan.short else count, (32, 32), split)
    keys = plan.keys() | {"data.root": plan.folder / "small", "callbacks.check._target_": f"{__name__}.Stopwatch"}
    for _ in range(1 if plan.short else 2):
        train("cifar10_airbench", keys)
    return f"{Stopwatch.seconds:.2f} s, where its author's compiled script takes 2.59 s on an A100"
