"""Each task's step, with each option, on stand-ins for a GPU.

Fake CUDA tensors follow CUDA's own autocast rules but cannot run backward, so that and the optimizer run on `meta`.
"""

import re
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_recipes.classification import ClassificationModule
from lightning_recipes.classification.teacher import Teacher
from lightning_recipes.core.optimization import build_optimizer
from lightning_recipes.engine.callbacks.nonfinite import StepUndo
from lightning_recipes.schema.optimizer import OptimizerConfig
from lightning_recipes.schema.spec import InputSpec
from support.classification import noisy_network, plain_network
from support.devices import fake, on_fake_cuda
from support.hub import write_model
from support.super_resolution import perceptual_keys
from support.tasks import CASES, own_trainer

pytestmark = pytest.mark.filterwarnings("ignore")
BY_NAME = {case.name: case for case in CASES}
OPTIONS = [
    *((case.name, {}) for case in CASES),
    *((name, {"loss": {"_target_": "torch.nn.CrossEntropyLoss"}}) for name in ("classification", "int8", "reid")),
    ("super_resolution", {"loss": {"_target_": "torch.nn.MSELoss"}}),
    ("classification", {"augment": {"mixup": 0.2}, "loss": {"label_smoothing": 0.1}, "ema": {"decay": 0.9}}),
    ("classification", {"augment": {"cutmix": 1.0}, "freeze_batchnorm": True}),
    ("classification", {"augment": {"mixup": 0.2}, "teacher": True}),
    ("int8", {"quant": {"mode": "qat", "per_channel": True}, "teacher": True}),
    ("int8", {"quant": {"mode": "wot"}}),
    ("int8", {"quant": {"mode": "admm"}}),
    ("reid", {"head": {"name": "am_softmax"}, "loss": {"triplet_weight": 1, "label_smoothing": 0.1}}),
    ("reid", {"head": {"name": "arcface", "sample_rate": 0.5}, "loss": {"label_smoothing": 0.1}}),
    ("reid", {"head": {"sharded": False}, "scoring": {"flip": True}}),
    ("classification", {"loss": {"_target_": "torch.nn.functional.cross_entropy", "weight": [1, 2, 3]}}),
    ("classification", {"loss": partial(torch.nn.functional.cross_entropy, weight=torch.ones(3))}),
    ("classification", {"scoring": {"flip": True, "shift": 1}}),
    ("super_resolution", {"train_in_fp32": True}),
    ("super_resolution", {"loss": {"perceptual_weight": 1, "gan_weight": 0.1}, "discriminator": {"width": 2}}),
    ("super_resolution", {"network": "fsrcnn", "loss": {"_target_": "lightning_recipes.super_resolution.LumaMSELoss"}}),
    ("super_resolution", {"network": {"name": "edsr", "args": {"blocks": 1, "width": 4}}}),
    (
        "super_resolution",
        {
            "network": {"name": "rcan", "args": {"groups": 1, "blocks": 1, "width": 16}},
            "schedule": {"tail_only_steps": 9},
        },
    ),
]
each_option = pytest.mark.parametrize(
    ("task", "options"), OPTIONS, ids=lambda value: re.sub(" at 0x\\w+", "", str(value))
)


def after_one_step(task, options):
    """A module that has been through the start of training on the CPU, all its networks, and a batch."""
    case, options = BY_NAME[task], dict(options)
    if teacher := options.get("teacher") and Teacher(plain_network(3), InputSpec(size=(12, 12))):
        options["teacher"] = teacher
    if "discriminator" in options:
        options["perceptual"] = perceptual_keys(Path.cwd())
    module = case.kind(options.pop("network", case.arguments[0]), case.arguments[1], **options)
    own_trainer(max_steps=1, limit_val_batches=0).fit(module, case.loader())
    module.zero_grad()
    module.step_values = {}
    beside = teacher or getattr(module, "perceptual", None)
    return module, [module, *([beside.network, beside.normalize] if beside else [])], next(iter(case.loader()))


def upkeep(module):
    if getattr(module, "ema", None):
        module.ema.update(module.network, 2)
    if hasattr(module, "after_step"):
        module.after_step()


@each_option
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_forward_pass_stays_on_a_gpu_under_autocast(task, options, dtype):
    module, networks, batch = after_one_step(task, options)
    module._device, seen = torch.device("cuda", 0), []
    first = next(layer for layer in module.network.modules() if isinstance(layer, torch.nn.Conv2d))
    first.register_forward_hook(lambda layer, given, output: seen.append(output.dtype))
    with on_fake_cuda(networks, dtype):
        loss = module.training_step([fake(part) for part in batch], 0)
        upkeep(module)
        with torch.no_grad():
            assert module.eval().scored_output(fake(batch[0])).is_cuda
    assert (loss.is_cuda, loss.dtype, loss.requires_grad) == (True, torch.float32, True)
    assert seen[0] == (torch.float32 if options.get("train_in_fp32") else dtype)


@each_option
def test_the_backward_pass_never_reads_from_the_device(task, options):
    module, networks, batch = after_one_step(task, options)
    for network in networks:
        network.to("meta")
    module.training_step([part.to("meta") for part in batch], 0).backward()
    upkeep(module)
    assert {weight.grad.device.type for weight in module.parameters() if weight.grad is not None} == {"meta"}


@pytest.mark.parametrize("name", ["lamb", "muon", "normalized_muon"])
def test_an_unfused_step_and_its_undoing_never_read_from_the_device(name):
    network = noisy_network(3).to("meta")
    optimizer = build_optimizer([{"params": list(network.parameters())}], OptimizerConfig(name=name))
    network(torch.empty(2, 3, 8, 8, device="meta")).sum().backward()
    optimizer.step()
    undo = StepUndo(optimizer, torch.empty((), dtype=torch.bool, device="meta"))
    optimizer.step()
    undo()
    assert len(undo.before) > len(list(network.parameters()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("network", ["dinov2", "vit", "resnet", "airbench"])
def test_tags_and_features_of_each_kind_of_network_stay_on_a_gpu(network, dtype, tmp_path):
    """`head.fit`, `audit` and confidence all take their features so."""
    if network != "airbench":
        write_model(tmp_path, network)
    spec = InputSpec(size=(32, 32))
    module = ClassificationModule(network if network == "airbench" else str(tmp_path), 3, spec=spec, multi_label=True)
    module._device = torch.device("cuda", 0)
    with on_fake_cuda([module], dtype):
        images, tags = fake(spec.example().expand(2, -1, -1, -1).contiguous()), fake(torch.empty(2, 3).byte())
        assert module.losses((images, tags))["loss"].is_cuda
        assert (module.features(images).is_cuda, module.features(images).dtype) == (True, torch.float32)


@pytest.mark.parametrize("mps", [False, True])
def test_a_machine_with_an_apple_gpu_has_no_channels_last(mps, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    module = ClassificationModule(plain_network(3))
    images = torch.zeros(2, 8, 8, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    assert module.network[0].weight.is_contiguous() == module.normalize(images).is_contiguous() == mps


def test_a_functions_class_weights_follow_a_true_precision():
    case, loss = BY_NAME["classification"], partial(torch.nn.functional.cross_entropy, weight=torch.ones(3))
    trainer = own_trainer(max_steps=1, limit_val_batches=0, precision="bf16-true")
    trainer.fit(case.module(loss=loss), case.loader())
    assert trainer.callback_metrics["train/loss"].isfinite()
