"""The torch loader where jitter, the policy and erasing run on the batch: workers crop, and only draw the rest."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_recipes.classification.augment import replay
from lightning_recipes.classification.samples import ClassSamples
from lightning_recipes.data.sampling import Batch, BatchIndices, Samples


class _Crops(Samples):
    """A set's crops, each with the distortions that were drawn for it."""

    def __init__(self, samples: ClassSamples) -> None:
        super().__init__(samples.name)
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def sample(self, index: int, step: int) -> dict[str, Any]:
        pixels = self.samples.crop(index, step)
        return {"image": pixels, "label": self.samples.label(index), "generator": torch.get_rng_state()}

    def __getitem__(self, draw: BatchIndices) -> Batch:
        # The draws come last, each from where its crop left the generator. Between decodes, which empty the
        # processor's caches, they take twice as long.
        batch, drawn = super().__getitem__(draw), []
        image, spec, augment = batch["image"][0], self.samples.spec, self.samples.augment
        assert augment is not None
        for state in batch.pop("generator"):
            torch.set_rng_state(state.clone())
            drawn.append(replay.draw_distortions(image, spec, augment))
        return batch | {"drawn": {key: torch.from_numpy(np.stack([each[key] for each in drawn])) for key in drawn[0]}}


class ReplayLoader(DataLoader):
    """Yields the batches that a plain loader would, but for rounding, with `image` on the device."""

    def __init__(self, samples: ClassSamples, device: torch.device, **options: Any) -> None:
        """`options` are a DataLoader's."""
        super().__init__(_Crops(samples), **options)
        self.spec, self.device = samples.spec, device

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return map(self.finish, self.from_workers())

    def from_workers(self) -> Iterator[Batch]:
        return super().__iter__()

    def finish(self, batch: Batch) -> Batch:
        """The device's part."""
        images = replay.apply(batch["image"].to(self.device, non_blocking=True), batch["drawn"], self.spec)
        return {"image": images, **{key: batch[key] for key in ("label", "index", "set")}}
