"""The int8 LightningModule: quantisation-aware training, alone, with throttling or with ADMM."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from pytorch_lightning.utilities import CombinedLoader
from torch import Tensor, nn

from lightning_recipes.base import internals
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.classification import metrics
from lightning_recipes.classification.module import ClassificationModule
from lightning_recipes.classification.views import logits_over_views
from lightning_recipes.core.scoring import Records, compute_on_full_set
from lightning_recipes.data.sampling import images_and_labels
from lightning_recipes.int8 import arithmetic, layers
from lightning_recipes.int8.config import QuantConfig, unsupported_setting
from lightning_recipes.networks.probing import evaluating
from lightning_recipes.schema.section import checked


class Int8Module(ClassificationModule):
    """Trains a classifier with 8-bit weights and activations. It converts `network` in place.

    Args:
        network: A trained float network made of convolutions and linear layers.
        num_classes: As for `ClassificationModule`.
        quant: The `quant.*` keys of a recipe.
        **others: Those of `ClassificationModule`, except `ema` and `head`.
    """

    task_name = "int8"
    forward_misses = ("measure",)
    weights_prefix = "stored."

    def __init__(
        self,
        network: nn.Module | str | Mapping[str, Any],
        num_classes: int | None = None,
        *,
        quant: QuantConfig | Mapping[str, Any] | None = None,
        **others: Any,
    ) -> None:
        super().__init__(network, num_classes, **others)
        if reason := unsupported_setting(self.ema_config, self.head_config):
            raise RecipeError(reason)
        self.quant = checked(QuantConfig, quant, "quant.")
        has_scales = layers.is_stored(self.network)
        layers.simulate(self.network)
        self.layers = layers.layers_of_type(self.network, layers.Simulated)
        self._unclamped: list[Tensor] | None = None
        # Scales under which the weights meet the constraint are kept. New ones would undo that.
        if not has_scales or self._count_large():
            self._rescale()
        self.admm = Admm(self.layers, self.quant.beta) if self.quant.mode == "admm" else None
        self.began: int | None = None
        """The step after which training was in int8."""
        self.start_scores: dict[str, float] = {}
        """The network's scores at that point: `top1_float`, and `top1_start` in int8."""
        self._scored_networks: dict[str, nn.Module] = {}
        layers.set_enabled(self.network, not self.in_float_phase)

    @property
    def in_float_phase(self) -> bool:
        return self.began is None and self.quant.float_phase > 0

    @property
    def variant(self) -> str:
        """The weights that the run is for."""
        return "int8" if self.quant.mode == "qat" else "constrained"

    @property
    def target(self) -> float | None:
        """The top-1 on the first validation set at which throttling stops."""
        if self.quant.mode != "wot":
            return None
        return _on_first_set(self.start_scores, "top1_start") if self.quant.target == "start" else self.quant.target

    def stored_network(self, constrained: bool | None = None) -> nn.Module:
        """Returns the network with real integers, as it is scored and saved.

        In WOT and ADMM they meet the constraint.
        """
        return self._stored(self.network, constrained)

    def _stored(self, network: nn.Module, constrained: bool | None) -> nn.Module:
        integers = _integers(layers.layers_of_type(network, layers.Simulated))
        if constrained or (constrained is None and self.variant == "constrained"):
            integers = [arithmetic.constrain(tensor) for tensor in integers]
        return layers.stored_copy(network, integers)

    def _count_large(self) -> Tensor:
        """Counts the weights that break the constraint, before any clamping in this step."""
        integers = self._unclamped or _integers(self.layers)
        return torch.stack([arithmetic.count_large(tensor) for tensor in integers]).sum()

    @torch.no_grad()
    def _rescale(self) -> None:
        for layer in self.layers:
            layer.scale.copy_(arithmetic.max_scale(layer.master, self.quant.per_channel))
            if self.variant == "constrained" and not layer.master.requires_grad:
                # A frozen layer could never make up for a clamp, so all its weights are made small.
                layer.scale.mul_(arithmetic.LARGEST / arithmetic.SMALL[1])

    # Training

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        values = self.losses(batch)
        self.log_training(values)
        return values["loss"]

    def losses(self, batch: Any) -> dict[str, Tensor]:
        values = super().losses(batch)
        if self.admm is None or self.in_float_phase:
            return values
        penalty = self.admm.penalty()
        return values | {"loss": values["loss"] + penalty, "penalty": penalty}

    def on_fit_start(self) -> None:
        # Synchronised batch norms have taken the place of ours by now.
        layers.measure_norms(self.network)
        layers.set_enabled(self.network, not self.in_float_phase)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.began is None and self._float_phase_is_over():
            self._begin_int8(images_and_labels(batch)[0])
        self.competes_for_best = not self.in_float_phase
        super().on_train_batch_start(batch, batch_idx)

    def _float_phase_is_over(self) -> bool:
        """Returns whether training in int8 should begin. At the latest it does so before the last step."""
        span = self.quant.float_phase
        if span and math.isinf(self.duration_unit):  # A loader with no length still has epochs.
            return self.current_epoch >= span
        return not span or self.global_step >= min(round(span * self.duration_unit), self.total_steps - 1)

    def _begin_int8(self, images: Tensor) -> None:
        """Starts the ranges from the first batch, and scores the network as it is before any step in int8."""
        self.began = self.global_step
        if self.trainer.world_size > 1:
            for buffer in self.network.buffers():  # Each rank's batch norms have seen another last batch.
                torch.distributed.broadcast(buffer, 0)
        with evaluating(self.network):
            layers.set_enabled(self.network, True)
            ranges = [part.train() for part in layers.layers_of_type(self.network, layers.Range)]
            self(images)
            layers.update_ranges(ranges, momentum=1)
            layers.set_enabled(self.network, False)
            self.start_scores = self._score_start() if self.trainer.enable_validation else {}
            layers.set_enabled(self.network, True)
        if self.admm is not None:
            self.admm.start()
        total = sum(layer.master.numel() for layer in self.layers)
        text = f"Int8     {int(self._count_large()):,} of {total:,} weights are large"
        if self.start_scores:
            in_float, in_int8 = (_on_first_set(self.start_scores, f"top1_{name}") for name in ("float", "start"))
            text += f"; top-1 is {in_float:.4f} in float and {in_int8:.4f} in int8"
            text += "" if self.target is None else f"; throttling stops at {self.target:.4f}"
        say(text)

    def _score_start(self) -> dict[str, float]:
        """Scores the validation sets by itself, since Lightning can validate only after a step."""
        trainer = self.trainer
        internals.load_validation_data(trainer)
        self._scored_networks = {"start": self.stored_network(constrained=False), "float": self.network}
        loaders = CombinedLoader(trainer.val_dataloaders).flattened
        for position, (loader, count) in enumerate(zip(loaders, trainer.num_val_batches, strict=True)):
            for batch in islice(loader, None if math.isinf(count) else int(count)):
                self.score_batch(trainer.strategy.batch_to_device(batch), position)
        sets, self._scored_networks = self.gather_records(), {}
        return {
            f"{name}/{key}": top1
            for name, records in sets.items()
            for key, top1 in _top1s(self.own_metrics["top1"], records).items()
        }

    def _updates_admm(self) -> bool:
        often, step, epoch = self.quant.updates_per_epoch, self.global_step, self.steps_per_epoch
        if self.admm is None or self.in_float_phase:
            return False
        # With no length, the one point of an epoch that is known is its end.
        return self.trainer.is_last_batch if math.isinf(epoch) else step * often // epoch > (step - 1) * often // epoch

    def logs_step(self) -> bool:
        return super().logs_step() or self.global_step - 1 == self.began or self._updates_admm()

    def after_step(self) -> None:
        """Updates the ranges, and then rescales or throttles, after each step. It does not wait for the device."""
        self._unclamped = None
        if not self.in_float_phase:
            layers.update_ranges(layers.layers_of_type(self.network, layers.Range), self.quant.range_momentum)
        if self.in_float_phase or self.quant.mode == "qat":
            self._rescale()
        elif self.quant.mode == "wot":
            self._throttle()

    def _throttle(self) -> None:
        self._unclamped = [arithmetic.throttle(layer.master, layer.scale) for layer in self.layers]

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if not self.ends_step(batch_idx):
            return
        self.after_step()
        values = self.admm.update() if self.admm is not None and self._updates_admm() else {}
        if self.admm is not None and self.global_step >= self.total_steps:
            self._throttle()
        if self.logs_step() and not self.in_float_phase:
            values["large_weights"] = self._count_large()
            self.log_row({f"train/{name}": value.item() for name, value in values.items()})

    def on_train_end(self) -> None:
        if self.admm is not None and self._unclamped is None:  # A callback stopped the run early.
            self._throttle()
        top1, target = _on_first_set(self.scores, "top1"), self.target
        if top1 is not None and target is not None and top1 < target:
            warn(f"Throttling ended at a top-1 of {top1:.4f}, below its target of {target:.4f}.")

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        keys, facts = super().describe()
        return keys | {"quant": self.quant}, facts

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["int8"] = {"began": self.began, "start_scores": self.start_scores}
        # Under Lightning's WeightAveraging the checkpoint's weights are not the module's.
        saved = {
            key.removeprefix("network."): t for key, t in checkpoint["state_dict"].items() if key.startswith("network.")
        }
        network = self.network
        if "current_model_state" in checkpoint:
            network = copy.deepcopy(network)
            network.load_state_dict(saved)
        checkpoint["state_dict"].update(self._stored(network, None).state_dict(prefix=self.weights_prefix))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.began, self.start_scores = checkpoint["int8"]["began"], checkpoint["int8"]["start_scores"]
        self._unclamped = None
        layers.set_enabled(self.network, not self.in_float_phase)
        for key in [key for key in checkpoint["state_dict"] if key.startswith(self.weights_prefix)]:
            del checkpoint["state_dict"][key]

    # Scoring

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        if self.began is None and not layers.rounds_activations(self.network):
            self.competes_for_best = False  # A start whose activations are still float is no int8 result.
        if self.in_float_phase:
            self._scored_networks = {"float": self.network}
            return
        unclamped = layers.stored_copy(self.network, self._unclamped)
        self._scored_networks = {"int8": unclamped, "constrained": self.stored_network(constrained=True)}

    def measure(self, batch: Any) -> Records:
        images, labels = images_and_labels(batch)
        images, records = self.normalized(images), {"label": labels}
        for name, network in self._scored_networks.items():
            logits = logits_over_views(network, images, self.scoring_config)
            record = metrics.record(logits, labels)
            records[f"guess_{name}"] = record["guesses"][:, 0]
            if name == self.variant:
                records |= record
                self.update_metrics(logits.float(), labels, self.output_count)
        return records

    def summarize(self, records: Records) -> dict[str, float]:
        if self.in_float_phase:
            return _top1s(self.own_metrics["top1"], records)
        return (
            super().summarize(records)
            | _top1s(self.own_metrics["top1"], records)
            | {"large_weights": int(self._count_large())}
        )

    def summarize_sets(self, sets: dict[str, Records]) -> dict[str, float]:
        start = self.start_scores if self.trainer.state.fn == "fit" else {}
        return super().summarize_sets(sets) | start

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self._scored_networks = {}
        top1, target = _on_first_set(self.scores, "top1"), self.target
        fitting = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if fitting and top1 is not None and target is not None and top1 >= target:
            say(f"Throttling has reached its target of {target:.4f}.")
            self.trainer.should_stop = True


