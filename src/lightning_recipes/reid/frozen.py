"""A frozen network whose embedding is whitened by a layer that is fitted to cached features."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import full_precision
from lightning_recipes.data.sampling import images_and_labels
from lightning_recipes.networks.features import FeatureCache
from lightning_recipes.networks.layers import load_tensors
from lightning_recipes.networks.probing import evaluating
from lightning_recipes.reid.data import ReidDataModule
from lightning_recipes.reid.module import ReidModule
from lightning_recipes.reid.networks import Embedder, over_views
from lightning_recipes.reid.whitening import Whitening, held_out_scores


class FrozenReidModule(ReidModule):
    """The module of `model.whiten`. That layer is fitted before the first step, and a step only refines it."""

    network: Embedder

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.loss_config.triplet_weight or self.own_loss:
            raise RecipeError("model.whiten fits one layer, so it takes no loss.triplet_weight or loss._target_.")
        self.network.requires_grad_(False)
        self.network.whiten.requires_grad_(True)

    @cached_property
    def cache(self) -> FeatureCache:
        """Made on first use, when a resumed run has its weights."""
        return FeatureCache.of(self.network, "whiten", self.spec, self.network_config and self.network_config.args)

    def unwhitened(self, images: Tensor) -> Tensor:
        """Returns what the whitening takes. It is cached for each view of an image."""

        def compute(new: Tensor) -> Tensor:
            with evaluating(self.network), full_precision(self.device):
                return self.network.unwhitened(self.normalized(new))

        return over_views(lambda view: self.cache.features(view, compute), images, self.scoring_config.flip)

    def _embed(self, images: Tensor) -> Tensor:
        if internals.trainer_of(self) is None:
            return super()._embed(images)
        return self.network.whiten(self.unwhitened(images))  # It is linear, so the views may be averaged before it.

    def on_train_start(self) -> None:
        """Fits the layer. The start has been scored by now, so a run shows what the fit has gained."""
        super().on_train_start()
        if not isinstance(data := getattr(self.trainer, "datamodule", None), ReidDataModule):
            raise RecipeError("model.whiten needs a ReidDataModule: call trainer.fit(module, data).")
        if internals.next_step(self.trainer):
            return
        before = self.cache.computed
        images = data.features_of(data.unaugmented_train_set(), self.unwhitened, ["label", "camera"])
        self.cache.say_use("Features", len(images["label"]) * (1 + self.scoring_config.flip), since=before)
        with full_precision(torch.device("cpu")):
            load_tensors(self.network.whiten, ranks.run_on_rank_zero(lambda: _fitted(images)))

    def losses(self, batch: Any) -> dict[str, Tensor]:
        images, labels = images_and_labels(batch)
        loss, top1 = self.head(self._embed(images), labels)
        return {"loss": loss, "top1": top1}


def _fitted(images: dict[str, Tensor]) -> dict[str, Tensor]:
    features, identities = images["features"], images["label"]
    scores = held_out_scores(features, identities, images["camera"])
    ridge = max(scores, key=scores.__getitem__, default=None)
    if not scores:
        say("Whitening none: choosing it takes 4 training identities, and images of one that can match each other")
    elif ridge is None:
        say(f"Whitening none, since no strength raised the mAP of held-out training identities from {scores[None]:.3f}")
    else:
        gain = f"from {scores[None]:.3f} to {scores[ridge]:.3f}"
        say(f"Whitening with a ridge of {ridge:g}, which raised the mAP of held-out training identities {gain}")
    return dict(zip(("weight", "bias"), Whitening(features, identities).layer(ridge), strict=True))
