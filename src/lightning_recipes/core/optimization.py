"""The optimizer, the learning-rate schedule and the user's own loss, each built from its section of a config."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

import torch
from pytorch_lightning import Trainer
from timm.optim import Lamb, Muon
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_recipes.base import internals
from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.base.targets import accepts, check_arguments, construct, import_target, instantiate
from lightning_recipes.core import steps
from lightning_recipes.core.optimizers import ClampedLamb, NormalizedMuon
from lightning_recipes.networks.layers import depths_below_output, is_named
from lightning_recipes.schema.optimizer import GroupConfig, OptimizerConfig, ScheduleConfig
from lightning_recipes.schema.section import Replaceable, checked, fields

_BY_NAME = {"sgd": SGD, "adam": Adam, "adamw": AdamW, "lamb": Lamb, "muon": Muon, "normalized_muon": NormalizedMuon}
_NORMS = (internals.NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


# Optimizers


def optimizer_call(config: OptimizerConfig) -> tuple[Callable[..., Optimizer], dict[str, Any]]:
    """Returns the optimizer's class and its checked arguments."""
    if config.target:
        kind = import_target(config.target, "optimizer._target_")
    elif config.name == "lamb" and "max_weight_norm" in (config.model_extra or {}):
        kind = ClampedLamb
    elif config.name:
        kind = _BY_NAME[config.name]
    else:
        raise RecipeError("Set optimizer.name or optimizer._target_.")
    arguments = {"lr": config.lr, **(config.model_extra or {})}
    arguments.pop("_partial_", None)  # Hydra users write it, since the parameters come later.
    if config.name == "sgd" and not config.target:
        arguments.setdefault("momentum", 0.9)
    if config.weight_decay or accepts(kind, "weight_decay"):
        arguments["weight_decay"] = config.weight_decay
    check_arguments(kind, arguments, "optimizer", also=fields(OptimizerConfig))
    for name, group in config.named_groups().items():
        if "lr" in (extra := group.model_extra or {}):
            raise RecipeError(
                f"optimizer.groups.{name}.lr cannot be set. Give lr_scale, which multiplies optimizer.lr."
            )
        check_arguments(kind, extra, f"optimizer.groups.{name}", also=fields(type(group)))
    return kind, arguments


def check_optimizer(config: OptimizerConfig) -> None:
    """Tries the settings on a stand-in parameter, so that a bad value is found before the data is read."""
    kind, arguments = optimizer_call(config)
    construct(kind, arguments, "optimizer", [nn.Parameter(torch.zeros(1, 1))])
    for name, group in config.named_groups().items():
        own = arguments | (group.model_extra or {})
        construct(kind, own, f"optimizer.groups.{name}", [nn.Parameter(torch.zeros(1, 1))])


def parameter_groups(module: nn.Module, config: OptimizerConfig, ask_network: bool = True) -> list[dict[str, Any]]:
    """Returns the trainable parameters, with those that are spared weight decay in a group of their own.

    With `ask_network`, those include what a timm network names in `no_weight_decay()`. Each group is divided
    further by `optimizer.groups`, and under `layer_decay` by depth.
    """
    groups, network = _by_weight_decay(module, config, ask_network), getattr(module, "network", module)
    if named := config.named_groups():
        settings = [{}, *(group.model_dump(exclude={"layers"}, exclude_defaults=True) for group in named.values())]
        groups = [group | settings[number] for number, group in _divided(groups, _group_numbers(network, named))]
    if config.layer_decay < 1:
        groups = [
            group | {"lr_scale": group.get("lr_scale", 1.0) * config.layer_decay**depth}
            for depth, group in _divided(groups, depths_below_output(network))
        ]
    return groups


def with_own_rate(groups: list[dict[str, Any]], part: nn.Module, scale: float) -> list[dict[str, Any]]:
    """Moves a part's parameters into groups of their own, ahead of the others, at `scale` times their rate."""
    others = {parameter: 1 for group in groups for parameter in group["params"]} | dict.fromkeys(part.parameters(), 0)
    return [
        group | {"lr_scale": (1.0 if is_other else scale) * group.get("lr_scale", 1.0)}
        for is_other, group in _divided(groups, others)
    ]


