"""QAT, WOT and ADMM from one short float run on cifar10-12k, beside no training and plain 7-bit weights."""

import csv
import os
import tempfile

from benchmarks.common import parser, print_table
from benchmarks.int8.protect import seven_bits
from lightning_recipes import Run, train
from lightning_recipes.commands.protect import ProtectOptions, constrained, open_classifier

MODES = ("qat", "wot", "admm")
QUIET = {"trainer.enable_progress_bar": False, "report": False}


def large_weights(run: Run) -> list[int]:
    with (run.dir / "metrics.csv").open() as file:
        return [int(row["train/large_weights"]) for row in csv.DictReader(file) if row["train/large_weights"]]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tune", action="store_true", help="score held-out training images, not the val folder")
    arguments.add_argument("--modes", nargs="*", choices=MODES, default=MODES)
    arguments.add_argument("--float-epochs", type=int, default=6)
    arguments.add_argument("--epochs", type=int, default=2)
    arguments.add_argument("--lr", type=float, nargs="+", default=[1e-2])
    arguments.add_argument("--beta", type=float, nargs="+", default=[3])
    options = arguments.parse_args()
    root = options.data.resolve() / "cifar10-12k"
    small = {"data.root": root / "train" if options.tune else root, "model.args.widths": [16, 32, 64]}
    # So short a run wants less regularisation than the recipe has.
    small |= {"augment.shift": 2, "augment.erasing": 0}
    rows: list[list[object]] = []

    def add(name: str, *top1s: float, large: str = "") -> None:
        rows.append([name, *(f"{100 * top1:.2f}" for top1 in top1s), *[""] * (3 - len(top1s)), large])
        print(*rows[-1], flush=True)

    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        gentle = {"optimizer.lr": 5e-3, "optimizer.weight_decay": 0.2, "trainer.max_epochs": options.float_epochs}
        start = train("cifar10", QUIET | small | gentle)
        add("Float", start.metrics["val/top1"])
        model, data = open_classifier("protect", start.dir, None, {}, False)
        add("`protect`, no training", data.top1(constrained(model, data, ProtectOptions())))
        add("Plain 7-bit, no training", data.top1(constrained(model, data, ProtectOptions(), seven_bits)))

        for lr in options.lr:
            # The scored set picks nothing: the float run's `checkpointing.best=last` carries over.
            short = QUIET | {"init_from": start.dir, "trainer.max_epochs": options.epochs, "data.batch_size": 128}
            short |= {"optimizer": {"name": "sgd", "lr": lr, "weight_decay": 1e-4, "decay_norm_and_bias": True}}
            short |= {"schedule": {"name": "cosine", "warmup": 0}, "trainer.val_check_interval": 1.0}
            add(f"Float, trained on as long, lr {lr:g}", train("cifar10", short | small).metrics["val/top1"])
            for mode in options.modes:
                for beta in options.beta if mode == "admm" else [0]:
                    run = train(f"imagenet_{mode}", short | {"quant.beta": beta})
                    top1s = (run.metrics[f"val/top1{suffix}"] for suffix in ("", "_int8", "_constrained"))
                    first, *_, last = large_weights(run)
                    name = f"{mode.upper()}, lr {lr:g}" + (f", β {beta:g}" if beta else "")
                    add(name, *top1s, large=f"{first:,} → {last:,}")
    print_table(["", "Top-1 (%)", "Before clamping", "After clamping", "Large weights, first and last step"], rows)


if __name__ == "__main__":
    main()
