"""The keys of the optimizer and of the learning-rate schedule."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lightning_recipes.schema.section import Duration, Replaceable, Section
from lightning_recipes.schema.usage import Needs, UsedBy

_AVERAGES = Needs("without ema.decay", lambda keys: keys.decay)


def _for_schedules(*names: str) -> Needs:
    return Needs(f"without schedule.name={' or '.join(names)}", lambda keys: keys.target or keys.name in names)


class GroupConfig(Section):
    """Any other key, such as `momentum`, replaces the optimizer's for these layers."""

    model_config = ConfigDict(extra="allow")

    layers: Annotated[list[str], Field(min_length=1)]
    """The network's layers or parameters, by name or pattern, as in `[fc,*.bias]`."""
    lr_scale: NonNegativeFloat = 1.0
    """Their rate, as a multiple of the schedule's."""
    weight_decay: NonNegativeFloat | None = None
    """Their weight decay, in place of the optimizer's."""
    schedule_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """They go through the whole schedule in this share of the run."""


class OptimizerConfig(Section):
    """Any other key, such as `momentum`, `nesterov` or `betas`, goes to the optimizer's constructor."""

    model_config = ConfigDict(extra="allow")
    shared_keys: ClassVar = (
        "lr",
        "weight_decay",
        "decay_norm_and_bias",
        "loss_scale",
        "max_skipped_steps",
        "layer_decay",
        "transformer_lr",
    )

    name: Annotated[Literal["sgd", "adam", "adamw", "lamb", "muon", "normalized_muon"] | None, UsedBy("check")] = "sgd"
    """`sgd` has momentum 0.9 unless `momentum` is given."""
    target: Annotated[str | None, UsedBy("check")] = Field(default=None, alias="_target_")
    """Any optimizer class, in place of `name`."""
    lr: NonNegativeFloat = 0.1
    """The peak learning rate. It is never rescaled for the batch size or the device count."""
    transformer_lr: PositiveFloat | None = None
    """The peak rate in place of `lr` where the network is a transformer. Setting `lr` drops it."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each block of the network gets this share of the rate of the block above it."""
    groups: dict[str, GroupConfig | None] = {}
    """Layers with settings of their own, as in `optimizer.groups.head={layers:[fc],lr_scale:10}`."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay, as the chosen optimizer defines it."""
    decay_norm_and_bias: bool = True
    """`false` spares biases, normalisation layers and a timm network's `no_weight_decay()` the weight decay."""
    loss_scale: Literal["dynamic"] | PositiveFloat = "dynamic"
    """Under fp16: `dynamic`, or a fixed scale."""
    max_skipped_steps: PositiveInt = 20
    """A step with a non-finite loss or gradient is skipped. This many in a row stop the run."""

    def named_groups(self) -> dict[str, GroupConfig]:
        """Returns the groups in order of name, so that a saved optimizer fits however its config was written."""
        return {name: group for name, group in sorted(self.groups.items()) if group}

    @classmethod
    def keys_kept_on_override(cls, base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
        kept = super().keys_kept_on_override(base, layer)
        return kept | {"transformer_lr": None} if "lr" in layer and kept.get("transformer_lr") else kept


class ScheduleConfig(Replaceable):
    """Warm-up and milestones count epochs, or steps under `trainer.max_steps`, and scale with the run's length."""

    shared_keys: ClassVar = ("warmup", "warmup_lr")

    name: Literal["constant", "step", "polynomial", "cosine", "deit"] | None = "constant"
    """How the rate falls after the warm-up. `deit` is a cosine over the whole run, one epoch late, as in DeiT."""
    target: str | None = Field(default=None, alias="_target_")
    """Any torch scheduler, in place of `name`. Other keys go to its constructor."""
    interval: Literal["step", "epoch"] | None = None
    """How often the rate changes. By default each step, but each epoch for a `_target_` under `trainer.max_epochs`."""
    warmup: Duration = 0
    """The span of a linear rise from `warmup_lr` to `optimizer.lr`."""
    warmup_lr: Annotated[NonNegativeFloat, Needs("without schedule.warmup", lambda keys: keys.warmup)] = 0.0
    """The rate of the first step of a warm-up."""
    milestones: list[Duration] = []
    """`step`: the points at which the rate is multiplied by `factor`."""
    period: Duration | None = None
    """`step`: the span between such points, in place of `milestones`. With neither, a third of the run."""
    factor: Annotated[PositiveFloat, _for_schedules("step")] = 0.1
    """`step`: the multiplier."""
    power: Annotated[PositiveFloat, _for_schedules("polynomial")] = 2.0
    """`polynomial`: the exponent."""
    final_lr: Annotated[NonNegativeFloat, _for_schedules("cosine", "polynomial", "deit")] = 0.0
    """`polynomial`, `cosine` and `deit`: the rate at the end."""

    @classmethod
    def keys_kept_on_override(cls, base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
        replaced = layer.get("milestones") or layer.get("period")
        kept = super().keys_kept_on_override(base, layer)
        if kept is not base and layer.get("_target_"):
            kept = {key: value for key, value in kept.items() if key not in ("warmup", "warmup_lr")}
        return kept | ({"milestones": [], "period": None} if replaced else {})

    @model_validator(mode="after")
    def _steps_are_given(self) -> "ScheduleConfig":
        if self.target:
            if self.warmup:
                raise ValueError("schedule.warmup is for our own schedules, and schedule._target_ sets every rate.")
            return self
        if self.interval == "epoch" and self.warmup and not self.warmup_lr:
            raise ValueError("schedule.interval=epoch needs schedule.warmup_lr, or the first epoch has a rate of 0.")
        if self.milestones and self.period:
            raise ValueError("Give either schedule.milestones or schedule.period, not both.")
        if self.name != "step" and (self.milestones or self.period):
            raise ValueError(f"schedule.milestones and .period need schedule.name=step, not {self.name}.")
        return self


class EmaConfig(Section):
    decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Turns the moving average of the weights on: the share of it that each update keeps, such as 0.999."""
    warmup: Annotated[bool, _AVERAGES] = True
    """Keep at most 1 - n^(-2/3) at update n, so that the early weights are soon forgotten."""
    every: Annotated[PositiveInt, _AVERAGES] = 1
    """Steps between updates."""
