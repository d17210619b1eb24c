"""The recipes that are too large to train, each beside its source's own script.

The script runs its whole schedule on a small network, with two steps to an epoch, while hooks record it. The recipe
then runs from the same weights on the same batches, in double precision so that rounding does not grow.
"""

import argparse
import io
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch
import torchvision
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.published.sources import Proof, imported
from lightning_recipes import load_recipe
from lightning_recipes.classification.augment import Mixed, for_training
from lightning_recipes.classification.task import Classification
from lightning_recipes.data.sampling import seed_generators
from lightning_recipes.engine.process import quiet_lightning
from lightning_recipes.networks.preprocessing import Normalize

CLASSES, COMPARED_STEPS, CROPS_OF_EACH_PHOTO = 4, 20, 6


def small_resnet(*_: Any, **__: Any) -> nn.Module:
    layers = [nn.Conv2d(3, 16, 4, 4, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [torchvision.models.resnet.BasicBlock(16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    network = nn.Sequential(*layers)
    network.add_module("fc", nn.Linear(16, CLASSES))
    return network


def small_transformer(*_: Any, drop_path_rate: float, **__: Any) -> nn.Module:
    sizes = {"img_size": 32, "patch_size": 16, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return VisionTransformer(num_classes=CLASSES, drop_path_rate=drop_path_rate, **sizes)


@dataclass
class Record:
    """What a run did. The lists have an entry for each step."""

    network: Any = None
    start: dict[str, Tensor] = field(default_factory=dict)
    after_20: Tensor | None = None
    settings: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The optimizer's class and settings, for each parameter."""
    rates: list[list[float]] = field(default_factory=list)
    images: list[Tensor] = field(default_factory=list)
    targets: list[Tensor] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    transform: Any = None

    def watch(self, network: nn.Module) -> nn.Module:
        self.network, self.start = network, {key: value.clone() for key, value in network.state_dict().items()}
        network.register_forward_pre_hook(self._before_forward)
        return network

    def _before_forward(self, network: nn.Module, inputs: tuple[Tensor]) -> None:
        if network is self.network and network.training:
            if len(self.images) == COMPARED_STEPS:
                self.after_20 = torch.cat([value.flatten() for value in network.state_dict().values()])
            self.images.append(inputs[0].clone())
            torch.manual_seed(len(self.images))  # For stochastic depth.

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
        self.rates.append([groups[weight]["lr"] for weight in self.network.parameters()])
        keys = ("weight_decay", "momentum", "nesterov", "betas", "eps")
        for name, weight in self.network.named_parameters():
            self.settings[name] = (type(optimizer).__name__, *map(groups[weight].get, keys))


@contextmanager
def _recording(record: Record) -> Iterator[None]:
    torch.set_default_dtype(torch.float64)
    with register_optimizer_step_pre_hook(record.before_step), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)


def record_source(script: Callable[[Path, Callable[..., nn.Module]], None], build: Any, batch: int) -> Record:
    """Runs a script on noise. It is given its data's folder, and a function that it is to build its network with."""
    record = Record()

    def sample(folder: Any, index: int) -> tuple[Tensor, int]:
        if Path(folder.root).name == "train":
            record.transform = folder.transform
            record.labels.append(folder.targets[index])
        return torch.randn(3, 32, 32), folder.targets[index]

    def note_loss(layer: nn.Module, inputs: tuple[Tensor, ...], loss: Tensor) -> None:
        if "CrossEntropy" in type(layer).__name__ and loss.requires_grad:
            record.targets.append(inputs[1])
            record.losses.append(loss.item())

    with tempfile.TemporaryDirectory() as folder, ExitStack() as held:
        for split, count in (("train", 2 * batch), ("val", CLASSES)):
            for number in range(count):
                (file := Path(folder, split, str(number % CLASSES), f"{number}.jpg")).parent.mkdir(0o777, True, True)
                file.touch()
        for context in (redirect_stdout(io.StringIO()), _recording(record)):
            held.enter_context(context)
        held.enter_context(register_module_forward_hook(note_loss))
        held.enter_context(mock.patch.object(torchvision.datasets.ImageFolder, "__getitem__", sample))
        held.enter_context(mock.patch("torch.cuda.synchronize"))
        seed_generators(0)
        script(Path(folder), lambda *args, **kwargs: record.watch(build(*args, **kwargs)))
    return record


def record_recipe(name: str, keys: dict[str, Any], build: Any, theirs: Record) -> Record:
    """Runs the recipe's module on the recorded batches. They were mixed already, so only the share is passed on."""
    record, config = Record(), load_recipe(name, keys)
    batches = list(zip(theirs.images, torch.tensor(theirs.labels).view(len(theirs.images), -1), strict=True))

    def as_recorded(images: Tensor, _: Any) -> Mixed:
        labels, targets = batches[len(record.losses)][1], theirs.targets[len(record.losses)]
        if targets.ndim == 1 or not len(rows := (labels != labels.roll(1)).nonzero()):
            return Mixed(images, 1.0)
        chances = targets[rows[0, 0]] - targets[rows[0, 0]].min()
        return Mixed(images, float(chances[labels[rows[0, 0]]] / chances.sum()))

    class Replay(pl.Callback):
        def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: dict[str, Any], _: int) -> None:
            batch["image"], batch["label"] = batches[trainer.global_step]

        def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, *_: Any) -> None:
            record.losses.append(outputs["loss"].item())

    task, network = Classification(config), build(**config.model.args)
    facts = task.facts_type(classes=list(map(str, range(CLASSES))))
    module = task.module(network, task.initial_spec().overridden(size=32), facts, training=True).double()
    network.load_state_dict(theirs.start)
    record.watch(network)
    with _recording(record), quiet_lightning(), mock.patch("lightning_recipes.classification.module.mix", as_recorded):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        limits = config.trainer.model_dump(include={"max_epochs", "gradient_clip_val"})
        trainer = pl.Trainer(accelerator="cpu", limit_val_batches=0, callbacks=[Replay()], **limits, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader([{"image": batches[0][0], "label": batches[0][1]}] * 2, None))
    return record


def crop_statistics(crop: Tensor) -> list[float]:
    """Brightness, contrast, colourfulness, sharpness, and the share of pixels that are the mean colour."""
    flat = (crop.abs().amax(0) < 0.02).float()
    return [float(each.mean()) for each in (crop, crop.std(), crop.std(0), crop.diff().abs(), flat)]


def augmentation_gap(name: str, transform: Any, photos: list[Path]) -> float:
    """Returns the largest difference between the two sides' mean statistics, in standard errors."""
    task = Classification(load_recipe(name))
    spec, augment, differences = task.initial_spec(), task.config.augment, []
    seed_generators(0)
    for photo in photos:
        image = Image.open(photo).convert("RGB")
        for _ in range(CROPS_OF_EACH_PHOTO):
            ours, theirs = Normalize(spec)(for_training(photo, spec, augment))[0], transform(image)
            assert ours.shape == theirs.shape, f"our crops are {ours.shape}, and theirs {theirs.shape}"
            differences.append(np.subtract(crop_statistics(ours), crop_statistics(theirs)))
    errors = np.std(differences, 0) / len(differences) ** 0.5
    return float(np.max(np.abs(np.mean(differences, 0)) / errors))


def compare(name: str, data: Path, theirs: Record, build: Any, keys: dict[str, Any]) -> Iterator[Proof]:
    ours = record_recipe(name, keys, build, theirs)
    assert ours.after_20 is not None
    gaps = {
        "rates": np.abs(np.divide(ours.rates, theirs.rates) - 1).max(),
        "losses": np.abs(np.subtract(ours.losses, theirs.losses)[:COMPARED_STEPS]).max(),
        "weights": (ours.after_20 - theirs.after_20).abs().max().item(),
    }
    same_groups = ours.settings == theirs.settings
    crops = augmentation_gap(name, theirs.transform, sorted(data.glob("imagenet-photos/train/*/*")))
    found = ", ".join(f"{what} {gap:.0e}" for what, gap in gaps.items())
    found = f"Apart by: {found}, crops {crops:.1f} standard errors. {'The same' if same_groups else 'Other'} groups"
    holds = same_groups and max(gaps.values()) < 1e-5 and crops < 3.5
    yield Proof(f"`{name}`, step by step", f"Its script's {len(theirs.rates):,} steps", found, holds)


def imagenet_resnet(data: Path, runs: Path) -> Iterator[Proof]:
    def script(folder: Path, build: Any) -> None:
        line = ["main.py", str(folder), "--arch=resnet50", "--batch-size=4", "--workers=0", "--no-accel"]
        with (
            imported(data / "examples/imagenet", "main") as main,
            mock.patch.multiple(main, save_checkpoint=mock.DEFAULT, accuracy=lambda *_, **__: torch.zeros(2, 1)),
            mock.patch.object(torchvision.models, "resnet50", build),
            mock.patch.object(sys, "argv", line),
        ):
            main.main()

    yield from compare("imagenet_resnet", data, record_source(script, small_resnet, 4), small_resnet, {})


V2_FLAGS = """--model resnet50 --lr 0.5 --lr-scheduler cosineannealinglr --lr-warmup-epochs 5 --lr-warmup-method linear
--auto-augment ta_wide --epochs 600 --random-erase 0.1 --weight-decay 0.00002 --norm-weight-decay 0.0
--label-smoothing 0.1 --mixup-alpha 0.2 --cutmix-alpha 1.0 --train-crop-size 176 --val-resize-size 232"""
"""The command that torchvision published with the weights, less the average and the sampler, which change no step."""
V2_EXACT = {"schedule.interval": "epoch", "optimizer.groups.head": {"layers": ["fc"], "weight_decay": 2e-5}}
"""The keys that the recipe's header gives for its two differences from that."""


def imagenet_resnet_v2(data: Path, runs: Path) -> Iterator[Proof]:
    def script(folder: Path, build: Any) -> None:
        line = [*V2_FLAGS.split(), f"--data-path={folder}", "--batch-size=4", "--workers=0", "--device=cpu"]
        with (
            imported(data / "vision/references/classification", "train") as main,
            mock.patch.object(main.utils, "accuracy", return_value=torch.zeros(2)),
            mock.patch.object(torchvision.models, "get_model", build),
        ):
            main.main(main.get_args_parser().parse_args([*line, "--output-dir="]))

    theirs = record_source(script, small_resnet, 4)
    for transform in theirs.transform.transforms.transforms:  # The header's third difference.
        if "TrivialAugment" in type(transform).__name__:
            transform.fill = [124, 116, 104]
    yield from compare("imagenet_resnet_v2", data, theirs, small_resnet, V2_EXACT)


def imagenet_deit(data: Path, runs: Path) -> Iterator[Proof]:
    def script(folder: Path, build: Any) -> None:
        sys.modules.update(models=mock.Mock(), models_v2=mock.Mock())  # They would replace timm's networks by name.
        # timm mixes a batch with its reverse, and we with its rotation. For two images those are the same.
        line = [f"--data-path={folder}", "--batch-size=2", "--num_workers=0", "--device=cpu", "--no-model-ema"]
        with (
            mock.patch("timm.data.transforms._pil_interp", create=True),  # timm has dropped it. Only DeiT III uses it.
            imported(data / "deit", "main") as main,
            mock.patch.object(main, "create_model", build),
            mock.patch.object(main, "build_dataset", with_few_classes(main.build_dataset)),
            mock.patch.object(main.utils, "get_world_size", return_value=512),  # It scales the rate to 1,024.
        ):
            # `const` erases with the mean colour, which is the header's difference.
            main.main(argparse.ArgumentParser(parents=[main.get_args_parser()]).parse_args([*line, "--remode=const"]))

    def with_few_classes(build_dataset: Any) -> Any:
        return lambda **arguments: (build_dataset(**arguments)[0], CLASSES)

    yield from compare("imagenet_deit", data, record_source(script, small_transformer, 2), small_transformer, {})