def _divided(groups: list[dict[str, Any]], numbers: Mapping[nn.Parameter, int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each group's parameters by their number, which is 0 where they have none."""
    for group in groups:
        for number in sorted({numbers.get(p, 0) for p in group["params"]}):
            yield number, group | {"params": [p for p in group["params"] if numbers.get(p, 0) == number]}


def _group_numbers(network: nn.Module, groups: Mapping[str, GroupConfig]) -> dict[nn.Parameter, int]:
    """Numbers the parameters of `optimizer.groups` by their group, from 1."""
    # Int8 training keeps a layer's float weight as `master`.
    parameters = {re.sub(r"\.master$", ".weight", key): parameter for key, parameter in network.named_parameters()}
    numbers: dict[nn.Parameter, int] = {}
    for number, (name, group) in enumerate(groups.items(), 1):
        for pattern in (pattern for pattern in group.layers if not any(is_named(key, [pattern]) for key in parameters)):
            raise RecipeError(
                f"optimizer.groups.{name}: {pattern} matches none of {format_truncated(list(parameters), 12)}. "
                f"To drop the group, set optimizer.groups.{name}=null."
            )
        for key in (key for key in parameters if is_named(key, group.layers)):
            if numbers.setdefault(parameters[key], number) != number:
                raise RecipeError(f"optimizer.groups.{name} names {key}, which is in another group too.")
    return numbers


def _by_weight_decay(module: nn.Module, config: OptimizerConfig, ask_network: bool) -> list[dict[str, Any]]:
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if config.decay_norm_and_bias:
        return [{"params": trainable}]
    # Biases and gains are vectors, but a layer norm over several axes holds a tensor.
    norms = {p for layer in module.modules() if isinstance(layer, _NORMS) for p in layer.parameters(False)}
    named = set(_named_for_no_decay(module)) if ask_network else set()
    spared = {p for p in trainable if p.ndim <= 1 or p in norms or p in named}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trainable if p not in spared]},
        {"params": [p for p in trainable if p in spared], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _named_for_no_decay(module: nn.Module) -> Iterator[nn.Parameter]:
    for layer in module.modules():
        if callable(ask := getattr(layer, "no_weight_decay", None)):
            patterns = list(ask())
            yield from (p for name, p in layer.named_parameters() if any(fnmatchcase(name, each) for each in patterns))


def build_optimizer(groups: list[dict[str, Any]], config: OptimizerConfig, *, fuse: bool = True) -> Optimizer:
    """Builds the optimizer, with its fused kernel where there is one and `fuse` allows it."""
    kind, arguments = optimizer_call(config)
    parameters = [parameter for group in groups for parameter in group["params"]]
    if not parameters:
        raise RecipeError("The network has no parameters to train. Use `evaluate` to score it.")
    plain = not (arguments.get("foreach") or arguments.get("dampening"))
    if fuse and plain and kind in (SGD, Adam, AdamW) and parameters[0].device.type in ("cpu", "cuda"):
        arguments.setdefault("fused", True)
    optimizer = construct(kind, arguments, "optimizer", groups)
    if kind is SGD and arguments.get("fused") and arguments.get("momentum"):
        # The fused kernel leaves its buffers uninitialised when the loss scaler skips the first step.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    optimizer.register_load_state_dict_pre_hook(_keep_kernel_choice)
    return optimizer


def _keep_kernel_choice(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Keeps the kernel that suits this job's precision and clipping, which need not be those of the saved job."""
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=False):
        if "fused" in group:
            saved["fused"] = group["fused"]


class OptimizerAndSchedule(dict[str, Any]):
    """The result of `configure_optimizers`. A subclass can edit the optimizer's groups through it directly."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self["optimizer"].param_groups

    def add_param_group(self, group: dict[str, Any]) -> None:
        self["optimizer"].add_param_group(group)


# Schedules: ours, which are functions of the step, and any of torch's


def learning_rate(schedule: ScheduleConfig, peak: float, step: float, total: float, unit: float) -> float:
    """Returns the rate of update `step`, counted from 0, of `total`. A span of 1 in the schedule is `unit` steps."""
    warmup = round(schedule.warmup * unit)
    if schedule.name == "deit":  # Its script sets an epoch's rate when that epoch is over.
        step = max(0, step - unit)
    if step < warmup:
        return schedule.warmup_lr + (peak - schedule.warmup_lr) * step / warmup
    if schedule.name in ("constant", None):
        return peak
    if schedule.name == "step":
        # A stretched span is inexact in floating point, and must not fall a step late for it.
        now = (min(step, total - 1) + 1e-6) / unit
        period = schedule.period or total / unit / 3
        drops = sum(now >= at for at in schedule.milestones) if schedule.milestones else now // period
        return peak * schedule.factor**drops
    start = 0 if schedule.name == "deit" else warmup
    done = min(1.0, (step - start) / max(1, total - start))
    left = (1 - done) ** schedule.power if schedule.name == "polynomial" else (1 + math.cos(math.pi * done)) / 2
    return schedule.final_lr + (peak - schedule.final_lr) * left


class Schedule(LRScheduler):
    """Sets the rate to a function of the step, times each parameter group's `lr_scale`.

    A group that comes with a rate of its own keeps its ratio to the peak. The only state is the step, so a resumed
    run may change its length.
    """

    def __init__(self, optimizer: Optimizer, rate: Callable[[float], float], peak: Callable[[], float]) -> None:
        self.rate, self.peak, self._known_groups = rate, peak, len(optimizer.param_groups)
        given = [group["lr"] for group in optimizer.param_groups]
        super().__init__(optimizer)
        # Until training starts, a subclass may edit the groups or give them to a scheduler of its own.
        self._known_groups = 0
        for group, lr in zip(optimizer.param_groups, given, strict=True):
            group["lr"] = lr

    def get_lr(self) -> list[Any]:
        return [
            self.rate(self.last_epoch / group.get("schedule_share", 1)) * group.get("lr_scale", 1.0)
            for group in self.optimizer.param_groups
        ]

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, epoch: int | None = None) -> None:
        """Goes to the next step, or to the step `epoch`."""
        groups, peak = self.optimizer.param_groups, self.peak()
        for group in groups[self._known_groups :]:
            if peak and group["lr"] not in (peak, self.optimizer.defaults.get("lr")):
                group.setdefault("lr_scale", float(group["lr"]) / peak)
        self._known_groups = len(groups)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._known_groups = len(self.optimizer.param_groups)  # Their rates are the schedule's by now.
        self.step(state_dict["last_epoch"])


def set_rates(trainer: Trainer) -> None:
    """Puts our schedules at the Trainer's step."""
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, Schedule):
            config.scheduler.step(trainer.global_step)


