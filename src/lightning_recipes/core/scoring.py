"""The records and metrics behind scores that count each sample once, on any number of ranks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import CombinedLoader, move_data_to_device
from pytorch_lightning.utilities.data import extract_batch_size
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_recipes.base import internals, ranks
from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.targets import accepts, construct, import_target
from lightning_recipes.data.sampling import is_padding
from lightning_recipes.schema.recipe import PartConfig
from lightning_recipes.schema.section import checked

Records = dict[str, Tensor]
"""A mapping of tensors, each with one row per sample."""
Columns = dict[str, list[Any]]
"""A table, as the cells of each column by its name."""


class _Rows:
    """A set's records, in buffers that double.

    A small tensor kept from each batch would lie between the batches' large ones and keep malloc from reusing
    those, so that memory grew by each batch's logits.
    """

    def __init__(self) -> None:
        self._buffers: Records = {}
        self._counts: dict[str, int] = defaultdict(int)

    def add(self, records: Records) -> None:
        for key, value in records.items():
            start, stop = self._counts[key], self._counts[key] + len(value)
            buffer = self._buffers.get(key, value[:0].cpu())
            dtype = torch.promote_types(buffer.dtype, value.dtype)
            if key not in self._buffers or stop > len(buffer) or dtype != buffer.dtype:
                self._buffers[key] = torch.empty(2 * stop, *value.shape[1:], dtype=dtype)
                self._buffers[key][:start] = buffer[:start]
            self._buffers[key][start:stop], self._counts[key] = value, stop

    def filled(self) -> Records:
        """Copies, since a view would be pickled with its whole buffer."""
        return {key: buffer[: self._counts[key]].clone() for key, buffer in self._buffers.items()}


class Recorder:
    """Collects the records of one validation or test, by set."""

    def __init__(self) -> None:
        self._sets: dict[str, _Rows] = defaultdict(_Rows)
        self._seen: dict[str, int] = defaultdict(int)

    def unpadded(self, batch: Any, trainer: Trainer, dataloader_idx: int) -> tuple[Any, str, Tensor | None]:
        """Returns the batch without its padding (None if that is all of it), its set's name, and its samples' indices.

        Ranks must take equally many batches. Our samplers pad with a marked sample, and torch's
        `DistributedSampler` with copies, which come last.
        """
        if isinstance(batch, Mapping) and "set" in batch:
            return None if is_padding(batch) else batch, batch["set"], batch["index"]
        name = ("test" if trainer.testing else "val") + (f"/{dataloader_idx}" if dataloader_idx else "")
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loader = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened[dataloader_idx]
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
        if not isinstance(sampler, DistributedSampler):
            return batch, name, None
        size, seen = extract_batch_size(batch), self._seen[name]
        self._seen[name] += size
        own = range(sampler.rank, len(sampler.dataset), sampler.num_replicas)[seen : seen + size]  # type: ignore[arg-type]
        if len(own) < size:
            batch = apply_to_collection(batch, Tensor, lambda values: values[: len(own)]) if own else None
        return batch, name, torch.tensor(own)

    def add(self, name: str, records: Records, index: Tensor | None) -> None:
        records = records if index is None else {**records, "index": index}
        self._sets[name].add({key: value.detach() for key, value in records.items()})

    def gather(self) -> dict[str, Records]:
        """Returns all ranks' records by set, in the set's own order. Every rank calls it, and gets the same."""
        everyone = ranks.gather({name: rows.filled() for name, rows in self._sets.items()})
        return {name: _in_order([sets[name] for sets in everyone if name in sets]) for name in everyone[0]}


def _in_order(batches: list[Records]) -> Records:
    records = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    if "index" not in records:
        return records
    order = records["index"].argsort()
    return {key: value[order] for key, value in records.items()}


MetricSpecs = Mapping[str, Metric | PartConfig | Mapping[str, Any] | None]
"""The user's metrics by name: each is a `Metric`, or its `_target_` and arguments."""


def compute_on_full_set(metric: Metric, *inputs: Any) -> Any:
    """Returns the metric's value for a whole set, which every rank holds.

    It is computed on the CPU, in double precision.
    """
    fresh = metric.clone().cpu().set_dtype(torch.float64)
    fresh.reset()
    fresh.distributed_available_fn = lambda: False
    fresh.update(*inputs)
    value = fresh.compute()
    return {name: each.item() for name, each in value.items()} if isinstance(value, dict) else value.item()


def build_metric(
    name: str, spec: Metric | PartConfig | Mapping[str, Any], num_classes: int | None, multi_label: bool = False
) -> Metric:
    """Builds a metric. It gets the class count and the `task`, if it takes them and they are not given."""
    if isinstance(spec, Metric):
        return spec.clone()
    part, key = checked(PartConfig, spec, f"metrics.{name}."), f"metrics.{name}"
    kind = import_target(part.target, f"{key}._target_")
    task = "multilabel" if multi_label else "multiclass"
    offered = {"num_classes": num_classes, "num_labels": num_classes, "task": task} if num_classes else {}
    arguments = {each: value for each, value in offered.items() if accepts(kind, each)} | (part.model_extra or {})
    metric = construct(kind, arguments, key)
    if not isinstance(metric, Metric):
        raise RecipeError(f"{key}._target_={part.target} is not a torchmetrics Metric.")
    return metric


