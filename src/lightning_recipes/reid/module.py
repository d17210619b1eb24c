"""The re-identification LightningModule."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.console import say
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import without_autocast
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.optimization import Loss, parse_loss, with_own_rate
from lightning_recipes.core.scoring import Columns, Records, compute_on_full_set
from lightning_recipes.data.sampling import images_and_labels
from lightning_recipes.networks.checkpoints import DESCRIPTION_KEY
from lightning_recipes.networks.features import unit_length
from lightning_recipes.networks.layers import freeze
from lightning_recipes.networks.probing import output_of
from lightning_recipes.reid.config import HeadConfig, LossConfig, ReidModelConfig, ReidOptimizerConfig, ScoringConfig
from lightning_recipes.reid.data import ReidDataModule
from lightning_recipes.reid.facts import model_id_for, whole_person
from lightning_recipes.reid.head.rowwise import gradient_values
from lightning_recipes.reid.head.sharded import GlobalBatch, ShardedHead
from lightning_recipes.reid.metrics import (
    RetrievalScores,
    VerificationScores,
    in_file_order,
    is_list,
    listed_pairs,
    stranger_curves,
)
from lightning_recipes.reid.networks import Embedder, build_embedder, default_spec, find_backbone, over_views
from lightning_recipes.reid.predictions import pair_columns, query_columns
from lightning_recipes.reid.verification import Calibration, Curve, ModelId, pair_scores
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec

_HEAD_KEY = "head.weight"
_RECORDED = ("label", "camera", "is_query", "in_gallery", "position", "pair", "same", "fold")
# Where Lightning's WeightAveraging keeps the weights that are being trained.
_UNAVERAGED = "current_model_state"
_prepared: WeakSet[Optimizer] = WeakSet()


class ReidModule(TaskModule):
    """Trains an embedding with a `ShardedHead` and, if asked, a triplet loss. It scores by retrieval and by pairs.

    A batch is a `ReidDataModule`'s, or a pair of images and labels; a set of such pairs is scored against itself.
    Integer images are normalised by `spec`; float images are taken to be normalised already.

    Args:
        network: A module that returns N×D features, a name such as `resnet18`, or the `model.*` keys of a recipe.
        num_classes: The rows of the head, such as the DataModule's `num_classes`.
        spec: The network's input, such as the DataModule's `spec`.
        head: The `head.*` keys of a recipe; likewise `scoring` and `optimizer`.
        loss: The `loss.*` keys, or any callable of (embeddings, identities), which is added to the head's loss.
        head_in_checkpoint: Gather the whole head into Lightning's checkpoints. Without it no rank ever holds
            another's rows, and the head is kept by calling `save_shards` and `load_shards`.
        **training: Those of `TaskModule`: `schedule`, `seed`, `score_in_fp32` and `metrics`.
    """

    task_name, main_score = "reid", "map"
    forward_misses = ("losses",)
    has_shards = True
    optimizer_config: ReidOptimizerConfig
    head: ShardedHead
    """The head is built when fitting starts, since only then are the ranks known."""

    def __init__(
        self,
        network: nn.Module | str | Mapping[str, Any],
        num_classes: int,
        *,
        spec: InputSpec | None = None,
        head: HeadConfig | Mapping[str, Any] | None = None,
        loss: LossConfig | Mapping[str, Any] | Loss | None = None,
        scoring: ScoringConfig | Mapping[str, Any] | None = None,
        optimizer: ReidOptimizerConfig | Mapping[str, Any] | None = None,
        head_in_checkpoint: bool = True,
        **training: Any,
    ) -> None:
        built, input_spec, network_config = _build(network, spec)
        super().__init__(built, input_spec, optimizer=checked(ReidOptimizerConfig, optimizer, "optimizer."), **training)
        self.network_config = network_config
        self.num_classes, self.head_in_checkpoint = num_classes, head_in_checkpoint
        self.features = output_of(built, self.spec).shape[1]
        self.head_config = checked(HeadConfig, head, "head.")
        self.loss_config, self.own_loss = parse_loss(LossConfig, loss)
        self.scoring_config = checked(ScoringConfig, scoring, "scoring.")
        self.retrieval = RetrievalScores(self.scoring_config, shared=True)
        self.verification = VerificationScores(shared=True)
        self.saved_model_id: ModelId | None = None
        """The identifier of the checkpoint or export that is being scored."""
        self._curves_by_step: dict[int, list[Curve]] = {}
        self._loaded_head: Tensor | None = None

    def setup(self, stage: str) -> None:
        if stage == "fit" and not hasattr(self, "head"):
            keys = self.head_config.model_dump()
            keys["label_smoothing"] = self.loss_config.label_smoothing
            self.head = ShardedHead(self.features, self.num_classes, seed=self.seed, **keys)
            self.head.keep_out_of_ddp(self)
            self.head.register_load_state_dict_pre_hook(_keep_rows)
            if self._loaded_head is not None:
                self.head.weight.data.copy_(self._loaded_head[self.head.classes.start : self.head.classes.stop])
                self._loaded_head = None
            say(
                f"Head     {self.head_config.name}, {self.num_classes:,} classes × {self.features:,} features: "
                f"{self.head.weight.nbytes / 2**20:,.1f} MiB of weights per device"
            )

    def configure_model(self) -> None:
        """Builds the head for Lightning's WeightAveraging, which copies the module before it calls `setup`."""
        if (trainer := internals.trainer_of(self)) and trainer.state.fn == "fit" and not hasattr(self, "head"):
            self.setup("fit")

    def forward(self, images: Tensor) -> Tensor:
        """Returns embeddings of length 1, or at their own length if they are scored by Euclidean distance."""
        embeddings = self._embed(images)
        return unit_length(embeddings) if self.scoring_config.distance == "cosine" else embeddings

    def _embed(self, images: Tensor) -> Tensor:
        return over_views(self.network, self.normalized(images), self.scoring_config.flip)

    # Training

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        values = self.losses(batch)
        self.log_training(values)
        return values["loss"]

    def losses(self, batch: Any) -> dict[str, Tensor]:
        images, labels = images_and_labels(batch)
        equal = self._has_equal_batches()
        if isinstance(self.network, Embedder):
            features = self.network(self.normalized(images), neck=False)
            loss, top1 = self.head(self.network.neck(features), labels, equal_batches=equal)
        else:
            features = self.network(self.normalized(images))
            loss, top1 = self.head(features, labels, equal_batches=equal)
        parts = {}
        if self.loss_config.triplet_weight:
            parts["triplet"] = batch_hard_triplet(features, labels, self.loss_config.triplet_margin, equal)
            loss = loss + self.loss_config.triplet_weight * parts["triplet"]
        if self.own_loss:
            parts["own_loss"] = self.own_loss(features.float(), labels)
            loss = loss + parts["own_loss"]
        return {"loss": loss, **parts, "top1": top1}

    def _has_equal_batches(self) -> bool:
        """Returns whether each rank gets as many samples.

        A subclass of our DataModule or of this module might drop some.
        """
        data = getattr(internals.trainer_of(self), "datamodule", None)
        return type(self) is ReidModule and type(data) is ReidDataModule

    def parameter_groups(self, ask_network: bool = True) -> list[dict[str, Any]]:
        backbone = self.network.backbone if isinstance(self.network, Embedder) else self.network
        return with_own_rate(super().parameter_groups(ask_network), backbone, self.optimizer_config.backbone_lr_scale)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        # Not in `configure_optimizers`, since the optimizer may be the user's own.
        if self.trainer.optimizers[0] not in _prepared:
            _prepared.add(self.trainer.optimizers[0])
            if optimizer := self._head_optimizer():
                self.head.prepare_optimizer(optimizer)

    def on_after_backward(self) -> None:
        if not internals.is_accumulating(self.trainer):
            self.head.share_overflow(self.parameters())

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val and gradient_clip_algorithm == "value":
            for parameter in self.parameters():
                if parameter.grad is not None:
                    gradient_values(parameter).clamp_(-gradient_clip_val, gradient_clip_val)
        elif gradient_clip_val:
            self.head.clip_grad_norm_(self.parameters(), gradient_clip_val)

    # Scoring

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.score_batch(batch, dataloader_idx)

    def measure(self, batch: Any) -> Records:
        batch = batch if isinstance(batch, Mapping) else dict(zip(("image", "label"), batch, strict=True))
        embeddings = self(batch["image"])
        if not is_list(batch):
            self.update_metrics(embeddings, batch["label"])
        return {"embedding": embeddings} | {key: batch[key] for key in _RECORDED if key in batch}

    def summarize(self, records: Records) -> dict[str, float]:
        if is_list(records):
            return pair_scores(*listed_pairs(records)[1:])
        inputs = in_file_order(records)
        rates = compute_on_full_set(self.verification, *inputs)
        rates = {name: rate for name, rate in rates.items() if name not in self.added_metrics.specs}
        return compute_on_full_set(self.retrieval, *inputs) | rates

    def summarize_sets(self, sets: dict[str, Records]) -> dict[str, float]:
        trainer = internals.trainer_of(self)
        if sets and trainer and trainer.state.fn == "fit":  # A checkpoint of this step keeps the first set's curves.
            self._curves_by_step = {self.global_step: stranger_curves(next(iter(sets.values())))}
        return super().summarize_sets(sets)

    def explain(self, records: Records) -> dict[str, Any]:
        model = model_id_for(self.network, self.spec, self.scoring_config.flip, self.saved_model_id)
        return {"calibration": _calibration(model, stranger_curves(records))}

    def prediction_columns(self, records: Records, samples: Any) -> Columns:
        if is_list(records):
            return pair_columns(records, samples)
        return query_columns(records, samples, self.scoring_config.distance)

    # Checkpoints

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"scoring": self.scoring_config, "head": self.head_config}, {"num_classes": self.num_classes}

    def save_shards(self, folder: Path) -> None:
        self.head.save(folder, self._head_optimizer())

    def load_shards(self, folder: Path) -> None:
        self.head.load(folder, self._head_optimizer())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Saves the whole head or none of it, since Lightning keeps only rank 0's state, which has one shard."""
        super().on_save_checkpoint(checkpoint)
        checkpoint[DESCRIPTION_KEY]["facts"] |= self._facts_of_weights(checkpoint["state_dict"])
        if not hasattr(self, "head"):
            return
        for key in ("state_dict", _UNAVERAGED):
            checkpoint.get(key, {}).pop(_HEAD_KEY, None)
        position, states = None, {}
        for saved, optimizer in zip(checkpoint.get("optimizer_states", ()), self.trainer.optimizers, strict=False):
            if optimizer is self._head_optimizer():
                position = self._head_position(optimizer)
                states = saved["state"].pop(position, {})
        # Lightning's tuners save before the first step, and must get the head back after their trials.
        if self.head_in_checkpoint or self.global_step == 0:
            state = {key: self._whole(value) for key, value in states.items()}
            checkpoint["head"] = {
                "weight": self._whole(self.head.weight.detach()),
                "state": state,
                "position": position,
            }

    def _facts_of_weights(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Returns the facts of the checkpoint's own weights, which a callback may have replaced with averaged ones."""
        prefix = self.weights_prefix
        weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        model = ModelId.of(self.network, self.spec, self.scoring_config.flip, weights)
        curves = self._curves_by_step.get(self.global_step)
        return {"model_id": model.model_dump(mode="json"), "calibration": _calibration(model, curves)}

    def _whole(self, value: Tensor) -> Tensor:
        return torch.cat(ranks.gather(value.cpu())) if value.ndim and self.head_config.sharded else value

    def _head_position(self, optimizer: Optimizer) -> int | None:
        members = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return next((position for position, parameter in enumerate(members) if parameter is self.head.weight), None)

    def _head_optimizer(self) -> Optimizer | None:
        return next((each for each in self.trainer.optimizers if self._head_position(each) is not None), None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved = checkpoint.get("head")
        if not hasattr(self, "head"):  # `load_from_checkpoint`: it is kept for a later `fit`.
            self._loaded_head = saved["weight"] if saved and len(saved["weight"]) == self.num_classes else None
            return
        held = self.head.classes
        if saved is None:
            if self.head_in_checkpoint and self.trainer.state.fn == "fit":
                raise RecipeError("The checkpoint has no head. Pass head_in_checkpoint=False and call load_shards.")
            return
        if len(saved["weight"]) != self.num_classes:
            raise RecipeError(f"The checkpoint has {len(saved['weight']):,} classes, not {self.num_classes:,}.")
        self.head.weight.data.copy_(saved["weight"][held.start : held.stop])
        own = {
            key: value[held.start : held.stop].clone() if value.ndim else value for key, value in saved["state"].items()
        }
        for state in checkpoint.get("optimizer_states", ()) if own else ():
            state["state"][saved["position"]] = own


def _calibration(model: ModelId, curves: list[Curve] | None) -> dict[str, Any] | None:
    return Calibration(model=model, curves=curves).model_dump(mode="json") if curves else None


def _keep_rows(head: ShardedHead, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Keeps the head's rows when a state dict lacks them. `on_load_checkpoint` or `load_shards` restores those."""
    state_dict.setdefault(f"{prefix}weight", head.weight.detach())


def _build(
    network: nn.Module | str | Mapping[str, Any], spec: InputSpec | None
) -> tuple[nn.Module, InputSpec, ReidModelConfig | None]:
    """Returns the network that the module's argument means, its input, and the `model.*` keys that build it again."""
    if isinstance(network, nn.Module):
        return network, spec or whole_person(InputSpec()), None
    model = checked(ReidModelConfig, {"name": network} if isinstance(network, str) else network, "model.")
    if model.whiten:
        raise RecipeError('model.whiten is fitted by a run, as in train("reid_frozen", {"data.root": ...}).')
    architecture = find_backbone(model)
    architecture.pin(model := model.model_copy())
    spec = InputSpec.model_validate(spec or default_spec(architecture))
    architecture.warn_of_other_statistics(spec)
    built = build_embedder(model, spec, pretrained=True)
    freeze(built, model.freeze)
    return built, spec, model


def batch_hard_triplet(features: Tensor, labels: Tensor, margin: float, equal_batches: bool = False) -> Tensor:
    """Returns the batch-hard triplet loss (Hermans et al., 2017) over all ranks' images.

    It sets each image's farthest match against its nearest stranger, in Euclidean distance. Every rank computes the
    whole loss, so the gradients that the gather sums are what DDP's averaging needs.
    """
    batch = GlobalBatch.of(labels, equal_batches)
    features, labels = batch.gather(features.float()), batch.gather(labels)
    with without_autocast(features.device):
        lengths = features.square().sum(1)
        distances = (lengths[:, None] + lengths - 2 * features @ features.T).clamp_min(1e-12).sqrt()
    same = labels[:, None] == labels
    return (distances.where(same, 0).amax(1) - distances.where(~same, math.inf).amin(1) + margin).relu().mean()
