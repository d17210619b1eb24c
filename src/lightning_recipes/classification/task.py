"""Classification, as the runner sees it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification.config import (
    DIRECTIONS,
    NO_TEACHER,
    TAG_DIRECTIONS,
    ClassificationConfig,
    ClassifierOptions,
)
from lightning_recipes.classification.facts import ClassificationFacts, spec_for
from lightning_recipes.classification.imagenet import synsets
from lightning_recipes.classification.networks import NETWORKS, teacher_architecture
from lightning_recipes.classification.predictor import Classifier
from lightning_recipes.classification.starting_head import StartingHead
from lightning_recipes.core.facts import Inventory
from lightning_recipes.core.task import Task
from lightning_recipes.networks.architecture import find_for_recipe
from lightning_recipes.networks.checkpoints import Description, read_checkpoint
from lightning_recipes.networks.features import all_logits
from lightning_recipes.networks.hub import spec_of_file
from lightning_recipes.networks.layers import layers_of
from lightning_recipes.networks.probing import choose_memory_format, output_of
from lightning_recipes.networks.weights import Weights, load_weights, under_network_keys, with_new_rows
from lightning_recipes.networks.zoo import find_architecture
from lightning_recipes.schema.data import SPLIT_KEYS, TagKeys
from lightning_recipes.schema.section import DEMO_PREFIX
from lightning_recipes.schema.spec import InputSpec

# What only training needs is imported where it is used, so that `predict` starts without Lightning.
if TYPE_CHECKING:
    from lightning_recipes.classification.data import ClassificationDataModule
    from lightning_recipes.classification.module import ClassificationModule
    from lightning_recipes.core.pictures import Picture
    from lightning_recipes.data.table import SampleTable

_MUCH_CROPPED = 0.3
_TEACHERS_DATA_KEYS = {
    *TagKeys.model_fields,
    *SPLIT_KEYS,
    *("num_classes", "pixel_range", "raw_order", "resize"),
}


class Classification(Task[ClassificationConfig, ClassificationFacts]):
    config_type = ClassificationConfig
    facts_type = ClassificationFacts
    predict_options_type = ClassifierOptions
    directions = DIRECTIONS
    # These two are set as the starting weights are loaded. A resume leaves them, since those may be gone.
    _loaded: ClassificationFacts | None = None
    """The facts of `init_from`, if its head was kept."""
    _has_new_head = False
    _saved_spec: InputSpec | None = None

    def __init__(self, config: ClassificationConfig) -> None:
        super().__init__(config)
        if config.data.multi_label:
            self.directions = TAG_DIRECTIONS  # type: ignore[misc]
        self.architecture = find_for_recipe(self.config, partial(find_architecture, own=NETWORKS))
        self.architecture.pin(self.config.model)
        if (teacher := self.config.teacher) and not teacher.checkpoint:
            found = teacher_architecture(teacher)
            teacher.pretrained, teacher.definition = found.tag or teacher.pretrained, found.definition

    @classmethod
    def inherited(cls, config: Any) -> dict[str, Any]:
        """A student takes its teacher's data and split, unless other data is named.

        Where the teacher's data is gone, what is named is taken to be that data in its new place.
        """
        saved = _teacher_description(config)
        data = saved.config.get("data", {}) if saved else {}
        ours, theirs = config.data.root, data.get("root") or ""
        if ours in (None, theirs):
            keys = {*_TEACHERS_DATA_KEYS, "root", "val_root", "test_root"}
        else:
            is_folder = theirs and not theirs.startswith(DEMO_PREFIX)
            is_same = is_folder and (not Path(theirs).exists() or Path(theirs).resolve() == Path(ours).resolve())
            keys = _TEACHERS_DATA_KEYS if is_same else set()
        taken = {key: value for key, value in data.items() if key in keys}
        return {"data": taken} if taken else {}

    @cached_property
    def _teacher_facts(self) -> ClassificationFacts | None:
        saved = _teacher_description(self.config)
        return ClassificationFacts.model_validate(saved.facts) if saved else None

    @cached_property
    def _head(self) -> StartingHead:
        """The starting weights' head, unless one of our checkpoints names its classes."""
        if (weights := self.initial_weights) is None:
            return StartingHead.published(self.architecture, str(self.config.model.name))
        if self.config.init_exclude:
            return StartingHead(str(weights.path))
        return StartingHead.in_file(weights, self.architecture)

    @property
    def _replaces_head(self) -> bool:
        """Whether this is a fine-tuning recipe, which takes a file's body where its head does not fit the data."""
        return self.for_training and (self.config.head.probe or self.config.head.fit) and not self.config.init_exclude

    @property
    def _initial_classes(self) -> list[str] | None:
        """Weights of one of our runs keep their classes for as long as they keep their head."""
        facts = self.origin_facts
        if not facts or self.config.init_exclude:
            return None
        if (tags := facts.get("multi_label", False)) != self.config.data.multi_label:
            if self._replaces_head:
                return None
            raise RecipeError(
                f"The head in init_from was trained with data.multi_label={str(tags).lower()}. Set the same, or name "
                "the head in init_exclude, as in [fc], to train a new one."
            )
        return None if facts.get("numbered") else facts["classes"]

    @property
    def _origin(self) -> ClassificationFacts | None:
        return ClassificationFacts.model_validate(self.origin_facts) if self.origin_facts else None

    def initial_network(self, spec: InputSpec, facts: ClassificationFacts) -> nn.Module:
        """It keeps the starting weights' head where that fits the data's classes."""
        if (weights := self.initial_weights) is None:
            return super().initial_network(spec, facts)
        network = self._network_for(weights, spec, facts)
        if new := self._head_to_replace(network, weights, spec, facts):
            say(
                f"Head     {format_truncated(new)} is new, "
                f"since {weights.path.name} has no head for the data's classes."
            )
            load_weights(network, weights, new)
        else:
            self.load_initial_weights(network, weights)
        self._has_new_head = bool(new or self.config.init_exclude)
        return network

    def _network_for(self, weights: Weights, spec: InputSpec, facts: ClassificationFacts) -> nn.Module:
        return self.network(spec, facts, pretrained=False)

    def _head_to_replace(
        self, network: nn.Module, weights: Weights, spec: InputSpec, facts: ClassificationFacts
    ) -> list[str]:
        """The layers of the head, if a fine-tuning recipe cannot use the file's."""
        old = self._initial_classes
        if not self._replaces_head or (old and facts.classes[: len(old)] == old):
            return []
        given, wanted = under_network_keys(network, weights), network.state_dict()
        unfit = {key for key in wanted if key not in given or given[key].shape != wanted[key].shape}
        has_names = bool(self._origin and not self._origin.numbered) or self._head.is_named
        has_other_names = has_names and list(self._head.names) != facts.classes
        if not (unfit or has_other_names):
            return []
        head = self.architecture.head_keys(network, len(facts.classes), spec)
        return layers_of(head) if has_other_names or unfit.intersection(head) else []

    def load_initial_weights(self, network: nn.Module, weights: Weights) -> None:
        """Classes that the data adds to those of one of our runs get new rows after the old ones."""
        if old := len(self._initial_classes or ()):
            weights = with_new_rows(weights, network, old)
        super().load_initial_weights(network, weights)
        self._loaded = None if self.config.init_exclude else self._origin

    @property
    def starts_trained(self) -> bool:
        """A fitted head is the result, and not a start."""
        return super().starts_trained and not self.config.head.fit

    def notes(self, data: ClassificationDataModule) -> list[str]:
        is_chosen = self.config.data.resize or data.spec.resize != "center" or data.classes == list(synsets())
        if is_chosen or not data.train_set or (share := data.train_set.discarded_share()) < _MUCH_CROPPED:
            return []
        return [
            f"The centre crop discards {share:.0%} of each image, on average. If what matters can lie near an edge, "
            "set data.resize=squash or data.resize=pad."
        ]

    def doubts(self, scores: Mapping[str, Any], facts: ClassificationFacts) -> list[str]:
        score = next((value for name, value in scores.items() if name.endswith("/balanced_accuracy")), None)
        chance = 1 / len(facts.classes)
        if score is None or chance == 1 or score > min(2 * chance, chance + 0.05):
            return []
        return [
            f"A balanced accuracy of {score:.3f} is near chance, which is {chance:.3f}. Look at the labels with "
            "`check`, then try a lower optimizer.lr, a longer run or recipe=finetune_frozen."
        ]

    @classmethod
    def sets_to_pack(cls, root: Path, skip_missing: bool, keys: Any = None) -> dict[str, SampleTable]:
        from lightning_recipes.classification.layouts.walker import ClassWalker
        from lightning_recipes.data.splits.reader import read_for_pack

        return read_for_pack(ClassWalker, root, skip_missing, keys)

    def input_spec(self, saved: InputSpec | None) -> InputSpec:
        named = None if saved else spec_of_file(self.config.init_from, self.architecture)
        self._saved_spec = saved
        return spec_for(self.config.data, saved or named or self.architecture.spec())

    def data(
        self, spec: InputSpec, splits: Collection[str], saved: ClassificationFacts | None
    ) -> ClassificationDataModule:
        from lightning_recipes.classification.samples import UnknownClasses

        if saved:
            self._check_kind(saved)
        if self.for_training and self.config.data.unlabelled_root and not self.config.teacher:
            raise RecipeError(NO_TEACHER)
        if classes := (None if saved.numbered else saved.classes) if saved else self._initial_classes:
            try:
                return self._data(spec, splits, saved, classes=classes)
            except UnknownClasses as error:
                if saved:
                    raise
                if not self._replaces_head:
                    raise RecipeError(f"{error} To train a new head, name it in init_exclude, as in [fc].") from None
                return self._data(spec, splits, saved)
        head = StartingHead.of_size("the checkpoint", len(saved.classes)) if saved else self._head
        data = self._data(spec, splits, saved, imagenet_head=head.is_imagenet)
        # A tag that the data does not label would be trained as absent.
        if (taught := self._teacher_facts) and set(data.classes) < set(taught.classes) and not taught.multi_label:
            data.use_classes(taught.classes)
        if self._match_by_name(head, data):
            say(f"Head     The outputs of {head.source} match the classes by name.")
        elif head.is_named and not self.for_training:
            raise head.unknown(data.classes)
        elif not head.is_named and (saved or self.config.init_from or not self.for_training):
            self._match_by_position(head, data, spec)
        return data

    def _data(
        self, spec: InputSpec, splits: Collection[str], saved: ClassificationFacts | None, **head: Any
    ) -> ClassificationDataModule:
        from lightning_recipes.classification.data import ClassificationDataModule

        keys, origin, taught = self.config.data.model_dump(), None, self._teacher_facts
        if not saved and "train" in splits:
            # What a teacher was trained on is known in full only up to some size.
            origin = self._origin or (taught if taught and not taught.split.trained.sampled else None)
        data = ClassificationDataModule(
            **(keys if self.for_training else keys | {"unlabelled_root": None}),
            spec=spec,
            augment=self.config.augment,
            origin=origin,
            splits=splits,
            saved_split=self.saved_split(splits, saved),
            test_as_val=self.config.checkpointing.best == "last",
            seed=self.config.seed,
            **head,
        )
        scored: list[Any] = data.scored_sets["val"]
        if taught and not saved:
            for samples in scored:
                taught.split.trained.warn_of(samples.name, samples.files, "teacher")
        return data

    def _match_by_name(self, head: StartingHead, data: ClassificationDataModule) -> bool:
        """A head scores any of its classes. It is trained further only on all of them."""
        from lightning_recipes.classification.samples import UnknownClasses

        if not head.names or (self.for_training and sorted(head.names) != sorted(data.classes)):
            return False
        try:
            data.use_classes(head.names)
        except UnknownClasses:
            return False
        return True

    def _match_by_position(self, head: StartingHead, data: ClassificationDataModule, spec: InputSpec) -> None:
        """Outputs with no names follow the data's own list of classes, or else the order of its training set."""
        whole = data
        if data.train_set is None and head.sizes and len(data.stated_classes) not in head.sizes:
            with suppress(RecipeError):  # The set that is scored may lack some classes.
                whole = self._data(spec, ["train"], None)
        fits_list = len(whole.stated_classes) in head.sizes and not self.config.data.multi_label
        data.use_classes(whole.stated_classes if fits_list else whole.classes)
        if len(data.classes) in head.sizes:
            order = "the order that the data states" if whole.stated_classes else "the order of their names or numbers"
            say(
                f"Head     The outputs of {head.source} are taken for the classes in {order}: "
                f"{format_truncated(data.classes)}."
            )

    def _check_kind(self, facts: ClassificationFacts) -> None:
        if facts.multi_label != self.config.data.multi_label:
            raise RecipeError(f"data.multi_label cannot change: the run has {str(facts.multi_label).lower()}.")

    def inventory(self, spec: InputSpec) -> Inventory:
        from lightning_recipes.classification.data import take_inventory

        config = self.config
        return take_inventory(config.data, config.trainer.validates, test_as_val=config.checkpointing.best == "last")

    def facts_without_data(self) -> ClassificationFacts:
        return self._classes_without_data().model_copy(update={"multi_label": self.config.data.multi_label})

    def _classes_without_data(self) -> ClassificationFacts:
        if classes := self._initial_classes:
            return ClassificationFacts(classes=classes)
        head = self._head
        if head.names and (head.is_named or head.is_imagenet or not self.config.data.root):
            return ClassificationFacts(classes=list(head.names))
        if self.config.data.root:
            return self.data(self.initial_spec(), ["train"], None).facts
        if self.origin_facts and not self.config.init_exclude:
            return ClassificationFacts.model_validate(self.origin_facts)
        if count := self.config.data.num_classes or (not self.config.init_from and self.architecture.weights_classes):
            return ClassificationFacts(classes=[str(position) for position in range(count)])
        if self.config.model.pretrained and not self.config.init_from:
            raise RecipeError(f"{head.source} has no head, and so no classes. Fine-tune it: recipe=finetune_frozen.")
        raise RecipeError(
            "No weights with class names were given. Use checkpoint=RUN or model.pretrained=true; with "
            "init_from=FILE, add data.root=DIR or data.num_classes=N."
        )

    def check_scorable(self, facts: ClassificationFacts) -> None:
        if self._has_new_head:
            raise self._head.unknown(facts.classes)
        if not self._initial_classes and (tags := self._head.multi_label) not in (None, self.config.data.multi_label):
            raise RecipeError(f"The head of {self._head.source} needs data.multi_label={str(tags).lower()}.")

    def network(self, spec: InputSpec, facts: ClassificationFacts, *, pretrained: bool) -> nn.Module:
        keep_head = False
        if pretrained and self.architecture.tag:
            keep_head = self._keeps_published_head(facts)
            self._has_new_head = not keep_head
        network = self.architecture.build(len(facts.classes), spec, pretrained=pretrained, keep_head=keep_head)
        if self.config.model.target or "num_classes" in self.config.model.args:
            choose_memory_format(network, spec)
            shapes = [list(logits.shape[1:]) for logits in all_logits(output_of(network, spec))]
            if any(shape != [len(facts.classes)] for shape in shapes):
                raise RecipeError(
                    f"The network must return {len(facts.classes)} logits per image, and so must any auxiliary "
                    f"output. It returns shapes {shapes}. Check model._target_ and model.args."
                )
        return network

    def _keeps_published_head(self, facts: ClassificationFacts) -> bool:
        head = self._head
        by_position = not (self.for_training or head.is_named) and len(facts.classes) in head.sizes
        return list(head.names) == facts.classes or by_position

    def module(
        self, network: nn.Module, spec: InputSpec, facts: ClassificationFacts, *, training: bool
    ) -> ClassificationModule:
        from lightning_recipes.classification.frozen import FrozenModule
        from lightning_recipes.classification.module import ClassificationModule

        tricks = self.training_arguments(spec, facts) if training else {}
        # Passed only where it is set, since a user's subclass may not take it.
        tricks |= {"multi_label": True} if self.config.data.multi_label else {}
        kind = self.module_class(FrozenModule if self.config.head.fit else ClassificationModule)
        module = kind(network, spec=spec, classes=facts.classes, **self.module_arguments(), **tricks)
        module.network_config = self.config.model
        if self._loaded and not self._loaded.numbered and len(self._loaded.classes) < len(facts.classes):
            module.trained_rows = len(self._loaded.classes)
        module.calibration = None if training else self.facts_of_weights(facts).calibration
        module.teacher_summary = facts.teacher
        return module

    def module_arguments(self) -> dict[str, Any]:
        scoring = {"scoring": self.config.scoring} if self.config.scoring.has_views else {}
        return scoring | super().module_arguments()

    def facts_of_weights(self, facts: ClassificationFacts) -> ClassificationFacts:
        """The facts with the calibration and references of the weights, also where `init_from` names those."""
        return self._loaded if self._loaded and self._loaded.classes == facts.classes else facts

    def training_arguments(self, spec: InputSpec, facts: ClassificationFacts) -> dict[str, Any]:
        """The module's arguments that scoring has no use for."""
        from lightning_recipes.classification.teacher import build_teacher

        config = self.config
        trained = bool(config.init_from or config.model.pretrained)
        added = self._loaded and not self._loaded.numbered and len(facts.classes) > len(self._loaded.classes)
        return {
            "loss": config.loss,
            "augment": config.augment,
            "head": config.head if config.head.fit or self._has_new_head or added else None,
            "freeze_batchnorm": config.freeze_batchnorm and trained,
            "ema": config.ema,
            "teacher": config.teacher and build_teacher(config.teacher, facts.classes, spec, config.data.multi_label),
            # Where the held-out set is a benchmark, it must not choose between raw and averaged weights either.
            "monitor": config.monitor if config.checkpointing.best == "monitor" else None,
        } | ({} if config.confidence.calibrate else {"calibrate": False})

    def lacks_final_facts(self, facts: ClassificationFacts) -> bool:
        lacks_references = bool(self.config.confidence.references) and facts.references is None
        return lacks_references or self._lacks_teacher(facts)

    def _lacks_teacher(self, facts: ClassificationFacts) -> bool:
        return bool(self.config.teacher and self.config.trainer.validates) and facts.teacher is None

    def final_facts(
        self, module: ClassificationModule, data: ClassificationDataModule, facts: ClassificationFacts
    ) -> ClassificationFacts:
        from lightning_recipes.classification.calibration import collect_references
        from lightning_recipes.classification.distillation import summarize_teacher
        from lightning_recipes.classification.teacher import build_teacher

        config, facts = self.config, facts.model_copy()
        if config.confidence.references and facts.references is None:
            may_select = config.checkpointing.best == "monitor" and not facts.split.test_as_val
            facts.references = collect_references(module, data, config.confidence.references, may_select)
        if config.teacher and self._lacks_teacher(facts):
            teacher = build_teacher(config.teacher, facts.classes, module.spec, facts.multi_label)
            facts.teacher = summarize_teacher(teacher, module, data, config.trainer.limit_val_batches)
            say(f"The teacher's val/{module.main_score} is {facts.teacher.scores[module.main_score]:.4f}.")
        return facts

    def pictures(self, module: ClassificationModule, data: ClassificationDataModule) -> list[Picture]:
        from lightning_recipes.classification.pictures import pictures

        return pictures(module, data)

    def predictor(self, network: nn.Module, spec: InputSpec, facts: ClassificationFacts) -> Classifier:
        return self.with_facts(Classifier(network, spec, facts.classes), facts)

    def with_facts(self, classifier: Classifier, facts: ClassificationFacts) -> Classifier:
        """The classifier with what it must know beside its network and classes."""
        self._check_kind(facts)
        fitted = self.facts_of_weights(facts)
        classifier.multi_label, classifier.scoring = facts.multi_label, self.config.scoring
        classifier.calibration = fitted.calibration
        if (fitted.calibration or fitted.references) and self._saved_spec not in (None, classifier.spec):
            warn(
                "The images are prepared otherwise than in the run's validation, so the probabilities and the limits "
                "of min_precision, min_recall and false_reject may not hold."
            )
        classifier.references = None if self.config.confidence.references == 0 else fitted.references
        return classifier


def is_classifier(description: Description) -> bool:
    return description.config.get("task") in ("classification", "int8")


def _teacher_description(config: ClassificationConfig) -> Description | None:
    """Describes `teacher.checkpoint`, if that is a classifier of ours."""
    for path in config.borrowed_checkpoints():
        if is_classifier(saved := read_checkpoint(Path(path), verify=False).description):
            return saved
    return None


TASK = Classification
