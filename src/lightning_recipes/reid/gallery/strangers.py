"""A threshold from a gallery's own identities, each of which is a stranger to the others."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_recipes.base.precision import full_precision
from lightning_recipes.core.intervals import effective_size
from lightning_recipes.data.listing import spread
from lightning_recipes.reid.facts import name_checksum
from lightning_recipes.reid.gallery.storage import BLOCK, Entries
from lightning_recipes.reid.retrieval import chunks
from lightning_recipes.reid.verification import FEWEST_ERRORS, Threshold, rounded_up

_FEWEST_IDENTITIES = 20
_FEWEST_ERRORS = FEWEST_ERRORS - 0.5  # What rounds to it will do.
_FEWEST_TRIED, _ENOUGH_ERRORS = 2_000, 50
"""Of a large gallery, as many images are tried as give that many false accepts."""


class OwnStrangers:
    """The images of a gallery that stand in for strangers. It needs only their identities until `threshold`.

    Training moves its identities apart, so those that it knew come less close to the others than strangers do. They
    stay in the gallery, and are not tried against it. An image with no identity might be anyone's, and is neither.
    """

    def __init__(self, identities: Sequence[str], trained: Collection[int] | None, false_accept: float) -> None:
        """`trained` is None where it is not known whom the model was trained on."""
        self.is_sure, trained = trained is not None, set(trained or ())
        numbers = {name: number for number, name in enumerate(filter(None, dict.fromkeys(identities)))}
        self.owners = np.array([numbers.get(name, -1) for name in identities], np.int64)
        untrained = [number for name, number in numbers.items() if name_checksum(name) not in trained]
        usable = np.flatnonzero(np.isin(self.owners, untrained))
        # An image meets one identity fewer than a stranger does, and none of the images that have no identity.
        met = (len(numbers) - 1) / max(1, len(numbers) + int((self.owners < 0).sum()))
        self.rate, self.false_accept, self.identities = 1 - (1 - false_accept) ** met, false_accept, len(untrained)
        self.lowest = 1 - (1 - _FEWEST_ERRORS / len(usable)) ** (1 / met) if len(untrained) >= _FEWEST_IDENTITIES else 1
        """The lowest rate that they support."""
        self.are_enough = false_accept >= self.lowest
        wanted = max(_FEWEST_TRIED, math.ceil(_ENOUGH_ERRORS / self.rate)) if self.are_enough else 0
        self.tried = usable[spread(len(usable), wanted)] if wanted else usable[:0]

    def shortfall(self) -> str:
        """Says why they are not enough."""
        if self.lowest < 1:
            return f"The gallery's own identities support false_accept={rounded_up(self.lowest)} or more."
        return (
            f"A gallery sets its own threshold once it has {_FEWEST_IDENTITIES} identities that were not trained on, "
            f"and this one has {self.identities}."
        )

    def threshold(self, gallery: Entries) -> Threshold:
        if self.false_accept not in gallery.thresholds:
            gallery.thresholds[self.false_accept] = self._measured(gallery)
        return gallery.thresholds[self.false_accept]

    def _measured(self, gallery: Entries) -> Threshold:
        best, owners = self._best_cosines(gallery), torch.from_numpy(self.owners[self.tried])
        # With this method a new draw exceeds the quantile as often as was asked, also where the draws are few.
        cosine = float(np.quantile(best.numpy(), 1 - self.rate, method="weibull"))
        # Two identities that look alike are counted from both sides, so the trials are worth half.
        trials = effective_size((best >= cosine)[:, None], owners).item() / 2
        evidence = f"{len(owners.unique()):,} of the gallery's own identities, each a stranger to the others"
        if not self.is_sure:
            evidence += ". If the model was trained on some of them, it may be more"
        return Threshold(cosine, self.false_accept, evidence, trials)

    def _best_cosines(self, gallery: Entries) -> Tensor:
        """Returns each tried image's highest cosine with an image of another identity."""
        queries, own = torch.from_numpy(gallery.vectors[self.tried]), torch.from_numpy(self.owners[self.tried, None])
        best, known = torch.full((len(queries),), -1.0), np.flatnonzero(self.owners >= 0)
        with full_precision(best.device):
            for rows in np.split(known, range(BLOCK, len(known), BLOCK)):
                block, owners = torch.from_numpy(gallery.vectors[rows]), torch.from_numpy(self.owners[rows])
                for span in chunks(len(queries), BLOCK):
                    cosines = (queries[span] @ block.T).masked_fill_(own[span] == owners, -1)
                    best[span] = best[span].maximum(cosines.amax(1))
        return best
