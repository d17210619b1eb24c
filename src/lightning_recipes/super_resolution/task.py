"""Super-resolution, as the runner sees it."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, format_truncated
from lightning_recipes.core.facts import Inventory
from lightning_recipes.core.task import Task
from lightning_recipes.data.listing import existing_folder, image_files
from lightning_recipes.networks.checkpoints import Checkpoint, Description, read_checkpoint, read_torch_file
from lightning_recipes.networks.onnx_files import is_onnx
from lightning_recipes.networks.weights import Weights, load_weights, read_weights, renamed
from lightning_recipes.schema.spec import InputSpec
from lightning_recipes.super_resolution.architectures.community import PREFIX, is_community, read_community_file
from lightning_recipes.super_resolution.architectures.onnx_upscalers import read_onnx_upscaler
from lightning_recipes.super_resolution.architectures.residual import RCAN_IT, from_rcan_it, is_rcan_it
from lightning_recipes.super_resolution.config import DIRECTIONS, SuperResolutionConfig, UpscalerOptions
from lightning_recipes.super_resolution.facts import SuperResolutionFacts, spec_for
from lightning_recipes.super_resolution.networks import NETWORKS, build_network, find_network
from lightning_recipes.super_resolution.predictor import Upscaler

# What only training needs is imported where it is used, so that `predict` starts without Lightning.
if TYPE_CHECKING:
    from lightning_recipes.core.pictures import Picture
    from lightning_recipes.super_resolution.data import SuperResolutionDataModule
    from lightning_recipes.super_resolution.module import SuperResolutionModule

_THEIR_RCAN = f"{PREFIX}RCAN"
_TRAIN_FIRST = (
    "An adversarial loss sharpens an upscaler that is trained already. Train recipe=sr_photo first and give that run "
    "as init_from=RUN, or give one of the community's files as init_from=FILE."
)


class SuperResolution(Task[SuperResolutionConfig, SuperResolutionFacts]):
    config_type = SuperResolutionConfig
    facts_type = SuperResolutionFacts
    predict_options_type = UpscalerOptions
    directions, later_scores = DIRECTIONS, ("perceptual",)

    def __init__(self, config: SuperResolutionConfig) -> None:
        super().__init__(config)
        if not (config.model.name or config.model.target):
            if config.init_from:
                raise RecipeError(
                    f"{read_weights(Path(config.init_from)).path} does not bring its network here, as a run or one of "
                    "the community's files does without init_rename. Set model.name, model.args and data.scale."
                )
            if config.loss.gan_weight:
                raise RecipeError(_TRAIN_FIRST)
        find_network(config.model)
        self._has_new_upsampler = False
        self._discriminator: dict[str, Tensor] = {}
        """The discriminator of the run that `init_from` names."""

    @classmethod
    def read_model_file(cls, path: Path) -> Checkpoint | None:
        if is_onnx(path):
            return read_onnx_upscaler(path)
        if (file := read_community_file(path)) is None:
            return None
        config = {"task": "super_resolution", **file.keys()}
        description = Description(config=config, spec=spec_for(file.channels), facts={"scale": file.scale})
        note = f"Note     spandrel reads {path.name} as {file}."
        if file.name == _THEIR_RCAN:
            note += " It takes ReLU and a res_scale of 1 for granted. For others, give recipe=NAME init_from=FILE."
        return Checkpoint(path, description, file.tensors, notes=(note,))

    @classmethod
    def inherited(cls, config: Any) -> dict[str, Any]:
        """One of the community's files brings its network, scale and channels. A run of such a network brings that.

        Where the recipe names no network, any run brings all three, its pixel range and its discriminator's size.
        """
        if not config.init_from or config.init_rename or config.model.target:
            return {}
        path = Path(config.init_from)
        if not (config.model.name or path.exists()):
            raise RecipeError(f"init_from={path} does not exist, and the recipe takes its network from there.")
        with suppress(RecipeError):  # The run will say what is wrong with it.
            if file := read_community_file(path):
                # Our RCAN loads these too, and can be told the settings that they do not record.
                return {} if (file.name, config.model.name) == (_THEIR_RCAN, "rcan") else file.keys()
            saved = read_checkpoint(path, verify=False).description.config
            model = saved.get("model") or {}
            if not config.model.name and saved.get("task") == "super_resolution":
                data = {key: saved["data"].get(key) for key in ("scale", "channels", "pixel_range")}
                taken = {"model": model | {"freeze": False}, "data": data}
                has_discriminator = saved.get("loss", {}).get("gan_weight") and "discriminator" in saved
                return taken | (
                    {"discriminator": {"width": saved["discriminator"]["width"]}} if has_discriminator else {}
                )
            if str(model.get("name")).startswith(PREFIX):
                return {"model": {"name": model["name"], "args": model.get("args", {})}}
        return {}

    @cached_property
    def initial_weights(self) -> Weights | None:
        config = self.config
        if not config.init_from:
            return None
        path = Path(config.init_from)
        if is_community(config.model) and not config.init_rename and (file := read_community_file(path)):
            say(f"Note     spandrel reads {path.name} as {file}.")
            return Weights(path, file.tensors)
        return renamed(read_weights(path), config.init_rename)

    def input_spec(self, saved: InputSpec | None) -> InputSpec:
        channels = self.config.data.channels
        if saved and saved.channels != channels and not self.config.init_exclude:
            raise RecipeError(f"These weights are for data.channels={saved.channels}, not {channels}.")
        return spec_for(channels).overridden(pixel_range=self.config.data.pixel_range)

    def data(
        self, spec: InputSpec, splits: Collection[str], saved: SuperResolutionFacts | None
    ) -> SuperResolutionDataModule:
        from lightning_recipes.super_resolution.data import SuperResolutionDataModule

        config = self.config
        if saved:
            self._check_scale(saved)
        if "train" in splits and config.model.name == "bicubic":
            raise RecipeError("model.name=bicubic has no parameters to train. Use `evaluate` to score it.")
        if "train" in splits and config.loss.gan_weight and config.data.patch_size * config.data.scale < 8:
            raise RecipeError("The discriminator needs outputs of 8 pixels or more. Raise data.patch_size.")
        if (
            self.for_training
            and (preview := config.data.preview_root)
            and not any(image_files(existing_folder(preview, "data.preview_root")))
        ):
            raise RecipeError(f"data.preview_root={preview} holds no images.")
        return SuperResolutionDataModule(
            **config.data.model_dump(),
            augment=config.augment,
            degrade=config.degrade,
            splits=splits,
            seed=config.seed,
            border=config.scoring.border,
            saved_split=self.saved_split(splits, saved),
        )

    def monitor_for(self, data: Any) -> str:
        """An export is scored with no perceptual network."""
        lacks_network = not (self.for_training or self.config.loss.compares_features)
        return self.config.monitor.replace("/perceptual", "/psnr") if lacks_network else self.config.monitor

    def inventory(self, spec: InputSpec) -> Inventory:
        from lightning_recipes.super_resolution.data import take_inventory

        return take_inventory(self.config.data, self.config.trainer.validates, self.config.scoring.border)

    def facts_without_data(self) -> SuperResolutionFacts:
        return SuperResolutionFacts(scale=self.config.data.scale)

    def _check_scale(self, facts: SuperResolutionFacts) -> None:
        if facts.scale != (scale := self.config.data.scale):
            raise RecipeError(
                f"These weights upscale by {facts.scale}, not by data.scale={scale}. To train a network for the new "
                "scale from them, use init_from."
            )

    def network(self, spec: InputSpec, facts: SuperResolutionFacts, *, pretrained: bool) -> nn.Module:
        self._check_scale(facts)
        return build_network(self.config.model, facts.scale, spec)

    def load_initial_weights(self, network: nn.Module, weights: Weights) -> None:
        """Weights for another scale load without their upsampler."""
        model = self.config.model
        if model.name in NETWORKS and not model.target:
            self._warn_of_other_settings(weights)
        if model.name == "rcan" and is_rcan_it(weights.tensors):
            weights = replace(weights, tensors=from_rcan_it(weights.tensors))
        is_whole_tail = model.target or model.name == "fsrcnn"
        upsampler = "tail" if is_whole_tail else _last_layer(network) if is_community(model) else "tail.0"
        ours, theirs = (_shapes(_of_layer(tensors, upsampler)) for tensors in (network.state_dict(), weights.tensors))
        # ×1 has no upsampler.
        may_lack_one = model.name in ("rcan", "edsr") and bool(_of_layer(weights.tensors, "tail.1"))
        self._has_new_upsampler = ours != theirs and (bool(ours and theirs) or may_lack_one)
        load_weights(network, weights, [*self.config.init_exclude, *[upsampler] * self._has_new_upsampler])
        if self.config.loss.gan_weight and weights.description and weights.path.suffix == ".ckpt":
            state = read_torch_file(weights.path)["state_dict"]
            own = {key: tensor for key, tensor in state.items() if key.startswith("discriminator.")}
            self._discriminator = _of_layer(own, "discriminator")

    def _warn_of_other_settings(self, weights: Weights) -> None:
        """Some arguments change what weights mean, but not their shapes."""
        defaults = inspect.signature(find_network(self.config.model)).parameters
        unseen = {key: defaults[key].default for key in RCAN_IT if key in defaults}
        ours, name = unseen | self.config.model.args, weights.path.name
        model = weights.description.config.get("model", {}) if weights.description else {}
        if model.get("name"):
            theirs = unseen | model.get("args", {})
            for key in (key for key in unseen if ours[key] != theirs[key]):
                warn(
                    f"{name} was trained with {key} {theirs[key]}, and this network has {ours[key]}. "
                    f"To match it, add model.args.{key}={theirs[key]}."
                )
            return
        published, source = (RCAN_IT, "RCAN-it's") if is_rcan_it(weights.tensors) else (unseen, "The authors'")
        # EDSR's authors published files with either res_scale.
        known = [key for key in unseen if key == "activation" or self.config.model.name == "rcan"]
        if differing := [key for key in known if ours[key] != published[key]]:
            fixes = " ".join(f"model.args.{key}={str(published[key]).lower()}" for key in differing)
            warn(
                f"{name} does not record its {differing[0]}, and this network's is {ours[differing[0]]}. "
                f"{source} files need {fixes}."
            )

    def check_scorable(self, facts: SuperResolutionFacts) -> None:
        if self._has_new_upsampler:
            raise RecipeError(
                f"{self.config.init_from} is for another scale than data.scale={facts.scale}, so the upsampler would "
                "be random. Set data.scale to the file's, or train from it first."
            )

    def module(
        self, network: nn.Module, spec: InputSpec, facts: SuperResolutionFacts, *, training: bool
    ) -> SuperResolutionModule:
        from lightning_recipes.super_resolution.module import SuperResolutionModule

        config = self.config
        in_fp32 = training and facts.bits > 8 and config.trainer.precision == "auto"
        if in_fp32:
            say("Note     The images have 16 bits, more than mixed precision keeps, so the network trains in fp32.")
        module = self.module_class(SuperResolutionModule)(
            network,
            facts.scale,
            channels=spec.channels,
            scoring=config.scoring,
            upscale=config.upscale,
            train_in_fp32=in_fp32,
            **self._loss_arguments(training),
            ema=config.ema if training else None,
            # Where the held-out set is a benchmark, it must not choose between raw and averaged weights either.
            monitor=config.monitor if config.checkpointing.best == "monitor" else None,
            **self.module_arguments(),
        )
        module.has_auto_precision = config.trainer.precision == "auto"
        if training and config.loss.gan_weight:
            self._start_discriminator(module.discriminator)
        if training and module.perceptual:
            say(f"Loss     compares {format_truncated(list(module.perceptual.layers), 5)} of the perceptual network")
        return module

    def _loss_arguments(self, training: bool) -> dict[str, Any]:
        """The newer arguments are passed only where they count, since a user's subclass may not take them."""
        config, loss = self.config, self.config.loss
        if not loss.compares_features:
            return {"loss": loss if training else None}
        if not training:  # Scoring needs the perceptual network, and no discriminator.
            return {"loss": {"perceptual_weight": 1.0}, "perceptual": config.perceptual}
        return {"loss": loss, "perceptual": config.perceptual, "discriminator": config.discriminator}

    def _start_discriminator(self, discriminator: nn.Module) -> None:
        if not self.config.init_from:
            warn(_TRAIN_FIRST)
        elif _shapes(self._discriminator) == _shapes(discriminator.state_dict()):
            discriminator.load_state_dict(self._discriminator)
            say("Note     The discriminator continues from init_from.")
        elif self._discriminator:
            say("Note     The discriminator of init_from has another size, so this one starts afresh.")

    def pictures(self, module: SuperResolutionModule, data: SuperResolutionDataModule) -> list[Picture]:
        from lightning_recipes.super_resolution.pictures import pictures

        start: Any = self.open_start and self.open_start()
        return pictures(Upscaler(module.network, module.spec, module.scale, self.config.upscale), start, data)

    def predictor(self, network: nn.Module, spec: InputSpec, facts: SuperResolutionFacts) -> Upscaler:
        return Upscaler(network, spec, facts.scale, self.config.upscale)


def _last_layer(network: nn.Module) -> str:
    """Names the last convolution. In Compact, SPAN and their like, it alone depends on the scale."""
    return [name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d)][-1]


def _of_layer(tensors: Mapping[str, Tensor], layer: str) -> dict[str, Tensor]:
    """Returns one layer's tensors under its own keys, whatever wrappers it lies in."""
    parts = ((f".{key}".partition(f".{layer}.")[2], tensor) for key, tensor in tensors.items())
    return {rest: tensor for rest, tensor in parts if rest}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


TASK = SuperResolution
