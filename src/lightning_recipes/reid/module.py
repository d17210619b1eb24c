"""The re-identification LightningModule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_recipes.core import ranks
from lightning_recipes.core.console import say
from lightning_recipes.core.data import images_and_labels
from lightning_recipes.core.errors import RecipeError
from lightning_recipes.core.module import Records, TaskModule
from lightning_recipes.core.optimizers import build_optimizer, parameter_groups
from lightning_recipes.core.probing import output_of
from lightning_recipes.core.section import checked
from lightning_recipes.core.spec import InputSpec
from lightning_recipes.core.zoo import find_architecture
from lightning_recipes.reid.config import HeadConfig, LossConfig, ReidModelConfig, ReidOptimizerConfig, ScoringConfig
from lightning_recipes.reid.data import whole_person
from lightning_recipes.reid.head import ShardedHead
from lightning_recipes.reid.metrics import METRICS, Labels, cosine_similarity, score
from lightning_recipes.reid.networks import Embedder, build_embedder, embed
from lightning_recipes.reid.reranking import reranked_similarity
from lightning_recipes.reid.rowwise import gradient_values
from lightning_recipes.reid.triplet import batch_hard_triplet

_HEAD_KEY = "head.weight"


class ReidModule(TaskModule):
    """Trains an embedding with a `ShardedHead` and, if asked, a triplet loss. It scores by retrieval.

    A batch is a `ReidDataModule`'s, or a pair of images and labels; a set of such pairs is scored against itself.
    Integer images are normalised by `spec`; float images are taken to be normalised already.

    Args:
        network: A module that returns N×D features, a name such as `resnet18`, or the `model.*` keys of a recipe.
        num_classes: The rows of the head, such as the DataModule's `num_classes`.
        spec: The network's input, such as the DataModule's `spec`.
        head: The `head.*` keys of a recipe; likewise `loss`, `scoring` and `optimizer`.
        head_in_checkpoint: Gather the whole head into Lightning's checkpoints. Without it no rank ever holds
            another's rows, and the head is kept by calling `save_shards` and `load_shards`.
        **training: `schedule` (the keys of a recipe), `seed` and `score_in_fp32`.
    """

    has_shards = True
    optimizer_config: ReidOptimizerConfig
    head: ShardedHead
    """Built when fitting starts, since only then are the ranks known."""

    def __init__(
        self,
        network: nn.Module | str | Mapping[str, Any],
        num_classes: int,
        *,
        spec: InputSpec | None = None,
        head: HeadConfig | Mapping[str, Any] | None = None,
        loss: LossConfig | Mapping[str, Any] | None = None,
        scoring: ScoringConfig | Mapping[str, Any] | None = None,
        optimizer: ReidOptimizerConfig | Mapping[str, Any] | None = None,
        head_in_checkpoint: bool = True,
        **training: Any,
    ) -> None:
        if not isinstance(network, nn.Module):
            model = checked(ReidModelConfig, {"name": network} if isinstance(network, str) else network, "model.")
            spec = spec or whole_person(find_architecture(model).spec())
            network = build_embedder(model, spec, pretrained=True)
        optimizer = checked(ReidOptimizerConfig, optimizer, "optimizer.")
        super().__init__(network, spec or whole_person(InputSpec()), optimizer=optimizer, **training)
        self.num_classes, self.head_in_checkpoint = num_classes, head_in_checkpoint
        self.features = output_of(network, self.spec).shape[1]
        self.head_config = checked(HeadConfig, head, "head.")
        self.loss_config = checked(LossConfig, loss, "loss.")
        self.scoring_config = checked(ScoringConfig, scoring, "scoring.")

    def setup(self, stage: str) -> None:
        if stage == "fit" and not hasattr(self, "head"):
            keys = self.head_config.model_dump()
            keys["label_smoothing"] = self.loss_config.label_smoothing
            self.head = ShardedHead(self.features, self.num_classes, seed=self.seed, **keys)
            self.head.keep_out_of_ddp(self)
            say(
                f"Head     {self.head_config.name}, {self.num_classes:,} classes × {self.features:,} features: "
                f"{self.head.weight.nbytes / 2**20:,.1f} MiB of weights per device"
            )

    def forward(self, images: Tensor) -> Tensor:
        """Embeddings of length 1."""
        return embed(self.network, self.normalized(images), self.scoring_config.flip)

    # Training

    def losses(self, batch: Any) -> dict[str, Tensor]:
        images, labels = images_and_labels(batch)
        if isinstance(self.network, Embedder):
            features = self.network(self.normalized(images), neck=False)
            loss, top1 = self.head(self.network.neck(features), labels)
        else:
            features = self.network(self.normalized(images))
            loss, top1 = self.head(features, labels)
        if not self.loss_config.triplet_weight:
            return {"loss": loss, "top1": top1}
        triplet = batch_hard_triplet(features, labels, self.loss_config.triplet_margin)
        return {"loss": loss + self.loss_config.triplet_weight * triplet, "triplet": triplet, "top1": top1}

    def configure_optimizers(self) -> Optimizer:
        config = self.optimizer_config
        backbone = set((self.network.backbone if isinstance(self.network, Embedder) else self.network).parameters())
        groups = [
            group | {"params": members, "lr_scale": scale}
            for group in parameter_groups(self, config)
            for in_backbone, scale in ((True, config.backbone_lr_scale), (False, 1.0))
            if (members := [parameter for parameter in group["params"] if (parameter in backbone) == in_backbone])
        ]
        optimizer = build_optimizer(groups, config, fuse=self.can_fuse_optimizer())
        self.head.prepare_optimizer(optimizer)
        return optimizer

    def on_after_backward(self) -> None:
        if not self.trainer.fit_loop._should_accumulate():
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

    # Checkpoints

    def save_shards(self, folder: Path) -> None:
        self.head.save(folder, self.trainer.optimizers[0])

    def load_shards(self, folder: Path) -> None:
        self.head.load(folder, self.trainer.optimizers[0])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning keeps rank 0's state only, which has one shard. It gets the whole head, or none of it."""
        if _HEAD_KEY not in checkpoint["state_dict"]:
            return
        weight, position, states = checkpoint["state_dict"].pop(_HEAD_KEY), None, {}
        for saved, optimizer in zip(checkpoint.get("optimizer_states", ()), self.trainer.optimizers, strict=False):
            position = self._head_position(optimizer)
            states = saved["state"].pop(position, {})
        if self.head_in_checkpoint:
            state = {key: self._whole(value) for key, value in states.items()}
            checkpoint["head"] = {"weight": self._whole(weight), "state": state, "position": position}

    def _whole(self, value: Tensor) -> Tensor:
        return torch.cat(ranks.gather(value.cpu())) if value.ndim and self.head_config.sharded else value

    def _head_position(self, optimizer: Optimizer) -> int:
        members = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return next(position for position, parameter in enumerate(members) if parameter is self.head.weight)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not hasattr(self, "head"):
            return
        saved, held = checkpoint.get("head"), self.head.classes
        if saved is None:
            if self.head_in_checkpoint and self.trainer.state.fn == "fit":
                raise RecipeError("The checkpoint has no head. Pass head_in_checkpoint=False and call load_shards.")
            checkpoint["state_dict"][_HEAD_KEY] = self.head.weight.detach()
            return
        if len(saved["weight"]) != self.num_classes:
            raise RecipeError(f"The checkpoint has {len(saved['weight']):,} classes, not {self.num_classes:,}.")
        checkpoint["state_dict"][_HEAD_KEY] = saved["weight"][held.start : held.stop]
        own = {
            key: value[held.start : held.stop].clone() if value.ndim else value for key, value in saved["state"].items()
        }
        for state in checkpoint.get("optimizer_states", ()) if own else ():
            state["state"][saved["position"]] = own

    # Scoring

    def measure(self, batch: Any) -> Records:
        batch = batch if isinstance(batch, Mapping) else dict(zip(("image", "label"), batch, strict=True))
        known = {key: batch[key] for key in ("label", "camera", "is_query", "in_gallery", "position") if key in batch}
        return {"embedding": self(batch["image"]), **known}

    def summarize(self, records: Records) -> dict[str, float]:
        queries, gallery, labels = _sides(records)
        features = records["embedding"]
        scores = score(cosine_similarity(features[queries], features[gallery]), *labels, shared=True)
        if self.scoring_config.rerank and scores["count"]:
            reranked = score(reranked_similarity(features, queries, gallery, self.scoring_config), *labels, shared=True)
            scores |= {f"{name}_reranked": reranked[name] for name in METRICS}
        return scores


def _sides(records: Records) -> tuple[np.ndarray, np.ndarray, tuple[Labels, Labels]]:
    """Which records are the queries and which the gallery, in the order of their files, and their labels."""
    identities = records["label"].numpy()
    each = torch.arange(len(identities))
    order, cameras = records.get("position", each).argsort().numpy(), records.get("camera", each).numpy()
    queries, gallery = (
        order[records[key].numpy()[order]] if key in records else order for key in ("is_query", "in_gallery")
    )
    return (
        queries,
        gallery,
        (Labels(identities[queries], cameras[queries]), Labels(identities[gallery], cameras[gallery])),
    )
