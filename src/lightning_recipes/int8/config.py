"""The keys of an int8 recipe."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from lightning_recipes.classification.config import ClassificationConfig, EmaConfig, HeadConfig
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.section import Duration, Fraction, Section


def unsupported_setting(ema: EmaConfig, head: HeadConfig) -> str | None:
    """Returns why these settings of classification cannot work here, if they cannot."""
    if ema.decay:
        return "ema.decay cannot be used with int8: an average of the weights has no scales or ranges. Set it to null."
    if head.probe:
        return "head.probe cannot be used with int8. Fine-tune in float first, and give that run as init_from."
    return None


class QuantConfig(Section):
    mode: Literal["qat", "wot", "admm"] = "qat"
    """`qat` trains in int8. `wot` and `admm` also meet the constraint: by clamping, or by a penalty."""
    per_channel: bool = False
    """A weight scale for each output channel, in place of one for the tensor."""
    range_momentum: Annotated[float, Field(ge=0, le=1)] = 0.999
    """The share of an activation's range that each step keeps; the rest comes from the batch."""
    float_phase: Duration = 0
    """The span at the start of the run that trains in float."""
    target: Fraction | Literal["start"] | None = "start"
    """The top-1 at which `wot` stops. `start` is the starting network's int8 score; `null` never stops early."""
    beta: NonNegativeFloat = 0.0015
    """The β in ADMM's penalty β/2·‖W − Z + U‖². A short run needs a far larger one."""
    updates_per_epoch: PositiveInt = 5
    """The number of times in an epoch that ADMM updates Z and U."""

    @model_validator(mode="after")
    def _target_has_a_use(self) -> "QuantConfig":
        if isinstance(self.target, float) and self.mode != "wot":
            raise ValueError(f"quant.target needs quant.mode=wot, not {self.mode}.")
        return self


class Int8Config(ClassificationConfig):
    model: ModelConfig = Field(default_factory=lambda: ModelConfig(name="resnet18", pretrained=True))
    """The default is the network of the run that `init_from` names, or else torchvision's pretrained ResNet-18."""
    quant: QuantConfig = Field(default_factory=QuantConfig)

    @model_validator(mode="after")
    def _settings_can_work(self) -> "Int8Config":
        if reason := unsupported_setting(self.ema, self.head):
            raise ValueError(reason)
        if self.data.multi_label:
            raise ValueError("Int8 training needs one label an image. For tags, use `export precision=int8`.")
        return self


CONFIG = Int8Config
