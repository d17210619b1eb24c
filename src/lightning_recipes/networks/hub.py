"""Models from the Hugging Face hub or a folder, through transformers or timm. No code is taken from either."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from lightning_recipes.base.errors import RecipeError, first_line, nearest
from lightning_recipes.networks.architecture import (
    HUB_WEIGHT_FILES,
    Architecture,
    ClassNames,
    LibraryArchitecture,
    downloading,
    names_in_config,
    read_model_config,
    saved_definition,
)
from lightning_recipes.networks.preprocessing import Preprocessing, Processor, measure_preprocessing
from lightning_recipes.networks.probing import choose_memory_format, freeze_unused
from lightning_recipes.networks.timm_models import Timm
from lightning_recipes.schema.recipe import ModelConfig
from lightning_recipes.schema.spec import InputSpec

HUB_PREFIX = "hf-hub:"
# Labels are the data's. The rest could have transformers fetch kernels or code.
_DROPPED = {"id2label", "label2id", "auto_map", "attn_implementation", "experts_implementation", "quantization_config"}
_ALONE: dict[str, Any] = {"trust_remote_code": False}


class Definition(BaseModel):
    """`model.definition` of a hub model: all that builds it again offline."""

    source: str
    config: dict[str, Any]
    spec: InputSpec
    classes: int | None
    """The size of the published head, if there is one."""
    bgr: bool = False
    version: int = 1
    """From 2 on, every unused parameter is frozen. A run of version 1 has some of them in its optimizer."""


def from_hub(model: ModelConfig, key: str) -> Architecture:
    source = str(model.name).removeprefix("timm/" if HUB_PREFIX in str(model.name) else "").removeprefix(HUB_PREFIX)
    source, _, named = source.partition("@") if not Path(source).is_dir() else (source, "", "")
    revision = model.pretrained if isinstance(model.pretrained, str) else named or "main"
    try:
        saved = saved_definition(model, source)
        definition = Definition.model_validate(saved) if saved else _read_definition(source, revision, key)
    except ValidationError as error:
        raise RecipeError(f"The settings of {source} are damaged: {error.errors()[0]['msg']}.") from None
    return (_HubTimm if "architecture" in definition.config else _Transformers)(model, key, definition, revision)


def spec_of_file(init_from: str | None, architecture: Architecture) -> InputSpec | None:
    """Returns the preprocessing of `init_from`: its own if it is a hub model's folder, or else the network's."""
    path = Path(init_from or "")
    folder = path.parent if path.name in HUB_WEIGHT_FILES else path
    if init_from and (folder / "config.json").is_file():
        with suppress(RecipeError):  # It may have been saved without its processor.
            return _read_definition(str(folder), "main", "model").spec
    return architecture.spec_for_file() if init_from else None


def _read_config(source: str, revision: str, key: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    if Path(source).is_dir():
        return read_model_config(Path(source, "config.json"))
    advice = f"Check the name: {key}.name={source} is no folder either. A private model needs `hf auth login`."
    with downloading(source, key, advice):
        return read_model_config(Path(hf_hub_download(source, "config.json", revision=revision)))


def _read_definition(source: str, revision: str, key: str) -> Definition:
    config = _read_config(source, revision, key)
    if "architecture" in config:
        from timm.data import create_transform, resolve_data_config

        published = config.get("pretrained_cfg", config)
        processor = create_transform(**resolve_data_config(pretrained_cfg=published))
        classes = config.get("num_classes", published.get("num_classes"))
        config = {"architecture": config["architecture"], "model_args": config.get("model_args") or {}}
        config["fixed_input_size"] = published.get("fixed_input_size", False)
    else:
        _require_classifier(config, source)
        processor = partial(_pixel_values, _image_processor(source, revision))
        has_head = any("ForImageClassification" in name for name in config.get("architectures") or ())
        classes = (len(config.get("id2label") or ()) or config.get("num_labels", 2)) if has_head else None
    spec, bgr = _preprocessing(processor, source)
    return Definition(source=source, config=_settings(config), spec=spec, classes=classes, bgr=bgr, version=2)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if name not in _DROPPED and not name.startswith("_")}
    return {name: _settings(value) if isinstance(value, Mapping) else value for name, value in kept.items()}


def _require_classifier(config: Mapping[str, Any], source: str) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as known

    # A timm model is built by timm, where its arguments are checked.
    if (kind := config.get("model_type")) not in tuple(known.keys() - {"timm_wrapper"}):
        why = "It needs code of its own, which is never run" if "auto_map" in config else "Choose an image model"
        raise RecipeError(f"transformers has no image classifier for {source}, whose type is {kind}. {why}.")


def _image_processor(source: str, revision: str) -> Any:
    from transformers import AutoImageProcessor

    try:
        with _quiet():
            return AutoImageProcessor.from_pretrained(source, revision=revision, **_ALONE)
    except (OSError, ValueError) as error:
        raise RecipeError(f"Cannot read the preprocessor_config.json of {source}: {first_line(error)}") from None


def _pixel_values(processor: Any, image: Image.Image) -> Tensor:
    with _quiet():
        inputs = processor(image, return_tensors="pt")
    if "pixel_values" not in inputs:
        raise RecipeError(f"it gives {' and '.join(inputs)}, and no pixels")
    return inputs["pixel_values"][0].float()


def _preprocessing(processor: Processor, source: str) -> Preprocessing:
    try:
        return measure_preprocessing(processor)
    except (RecipeError, ValueError, TypeError, RuntimeError) as error:
        raise RecipeError(
            f"We cannot make the pixels that the processor of {source} makes: {first_line(error).rstrip('.')}. Choose "
            "another model, or name a copy of its folder whose processor resizes to one size and normalises."
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers reports a new head as missing weights, and draws a bar for each load."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


class _FromHub(LibraryArchitecture):
    def __init__(self, model: ModelConfig, key: str, definition: Definition, revision: str) -> None:
        super().__init__(definition.source, model, key)
        self.saved, self.config, self.revision = definition, _settings(definition.config), revision
        # A resumed run keeps the very text that it has.
        self.definition = json.dumps(saved_definition(model, self.name) or definition.model_dump())
        if model.pretrained:
            self.tag, self.weights_classes = revision, definition.classes

    def spec(self) -> InputSpec:
        return self.saved.spec

    def class_names(self) -> ClassNames | None:
        """The names are read anew, since a long list has no place in every checkpoint's config."""
        return names_in_config(_read_config(self.name, self.revision, self.key)) if self.saved.classes else None


