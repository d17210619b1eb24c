"""What only a GPU can show, in about 8 minutes, with no network and no data set. Run it as `make gpu-check`."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import TorchElasticEnvironment

from benchmarks.common import print_table
from benchmarks.gpu import timings
from benchmarks.gpu.timings import Plan, Skipped
from lightning_recipes import Interrupted, Run, evaluate, predict, protect, train
from lightning_recipes.base import ranks
from lightning_recipes.engine.distributed.hardware import Hardware
from lightning_recipes.engine.distributed.launch import free_port, join_group
from lightning_recipes.engine.distributed.watchdog import watching
from lightning_recipes.engine.trainer import RepeatableDDP
from lightning_recipes.reid import ReidModule

# What each demo's recipe says that it reaches: a score, and the number or the other score that it must beat.
FLOORS: dict[str, tuple[str, float | str]] = {
    "demo_classify": ("val/top1", 0.97),
    "demo_int8": ("val/top1", 0.97),
    "demo_reid": ("val/rank1", 0.9),
    "demo_sr": ("val/psnr", "val/psnr_bicubic"),
}


class SignalAtStep(pl.Callback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_train_batch_end(self, trainer: pl.Trainer, *rest: object) -> None:
        if trainer.global_step == self.step:
            signal.raise_signal(signal.SIGTERM)


class NanAtStep3(pl.Callback):
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        first = next(layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d))
        first.register_forward_hook(lambda _, __, output: output * torch.nan if trainer.global_step == 2 else output)


class NoWaiting(pl.Callback):
    """From the third step to the sixth, CUDA raises at any call that makes the host wait."""

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *rest: object) -> None:
        if module.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.global_step < 6 else "default")

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, error: BaseException) -> None:
        if module.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def calling(kind: type, **arguments: Any) -> dict[str, Any]:
    return {"callbacks.check": {"_target_": f"{__name__}.{kind.__name__}", **arguments}}


def weights(run: Run, name: str = "last") -> dict[str, torch.Tensor]:
    state = torch.load(run.dir / f"checkpoints/{name}.ckpt", map_location="cpu", weights_only=True)["state_dict"]
    return {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}


def held_to_score(name: str, scores: Any) -> str:
    metric, floor = FLOORS[name]
    floor = scores[floor] if isinstance(floor, str) else floor
    assert scores[metric] > floor, f"{metric} is {scores[metric]:.4f}, and should be above {floor:.4f}"
    return f"{metric} {scores[metric]:.4f} > {floor:.4f}"


def demo(plan: Plan, name: str, more: dict[str, Any]) -> str:
    if more.get("trainer.precision") == "bf16" and plan.on_gpu and torch.cuda.get_device_capability()[0] < 8:
        raise Skipped("this GPU has no native bf16")
    scores = train(name, plan.keys() | more).metrics
    return f"too short for its score: {scores[FLOORS[name][0]]:.4f}" if plan.short else held_to_score(name, scores)


@cache
def classifier(plan: Plan) -> Run:
    return train("demo_classify", plan.keys())


def taught(plan: Plan) -> str:
    return demo(plan, "demo_classify", {"teacher.checkpoint": classifier(plan).dir})


def compiled(plan: Plan, more: dict[str, Any]) -> str:
    with torch.compiler.set_stance("force_eager" if plan.short else "default"):
        return demo(plan, "demo_classify", {"compile": "reduce-overhead"} | more)


def resume(plan: Plan) -> str:
    keys = plan.keys(steps=4 if plan.short else 60) | {"trainer.precision": "16", "trainer.deterministic": True}
    unbroken = train("demo_classify", keys)
    try:
        train("demo_classify", keys | calling(SignalAtStep, step=keys["trainer.max_steps"] // 2) | {"run_dir": "cut"})
    except Interrupted:
        torch.testing.assert_close(weights(train(resume="cut")), weights(unbroken), rtol=0, atol=0)
        return "bit for bit"
    raise AssertionError("the signal did not stop the run")


def forced_nan(plan: Plan, more: dict[str, Any]) -> str:
    keys = plan.keys(steps=4) | {"checkpointing.keep_every_steps": 1} | calling(NanAtStep3)
    run = train("demo_classify", keys | more)
    before, after, later = (weights(run, f"step_{step:08d}") for step in (2, 3, 4))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in later.values()), "the next step is not finite"
    assert any(not torch.equal(later[key], after[key]) for key in later if key.endswith("weight")), "training stopped"
    return "its step changed nothing"


def no_waiting(plan: Plan, name: str, more: dict[str, Any]) -> str:
    train(name, plan.keys(steps=8) | {"trainer.limit_val_batches": 0} | calling(NoWaiting) | more)
    return "four steps with no wait" if plan.on_gpu else "a CPU has nothing to wait for"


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


def evaluated(plan: Plan) -> str:
    run = classifier(plan)
    here, on_cpu = (evaluate(run.dir, plan.scoring_keys(device)).metrics for device in (plan.device, "cpu"))
    losses = [scores["val/loss"] for scores in (run.metrics, here, on_cpu)]
    assert max(losses) - min(losses) < 1e-4, f"the run, the GPU and the CPU give losses of {losses}"
    return f"val/loss {losses[1]:.5f}, and {losses[2]:.5f} on the CPU"


def predicted(plan: Plan) -> str:
    rows = []
    for position, device in enumerate((plan.device, "cpu")):
        output = Path(f"predicted-{position}.csv")
        predict(classifier(plan).dir, {"trainer.accelerator": device}, input=plan.few_photos, output=output)
        rows.append([line.split(",")[:2] for line in output.read_text().splitlines()[1:]])
    assert rows[0], "nothing was predicted"
    assert rows[0] == rows[1], "its classes are not the CPU's"
    return f"{len(rows[0])} classes as on the CPU"


def protected(plan: Plan) -> str:
    device = {"trainer.accelerator": plan.device}
    file = protect(classifier(plan).dir, device, output="protected.int8", calibration_images=16 if plan.short else 256)
    before, after = (
        evaluate(model, plan.scoring_keys(plan.device)).metrics["val/top1"] for model in (classifier(plan).dir, file)
    )
    assert plan.short or after > before - 0.03, f"top-1 fell from {before:.4f} to {after:.4f}"
    return f"top-1 {before:.4f} before, {after:.4f} after"


def checks(plan: Plan) -> Iterator[tuple[str, Callable[[], str]]]:
    """The quick ones come first. A short check leaves out those that only vary another."""
    lamb, clipped = {"optimizer.name": "lamb", "optimizer.lr": 0.01}, {"trainer.gradient_clip_val": 1.0}
    fp16, sampled = {"trainer.precision": 16, "optimizer.loss_scale": 128}, {"head.sample_rate": 0.5}
    yield "Resume in mid-epoch, fp16", partial(resume, plan)
    for name, more in [("LAMB", lamb), ("fused and clipped", clipped), ("fp16", fp16)][: 1 if plan.short else None]:
        yield f"Forced NaN, {name}", partial(forced_nan, plan, more)
    steps = [("LAMB", "demo_classify", lamb), ("Muon", "demo_classify", lamb | {"optimizer.name": "muon"})]
    steps += [("clipping", "demo_classify", clipped), ("the sampled head", "demo_reid", sampled)]
    steps += [("int8", "demo_int8", {"quant.float_phase": 0}), ("super-resolution", "demo_sr", {})]
    for name, recipe, more in steps[: 1 if plan.short else None]:
        yield f"No wait in a step: {name}", partial(no_waiting, plan, recipe, more)
    yield "One-rank process group", partial(one_rank, plan)
    for command, check in (("evaluate", evaluated), ("predict", predicted), ("protect", protected)):
        yield f"`{command}`", partial(check, plan)
    for name in FLOORS:
        for precision in ("32",) if plan.short else ("fp16", "bf16"):
            yield f"{name}, {precision}", partial(demo, plan, name, {"trainer.precision": precision})
    yield "The average", partial(demo, plan, "demo_classify", {"ema.decay": 0.9, "monitor": "val/top1_ema"})
    yield "A teacher", partial(taught, plan)
    yield "The sampled head", partial(demo, plan, "demo_reid", sampled)
    yield "`compile` with CUDA graphs", partial(compiled, plan, {})
    if not plan.short:
        yield "`compile` under accumulation", partial(compiled, plan, {"trainer.accumulate_grad_batches": 2})
    yield "The head's speed", partial(timings.head, plan)
    yield "RCAN's speed", partial(timings.rcan, plan)
    yield "ResNet-50's speed", partial(timings.resnet, plan)
    yield "DALI on the GPU", partial(timings.dali, plan)


def outcome(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return "passed", check()
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        return "FAILED", repr(error)[:120]


def main(line: list[str] | None = None) -> int:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--short", action="store_true", help="a few tiny steps of each, on the CPU if need be")
    arguments.add_argument("--only", default="", help="the checks whose name holds this text")
    arguments.add_argument("--minutes", type=float, default=8, help="no check starts later than this")
    given = arguments.parse_args(line)
    if not (torch.cuda.is_available() or given.short):
        print(f"No CUDA GPU is visible to PyTorch {torch.__version__}, so nothing was checked.", file=sys.stderr)
        return 1
    deadline, rows, home = time.monotonic() + 60 * given.minutes, [], Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        plan = Plan("cuda" if torch.cuda.is_available() else "cpu", given.short, Path(folder))
        # Deterministic cuBLAS needs its setting before the first use.
        with mock.patch.dict(os.environ, LIGHTNING_RECIPES_CACHE=folder, CUBLAS_WORKSPACE_CONFIG=":4096:8"):
            os.chdir(folder)
            for name, check in checks(plan):
                if given.only in name:
                    start = time.monotonic()
                    status, detail = outcome(check) if start < deadline else ("FAILED", "out of time: try --only")
                    rows.append([name, status, detail, f"{time.monotonic() - start:.0f} s"])
                    print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
            os.chdir(home)
    print_table(
        [f"Check on {torch.cuda.get_device_name() if plan.on_gpu else 'the CPU'}", "Status", "Result", "Time"], rows
    )
    return int(not rows or any(row[1] == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
