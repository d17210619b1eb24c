"""Int8 classification, as the runner sees it."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.classification.config import DistillationConfig
from lightning_recipes.classification.facts import ClassificationFacts
from lightning_recipes.classification.predictor import Classifier
from lightning_recipes.classification.task import Classification, is_classifier
from lightning_recipes.core.pictures import Chart, Picture
from lightning_recipes.int8.arithmetic import LARGEST, SMALL
from lightning_recipes.int8.config import Int8Config
from lightning_recipes.int8.layers import Stored, is_stored, layers_of_type, stored_copy
from lightning_recipes.int8.predictor import Int8Classifier
from lightning_recipes.int8.storage import is_protected, is_weight, read_protected
from lightning_recipes.networks.checkpoints import Checkpoint
from lightning_recipes.networks.weights import Weights, read_weights
from lightning_recipes.schema.data import SPLIT_KEYS
from lightning_recipes.schema.spec import InputSpec

# What only training needs is imported where it is used, so that `predict` starts without Lightning.
if TYPE_CHECKING:
    from lightning_recipes.classification.data import ClassificationDataModule
    from lightning_recipes.classification.module import ClassificationModule

# What a run does not take from the one it starts from, and the augmentation that it does take.
_OWN_DATA_KEYS = ("batch_size", "workers", "backend")
_VIEW_KEYS = ("min_crop_area", "shift", "flip", "vertical_flip", "rotate", "train_scale")


class Int8(Classification):
    config_type = Int8Config
    config: Int8Config

    @classmethod
    def read_model_file(cls, path: Path) -> Checkpoint | None:
        return read_protected(path) if is_protected(path) else None

    @classmethod
    def inherited(cls, config: Any) -> dict[str, Any]:
        """Takes the network, crops and loss from a run of ours; also its data, unless other data is named.

        With a teacher, it also takes that run's way of distilling and its unlabelled images.
        """
        if not config.init_from:
            return super().inherited(config)
        path = Path(config.init_from)
        origin = (cls.read_model_file(path) or read_weights(path)).description
        if origin is None or not (is_classifier(origin) and origin.config["model"]):
            return {"model": {"pretrained": False}}
        saved = origin.config
        crops = {key: value for key, value in saved.get("augment", {}).items() if key in _VIEW_KEYS}
        taken = {"model": saved["model"] | {"freeze": False}, "augment": crops, "loss": saved.get("loss", {})}
        taken["scoring"] = saved.get("scoring", {})
        taken["quant"] = {key: value for key, value in saved.get("quant", {}).items() if key == "per_channel"}
        if config.data.root in (None, saved["data"].get("root")):
            taken["data"] = {key: value for key, value in saved["data"].items() if key not in _OWN_DATA_KEYS}
        else:  # It may be the same data in another place, and what was held out must stay so.
            taken["data"] = {
                key: value for key, value in saved["data"].items() if key in (*SPLIT_KEYS, "unlabelled_root")
            }
        if config.teacher is None:
            taken["data"].pop("unlabelled_root", None)
        elif saved.get("teacher"):
            taken["teacher"] = {k: v for k, v in saved["teacher"].items() if k in DistillationConfig.model_fields}
        if saved.get("checkpointing", {}).get("best") == "last":
            # The held-out set is a benchmark, so it picks neither the best weights nor when throttling stops.
            taken |= {"checkpointing": {"best": "last"}, "quant": taken["quant"] | {"target": None}}
        return taken

    @cached_property
    def initial_weights(self) -> Weights | None:
        if self.config.init_from and (opened := self.read_model_file(Path(self.config.init_from))):
            for note in opened.notes:
                say(note)
            return Weights(opened.path, opened.weights, opened.description)
        return super().initial_weights

    @property
    def origin_facts(self) -> dict[str, Any] | None:
        origin = self.initial_weights and self.initial_weights.description
        return origin.facts if origin and is_classifier(origin) else None

    def network(self, spec: InputSpec, facts: ClassificationFacts, *, pretrained: bool) -> nn.Module:
        """Builds a float network for published weights, and one of integers for those from one of this task's files."""
        network = super().network(spec, facts, pretrained=pretrained)
        return network if pretrained else stored_copy(network).train()

    def _network_for(self, weights: Weights, spec: InputSpec, facts: ClassificationFacts) -> nn.Module:
        holds_integers = any(map(is_weight, weights.tensors))
        return (self.network if holds_integers else super().network)(spec, facts, pretrained=False)

    def module(
        self, network: nn.Module, spec: InputSpec, facts: ClassificationFacts, *, training: bool
    ) -> ClassificationModule:
        from lightning_recipes.classification.module import ClassificationModule
        from lightning_recipes.int8.module import Int8Module

        if not training:
            _note_if_float(network)
            # The integers are scored as any classifier's weights are, so a subclass of Int8Module has no part.
            shared = {
                key: value for key, value in self.module_arguments().items() if key not in self.config.module.arguments
            }
            module = ClassificationModule(network, spec=spec, classes=facts.classes, **shared)
            module.calibration, module.teacher_summary = self.facts_of_weights(facts).calibration, facts.teacher
            return module
        if self.config.head.fit:
            raise RecipeError("head.fit is not for int8 training. Run finetune_frozen first, and give init_from=RUN.")
        is_untrained = not self.config.init_from and (self._has_new_head or not self.config.model.pretrained)
        if is_untrained and not self.config.quant.float_phase:
            warn(
                "The network's head is untrained, so int8 training starts near chance. Fine-tune first and give "
                "init_from=RUN, or set quant.float_phase."
            )
        arguments = self.module_arguments() | self.training_arguments(spec, facts)
        return self.module_class(Int8Module)(network, spec=spec, quant=self.config.quant, **arguments)

    def pictures(self, module: ClassificationModule, data: ClassificationDataModule) -> list[Picture]:
        return [*super().pictures(module, data), weight_histogram(module.network)]

    def predictor(self, network: nn.Module, spec: InputSpec, facts: ClassificationFacts) -> Classifier:
        _note_if_float(network)
        return self.with_facts(
            (Int8Classifier if is_stored(network) else Classifier)(network, spec, facts.classes), facts
        )


def _note_if_float(network: nn.Module) -> None:
    if not is_stored(network):
        say("These starting weights are still float. To get int8 ones, train the recipe or use `protect`.")


def weight_histogram(network: nn.Module) -> Chart:
    """Charts the integers for the report. The count of large weights over time is among its curves already."""
    first, last = torch.zeros(2, 256, dtype=torch.int64)
    for layer in layers_of_type(network, Stored):
        values = layer.integers.flatten().long() + LARGEST + 1
        last += (eighths := values[7::8].bincount(minlength=256))
        first += values.bincount(minlength=256) - eighths
    lines = {}
    for name, counts in (("first seven of a block", first), ("eighth", last)):
        present = counts.nonzero()[:, 0]
        lines[name] = ((present - LARGEST - 1).tolist(), counts[present].tolist())
    note = f"How often each integer occurs. Error correction needs the first seven of a block in {list(SMALL)}."
    return Chart(title="Weights", note=note, x_label="value", lines=lines, log_y=True)


TASK = Int8