class _HubTimm(_FromHub, Timm):
    def __init__(self, model: ModelConfig, key: str, definition: Definition, revision: str) -> None:
        super().__init__(model, key, definition, revision)
        self.model_name, self.stored_args = self.config["architecture"], self.config["model_args"]
        self.place = f"local-dir:{self.name}" if Path(self.name).is_dir() else f"hf-hub:{self.name}@{revision}"
        self.has_fixed_size = self.config["fixed_input_size"]


class _Transformers(_FromHub):
    def untrained(self, num_classes: int, spec: InputSpec) -> nn.Module:
        from huggingface_hub.errors import StrictDataclassError
        from transformers import AutoModelForImageClassification

        try:
            with _quiet():
                config = self._config(num_classes)
                network = AutoModelForImageClassification.from_config(config, dtype="float32", **_ALONE)
        except (ImportError, TypeError, ValueError, StrictDataclassError) as error:
            raise RecipeError(f"transformers cannot build {self.name}: {' '.join(str(error).split())[:300]}") from error
        if self.saved.bgr:
            network.register_forward_pre_hook(_reverse_channels)
        if "interpolate_pos_encoding" in signature(network.forward).parameters:
            network.register_forward_pre_hook(_at_any_size, with_kwargs=True)
        network.register_forward_hook(_logits)
        return network.train()

    def build(self, num_classes: int, spec: InputSpec, *, pretrained: bool, keep_head: bool = False) -> nn.Module:
        network = super().build(num_classes, spec, pretrained=pretrained, keep_head=keep_head)
        if self.saved.version > 1:
            choose_memory_format(network, spec)  # It words the error of a size that does not fit.
            freeze_unused(network, spec)
        else:
            for name, parameter in network.named_parameters():
                parameter.requires_grad_(not name.endswith("mask_token"))
        return network

    def published(self, spec: InputSpec) -> Mapping[str, Tensor]:
        from transformers import AutoModelForImageClassification

        config = self._config(self.saved.classes or 2)
        return _read_tensors(AutoModelForImageClassification, self.name, revision=self.revision, config=config)[0]

    def _config(self, num_classes: int) -> Any:
        from transformers import AutoConfig

        _require_classifier(self.config, self.name)
        known = AutoConfig.for_model(**self.config).to_dict()
        for name in self.args.keys() - _settings(known).keys():
            raise RecipeError(
                f"Unknown key {self.key}.args.{name}: {self.name} has no such setting.{nearest(name, known)}"
            )
        settings: dict[str, Any] = self.config | _settings(self.args) | {"num_labels": num_classes}
        settings["architectures"] = settings.get("architectures") or []  # It chooses among a type's classifiers.
        _require_classifier(settings, self.name)
        return AutoConfig.for_model(**settings)


def _read_tensors(kind: Any, source: str | None, **options: Any) -> tuple[dict[str, Tensor], set[str]]:
    """Has transformers load a file. Returns the tensors that it took, and the keys that it had no use for."""
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True, "use_kernels": False}
    with _quiet(), torch.random.fork_rng(devices=[]):
        loaded, report = kind.from_pretrained(source, dtype="float32", **options, **_ALONE)
    misshapen = {name for name, *_ in report["mismatched_keys"]}
    fresh, spare = misshapen.union(report["missing_keys"]), misshapen.union(report["unexpected_keys"])
    return {name: tensor for name, tensor in loaded.state_dict().items() if name not in fresh}, spare


def in_loaded_names(network: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames a file's tensors as transformers does when it loads them, if the network is one of its own."""
    library, known = sys.modules.get("transformers"), network.state_dict().keys()
    if not (library and isinstance(network, library.PreTrainedModel)) or tensors.keys() <= known:
        return tensors
    found, spare = _read_tensors(type(network), None, config=deepcopy(network.config), state_dict=dict(tensors))
    # What does not fit is kept, so that the caller refuses it or leaves it out.
    return found | {name: tensor for name, tensor in tensors.items() if name in spare} if found else tensors


def _reverse_channels(network: nn.Module, args: Any) -> tuple[Any, ...]:
    return args[0].flip(1), *args[1:]


def _at_any_size(network: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"interpolate_pos_encoding": True}


def _logits(network: nn.Module, args: Any, output: Any) -> Tensor:
    return output[0]  # Not every classifier calls them `logits`.
