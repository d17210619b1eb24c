"""A stored config is data. It may name code or a place to write to only if this user has, or says to trust it."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from lightning_recipes.base.errors import RecipeError
from lightning_recipes.base.paths import cache_folder
from lightning_recipes.base.targets import search_in, searched_folders
from lightning_recipes.base.text import write_text

# By the first part of a config key: the modules whose own public names it may use unasked.
_LIBRARIES = {
    "optimizer": ("torch.optim", "timm.optim"),
    "logger": ("pytorch_lightning.loggers",),
    "schedule": ("torch.optim.lr_scheduler",),
    "loss": ("torch.nn", "lightning_recipes.super_resolution"),
    "metrics": (
        *(f"torchmetrics{part}" for part in ("", ".classification", ".clustering", ".regression")),
        *(f"lightning_recipes.{task}" for task in ("classification", "reid", "super_resolution")),
    ),
    "callbacks": ("pytorch_lightning.callbacks",),
}
# Every other logger sends to a service. SpikeDetection writes to the current folder.
_LOCAL_LOGGERS, _WRITES_ELSEWHERE = ("CSVLogger", "TensorBoardLogger"), ("SpikeDetection",)
# The arguments with which loggers and callbacks, and the zoos' networks, are told where to write, send or fetch.
_FOLDERS = ("dirpath", "save_dir")
_PLACES = (*_FOLDERS, "_args_", "log_dir", "logdir", "comet_config", "console_kwargs")
_ZOO_PLACES = ("pretrained_cfg", "pretrained_cfg_overlay", "cache_dir", "checkpoint_path")
# A field of a ModelCheckpoint's file name. Other format codes could fill in dots or slashes.
_FIELD = re.compile(r"\{[\w/-]+(:\d*(\.\d+)?[dfeg]?)?\}")


class _Request(NamedTuple):
    """Something that a config may only ask for with trust."""

    words: str
    target: str
    arguments: Any
    folder: str | None = None
    """Where it writes, if that is all that it asks."""


def _is_library_part(target: str, section: str) -> bool:
    """Only a module's own names count: a longer path could walk through its attributes to anything."""
    module, _, name = target.rpartition(".")
    if section == "metrics" and module in _LIBRARIES[section]:  # Those modules hold other things too.
        kind = getattr(import_module(module), name, None)
        return isinstance(kind, type) and issubclass(kind, import_module("torchmetrics").Metric)
    if section in _LIBRARIES:
        return module in _LIBRARIES[section] and name[:1].isupper() and (section != "loss" or name.endswith("Loss"))
    return module in ("torchvision.models", "timm.models") and name in import_module(module).list_models()


def _requests(values: Mapping[str, Any], prefix: str = "") -> Iterator[_Request]:
    """Yields a request for each part, at any depth, that runs code from elsewhere or chooses a place."""
    section, target = prefix.partition(".")[0], str(values.get("_target_") or "")
    if not prefix and "." in str(values.get("task")):
        yield _Request(f"run code: task={values['task']}", str(values["task"]), None)
    if not prefix and values.get("_instantiator"):  # Lightning calls it with a checkpoint's hyperparameters.
        yield _Request(f"run code: _instantiator={values['_instantiator']}", "_instantiator", values)
    if target and not _is_library_part(target, section):
        yield _Request(f"run code: {prefix}_target_={target}", target, values)
        return  # Trust in it covers its arguments.
    if target and section in ("logger", "callbacks"):
        yield from _places(values, prefix, target)
    for key in (*_ZOO_PLACES, *["_args_"] * (section not in _LIBRARIES), *["model_registry"] * (section == "trainer")):
        if values.get(key):
            yield _Request(f"write or send to a place of its choice: {prefix}{key}={values[key]}", key, values[key])
    for key, value in _groups(values):
        yield from _requests(value, f"{prefix}{key}.")


def _groups(values: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, value in values.items():
        if isinstance(value, list | tuple):
            yield key, {str(position): item for position, item in enumerate(value)}
        elif isinstance(value, Mapping):
            yield key, value


def _places(part: Mapping[str, Any], prefix: str, target: str) -> Iterator[_Request]:
    """Yields a request for each outside place that one of Lightning's loggers or callbacks would write to."""
    words, name = "write or send to a place of its choice", target.rpartition(".")[2]
    if name in _WRITES_ELSEWHERE or (prefix.startswith("logger.") and name not in _LOCAL_LOGGERS):
        yield _Request(f"{words}: {prefix}_target_={target}", target, part)
    for key, value in part.items():
        if (key in _PLACES and value is not None) or _leaves_its_folder(value):
            folder = value if key in _FOLDERS and isinstance(value, str) else None
            yield _Request(f"{words}: {prefix}{key}={value}", target, part, folder)


def _leaves_its_folder(name: Any) -> bool:
    """Whether a `name`, `version` or `filename` could, when it is joined to a folder."""
    if not isinstance(name, str):
        return False
    return bool(re.search(r"^([/~$]|[A-Za-z]:)|(^|/)\.\.(/|$)|://|::|[{}\\]", _FIELD.sub("0", name)))


def _is_in_run(folder: str | None, config: Path) -> bool:
    if not (folder and config.name == "config.yaml") or re.search(r"^[~$]|://|::|\0", folder):
        return False
    return Path(os.path.realpath(folder)).is_relative_to(config.parent.resolve())


def _record(target: str, arguments: Any) -> Path:
    digest = hashlib.sha256(json.dumps([target, arguments], sort_keys=True, default=str).encode())
    return cache_folder() / "trusted" / digest.hexdigest()[:32]


def remember(config: Mapping[str, Any]) -> None:
    """Note the code and places that a run of the user's own names, and the folders in which code was looked for."""
    for request in _requests(config):
        with suppress(RecipeError):  # With no writable cache the run still opens, with trust=true.
            write_text(_record(request.target, request.arguments), json.dumps(searched_folders))


def require_trust(config: Mapping[str, Any], source: Path, trust: bool) -> None:
    for request in _requests(config):
        record = _record(request.target, request.arguments)
        if record.is_file():
            for folder in json.loads(record.read_text()):
                search_in(Path(folder))
        elif not (trust or _is_in_run(request.folder, source)):
            raise RecipeError(
                f"{source} asks to {request.words}. If you trust the file, add trust=true (in Python, trust=True)."
            )
