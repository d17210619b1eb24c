"""The community's networks and files, as spandrel knows them. chaiNNer and ComfyUI open models through it."""

import inspect
import json
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_recipes.base import internals
from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line, nearest
from lightning_recipes.base.targets import construct
from lightning_recipes.networks.checkpoints import checkpoint_file, has_description, read_torch_file
from lightning_recipes.networks.weights import build_for, read_weights
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.super_resolution.architectures.padding import SizeRule, adapt, own_forward

PREFIX = "spandrel/"

# What the architectures call the keys that the data decides.
_SCALES = ("upscale", "scale", "upscale_factor", "upscaling_factor", "up_scale")
_CHANNELS = (
    *("num_in_ch", "num_out_ch", "in_nc", "out_nc", "in_chans", "in_channels", "out_channels"),
    *("in_ch", "out_ch", "inp_channels", "img_channel", "n_colors"),
)
_NOISE_LEVEL = 15 / 255  # What spandrel tells DRUNet and FDnCNN.
_REACHES: dict[str, Callable[[dict[str, Any]], int]] = {
    "Compact": lambda arguments: arguments["num_conv"] + 2,
    "DnCNN": lambda arguments: arguments["nb"],
    "SPAN": lambda arguments: 21,
}


def is_community(model: ModelConfig) -> bool:
    return bool(model.name and model.name.startswith(PREFIX))


@cache
def _classes() -> dict[str, type[nn.Module]]:
    from spandrel import architectures  # Slow to import.

    names = (found.name for found in pkgutil.iter_modules(architectures.__path__) if found.name[0] != "_")
    modules = (import_module(f"{architectures.__name__}.{name}") for name in names)
    exported = {name: getattr(module, name) for module in modules for name in module.__all__}
    return {PREFIX + name: kind for name, kind in exported.items() if issubclass(kind, nn.Module)}


def find_class(name: str) -> type[nn.Module]:
    if name not in _classes():
        known = ", ".join(each.removeprefix(PREFIX) for each in _classes())
        raise RecipeError(f"Unknown network model.name={name}.{nearest(name, _classes())} spandrel has {known}.")
    return _classes()[name]


@contextmanager
def _quiet() -> Iterator[None]:
    """Several architectures use PyTorch in outdated ways, which a user can do nothing about."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _described(content: Mapping[str, Any]) -> Any:
    """spandrel's descriptor of some weights, or None. Its trial network leaves the random generator alone."""
    from spandrel import ModelLoader, UnsupportedModelError

    try:
        with _quiet(), torch.random.fork_rng(devices=[]):
            return ModelLoader().load_from_state_dict(dict(content))
    except UnsupportedModelError:
        return None


def _data_arguments(kind: type, scale: int, channels: int) -> dict[str, int]:
    taken = inspect.signature(kind).parameters
    given = dict.fromkeys(_SCALES, scale) | dict.fromkeys(_CHANNELS, channels)
    return {name: value for name, value in given.items() if name in taken}


def _plain(value: Any) -> Any:
    """Returns a value with lists for tuples, as a config holds it."""
    return json.loads(json.dumps(value, default=repr))


def build_community(model: ModelConfig, scale: int, channels: int) -> nn.Module:
    """spandrel's own class, made to take any size and to be called as spandrel calls it."""
    name = str(model.name)
    kind = find_class(name)
    with _quiet():
        network = construct(kind, _data_arguments(kind, scale, channels) | model.args, "model.args")
    described = _described(network.state_dict())
    if described is None or type(described.model) is not kind:
        raise RecipeError(
            f"With these model.args, spandrel would not recognise the weights of {name}. To train it all the same, "
            "name its class with model._target_."
        )
    _check_purpose(described, name)
    if (described.scale, described.input_channels) != (scale, channels):
        raise RecipeError(
            f"{name} with these model.args is for data.scale={described.scale} and "
            f"data.channels={described.input_channels}, not for {scale} and {channels}."
        )
    guesses: Any = described.model.hyperparameters
    for key, value in model.args.items():
        if _plain(guess := guesses.get(key, value)) != _plain(value):
            warn(f"Weights do not record model.args.{key}={value}. spandrel will open their export with {guess}.")
    rule = described.size_requirements
    adapt(network, scale, SizeRule(rule.multiple_of, rule.minimum, rule.square), _call_of(described))
    flags = {"16-mixed": described.supports_half, "bf16-mixed": described.supports_bfloat16}
    vars(network)["unsafe_precisions"] = [precision for precision, is_safe in flags.items() if not is_safe]
    architecture = described.architecture.id
    if architecture in _REACHES:
        network.reach = _REACHES[architecture](network.hyperparameters)
    # SPAN, for one, keeps merged weights that only inference reads.
    network.has_unused_parameters = architecture not in ("Compact", "DnCNN", "ESRGAN")
    for layer in (layer for layer in network.modules() if hasattr(layer, "update_params")):
        layer.update_params = partial(_merge_unless_exporting, layer)
    if architecture == "Compact":
        _start_near_identity(network)
    return network


