"""The `data` keys that every task has."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from lightning_recipes.schema.section import PathText, Section
from lightning_recipes.schema.usage import READERS, SCORERS, UsedBy, UsedByAll

SPLIT_KEYS = ("val_fraction", "test_fraction", "split_seed", "group_by", "folds", "fold")
"""The keys that decide what is held out."""

RawOrder = Literal["auto", "rgb", "bgr"]

ImageSize = PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]


def _rising(values: list[float]) -> list[float]:
    if values[0] >= values[1]:
        raise ValueError(f"data.pixel_range is [LOW,HIGH], and {values[0]:g} is not below {values[1]:g}.")
    return values


LowAndHigh = Annotated[list[FiniteFloat], Field(min_length=2, max_length=2), AfterValidator(_rising)]

Text = Annotated[str, BeforeValidator(lambda text: str(text) if isinstance(text, int | float) else text)]
"""A name, which the command line may have read as a number."""

PATTERN_FIELDS = ("label", "split", "group", "camera")


def is_column(group_by: str) -> bool:
    """Whether `data.group_by` is a name, and not a pattern."""
    return bool(re.fullmatch(r"[\w -]+", group_by))


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be a column, folder or a regular expression ({error})") from None
    return pattern


def _has_known_fields(pattern: str) -> str:
    for name in (name for name in re.findall(r"\{(.*?)\}", pattern) if name not in PATTERN_FIELDS):
        raise ValueError(f"has the field {{{name}}}, and the fields are {', '.join(PATTERN_FIELDS)}")
    return pattern


GroupBy = Annotated[str, Field(min_length=1), AfterValidator(_compiles)] | Literal[False] | None


class TableKeys(Section):
    """The keys that say how to read a data set, in the built-in tasks and in `pack`."""

    image_column: Text | None = None
    """The column of a table, sidecar or shard that names or holds the image. By default it is recognised."""
    label_column: Text | None = None
    """The same for the label: a class, an identity or a clean image."""
    split_column: Literal[False] | Text | None = None
    """The same for the split. `false` ignores any such column."""
    camera_column: Text | None = None
    """The same for re-identification's camera."""
    pattern: Annotated[str, Field(min_length=1), AfterValidator(_has_known_fields)] | None = None
    """What the parts of a path mean, as in `*/{label}/*`. Also `{split}`, `{group}` and `{camera}`."""
    leave_out: list[Text] = Field(default_factory=list)
    """Labels, folders or globs whose images are left out of every set, such as `[unlabelled,*_mask.png]`."""
    skip_unreadable: Annotated[bool, UsedBy(*READERS, "predict")] = False
    """Read every image before the run, and leave out and count those that are corrupt or missing."""


class TagKeys(TableKeys):
    """Those keys where an image may have several labels."""

    label_column: Text | Annotated[list[Text], Field(min_length=1)] | None = None  # type: ignore[assignment]
    """The column that holds the label, or a list with a column of 0 and 1 for each tag. By default it is recognised."""
    multi_label: UsedByAll[bool] = False
    """An image may have any number of labels, scored by `map` and `f1`. A list as `label_column` implies it."""
    minus_one: Literal["absent", "present", "leave_out"] | None = None
    """What -1 means in a tag's column. `leave_out` drops the image."""

    @model_validator(mode="before")
    @classmethod
    def _columns_are_tags(cls, values: Any) -> Any:
        has_list = isinstance(values, dict) and isinstance(values.get("label_column"), list | tuple)
        return {**values, "multi_label": True} if has_list else values


class DataConfig(Section):
    backends: ClassVar[tuple[str, ...]] = ("torch",)
    """The loaders that the task has."""

    root: PathText | None = None
    """The data set; its layout is recognised."""
    val_root: PathText | dict[str, PathText] | None = None
    """A separate validation set, or a mapping of names to sets whose first is monitored."""
    test_root: PathText | dict[str, PathText] | None = None
    """A separate test set, or a mapping of names to sets."""
    val_fraction: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, UsedBy(*SCORERS, "check")] = None
    """The share of the training data to hold out for validation, where the data has no such set."""
    test_fraction: Annotated[float, Field(ge=0, lt=1), UsedBy(*SCORERS, "check")] = 0
    """The share to hold out for testing, where the data has no such set."""
    split_seed: NonNegativeInt = 0
    """Picks what is held out. The split is saved with the run and does not move with `seed`."""
    group_by: GroupBy = None
    """What stays on one side of every split: a column, `folder`, or a pattern on the path. `false` for nothing."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cross-validation: the training data is cut into so many folds, and one of them is the validation set."""
    fold: Annotated[NonNegativeInt | None, UsedBy(*SCORERS, "check")] = None
    """Which fold that is, counted from 0. By default the first."""
    batch_size: Annotated[PositiveInt, UsedBy(*READERS, "predict")] = 256
    """Samples per optimizer step, over all devices, nodes and accumulation."""
    workers: Annotated[NonNegativeInt | Literal["auto"], UsedBy(*SCORERS, "audit", "predict")] = "auto"
    """Loader processes per device. They change no result."""
    backend: Annotated[str, UsedBy(*SCORERS, "check")] = "torch"
    """The library that decodes and resizes."""

    @model_validator(mode="after")
    def _backend_exists(self) -> "DataConfig":
        if self.backend not in self.backends:
            known = " or ".join(f"data.backend={name}" for name in self.backends)
            raise ValueError(f"This task has no data.backend={self.backend}. For this task use {known}.")
        return self

    @model_validator(mode="after")
    def _fold_exists(self) -> "DataConfig":
        if self.fold is not None and not self.folds:
            raise ValueError("data.fold needs data.folds, as in -m data.folds=5 'data.fold=range(5)'.")
        if self.folds and (self.fold or 0) >= self.folds:
            raise ValueError(f"data.fold={self.fold} is not among the folds, which are 0 to {self.folds - 1}.")
        return self
