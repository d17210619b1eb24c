"""The keys of a super-resolution recipe."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lightning_recipes.schema.data import DataConfig, LowAndHigh, TableKeys, Text
from lightning_recipes.schema.optimizer import EmaConfig, ScheduleConfig
from lightning_recipes.schema.recipe import ModelConfig, Names, PredictOptions, RecipeConfig
from lightning_recipes.schema.section import Fraction, PathText, Replaceable, Section
from lightning_recipes.schema.trainer import TrainerConfig
from lightning_recipes.schema.usage import PREDICTORS, SCORERS, Needs, TrainingOnly, UsedBy, UsedByAll

DIRECTIONS: dict[str, Literal["min", "max"]] = {"psnr": "max", "ssim": "max", "perceptual": "min"}


def _in_order(bounds: list[float]) -> list[float]:
    if bounds[0] > bounds[1]:
        raise ValueError("should be [LOW,HIGH], with the lower number first")
    return bounds


_RANGE = BeforeValidator(lambda value: [value, value] if isinstance(value, int | float) else value)
_UPSCALES = UsedBy("evaluate", "export", *PREDICTORS)
_COMPARES = Needs("without loss.perceptual_weight or loss.gan_weight", lambda keys: keys.loss.compares_features)
_DISCRIMINATES = Needs("without loss.gan_weight", lambda keys: keys.loss.gan_weight)
_PAIR = Field(min_length=2, max_length=2)
Blur = Annotated[list[Annotated[float, Field(ge=0, le=20)]], _PAIR, _RANGE, AfterValidator(_in_order)]
Noise = Annotated[list[Annotated[float, Field(ge=0, le=255)]], _PAIR, _RANGE, AfterValidator(_in_order)]
Quality = Annotated[list[Annotated[int, Field(ge=1, le=100)]], _PAIR, _RANGE, AfterValidator(_in_order)]
Filters = Annotated[
    list[Literal["bicubic", "bilinear", "box", "lanczos"]],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class SuperResolutionDataConfig(TableKeys, DataConfig):
    batch_size: PositiveInt = 16
    """Patches per optimizer step, over all devices, nodes and accumulation."""
    scale: UsedByAll[Annotated[int, Field(ge=1, le=16)]] = 2
    """How many times larger each side of the output is. 1 restores an image at its own size."""
    patch_size: Annotated[PositiveInt, UsedBy("check")] = 48
    """The side of a low-resolution training patch."""
    channels: UsedByAll[Literal[1, 3]] = 3
    """1 trains a network for grey images, and makes colour ones grey."""
    pixel_range: UsedByAll[LowAndHigh | None] = None
    """The stored values that mean black and white, such as `[0, 1023]`. By default those of each file's type."""
    pair_names: Annotated[list[Text], Field(min_length=2, max_length=2)] | Literal[False] | None = None
    """Two words, as in `[NOISY,GT]`. An input's path is its clean image's, with the first for the second."""
    preview_root: TrainingOnly[PathText | None] = None
    """A folder of poor photos with no truth. The report shows some of them, enlarged by the run."""
    skip_small: bool = False
    """Leave out images that are too small for a patch or a score, where they would stop the run."""


class AugmentConfig(Section):
    flip: Fraction = 0.5
    """The chance of mirroring left to right."""
    quarter_turns: bool = True
    """Turn each patch by a random multiple of 90°."""
    grey: Fraction = 0.0
    """The chance of turning a colour patch grey, so that the network learns black-and-white photos too."""
    shrunk_copies: list[Annotated[float, Field(gt=0, lt=1)]] = []
    """Patches also come from copies of each image at these shares of its size, such as `[0.8,0.6]`."""


class DegradeConfig(Section):
    """How inputs are made where the data has none. A range is `[LOW,HIGH]`, drawn from evenly, or one number."""

    blur: Blur | None = None
    """The range of a Gaussian blur's σ, in pixels of the sharp image."""
    filters: Filters = ["bicubic"]
    """The resize filters to draw from."""
    noise: Noise | None = None
    """The range of the Gaussian noise's σ, in 8-bit grey levels."""
    grey_noise: Annotated[Fraction, Needs("without degrade.noise", lambda keys: keys.noise)] = 0.4
    """The chance that the noise is the same in all channels."""
    jpeg: Quality | None = None
    """The range of the JPEG quality."""
    second_round: Fraction = 0.0
    """The chance of going through all the steps twice, as a photo does that is edited and saved again."""
    skip: TrainingOnly[Fraction] = 0.0
    """The chance that training leaves out the blur, the noise or the JPEG, drawn for each."""
    clean: Fraction = 0.0
    """The share of training inputs that are only shrunk by bicubic. 1 turns all degradation off, in scoring too."""

    def is_active(self, scale: int) -> bool:
        """Whether any input differs from a clean one."""
        filtered = scale > 1 and self.filters != ["bicubic"]
        return self.clean < 1 and (
            filtered or any(bounds and bounds[1] for bounds in (self.blur, self.noise, self.jpeg))
        )


