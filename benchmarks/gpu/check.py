"""What only a GPU can show, in about 8 minutes, with no network and no data set. Run it as `make gpu-check`."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.common import print_table
from benchmarks.gpu import one_device as one
from benchmarks.gpu import several_devices as several
from benchmarks.gpu import timings
from benchmarks.gpu.plan import Plan, Skipped


def checks(plan: Plan) -> Iterator[tuple[str, Callable[[], str]]]:
    """The most telling ones come first. A short check leaves out those that only vary another."""

    def variants(*all_of_them: Any) -> tuple[Any, ...]:
        return all_of_them[: 1 if plan.short else None]

    lamb, clipped = {"optimizer.name": "lamb", "optimizer.lr": 0.01}, {"trainer.gradient_clip_val": 1.0}
    fp16, sampled = {"trainer.precision": 16, "optimizer.loss_scale": 128}, {"head.sample_rate": 0.5}
    mixing = {"augment.mixup": 0.2, "augment.cutmix": 1.0, "augment.policy": "trivialaugment", "augment.erasing": 0.5}
    on_device = {"data.on_device": True, "augment.shift": 1, "optimizer.name": "normalized_muon"}
    for name in one.FLOORS:
        yield name, partial(one.demo, plan, name, {})
    yield "Resume in mid-epoch, fp16", partial(one.resume, plan)
    yield "Batched augmentation", partial(one.batched, plan)
    yield "`data.on_device`", partial(one.batched, plan, on_device=True)
    yield "`head.fit` on a hub network", partial(one.hub_network, plan, "finetune_frozen", tags=False)
    yield "Tags on a tuned hub network", partial(one.hub_network, plan, "finetune", tags=True)
    commands = {"evaluate": one.evaluated, "predict": one.predicted, "protect": one.protected, "audit": one.audited}
    for command, check in commands.items():
        yield f"`{command}`", partial(check, plan)
    yield "Heat maps", partial(one.heat_maps, plan)
    yield "One-rank process group", partial(several.one_rank, plan)
    yield "Two ranks: the launcher and SyncBN", partial(several.launcher, plan)
    yield "Two ranks: the head's collectives", partial(several.head, plan)
    yield "Two ranks: NaN on one", partial(several.guard, plan)
    yield "Two ranks: a resume on one", partial(several.resume, plan)
    yield "ResNet-50's speed", partial(timings.resnet, plan)
    yield "airbench's speed", partial(timings.airbench, plan)
    yield "DALI", partial(one.dali, plan)
    for name, more in variants(("LAMB", lamb), ("fused and clipped", clipped), ("fp16", fp16)):
        yield f"Forced NaN, {name}", partial(one.forced_nan, plan, more)
    steps = {
        "mixing and batched augmentation": ("demo_classify", mixing),
        "`data.on_device` and normalised Muon": ("demo_classify", on_device),
        "LAMB": ("demo_classify", lamb),
        "Muon": ("demo_classify", lamb | {"optimizer.name": "muon"}),
        "clipping": ("demo_classify", clipped),
        "the sampled head": ("demo_reid", sampled),
        "int8": ("demo_int8", {"quant.float_phase": 0}),
        "super-resolution": ("demo_sr", {}),
    }
    for name in list(steps)[: 2 if plan.short else None]:
        yield f"No wait in a step: {name}", partial(one.no_waiting, plan, *steps[name])
    for name in () if plan.short else one.FLOORS:
        yield f"{name}, fp16", partial(one.demo, plan, name, {"trainer.precision": 16})
    yield "The average", partial(one.demo, plan, "demo_classify", {"ema.decay": 0.9, "monitor": "val/top1_ema"})
    yield "A teacher", partial(one.taught, plan)
    yield "No wait in a step: a cached teacher and unlabelled images", partial(one.distilled, plan)
    for name, more in variants(("", {}), (", fp16", fp16)):
        yield f"No wait in a step: perceptual and adversarial losses{name}", partial(one.adversarial, plan, more)
    yield "The sampled head", partial(one.demo, plan, "demo_reid", sampled)
    yield "The head's speed", partial(timings.head, plan)
    yield "RCAN's speed", partial(timings.rcan, plan)
    for name, more in variants(
        ("with CUDA graphs", {}), ("under accumulation", {"trainer.accumulate_grad_batches": 2})
    ):
        yield f"`compile` {name}", partial(one.compiled, plan, more)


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
