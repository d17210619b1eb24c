"""Distillation: a frozen network whose outputs the student learns."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.classification.config import DistillationConfig, TeacherConfig
from lightning_recipes.classification.imagenet import synsets
from lightning_recipes.classification.networks import NETWORKS, teacher_architecture
from lightning_recipes.classification.starting_head import StartingHead
from lightning_recipes.networks.architecture import Architecture
from lightning_recipes.networks.checkpoints import read_checkpoint
from lightning_recipes.networks.features import all_logits, digest
from lightning_recipes.networks.probing import choose_memory_format
from lightning_recipes.networks.weights import Weights, build_for, load_weights, read_weights
from lightning_recipes.networks.zoo import find_architecture
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec


class Teacher:
    """A frozen network to distil from.

    It is not a `Module`, so no optimizer, checkpoint, DDP wrapper or call of `train()` ever reaches it.

    Args:
        network: A trained classifier with the student's classes, in the same order.
        spec: Its input. Batches of another size are resized for it.
        **loss: `temperature`, `hard_weight` and `cache`, as under `teacher` in a recipe.
    """

    def __init__(self, network: nn.Module, spec: InputSpec, **loss: float) -> None:
        self.network, self.spec = network.eval().requires_grad_(False), spec
        self.config = checked(DistillationConfig, loss, "teacher.")
        self.normalize = choose_memory_format(network, spec)

    @cached_property
    def fingerprint(self) -> str:
        """Tells a resumed run whether these are the weights that it started with."""
        return digest(self.network.state_dict().values())

    @torch.no_grad()
    def logits(self, pixels: Tensor) -> Tensor:
        """Returns the teacher's logits for floats in [0, 1]."""
        if self.normalize.scale.device != pixels.device:
            self.network.to(pixels.device)
            self.normalize.to(pixels.device)
        if self.spec.size and pixels.shape[2:] != self.spec.size:
            pixels = functional.interpolate(pixels, self.spec.size, mode="bilinear", antialias=True)
        return all_logits(self.network(self.normalize(pixels)))[0]

    def losses(self, hard: Tensor, student: Tensor, pixels: Tensor) -> dict[str, Tensor]:
        """The whole loss and its two parts, from the student's cross-entropy and logits."""
        return self.blended(hard, self.soft_loss(student, self.logits(pixels)))

    def tag_losses(self, hard: Tensor, student: Tensor, pixels: Tensor) -> dict[str, Tensor]:
        """Returns what `losses` does, with each tag of each image as a choice between yes and no."""
        return self.blended(hard, self.soft_loss(student, self.logits(pixels), multi_label=True))

    def soft_loss(self, student: Tensor, teacher: Tensor, multi_label: bool = False) -> Tensor:
        """Returns T²·KL(teacher ‖ student), from the logits of both."""
        temperature = self.config.temperature
        pair = (functional.pad(each.reshape(-1, 1), (0, 1)) if multi_label else each for each in (student, teacher))
        ours, theirs = ((logits.float() / temperature).log_softmax(1) for logits in pair)
        return temperature**2 * functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    def blended(self, hard: Tensor, soft: Tensor) -> dict[str, Tensor]:
        weight = self.config.hard_weight
        return {"loss": weight * hard + (1 - weight) * soft, "loss_hard": hard, "loss_soft": soft}


def build_teacher(
    config: TeacherConfig, classes: Sequence[str], student: InputSpec, multi_label: bool = False
) -> Teacher:
    """The teacher's outputs are matched to the student's `classes` by name, where its weights have names."""
    if config.checkpoint:
        network, spec, known = _from_run(Path(config.checkpoint), classes, multi_label)
    else:
        architecture = teacher_architecture(config)
        # A file alone says nothing of its preprocessing.
        spec = architecture.spec_for_file() or student
        if config.init_from:
            network, known = _from_file(architecture, Path(config.init_from), classes, spec)
        elif (head := StartingHead.published(architecture, str(config.name))).is_named:
            _require_same(known := head.names, classes, f"teacher.name={config.name}")
            network = architecture.build(len(classes), spec, pretrained=True, keep_head=True)
        else:
            raise RecipeError(
                f"teacher.name={config.name} has no head for ImageNet's 1,000 classes, nor one with class names. "
                "Fine-tune it on this data, and give that run as teacher.checkpoint=RUN."
            )
    if list(known) != list(classes):
        network = _Renumbered(network, [known.index(name) for name in classes])
    return Teacher(network, spec, **config.model_dump(include=set(DistillationConfig.model_fields)))


class _Renumbered(nn.Module):
    """A classifier whose outputs come in another order."""

    def __init__(self, network: nn.Module, order: Sequence[int]) -> None:
        super().__init__()
        self.network, self.order = network, nn.Buffer(torch.tensor(order), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return all_logits(self.network(images))[0][:, self.order]


def _from_run(path: Path, classes: Sequence[str], multi_label: bool) -> tuple[nn.Module, InputSpec, Sequence[str]]:
    """`train` has checked that the network's code is trusted. Nothing else of the stored config is used."""
    checkpoint = read_checkpoint(path)
    saved = checkpoint.description
    if (task := saved.config.get("task")) != "classification":
        raise RecipeError(f"teacher.checkpoint={path} is a run of the task {task}, not of classification.")
    if saved.facts.get("multi_label", False) != multi_label:
        raise RecipeError(f"teacher.checkpoint={path} and the student differ in data.multi_label.")
    _require_same(saved.facts["classes"], classes, f"teacher.checkpoint={path}")
    architecture = find_architecture(checked(ModelConfig, saved.config["model"], "teacher."), NETWORKS, "teacher")
    network = build_for(
        checkpoint.weights, checkpoint.path, lambda: architecture.build(len(classes), saved.spec, pretrained=False)
    )
    load_weights(network, Weights(checkpoint.path, checkpoint.weights))
    return network, saved.spec, saved.facts["classes"]


def _from_file(
    architecture: Architecture, path: Path, classes: Sequence[str], spec: InputSpec
) -> tuple[nn.Module, Sequence[str]]:
    weights = read_weights(path)
    if weights.description:
        raise RecipeError(f"teacher.init_from={path} is one of our checkpoints. Give it as teacher.checkpoint.")
    head, count = StartingHead.in_file(weights, architecture), len(classes)
    if head.is_named:
        _require_same(head.names, classes, f"teacher.init_from={path}")
    network = architecture.build(count, spec, pretrained=False)
    try:
        load_weights(network, weights)
    except RecipeError:
        raise RecipeError(
            f"The weights in {path} do not fit the teacher with this data's {count:,} classes. Check teacher.name "
            "and teacher.args, and that the file was trained on the same classes."
        ) from None
    return network, head.names if sorted(head.names) == sorted(classes) else classes


def _require_same(known: Sequence[str], classes: Sequence[str], source: str) -> None:
    if sorted(known) == sorted(classes):
        return
    differences = {
        "Only the teacher has": sorted(set(known) - set(classes)),
        "Only the student has": sorted(set(classes) - set(known)),
    }
    found = " ".join(f"{who} {format_truncated(names)}." for who, names in differences.items() if names)
    if list(known) == list(synsets()) and set(classes) <= set(known):
        fix = "Give the student all of ImageNet's outputs with data.num_classes=1000."
    else:
        fix = "Train a teacher on this data, and give it as teacher.checkpoint=RUN."
    raise RecipeError(f"{source} does not share the student's class list. {found} {fix}")
