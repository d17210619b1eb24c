"""The keys that every recipe has. A task extends these sections with its own."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    StrictBool,
)

from lightning_recipes.schema.data import DataConfig
from lightning_recipes.schema.optimizer import OptimizerConfig, ScheduleConfig
from lightning_recipes.schema.section import PathText, Replaceable, Section
from lightning_recipes.schema.trainer import CheckpointingConfig, TrainerConfig
from lightning_recipes.schema.usage import READERS, SCORERS, UsedBy, UsedByAll

Name = Annotated[str, Field(coerce_numbers_to_str=True)]
Names = Annotated[
    list[Name],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]


class ModelConfig(Section):
    shared_keys: ClassVar[Any] = ("pretrained", "freeze")

    name: str | None = None
    """`resnet50` is torchvision's, `timm/resnet18.a1_in1k` timm's, `facebook/dinov2-small` the hub's or a folder."""
    target: str | None = Field(default=None, alias="_target_")
    """Your own class or factory, in place of `name`."""
    args: dict[str, Any] = {}
    """Arguments of the network's constructor."""
    pretrained: bool | str = False
    """`true` or a weights tag. The resolved tag is saved."""
    freeze: StrictBool | Names = False
    """Layers or patterns that training leaves as they are, such as `[conv1, layer1]`. `true` is all but the last."""
    definition: str | None = None
    """Written by the run: a copy of the structure file or the hub's config, so that a checkpoint needs neither."""

    @classmethod
    def keys_kept_on_override(cls, base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
        kept = super().keys_kept_on_override(base, layer)
        if kept is base:
            return base
        # A tag belongs to the old network, and a user's own has no published weights.
        return kept | {"pretrained": bool(kept.get("pretrained")) and not layer.get("_target_")}


class PartConfig(Section):
    """A logger, callback or metric. Any other key goes to its constructor."""

    model_config = ConfigDict(extra="allow")
    shared_keys: ClassVar = ()

    target: str = Field(alias="_target_")
    """The class."""


def _named_parts(value: Any) -> Any:
    if isinstance(value, Mapping) and "_target_" in value:
        value = [value]
    if isinstance(value, list):
        return {str(position): part for position, part in enumerate(value)}
    return {} if value is None else value


Parts = Annotated[dict[str, PartConfig | None], BeforeValidator(_named_parts)]


class ModuleConfig(Replaceable):
    shared_keys: ClassVar = ()

    target: str | None = Field(default=None, alias="_target_")
    """Your subclass of the task's LightningModule. Other keys go to its constructor."""


class RecipeConfig(Section):
    """The keys that every recipe has. A task subclasses it to add its own."""

    recipe: UsedByAll[str] = "custom"
    """The recipe's name."""
    task: UsedByAll[str] = ""
    """One of ours, or the import path of a `Task` class."""
    seed: Annotated[NonNegativeInt, UsedBy(*SCORERS)] = 0
    """Sets the initial weights, the order of the samples and their augmentation."""
    monitor: Annotated[str, UsedBy("evaluate", "export")] = "val/loss"
    """The score that picks `best.ckpt` and ranks a sweep."""
    run_dir: Annotated[PathText | None, UsedBy("check")] = None
    """Where the run is written. By default a new folder under `outputs/RECIPE/`."""
    resume: Annotated[Literal["auto"] | PathText | None, UsedBy("check")] = Field(
        default=None, union_mode="left_to_right"
    )
    """A run to continue; or `auto` with `run_dir`: start it, continue it, or do nothing if it is finished."""
    init_from: UsedByAll[PathText | None] = None
    """Start from the weights of a run, a checkpoint, a safetensors file or a state dict."""
    init_exclude: UsedByAll[Names] = []
    """Layers, keys or patterns that `init_from` leaves out, such as `[fc]`."""
    init_rename: UsedByAll[dict[Name, Name]] = {}
    """Prefixes of the keys in `init_from`, and what the network calls them, such as `{encoder: features}`."""
    compile: bool | Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = False
    """Run the network through `torch.compile`."""
    score_in_fp32: Annotated[bool, UsedBy("evaluate")] = True
    """`false` scores in the training precision, which is faster and moves scores a little."""
    report: bool = True
    """Write `report.html` when the run ends."""
    data: Annotated[DataConfig, UsedBy(*READERS)] = Field(default_factory=DataConfig)
    model: UsedByAll[ModelConfig] = Field(default_factory=ModelConfig)
    module: Annotated[ModuleConfig, UsedBy("evaluate")] = Field(default_factory=ModuleConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    trainer: Annotated[TrainerConfig, UsedBy("evaluate")] = Field(default_factory=TrainerConfig)
    checkpointing: CheckpointingConfig = Field(default_factory=CheckpointingConfig)
    logger: Parts = {}
    """Lightning loggers by name, each with a `_target_`. They run beside the CSV and TensorBoard logs."""
    callbacks: Parts = {}
    """Lightning callbacks by name, each with a `_target_`."""

    metrics: Annotated[Parts, UsedBy("evaluate")] = {}
    """torchmetrics `Metric`s by name, each with a `_target_`. They are scored as `val/NAME`."""

    resumable_keys: ClassVar[tuple[str, ...]] = ()
    """The task's own keys that a resumed run may change."""
    older_values: ClassVar[Mapping[str, Any]] = {}
    """What a run that was saved before such a key existed continues with, where the key's default would change it."""
    training_keys: ClassVar[tuple[str, ...]] = ()
    """The task's own sections that only training reads."""
    scoring_keys: ClassVar[tuple[str, ...]] = ("module", "metrics")
    """The sections that only training and scoring read."""
    inherits_over_recipe: ClassVar[bool] = False
    """Whether what the task takes from `init_from` wins over the recipe. Single overrides win either way."""

    def borrowed_checkpoints(self) -> list[str]:
        """Checkpoints from whose stored config training builds a network, which must therefore be trusted."""
        return []

    def plain(self) -> dict[str, Any]:
        """The config as data that repeats the run anywhere: without the keys that name its folder."""
        return self.model_dump(mode="json", exclude={"run_dir", "resume"})


class PredictOptions(Section):
    """A task's own keys of the `predict` command."""
