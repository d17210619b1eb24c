"""OSNet (Zhou et al., 2019), the small network that trackers use. Its layers have the names in torchreid's files."""

from collections import OrderedDict
from functools import partial

from torch import Tensor, nn

_FEATURES = 512
_BLOCKS_PER_STAGE = 2
_NARROWING, _GATE_NARROWING = 4, 16


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _pointwise(inputs: int, outputs: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return _named(conv=nn.Conv2d(inputs, outputs, 1, bias=False), bn=nn.BatchNorm2d(outputs), act=activation())


def _separable(width: int) -> nn.Sequential:
    """Returns the paper's Lite 3×3, in which the pointwise convolution comes before the depthwise one."""
    return _named(
        conv1=nn.Conv2d(width, width, 1, bias=False),
        conv2=nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False),
        bn=nn.BatchNorm2d(width),
        act=nn.ReLU(),
    )


class _Block(nn.Module):
    """A residual block with four streams, which see 3, 5, 7 and 9 pixels. One gate weighs the channels of each."""

    def __init__(self, inputs: int, outputs: int, instance_norm: bool) -> None:
        super().__init__()
        width = outputs // _NARROWING
        self.conv1, self.conv2a = _pointwise(inputs, width), _separable(width)
        self.conv2b, self.conv2c, self.conv2d = (
            nn.Sequential(*(_separable(width) for _ in range(depth))) for depth in (2, 3, 4)
        )
        self.gate = _named(
            pool=nn.AdaptiveAvgPool2d(1),
            fc1=nn.Conv2d(width, width // _GATE_NARROWING, 1),
            act=nn.ReLU(),
            fc2=nn.Conv2d(width // _GATE_NARROWING, width, 1),
            chance=nn.Sigmoid(),
        )
        self.conv3 = _pointwise(width, outputs, nn.Identity)
        self.downsample = nn.Sequential() if inputs == outputs else _pointwise(inputs, outputs, nn.Identity)
        self.IN = nn.InstanceNorm2d(outputs, affine=True) if instance_norm else nn.Sequential()

    def forward(self, maps: Tensor) -> Tensor:
        narrow = self.conv1(maps)
        streams = (stream(narrow) for stream in (self.conv2a, self.conv2b, self.conv2c, self.conv2d))
        first, *others = (each * self.gate(each) for each in streams)
        return self.IN(self.conv3(sum(others, first)) + self.downsample(maps)).relu()


def _stage(inputs: int, outputs: int, halves: bool, instance_norm: bool = False) -> nn.Sequential:
    blocks = (_Block(outputs if at else inputs, outputs, instance_norm) for at in range(_BLOCKS_PER_STAGE))
    transition = [nn.Sequential(_pointwise(outputs, outputs), nn.AvgPool2d(2))] if halves else []
    return nn.Sequential(*blocks, *transition)


def osnet(scale: float, instance_norm: bool, num_classes: int) -> nn.Sequential:
    """Builds it at a share of its full width. `instance_norm` is for the stem and the first stage."""
    stem, early, middle, late = (round(width * scale) for width in (64, 256, 384, 512))
    norm = nn.InstanceNorm2d(stem, affine=True) if instance_norm else nn.BatchNorm2d(stem)
    network = _named(
        conv1=_named(conv=nn.Conv2d(3, stem, 7, 2, 3, bias=False), bn=norm, act=nn.ReLU()),
        maxpool=nn.MaxPool2d(3, 2, 1),
        conv2=_stage(stem, early, halves=True, instance_norm=instance_norm),
        conv3=_stage(early, middle, halves=True),
        conv4=_stage(middle, late, halves=False),
        conv5=_pointwise(late, late),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Sequential(nn.Linear(late, _FEATURES), nn.BatchNorm1d(_FEATURES), nn.ReLU()),
        classifier=nn.Linear(_FEATURES, num_classes),
    )
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return network


OSNETS = {
    "osnet_x0_25": partial(osnet, 0.25, False),
    "osnet_x0_5": partial(osnet, 0.5, False),
    "osnet_x0_75": partial(osnet, 0.75, False),
    "osnet_x1_0": partial(osnet, 1.0, False),
    "osnet_ibn_x1_0": partial(osnet, 1.0, True),
}
