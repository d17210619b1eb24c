"""The `faults` command: accuracy under random bit flips in the weights, with each kind of protection."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt
from torch import nn

from lightning_recipes.base.atomic import atomic_file
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.outputs import Outputs, csv_header
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import write_csv
from lightning_recipes.commands.protect import ProtectOptions, constrained, open_classifier
from lightning_recipes.config.compose import Recipe
from lightning_recipes.config.overrides import Overrides, as_mapping, take_options
from lightning_recipes.engine.models import ModelPath
from lightning_recipes.exporting.data import ModelData
from lightning_recipes.int8 import layers
from lightning_recipes.int8.storage import SCHEMES, flipped, from_blocks, random_flips, to_blocks

Scheme = Literal["none", "parity", "secded", "in_place"]

_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_COLUMNS = {
    "faults.csv": ["scheme", "space_cost", "rate", "repeats", "top1_mean", "top1_std", "top1_min", "top1_max"],
    "trials.csv": ["scheme", "rate", "repeat", "top1", "flips", "wrong_weights"],
}
_LABELS = {
    "none": "None",
    "parity": "Parity with zeroing",
    "secded": "SEC-DED (72, 64)",
    "in_place": "In-place (64, 57)",
}


class FaultOptions(ProtectOptions):
    rates: Annotated[list[Annotated[float, Field(gt=0, le=0.1)]], Field(min_length=1), _ONE_OR_MORE] = [
        1e-6,
        1e-5,
        1e-4,
        1e-3,
    ]
    """The chance that each stored bit flips, check bits included."""
    repeats: PositiveInt = 10
    """Trials at each rate."""
    schemes: Annotated[list[Scheme], Field(min_length=1), _ONE_OR_MORE] = list(get_args(Scheme))
    """The kinds of protection to compare."""


@dataclass(frozen=True)
class FaultResult:
    """One scheme at one bit-error rate. Each tuple has a value for each repeat."""

    scheme: str
    space_cost: float
    """The check bits' share of the weights' size."""
    rate: float
    top1: tuple[float, ...]
    flips: tuple[int, ...]
    wrong_weights: tuple[int, ...]
    """Those that differed after decoding."""

    @property
    def mean(self) -> float:
        return statistics.mean(self.top1)

    @property
    def std(self) -> float:
        return statistics.stdev(self.top1) if len(self.top1) > 1 else 0.0


def faults(
    checkpoint: ModelPath | None = None,
    overrides: Overrides = None,
    *,
    output: str | Path,
    recipe: Recipe | None = None,
    trust: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> list[FaultResult]:
    """Score a classifier under bit flips, and write faults.csv, trials.csv and faults.png to the folder `output`.

    The model is a protected file, or anything that `protect` takes. The options are `rates`, `repeats`, `schemes`
    and `calibration_images`. The results start with each scheme at a rate of 0. Only earlier results are
    replaced, unless `overwrite`.
    """
    folder = absolute(output)
    tables, chart = [folder / name for name in _COLUMNS], folder / "faults.png"
    outputs = Outputs([*tables, chart], _is_own, "a result of faults", overwrite)
    values = as_mapping(overrides) | options
    chosen = take_options(values, FaultOptions)
    model, data = open_classifier("faults", checkpoint, recipe, values, trust)
    if not data.can_score:
        raise RecipeError("`faults` needs a validation set. Name one with data.root=DIR or data.val_root=DIR.")
    results = []
    for result in _sweep(constrained(model, data, chosen), data, chosen, model.config.seed):
        results.append(result)
        with outputs.writing(*tables):  # A long sweep that is stopped keeps what it has.
            _write_tables(folder, results)
        say(
            f"{_LABELS[result.scheme]:<20} {result.space_cost:6.1%} more space  rate {result.rate:<7g} "
            f"top-1 {result.mean:.4f} ± {result.std:.4f}"
        )
    with outputs.writing(chart):
        _draw(chart, results)
    say(f"Wrote faults.csv, trials.csv and faults.png to {folder}")
    return results


def _is_own(path: Path) -> bool:
    """The chart is ours if the table beside it is."""
    table = path.with_suffix(".csv")
    return csv_header(table) == _COLUMNS[table.name]


def _sweep(network: nn.Module, data: ModelData, options: FaultOptions, seed: int) -> Iterator[FaultResult]:
    integers = [layer.integers for layer in layers.layers_of_type(network, layers.Stored)]
    clean, clean_top1 = to_blocks(integers), data.top1(network)
    stored = {name: SCHEMES[name].encode(clean) for name in options.schemes}
    for rate, name in product([0.0, *sorted(set(options.rates))], stored):
        trials = []
        for repeat in range(options.repeats):
            # The draw does not depend on the scheme, so all schemes meet the same flips among the weights.
            generator = np.random.default_rng([seed, repeat, *rate.as_integer_ratio()])
            flips = random_flips(8 * len(stored[name]), rate, generator)
            decoded = SCHEMES[name].decode(flipped(stored[name], flips)).data
            top1 = clean_top1
            if wrong := int(np.count_nonzero(decoded != clean)):
                faulty = from_blocks(decoded, ((tensor.dtype, tensor.shape) for tensor in integers))
                laid_out = [old.clone().copy_(new) for old, new in zip(integers, faulty, strict=True)]
                top1 = data.top1(layers.stored_copy(network, laid_out))
            trials.append((top1, len(flips), wrong))
        yield FaultResult(name, SCHEMES[name].space_cost, rate, *zip(*trials, strict=True))


def _write_tables(folder: Path, results: list[FaultResult]) -> None:
    write_csv(
        folder / "faults.csv",
        _COLUMNS["faults.csv"],
        ([r.scheme, r.space_cost, r.rate, len(r.top1), r.mean, r.std, min(r.top1), max(r.top1)] for r in results),
    )
    write_csv(
        folder / "trials.csv",
        _COLUMNS["trials.csv"],
        (
            [r.scheme, r.rate, repeat, *trial]
            for r in results
            for repeat, trial in enumerate(zip(r.top1, r.flips, r.wrong_weights, strict=True))
        ),
    )


def _draw(path: Path, results: list[FaultResult]) -> None:
    from matplotlib.figure import Figure  # Slow to import, and needed once.

    figure = Figure(figsize=(7, 4.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.axhline(100 * results[0].mean, color="0.5", linestyle=":", label="No faults")
    for position, (name, marker) in enumerate(zip(_LABELS, "vs^o", strict=True)):
        if rows := [result for result in results if result.scheme == name and result.rate]:
            means = np.array([row.mean for row in rows])
            spread = np.abs([[min(row.top1) for row in rows], [max(row.top1) for row in rows]] - means)
            # Side by side, since schemes that correct every flip would hide one another.
            rates = [row.rate * 1.05 ** (position - 1.5) for row in rows]
            label = f"{_LABELS[name]}: {rows[0].space_cost:.1%} more space"
            axes.errorbar(rates, 100 * means, 100 * spread, marker=marker, color=f"C{position}", capsize=3, label=label)
    title = f"Mean, lowest and highest of {len(results[0].top1)} repeats"
    axes.set(xscale="log", xlabel="Bit-error rate", ylabel="Top-1 (%)", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_file(path) as draft:
        figure.savefig(draft, format="png")
