import pytest
import torch

from lightning_recipes import RecipeError, Run, train
from lightning_recipes.engine.callbacks import nonfinite
from support.classification import tiny
from support.devices import Reads
from support.faults import callback
from support.runs import assert_identical, checkpoint, logged, weights


@pytest.mark.parametrize("where", ["forward", "gradient"])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"optimizer__name": "lamb", "trainer__accumulate_grad_batches": 2},
        {"trainer__precision": "bf16", "trainer__gradient_clip_val": 1.0},
        {"trainer__precision": 16, "optimizer__loss_scale": 64},
    ],
)
def test_a_non_finite_step_changes_nothing_and_is_counted(where, more, colours):
    settings = tiny(colours, "noisy_network", checkpointing__keep_every_steps=1, **more)
    run = train("demo_classify", settings | callback("Poison", steps=[3], where=where))
    before, after, later = (weights(run, f"step_{step:08d}") for step in (2, 3, 4))
    del before["network.1.num_batches_tracked"], after["network.1.num_batches_tracked"]
    assert_identical(after, before)
    assert_identical(*(checkpoint(run, f"step_{step:08d}")["optimizer_states"][0]["state"] for step in (2, 3)))
    assert not torch.equal(later["network.0.weight"], after["network.0.weight"])
    assert all(tensor.isfinite().all() for tensor in weights(run).values())
    assert logged(run)[-1]["train/skipped_steps"] == 1


@pytest.mark.parametrize("epochs", [3, 30], ids=["to the end", "past the limit"])
def test_repeated_ones_stop_the_run_and_keep_the_last_good_checkpoint(epochs, colours):
    settings = tiny(colours, run_dir="run", trainer__max_epochs=epochs)
    with pytest.raises(RecipeError, match=f"not finite in {min(20, epochs * 4 - 4)} steps in a row"):
        train("demo_classify", settings | callback("Poison", steps=list(range(5, 200))))
    assert (Run("run").result.status, checkpoint("run")["global_step"]) == ("failed", 4)


def test_a_fixed_loss_scale_that_always_overflows_fails_the_run(colours):
    with pytest.raises(RecipeError, match=r"optimizer\.loss_scale"):
        train("demo_classify", tiny(colours, trainer__precision=16, optimizer__loss_scale=1e9))


def test_running_out_of_memory_names_the_keys_that_help(colours):
    with pytest.raises(RecipeError, match=r"(?s)Out of memory.*accumulate_grad_batches.*data\.batch_size"):
        train("demo_classify", tiny(colours) | callback("Greedy"))


@pytest.mark.parametrize(
    ("more", "waits"),
    [
        ({"optimizer__name": "lamb"}, 1),
        ({"optimizer__name": "muon"}, 1),
        ({"trainer__precision": "bf16", "trainer__gradient_clip_val": 1.0}, 0),
    ],
    ids=["lamb", "muon", "clipped"],
)
def test_on_a_gpu_the_guard_skips_a_step_without_reading_its_flag(more, waits, colours, monkeypatch):
    """An unfused optimizer's first step is the exception."""
    reads, decide = Reads(), nonfinite.NonFiniteGuard.on_before_optimizer_step

    def counted(*arguments):
        with reads:
            decide(*arguments)

    monkeypatch.setattr(nonfinite, "_is_on_host", lambda module: False)
    monkeypatch.setattr(nonfinite.NonFiniteGuard, "on_before_optimizer_step", counted)
    settings = tiny(colours, "noisy_network", checkpointing__keep_every_steps=1, **more)
    run = train("demo_classify", settings | callback("Poison", steps=[3]))
    assert reads.count == waits
    before, after, later = (checkpoint(run, f"step_{step:08d}") for step in (2, 3, 4))
    for each in (before, after):
        del each["state_dict"]["network.1.num_batches_tracked"]
        for state in each["optimizer_states"][0]["state"].values():
            state.pop("step", None)
    assert_identical(after["state_dict"], before["state_dict"])
    assert_identical(after["optimizer_states"][0]["state"], before["optimizer_states"][0]["state"])
    assert not torch.equal(later["state_dict"]["network.0.weight"], after["state_dict"]["network.0.weight"])
    assert logged(run)[-1]["train/skipped_steps"] == 1


@pytest.mark.parametrize("precision", [16, "bf16"])
def test_a_fused_optimizer_is_clipped_as_a_plain_one_is(precision, colours):
    settings = tiny(colours, trainer__precision=precision, trainer__gradient_clip_val=0.1, optimizer__loss_scale=64)
    fused, plain = (train("demo_classify", settings | more) for more in ({}, {"optimizer.fused": False}))
    assert [checkpoint(run)["optimizer_states"][0]["param_groups"][0]["fused"] for run in (fused, plain)] == [
        True,
        False,
    ]
    torch.testing.assert_close(weights(fused), weights(plain), rtol=1e-3, atol=1e-4)
