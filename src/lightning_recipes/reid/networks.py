"""The embedding networks: a classifier's body or an IResNet, with a neck. Other libraries' weight files fit them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import without_autocast
from lightning_recipes.base.targets import accepts, construct, import_target
from lightning_recipes.networks.architecture import Architecture, no_such_weights
from lightning_recipes.networks.features import unit_length
from lightning_recipes.networks.probing import choose_memory_format, output_of
from lightning_recipes.networks.weights import Weights
from lightning_recipes.networks.zoo import find_architecture
from lightning_recipes.reid.config import ReidModelConfig
from lightning_recipes.reid.facts import whole_person
from lightning_recipes.schema.spec import InputSpec

# No hidden layer has this width, so a classifier that is built for it can be told by it.
_MARKER_CLASSES = 7
_STAGES = ("layer1", "layer2", "layer3", "layer4")
# By variant: what the layer that differs is called in torchvision's or timm's ResNets, and what takes its place.
_STEMS: dict[str | None, tuple[tuple[str, ...], Callable[[], nn.Module]]] = {
    "strong_baseline": (("relu", "act1"), nn.Identity),
    "fast_reid": (("maxpool",), partial(nn.MaxPool2d, 3, 2, ceil_mode=True)),
}


class Embedder(nn.Module):
    frozen_body = ("backbone",)
    """The parts that `model.freeze=true` holds. The layers after them start untrained."""

    def __init__(self, backbone: nn.Module, width: int, features: int | None, neck: bool, relu: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.project = nn.Linear(width, features, bias=False) if features else nn.Identity()
        self.neck: nn.Module = nn.BatchNorm1d(features or width) if neck else nn.Identity()
        if isinstance(self.neck, nn.BatchNorm1d):
            # Embeddings stay centred on the origin, round which cosines are measured.
            self.neck.bias.requires_grad_(False)
        if relu:
            self.neck = nn.Sequential(self.neck, nn.ReLU())

    def forward(self, images: Tensor, neck: bool = True) -> Tensor:
        features = self.project(_pooled(self.backbone(images)))
        return self.neck(features) if neck else features


def _pooled(output: Tensor) -> Tensor:
    return output.mean((2, 3)) if output.ndim == 4 else output


def embed(network: nn.Module, pixels: Tensor, flip: bool) -> Tensor:
    """Returns embeddings of length 1, from normalised pixels."""
    features = network(pixels).float()
    return unit_length(features + network(pixels.flip(3)) if flip else features)


def find_backbone(model: ReidModelConfig) -> Architecture:
    return FaceArchitecture(model) if model.name in DEPTHS and not model.target else find_architecture(model)


def default_spec(architecture: Architecture, named: InputSpec | None = None) -> InputSpec:
    """Returns the default input: a face for an IResNet, and else a person. `named` is a weight file's spec."""
    if isinstance(architecture, FaceArchitecture):
        return architecture.spec()
    return whole_person(named or architecture.spec())


def build_embedder(model: ReidModelConfig, spec: InputSpec, *, pretrained: bool) -> Embedder:
    backbone = _backbone(model, spec, pretrained)
    if model.stages < len(_STAGES) or model.last_stride == 1:
        _shorten(backbone, model)
    if model.variant in _STEMS:
        _change_stem(backbone, model)
    choose_memory_format(backbone, spec)  # It words the error of a size that does not fit.
    output = output_of(backbone, spec)
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        raise RecipeError(f"{model.target or model.name} should return one tensor of N×D features or N×D×H×W maps.")
    return Embedder(backbone, output.shape[1], model.features, model.neck, relu=model.variant == "torchreid_fc")


def _backbone(model: ReidModelConfig, spec: InputSpec, pretrained: bool) -> nn.Module:
    if model.target and not accepts(factory := import_target(model.target, "model._target_"), "num_classes"):
        network = construct(factory, model.args, "model.args")
        if not isinstance(network, nn.Module):
            raise RecipeError(f"model._target_ returned a {type(network).__name__}, not a torch.nn.Module.")
        return network
    network = find_backbone(model).build(_MARKER_CLASSES, spec, pretrained=pretrained)
    if isinstance(network, IResNet):
        return network
    if callable(reset := getattr(network, "reset_classifier", None)):
        reset(0)
        return network
    layers = network.named_modules()
    found = [name for name, layer in layers if isinstance(layer, nn.Linear) and layer.out_features == _MARKER_CLASSES]
    if len(found) != 1 or not found[0]:
        raise RecipeError(
            f"{model.target or model.name} does not end in exactly one linear classifier that could be taken off. "
            "Choose another network, or name in model._target_ one that returns features and has no num_classes."
        )
    network.set_submodule(found[0], nn.Identity())
    return network


