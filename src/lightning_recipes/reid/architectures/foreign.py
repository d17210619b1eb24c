"""The ResNet files of reid-strong-baseline, fast-reid and torchreid, under the keys of our `Embedder`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_recipes.networks.weights import Weights
from lightning_recipes.schema.spec import InputSpec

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
    power: Tensor | None = None
    """The learnt power of its GeM pooling. That layer's key differs between torchvision's and timm's ResNets."""

    @property
    def features(self) -> int | None:
        """The size of the file's own embedding layer, if it has one."""
        return len(self.tensors["project.weight"]) if "project.weight" in self.tensors else None


def added_layers(keys: Collection[str]) -> list[str]:
    """Returns the `model.*` keys for the layers that a ResNet's file has beside the usual ones."""
    marks = {"ibn": ".bn1.IN.", "non_local": ".NL_2."}
    return [name for name, mark in marks.items() if any(mark in f".{key}" for key in keys)]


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
    own = _renamed(tensors, prefixes | {"heads.bnneck.": "neck.", "heads.pool_layer.p": None})
    if projects:
        own["project.weight"] = own["project.weight"].flatten(1)
    saved = {name: tensors.get(f"pixel_{name}") for name in ("mean", "std")}
    statistics = {n: [round(v / 255, 6) for v in t.flatten().tolist()] for n, t in saved.items() if t is not None}
    spec = InputSpec().overridden(interpolation="bicubic", **statistics)
    variant = None if "heads.bnneck.weight" in tensors else "fast_reid"
    return ForeignWeights("fast-reid", own, 1, variant, spec, tensors.get("heads.pool_layer.p"))


def _torchreid(tensors: dict[str, Tensor]) -> ForeignWeights:
    own = _renamed(tensors, {"classifier.": None, "fc.0.": "project.", "fc.1.": "neck.0.", "": "backbone."})
    if not {"project.bias", "neck.0.running_mean"} <= own.keys():
        return ForeignWeights("torchreid", own, last_stride=2)
    # A bias before a batch norm only moves that layer's mean.
    own["neck.0.running_mean"] = own["neck.0.running_mean"] - own.pop("project.bias")
    return ForeignWeights("torchreid", own, last_stride=1, variant="torchreid_fc")
