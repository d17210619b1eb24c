"""What every source of networks offers, and the one way in which published weights are loaded."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lightning_recipes.base.console import say, warn
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated
from lightning_recipes.base.text import read_text
from lightning_recipes.networks.layers import layers_of, load_tensors
from lightning_recipes.schema.recipe import ModelConfig, RecipeConfig
from lightning_recipes.schema.spec import InputSpec

HUB_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""What transformers and timm call the weights that they save beside a `config.json`."""

T = TypeVar("T")
_ARE_TAGS = {"multi_label_classification": True, "single_label_classification": False}


class ClassNames(NamedTuple):
    names: list[str]
    multi_label: bool | None = None
    """Whether the outputs are tags, where the file says."""


def read_model_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(file)))
    except (ValueError, TypeError) as error:
        raise RecipeError(f"{file} is not a model's config: {first_line(error)}") from None


def names_in_config(config: Mapping[str, Any]) -> ClassNames | None:
    """Reads transformers' `id2label` or timm's `label_names`."""
    names = config.get("id2label") or config.get("label_names") or config.get("labels")
    if isinstance(names, Mapping):
        names = [names.get(str(number)) for number in range(len(names))]
    if not (isinstance(names, list) and names and all(isinstance(name, str | int) for name in names)):
        return None
    return ClassNames(list(map(str, names)), _ARE_TAGS.get(str(config.get("problem_type"))))


def names_of_file(path: Path, metadata: Mapping[str, str]) -> ClassNames | None:
    """Reads the metadata that `export` writes into a safetensors file, or the config beside a hub model's weights."""
    with suppress(KeyError, ValueError):
        if "format_version" in metadata and (found := names_in_config({"labels": json.loads(metadata["classes"])})):
            return found._replace(multi_label=metadata.get("multi_label") == "true")
    config = path.with_name("config.json")
    return names_in_config(read_model_config(config)) if path.name in HUB_WEIGHT_FILES and config.is_file() else None


class Architecture(ABC):
    """An image classifier that can be built for any number of classes."""

    tag: str | None = None
    """The published weights that were asked for."""
    weights_classes: int | None = None
    """How many classes those were trained on."""
    definition: str | None = None
    """What builds it again without the files that it was read from."""

    def pin(self, model: ModelConfig) -> None:
        """Writes into the config what it left open, so that a saved run builds the same network."""
        model.pretrained, model.definition = self.tag or False, self.definition

    def spec_for_file(self) -> InputSpec | None:
        """Returns the preprocessing of weights that come from a file, where the network's name tells it."""
        return self.spec() if self.tag or self.definition else None

    def warn_of_other_statistics(self, spec: InputSpec) -> None:
        """Warns if a module is to normalise otherwise than its published weights were trained."""
        if self.tag and (spec.mean, spec.std) != ((own := self.spec()).mean, own.std):
            warn(
                f"The weights were trained with mean={list(own.mean)} and std={list(own.std)}, and `spec` has others. "
                "Leave `spec` out, and give the DataModule spec=module.spec."
            )

    def class_names(self) -> ClassNames | None:
        """Returns the names that the model's own files give its outputs."""
        return None

    def head_keys(self, network: nn.Module, num_classes: int, spec: InputSpec) -> list[str]:
        """Lists the tensors whose shape follows the class count, including those of auxiliary classifiers."""
        with torch.random.fork_rng(devices=[]):
            wider = self.build(num_classes + 1, spec, pretrained=False).state_dict()
        return [key for key, value in network.state_dict().items() if key in wider and value.shape != wider[key].shape]

    @abstractmethod
    def spec(self) -> InputSpec:
        """Returns the weights' preprocessing, or without weights the classic one at the network's own size."""

    @abstractmethod
    def build(self, num_classes: int, spec: InputSpec, *, pretrained: bool, keep_head: bool = False) -> nn.Module:
        """Builds the network. `pretrained` loads the body's weights of `tag`, and `keep_head` the classifier's too."""


