"""The keys of a re-identification recipe."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lightning_recipes.schema.data import DataConfig, ImageSize, LowAndHigh, TableKeys
from lightning_recipes.schema.optimizer import OptimizerConfig
from lightning_recipes.schema.recipe import ModelConfig, Parts, PredictOptions, RecipeConfig
from lightning_recipes.schema.section import Fraction, PathText, Replaceable, Section
from lightning_recipes.schema.spec import ChannelMeans, ChannelStds, Interpolation
from lightning_recipes.schema.usage import PREDICTORS, Needs, UsedBy, UsedByAll

Distance = Literal["cosine", "euclidean"]
AtLeastTwo = Annotated[int, Field(ge=2)]
_TRIPLETS = Needs("without loss.triplet_weight", lambda keys: keys.triplet_weight)
_RERANKS = Needs("without scoring.rerank=true", lambda keys: keys.rerank)


class ReidDataConfig(TableKeys, DataConfig):
    image_size: UsedByAll[ImageSize | None] = None
    """An integer or `[height, width]`, which images are stretched to. By default `[256, 128]`."""
    interpolation: UsedByAll[Interpolation | None] = None
    """The resize filter. By default the weights' own, or bilinear."""
    mean: UsedByAll[ChannelMeans | None] = None
    """Each channel's mean, in [0, 1]. By default the weights' own, or ImageNet's."""
    std: UsedByAll[ChannelStds | None] = None
    """Each channel's standard deviation. By default the weights' own, or ImageNet's."""
    pixel_range: UsedByAll[LowAndHigh | None] = None
    """The stored values that mean black and white, such as `[0, 1023]`. By default those of each file's type."""
    num_classes: PositiveInt | None = None
    """Rows of the head, where that should be more than the data has identities."""
    images_per_identity: Annotated[AtLeastTwo | None, UsedBy("check")] = None
    """K of P×K batches. By default a batch takes images at random."""
    cameras: bool = True
    """`false` ignores cameras in scoring, so that only the image itself is left out of a query's gallery."""
    closed_set: bool | None = None
    """Whether `val` and `test` show the training identities, and so query their images. By default it is recognised."""
    max_held_out: AtLeastTwo = 500
    """The most identities that `val_fraction` and `test_fraction` each hold out."""


class ReidModelConfig(ModelConfig):
    shared_keys: ClassVar[Any] = (*ModelConfig.shared_keys, "features", "neck", "whiten")

    features: PositiveInt | None = None
    """The embedding's size, reached by a linear layer. By default the backbone's own."""
    neck: bool = True
    """Batch-normalise the embedding. The triplet loss takes it before that, the head and the scores after."""
    stages: Literal[1, 2, 3, 4] = 4
    """The stages of a ResNet to keep. Fewer suit small images."""
    last_stride: Literal[1, 2] = 2
    """The stride of a ResNet's last kept stage. With 1, it does not halve the feature map."""
    variant: Literal["strong_baseline", "fast_reid", "torchreid_fc"] | None = None
    """Another library's form of the ResNet. `init_from` sets it for that library's weights."""
    ibn: bool = False
    """IBN-a: in a ResNet's first three stages, half of each block's first norm is an instance norm."""
    non_local: bool = False
    """Add fast-reid's non-local blocks to a ResNet's second and third stage."""
    pooling: Literal["average", "gem"] | None = None
    """`gem` pools by a generalised mean with a learnt power. By default that of `init_from`, or the average."""
    whiten: bool = False
    """Freeze the network, and fit a last layer that whitens its cached features within identities."""


class ReidOptimizerConfig(OptimizerConfig):
    shared_keys: ClassVar[Any] = (*OptimizerConfig.shared_keys, "backbone_lr_scale")

    backbone_lr_scale: NonNegativeFloat = 1.0
    """The backbone's rate as a share of `lr`, which the new layers and the head get in full."""


