"""Top-1 of a protected network on imagenet-val under random bit flips, with each kind of protection."""

from benchmarks.common import print_table
from benchmarks.int8.common import int8_parser, photos, protected_file
from lightning_recipes import faults
from lightning_recipes.int8.storage import SCHEMES


def main() -> None:
    arguments = int8_parser(__doc__, ("resnet18",))
    arguments.add_argument("--rates", nargs="+", type=float, default=[1e-6, 1e-5, 1e-4, 1e-3])
    arguments.add_argument("--schemes", nargs="+", choices=list(SCHEMES), default=["none", "secded", "in_place"])
    arguments.add_argument("--repeats", type=int, default=5)
    arguments.add_argument("--share", type=float, default=0.5, help="of the validation photos, from the first")
    options, rows = arguments.parse_args(), []
    chosen = {key: getattr(options, key) for key in ("rates", "schemes", "repeats")}
    for network in options.networks:
        path = protected_file(options, network)
        data = photos(options.data) | {"trainer.limit_val_batches": options.share}
        for result in faults(path, data, output=options.work / f"{network}-faults", **chosen):
            top1 = f"{100 * result.mean:.2f} ({100 * min(result.top1):.2f}–{100 * max(result.top1):.2f})"
            wrong = f"{sum(result.wrong_weights) / options.repeats:,.0f}"
            rows.append([network, f"{result.rate:g}", result.scheme, top1, wrong])
    print_table(["Network", "Rate", "Scheme", "Top-1 (%): mean (range)", "Wrong weights"], rows)


if __name__ == "__main__":
    main()
