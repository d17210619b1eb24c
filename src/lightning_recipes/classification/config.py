"""The keys of a classification recipe."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lightning_recipes.schema.data import DataConfig, ImageSize, LowAndHigh, RawOrder, TagKeys, Text
from lightning_recipes.schema.optimizer import EmaConfig
from lightning_recipes.schema.recipe import ModelConfig, Parts, PredictOptions, RecipeConfig
from lightning_recipes.schema.section import IS_LITERAL, Duration, Fraction, PathText, Replaceable, Section
from lightning_recipes.schema.spec import ChannelMeans, ChannelStds, Interpolation, Resize
from lightning_recipes.schema.usage import PREDICTORS, SCORERS, Needs, TrainingOnly, UsedBy, UsedByAll

DIRECTIONS: dict[str, Literal["min", "max"]] = {"top1": "max", "top5": "max", "balanced_accuracy": "max", "loss": "min"}
TAG_DIRECTIONS: dict[str, Literal["min", "max"]] = {"map": "max", "f1": "max", "loss": "min"}
ONE_TEACHER = "A teacher needs exactly one of teacher.name, teacher._target_ and teacher.checkpoint."
NO_TEACHER = "data.unlabelled_root needs a teacher to label its images. Use recipe=distill teacher.checkpoint=RUN."

Share = Annotated[float, Field(gt=0, le=1)]
_RANDAUGMENT = Needs("without augment.policy=randaugment", lambda keys: "randaugment" in str(keys.policy))
_MIXES = Needs("without augment.mixup or augment.cutmix", lambda keys: keys.mixup or keys.cutmix)


def monitor_for_tags(monitor: str) -> str:
    """`map` takes the place of a score that needs one label an image, so that every recipe serves tags."""
    return re.sub(r"/(top1|top5|balanced_accuracy)(?=(_raw|_ema)?$)", "/map", monitor)


class ClassificationDataConfig(TagKeys, DataConfig):
    backends: ClassVar = ("torch", "dali")

    backend: Literal["torch", "dali"] = "torch"
    """The library that decodes and resizes. `dali` does so on the GPU if there is one."""
    image_size: UsedByAll[ImageSize | None] = None
    """An integer or `[height, width]`. By default the network's own, which is mostly 224."""
    resize: UsedByAll[Resize | None] = None
    """`center` cuts the middle out. `squash` stretches the whole image, and `pad` fits it in between black bars."""
    crop_ratio: UsedByAll[Share | None] = None
    """The central share that is scored. By default the weights' own or 0.875, and 1 with `resize=squash` or `pad`."""
    interpolation: UsedByAll[Interpolation | None] = None
    """The resize filter. By default the weights' own, or bilinear."""
    mean: UsedByAll[ChannelMeans | None] = None
    """Each channel's mean, in [0, 1]. By default the weights' own, or ImageNet's."""
    std: UsedByAll[ChannelStds | None] = None
    """Each channel's standard deviation. By default the weights' own, or ImageNet's."""
    pixel_range: UsedByAll[LowAndHigh | None] = None
    """The stored values that mean black and white, such as `[0, 1023]`. By default those of each file's type."""
    unlabelled_root: Annotated[PathText | None, UsedBy("check")] = None
    """Further training images, in folders or shards, that only the teacher labels."""
    num_classes: PositiveInt | None = None
    """Outputs of the network, where that should be more than the data has classes."""
    balance: TrainingOnly[Fraction] = 0.0
    """`true` or 1 draws every class equally often; 0.5 draws each by the square root of its size."""
    in_memory: Annotated[
        bool, UsedBy(*SCORERS), Needs("with data.backend=dali", lambda keys: keys.backend != "dali")
    ] = False
    """Each loader process keeps the images that it has decoded. For small images, where decoding is the cost."""
    on_device: Annotated[bool, UsedBy(*SCORERS)] = False
    """Each set lies on the device as one tensor, and is augmented by the batch. It needs `augment.shift`."""
    raw_order: RawOrder = "auto"
    """The channels of raw pixels in a Caffe2 database. `auto` is `bgr` for those of make_image_db, else `rgb`."""

    @classmethod
    def keys_kept_on_override(cls, base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
        """Asking for the whole image drops the recipe's crop."""
        return base | {"crop_ratio": None} if layer.get("resize") in ("squash", "pad") else base

    @model_validator(mode="after")
    def _has_one_loader(self) -> "ClassificationDataConfig":
        if self.on_device and self.backend == "dali":
            raise ValueError("data.on_device decodes each image once, with no DALI. Drop it or data.backend=dali.")
        return self


class AugmentConfig(Section):
    min_crop_area: Annotated[Share, Needs("with augment.shift", lambda keys: keys.shift is None)] = 0.08
    """The smallest share of an image's area that a random resized crop takes."""
    shift: NonNegativeInt | None = None
    """Replaces the random crop with the view that is scored, moved by up to so many pixels each way."""
    flip: Fraction | Literal["alternate"] = 0.5
    """The chance of mirroring left to right. `alternate` mirrors each image in every other epoch."""
    vertical_flip: Fraction = 0.0
    """The chance of mirroring top to bottom."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The largest angle of a random rotation, in degrees each way."""
    transforms: Parts = {}
    """Your own transforms by name, each with a `_target_`. They run in order, on the crop."""
    train_scale: PositiveFloat = 1.0
    """The side of a training crop, as a multiple of `data.image_size`."""
    start_scale: Share | None = None
    """The same at the first step. Crops then grow in stages, and are full for the last quarter of the run."""
    policy: Literal["autoaugment", "randaugment", "trivialaugment", "timm_randaugment"] | None = None
    """torchvision's AutoAugment (the ImageNet policy), RandAugment or TrivialAugmentWide; or DeiT's RandAugment."""
    magnitude: Annotated[int, Field(ge=0, le=30), _RANDAUGMENT] = 9
    """`randaugment`: the strength of its two operations, from 0 to 30. timm's scale ends at 10."""
    jitter: Fraction = 0.0
    """Brightness, contrast and saturation are each multiplied by up to 1 ± this."""
    erasing: Fraction = 0.0
    """The chance that a random rectangle is filled with the mean colour."""
    batched: bool | Literal["auto"] = "auto"
    """Rotation, jitter, the policy and erasing run on the batch on the device. `auto` does so on CUDA."""
    repeats: PositiveInt = 1
    """How often each image of a batch is in it, augmented anew each time. An epoch keeps its length."""
    mixup: NonNegativeFloat = 0.0
    """Mixup's alpha; 0 is off."""
    cutmix: NonNegativeFloat = 0.0
    """CutMix's alpha; 0 is off. With both on, each batch gets one of the two."""
    mix_off: Annotated[Duration, _MIXES] = 0
    """The span at the end of the run that has neither."""

    @property
    def flip_chance(self) -> float:
        return 0.5 if self.flip == "alternate" else self.flip

    @property
    def needs_workers(self) -> bool:
        """Whether it has operations that only run on one image at a time."""
        return self.policy == "timm_randaugment"

    @model_validator(mode="after")
    def _crops_grow(self) -> "AugmentConfig":
        if self.start_scale and self.start_scale > self.train_scale:
            raise ValueError(f"augment.start_scale={self.start_scale} is above augment.train_scale={self.train_scale}.")
        return self


class LossConfig(Replaceable):
    shared_keys: ClassVar = ("label_smoothing", "aux_weight")

    target: str | None = Field(default=None, alias="_target_")
    """Your own loss of (logits, labels), in place of cross-entropy. Other keys go to its constructor."""
    label_smoothing: Fraction = 0.0
    """The share of each target that is spread over all classes."""
    aux_weight: NonNegativeFloat = 0.4
    """The weight of each auxiliary output's loss, for networks such as Inception."""


class ScoringConfig(Section):
    """The views whose logits are averaged, in scoring, prediction and exports alike."""

    flip: bool = False
    """Add each view's mirror image."""
    shift: NonNegativeInt = 0
    """Add two views, moved by so many pixels along the diagonal. With `flip` that makes six."""

    @property
    def has_views(self) -> bool:
        return bool(self.flip or self.shift)


class HeadConfig(Section):
    probe: bool = False
    """Start a new head on trained weights as a linear probe of their features, not at random."""
    fit: bool = False
    """Train the last layer alone, as a logistic regression on the cached features of every training image."""
    penalty: Annotated[PositiveFloat | None, Needs("without head.fit=true", lambda keys: keys.fit)] = None
    """`fit`: the weight of the L2 penalty. By default it is chosen by cross-validation on the training images."""


class ConfidenceConfig(Section):
    calibrate: bool = True
    """Fit a temperature, and any tags' thresholds, at each validation whose images may select."""
    references: Annotated[NonNegativeInt | None, UsedBy("export")] = None
    """How many training images' features `best.ckpt` keeps, for `predict false_reject=X`. 0 exports none."""


class DistillationConfig(Section):
    temperature: PositiveFloat = 20.0
    """T in h·CE + (1 - h)·T²·KL(teacher ‖ student)."""
    hard_weight: Fraction = 0.5
    """h in that loss."""
    cache: bool = False
    """The teacher sees each training image once, as it would score it, and not every augmented crop."""


class TeacherConfig(ModelConfig, DistillationConfig):
    pretrained: bool | str = True
    """The tag of the published weights of `name`, or `true` for its default. The resolved tag is saved."""
    checkpoint: PathText | None = None
    """One of our runs or checkpoints, in place of `name`."""
    init_from: PathText | None = None
    """A file with the weights of `name` or `_target_`, in place of published ones."""

    @classmethod
    def keys_kept_on_override(cls, base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
        if all(layer.get(key) in (None, base.get(key)) for key in ("name", "_target_", "checkpoint")):
            return base
        return {key: value for key, value in base.items() if key in DistillationConfig.model_fields}

    @model_validator(mode="after")
    def _has_one_source(self) -> "TeacherConfig":
        """A recipe may leave the source open. Training refuses that."""
        if sum(map(bool, (self.name, self.target, self.checkpoint))) > 1:
            raise ValueError(ONE_TEACHER)
        if self.checkpoint and (self.init_from or self.args):
            raise ValueError("teacher.checkpoint brings its own network. Drop teacher.init_from and teacher.args.")
        return self


class ClassificationConfig(RecipeConfig):
    resumable_keys: ClassVar = (
        "teacher.checkpoint",
        "teacher.init_from",
        "augment.batched",
        "data.on_device",
        "data.unlabelled_root",
        "confidence.references",
    )
    training_keys: ClassVar = ("teacher",)

    monitor: str = "val/top1"
    """The score that picks `best.ckpt` and ranks a sweep."""
    freeze_batchnorm: bool = False
    """Batch norm keeps the statistics, gains and biases of the starting weights. Random weights ignore it."""
    data: ClassificationDataConfig = Field(default_factory=ClassificationDataConfig)
    augment: AugmentConfig = Field(default_factory=AugmentConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    scoring: Annotated[ScoringConfig, UsedBy(*SCORERS, *PREDICTORS)] = Field(default_factory=ScoringConfig)
    head: HeadConfig = Field(default_factory=HeadConfig)
    confidence: ConfidenceConfig = Field(default_factory=ConfidenceConfig)
    ema: EmaConfig = Field(default_factory=EmaConfig)
    teacher: Annotated[TeacherConfig | None, UsedBy("check")] = None
    """A frozen network whose outputs are learnt beside the labels."""

    @model_validator(mode="after")
    def _monitor_suits_tags(self) -> "ClassificationConfig":
        if self.data.multi_label and (monitor := monitor_for_tags(self.monitor)) != self.monitor:
            self.monitor = monitor
        return self

    def borrowed_checkpoints(self) -> list[str]:
        return [self.teacher.checkpoint] if self.teacher and self.teacher.checkpoint else []


class ClassifierOptions(PredictOptions):
    top_k: PositiveInt = 1
    """How many of the likeliest classes to give for each image."""
    min_precision: Share | None = None
    """Abstain below the score from which this share of the answers was right in validation, such as 0.98."""
    false_reject: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Abstain on images far from all training images, at the cost of this share of familiar ones, such as 0.05."""
    min_recall: Share | None = None
    """Flag enough images to catch this share of those that are not of the class `negative`, such as 0.95."""
    negative: Annotated[Text, IS_LITERAL] | None = None
    """The class that needs no flag, such as that of good parts."""
    heatmaps: PathText | None = None
    """A folder that gets a map of what spoke for each image's label, as STEM.png and STEM.npy."""
    embeddings: bool = False
    """Write each image's features to embeddings.npy and paths.csv in the folder `output`, in place of labels."""

    @model_validator(mode="after")
    def _recall_has_a_class(self) -> "ClassifierOptions":
        if (self.min_recall is None) != (self.negative is None):
            raise ValueError("min_recall and negative go together, as in min_recall=0.95 negative=good.")
        return self


CONFIG = ClassificationConfig
