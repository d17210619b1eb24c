import copy
import shutil

import pytest
import pytorch_lightning as pl
import torch
import torchvision
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_recipes import Interrupted, RecipeError, evaluate, load, load_recipe, train
from lightning_recipes.classification.data import ClassificationDataModule
from lightning_recipes.int8.module import Int8Module
from lightning_recipes.schema.spec import InputSpec
from support.classification import plain_network, tiny, train_tiny
from support.int8 import Residual, integers_of, large, on_two_ranks, short, train_float, train_from
from support.runs import CARRY_ON, assert_identical, logged, on_ranks, stop_at, weights

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
own_trainer = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def column(run, name):
    return [row[name] for row in logged(run) if name in row]


def from_masters(state):
    """Each layer's integers, by the formula."""
    masters = {key.removesuffix("master"): value for key, value in state.items() if key.endswith("master")}
    steps = {key: (w.flatten(1) / state[f"{key}scale"][:, None]).round().view_as(w) for key, w in masters.items()}
    return {f"{key.removeprefix('network.')}integers": q.clamp(-127, 127).to(torch.int8) for key, q in steps.items()}


@pytest.mark.parametrize("mode", ["qat", "wot", "admm"])
def test_a_result_has_all_three_accuracies_and_describes_the_saved_integers(mode, int8_runs, float_run):
    run = int8_runs[mode]
    assert run.metrics["val/top1_float"] == float_run.metrics["val/top1"]
    assert run.metrics["val/top1"] == run.metrics["val/top1_int8" if mode == "qat" else "val/top1_constrained"] > 0.8
    assert {"val/top1_int8", "val/top1_constrained", "val/top1_start"} < run.metrics.keys()
    assert evaluate(run.dir, {"trainer.accelerator": "cpu"}).metrics["val/loss"] == run.metrics["val/loss"]
    assert column(run, "train/large_weights")[0] > 0
    assert (sum(map(large, integers_of(weights(run, "best")).values())) == 0) == (mode != "qat")
    # In ADMM this is the hard projection at the end.
    assert_identical(integers_of(weights(run)), from_masters(weights(run)))


def test_scales_follow_the_weights_in_qat_and_stay_fixed_otherwise(int8_runs, float_run):
    start = weights(float_run, "best")["network.last.weight"].abs().max() / 127
    for mode in ("wot", "admm"):
        assert (weights(int8_runs[mode])["stored.last.scale"] == start).all()
    state = weights(train_from(float_run, "qat", quant__per_channel=True))
    assert torch.equal(state["stored.last.scale"], state["network.last.master"].abs().amax((1, 2, 3)) / 127)


def test_a_run_brings_its_network_crops_and_data(float_run, colours, tmp_path):
    config = load_recipe("imagenet_qat", {"init_from": float_run})
    assert (config.model.target, config.data.root, config.augment.flip) == ("support.int8.Residual", str(colours), 0)
    assert (config.data.batch_size, config.optimizer.lr, config.trainer.max_epochs) == (256, 1e-4, 20)
    other = load_recipe("imagenet_wot", {"init_from": float_run, "data.root": tmp_path, "augment.flip": 0.5})
    assert (other.data.root, other.augment.flip, other.model) == (str(tmp_path), 0.5, config.model)
    assert load_recipe("imagenet_admm", {"model.name": "vgg16"}).model.pretrained is True


def test_a_runs_held_out_images_stay_out_and_a_benchmark_stops_nothing(colours, tmp_path):
    run = train_float(colours, data__split_seed=7, checkpointing__best="last", trainer__max_epochs=1)
    config = load_recipe("imagenet_wot", {"init_from": run, "data.root": tmp_path})
    assert (config.data.split_seed, config.checkpointing.best, config.quant.target) == (7, "last", None)


def test_an_inherited_config_is_data_and_needs_trust_to_name_code(float_run):
    content = torch.load(float_run.dir / "checkpoints/best.ckpt", weights_only=True)
    content["lightning_recipes"]["config"]["model"]["args"] = {"text": "${oc.env:HOME} \\${seed}"}
    torch.save(content, "other.ckpt")
    with pytest.raises(RecipeError, match="trust=true"):
        load_recipe("imagenet_qat", {"init_from": "other.ckpt"})
    config = load_recipe("imagenet_qat", {"init_from": "other.ckpt"}, trust=True)
    assert config.model.args == {"text": "${oc.env:HOME} \\${seed}"}