def _integers(simulated: Sequence[layers.Simulated]) -> list[Tensor]:
    return [arithmetic.quantize(layer.master, layer.scale) for layer in simulated]


def _top1s(top1: Any, records: Records) -> dict[str, float]:
    guesses = {key.removeprefix("guess_"): value for key, value in records.items() if key.startswith("guess_")}
    return {f"top1_{name}": compute_on_full_set(top1, guess, records["label"]) for name, guess in guesses.items()}


def _on_first_set(scores: Mapping[str, float], metric: str) -> float | None:
    """Returns a metric's score on the first set."""
    return next((score for name, score in scores.items() if name.endswith(f"/{metric}")), None)


class Admm(nn.Module):
    """The state of ADMM, which draws each layer's master weights W towards the constraint.

    Z meets the constraint, and U is the running sum of W − Z.
    """

    def __init__(self, simulated: Sequence[layers.Simulated], beta: float) -> None:
        super().__init__()
        self.layers, self.beta = tuple(simulated), beta
        # Frozen parameters, since DDP would send buffers to every rank at every step.
        self.z, self.u = (nn.ParameterList(torch.zeros_like(layer.master) for layer in simulated) for _ in range(2))
        self.requires_grad_(False)

    def _each(self) -> Iterator[tuple[layers.Simulated, Tensor, Tensor]]:
        return zip(self.layers, self.z, self.u, strict=True)

    @torch.no_grad()
    def start(self) -> None:
        for layer, z, _ in self._each():
            z.copy_(arithmetic.project(layer.master, layer.scale))

    def penalty(self) -> Tensor:
        """Returns β/2·‖W − Z + U‖²."""
        return (
            self.beta / 2 * torch.stack([(layer.master - z + u).square().sum() for layer, z, u in self._each()]).sum()
        )

    @torch.no_grad()
    def update(self) -> dict[str, Tensor]:
        """Z becomes the projection of W + U, and U gains W − Z. Returns ‖W − Z‖ and β times the move of Z."""
        gaps, moves = [], []
        for layer, z, u in self._each():
            projected = arithmetic.project(layer.master + u, layer.scale)
            gap = layer.master - projected
            gaps.append(gap.norm())
            moves.append((projected - z).norm())
            z.copy_(projected)
            u.add_(gap)
        return {"primal_residual": torch.stack(gaps).norm(), "dual_residual": self.beta * torch.stack(moves).norm()}