class AddedMetrics:
    """The user's metrics, with a copy of each for every set and variant of the weights.

    They are not submodules, so that a metric's own network reaches neither the optimizer nor a checkpoint.
    """

    def __init__(self, specs: MetricSpecs | None) -> None:
        self.specs = {name: spec for name, spec in (specs or {}).items() if spec is not None}
        self._running: dict[tuple[str, str], dict[str, Metric]] = {}

    def directions(self) -> dict[str, str | None]:
        """Returns the way in which each metric improves, for those that have seen a sample."""
        return {name: direction_of(m) for metrics in self._running.values() for name, m in metrics.items()}

    def reset(self) -> None:
        self._running = {}

    def update(self, set_name: str, variant: str, outputs: Tensor, targets: Tensor, num_classes: int | None) -> None:
        if (set_name, variant) not in self._running:
            multi_label = targets.shape == outputs.shape
            self._running[set_name, variant] = {
                name: build_metric(name, spec, num_classes, multi_label).to(outputs.device)
                for name, spec in self.specs.items()
            }
        for name, metric in self._running[set_name, variant].items():
            try:
                metric.update(outputs, targets)
            except (ValueError, TypeError, RuntimeError) as error:
                shapes = f"outputs of shape {list(outputs.shape)} and targets of {list(targets.shape)}"
                raise RecipeError(f"metrics.{name} cannot score {shapes}: {first_line(error)}") from error

    def compute(self, variant: str = "") -> dict[str, float]:
        """Returns the scores by `SET/NAME`. Every rank calls it, also one that has seen no sample."""
        if not self.specs:
            return {}
        own = {set_name: metrics for (set_name, kind), metrics in self._running.items() if kind == variant}
        everyone = ranks.gather({name: {n: _state(m) for n, m in metrics.items()} for name, metrics in own.items()})

        def scores() -> dict[str, float]:
            found: dict[str, float] = {}
            for set_name, metrics in own.items():
                for name, metric in metrics.items():
                    value = _merged(metric, [sets[set_name][name] for sets in everyone if set_name in sets])
                    found |= {f"{set_name}/{key}": score for key, score in _scalars(name, value)}
            return found

        return ranks.run_on_rank_zero(scores)  # The first sample of each set is rank 0's.


def _parts(metric: Metric) -> list[Metric]:
    """Returns a metric and those inside it, since a wrapper keeps its state in the metrics that it holds."""
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _state(metric: Metric) -> list[dict[str, Any]]:
    return move_data_to_device([part.metric_state for part in _parts(metric)], torch.device("cpu"))


def _merged(metric: Metric, states: list[list[dict[str, Any]]]) -> Any:
    """Returns the value over these ranks' states. torchmetrics' own exchange needs a sample on every rank."""
    whole, states = metric.clone(), move_data_to_device(states, metric.device)
    for part, *each_rank in zip(_parts(whole), *states, strict=True):
        for key, reduce in internals.reductions(part).items():
            values = [state[key] for state in each_rank]
            if isinstance(values[0], list):
                setattr(part, key, [item for value in values for item in value])
            elif len(values) > 1:
                setattr(part, key, reduce(torch.stack(values)) if reduce else torch.stack(values))
        part.distributed_available_fn = lambda: False
    return whole.compute()


def _scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yields a metric's score with its name, or one for each key if it gives a mapping."""
    for key, each in value.items() if isinstance(value, Mapping) else [("", value)]:
        if not isinstance(each, Tensor | float | int) or torch.as_tensor(each).numel() != 1:
            raise RecipeError(
                f"metrics.{name} gives several values, and a score is one. Set its `average`, if it has one."
            )
        yield f"{name}_{key}" if key else name, float(each)


def direction_of(metric: Metric) -> str | None:
    return {True: "max", False: "min", None: None}[metric.higher_is_better]


def records_of_average(records: Records) -> Records:
    """Returns the records with each `NAME_ema` in the place of `NAME`."""
    return records | {key.removesuffix("_ema"): values for key, values in records.items() if key.endswith("_ema")}


def better_variant(scores: dict[str, dict[str, float]], monitor: str, directions: Mapping[str, Any]) -> str:
    """Returns the variant that the monitor names, or else the one that scores better. A tie goes to the average."""
    if (named := monitor.rpartition("_")[2]) in scores:
        return named
    metric = monitor.rpartition("/")[2]
    # With named sets, `val/METRIC` means the first set's.
    name = next((n for n in (monitor, *scores["raw"]) if n in scores["raw"] and n.endswith(f"/{metric}")), None)
    if name is None:
        raise RecipeError(f"monitor={monitor} is not among the scores: {', '.join(scores['raw'])}.")
    gain = scores["raw"][name] - scores["ema"][name]
    return "raw" if (gain < 0 if directions.get(metric) == "min" else gain > 0) else "ema"