def test_throttling_from_a_qat_run_aims_at_that_runs_score(int8_runs):
    run = train_from(int8_runs["qat"], "wot", trainer__max_epochs=1)
    assert run.metrics["val/top1_start"] == int8_runs["qat"].metrics["val/top1"]
    assert load(run.dir).classes == ["blue", "green", "red"]


def test_throttling_from_a_qat_run_keeps_its_kind_of_scales_and_spares_a_frozen_layer(colours):
    settings = tiny(colours, model__args={"widths": [4]}, quant={"mode": "qat", "per_channel": True})
    del settings["model._target_"]
    first = train("demo_int8", settings | {"model.name": "cifarnet"})  # Its first layer is frozen.
    before, after = weights(first, "best"), weights(train_from(first, "wot", trainer__max_epochs=1))
    step = after["network.stem.0.scale"].max()
    torch.testing.assert_close(after["network.stem.0.master"], before["network.stem.0.master"], rtol=0, atol=step / 2)
    assert len(after["network.stem.0.scale"].unique()) > 1


def test_throttling_validates_five_times_an_epoch_and_stops_at_its_target(float_run):
    settings = short(init_from=float_run, data__batch_size=4, trainer__limit_train_batches=10, trainer__max_epochs=9)
    del settings["quant.target"], settings["trainer.val_check_interval"]
    run = train("imagenet_wot", settings)
    *earlier, last = column(run, "val/top1")
    assert all(score < run.metrics["val/top1_start"] <= last for score in earlier or [0])
    assert (run.result.status, run.result.step) == ("finished", 2 * len([*earlier, last]))
    assert train(resume=run.dir).result.step == run.result.step < 90
    unstopped = train("imagenet_wot", settings | {"quant.target": None, "trainer.max_epochs": 1})
    assert len(column(unstopped, "val/top1_int8")) == 5


def test_the_admm_penalty_has_its_formulas_gradient_and_updates():
    torch.manual_seed(0)
    module = Int8Module(plain_network(3), spec=InputSpec(size=(8, 8)), quant={"mode": "admm", "beta": 0.7})
    batch, masters = (torch.randn(4, 3, 8, 8), torch.tensor([0, 1, 2, 0])), [layer.master for layer in module.layers]
    for tensor in module.admm.parameters():
        tensor.normal_(0, 0.1)
    whole = torch.autograd.grad(module.losses(batch)["loss"], masters)
    plain = torch.autograd.grad(functional.cross_entropy(module(batch[0]), batch[1]), masters)
    for w, z, u, first, second in zip(masters, module.admm.z, module.admm.u, whole, plain, strict=True):
        torch.testing.assert_close(first - second, 0.7 * (w - z + u))

    w, u, scale = masters[0].detach().flatten(), module.admm.u[0].flatten().clone(), module.layers[0].scale[0]
    residuals = module.admm.update()
    last = torch.arange(len(w)) % 8 == 7
    z = torch.where(last, (w + u).clamp(-127 * scale, 127 * scale), (w + u).clamp(-64 * scale, 63 * scale))
    torch.testing.assert_close((module.admm.z[0].flatten(), module.admm.u[0].flatten()), (z, u + w - z))
    gaps = torch.cat([(w - z).flatten() for w, z in zip(masters, module.admm.z, strict=True)])
    torch.testing.assert_close(residuals["primal_residual"], gaps.norm())


def test_admm_leaves_under_a_tenth_of_the_large_weights_that_no_penalty_does(float_run):
    settings = {
        "data__batch_size": 2,
        "optimizer__lr": 0.002,
        "trainer__max_epochs": 4,
        "trainer__limit_val_batches": 2,
    }
    free, drawn = (train_from(float_run, "admm", quant__beta=beta, **settings) for beta in (0, 10))
    assert column(drawn, "val/large_weights")[-1] < column(free, "val/large_weights")[-1] / 10
    residuals = column(drawn, "train/primal_residual")
    assert len(residuals) == len(column(drawn, "train/dual_residual")) == 4 * 5
    assert residuals[-1] < residuals[0] / 10


@pytest.mark.parametrize(("mode", "step"), [("qat", 3), ("wot", 4), ("admm", 5)])
def test_a_resumed_run_equals_the_unbroken_one(mode, step, float_run, int8_runs):
    shutil.copytree(float_run, "origin")
    with pytest.raises(Interrupted):
        train_from("origin", mode, quant__beta=10, run_dir="run", **stop_at(step))
    shutil.rmtree("origin")
    run = train(resume="run", overrides=CARRY_ON)
    assert_identical(weights(run), weights(int8_runs[mode]))
    assert logged(run) == logged(int8_runs[mode])


