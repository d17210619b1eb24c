import math

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.optim import lr_scheduler

from lightning_recipes import RecipeError, load_recipe
from lightning_recipes.core.optimization import build_optimizer, learning_rate, parameter_groups
from lightning_recipes.schema.optimizer import OptimizerConfig, ScheduleConfig
from support.classification import train_tiny
from support.runs import logged


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"name": "step", "period": 3, "factor": 0.5}, lambda o, n: lr_scheduler.StepLR(o, 15, 0.5)),
        ({"name": "step", "milestones": [2, 7]}, lambda o, n: lr_scheduler.MultiStepLR(o, [10, 35])),
        ({"name": "polynomial"}, lambda o, n: lr_scheduler.PolynomialLR(o, n, power=2)),
        ({"name": "cosine", "final_lr": 0.01}, lambda o, n: lr_scheduler.CosineAnnealingLR(o, n, 0.01)),
    ],
)
def test_schedules_equal_torchs(settings, reference):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.4)
    scheduler = reference(optimizer, 50)
    for step in range(50):
        assert learning_rate(ScheduleConfig(**settings), 0.4, step, 50, 5) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"name": "step", "milestones": [3, 5], "factor": 0.2}, lambda e, x: 0.2 ** ((e >= 3) + (e >= 5))),
        ({"name": "step", "period": 2}, lambda e, x: 0.1 ** (e // 2)),
        ({"name": "polynomial"}, lambda e, x: (1 - x) ** 2),
        ({"name": "polynomial", "power": 0.9}, lambda e, x: (1 - x) ** 0.9),
        ({"name": "cosine"}, lambda e, x: math.cos(math.pi * x / 2) ** 2),
    ],
)
@pytest.mark.parametrize(("epochs", "per_epoch", "warmup"), [(7, 4, 2), (7, 4, 0), (1, 6, 0.5), (7, 1, 2), (1, 1, 0)])
def test_schedules_equal_their_closed_formulas(settings, formula, epochs, per_epoch, warmup):
    schedule = ScheduleConfig(**settings, warmup=warmup, warmup_lr=0.1)
    for step in range(epochs * per_epoch):
        epoch = step / per_epoch
        if epoch < warmup:
            expected = 0.1 + 0.3 * epoch / warmup
        else:
            expected = 0.4 * formula(epoch, (epoch - warmup) / (epochs - warmup))
        assert learning_rate(schedule, 0.4, step, epochs * per_epoch, per_epoch) == pytest.approx(expected)


def test_a_run_warms_up_and_then_decays_per_update(colours):
    schedule = {"schedule__name": "polynomial", "schedule__warmup": 1, "schedule__warmup_lr": 0.02}
    run = train_tiny(colours, trainer__log_every_n_steps=1, **schedule)
    expected = [0.02, 0.04, 0.06, 0.08, *(0.1 * (1 - step / 4) ** 2 for step in range(4))]
    assert [row["train/lr"] for row in logged(run)] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["constant", "polynomial", "cosine"])
def test_a_run_of_one_step_takes_it_at_the_full_rate(name):
    assert learning_rate(ScheduleConfig(name=name), 0.4, 0, 1, 1) == 0.4


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "lamb"])
def test_decay_spares_biases_and_norms_whatever_they_are_called(name):
    network = nn.ModuleDict({"bn": nn.Linear(2, 2), "conv": nn.BatchNorm2d(2), "fc": nn.LayerNorm([2, 2])})
    config = OptimizerConfig(name=name, weight_decay=0.5, decay_norm_and_bias=False)
    optimizer = build_optimizer(parameter_groups(network, config), config)
    for parameter in network.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert [key for key, parameter in network.named_parameters() if (parameter != 1).any()] == ["bn.weight"]


def test_a_rate_can_be_held_for_each_epoch(colours):
    run = train_tiny(colours, trainer__log_every_n_steps=1, schedule__warmup=0, schedule__interval="epoch")
    assert [row["train/lr"] for row in logged(run)] == pytest.approx([0.1] * 4 + [0.05] * 4)
    with pytest.raises(RecipeError, match="first epoch has a rate of 0"):
        train_tiny(colours, schedule__interval="epoch")


def test_deits_schedule_is_timms_when_that_is_stepped_after_each_epoch():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1e-3)
    theirs = CosineLRScheduler(optimizer, 300, lr_min=1e-5, warmup_t=5, warmup_lr_init=1e-6)
    ours = load_recipe("imagenet_deit").schedule
    for epoch in range(300):
        assert learning_rate(ours, 1e-3, 7 * epoch, 7 * 300, 7) == pytest.approx(optimizer.param_groups[0]["lr"])
        theirs.step(epoch)
