"""All the labelled images of a data set, whatever their split."""

from dataclasses import replace

import numpy as np

from lightning_recipes.base.console import say
from lightning_recipes.classification.config import ClassificationDataConfig
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.classification.layouts.folders import ClassificationSplits
from lightning_recipes.data.scanning import SAMPLED, conversion_losses
from lightning_recipes.data.table import SampleTable
from lightning_recipes.schema.spec import as_range

_NO_CUT = {"val_fraction": None, "test_fraction": 0, "folds": None, "fold": None}


def read_pooled(config: ClassificationDataConfig) -> SampleTable:
    """Returns the images of every split as one table. Its `splits` are `train` if the data has none."""
    source = ClassificationSplits(ClassificationDataModule.checked_config(config.model_dump() | _NO_CUT))
    sets = source.read_given()
    pooled = SampleTable.concat(sets)
    source.findings.warnings += conversion_losses(pooled.images, as_range(config.pixel_range), SAMPLED)
    source.findings.raise_or_warn(skip_missing=True)
    splits = np.repeat([name.partition("/")[0] for name in sets], list(map(len, sets.values())))
    pooled = replace(pooled.renamed(pooled.classes), splits=splits, stated=(), numbered=False)
    sizes = ", ".join(f"{len(part):,} {name}" for name, part in sets.items())
    say(f"Data     {sizes}; {len(pooled.in_order()):,} {pooled.nouns}")
    # The validation set may be the training set once more.
    return pooled.take(np.sort(np.unique(pooled.paths(), return_index=True)[1]))