def test_the_demo_resumes_in_its_float_phase_and_picks_its_best_after_it(colours):
    settings = tiny(colours, trainer__max_epochs=3, model__args={"widths": [4]})
    del settings["model._target_"]
    settings["model.name"] = "cifarnet"  # Its first layer is frozen.
    unbroken = train("demo_int8", settings)
    with pytest.raises(Interrupted):
        train("demo_int8", settings | {"run_dir": "run"} | stop_at(5))
    assert len(load("run").predict(colours / "val/red/000.png")) == 1
    run = train(resume="run", overrides=CARRY_ON)
    assert_identical(weights(run), weights(unbroken))
    assert logged(run) == logged(unbroken)
    assert [row["step"] for row in logged(run) if "val/top1" in row] == [run.result.best_step] == [12]
    assert column(run, "val/top1_float")[1] == run.metrics["val/top1_float"]
    assert weights(run)["network.stem.0.master"].unique().numel() == 9  # As it was built: nothing was clamped.


@pytest.mark.slow
def test_two_ranks_stay_identical_and_find_the_ranges_that_one_does(float_run, colours):
    plain = train_tiny(colours)
    alone = train_from(plain, "qat", quant__range_momentum=0.5, optimizer__lr=0)
    results = on_ranks(2, on_two_ranks, float_run, plain, colours)
    assert {results[mode].result.step for mode in ("wot", "admm")} == {4}
    torch.testing.assert_close(weights(results["qat"]), weights(alone))
    assert results["qat"].metrics == pytest.approx(alone.metrics, abs=1e-4)
    assert_identical(weights(results["resumed"]), weights(results["unbroken"]))


@own_trainer
@pytest.mark.parametrize("mode", ["qat", "wot", "admm"])
def test_evaluation_changes_no_state_under_the_users_own_trainer(mode, colours):
    data = ClassificationDataModule(colours, batch_size=12, image_size=12)
    module = Int8Module(Residual(3), spec=data.spec, quant={"mode": mode, "target": None})
    trainer = pl.Trainer(max_epochs=2, check_val_every_n_epoch=2, num_sanity_val_steps=0, **QUIET)
    trainer.fit(module, data)

    def everything():
        return dict(module.named_parameters()) | dict(module.named_buffers())

    before = copy.deepcopy(everything())
    bright = DataLoader(TensorDataset(torch.randn(8, 3, 12, 12) * 100, torch.zeros(8)), 4)
    [scores] = trainer.validate(module, bright, verbose=False)
    assert scores["val/count"] == 8
    assert_identical(everything(), before)


@pytest.mark.parametrize(
    ("name", "size", "mode"),
    [
        ("resnet18", 32, "admm"),
        ("vgg11_bn", 32, "wot"),
        ("alexnet", 64, "wot"),
        ("squeezenet1_0", 32, "qat"),
        ("inception_v3", 299, "qat"),
    ],
)
def test_a_step_of_each_family_runs_on_the_meta_device(name, size, mode):
    with torch.device("meta"):
        network = torchvision.models.get_model(name, **({"init_weights": False} if "inception" in name else {}))
    module = Int8Module(network, spec=InputSpec(size=(size, size)), quant={"mode": mode}).to("meta")
    batch = module.spec.example(2).to("meta"), torch.zeros(2, device="meta")
    module.training_step(batch, 0).backward()
    module.after_step()
    assert all(parameter.grad.is_meta for parameter in module.network.parameters())


def test_mixing_distillation_accumulation_and_half_precision_work(float_run):
    tricks = {"augment__mixup": 0.2, "teacher__checkpoint": float_run, "trainer__accumulate_grad_batches": 2}
    run = train_from(float_run, "wot", trainer__precision="bf16", **tricks)
    assert column(run, "train/loss_soft")
    assert run.metrics["val/top1"] > 0.8


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"ema.decay": 0.99}, "ema.decay cannot be used with int8"),
        ({"head.probe": True}, "head.probe cannot"),
        ({"quant.target": 0.7}, "needs quant.mode=wot"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, words):
    with pytest.raises(RecipeError, match=words):
        load_recipe("imagenet_qat", overrides)
