"""Top-1 of pretrained networks that are protected with no training, beside float and plain 7-bit weights."""

import torch

from benchmarks.common import print_table
from benchmarks.int8.common import RECIPE, int8_parser, photos, pretrained, protected_file
from lightning_recipes.commands.protect import ProtectOptions, constrained, open_classifier
from lightning_recipes.int8.arithmetic import SMALL
from lightning_recipes.int8.storage import read_protected

ROWS = ("protected", "no-data", "7-bit")


def seven_bits(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Every weight is small, the eighth of a block too."""
    return weight.new_tensor(SMALL[0]), weight.new_tensor(SMALL[1])


def main() -> None:
    arguments = int8_parser(__doc__)
    arguments.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    options, rows = arguments.parse_args(), []

    def add(network: str, weights: str, top1: float) -> None:
        rows.append([network, weights, f"{100 * top1:.2f}"])
        print(*rows[-1], flush=True)

    for network in options.networks:
        if "protected" in options.rows:
            scores = read_protected(protected_file(options, network)).description.metrics
            add(network, "Float", scores["val/top1_float"])
            add(network, "Protected, calibrated", scores["val/top1"])
        model, data = open_classifier("protect", None, RECIPE, pretrained(network) | photos(options.data), False)
        if "no-data" in options.rows:
            uncalibrated = constrained(model, data, ProtectOptions(calibration_images=0))
            add(network, "Protected with no data: float activations", data.top1(uncalibrated))
        if "7-bit" in options.rows:
            rival = constrained(model, data, ProtectOptions(), seven_bits)
            add(network, "Plain 7-bit, fitted and calibrated alike", data.top1(rival))
    print_table(["Network", "Weights", "Top-1 (%)"], rows)


if __name__ == "__main__":
    main()