def _shorten(backbone: nn.Module, model: ReidModelConfig) -> None:
    if not all(hasattr(backbone, name) for name in _STAGES):
        raise RecipeError(
            f"model.stages and model.last_stride are for ResNets, and {model.target or model.name} has no layer1 to "
            "layer4. Set model.stages=4 model.last_stride=2."
        )
    for name in _STAGES[model.stages :]:
        backbone.set_submodule(name, nn.Identity())
    if model.last_stride == 1:
        stage = backbone.get_submodule(_STAGES[model.stages - 1])
        for name, layer in list(stage.named_modules()):
            if isinstance(layer, nn.AvgPool2d):  # The shortcut of a ResNet-D.
                stage.set_submodule(name, nn.Identity())
            elif getattr(layer, "stride", None) in (2, (2, 2)):
                vars(layer)["stride"] = (1, 1)


def _change_stem(backbone: nn.Module, model: ReidModelConfig) -> None:
    names, layer = _STEMS[model.variant]
    if not (name := next((name for name in names if hasattr(backbone, name)), None)):
        raise RecipeError(
            f"model.variant={model.variant} and that library's weights are for ResNets, and "
            f"{model.target or model.name} is none. Set model.name=resnet50, or the ResNet that was trained."
        )
    backbone.set_submodule(name, layer())


def for_backbone(weights: Weights, backbone: nn.Module) -> Weights:
    """Returns a classifier's weights, without those of the layers that the backbone has had taken off."""
    gone = [f".{name}." for name, layer in backbone.named_modules() if isinstance(layer, nn.Identity)]
    own = backbone.state_dict()
    kept = [key for key in weights.tensors if key in own or not any(name in f".{key}" for name in gone)]
    return replace(weights, tensors={key: weights.tensors[key] for key in kept})


# IResNet, the face network of ArcFace (Deng et al., 2019). Its layers have the names that insightface's files use.

DEPTHS = {
    "iresnet18": (2, 2, 2, 2),
    "iresnet34": (3, 4, 6, 3),
    "iresnet50": (3, 4, 14, 3),
    "iresnet100": (3, 13, 30, 3),
    "iresnet200": (6, 26, 60, 6),
}
_WIDTHS = (64, 128, 256, 512)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.normal_(layer.weight, std=0.1)
    return layer


class _Unit(nn.Module):
    """A residual unit with a batch norm at each end, and no activation after the sum."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, width, 3)
        self.bn2, self.prelu = nn.BatchNorm2d(width), nn.PReLU(width)
        self.conv2, self.bn3 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        shortcut = [_conv(inputs, width, 1, stride), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.prelu(self.bn2(self.conv1(self.bn1(maps))))
        return self.bn3(self.conv2(inner)) + self.downsample(maps)


class IResNet(nn.Module):
    """It flattens its last feature map, where a ResNet pools it, and so is built for one image size."""

    def __init__(
        self, depths: tuple[int, ...], size: tuple[int, int], num_features: int = 512, dropout: float = 0.0
    ) -> None:
        super().__init__()
        inputs, (height, breadth) = _WIDTHS[0], size
        self.conv1, self.bn1, self.prelu = _conv(3, inputs, 3), nn.BatchNorm2d(inputs), nn.PReLU(inputs)
        stages = []
        for depth, width in zip(depths, _WIDTHS, strict=True):
            later = (_Unit(width, width, 1) for _ in range(depth - 1))
            stages.append(nn.Sequential(_Unit(inputs, width, 2), *later))
            inputs, height, breadth = width, (height + 1) // 2, (breadth + 1) // 2
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.bn2, self.dropout = nn.BatchNorm2d(inputs), nn.Dropout(dropout)
        self.fc, self.features = nn.Linear(inputs * height * breadth, num_features), nn.BatchNorm1d(num_features)
        self.features.weight.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.prelu(self.bn1(self.conv1(images)))
        maps = self.bn2(self.layer4(self.layer3(self.layer2(self.layer1(maps)))))
        with without_autocast(images.device):  # A sum of 25,088 products can overflow fp16.
            return self.features(self.fc(self.dropout(maps.flatten(1)).to(self.fc.weight.dtype)))


class FaceArchitecture(Architecture):
    """An IResNet by name. It has no classifier."""

    def __init__(self, model: ReidModelConfig) -> None:
        if model.pretrained:
            raise no_such_weights(model, "model", model.pretrained, ())
        if (model.stages, model.last_stride, model.variant) != (4, 2, None):
            raise RecipeError(
                f"{model.name} has one shape. Set model.stages=4 model.last_stride=2, and no model.variant."
            )
        self.depths, self.args = DEPTHS[str(model.name)], model.args

    def spec(self) -> InputSpec:
        return InputSpec(size=(112, 112), resize="squash", crop_ratio=1, mean=(0.5,) * 3, std=(0.5,) * 3)

    def build(self, num_classes: int, spec: InputSpec, *, pretrained: bool, keep_head: bool = False) -> nn.Module:
        return construct(IResNet, {**self.args, "depths": self.depths, "size": spec.size}, "model.args")


# The weight files of reid-strong-baseline, fast-reid and torchreid, under the keys of our `Embedder`

_RESNET = {"conv1", "bn1", "layer1", "layer2", "layer3", "layer4"}


@dataclass(frozen=True)
class ForeignWeights:
    library: str
    tensors: dict[str, Tensor]
    """The weights under our keys, without the classifier."""
    last_stride: int
    """The last stride in the library's own recipes. A file does not show it."""
    variant: Any = None
    """The `model.variant` that computes what the library's network does."""
    spec: InputSpec = field(default_factory=InputSpec)

    @property
    def features(self) -> int | None:
        """The size of the file's own embedding layer, if it has one."""
        return len(self.tensors["project.weight"]) if "project.weight" in self.tensors else None


