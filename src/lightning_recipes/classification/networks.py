"""Our own small networks, and building any classifier."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.classification.config import ONE_TEACHER, TeacherConfig
from lightning_recipes.networks.architecture import Architecture
from lightning_recipes.networks.layers import freeze
from lightning_recipes.networks.zoo import FAMILIES, find_architecture
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.section import checked
from lightning_recipes.schema.spec import InputSpec


def convnet(num_classes: int, widths: Sequence[int] = (32, 64, 128)) -> nn.Module:
    """Builds a network for small images. Each width has two convolutions, with pooling between them."""
    layers: list[nn.Module] = []
    for before, width in zip((3, *widths), widths, strict=False):
        layers += [nn.Conv2d(before, width, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        layers += [
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
        ]
    network = nn.Sequential()
    network.add_module("features", nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    network.add_module("fc", nn.Linear(widths[-1], num_classes))
    return network


class CifarNet(nn.Module):
    """Learns images of about 32×32 in few epochs. The design follows Keller Jordan's airbench.

    Patches are whitened, convolutions start as the identity, and pooling takes maxima.
    """

    def __init__(self, num_classes: int, widths: Sequence[int] = (32, 64, 128), logit_scale: float = 0.25) -> None:
        super().__init__()
        filters = _patch_components()
        split = nn.Conv2d(3, len(filters), 2, bias=False).requires_grad_(False)
        split.weight.copy_(filters)
        # The components are uncorrelated, so scaling each to unit variance whitens the patch.
        whiten = nn.BatchNorm2d(len(filters), eps=5e-4)
        whiten.weight.requires_grad_(False)
        self.stem = nn.Sequential(split, whiten, nn.GELU())
        self.stages = nn.Sequential(*map(_stage, (len(filters), *widths), widths))
        self.fc = nn.Linear(widths[-1], num_classes, bias=False)
        self.logit_scale = logit_scale

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.stages(self.stem(images)).amax((2, 3))) * self.logit_scale


def _patch_components() -> Tensor:
    """The principal components of a photo's 2×2 patches, nearly: Haar wavelets in three opponent colours.

    Each comes with both signs, so that the activation after it loses nothing.
    """
    haar = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    colours = torch.tensor([[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [1.0, -2.0, 1.0]])
    basis = nn.functional.normalize(torch.kron(colours, torch.kron(haar, haar))).view(12, 3, 2, 2)
    return torch.cat([basis, -basis])


class Airbench(nn.Module):
    """The network of Keller Jordan's `airbench94_muon`, for images of about 32×32.

    Its first layer whitens 2×2 patches by the training data's own covariance, and is zero until `initialize_from`.
    """

    def __init__(self, num_classes: int, widths: Sequence[int] = (64, 256, 256)) -> None:
        super().__init__()
        self.whiten = nn.Conv2d(3, 24, 2)
        nn.init.zeros_(self.whiten.weight.requires_grad_(False))
        norm = partial(nn.BatchNorm2d, eps=1e-12, momentum=0.4)
        self.stages = nn.Sequential(*map(partial(_stage, norm=norm), (24, *widths), widths))
        for layer in self.stages.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.requires_grad_(False)
        self.fc = nn.Linear(widths[-1], num_classes, bias=False)
        nn.init.uniform_(self.fc.weight, -math.sqrt(3), math.sqrt(3))  # A variance of 1.

    @torch.no_grad()
    def initialize_from(self, images: Callable[[int], Tensor]) -> None:
        """Fits the whitening, unless loaded weights have one. `images` gives so many normalised training images."""
        weight = max(self.whiten.parameters(), key=Tensor.dim)  # In int8 training, `weight` is a rounded copy.
        if weight.any():
            return
        moments = torch.zeros(12, 12, dtype=torch.float64)
        for batch in (sample := images(5000)).split(100):
            patches = nn.functional.unfold(batch.cpu(), 2)
            moments += (patches @ patches.mT).double().sum(0) / (len(sample) * patches.shape[2])
        variances, directions = torch.linalg.eigh(moments)
        filters = (directions / (variances + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
        weight.copy_(torch.cat([filters, -filters]))

    def forward(self, images: Tensor) -> Tensor:
        features = self.stages(nn.functional.gelu(self.whiten(images))).amax((2, 3))
        return self.fc(features / features.shape[1])


def _stage(before: int, width: int, norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> nn.Module:
    first, second = (nn.Conv2d(channels, width, 3, padding=1, bias=False) for channels in (before, width))
    for convolution in (first, second):
        nn.init.dirac_(convolution.weight[: convolution.in_channels])
    return nn.Sequential(first, nn.MaxPool2d(2), norm(width), nn.GELU(), second, norm(width), nn.GELU())


NETWORKS: dict[str, Callable[..., nn.Module]] = {"convnet": convnet, "cifarnet": CifarNet, "airbench": Airbench}


def build_classifier(
    network: nn.Module | str | Mapping[str, Any], num_classes: int | None, spec: InputSpec | None
) -> tuple[nn.Module, InputSpec, ModelConfig | None]:
    """The network that a module's argument means, its input, and the `model.*` keys that build it again."""
    if isinstance(network, nn.Module):
        return network, spec or InputSpec(), None
    if num_classes is None:
        raise RecipeError(f"A network given by name needs num_classes: ClassificationModule({network!r}, 10).")
    model = checked(ModelConfig, {"name": network} if isinstance(network, str) else network, "model.")
    architecture = find_architecture(model, NETWORKS)
    spec = InputSpec.model_validate(spec or architecture.spec())
    architecture.warn_of_other_statistics(spec)
    architecture.pin(model := model.model_copy())
    built = architecture.build(num_classes, spec, pretrained=True)
    freeze(built, model.freeze)
    return built, spec, model


def teacher_architecture(config: TeacherConfig) -> Architecture:
    """Finds the network of a teacher that is given by `name` or `_target_`."""
    if not (config.name or config.target):
        raise RecipeError(f"{ONE_TEACHER} Give one of your runs, as teacher.checkpoint=RUN.")
    published = not (config.target or config.name in (*NETWORKS, *FAMILIES)) and config.pretrained
    architecture = find_architecture(config.model_copy(update={"pretrained": published}), NETWORKS, "teacher")
    if not (published or config.init_from):
        raise RecipeError(
            f"The teacher {config.target or config.name} would have random weights. Add teacher.init_from=FILE, "
            "or name a run with teacher.checkpoint=RUN."
        )
    return architecture
