"""Networks by name, with the preprocessing that their weights were trained on."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError, nearest
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.targets import accepts, construct, import_target, takes_any
from lightning_recipes.base.text import read_text
from lightning_recipes.networks import mcunet, zennet
from lightning_recipes.networks.architecture import Architecture, LibraryArchitecture, no_such_weights, saved_definition
from lightning_recipes.networks.hub import HUB_PREFIX, from_hub
from lightning_recipes.networks.timm_models import TIMM_PREFIX, NamedTimm
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.spec import InputSpec

# timm and torchvision take seconds to import, so each is imported where it is used.

FAMILIES = {"mcunet": mcunet, "zennet": zennet}


def find_architecture(
    model: ModelConfig, own: Mapping[str, Callable[..., nn.Module]] | None = None, key: str = "model"
) -> Architecture:
    """`own` holds a task's own networks by name. `key` is the config section, for messages."""
    own = own or {}
    if model.target:
        return _Factory(import_target(model.target, f"{key}._target_"), model, key)
    if not model.name:
        raise RecipeError(f"No network was given. Set {key}.name or {key}._target_.")
    if model.name in own:
        return _Factory(own[model.name], model, key)
    if model.name in FAMILIES:
        return _Structured(model, key)
    if HUB_PREFIX in model.name or ("/" in model.name and not model.name.startswith(TIMM_PREFIX)):
        return from_hub(model, key)

    import torchvision

    from_torchvision = torchvision.models.list_models(torchvision.models)
    if model.name in from_torchvision:
        return _Torchvision(model, key)

    import timm

    if model.name.startswith(TIMM_PREFIX) and timm.is_model(model.name.removeprefix(TIMM_PREFIX)):
        return NamedTimm(model, key)
    if model.definition or Path(model.name, "config.json").is_file():
        return from_hub(model, key)
    known = [*own, *FAMILIES, *from_torchvision, *(TIMM_PREFIX + name for name in timm.list_models())]
    hint = f" Did you mean {TIMM_PREFIX}{model.name}?" if timm.is_model(model.name) else nearest(model.name, known)
    raise RecipeError(f"Unknown network {key}.name={model.name}.{hint}")


class _Factory(Architecture):
    def __init__(self, factory: Callable[..., nn.Module], model: ModelConfig, key: str) -> None:
        if model.pretrained:
            raise no_such_weights(model, key, model.pretrained, ())
        self.factory, self.args, self.key = factory, model.args, key

    def spec(self) -> InputSpec:
        return InputSpec()

    def build(self, num_classes: int, spec: InputSpec, *, pretrained: bool, keep_head: bool = False) -> nn.Module:
        # ZenNAS calls it num_classes, and MCUNet n_classes.
        names = ("num_classes", "n_classes", "n_class", "classes")
        name = next((name for name in names if accepts(self.factory, name)), names[0])
        if not (accepts(self.factory, name) or takes_any(self.factory)):
            raise RecipeError(f"{self.key}._target_ must take the class count, as num_classes or n_classes.")
        network = construct(self.factory, {**self.args, name: num_classes}, f"{self.key}.args")
        if not isinstance(network, nn.Module):
            raise RecipeError(f"{self.key}._target_ returned a {type(network).__name__}, not a torch.nn.Module.")
        return network


class _Torchvision(LibraryArchitecture):
    def __init__(self, model: ModelConfig, key: str) -> None:
        import torchvision

        super().__init__(str(model.name), model, key)
        self.choices = torchvision.models.get_model_weights(self.name).__members__
        self.weights: Any = None
        if model.pretrained:
            tag = "DEFAULT" if model.pretrained is True else model.pretrained.upper()
            if tag not in self.choices:
                raise no_such_weights(model, key, model.pretrained, self.choices)
            self.weights = self.choices[tag]
            self.tag, self.weights_classes = self.weights.name, len(self.weights.meta["categories"])

    def spec(self) -> InputSpec:
        preset = (self.weights or next(iter(self.choices.values()))).transforms()
        spec = InputSpec().overridden(size=preset.crop_size[0])
        if self.weights is None:
            return spec
        return spec.overridden(
            crop_ratio=preset.crop_size[0] / preset.resize_size[0],
            interpolation=preset.interpolation.value,
            mean=preset.mean,
            std=preset.std,
        )

    def untrained(self, num_classes: int, spec: InputSpec) -> nn.Module:
        import torchvision

        # torchvision changes these settings when it loads weights; a saved network must be rebuilt with them.
        args: dict[str, Any] = {}
        if self.name in ("googlenet", "inception_v3"):
            args = {"init_weights": not self.weights, "transform_input": bool(self.weights)}
        if self.name == "googlenet" and self.weights:
            args["aux_logits"] = False
        if spec.size and self.name.startswith("vit_"):
            args["image_size"] = spec.size[0]
        builder = torchvision.models.get_model_builder(self.name)
        return construct(builder, {**args, **self.args, "num_classes": num_classes}, f"{self.key}.args")

    def published(self, spec: InputSpec) -> Mapping[str, Tensor]:
        from torchvision.models import get_model, vision_transformer

        source = get_model(self.name, weights=self.weights)
        if spec.size and self.name.startswith("vit_"):
            return vision_transformer.interpolate_embeddings(spec.size[0], source.patch_size, source.state_dict())
        return source.state_dict()


class _Structured(Architecture):
    """A network that a structure file describes."""

    def __init__(self, model: ModelConfig, key: str) -> None:
        if model.pretrained:
            raise no_such_weights(model, key, model.pretrained, ())
        self.family, self.args, self.key = FAMILIES[str(model.name)], dict(model.args), key
        if not (file := self.args.pop("structure", None)):
            raise RecipeError(f"{key}.name={model.name} needs {key}.args.structure=FILE.")
        self.file, saved = Path(str(file)), saved_definition(model, str(file))
        self.text = saved["structure"] if saved else read_text(absolute(self.file))
        try:
            self.family.parse(self.text)
        except RecipeError as error:
            raise RecipeError(f"{file} is not a structure of {model.name}: {error}") from None
        self.definition = json.dumps({"source": str(file), "structure": " ".join(self.text.split())})

    def spec(self) -> InputSpec:
        return self.family.input_spec(self.text, self.file.name)

    def build(self, num_classes: int, spec: InputSpec, *, pretrained: bool, keep_head: bool = False) -> nn.Module:
        return construct(self.family.build, self.args, f"{self.key}.args", self.text, num_classes)
