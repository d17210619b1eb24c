"""A frozen network whose last layer is fitted to cached features."""

from functools import cached_property
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.classification.metrics import binary_cross_entropy
from lightning_recipes.classification.module import ClassificationModule
from lightning_recipes.classification.probe import choose_penalty, fit_linear, linear_head, set_head
from lightning_recipes.networks.features import FeatureCache


class FrozenModule(ClassificationModule):
    """The module of `head.fit`. The head is fitted before the first step, and a step only refines it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (head := linear_head(self)) is None:
            raise RecipeError("head.fit needs a network whose output is that of one linear layer. Use recipe=finetune.")
        if self.teacher or self.ema or self.own_loss:
            raise RecipeError("head.fit is a logistic regression, so it takes no teacher, ema or loss._target_.")
        self._head_name = head.name
        self.network.requires_grad_(False)
        head.layer.requires_grad_(True)

    @property
    def head(self) -> nn.Linear:
        head: Any = self.network.get_submodule(self._head_name)
        return head

    @cached_property
    def cache(self) -> FeatureCache:
        """Made on first use, when a resumed run has its weights."""
        arguments = self.network_config and self.network_config.args
        return FeatureCache.of(self.network, self._head_name, self.spec, arguments)

    def features(self, images: Tensor) -> Tensor:
        return self.cache.features(images, super().features)

    def forward(self, images: Tensor) -> Tensor:
        if internals.trainer_of(self) is None:
            return super().forward(images)
        return self.head(self.features(images))

    def configure_callbacks(self) -> list[pl.Callback]:
        return []

    def on_fit_start(self) -> None:
        if not isinstance(data := getattr(self.trainer, "datamodule", None), ClassificationDataModule):
            raise RecipeError("head.fit needs a ClassificationDataModule: call trainer.fit(module, data).")
        if data.config.multi_label != self.multi_label:
            raise RecipeError("The module and the DataModule differ in multi_label.")
        assert data.train_set is not None
        images = data.features_of(data.train_set.without_augment(), self.features, ["label"])
        self._features, self._labels = images["features"], images["label"].long()
        self.cache.say_use("Features", len(self._labels))
        if not internals.next_step(self.trainer):
            set_head(
                self.head, *ranks.run_on_rank_zero(lambda: self._fitted(data.config.balance, data.groups.get("train")))
            )

    def _fitted(self, balance: float, groups: np.ndarray | None) -> tuple[Tensor, Tensor]:
        outputs, has_bias = self.head.out_features, self.head.bias is not None
        given = self._labels.nonzero()[:, 1] if self.multi_label else self._labels
        weights = torch.bincount(given, minlength=outputs).clamp(min=1) ** -float(balance)
        weights /= weights[given].mean()
        if (penalty := self.head_config.penalty) is None:
            penalty = choose_penalty(self._features, self._labels, outputs, has_bias, weights, groups)
            units = "images" if groups is None else "groups"
            say(f"Head     penalty {penalty:g}, by cross-validation on the training {units}")
        return fit_linear(self._features, self._labels, outputs, has_bias, penalty, weights)

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """Returns the loss of all the training images, whatever the batch."""
        logits, labels = self.head(self._features.to(self.device)).float(), self._labels.to(self.device)
        if self.multi_label:
            return {"loss": binary_cross_entropy(logits, labels)}
        return {"loss": functional.cross_entropy(logits, labels), "top1": (logits.argmax(1) == labels).float().mean()}
