"""The classification LightningModule."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pytorch_lightning as pl
import torch
from lightning_utilities.core.overrides import is_overridden
from pytorch_lightning.utilities import CombinedLoader
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base import internals
from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated
from lightning_recipes.base.precision import full_precision
from lightning_recipes.classification import metrics
from lightning_recipes.classification.augment import Mixed, crop_size, mix
from lightning_recipes.classification.calibration import calibration_details, fit_calibration, outcomes_of
from lightning_recipes.classification.confidence import Calibration
from lightning_recipes.classification.config import (
    DIRECTIONS,
    NO_TEACHER,
    AugmentConfig,
    EmaConfig,
    HeadConfig,
    LossConfig,
    ScoringConfig,
    monitor_for_tags,
)
from lightning_recipes.classification.distillation import TeacherPass
from lightning_recipes.classification.facts import NetworkSummary
from lightning_recipes.classification.flagging import flagging_details, screenings
from lightning_recipes.classification.networks import Airbench, build_classifier
from lightning_recipes.classification.probe import ProbeStart, WhiteningStart
from lightning_recipes.classification.samples import labelled_count
from lightning_recipes.classification.teacher import Teacher
from lightning_recipes.classification.views import average_views, check_shift, logits_over_views
from lightning_recipes.core.data import TaskDataModule
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.optimization import Loss, parse_loss
from lightning_recipes.core.scoring import Columns, Records
from lightning_recipes.data.sampling import images_and_labels
from lightning_recipes.networks.checkpoints import DESCRIPTION_KEY
from lightning_recipes.networks.features import all_logits, logits_and_features
from lightning_recipes.networks.probing import choose_memory_format, evaluating, output_of
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec


class ClassificationModule(TaskModule):
    """Trains any image classifier with cross-entropy, or with binary cross-entropy where images have tags.

    A batch is a `ClassificationDataModule`'s, or a pair of images and labels. Integer images are normalised
    by `spec`; float images are taken to be normalised already.

    Args:
        network: A module; a name such as `resnet18` or `timm/convnext_tiny`, built with random weights; or the
            `model.*` keys of a recipe.
        num_classes: The outputs of a network that is given by name.
        spec: The network's input, such as the DataModule's `spec`.
        loss: Any callable of (logits, labels), or the `loss.*` keys of a recipe.
        augment: The `augment.*` keys. The module does the mixing, and the DataModule the rest.
        head: The `head.*` keys.
        freeze_batchnorm: Leave batch norm as it is, statistics included.
        ema: The `ema.*` keys. The averaged network is then `module.ema.module`.
        teacher: A network to distil from.
        monitor: The score by which raw and averaged weights are compared. With None, the averaged ones win.
        classes: The names of the outputs. By default the data's. Our DataModule numbers its labels by them.
        multi_label: The labels are N×classes, with a 1 for each of an image's tags.
        calibrate: Fit `calibration` at each validation in training, unless `monitor` is None.
        scoring: The `scoring.*` keys: the views that scoring and `predict_step` average.
        **training: Those of `TaskModule`: `optimizer`, `schedule`, `seed`, `score_in_fp32` and `metrics`.
    """

    task_name: ClassVar[str] = "classification"
    main_score, directions = "top1", DIRECTIONS
    calibration: Calibration | None = None
    """The calibration of the weights as they were last validated.

    Checkpoints hold it, and a training step clears it.
    """
    teacher_logits: Tensor | None = None
    """The teacher's logits for each training image, where it has `cache` set."""
    teacher_summary: NetworkSummary | None = None
    """What the report shows of a finished run's teacher."""
    trained_rows = 0
    """The number of classes, from the first, that a run's start knows already. `head.probe` fits only the others."""

    def __init__(
        self,
        network: nn.Module | str | Mapping[str, Any],
        num_classes: int | None = None,
        *,
        spec: InputSpec | None = None,
        loss: LossConfig | Mapping[str, Any] | Loss | None = None,
        augment: AugmentConfig | Mapping[str, Any] | None = None,
        head: HeadConfig | Mapping[str, Any] | None = None,
        freeze_batchnorm: bool = False,
        ema: EmaConfig | Mapping[str, Any] | None = None,
        teacher: Teacher | None = None,
        monitor: str | None = "val/top1",
        classes: Sequence[str] | None = None,
        multi_label: bool = False,
        calibrate: bool = True,
        scoring: ScoringConfig | Mapping[str, Any] | None = None,
        **training: Any,
    ) -> None:
        built, input_spec, network_config = build_classifier(network, num_classes, spec)
        super().__init__(built, input_spec, **training)
        self.network_config = network_config
        self.output_count = all_logits(output_of(built, self.spec))[0].shape[1]
        self.loss_config, self.own_loss = parse_loss(LossConfig, loss, "label_smoothing")
        self.own_metrics = metrics.classification_metrics(self.output_count)
        self.augment_config = checked(AugmentConfig, augment, "augment.")
        self.head_config = checked(HeadConfig, head, "head.")
        self.scoring_config = checked(ScoringConfig, scoring, "scoring.")
        check_shift(self.scoring_config, self.spec.size)
        self.teacher, self.classes = teacher, classes
        self.freeze_batchnorm, self.multi_label, self.calibrate = freeze_batchnorm, multi_label, calibrate
        if multi_label:
            self.main_score, monitor = "map", monitor and monitor_for_tags(monitor)  # type: ignore[misc]
        for layer in self._frozen_layers():
            layer.requires_grad_(False)
        self._try_crop_sizes()
        if self.augment_config.start_scale:
            # A graph for each of the few crop sizes. Otherwise the kernels would depend on where the run was resumed.
            self.compile_options = {"dynamic": False}
        self.keep_average(ema, monitor)
        self._calibrations: dict[str, Calibration | None] = {}
        self._saved_classes: Sequence[str] = ()

    def forward(self, images: Tensor) -> Tensor:
        """Returns the logits of the weights that are being trained."""
        return all_logits(self.network(self.normalized(images)))[0]

    def features(self, images: Tensor) -> Tensor:
        """Returns what the last linear layer takes, in eval mode and in float32."""
        with evaluating(self.network), full_precision(self.device), torch.compiler.set_stance("force_eager"):
            return logits_and_features(self.network, self.normalized(images))[1]

    def _images_and_labels(self, batch: Any) -> tuple[Tensor, Tensor]:
        images, labels = images_and_labels(batch)
        if labels.shape[1:] != (self.output_count,) * self.multi_label:
            raise RecipeError(
                f"The labels have the shape {list(labels.shape)}. Give a class for each image, or else a row of "
                f"{self.output_count} zeros and ones with multi_label=True, in both the module and the DataModule."
            )
        return images, labels

    # Training

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        values = self.losses(batch)
        self.log_training(values)
        return values["loss"]

    def losses(self, batch: Any) -> dict[str, Tensor]:
        images, labels = self._images_and_labels(batch)
        images = self.normalized(images)
        images, share = mix(images, self.augment_config) if self._mixes() else Mixed(images, 1.0)
        # Our `forward` is the network without its auxiliary outputs, which training needs.
        model = self if is_overridden("forward", self, ClassificationModule) else self.network
        logits, *auxiliary = all_logits(model(images))
        labelled = labelled_count(getattr(internals.trainer_of(self), "datamodule", None))
        has_label = None if labelled is None else batch["index"] < labelled
        values = {"loss": self._criterion(logits, labels, share, has_label)}
        if self.teacher and self.teacher_logits is not None:
            soft_loss = partial(self.teacher.soft_loss, logits, multi_label=self.multi_label)
            values = self.teacher.blended(values["loss"], _mixed(soft_loss, share, self.teacher_logits[batch["index"]]))
        elif self.teacher:
            # Mixing and normalising commute, so this gives the mixed pixels.
            pixels = (images - self.normalize.shift) / self.normalize.scale
            losses = self.teacher.tag_losses if self.multi_label else self.teacher.losses
            values = losses(values["loss"], logits, pixels)
        for output in auxiliary:
            loss = self._criterion(output, labels, share, has_label)
            values["loss"] = values["loss"] + self.loss_config.aux_weight * loss
        if self.multi_label or has_label is not None:
            return values
        hits = metrics.top5(logits.detach()) == (labels if share >= 0.5 else labels.roll(1))[:, None]
        return values | {"top1": hits[:, 0].float().mean(), "top5": hits.any(1).float().mean()}

    def _mixes(self) -> bool:
        off = self.augment_config.mix_off
        if not off or math.isinf(self.total_steps):
            return True
        return self.global_step < self.total_steps - round(off * self.duration_unit)

    def _criterion(self, logits: Tensor, labels: Tensor, share: float, has_label: Tensor | None = None) -> Tensor:
        """Returns the loss against the labels. It is a mean over all images, of which the unlabelled ones add 0."""
        smoothing, logits = self.loss_config.label_smoothing, logits.float()

        def against(targets: Tensor, rows: Any = slice(None), reduction: str = "mean") -> Tensor:
            if self.own_loss:
                return self.own_loss(logits[rows], targets[rows].float() if self.multi_label else targets[rows])
            if self.multi_label:
                return metrics.binary_cross_entropy(logits, targets, smoothing, reduction)
            return functional.cross_entropy(logits, targets, label_smoothing=smoothing, reduction=reduction)

        def against_some(targets: Tensor, known: Tensor) -> Tensor:
            if self.own_loss:  # It gives only its mean, so it is shown only these rows, and the host waits for them.
                return against(targets, known) * known.float().mean() if known.any() else 0 * logits.sum()
            return (against(targets, reduction="none").view(len(known), -1) * known[:, None]).mean()

        return _mixed(against, share, labels) if has_label is None else _mixed(against_some, share, labels, has_label)

    def configure_callbacks(self) -> list[pl.Callback]:
        starts = {
            TeacherPass: self.teacher and self.teacher.config.cache,
            WhiteningStart: isinstance(self.network, Airbench),
            ProbeStart: self.head_config.probe,
        }
        return [kind() for kind, is_needed in starts.items() if is_needed]

    def _frozen_layers(self) -> list[nn.Module]:
        layers = self.network.modules() if self.freeze_batchnorm else ()
        return [layer for layer in layers if isinstance(layer, internals.BatchNorm)]

    def on_train_start(self) -> None:
        super().on_train_start()
        self._check_classes(self.trainer.train_dataloader)
        if labelled_count(getattr(self.trainer, "datamodule", None)) is not None and not self.teacher:
            raise RecipeError(NO_TEACHER)
        for layer in self._frozen_layers():
            layer.training = False  # Lightning puts each layer's mode back after a validation.

    def _try_crop_sizes(self) -> None:
        if self.augment_config.train_scale == 1 and not self.augment_config.start_scale:
            return
        for size in (crop_size(self.spec, self.augment_config, progress) for progress in (0, 1)):
            try:
                choose_memory_format(self.network, self.spec.overridden(size=size))
            except RecipeError as error:
                raise RecipeError(
                    f"The network cannot train on crops of {size[0]}×{size[1]}: {first_line(error.__cause__ or error)} "
                    "Set augment.train_scale=1 and augment.start_scale=null."
                ) from None
        self.normalize = choose_memory_format(self.network, self.spec)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.calibration = None
        super().on_train_batch_start(batch, batch_idx)

    # Scoring

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        if trainer := internals.trainer_of(self):
            self._check_classes(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.score_batch(batch, dataloader_idx)

    def scored_output(self, images: Tensor) -> Tensor:
        return average_views(self, images, self.scoring_config)

    def measure(self, batch: Any) -> Records:
        images, labels = self._images_and_labels(batch)
        records = self._record(self.scored_output(images), labels)
        if self.ema is not None:
            logits = logits_over_views(self.ema, self.normalized(images), self.scoring_config)
            records |= {f"{key}_ema": values for key, values in self._record(logits, labels, "ema").items()}
        data = getattr(internals.trainer_of(self), "datamodule", None)
        if isinstance(data, TaskDataModule) and self._scored_set in data.groups and "index" in batch:
            records["group"] = torch.from_numpy(data.groups[self._scored_set].view("int64"))[batch["index"].cpu()]
        return records

    def _record(self, logits: Tensor, labels: Tensor, variant: str = "") -> Records:
        outputs = logits.float().sigmoid() if self.multi_label else logits.float()
        self.update_metrics(outputs, labels, self.output_count, variant)
        return (metrics.tag_record if self.multi_label else metrics.record)(logits, labels)

    def summarize(self, records: Records) -> dict[str, float]:
        if self.multi_label:
            return metrics.tag_scores(records, self.calibration)
        return metrics.scores(self.own_metrics, records)

    def summarize_sets(self, sets: dict[str, Records]) -> dict[str, float]:
        """Scores the sets, and keeps the calibration of the weights that won."""
        scores = super().summarize_sets(sets)
        self.calibration = self._calibrations.get(str(self.weights_variant), self.calibration)
        self._calibrations = {}
        return scores

    def summarize_variant(self, sets: dict[str, Records], variant: str) -> dict[str, float]:
        """Scores one set of weights.

        In training, it first fits their calibration to the first set, unless that is a test set.
        """
        trainer = internals.trainer_of(self)
        if sets and self.calibrate and self.monitor and trainer and trainer.state.fn == "fit":
            data = getattr(trainer, "datamodule", None)
            if not (isinstance(data, TaskDataModule) and data.facts.split.test_as_val):
                self.calibration = self._fitted_calibration(next(iter(sets.values())))
        self._calibrations[variant] = self.calibration
        return super().summarize_variant(sets, variant)

    def _fitted_calibration(self, records: Records) -> Calibration | None:
        if not (outcomes := outcomes_of(records, self.output_count)):
            return None
        fitted = fit_calibration(outcomes)
        fitted.flag_limits = {position: each.limits() for position, each in screenings(records, fitted).items()}
        return fitted

    def explain(self, records: Records) -> dict[str, Any]:
        records = self.preferred(records)
        if self.multi_label:
            details = metrics.tag_details(records, self.classes, self.calibration)
        else:
            details = metrics.details(records, self.classes)
        if outcomes := outcomes_of(records, self.output_count):
            details["calibration"], note = calibration_details(outcomes, self.calibration)
            details["flagging"], table = flagging_details(records, self.classes, self.calibration)
            details["notes"] += [note, *table]
        return details

    def prediction_columns(self, records: Records, samples: Any) -> Columns:
        records = self.preferred(records)
        paths = {"path": [samples.files.path(index) for index in records["index"].tolist()]}
        return paths | metrics.prediction_columns(records, self.classes or (), self.calibration or Calibration())

    # Class names and checkpoints

    def match_classes(self, data: Any) -> None:
        """Has our DataModule number its labels as this module's outputs are, if it has no other classes."""
        names = list(self.classes or self._saved_classes)
        if hasattr(data, "use_classes") and set(data.classes) <= set(names):
            data.use_classes(names)

    def _check_classes(self, loaders: Any) -> None:
        """Refuses data that numbers this module's classes otherwise, and warns of classes that a loaded one lacks."""
        ours = {str(name): place for place, name in enumerate(self.classes or self._saved_classes)}
        theirs = list(map(str, _data_classes(self.trainer, loaders)))
        both = f"The data's classes are {format_truncated(theirs)}, and the module's {format_truncated(list(ours))}."
        fix = "To train the outputs for the data's classes, set module.classes to that list."
        if any(ours.get(name, place) != place for place, name in enumerate(theirs)):
            raise RecipeError(f"{both} Pass a ClassificationDataModule, which takes the module's order. {fix}")
        if list(ours) == list(self._saved_classes) and ours and not ours.keys() >= set(theirs):
            warn(f"{both} They are matched by position, and checkpoints keep the module's names. {fix}")

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        loaders = [self.trainer.train_dataloader, self.trainer.val_dataloaders]
        names = list(self.classes or _data_classes(self.trainer, loaders) or self._saved_classes)[: self.output_count]
        classes = [
            *map(str, names),
            *(f"unused_{n}" if names else str(n) for n in range(len(names), self.output_count)),
        ]
        tags = {"multi_label": self.multi_label}
        keys = {"loss": self.loss_config, "scoring": self.scoring_config, "data": tags}
        return keys, {"classes": classes, "numbered": not names, **tags}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if DESCRIPTION_KEY in checkpoint:
            calibration = self.calibration and self.calibration.model_dump(mode="json")
            checkpoint[DESCRIPTION_KEY]["facts"] |= {"calibration": calibration, "references": None, "teacher": None}
        if self.teacher:
            checkpoint["teacher_fingerprint"] = self.teacher.fingerprint

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        facts = checkpoint.get(DESCRIPTION_KEY, {}).get("facts", {})
        self._saved_classes = () if facts.get("numbered") else facts.get("classes", ())
        self.match_classes(getattr(internals.trainer_of(self), "datamodule", None))
        super().on_load_checkpoint(checkpoint)
        saved = facts.get("calibration")
        self.calibration = Calibration.model_validate(saved) if saved else None
        if self.teacher and checkpoint.get("teacher_fingerprint") not in (None, self.teacher.fingerprint):
            raise RecipeError(
                "The teacher's weights are not those that this run started with. Restore them, or name their new "
                "place with teacher.checkpoint or teacher.init_from."
            )


def _mixed(loss: Callable[..., Tensor], share: float, *targets: Tensor) -> Tensor:
    """Returns the loss of a mixed batch, in which each image is `share` its own and otherwise the one before."""
    if share == 1:
        return loss(*targets)
    return share * loss(*targets) + (1 - share) * loss(*(each.roll(1, 0) for each in targets))


def _data_classes(trainer: pl.Trainer, loaders: Any) -> Sequence[str]:
    """Returns the `classes` of the DataModule, or of a loader's data set, which may lie inside a `Subset`."""
    for holder in (getattr(trainer, "datamodule", None), *CombinedLoader(loaders).flattened):
        while holder is not None and not hasattr(holder, "classes"):
            holder = getattr(holder, "dataset", None)
        if isinstance(names := getattr(holder, "classes", None), Sequence | np.ndarray) and len(names):
            return list(names)
    return ()
