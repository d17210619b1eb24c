"""Restoration holds out a few whole images, and checks from their headers that pairs fit and are large enough."""

import math
from pathlib import Path

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.findings import Findings
from lightning_recipes.data.splits.reader import Splits
from lightning_recipes.data.table import SampleTable
from lightning_recipes.super_resolution.config import SuperResolutionDataConfig
from lightning_recipes.super_resolution.layouts.pairs import PairWalker, check_for_pairs, pairs_of
from lightning_recipes.super_resolution.metrics import WINDOW
from lightning_recipes.super_resolution.pixels.bitmaps import upright_size


class SuperResolutionSplits(Splits):
    val_share, most_val_images = 0.05, 20  # Whole images are slow to score.
    walker_type = PairWalker
    config: SuperResolutionDataConfig

    def _given(self, split: str, findings: Findings | None = None) -> dict[str, SampleTable]:
        sets = super()._given(split, findings)
        for found in sets.values():
            self._check_for_pairs(found, findings or self.findings)
        return sets

    def examine(self, found: SampleTable, root: str | None) -> None:
        self._check_for_pairs(found, self.findings)
        super().examine(found, root)

    def _check_for_pairs(self, found: SampleTable, findings: Findings) -> None:
        if not (found.inputs or found.source or self.config.pair_names is False):
            findings.misreadings += filter(None, [check_for_pairs(found)])


def usable(
    sets: dict[str, SampleTable], config: SuperResolutionDataConfig, border: int | None, findings: Findings
) -> dict[str, SampleTable]:
    """The sets without the images that `data.skip_small` leaves out. `border` is what scoring leaves out."""
    scale, kept = config.scale, {}
    border = scale if border is None else border
    for name, found in sets.items():
        if name == "train":
            least, purpose = config.patch_size * scale, f"a patch (data.patch_size={config.patch_size} at ×{scale})"
        else:
            least, purpose = math.ceil((2 * border + WINDOW) / scale) * scale, "what can be scored"
        small = {}
        for position, (high, low) in enumerate(pairs_of(found)):
            with findings.listing():
                if min(size := _fitting_size(high, low, scale)) < least:
                    small[position] = f"{high} is {_shown(size)}, smaller than {purpose}: {least}×{least}."
        if not config.skip_small:
            findings.errors += [
                f"{line} To leave such images out, set data.skip_small=true." for line in small.values()
            ]
        elif len(small) == len(found.images):
            findings.errors.append(f"No {name} image is large enough. {small[0]}")
        elif small:
            say(f"Left out as too small: {format_truncated([found.images.where(position) for position in small], 100)}")
        kept[name] = found.subset(~np.isin(np.arange(len(found.images)), list(small)))
    return kept


def _fitting_size(high: Path, low: Path | None, scale: int) -> tuple[int, int]:
    size, low_size = upright_size(high), low and upright_size(low)
    if low_size and any(abs(small * scale - large) >= scale for small, large in zip(low_size, size, strict=True)):
        ratio = size[0] // low_size[0]
        fix = f" Set data.scale={ratio}." * (size == (ratio * low_size[0], ratio * low_size[1]))
        raise RecipeError(f"{low} is {_shown(low_size)}, which is not 1/{scale} of its partner's {_shown(size)}.{fix}")
    return size


def _shown(size: tuple[int, int]) -> str:
    return f"{size[1]}×{size[0]}"
