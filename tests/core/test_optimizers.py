"""Normalised Muon, and layers with settings of their own."""

import copy

import pytest
import torch
from torch import nn

from lightning_recipes import RecipeError, load_recipe
from lightning_recipes.core.optimizers import NormalizedMuon
from support.classification import train_tiny
from support.runs import checkpoint


def test_normalised_muon_is_nesterov_sgd_and_a_polynomial_of_the_singular_values(monkeypatch):
    monkeypatch.setattr("lightning_recipes.core.optimizers.fastest_precision", lambda device: "32-true")
    network = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(4, 2)).double()
    twin = copy.deepcopy(network)
    ours = NormalizedMuon(network.parameters(), 0.2, 0.6, weight_decay=0.1)
    sgd = torch.optim.SGD(twin.parameters(), 0.2, 0.6, nesterov=True, weight_decay=0.1)
    for _ in range(3):
        for weight, other in zip(network.parameters(), twin.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        before = twin[0].weight.detach().clone()
        ours.step()
        sgd.step()
        left, values, right = torch.linalg.svd((before - twin[0].weight.data).flatten(1), full_matrices=False)
        values = values / values.norm()
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        twin[0].weight.data = 2 * before / before.norm() - 0.2 * (left * values @ right).view_as(before)
        torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_normalised_muon_rescales_only_convolutions_that_train():
    gain, filters = nn.Parameter(torch.full((4, 1, 1), 1e-6)), nn.Parameter(torch.ones(4, 3, 2, 2))
    gain.grad, filters.grad = torch.zeros_like(gain), torch.ones_like(filters)
    NormalizedMuon([{"params": [gain]}, {"params": [filters], "lr": 0}]).step()
    assert (gain == 1e-6).all()
    assert (filters == 1).all()


HEAD = {"layers": ["4"], "lr_scale": 10, "momentum": 0.5}


def test_a_group_has_its_own_rate_settings_and_span(colours):
    groups = {"head": HEAD, "early": {"layers": ["0.bias"], "schedule_share": 0.5}, "dropped": None}
    schedule = {"schedule__name": "polynomial", "schedule__power": 1, "schedule__warmup": 0}
    run = train_tiny(colours, optimizer__groups=groups, checkpointing__keep_every_steps=2, **schedule)
    saved = checkpoint(run.dir, "step_00000002")["optimizer_states"][0]["param_groups"]
    assert [(len(group["params"]), group["momentum"]) for group in saved] == [(1, 0.9), (1, 0.9), (2, 0.5)]
    assert [group["lr"] for group in saved] == pytest.approx([0.075, 0.05, 0.75])
    half, end = (checkpoint(run.dir, name)["state_dict"] for name in ("step_00000004", "last"))
    assert [key for key in end if end[key].equal(half[key])] == ["network.0.bias"]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"head": {"layers": ["fc"]}}, r"fc matches none of 0\.weight.*optimizer\.groups\.head=null"),
        ({"head": HEAD, "biases": {"layers": ["*.bias"]}}, r"4\.bias, which is in another group"),
        ({"head": HEAD | {"weight_decay": -5}}, r"optimizer\.groups\.head\.weight_decay=-5"),
        ({"head": HEAD | {"momentum": -1}}, r"optimizer\.groups\.head.*momentum"),
        ({"head": HEAD | {"lr": 1}}, "Give lr_scale"),
        ({"head": HEAD | {"momentun": 1}}, r"optimizer\.groups\.head\.momentun.*momentum"),
    ],
)
def test_a_bad_group_is_refused(groups, message, colours):
    with pytest.raises(RecipeError, match=message):
        train_tiny(colours, optimizer__groups=groups)


def test_another_optimizer_drops_the_groups():
    assert load_recipe("cifar10_airbench", {"optimizer.lr": 0.1}).optimizer.groups
    assert not load_recipe("cifar10_airbench", {"optimizer.name": "adamw"}).optimizer.groups
