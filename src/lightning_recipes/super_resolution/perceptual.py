"""The distance of two pictures in a pretrained network's features (Johnson et al., 2016), as a loss and a score."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.data.listing import spread
from lightning_recipes.networks.layers import blocks_of, is_transformer
from lightning_recipes.networks.probing import choose_memory_format
from lightning_recipes.networks.weights import load_weights, read_weights
from lightning_recipes.networks.zoo import find_architecture
from lightning_recipes.super_resolution.config import PerceptualConfig

_VGG_LAYERS: dict[str, dict[str, float | None]] = {
    # The last convolution of the three deepest stages. Shallower ones blur as a loss on the pixels does.
    "vgg16": dict.fromkeys(("features.14", "features.21", "features.28")),
    # Real-ESRGAN's layers and weights.
    "vgg19": {"features.2": 0.1, "features.7": 0.1, "features.16": 1.0, "features.25": 1.0, "features.34": 1.0},
}
_TRIAL_SIZES, _BLOCKS, _SCORED_SIDE = ((32, 37), (67, 71)), 4, 512


class _AllFound(Exception):
    """Ends a forward pass at the last layer that is compared."""


class PerceptualDistance:
    """It is no `Module`, so no optimizer, checkpoint or DDP wrapper reaches it. Its network is built on first use."""

    def __init__(self, config: PerceptualConfig) -> None:
        if not (config.pretrained or config.init_from):
            raise RecipeError("The perceptual network needs perceptual.pretrained=true or perceptual.init_from=FILE.")
        self.config = config.model_copy(update={"pretrained": False}) if config.init_from else config
        self.architecture = find_architecture(self.config, key="perceptual")
        self.spec = self.architecture.spec()
        self.size: tuple[int, int] | None = None

    @cached_property
    def network(self) -> nn.Module:
        classes = self.architecture.weights_classes or 1000
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            network = self.architecture.build(classes, self.spec, pretrained=True, keep_head=True)
            if self.config.init_from:
                self._load(network, Path(self.config.init_from), classes)
            self._try_sizes(network)
        return network.eval().requires_grad_(False)

    def _load(self, network: nn.Module, path: Path, classes: int) -> None:
        """The head is never run, so the file's may be for any classes."""
        weights = read_weights(path)
        try:
            load_weights(network, weights, self.architecture.head_keys(network, classes, self.spec))
        except RecipeError:
            raise RecipeError(f"The weights in {path} do not fit perceptual.name and perceptual.args.") from None

    def _try_sizes(self, network: nn.Module) -> None:
        """Finds the side that patches are enlarged to, or else the one size that it takes, as most transformers do."""
        for size in _TRIAL_SIZES:
            with suppress(RecipeError):
                self.normalize = choose_memory_format(network, self.spec.overridden(size=size))
                self.smallest = min(size)
                return
        self.normalize, self.size = choose_memory_format(network, self.spec), self.spec.size

    @cached_property
    def layers(self) -> dict[str, float | None]:
        """The weight of each layer that is compared. None means that its difference is taken relative to its size."""
        config = self.config
        known = _VGG_LAYERS.get(config.target or str(config.name).removeprefix("timm/").partition(".")[0])
        if known and not config.layers:
            return known
        names = dict(self.network.named_modules())
        outputs = self._features(self.normalize.scale.new_zeros(1, 3, *_TRIAL_SIZES[-1]), names)
        for unknown in (name for name in config.layers if name not in outputs):
            raise RecipeError(
                f"perceptual.layers: {unknown} is none of the layers that give a tensor: "
                f"{format_truncated(list(outputs), 12)}."
            )
        if config.layers:
            return dict(zip_longest(config.layers, config.weights))
        parts = blocks_of(self.network)
        blocks = [name for name, each in outputs.items() if each.ndim > 2 and names[name] in parts]
        if is_transformer(self.network) or any(outputs[name].ndim == 3 for name in blocks):
            chosen = [blocks[at] for at in spread(len(blocks), _BLOCKS)]
        else:
            maps = {each.shape[2:]: name for name, each in outputs.items() if each.ndim == 4 and each.shape[3] > 1}
            chosen = list(maps.values())
        if not chosen:
            raise RecipeError("The perceptual network has no feature maps. Name its layers with perceptual.layers.")
        return dict.fromkeys(chosen)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns a distance for each pair of images, which are floats with white at 1."""
        layers = self.layers
        with torch.no_grad():
            wanted = self._features(targets, layers)
        found, distances = self._features(outputs, layers), []
        for name, weight in layers.items():
            # Swin's blocks and the like fold windows into the batch, an image's after one another.
            ours, theirs = (each[name].float().reshape(len(outputs), -1) for each in (found, wanted))
            scale = 1 / (len(layers) * theirs.abs().mean(1).clamp(min=1e-6)) if weight is None else weight
            distances.append(scale * (ours - theirs).abs().mean(1))
        return torch.stack(distances).sum(0)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Does the same for whole images, which it takes in parts of about equal size so that memory is bounded."""
        down, across = (-(-side // _SCORED_SIDE) for side in targets.shape[2:])
        ours, theirs = (
            [part for band in images.tensor_split(down, 2) for part in band.tensor_split(across, 3)]
            for images in (outputs, targets)
        )
        return torch.stack(list(map(self, ours, theirs))).mean(0)

    def _features(self, images: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """Returns these layers' first outputs, in the order in which they are computed."""
        network, found = self.network, dict[str, Tensor]()
        if self.normalize.scale.device != images.device:
            with torch.inference_mode(False):
                nn.ModuleList([network, self.normalize]).to(images.device)

        def keep(name: str, output: Any) -> None:
            if name not in found and isinstance(values := output[0] if type(output) is tuple else output, Tensor):
                found[name] = values.clone()  # The next layer may work in place.
            if len(found) == len(names):
                raise _AllFound

        size = self.size or tuple(max(side, self.smallest) for side in images.shape[2:])
        images = images if size == images.shape[2:] else functional.interpolate(images, size, mode="bilinear")
        with ExitStack() as hooks, suppress(_AllFound):
            for name in names:
                layer = network.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(lambda _, __, out, name=name: keep(name, out)))
            network(self.normalize(images.expand(-1, 3, -1, -1)))
        return found
