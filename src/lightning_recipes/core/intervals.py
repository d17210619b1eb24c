"""95% intervals for a share of images, which may come in groups. Unlike ± 1.96 standard errors, they hold near 0 and 1.

It is Wilson's for independent images. For groups it is Clopper and Pearson's at the effective sample size, after Korn
and Graubard, "Confidence intervals for proportions with small expected number of positive counts estimated from survey
data" (1998).
"""

from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

_Z = float(special.ndtri(0.975))


def accuracy_interval(hits: Tensor, groups: Tensor | None = None) -> tuple[float, float]:
    """Returns the interval for the share of hits."""
    low, high = share_intervals(hits[:, None], groups)
    return low.item(), high.item()


def share_intervals(hits: Tensor, groups: Tensor | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lower and the upper bound for each column of hits. A row is an image."""
    count = len(hits)
    share = hits.sum(0).numpy() / count
    if groups is None or len(groups.unique()) == count:
        middle, spread = share + _Z**2 / (2 * count), _Z * np.sqrt((share * (1 - share) + _Z**2 / (4 * count)) / count)
        low, high = ((middle + sign * spread) / (1 + _Z**2 / count) for sign in (-1, 1))
    else:
        low, high = exact_interval(share, effective_size(hits, groups))
    return np.where(share > 0, low, 0.0), np.where(share < 1, high, 1.0)


def exact_interval(share: Any, trials: Any) -> tuple[Any, Any]:
    """Returns Clopper and Pearson's bounds, for numbers or arrays. The independent `trials` need not be whole."""
    right, wrong = share * trials, (1 - share) * trials
    return special.betaincinv(right, wrong + 1, 0.025), special.betaincinv(right + 1, wrong, 0.975)


def effective_size(hits: Tensor, groups: Tensor) -> np.ndarray:
    """Returns the number of independent images that would fix each share as well as these groups of images do."""
    _, members, sizes = groups.unique(return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return np.ones(hits.shape[1])
    count, share = len(hits), hits.double().mean(0)
    residuals = (-sizes[:, None] * share).index_add_(0, members, hits.double())
    variance = residuals.var(0) * len(sizes) / count**2
    # Where all images are right, nothing shows how alike a group's are, so they are taken to stand or fall together.
    equivalent = torch.where(variance > 1e-20, share * (1 - share) / variance, count**2 / sizes.double().square().sum())
    # The variance is itself uncertain, so few groups count for less.
    return equivalent.clamp(max=count).numpy() * (_Z / special.stdtrit(len(sizes) - 1, 0.975)) ** 2
