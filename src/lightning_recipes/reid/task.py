"""Re-identification, as the runner sees it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_recipes.base import ranks
from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core.facts import Inventory
from lightning_recipes.core.task import Task
from lightning_recipes.data.listing import FileList
from lightning_recipes.data.sampling import per_device_batch
from lightning_recipes.networks.architecture import find_for_recipe
from lightning_recipes.networks.hub import spec_of_file
from lightning_recipes.networks.layers import is_named
from lightning_recipes.networks.onnx_files import OnnxNetwork
from lightning_recipes.networks.weights import Weights, load_weights
from lightning_recipes.reid.architectures.changes import GeneralizedMean, NonLocal
from lightning_recipes.reid.architectures.foreign import ForeignWeights, added_layers, recognise_foreign
from lightning_recipes.reid.config import ReidConfig, ReidentifierOptions
from lightning_recipes.reid.facts import ReidFacts, spec_for
from lightning_recipes.reid.gallery.gallery import is_label_file, listed_images
from lightning_recipes.reid.networks import (
    Embedder,
    build_embedder,
    default_spec,
    find_backbone,
    for_backbone,
)
from lightning_recipes.reid.predictor import Reidentifier
from lightning_recipes.reid.retrieval import METRICS
from lightning_recipes.schema.spec import InputSpec

# What only training needs is imported where it is used, so that `predict` starts without Lightning.
if TYPE_CHECKING:
    from lightning_recipes.core.pictures import Picture
    from lightning_recipes.data.table import SampleTable
    from lightning_recipes.reid.data import ReidDataModule
    from lightning_recipes.reid.module import ReidModule

_OWN_KEYS = {"project.weight", "neck.running_mean", "neck.0.running_mean", "whiten.weight"}


class Reid(Task[ReidConfig, ReidFacts]):
    config_type = ReidConfig
    facts_type = ReidFacts
    predict_options_type = ReidentifierOptions
    directions = {name: "min" if name == "eer" else "max" for name in (*METRICS, "accuracy", "tar", "eer")}
    later_scores = ("accuracy", "tar", "eer")

    def __init__(self, config: ReidConfig) -> None:
        super().__init__(config)
        self.architecture = find_for_recipe(self.config, find_backbone)
        self.architecture.pin(self.config.model)

    @classmethod
    def sets_to_pack(cls, root: Path, skip_missing: bool, keys: Any = None) -> dict[str, SampleTable]:
        from lightning_recipes.data.splits.reader import read_for_pack
        from lightning_recipes.reid.layouts.walker import IdentityWalker

        return read_for_pack(IdentityWalker, root, skip_missing, keys)

    @classmethod
    def recognises(cls, root: Path) -> bool:
        from lightning_recipes.reid.layouts.walker import is_distinctive

        return is_distinctive(root)

    @classmethod
    def images_listed_in(cls, path: Path) -> FileList | None:
        return listed_images(path) if is_label_file(path) else None

    def input_spec(self, saved: InputSpec | None) -> InputSpec:
        named = None if saved else spec_of_file(self.config.init_from, self.architecture)
        return spec_for(self.config.data, saved or default_spec(self.architecture, named))

    @cached_property
    def initial_weights(self) -> Weights | None:
        """A safetensors export has the backbone's keys bare, beside those of the layers after it. They are put back."""
        if not (weights := super().initial_weights) or not weights.tensors.keys() & _OWN_KEYS:
            return weights
        if any(key.startswith("backbone.") for key in weights.tensors):
            return weights
        layers = tuple(key.partition(".")[0] + "." for key in _OWN_KEYS)
        tensors = {key if key.startswith(layers) else f"backbone.{key}": t for key, t in weights.tensors.items()}
        return replace(weights, tensors=tensors)

    @cached_property
    def _foreign(self) -> ForeignWeights | None:
        """The weights of `init_from`, if another re-identification library wrote them."""
        return recognise_foreign(self.initial_weights) if self.initial_weights else None

    def initial_spec(self) -> InputSpec:
        """Takes the preprocessing from another library's weights, and puts their network's form into the config."""
        model, weights = self.config.model, self.initial_weights
        for key in added_layers(weights.tensors) if weights and not model.target else ():
            setattr(model, key, True)
        if foreign := self._foreign:
            self._take_form_of(foreign)
            return self.input_spec(default_spec(self.architecture, foreign.spec))
        if weights and weights.description and self.origin_facts is not None:
            saved = weights.description.config.get("model") or {}
            model.pooling, model.variant = model.pooling or saved.get("pooling"), model.variant or saved.get("variant")
            if (stride := saved.get("last_stride", model.last_stride)) != model.last_stride:
                warn(f"init_from was trained with model.last_stride={stride}, and here it is {model.last_stride}.")
        return super().initial_spec()

    def _take_form_of(self, foreign: ForeignWeights) -> None:
        """Sets the keys that the file shows, and warns of those that it does not."""
        model = self.config.model
        model.variant, model.features = model.variant or foreign.variant, model.features or foreign.features
        say(f"Note     init_from is read in the layout of {foreign.library}, without its classifier.")
        if foreign.power is None and model.non_local and not model.pooling:
            warn(
                "The file does not show its pooling. fast-reid's AGW, which has non-local blocks too, uses GeM with a "
                "power of 3, and so does this network. If these weights pool otherwise, set model.pooling=average."
            )
        if foreign.power is not None or model.non_local:
            model.pooling = model.pooling or "gem"
        if not model.neck and any(key.startswith("neck.") for key in foreign.tensors):
            warn("model.neck=false leaves out the file's neck, so the embeddings are not the library's.")
        if model.last_stride != foreign.last_stride:
            warn(
                f"{foreign.library} trains such a network with model.last_stride={foreign.last_stride}, and here it "
                f"is {model.last_stride}. Set that key, unless these weights were trained otherwise."
            )

    def data(self, spec: InputSpec, splits: Collection[str], saved: ReidFacts | None) -> ReidDataModule:
        from lightning_recipes.reid.data import ReidDataModule

        config = self.config
        if "train" in splits:
            self._check_training()
        data = ReidDataModule(
            **config.data.model_dump(),
            spec=spec,
            augment=config.augment,
            splits=splits,
            saved_split=self.saved_split(splits, saved),
            seed=config.seed,
        )
        self._note_trained_identities(data, saved)
        is_demo = (config.data.root or "").startswith("demo:")
        chooses = saved is None and config.checkpointing.best == "monitor"  # An opened model chooses nothing.
        if data.validates_on_benchmark and chooses and not is_demo:
            warn(
                "best.ckpt is chosen on the benchmark's own queries, so its scores there will be too high. Set "
                "checkpointing.best=last, or hold out training identities with data.val_fraction=0.1 and no val_root."
            )
        return data

    def _note_trained_identities(self, data: ReidDataModule, saved: ReidFacts | None) -> None:
        """Adds those of `init_from` to the facts, and says so if a set that has no gallery shows them."""
        from lightning_recipes.reid.data import RetrievalSamples

        facts, origin = data.facts, self.origin_facts
        trained = set((saved or facts).trained_identities or ())
        if facts.trained_identities:
            earlier = [] if origin is None else origin.get("trained_identities")
            # A whitening is fitted within identities, and does not move them apart.
            own = [] if self.config.model.whiten else facts.trained_identities
            facts.trained_identities = None if earlier is None else sorted({*earlier, *own})
        for samples in (samples for split in data.scored_sets.values() for samples in split):
            if not (isinstance(samples, RetrievalSamples) and samples.mostly_shows(trained)):
                continue
            facts.validates_on_trained |= samples in data.scored_sets["val"][:1]
            if not samples.gallery_start and self.config.data.closed_set is None:
                say(
                    f"Note     Most {samples.name} identities have the names of training identities. If they are the "
                    "same, data.closed_set=true matches their images against the training images of data.root."
                )

    def monitor_for(self, data: ReidDataModule) -> str:
        """Swaps mAP for accuracy on a list of pairs, which has no ranking, and accuracy for mAP on any other set."""
        from lightning_recipes.reid.data import PairSamples

        name, _, metric = self.config.monitor.rpartition("/")
        sets = [samples for split in data.scored_sets.values() for samples in split]
        watched = next((samples for samples in sets if samples.name == name), sets[0] if sets else None)
        given, wanted = ("map", "accuracy") if isinstance(watched, PairSamples) else ("accuracy", "map")
        is_missing = watched and metric == given
        is_the_users = metric in self.config.metrics
        return f"{name}/{wanted}" if is_missing and not is_the_users else self.config.monitor

    def _check_training(self) -> None:
        from lightning_recipes.core.optimization import optimizer_call
        from lightning_recipes.reid.head.rowwise import require_row_wise

        config, passes = self.config, self.config.trainer.accumulate_grad_batches
        if config.head.sharded:
            require_row_wise(optimizer_call(config.optimizer)[0])
        if config.model.neck and per_device_batch(config.data.batch_size, ranks.world_size(), passes) < 2:
            raise RecipeError(
                "The neck's batch norm needs at least 2 images per device in each pass. Raise data.batch_size, or "
                "set model.neck=false."
            )
        size, each = config.data.batch_size // passes, config.data.images_per_identity
        if config.loss.triplet_weight and each and passes > 1 and (size % each or size < 2 * each):
            raise RecipeError(
                f"Triplets are mined within a pass, and one of {size} images does not hold two or more whole "
                f"identities of {each}. Lower trainer.accumulate_grad_batches."
            )
        if config.model.whiten:  # Nothing else is trained.
            self.check_scorable(ReidFacts())
        if config.monitor.endswith("_reranked") and not config.scoring.rerank:
            raise RecipeError(f"monitor={config.monitor} needs scoring.rerank=true.")

    def inventory(self, spec: InputSpec) -> Inventory:
        from lightning_recipes.reid.data import take_inventory

        self._check_training()
        return take_inventory(self.config.data, self.config.trainer.validates)

    def check_scorable(self, facts: ReidFacts) -> None:
        if self.config.model.features and not self._starts_from_embedder():
            raise RecipeError(
                "These weights have no layer for model.features, so it would be random. Set model.features=null to "
                "use the backbone's own features, or train first."
            )

    def _starts_from_embedder(self) -> bool:
        if self._foreign:
            return self._foreign.features is not None
        keys = self.initial_weights.tensors if self.initial_weights else ()
        return any(".backbone." in f".{key}" for key in keys)

    def load_initial_weights(self, network: nn.Module, weights: Weights) -> None:
        """Loads the weights. A classifier's go into the backbone, and a layer that the file cannot have starts new."""
        assert isinstance(network, Embedder)
        target: nn.Module = network
        exclude, fresh = self.config.init_exclude, ["whiten."]
        if foreign := self._foreign:
            tensors = for_backbone(replace(weights, tensors=foreign.tensors), network).tensors
            if foreign.power is not None:
                tensors[next(iter(_layers(network, GeneralizedMean)), "pool.") + "p"] = foreign.power
            if self.config.model.features and not foreign.features:  # Then the neck follows another layer.
                tensors = {key: value for key, value in tensors.items() if not key.startswith("neck.")}
            weights, fresh = replace(weights, tensors=tensors), [*fresh, "project.", "neck."]
            # Commands that were written to leave the classifier out still work.
            exclude = [pattern for pattern in exclude if not is_named("classifier.weight", [pattern])]
        elif not self._starts_from_embedder():
            target, weights = network.backbone, for_backbone(weights, network.backbone)
        load_weights(target, weights, exclude, [*fresh, *_layers(target, NonLocal | GeneralizedMean)])

    def network(self, spec: InputSpec, facts: ReidFacts, *, pretrained: bool) -> Embedder:
        return build_embedder(self.config.model, spec, pretrained=pretrained)

    def module(self, network: nn.Module, spec: InputSpec, facts: ReidFacts, *, training: bool) -> ReidModule:
        from lightning_recipes.reid.frozen import FrozenReidModule
        from lightning_recipes.reid.module import ReidModule

        config = self.config
        if config.scoring.distance == "euclidean" and isinstance(network, OnnxNetwork):
            warn("An export's embeddings have length 1, so scoring.distance=euclidean ranks them as the cosine does.")
        settings = {
            "head": config.head,
            "loss": config.loss if training else None,
            "scoring": config.scoring,
            **self.module_arguments(),
        }
        kind = self.module_class(FrozenReidModule if config.model.whiten else ReidModule)
        module = kind(network, facts.num_classes, spec=spec, **settings)
        module.head_in_checkpoint = False  # A run keeps it in shards. Set here, so that it is no hyperparameter.
        module.saved_model_id, module.network_config = facts.model_id, config.model
        return module

    def pictures(self, module: ReidModule, data: ReidDataModule) -> list[Picture]:
        from lightning_recipes.reid.pictures import pictures

        return pictures(module, data)

    def predictor(self, network: nn.Module, spec: InputSpec, facts: ReidFacts) -> Reidentifier:
        return Reidentifier(network, spec, self.config.scoring, facts)


def _layers(network: nn.Module, kind: Any) -> list[str]:
    """Returns the prefix of the keys of each layer of this kind."""
    return [f"{name}." for name, layer in network.named_modules() if isinstance(layer, kind)]


TASK = Reid
