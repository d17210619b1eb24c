"""IResNet, the face network of ArcFace (Deng et al., 2019). Its layers have the names that insightface's files use."""

from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import without_autocast
from lightning_recipes.base.targets import construct
from lightning_recipes.networks.architecture import Architecture, no_such_weights
from lightning_recipes.reid.config import ReidModelConfig
from lightning_recipes.schema.spec import InputSpec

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
        if (model.stages, model.last_stride, model.variant, model.ibn, model.non_local) != (4, 2, None, False, False):
            raise RecipeError(
                f"{model.name} has one shape. Set model.stages=4 model.last_stride=2, and no model.variant, model.ibn "
                "or model.non_local."
            )
        self.depths, self.args = DEPTHS[str(model.name)], model.args

    def spec(self) -> InputSpec:
        return InputSpec(size=(112, 112), resize="squash", crop_ratio=1, mean=(0.5,) * 3, std=(0.5,) * 3)

    def build(self, num_classes: int, spec: InputSpec, *, pretrained: bool, keep_head: bool = False) -> nn.Module:
        return construct(IResNet, {**self.args, "depths": self.depths, "size": spec.size}, "model.args")
