"""Starting a network from the training data: airbench's whitening, and a new head as a linear probe.

The probe follows Kumar et al., "Fine-Tuning can Distort Pretrained Features" (2022). A random head sends noise into a
pretrained network, and a few hundred images give too few steps to undo that.
"""

import math
from itertools import islice
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.classification.samples import ClassSamples, labelled_count
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.module import TaskModule
from lightning_recipes.data.splits.holdout import deal_folds
from lightning_recipes.networks.features import Head, concatenate, extract_features, find_head, logits_and_features
from lightning_recipes.networks.layers import load_tensors
from lightning_recipes.networks.preprocessing import Normalize
from lightning_recipes.networks.probing import evaluating

_MOST_IMAGES, _MOST_VALUES = 4096, 2**26
_PENALTY = 0.05
"""The penalty on the squared weights, against the summed loss, for features whose variances add up to 1."""
_PENALTIES = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0003, 0.0001)
_FOLDS = 4


class WhiteningStart(pl.Callback):
    """Before a new run's first step, fits an `Airbench`'s whitening to training images, as scoring sees them."""

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        if internals.next_step(trainer):
            return

        def images(count: int) -> Tensor:
            samples = getattr(getattr(trainer, "datamodule", None), "train_set", None)
            if not isinstance(samples, ClassSamples):
                raise RecipeError(
                    "This network starts from the data. Call trainer.fit(module, data) with a "
                    "ClassificationDataModule, or first module.network.initialize_from(lambda count: images)."
                )
            count = min(count, _MOST_VALUES // module.spec.example().numel())
            chosen = np.random.default_rng(module.seed).permutation(len(samples))[:count]
            pixels = torch.stack([samples.scored_view(index) for index in chosen.tolist()])
            return Normalize(module.spec)(pixels)

        def fitted() -> dict[str, Tensor]:
            module.network.initialize_from(images)
            return {key: tensor.cpu() for key, tensor in module.network.state_dict().items()}

        load_tensors(module.network, ranks.run_on_rank_zero(fitted))
        if average := getattr(module, "ema", None):
            average.set(module.network)


class ProbeStart(pl.Callback):
    """Before a new run's first step, fits the last layer to the features of the first epoch's images."""

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, TaskModule)
        if internals.next_step(trainer):
            return
        if not isinstance(data := getattr(trainer, "datamodule", None), TaskDataModule):
            raise RecipeError("head.probe needs a ClassificationDataModule: call trainer.fit(module, data).")
        if (found := linear_head(module)) is None:
            say("Note     The network's output is not that of one linear layer, so head.probe is left out.")
            return
        images = concatenate(ranks.gather(_first_features(trainer, module, data)))
        head, features, labels = found.layer, images["features"], images["label"].long()
        kept = getattr(module, "trained_rows", 0)
        with torch.no_grad():
            given = functional.linear(features, head.weight.cpu(), None if head.bias is None else head.bias.cpu())
        outputs, has_bias = head.out_features - kept, head.bias is not None
        weight, bias = ranks.run_on_rank_zero(
            lambda: fit_linear(features, labels, outputs, has_bias, given=given[:, :kept])
        )
        set_head(head, weight, bias)
        if average := getattr(module, "ema", None):
            average.set(module.network)


