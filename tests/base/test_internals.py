"""Each private part that we use still does what we rely on. After a failure here, mend `base/internals.py`."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import MaxMetric
from torchvision.transforms import v2

from lightning_recipes import RecipeError
from lightning_recipes.base import internals, ranks
from support.runs import on_each
from support.tasks import own_trainer


def test_the_bases_of_the_norms():
    assert all(issubclass(kind, internals.BatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm))
    assert issubclass(nn.InstanceNorm2d, internals.NormBase)
    assert not issubclass(nn.InstanceNorm2d, internals.BatchNorm)


def test_kernels_for_lists():
    tensors = [torch.ones(2), torch.ones(1)]
    internals.copy_each_(tensors, [torch.tensor([2.0, 3.0]), torch.tensor([4.0])])
    internals.multiply_each_(tensors, torch.tensor(2.0))
    internals.zero_each_(tensors[1:])
    assert torch.cat(tensors).tolist() == [4, 6, 0]


def test_small_things_of_torch():
    with pytest.raises(RuntimeError, match="our words"):
        internals.assert_on_device(torch.tensor(False), "our words")
    assert [internals.unscales(torch.optim.SGD([torch.ones(1)], fused=on)) for on in (True, False)] == [True, False]
    assert internals.cpu_has_bf16() in (True, False)
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    internals.stored_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [6, 0, 0]
    buffers = internals.buffers_by_name(norm := nn.BatchNorm1d(1))
    norm.running_mean = torch.ones(1)
    assert buffers["running_mean"] is norm.running_mean


@pytest.mark.parametrize(
    "form", [torch.clone, torch.Tensor.bfloat16, torch.Tensor.to_sparse, torch.t, lambda t: t.repeat(99, 9)]
)
@pytest.mark.parametrize("value", [3.0, torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_found_and_nothing_is_changed(form, value):
    tensors = [torch.ones(40), form(torch.tensor([[1.0, 2.0], [value, 0.0]])), torch.empty(0), torch.tensor(0.1)]
    before = copy.deepcopy(tensors)
    assert internals.any_not_finite(tensors, torch.device("cpu")) == (value != 3)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_step_can_be_skipped(kind):
    weight = nn.Parameter(torch.ones(1))
    weight.grad, first, second = torch.ones(1), kind([weight], fused=True), kind([weight], fused=True)
    internals.skip_fused_step(first, torch.tensor(1.0))
    internals.share_loss_scaling(first, second)
    second.step()
    assert weight == 1
    internals.skip_fused_step(second, torch.tensor(0.0))
    second.step()
    assert weight < 1


@on_each(2)
def test_ddp_leaves_a_named_parameter_alone():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].weight.data.fill_(ranks.rank())
    internals.keep_out_of_ddp(model, ["0.weight"])
    DistributedDataParallel(model)(torch.tensor([ranks.rank() + 1.0])).backward()
    assert (model[0].weight.item(), model[0].weight.grad.item()) == (ranks.rank(), ranks.rank() + 1)


@on_each(2)
def test_a_group_counts_its_collectives():
    before = internals.collectives_entered(torch.distributed.group.WORLD)
    ranks.any_rank(True)
    assert internals.collectives_entered(torch.distributed.group.WORLD) == before + 1


def test_an_apple_gpus_assertion_runs_on_the_host():
    class OnAppleGpu:
        is_mps = True

        def cpu(self):
            return torch.tensor(False)

    with pytest.raises(RuntimeError, match="our words"):
        internals.assert_on_device(OnAppleGpu(), "our words")


def test_only_calls_with_gradients_are_compiled():
    graphs, network = [], nn.Sequential(nn.Linear(1, 1))
    internals.compile_training_calls(network, backend=lambda graph, inputs: graphs.append(graph) or graph)
    with torch.no_grad():
        expected = network(torch.ones(1))
    copy.deepcopy(network)(torch.ones(1))
    assert not graphs
    assert (network(torch.ones(1)), len(graphs)) == (expected, 1)


def test_a_policy_tells_its_draws():
    steps = internals.policy_draws(v2.RandAugment(num_ops=3), torch.zeros(3, 8, 8, dtype=torch.uint8))
    assert [(type(name), type(amount)) for name, amount in steps] == [(str, float)] * 3


def test_a_metric_tells_its_reductions():
    assert internals.reductions(MaxMetric())["max_value"](torch.tensor([1, 3])) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightnings_loop():
    seen = {"accumulating": [], "batches": []}

    class Watch(pl.Callback):
        def on_fit_start(self, trainer, module):
            internals.load_validation_data(trainer)
            seen["start"] = (
                internals.next_step(trainer),
                trainer.num_val_batches,
                internals.trainer_of(module) is trainer,
            )

        def on_load_checkpoint(self, trainer, module, checkpoint):
            checkpoint["global_step"] = 3
            checkpoint["loops"]["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"][
                "total"
            ]["completed"] = 3
            internals.set_loop_position(checkpoint, steps_per_epoch=2, passes=2)

        def on_after_backward(self, trainer, module):
            seen["accumulating"].append(internals.is_accumulating(trainer))

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            seen["batches"].append((trainer.current_epoch, batch_idx))

    assert internals.trainer_of(BoringModel()) is None
    (first := own_trainer(max_steps=1)).fit(BoringModel())
    first.save_checkpoint("first.ckpt")
    own_trainer(callbacks=Watch(), accumulate_grad_batches=2, limit_val_batches=5).fit(
        BoringModel(), ckpt_path="first.ckpt"
    )
    assert seen == {"start": (3, [5], True), "accumulating": [True, False], "batches": [(1, 2), (1, 3)]}


def test_spandrel_tells_how_it_calls_a_network():
    from spandrel import ImageModelDescriptor

    def described(**call):
        return ImageModelDescriptor(nn.Identity(), {}, None, "SR", [], True, True, 1, 3, 3, **call)

    assert internals.special_call(described()) is None
    assert internals.special_call(described(call_fn=on_each)) is on_each


def test_a_part_that_is_gone_names_the_library(monkeypatch):
    monkeypatch.delattr(torch, "_assert_async")
    with pytest.raises(RecipeError, match=r"(?s)torch 2\.\S+ has changed a private part.*_assert_async.*Install torch"):
        internals.assert_on_device(torch.tensor(True), "")
    with pytest.raises(RecipeError, match=r"torchvision \S+ has changed"):
        internals.policy_draws(nn.Identity(), torch.zeros(3, 4, 4))