def build_scheduler(
    optimizer: Optimizer, config: ScheduleConfig, trainer: Trainer, peak: Callable[[], float]
) -> dict[str, Any]:
    """Returns the `lr_scheduler` entry of `configure_optimizers`.

    `peak` gives the rate, which a Tuner may yet change.
    """
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()
    total, in_steps = steps.total_steps(trainer), trainer.max_steps > 0
    if config.target:
        return _torch_scheduler(optimizer, config, total, steps.steps_per_epoch(trainer), in_steps)
    unit = 1 if in_steps else steps.steps_per_epoch(trainer)
    if math.isinf(unit) and (config.warmup or config.name == "step"):
        warn("The loader has no length, so the schedule's epochs cannot be counted. Set the Trainer's max_steps.")
        config = ScheduleConfig()
    if math.isinf(total) and config.name in ("cosine", "polynomial", "deit"):
        warn(f"The run has no known length, so the {config.name} schedule stays at its peak. Set max_steps.")
    unit = 1 if math.isinf(unit) else unit

    def rate(step: float) -> float:
        return learning_rate(config, peak(), step - step % unit if config.interval == "epoch" else step, total, unit)

    return {"scheduler": Schedule(optimizer, rate, peak), "interval": "step"}


def scheduler_call(config: ScheduleConfig) -> tuple[Callable[..., LRScheduler], dict[str, Any]]:
    """Returns the class that `schedule._target_` names, and its checked arguments, which may include our keys."""
    kind = import_target(str(config.target), "schedule._target_")
    arguments = {key: value for key, value in config.arguments.items() if key != "_partial_"}
    for key, value in config.model_dump(include={"milestones", "factor", "power"}).items():
        if accepts(kind, key) and value != ScheduleConfig.model_fields[key].default:
            arguments[key] = [round(at) for at in value] if key == "milestones" else value
    check_arguments(kind, arguments, "schedule", also=fields(ScheduleConfig))
    return kind, arguments


