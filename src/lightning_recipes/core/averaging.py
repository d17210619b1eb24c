"""A moving average of the weights, which is scored beside the raw ones."""

from collections.abc import Mapping
from typing import Any, ClassVar

from timm.utils import ModelEmaV3

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.core.module import TaskModule
from lightning_recipes.core.scoring import Records
from lightning_recipes.schema.optimizer import EmaConfig
from lightning_recipes.schema.section import checked

_PREFIXES = {"raw": TaskModule.weights_prefix, "ema": "ema.module."}


class AveragingModule(TaskModule):
    """A subclass calls `keep_average`. Its `measure` adds the average's records, as `NAME_ema`."""

    directions: ClassVar[Mapping[str, Any]] = {}
    """Which way each of the task's scores improves."""
    shared_scores: ClassVar[tuple[str, ...]] = ("count",)
    """Those that do not depend on the weights."""

    def keep_average(self, ema: EmaConfig | Mapping[str, Any] | None, monitor: str | None) -> None:
        """`monitor` is the score by which raw and averaged weights are compared. With None, the averaged ones win."""
        self.ema_config, self.monitor = checked(EmaConfig, ema, "ema."), monitor
        self.ema: ModelEmaV3 | None = None
        if self.ema_config.decay:
            self.ema = ModelEmaV3(self.network, self.ema_config.decay, use_warmup=self.ema_config.warmup)
            self.ema.requires_grad_(False).train()  # It only runs in validation, and Lightning warns of eval mode.
            self._prefer("ema")

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        updates, since = divmod(self.global_step, self.ema_config.every)
        # Until its first update the average is a copy, so that it is never scored with the initial weights.
        if self.ema is not None and self.ends_step(batch_idx) and not (updates and since):
            self.ema.update(self.network, updates)
        super().on_train_batch_end(outputs, batch, batch_idx)

    def summarize_sets(self, sets: dict[str, Records]) -> dict[str, float]:
        """With an average, each score comes as `_raw`, as `_ema`, and with no suffix for the better weights."""
        if self.ema is None or not sets:
            return self.summarize_variant(sets, "raw")
        averaged = {name: _averaged(records) for name, records in sets.items()}
        scores = {
            "raw": self.summarize_variant(sets, "raw") | self.added_metrics.compute(),
            "ema": self.summarize_variant(averaged, "ema") | self.added_metrics.compute("ema"),
        }
        if self.monitor and self.trainer.state.fn == "fit":
            self._prefer(_better(scores, self.monitor, {**self.directions, **self.added_metrics.directions()}))
        both = {
            f"{name}_{kind}": score
            for kind in scores
            for name, score in scores[kind].items()
            if name.rpartition("/")[2] not in self.shared_scores
        }
        return scores[str(self.weights_variant)] | both

    def summarize_variant(self, sets: dict[str, Records], variant: str) -> dict[str, float]:
        """The scores of the `raw` or the `ema` weights, from their records."""
        return super().summarize_sets(sets)

    def preferred(self, records: Records) -> Records:
        """The records of the weights that `load` returns."""
        return _averaged(records) if self.weights_variant == "ema" else records

    def _prefer(self, variant: str) -> None:
        self.weights_variant, self.weights_prefix = variant, _PREFIXES[variant]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.ema is not None:
            checkpoint["weights_variant"] = self.weights_variant

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.ema is not None:
            self._prefer(checkpoint.get("weights_variant", "ema"))


def _averaged(records: Records) -> Records:
    return records | {key.removesuffix("_ema"): values for key, values in records.items() if key.endswith("_ema")}


def _better(scores: dict[str, dict[str, float]], monitor: str, directions: Mapping[str, Any]) -> str:
    """The variant that the monitor names, or else the one that scores better. A tie goes to the average."""
    if (named := monitor.rpartition("_")[2]) in scores:
        return named
    metric = monitor.rpartition("/")[2]
    # With named sets, `val/METRIC` means the first set's.
    name = next((n for n in (monitor, *scores["raw"]) if n in scores["raw"] and n.endswith(f"/{metric}")), None)
    if name is None:
        raise RecipeError(f"monitor={monitor} is not among the scores: {', '.join(scores['raw'])}.")
    gain = scores["raw"][name] - scores["ema"][name]
    return "raw" if (gain < 0 if directions.get(metric) == "min" else gain > 0) else "ema"
