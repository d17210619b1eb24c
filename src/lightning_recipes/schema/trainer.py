"""The keys of Lightning's Trainer, and of saving checkpoints."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from lightning_recipes.schema.section import Fraction, Section
from lightning_recipes.schema.usage import SCORERS, Needs, TrainingOnly, UsedBy

_TimeUnit = Literal["weeks", "days", "hours", "minutes", "seconds", "milliseconds", "microseconds"]
_DEVICE = UsedBy("evaluate", "protect", "faults", "audit", "predict")
_CLIPS = Needs("without trainer.gradient_clip_val", lambda trainer: trainer.gradient_clip_val)


class TrainerConfig(Section):
    """Arguments of Lightning's Trainer; those not listed here work too. A batch is one optimizer step."""

    model_config = ConfigDict(extra="allow")

    max_epochs: TrainingOnly[PositiveInt | None] = None
    """The length in epochs. Setting it clears `max_steps`."""
    max_steps: TrainingOnly[PositiveInt | None] = None
    """The length in optimizer steps. Setting it clears `max_epochs`."""
    max_time: TrainingOnly[Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")] | dict[_TimeUnit, float] | None] = None
    """`DD:HH:MM:SS` after which the run saves and stops, to be resumed."""
    accelerator: Annotated[Literal["auto", "cpu", "gpu", "cuda", "mps"], _DEVICE] = "auto"
    """`auto` takes GPUs where there are any."""
    devices: Annotated[
        PositiveInt | Literal["auto", -1] | Annotated[list[NonNegativeInt], Field(min_length=1)], _DEVICE
    ] = "auto"
    """A count of GPUs or CPU processes per node, or a list of GPU indices."""
    num_nodes: PositiveInt = 1
    """Taken from torchrun or SLURM where they start the job."""
    rank_timeout_minutes: PositiveFloat = 120
    """How long ranks wait for another, such as rank 0 while it indexes the data, before the job fails."""
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    """`auto`: bf16 where it is native, fp16 on older GPUs, else fp32. `32`, `bf16` and `16` work too."""
    accumulate_grad_batches: Annotated[PositiveInt, UsedBy(*SCORERS, "check")] = 1
    """Passes that each step's batch is cut into. It saves memory and leaves `data.batch_size` as it is."""
    gradient_clip_val: TrainingOnly[PositiveFloat | None] = None
    """The largest gradient norm, or value."""
    gradient_clip_algorithm: Annotated[Literal["norm", "value"], UsedBy(), _CLIPS] = "norm"
    """What `gradient_clip_val` limits."""
    sync_batchnorm: TrainingOnly[bool] = False
    """Batch statistics over all GPUs."""
    deterministic: bool | Literal["warn"] = False
    """Use only deterministic GPU kernels, and no cuDNN autotuning."""
    limit_train_batches: TrainingOnly[PositiveInt | Annotated[float, Field(gt=0, le=1)] | None] = None
    """Steps per epoch, or a share of them."""
    limit_val_batches: Annotated[NonNegativeInt | Fraction | None, UsedBy(*SCORERS, "check")] = None
    """Batches per validation, or a share of them. With 0 no validation set is needed."""
    val_check_interval: TrainingOnly[PositiveInt | Annotated[float, Field(gt=0, le=1)] | None] = None
    """Steps between validations, or a share of an epoch. The last step is always validated."""
    check_val_every_n_epoch: TrainingOnly[PositiveInt | None] = 1
    """Epochs between validations. With `null`, `val_check_interval` counts across epochs."""
    num_sanity_val_steps: TrainingOnly[Annotated[int, Field(ge=-1)]] = 0
    """Validation batches to try before training."""
    log_every_n_steps: TrainingOnly[PositiveInt] = 50
    """Steps between rows of the logs. Each epoch's last step is logged too."""
    enable_progress_bar: bool = True
    """`false` leaves the line after each validation."""
    fast_dev_run: bool | NonNegativeInt = False
    """Try the run on one training and one validation batch, or on so many. Outside loggers are left out."""
    overfit_batches: NonNegativeInt | Fraction = 0
    """Train on the same few batches, or share of the batches, in every epoch. Validation takes as many."""
    profiler: TrainingOnly[Literal["simple", "advanced", "pytorch"] | None] = None
    """Writes its report to the run folder."""

    @property
    def validates(self) -> bool:
        return self.limit_val_batches != 0

    def in_effect(self) -> "TrainerConfig":
        """A copy whose length and limits are those that `fast_dev_run` and `overfit_batches` imply."""
        if count := int(self.fast_dev_run):
            length = {"max_epochs": None, "max_steps": count, "val_check_interval": None}
            return self.model_copy(update=length | {"limit_val_batches": count if self.validates else 0})
        if share := self.overfit_batches:
            limits = {"limit_train_batches": share, "limit_val_batches": share if self.validates else 0}
            return self.model_copy(update=limits | {"val_check_interval": None, "check_val_every_n_epoch": 1})
        return self

    @field_validator("precision", mode="before")
    @classmethod
    def _long_name(cls, value: object) -> object:
        short = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
        return short.get(str(value).removeprefix("fp"), value)


class CheckpointingConfig(Section):
    best: Annotated[Literal["monitor", "last"], UsedBy(*SCORERS, "check")] = "monitor"
    """What picks `best.ckpt`. Use `last` where the only held-out set is a benchmark."""
    every_minutes: PositiveFloat | None = 10
    """Refresh `last.ckpt` this often, as well as after each epoch and validation."""
    every_steps: PositiveInt | None = None
    """Refresh `last.ckpt` every so many steps too."""
    keep_every_epochs: PositiveInt | None = None
    """Keep an `epoch_N.ckpt` every so many epochs."""
    keep_every_steps: PositiveInt | None = None
    """Keep a `step_N.ckpt` every so many steps."""