class LibraryArchitecture(Architecture):
    """A network of torchvision, timm or transformers. The library reads its weights, and we account for each tensor."""

    def __init__(self, name: str, model: ModelConfig, key: str) -> None:
        self.name, self.args, self.key = name, model.args, key

    @abstractmethod
    def untrained(self, num_classes: int, spec: InputSpec) -> nn.Module: ...

    @abstractmethod
    def published(self, spec: InputSpec) -> Mapping[str, Tensor]:
        """Returns the tensors that really are in the published file, fitted to `spec`, under the network's keys."""

    def build(self, num_classes: int, spec: InputSpec, *, pretrained: bool, keep_head: bool = False) -> nn.Module:
        network = self.untrained(num_classes, spec)
        if not (pretrained and self.tag):
            return network
        with downloading(self.name, self.key), torch.random.fork_rng(devices=[]):
            published = self.published(spec)
        keep_head = keep_head and bool(self.weights_classes)
        head = [] if keep_head else self.head_keys(network, num_classes, spec)
        wanted = {key: value for key, value in network.state_dict().items() if key not in head}
        loaded = {
            key: published[key] for key in wanted if key in published and published[key].shape == wanted[key].shape
        }
        new = [] if keep_head else _after_last_block(list(wanted), loaded)
        if unfit := [key for key in wanted if key not in loaded and key not in new]:
            raise RecipeError(
                f"The weights of {self.name} do not fit its config and {self.key}.args. They lack "
                f"{format_truncated(unfit)}, or hold them in another shape."
            )
        load_tensors(network, loaded)
        untrained = f" The file has no {format_truncated(layers_of(new))}, so that is new." if new else ""
        say(f"Weights  {len(loaded):,} tensors of {self.name}, {'with' if keep_head else 'without'} a head.{untrained}")
        return network


def _after_last_block(keys: list[str], loaded: Mapping[str, Tensor]) -> list[str]:
    """Lists the tensors between the body and the classifier, such as a last norm. A backbone may lack those."""
    in_body = [key in loaded or any(map(str.isdigit, key.split("."))) for key in keys]
    return keys[len(keys) - in_body[::-1].index(True) :] if loaded else []


class NoSuchWeights(RecipeError):
    """`pretrained` asks for weights that the network's library does not have."""


def no_such_weights(model: ModelConfig, key: str, tag: object, tags: Iterable[str]) -> RecipeError:
    known = ", ".join(tags)
    what = f"no weights tagged {tag}. It has {known}" if known else "no published weights"
    return NoSuchWeights(f"{key}.pretrained: {model.target or model.name} has {what}. For a file, use init_from.")


def find_for_recipe(config: RecipeConfig, find: Callable[[Any], T]) -> T:
    """Calls `find(config.model)`. With `init_from`, it drops `model.pretrained=true` if nothing is published."""
    try:
        return find(config.model)
    except NoSuchWeights:
        if not (config.init_from and config.model.pretrained is True):
            raise
    config.model.pretrained = False
    return find(config.model)


@contextmanager
def downloading(name: str, key: str, advice: str | None = None) -> Iterator[None]:
    """Words the failure of fetching a model's files. `advice` replaces the default fix."""
    # The hub's client logs each retry, and suggests an account, as warnings.
    hub = logging.getLogger("huggingface_hub")
    level = hub.level
    hub.setLevel(logging.ERROR)
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:  # Each HTTP client has its own family of errors.
        if _is_gated(error):
            raise RecipeError(
                f"{name} is gated. Accept its terms on its page at huggingface.co, then log in with `hf auth login` "
                "or set HF_TOKEN."
            ) from error
        fix = "init_from=FILE, or set model.pretrained=false" if key == "model" else f"{key}.init_from=FILE"
        raise RecipeError(
            f"Cannot download or read the files of {name}: {first_line(error)}\n"
            + (advice or f"Fetch the weights on another machine and give them as {fix}.")
        ) from error
    finally:
        hub.setLevel(level)


def _is_gated(error: BaseException | None) -> bool:
    """timm and transformers wrap the hub's error in their own."""
    from huggingface_hub.errors import GatedRepoError

    return error is not None and (isinstance(error, GatedRepoError) or _is_gated(error.__cause__))


def saved_definition(model: ModelConfig, source: str) -> dict[str, Any] | None:
    """Returns `model.definition`, unless it was read from another source than the config now names."""
    try:
        saved = json.loads(model.definition) if model.definition else None
        return saved if saved and saved["source"] == source else None
    except (ValueError, KeyError, TypeError):
        raise RecipeError("model.definition is damaged. Set it to null, and it is read anew.") from None