@torch.no_grad()
def set_head(head: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    """Sets the head's last rows, as many as are given."""
    head.weight[-len(weight) :].copy_(weight)
    if head.bias is not None:
        head.bias[-len(bias) :].copy_(bias)


def linear_head(module: TaskModule) -> Head | None:
    """Returns the network's head, if the module's output is that layer's."""
    head = find_head(module.network, module.spec.example().to(module.device), module)
    return head if head and head.gives_logits else None


def _first_features(trainer: pl.Trainer, module: Any, data: TaskDataModule) -> dict[str, Tensor]:
    """Returns the features and labels of this rank's first training batches."""
    loader: Any = data.train_dataloader()
    count = min(len(loader), math.ceil(_MOST_IMAGES / data.config.batch_size) * trainer.accumulate_grad_batches)

    def compute(images: Tensor) -> Tensor:
        return logits_and_features(module.network, images, module)[1]

    on_device = map(trainer.strategy.batch_to_device, islice(loader, count))
    batches = (batch | {"label": _labels(module, batch, labelled_count(data))} for batch in on_device)
    with evaluating(module.network), torch.compiler.set_stance("force_eager"):
        return extract_features(compute, batches, count, ["label"], "Fitting the head")


def _labels(module: Any, batch: Any, labelled: int | None) -> Tensor:
    """Returns a training batch's labels, with the teacher's guesses for the images that have none."""
    labels, cached = batch["label"], module.teacher_logits
    if labelled is None or not module.teacher:
        return labels
    logits = module.teacher.logits(batch["image"] / 255) if cached is None else cached[batch["index"]]
    guesses = (logits > 0 if module.multi_label else logits.argmax(1)).to(labels)
    return torch.where((batch["index"] < labelled).view(-1, *[1] * module.multi_label), labels, guesses)


def summed_loss(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Cross-entropy; or for N×C tags the binary one, in which `weights` are those of the images that have each."""
    if labels.ndim == 1:
        return functional.cross_entropy(logits, labels, weights, reduction="sum")
    return functional.binary_cross_entropy_with_logits(logits, labels.float(), pos_weight=weights, reduction="sum")


def choose_penalty(
    features: Tensor, labels: Tensor, outputs: int, has_bias: bool, weights: Tensor, groups: np.ndarray | None = None
) -> float:
    """Returns the penalty with the least loss on held-out folds. They are tried from the largest until the loss rises.

    Images with one number in `groups` share a fold. Otherwise a head that learns them by heart would win.
    """
    strata = labels.unique(dim=0, return_inverse=True)[1]
    fold = strata.argsort(stable=True).argsort() % _FOLDS
    if groups is not None and len(np.unique(groups)) < len(groups):
        fold = torch.from_numpy(deal_folds(groups, strata.numpy(), _FOLDS, seed=0))
    if len(labels) < 2 * _FOLDS or len(fold.unique()) < 2:
        return _PENALTY
    losses: dict[float, float] = {}
    for penalty in _PENALTIES:
        losses[penalty] = 0.0
        for held in (fold == number for number in fold.unique()):
            fitted = fit_linear(features[~held], labels[~held], outputs, has_bias, penalty, weights)
            logits = functional.linear(features[held], *fitted)
            losses[penalty] += summed_loss(logits, labels[held], weights).item()
        if losses[penalty] > min(losses.values()):
            break
    return min(losses, key=losses.__getitem__)


def fit_linear(
    features: Tensor,
    labels: Tensor,
    outputs: int,
    has_bias: bool = True,
    penalty: float = _PENALTY,
    class_weights: Tensor | None = None,
    given: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a logistic regression. Unlike scikit-learn's, it allows classes with no image.

    `labels` holds a class for each image, or else a row of tags, each of which gets a regression of its own.
    `given` holds the logits of earlier classes, which stay as they are. `outputs` then counts the classes after them.
    """
    centre = features.mean(0) * has_bias
    spread = features.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
    inputs = (features - centre) / spread
    weight = torch.zeros(outputs, features.shape[1], requires_grad=True)
    bias = torch.zeros(outputs, requires_grad=has_bias)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        logits = functional.linear(inputs, weight, bias)
        loss = summed_loss(logits if given is None else torch.cat([given, logits], 1), labels, class_weights)
        loss = (loss + penalty * (weight.square().sum() + bias.square().sum())) / len(labels)
        loss.backward()
        return loss

    optimizer.step(objective)
    fitted = weight.detach() / spread
    return fitted, bias.detach() - fitted @ centre
