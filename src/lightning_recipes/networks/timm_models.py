"""timm's networks. timm takes seconds to import, so it is imported where it is used."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.targets import construct
from lightning_recipes.networks.architecture import LibraryArchitecture, no_such_weights
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.spec import InputSpec

TIMM_PREFIX = "timm/"


class Timm(LibraryArchitecture):
    """A network that `timm.create_model` builds, from its own registry or from a saved config."""

    model_name: str
    """The network in timm's registry."""
    place: str
    """The name under which timm finds the weights."""
    stored_args: Mapping[str, Any] = {}
    """The constructor's arguments in a saved config."""
    has_fixed_size: bool

    def untrained(self, num_classes: int, spec: InputSpec) -> nn.Module:
        import timm

        if not timm.is_model(self.model_name):
            raise RecipeError(f"{self.name} is a {self.model_name}, which this version of timm does not have.")
        for name in filter(_is_for_loading, self.stored_args):
            raise RecipeError(f"The model_args of {self.name} hold {name}, which is no setting of a network.")
        arguments = {"num_classes": num_classes} | self._arguments(spec)
        return construct(timm.create_model, arguments, f"{self.key}.args", self.model_name, stored=self.stored_args)

    def published(self, spec: InputSpec) -> Mapping[str, Tensor]:
        """timm checks a file only while the head is left as it is, so the network is first loaded as published."""
        loading = {name: value for name, value in self.args.items() if _is_for_loading(name)}
        try:
            tensors = self._load(loading)
        except RuntimeError as error:
            if "state_dict" not in first_line(error):
                raise
            raise RecipeError(
                f"The weights of {self.name} do not fit its config: {' '.join(str(error).split())[:400]}\n"
                "If only their names differ, give the file as init_from too."
            ) from None
        is_resized = self.has_fixed_size and (spec.size != self.spec().size or "img_size" in self.stored_args)
        if self.args == loading and not is_resized:
            return tensors
        # timm fits the weights to another size or stem, and with no head it forgives what they lack.
        fitted = self._load(self._arguments(spec) | {"num_classes": 0})
        return {key: fitted.get(key, value) for key, value in tensors.items()}

    def _arguments(self, spec: InputSpec) -> dict[str, Any]:
        return ({"img_size": spec.size} if self.has_fixed_size else {}) | self.args

    def _load(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        import timm

        network = construct(timm.create_model, arguments | {"pretrained": True}, f"{self.key}.args", self.place)
        return network.state_dict()


def _is_for_loading(argument: str) -> bool:
    """Whether an argument of `create_model` says where weights come from, and not what the network is."""
    return argument.startswith("pretrained") or argument in ("cache_dir", "checkpoint_path")


class NamedTimm(Timm):
    """A network of timm's registry, named `timm/NAME.TAG`."""

    card: Any
    """timm's record of the weights and their preprocessing."""

    def __init__(self, model: ModelConfig, key: str) -> None:
        import timm

        name, _, named_tag = str(model.name).removeprefix(TIMM_PREFIX).partition(".")
        tag = model.pretrained if isinstance(model.pretrained, str) else named_tag
        if named_tag and tag != named_tag:
            raise RecipeError(f"{key}.name={model.name} and {key}.pretrained={tag} name different weights.")
        tags = [each.partition(".")[2] for each in timm.list_pretrained(f"{name}.*")]
        if (tag and tag not in tags) or (model.pretrained and not tags):
            raise no_such_weights(model, key, tag, tags)
        if model.pretrained and not tag:
            default = timm.get_pretrained_cfg_value(name, "tag")
            tag = default if default in tags else tags[0]
        card: Any = timm.get_pretrained_cfg(f"{name}.{tag}" if tag else name, allow_unregistered=False)
        self.card = card
        self.model_name = self.place = f"{name}.{card.tag}" if card.tag else name
        self.names_weights, self.has_fixed_size = bool(tag), card.fixed_input_size
        super().__init__(TIMM_PREFIX + self.model_name, model, key)
        if model.pretrained:
            self.tag, self.weights_classes = card.tag, card.num_classes - (card.label_offset or 0)

    def spec(self) -> InputSpec:
        return self._published_spec() if self.tag else InputSpec(size=self.card.input_size[1:])

    def spec_for_file(self) -> InputSpec | None:
        return self._published_spec() if self.names_weights else None

    def published(self, spec: InputSpec) -> Mapping[str, Tensor]:
        if self.card.crop_pct > 1 or self.card.crop_mode == "border":
            warn(f"timm pads the images of {self.name}, and we cut out their centre, so its scores differ from ours.")
        return super().published(spec)

    def _published_spec(self) -> InputSpec:
        return InputSpec(
            size=self.card.input_size[1:],
            crop_ratio=min(1.0, self.card.crop_pct),
            resize="squash" if self.card.crop_mode == "squash" else "center",
            interpolation=self.card.interpolation,
            mean=self.card.mean,
            std=self.card.std,
        )