def recognise_foreign(weights: Weights) -> ForeignWeights | None:
    tensors = {key.removeprefix("module."): value for key, value in weights.tensors.items()}
    tops = {key.partition(".")[0] for key in tensors}
    if weights.description:
        return None
    if "base.conv1.weight" in tensors and tops <= {"base", "bottleneck", "classifier"}:
        return _strong_baseline(tensors)
    if "backbone.conv1.weight" in tensors and "heads" in tops:
        return _fast_reid(tensors)
    if "classifier" in tops and tops - {"classifier", "fc"} == _RESNET:
        return _torchreid(tensors)
    return None


def _renamed(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str | None]) -> dict[str, Tensor]:
    """Renames each key by its first matching prefix, and drops it for None.

    Others stay, for loading to refuse by name.
    """
    found = {}
    for key, value in tensors.items():
        old = next((prefix for prefix in prefixes if key.startswith(prefix)), "")
        if (new := prefixes.get(old, "")) is not None:
            found[new + key.removeprefix(old)] = value
    return found


def _strong_baseline(tensors: dict[str, Tensor]) -> ForeignWeights:
    own = _renamed(tensors, {"base.": "backbone.", "bottleneck.": "neck.", "classifier.": None})
    return ForeignWeights("reid-strong-baseline", own, last_stride=1, variant="strong_baseline")


def _fast_reid(tensors: dict[str, Tensor]) -> ForeignWeights:
    """Reads fast-reid's layout.

    Its neck works on 1×1 maps, and may start with a convolution. Until September 2020 it was called `bnneck`.
    """
    projects = (first := tensors.get("heads.bottleneck.0.weight")) is not None and first.ndim == 4
    prefixes: dict[str, str | None] = dict.fromkeys(("heads.weight", "heads.classifier.", "pixel_mean", "pixel_std"))
    prefixes |= {"heads.bottleneck.0.": "project." if projects else "neck.", "heads.bottleneck.1.": "neck."}
    own = _renamed(tensors, prefixes | {"heads.bnneck.": "neck."})
    if projects:
        own["project.weight"] = own["project.weight"].flatten(1)
    saved = {name: tensors.get(f"pixel_{name}") for name in ("mean", "std")}
    statistics = {n: [round(v / 255, 6) for v in t.flatten().tolist()] for n, t in saved.items() if t is not None}
    spec = InputSpec().overridden(interpolation="bicubic", **statistics)
    return ForeignWeights("fast-reid", own, 1, None if "heads.bnneck.weight" in tensors else "fast_reid", spec)


def _torchreid(tensors: dict[str, Tensor]) -> ForeignWeights:
    own = _renamed(tensors, {"classifier.": None, "fc.0.": "project.", "fc.1.": "neck.0.", "": "backbone."})
    if not {"project.bias", "neck.0.running_mean"} <= own.keys():
        return ForeignWeights("torchreid", own, last_stride=2)
    # A bias before a batch norm only moves that layer's mean.
    own["neck.0.running_mean"] = own["neck.0.running_mean"] - own.pop("project.bias")
    return ForeignWeights("torchreid", own, last_stride=1, variant="torchreid_fc")