def _torch_scheduler(
    optimizer: Optimizer, config: ScheduleConfig, total: float, per_epoch: float, in_steps: bool
) -> dict[str, Any]:
    kind, arguments = scheduler_call(config)
    interval = config.interval or ("step" if in_steps or accepts(kind, "total_steps") else "epoch")
    for group in optimizer.param_groups:
        group["lr"] *= group.get("lr_scale", 1.0)
        if "schedule_share" in group:
            raise RecipeError(
                "A group's schedule_share is for our own schedules, and schedule._target_ sets every rate."
            )
    # What a recipe knows already need not be given twice.
    known: dict[str, Any] = {"max_lr": [group["lr"] for group in optimizer.param_groups]}
    if math.isfinite(total):
        known |= dict.fromkeys(
            ("T_max", "total_steps"), int(total) if interval == "step" else math.ceil(total / per_epoch)
        )
    arguments = {key: value for key, value in known.items() if accepts(kind, key)} | arguments
    # The module advances a ReduceLROnPlateau itself, before the checkpoint that follows a validation.
    scheduler = construct(kind, arguments, "schedule", optimizer)
    return {"scheduler": scheduler, "interval": interval, "reduce_on_plateau": False}


def current_lr(optimizers: Sequence[Optimizer]) -> dict[str, float]:
    """Returns `train/lr`, the rate of the first group that is not scaled."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups if group.get("lr") is not None]
    return {"train/lr": float(min(groups, key=lambda g: g.get("lr_scale", 1) != 1)["lr"])} if groups else {}


def advance_on_plateau(trainer: Trainer, scores: Mapping[str, float], main_score: str | None) -> None:
    """Shows a recipe's `ReduceLROnPlateau` the first set's main score, or its loss where the mode is `min`."""
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau) and not config.reduce_on_plateau:
            wanted = "loss" if config.scheduler.mode == "min" else main_score
            score = next((score for name, score in scores.items() if name.endswith(f"/{wanted}")), None)
            if score is None:
                other = "max" if config.scheduler.mode == "min" else "min"
                raise RecipeError(
                    f"ReduceLROnPlateau has no validation {wanted or 'score'} to follow. Set schedule.mode={other}."
                )
            config.scheduler.step(score)


# Losses

Loss = Callable[[Tensor, Tensor], Tensor]
C = TypeVar("C", bound=Replaceable)


def parse_loss(schema: type[C], loss: C | Mapping[str, Any] | Loss | None, *offered: str) -> tuple[C, Loss | None]:
    """Turns a module's `loss` argument into its keys and any loss of the user's, which gets the `offered` keys."""
    if isinstance(loss, type):
        raise RecipeError(f"loss={loss.__name__} is a class. Give an instance, as in {loss.__name__}().")
    config = schema() if callable(loss) else checked(schema, loss, "loss.")
    built = loss if callable(loss) else _build_loss(config, config.model_dump(include=set(offered)))
    return config, _BoundLoss(built) if isinstance(built, partial) else built


class _BoundLoss(nn.Module):
    """A function with bound arguments. Those that are tensors, such as class weights, move with the module."""

    def __init__(self, function: partial) -> None:
        super().__init__()
        self.function = function
        self.names = [name for name, value in function.keywords.items() if isinstance(value, Tensor)]
        for name in self.names:
            self.register_buffer(f"bound_{name}", function.keywords[name], persistent=False)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        bound = {name: getattr(self, f"bound_{name}") for name in self.names}
        # A Trainer in a true precision has cast them with the module, and a loss gets float32.
        bound = {name: value.to(outputs.dtype) if value.is_floating_point() else value for name, value in bound.items()}
        return self.function(outputs, targets, **bound)


def _build_loss(config: Replaceable, offered: Mapping[str, Any]) -> Loss | None:
    """Instantiates a class, or binds a function's arguments. The `offered` ones go to a loss that takes them."""
    if not config.target:
        return None
    kind = import_target(config.target, "loss._target_")
    parameters = inspect.signature(kind).parameters
    arguments = {name: value for name, value in offered.items() if name in parameters} | config.arguments
    for name, value in arguments.items():
        # YAML has no tensors, and class weights must be one.
        if isinstance(value, list) and name in parameters and "Tensor" in str(parameters[name].annotation):
            arguments[name] = torch.tensor(value, dtype=torch.float32)
    return instantiate(config.target, arguments | {"_partial_": not isinstance(kind, type)}, "loss")
