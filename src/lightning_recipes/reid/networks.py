"""The embedding networks: a classifier's body or an IResNet, with a neck."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.targets import accepts, construct, import_target
from lightning_recipes.networks.architecture import Architecture
from lightning_recipes.networks.probing import choose_memory_format, output_of
from lightning_recipes.networks.weights import Weights
from lightning_recipes.networks.zoo import find_architecture
from lightning_recipes.reid.architectures.changes import change_backbone
from lightning_recipes.reid.architectures.iresnet import DEPTHS, FaceArchitecture, IResNet
from lightning_recipes.reid.architectures.osnet import OSNETS
from lightning_recipes.reid.config import ReidModelConfig
from lightning_recipes.reid.facts import whole_person
from lightning_recipes.schema.spec import InputSpec

# No hidden layer has this width, so a classifier that is built for it can be told by it.
_MARKER_CLASSES = 7


class Embedder(nn.Module):
    frozen_body = ("backbone",)
    """The parts that `model.freeze=true` holds. The layers after them start untrained."""

    def __init__(self, backbone: nn.Module, width: int, model: ReidModelConfig) -> None:
        super().__init__()
        self.backbone, features = backbone, model.features
        self.project = nn.Linear(width, features, bias=False) if features else nn.Identity()
        self.neck: nn.Module = nn.BatchNorm1d(features or width) if model.neck else nn.Identity()
        if isinstance(self.neck, nn.BatchNorm1d):
            # Embeddings stay centred on the origin, round which cosines are measured.
            self.neck.bias.requires_grad_(False)
        if model.variant == "torchreid_fc":
            self.neck = nn.Sequential(self.neck, nn.ReLU())
        self.whiten: nn.Module = _unchanging(features or width) if model.whiten else nn.Identity()

    def forward(self, images: Tensor, neck: bool = True) -> Tensor:
        features = self.project(_pooled(self.backbone(images)))
        return self.whiten(self.neck(features)) if neck else features

    def unwhitened(self, images: Tensor) -> Tensor:
        return self.neck(self(images, neck=False))


def _unchanging(width: int) -> nn.Linear:
    layer = nn.Linear(width, width)
    nn.init.eye_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _pooled(output: Tensor) -> Tensor:
    return output.mean((2, 3)) if output.ndim == 4 else output


def over_views(network: Callable[[Tensor], Tensor], pixels: Tensor, flip: bool) -> Tensor:
    """Returns the network's features, or with `flip` their mean over the images and their mirror images."""
    features = network(pixels).float()
    return (features + network(pixels.flip(3))) / 2 if flip else features


def find_backbone(model: ReidModelConfig) -> Architecture:
    is_for_faces = model.name in DEPTHS and not model.target
    return FaceArchitecture(model) if is_for_faces else find_architecture(model, OSNETS)


def default_spec(architecture: Architecture, named: InputSpec | None = None) -> InputSpec:
    """Returns the default input: a face for an IResNet, and else a person. `named` is a weight file's spec."""
    if isinstance(architecture, FaceArchitecture):
        return architecture.spec()
    return whole_person(named or architecture.spec())


def build_embedder(model: ReidModelConfig, spec: InputSpec, *, pretrained: bool) -> Embedder:
    backbone = _backbone(model, spec, pretrained)
    change_backbone(backbone, model)
    choose_memory_format(backbone, spec)  # It words the error of a size that does not fit.
    output = output_of(backbone, spec)
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        raise RecipeError(f"{model.target or model.name} should return one tensor of N×D features or N×D×H×W maps.")
    return Embedder(backbone, output.shape[1], model)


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


def for_backbone(weights: Weights, backbone: nn.Module) -> Weights:
    """Returns a classifier's weights, without those of the layers that the backbone has had taken off."""
    gone = [f".{name}." for name, layer in backbone.named_modules() if isinstance(layer, nn.Identity)]
    own = backbone.state_dict()
    kept = [key for key in weights.tensors if key in own or not any(name in f".{key}" for name in gone)]
    return replace(weights, tensors={key: weights.tensors[key] for key in kept})