class HeadConfig(Section):
    shared_keys: ClassVar = ("sharded", "sample_rate", "logits_budget_mib")

    name: Literal["softmax", "am_softmax", "arcface"] = "softmax"
    """Plain logits, a margin on the cosine, or a margin on the angle."""
    margin: Annotated[float, Field(ge=0, le=1.5)] | None = None
    """The margin of the true class. By default 0.35 for `am_softmax` and 0.5 for `arcface`."""
    scale: PositiveFloat | None = None
    """What cosines are multiplied by. By default 30 for `am_softmax` and 64 for `arcface`."""
    sharded: Annotated[bool, UsedBy("check")] = True
    """Split the classes over the ranks. With `false` each rank holds them all, under DDP."""
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Below 1, a pass uses the batch's own classes and this share of the others."""
    logits_budget_mib: NonNegativeFloat = 256.0
    """A rank keeps its logits for the backward pass if they fit in this many MiB, and else computes them again."""

    @model_validator(mode="after")
    def _keys_agree(self) -> "HeadConfig":
        if self.name == "softmax" and (self.margin is not None or self.scale is not None):
            raise ValueError("head.margin and head.scale need head.name=am_softmax or arcface, not softmax.")
        if self.sample_rate < 1 and not self.sharded:
            raise ValueError("head.sample_rate needs head.sharded=true: DDP cannot average sampled rows.")
        return self


class AugmentConfig(Section):
    flip: Fraction = 0.5
    """The chance of mirroring left to right."""
    shift: NonNegativeInt = 0
    """Pad with this many black pixels, then crop back at random."""
    affine: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """A random warp that repeats edge pixels: each entry of its 2×3 matrix moves by up to this much."""
    transforms: Parts = {}
    """Your own transforms by name, each with a `_target_`. They run in order, before erasing."""
    erasing: Fraction = 0.0
    """The chance of covering a random box with the mean colour."""


class LossConfig(Replaceable):
    shared_keys: ClassVar = ("label_smoothing", "triplet_weight", "triplet_margin")

    target: str | None = Field(default=None, alias="_target_")
    """Your own loss of (embeddings, identities), which is added to the head's. Other keys go to its constructor."""
    label_smoothing: Fraction = 0.0
    """The share of each target that is spread over all classes."""
    triplet_weight: Annotated[NonNegativeFloat, UsedBy("check")] = 0.0
    """The weight of the batch-hard triplet loss. It needs `data.images_per_identity`."""
    triplet_margin: Annotated[NonNegativeFloat, _TRIPLETS] = 0.3
    """How much farther than its farthest match an image's nearest stranger should be."""


class ScoringConfig(Section):
    distance: Annotated[Distance, UsedBy("evaluate", "export")] = "cosine"
    """What ranks the gallery for rank-k, mAP and mINP. Error rates, re-ranking and `predict` use the cosine."""
    flip: bool = False
    """Average each image's embedding with its mirror image's, in scoring and in prediction."""
    rerank: bool = False
    """Add scores after k-reciprocal re-ranking, as `map_reranked` and so on, and re-rank predicted matches."""
    rerank_k1: Annotated[PositiveInt, _RERANKS] = 20
    """The neighbours among which reciprocal ones are sought."""
    rerank_k2: Annotated[PositiveInt, _RERANKS] = 6
    """The neighbours whose encodings are averaged."""
    rerank_lambda: Annotated[Fraction, _RERANKS] = 0.3
    """The original distance's share of the final one."""


class ReidConfig(RecipeConfig):
    older_values: ClassVar = {"data.closed_set": False}

    monitor: str = "val/map"
    """The score that picks `best.ckpt` and ranks a sweep."""
    data: ReidDataConfig = Field(default_factory=ReidDataConfig)
    model: ReidModelConfig = Field(default_factory=ReidModelConfig)
    optimizer: ReidOptimizerConfig = Field(default_factory=ReidOptimizerConfig)
    head: HeadConfig = Field(default_factory=HeadConfig)
    augment: AugmentConfig = Field(default_factory=AugmentConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    scoring: Annotated[ScoringConfig, UsedBy("evaluate", "export", *PREDICTORS)] = Field(default_factory=ScoringConfig)

    @model_validator(mode="after")
    def _sections_agree(self) -> "ReidConfig":
        if self.loss.triplet_weight and not self.data.images_per_identity:
            raise ValueError(
                "The triplet loss needs P×K batches. Set data.images_per_identity=4, or loss.triplet_weight=0."
            )
        return self


class ReidentifierOptions(PredictOptions):
    gallery: PathText | None = None
    """What to search: an earlier output of `predict`, a folder of images or a label file. It turns on matching."""
    top_k: PositiveInt = 10
    """The matches to list for each input."""
    false_accept: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of strangers' images that may get an accepted match. It sets the column `accepted`."""
    calibration: PathText | None = None
    """A JSON file from `evaluate`, whose scores set the threshold in place of the gallery's or the run's own."""
    append: bool = False
    """Add the images to the gallery that `output` names, and drop none of its own."""
    per_identity: bool = False
    """List each identity once, by its best image, so that `top_k` counts identities."""


CONFIG = ReidConfig