def _merge_unless_exporting(layer: Any) -> None:
    """SPAN merges its branches in every inference, which crashes the exporter. A trial pass has merged them by then."""
    if not torch.compiler.is_exporting():
        type(layer).update_params(layer)


def _check_purpose(described: Any, source: object) -> None:
    given, made = described.input_channels, described.output_channels
    if described.purpose == "Inpainting":
        raise RecipeError(f"{source} is a network for inpainting, which needs a mask. It is no upscaler.")
    if given != made or given not in (1, 3):
        raise RecipeError(f"{source} makes {made} channel(s) from {given}. An upscaler keeps an image's 1 or 3.")


def _call_of(described: Any) -> Callable[[nn.Module, Tensor], Tensor]:
    if described.architecture.id == "DRUNet" or "FDnCNN" in described.tags:
        return _with_noise_level  # spandrel's own call takes one image at a time.
    call = internals.special_call(described)
    return partial(_as_spandrel_calls, call) if call else own_forward


def _with_noise_level(network: nn.Module, images: Tensor) -> Tensor:
    return own_forward(network, torch.cat([images, torch.full_like(images[:, :1], _NOISE_LEVEL)], dim=1))


def _as_spandrel_calls(call: Callable[[Any, Tensor], Tensor], network: nn.Module, images: Tensor) -> Tensor:
    return call(_Unadapted(network), images)


class _Unadapted:
    """The network as spandrel's code expects it."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        return own_forward(self.network, *arguments, **named)

    __call__ = forward


@torch.no_grad()
def _start_near_identity(network: Any) -> None:
    """Compact has no skip connections. From PyTorch's default weights the picture fades out on its way through."""
    first, *inner, last = network.body[::2]
    for layer in (first, *inner):
        nn.init.kaiming_normal_(layer.weight, a=0.25)
    for layer in inner:
        layer.weight.mul_(0.3).add_(nn.init.dirac_(torch.empty_like(layer.weight)))
    for parameter in (last.weight, *(layer.bias for layer in (*inner, last))):
        parameter.zero_()
    first.bias.copy_(-0.45 * first.weight.sum((1, 2, 3)))  # Mid-grey gives 0.


@dataclass(frozen=True)
class CommunityFile:
    name: str
    """The network's name, as `model.name` takes it."""
    arguments: dict[str, Any]
    scale: int
    channels: int
    tensors: dict[str, Tensor]
    """Under the class's keys, which an older file's need not be."""

    def keys(self) -> dict[str, Any]:
        """Returns the recipe keys that the file decides."""
        data = {"scale": self.scale, "channels": self.channels}
        return {"model": {"name": self.name, "args": self.arguments}, "data": data}

    def __str__(self) -> str:
        return f"{self.name.removeprefix(PREFIX)}, ×{self.scale}, {'grey' if self.channels == 1 else 'RGB'}"


def read_community_file(path: Path) -> CommunityFile | None:
    """None unless spandrel knows the weights. It is handed tensors, and never opens the file."""
    try:
        path = checkpoint_file(path)
        content = read_weights(path).tensors if path.suffix == ".safetensors" else read_torch_file(path)
    except RecipeError:
        return None
    if has_description(content) or not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content):
        return None
    from spandrel import canonicalize_state_dict

    found: list[Any] = []

    def build() -> nn.Module:
        found.append(_described(tensors))
        return found[-1].model if found[-1] else nn.Identity()

    try:
        tensors = {
            key: value for key, value in canonicalize_state_dict(dict(content)).items() if torch.is_tensor(value)
        }
        build_for(tensors, path, build)
    except (RuntimeError, LookupError, ValueError, AssertionError, ArithmeticError, AttributeError) as error:
        raise RecipeError(f"spandrel cannot load the weights in {path}: {first_line(error)}") from None
    if (described := found[-1]) is None:
        return None
    _check_purpose(described, path)
    kind, scale, channels = type(described.model), described.scale, described.input_channels
    implied = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    implied |= _data_arguments(kind, scale, channels)
    arguments = {
        key: _plain(value)
        for key, value in described.model.hyperparameters.items()
        if key in implied and _plain(value) != _plain(implied[key])
    }
    name = next(name for name, each in _classes().items() if each is kind)
    return CommunityFile(name, arguments, scale, channels, described.model.state_dict())
