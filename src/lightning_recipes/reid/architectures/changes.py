"""What re-identification changes in a classifier's body: its stages and stem, IBN, non-local blocks and GeM pooling.

The added layers have the names that fast-reid's files use.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.reid.config import ReidModelConfig

_STAGES = ("layer1", "layer2", "layer3", "layer4")
# By variant: what the layer that differs is called in torchvision's or timm's ResNets, and what takes its place.
_STEMS: dict[str | None, tuple[tuple[str, ...], Callable[[], nn.Module]]] = {
    "strong_baseline": (("relu", "act1"), nn.Identity),
    "fast_reid": (("maxpool",), partial(nn.MaxPool2d, 3, 2, ceil_mode=True)),
}
_POOLS = ("avgpool", "global_pool.pool")
_RESNET_50_LAYER3 = 6


class InstanceBatchNorm(nn.Module):
    """IBN-a (Pan et al., 2018): an instance norm for half of the channels, which hides a camera's tint and light."""

    def __init__(self, replaced: nn.BatchNorm2d) -> None:
        super().__init__()
        half = replaced.num_features // 2
        self.IN, self.BN = nn.InstanceNorm2d(half, affine=True), nn.BatchNorm2d(replaced.num_features - half)
        # A pretrained network keeps what it can of the layer.
        state = replaced.state_dict()
        self.IN.load_state_dict({key: state[key][:half] for key in ("weight", "bias")})
        self.BN.load_state_dict({key: value[half:] if value.ndim else value for key, value in state.items()})

    def forward(self, maps: Tensor) -> Tensor:
        first, second = maps.split([self.IN.num_features, self.BN.num_features], 1)
        return torch.cat([self.IN(first), self.BN(second)], 1)


class NonLocal(nn.Module):
    """A dot-product non-local block (Wang et al., 2018), with the one inner channel that fast-reid gives it.

    It has no softmax, so the sum over positions is taken once, and not for each position.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(width, 1, 1) for _ in range(3))
        self.W = nn.Sequential(nn.Conv2d(1, width, 1), norm := nn.BatchNorm2d(width))
        nn.init.zeros_(norm.weight)  # So it starts as the identity.

    def forward(self, maps: Tensor) -> Tensor:
        context = (self.phi(maps) * self.g(maps)).mean((2, 3), keepdim=True)
        return maps + self.W(self.theta(maps) * context)


class GeneralizedMean(nn.Module):
    """GeM pooling (Radenović et al., 2018). Its power is learnt: 1 gives the mean, and a high one the maximum."""

    def __init__(self) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.full((1,), 3.0))

    def forward(self, maps: Tensor) -> Tensor:
        powers = maps.float().clamp(min=1e-6) ** self.p  # They overflow fp16.
        return (powers.mean((2, 3), keepdim=True) ** (1 / self.p)).to(maps.dtype)


def change_backbone(backbone: nn.Module, model: ReidModelConfig) -> None:
    """Gives a backbone the form that the `model.*` keys ask for."""
    if model.stages < len(_STAGES) or model.last_stride == 1:
        _shorten(backbone, model)
    if model.variant in _STEMS:
        _replace(backbone, *_STEMS[model.variant], f"model.variant={model.variant}", model)
    if model.ibn:
        _add_instance_norms(backbone, model)
    if model.non_local:
        _add_non_local_blocks(backbone, model)
    if model.pooling == "gem":
        _replace(backbone, _POOLS, GeneralizedMean, "model.pooling=gem", model)


def _not_a_resnet(key: str, model: ReidModelConfig) -> RecipeError:
    return RecipeError(
        f"{key} is for ResNets, and {model.target or model.name} is none. If init_from has set that key, name the "
        "ResNet that was trained, as in model.name=resnet50."
    )


def _replace(
    backbone: nn.Module, names: Sequence[str], layer: Callable[[], nn.Module], key: str, model: ReidModelConfig
) -> None:
    if not (name := next(filter(dict(backbone.named_modules()).__contains__, names), None)):
        raise _not_a_resnet(key, model)
    backbone.set_submodule(name, layer())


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


def _add_instance_norms(backbone: nn.Module, model: ReidModelConfig) -> None:
    """Replaces the first norm of each block, but for those of the last stage."""
    blocks = [block for name in _STAGES[:3] for block in _blocks(backbone, name)]
    if not blocks or not all(type(getattr(block, "bn1", None)) is nn.BatchNorm2d for block in blocks):
        raise _not_a_resnet("model.ibn", model)
    for block in blocks:
        block.bn1 = InstanceBatchNorm(block.bn1)


def _add_non_local_blocks(backbone: nn.Module, model: ReidModelConfig) -> None:
    """Puts one after each of the last 2 blocks of layer2, and the last 3 of layer3, or 9 in a deeper ResNet."""
    if not any(hasattr(block, "conv2") for block in _blocks(backbone, "layer1")):
        raise _not_a_resnet("model.non_local", model)
    for stage, count in ((2, 2), (3, 9 if len(_blocks(backbone, "layer3")) > _RESNET_50_LAYER3 else 3)):
        backbone.add_module(f"NL_{stage}", added := nn.ModuleList())
        for block in _blocks(backbone, f"layer{stage}")[-count:]:
            added.append(NonLocal(getattr(block, "conv3", block.conv2).out_channels))
            # A hook leaves the blocks' keys as they are in the files.
            block.register_forward_hook(partial(_followed_by, added[-1]))


def _blocks(backbone: nn.Module, stage: str) -> list[Any]:
    return list(getattr(backbone, stage, nn.Identity()).children())


def _followed_by(layer: nn.Module, block: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return layer(output)
