"""The interface that a task offers to the engine and the shared commands."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from torch import nn

from lightning_recipes.base.errors import RecipeError, nearest
from lightning_recipes.base.targets import argument_names, import_target, with_objects
from lightning_recipes.core.facts import Facts, Inventory
from lightning_recipes.core.predictor import Predictor
from lightning_recipes.data.listing import FileList
from lightning_recipes.data.splits.saved import SavedSplit
from lightning_recipes.networks.checkpoints import Checkpoint
from lightning_recipes.networks.weights import Weights, load_weights, read_weights, renamed
from lightning_recipes.schema.recipe import PredictOptions, RecipeConfig
from lightning_recipes.schema.spec import InputSpec

# What only training needs is imported where it is used, so that `predict` starts without Lightning.
if TYPE_CHECKING:
    from lightning_recipes.core.data import TaskDataModule
    from lightning_recipes.core.module import TaskModule
    from lightning_recipes.core.pictures import Picture
    from lightning_recipes.data.table import SampleTable

C = TypeVar("C", bound=RecipeConfig)
F = TypeVar("F", bound=Facts)
M = TypeVar("M", bound="TaskModule")

_SOME_CLASSES = 100


class Task(ABC, Generic[C, F]):
    """Builds a run's parts in order: input spec, data, network, then a module or a predictor."""

    config_type: ClassVar[type[RecipeConfig]]
    facts_type: ClassVar[type[Facts]] = Facts
    predict_options_type: ClassVar[type[PredictOptions]] = PredictOptions
    directions: ClassVar[dict[str, Literal["min", "max"]]]
    """Each metric that can be monitored, and which way is better."""
    later_scores: ClassVar[Collection[str]] = ()
    """Those of them that a later release added. A metric to which a user had given such a name keeps it."""
    for_training = True
    """It is false where a model is opened to be scored or used, so that no part of it may start afresh."""
    open_start: Callable[[], Predictor | None] | None = None
    """While `pictures` are drawn, it opens the weights that the run started from."""

    def __init__(self, config: C) -> None:
        self.config = config.model_copy(deep=True)
        """The task's own copy, in which it may pin what the recipe left open, such as a weights tag."""
        if taken := config.metrics.keys() & self.later_scores:
            vars(self)["directions"] = {name: way for name, way in self.directions.items() if name not in taken}

    @classmethod
    def read_model_file(cls, path: Path) -> Checkpoint | None:
        """Opens a model that the task keeps in a format of its own. None means that this file is not one."""
        return None

    @classmethod
    def inherited(cls, config: Any) -> dict[str, Any]:
        """Returns keys that a new run takes from its `init_from` or its teacher. The recipe and overrides win."""
        return {}

    @classmethod
    def sets_to_pack(cls, root: Path, skip_missing: bool) -> dict[str, SampleTable]:
        """Returns every labelled set for `pack`, by the name that its database gets. A task without packs has none."""
        return {}

    @classmethod
    def recognises(cls, root: Path) -> bool:
        """Returns whether the layout can only be this task's, so that `pack` asks no other."""
        return False

    @classmethod
    def images_listed_in(cls, path: Path) -> FileList | None:
        """Returns the images that `predict`'s `input` lists, where it is a label file and the task takes one."""
        return None

    @abstractmethod
    def input_spec(self, saved: InputSpec | None) -> InputSpec:
        """Returns the network's spec, or the one that was saved with its weights, with the config's overrides."""

    @abstractmethod
    def data(self, spec: InputSpec, splits: Collection[str], saved: F | None) -> TaskDataModule:
        """Indexes the named splits. `saved` holds the facts of a run that is resumed or evaluated."""

    @abstractmethod
    def network(self, spec: InputSpec, facts: F, *, pretrained: bool) -> nn.Module:
        """Returns the network alone. Unless `pretrained`, nothing is downloaded: other weights are about to come."""

    @abstractmethod
    def module(self, network: nn.Module, spec: InputSpec, facts: F, *, training: bool) -> TaskModule:
        """Returns the LightningModule.

        Unless `training`, it only scores, and leaves out whatever only training needs.
        """

    @abstractmethod
    def predictor(self, network: nn.Module, spec: InputSpec, facts: F) -> Predictor: ...

    def inventory(self, spec: InputSpec) -> Inventory:
        """Returns everything that the recipe would read, for `check`. It lists the problems on which `data` raises."""
        self.data(spec, ["train", "val"], None)
        return Inventory()

    def pictures(self, module: Any, data: Any) -> list[Picture]:
        """Returns the report's pictures.

        The module has the best weights, on the CPU, and their validation's `records`.
        """
        return []

    def lacks_final_facts(self, facts: F) -> bool:
        """Returns whether a finished run should add `final_facts` to its best checkpoint, which has these."""
        return False

    def final_facts(self, module: Any, data: Any, facts: F) -> F:
        """Adds the facts that cost too much to compute for every checkpoint. The module has the best weights."""
        return facts

    def facts_without_data(self) -> F:
        """Returns the facts for prediction from a recipe, where there is neither a checkpoint nor a data set."""
        return self.facts_type.model_validate(self.origin_facts or {})  # type: ignore[return-value]

    def check_scorable(self, facts: F) -> None:
        """Refuses to score or predict from a recipe whose weights leave a part that matters random."""

    @property
    def starts_trained(self) -> bool:
        """It is true if a new run has a start that is worth scoring."""
        return bool(self.config.init_from or self.config.model.pretrained)

    def notes(self, data: Any) -> list[str]:
        """Returns remarks on how a run will see this data, which it prints as it starts."""
        return []

    def doubts(self, scores: Mapping[str, Any], facts: F) -> list[str]:
        """Returns warnings on a finished run's scores, such as that they are no better than guessing."""
        return []

    def load_initial_weights(self, network: nn.Module, weights: Weights) -> None:
        load_weights(network, weights, self.config.init_exclude)

    @cached_property
    def initial_weights(self) -> Weights | None:
        """The weights that `init_from` names."""
        if not self.config.init_from:
            return None
        return renamed(read_weights(Path(self.config.init_from)), self.config.init_rename)

    @property
    def origin_facts(self) -> dict[str, Any] | None:
        """The facts saved with `init_from`, if that is a checkpoint of this task."""
        origin = self.initial_weights and self.initial_weights.description
        return origin.facts if origin and origin.config.get("task") == self.config.task else None

    def saved_split(self, splits: Collection[str], saved: F | None) -> SavedSplit | None:
        """Returns the split to keep to: a resumed or scored run's, or that of an `init_from` that is scored."""
        if saved is None and self.origin_facts and "train" not in splits:
            return Facts.model_validate(self.origin_facts).split
        return saved.split if saved else None

    def initial_spec(self) -> InputSpec:
        """Returns the spec of a new run. Weights from one of this task's checkpoints bring their preprocessing."""
        origin = self.initial_weights and self.initial_weights.description
        return self.input_spec(origin.spec if origin and self.origin_facts is not None else None)

    def initial_network(self, spec: InputSpec, facts: F) -> nn.Module:
        """Returns the network as a new run starts it: random, pretrained or from `init_from`."""
        if self.initial_weights is None:
            for key in (key for key in ("init_exclude", "init_rename") if getattr(self.config, key)):
                raise RecipeError(f"{key} needs init_from.")
            return self.network(spec, facts, pretrained=True)
        network = self.network(spec, facts, pretrained=False)
        self.load_initial_weights(network, self.initial_weights)
        return network

    def monitor_for(self, data: Any) -> str:
        """Returns the monitor to use, where this data lacks the score that the config names.

        Its direction is the same.
        """
        return self.config.monitor

    def direction(self, monitor: str) -> str:
        """Returns `min` or `max`, whichever is better for a name of the form `val[/SET]/METRIC[_VARIANT]`."""
        metric, directions = monitor.rpartition("/")[2], self.directions | self._added_directions
        # A metric that gives a mapping has its key as one more suffix.
        name = next((name for cuts in range(3) if (name := metric.rsplit("_", cuts)[0]) in directions), None)
        if name is None or not monitor.startswith("val/"):
            known = ", ".join(f"val/{name}" for name in directions)
            raise RecipeError(f"monitor={monitor} is not a validation score of this task. It has {known}.")
        if (direction := directions[name]) is None:
            raise RecipeError(
                f"monitor={monitor}: its metric does not say which way is better. Set its `higher_is_better`."
            )
        return direction

    @cached_property
    def _added_directions(self) -> dict[str, Any]:
        """The directions of `metrics.*`.

        Building each metric once also finds a bad argument before the data is read.
        """
        from lightning_recipes.core.scoring import build_metric, direction_of

        found = {}
        for name, part in ((name, part) for name, part in self.config.metrics.items() if part):
            if name in (*self.directions, "count") or "/" in name:
                raise RecipeError(f"metrics.{name} needs another name: one with no slash, that the task does not use.")
            found[name] = direction_of(build_metric(name, part, _SOME_CLASSES))
        return found

    def module_class(self, default: type[M]) -> type[M]:
        """Returns the subclass of the task's module that `module._target_` names, or else that module itself."""

        target = self.config.module.target
        kind = import_target(target, "module._target_") if target else default
        if not (isinstance(kind, type) and issubclass(kind, default)):
            raise RecipeError(f"module._target_={target} is not a subclass of {default.__name__}.")
        for name in self.config.module.arguments.keys() - (known := argument_names(kind)):
            raise RecipeError(
                f"Unknown key module.{name}: {kind.__name__} takes no such argument.{nearest(name, known)}"
            )
        return kind

    def module_arguments(self) -> dict[str, Any]:
        """Returns the config's values for the arguments that every TaskModule takes, and for those under `module`."""
        config = self.config
        arguments = {key: getattr(config, key) for key in ("optimizer", "schedule", "seed", "score_in_fp32")}
        added = {"metrics": config.metrics} if any(config.metrics.values()) else {}
        return arguments | added | with_objects(config.module.arguments, "module")


def resolve_monitor(monitor: str, sets: list[str]) -> str:
    """Returns the monitored score's full name. With named validation sets, `val/METRIC` means the first set's."""
    name, _, metric = monitor.rpartition("/")
    if name in sets or not sets:
        return monitor
    if "/" in name:
        raise RecipeError(f"monitor={monitor} names no validation set. The sets are {', '.join(sets)}.")
    return f"{sets[0]}/{metric}"