class LossConfig(Replaceable):
    shared_keys: ClassVar = ("perceptual_weight", "gan_weight")

    target: str | None = Field(default=None, alias="_target_")
    """Your own loss of (outputs, targets) in [0, 1], in place of L1. Other keys go to its constructor."""
    perceptual_weight: Annotated[NonNegativeFloat, UsedBy("evaluate")] = 0.0
    """The weight of the distance in the features of the network under `perceptual`. It adds the score `perceptual`."""
    gan_weight: Annotated[NonNegativeFloat, UsedBy("evaluate")] = 0.0
    """The weight of the adversarial loss, which invents detail. It adds that score too."""

    @property
    def compares_features(self) -> bool:
        """Whether the perceptual network is needed, for the loss or for the score."""
        return bool(self.perceptual_weight or self.gan_weight)


class PerceptualConfig(ModelConfig):
    shared_keys: ClassVar[Any] = ("pretrained",)

    name: str | None = "timm/vgg16.tv_in1k"
    """Any classifier that `model.name` can name. `vgg19` is compared at Real-ESRGAN's layers."""
    pretrained: bool | str = True
    """The tag of its published weights, or `true` for its default."""
    init_from: PathText | None = None
    """A file with its weights, in place of published ones."""
    layers: Names = []
    """The layers that are compared. By default a VGG's usual ones, the last at each resolution, or four blocks."""
    weights: list[NonNegativeFloat] = []
    """What each of those layers' mean absolute difference is multiplied by. By default it is divided by their size."""

    @model_validator(mode="after")
    def _weights_have_layers(self) -> "PerceptualConfig":
        if self.weights and len(self.weights) != len(self.layers):
            raise ValueError("perceptual.weights needs one number for each of perceptual.layers.")
        return self


class DiscriminatorConfig(Section):
    width: PositiveInt = 64
    """The channels of its first layer."""
    lr_scale: PositiveFloat = 1.0
    """Its learning rate, as a multiple of the upscaler's."""


class ScoringConfig(Section):
    color: Annotated[Literal["y", "rgb"], UsedBy("evaluate", "export")] = "y"
    """What is compared: BT.601's luma, or all three channels. A one-channel network is scored on its own plane."""
    border: Annotated[NonNegativeInt | None, UsedBy("evaluate", "export", "check")] = None
    """Output pixels left out at each edge. By default as many as the scale."""
    bits: Annotated[Literal[8, 16], UsedBy("evaluate", "export")] = 8
    """The depth that both images are rounded to. The papers use 8."""


class UpscaleConfig(Section):
    """How a whole image goes through the network, in scoring and prediction alike."""

    self_ensemble: bool = False
    """Average the outputs for all eight flips and turns of the input."""
    tile: NonNegativeInt | Literal["auto"] = "auto"
    """The longest side of a tile, in input pixels and without its overlap. 0 takes each image whole."""
    overlap: NonNegativeInt | None = None
    """Input pixels of context around a tile. By default the network's reach, or 32 where it has no limit."""


class SuperResolutionScheduleConfig(ScheduleConfig):
    shared_keys: ClassVar[Any] = (*ScheduleConfig.shared_keys, "tail_only_steps")

    tail_only_steps: NonNegativeInt = 0
    """The first steps of a warm start, in which only the network's `tail` is trained."""


class SuperResolutionTrainerConfig(TrainerConfig):
    check_val_every_n_epoch: PositiveInt | None = None
    """`null`, so that `val_check_interval` counts steps from the start of the run."""


class SuperResolutionConfig(RecipeConfig):
    monitor: str = "val/psnr"
    """The score that picks `best.ckpt` and ranks a sweep."""
    data: SuperResolutionDataConfig = Field(default_factory=SuperResolutionDataConfig)
    augment: AugmentConfig = Field(default_factory=AugmentConfig)
    degrade: Annotated[DegradeConfig, UsedBy(*SCORERS)] = Field(default_factory=DegradeConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    perceptual: Annotated[PerceptualConfig, UsedBy("evaluate"), _COMPARES] = Field(default_factory=PerceptualConfig)
    discriminator: Annotated[DiscriminatorConfig, _DISCRIMINATES] = Field(default_factory=DiscriminatorConfig)
    ema: EmaConfig = Field(default_factory=EmaConfig)
    scoring: Annotated[ScoringConfig, _UPSCALES] = Field(default_factory=ScoringConfig)
    upscale: Annotated[UpscaleConfig, _UPSCALES] = Field(default_factory=UpscaleConfig)
    schedule: SuperResolutionScheduleConfig = Field(default_factory=SuperResolutionScheduleConfig)
    trainer: SuperResolutionTrainerConfig = Field(default_factory=SuperResolutionTrainerConfig)

    inherits_over_recipe: ClassVar[bool] = True
    resumable_keys: ClassVar = ("data.preview_root", "perceptual.init_from")
    scoring_keys: ClassVar = (*RecipeConfig.scoring_keys, "loss", "perceptual")


class UpscalerOptions(PredictOptions):
    scale: Annotated[float, Field(gt=0, le=64, strict=True)] | None = None
    """Resize each output to this many times its input, such as 2 with a ×4 network."""


CONFIG = SuperResolutionConfig
