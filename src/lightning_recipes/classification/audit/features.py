"""What an audit knows of each image: a network's features, and the signature that its copies share."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lightning_recipes.base.console import progress, say, warn
from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.precision import full_precision
from lightning_recipes.base.workers import in_workers
from lightning_recipes.classification.feature_cache import FeatureCache
from lightning_recipes.classification.networks import logits_and_features
from lightning_recipes.data.findings import first_few
from lightning_recipes.data.images import for_scoring, read_input
from lightning_recipes.data.listing import ImageList
from lightning_recipes.data.splits.copies import signature
from lightning_recipes.networks.probing import choose_memory_format, output_of
from lightning_recipes.schema.spec import InputSpec


class Describer:
    """Reads images through the cache that `head.fit` uses, so neither computes what the other has."""

    def __init__(self, network: nn.Module, spec: InputSpec, arguments: object, device: torch.device) -> None:
        """`arguments` are the recipe's `model.args`."""
        self.network, self.spec, self.device = network.to(device).eval(), spec, device
        self.normalize = choose_memory_format(network, spec)
        self.cache = FeatureCache.of(network, _head_name(network, spec), spec, arguments)

    def describe(self, images: ImageList, batch_size: int, workers: int) -> tuple[np.ndarray, Tensor, np.ndarray]:
        """Which images can be read, and for those their features and signatures."""
        chunks = [range(len(images))[start : start + batch_size] for start in range(0, len(images), batch_size)]
        batches = in_workers(partial(_decoded, images, self.spec), chunks, min(workers, len(chunks) - 1))
        features, signatures, problems = [], [], []
        with progress(desc="Features", total=len(images), unit="image", leave=False, delay=2) as bar:
            for pixels, signed, failures in batches:
                features += [self.cache.features(pixels, self._computed)] if signed else []
                signatures += signed
                problems += failures
                bar.update(len(failures))
        if not features:
            raise RecipeError(f"No image can be read.\n{first_few(problems)}")
        if failures := list(filter(None, problems)):
            warn(f"Leaving out {len(failures):,} of the {len(images):,} images.\n{first_few(failures)}")
        say(f"Features {self.cache.computed:,} computed, {len(signatures) - self.cache.computed:,} from the cache")
        return np.array([not problem for problem in problems]), torch.cat(features), np.stack(signatures)

    @torch.no_grad()
    def _computed(self, pixels: Tensor) -> Tensor:
        with full_precision(self.device):
            features = logits_and_features(self.network, self.normalize(pixels.to(self.device)))[1].flatten(1)
        if not features.isfinite().all():
            raise RecipeError("The network's features are not finite numbers. Use recipe=finetune_frozen.")
        return features


def _head_name(network: nn.Module, spec: InputSpec) -> str | None:
    """Of the linear layer that runs last. An ONNX file shows none."""
    called: list[nn.Module] = []
    names = {layer: name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)}
    hooks = [layer.register_forward_pre_hook(lambda layer, _: called.append(layer)) for layer in names]
    output_of(network, spec)
    for hook in hooks:
        hook.remove()
    return next((name for layer, name in names.items() if called and layer is called[-1]), None)


def _decoded(images: ImageList, spec: InputSpec, indices: Sequence[int]) -> tuple[Tensor, list[np.ndarray], list[str]]:
    pixels, signatures, problems = [], [], []
    for index in indices:
        try:
            image = read_input(images.source(index), spec, images.where(index))
        except RecipeError as error:
            problems.append(str(error))
            continue
        pixels.append(for_scoring(image, spec).permute(1, 2, 0))
        signatures.append(signature(image))
        problems.append("")
    return torch.stack(pixels).permute(0, 3, 1, 2) if pixels else torch.empty(0), signatures, problems
