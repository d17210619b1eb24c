"""Hydra finds and orders the files of a run. This is the one module that uses its internals.

A file that is chosen by its path gets an option name that spells that path, so Hydra treats it as any other option.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated, nearest
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.targets import search_in
from lightning_recipes.base.text import read_text
from lightning_recipes.config.files import ROOT, SUFFIXES, list_groups, list_recipes, read_yaml, shipped, yaml_file
from lightning_recipes.config.interpolation import resolve
from lightning_recipes.config.merge import escape
from lightning_recipes.config.overrides import (
    DELETED,
    RawOverride,
    as_hydra_text,
    choice_names,
    flatten,
    is_choice,
    is_hydra_setting,
    literal,
    nest,
    parse_value,
    search_places,
)

MAX_CONFIG_FILES = 100
_PACKAGE_LINE = re.compile(r"\A(?:\s*#\s*@.*\n)*?\s*#\s*@package +(\S+)")
# Their files set keys of any section, so they need no package line.
_GLOBAL_GROUPS = ("recipe", "machine", "debug")


@dataclass(frozen=True)
class Layer:
    """One file's keys, under its package."""

    path: str
    keys: dict[str, Any]


class _Repository(CachingConfigRepository):
    """Counts what Hydra reads, since a few defaults lists that name one another twice stand for billions of files."""

    reads = 0

    def load_config(self, config_path: str) -> Any:
        self.reads += 1
        if self.reads > 4 * MAX_CONFIG_FILES:
            raise RecipeError(f"The defaults lists name more than {MAX_CONFIG_FILES} files, or a file extends itself.")
        try:
            loaded: Any = super().load_config(config_path)
        except ValueError as error:  # Hydra's word for a defaults list of the wrong shape.
            raise RecipeError(readable(first_line(error))) from None
        for entry in loaded.defaults_list if loaded else ():
            entry.optional |= getattr(entry, "path", None) in loaded.header.get("optional", "").split()
        return loaded


class Loader(ConfigLoaderImpl):
    """Composes Hydra's own settings, the node `hydra`. The other keys are ours to merge."""

    def repository_for(self, config_name: str, overrides: list[str]) -> tuple[list[Any], _Repository]:
        parsed, repository = OverridesParser.create().parse_overrides(overrides), _Repository(self.repository)
        self._process_config_searchpath(config_name, parsed, repository)
        return parsed, repository

    _parse_overrides_and_create_caching_repo = repository_for  # type: ignore[assignment]

    def _embed_result_config(self, ret: Any, package_override: str | None) -> Any:  # type: ignore[override]
        embedded = super()._embed_result_config(ret, package_override)
        assert isinstance(embedded.config, DictConfig)
        return replace(embedded, config=OmegaConf.masked_copy(embedded.config, ["hydra"]))


class Composer:
    """Applies the overrides that are Hydra's: folders, the root config, groups and `hydra.*`."""

    def __init__(self, values: Mapping[str, Any], loader: type[Loader]) -> None:
        self.keys = {key: value for key, value in values.items() if not is_hydra_setting(key)}
        """The overrides that are left: those of single keys."""
        self.config_name = literal(values.get("hydra.job.config_name")) or ROOT
        self.settings = [
            f"~{key}" if value is DELETED else f"{'++' * key.startswith('hydra.')}{key}={as_hydra_text(value)}"
            for key, value in values.items()
            if is_hydra_setting(key) and key not in ("hydra.searchpath", "hydra.job.config_name")
        ]
        self.loader = loader(search_path(values))
        self._repository = self.loader.repository_for(self.config_name, [])[1]
        chosen = [key for key, value in self.keys.items() if is_choice(key, value) and self._is_group(key)]
        self.choices = [self._choice(key, self.keys.pop(key)) for key in chosen]
        self.layers = self._find_layers()
        """The files, in Hydra's order, from the lowest up."""

    def _is_group(self, key: str) -> bool:
        return self._repository.group_exists(key.partition("@")[0])

    def _choice(self, key: str, value: Any) -> str:
        if (names := choice_names(value)) is None:
            return f"~{key}"
        group = key.partition("@")[0]
        if isinstance(value, RawOverride) and not yaml_file(value.unquoted()):
            parse_value(key, value)  # It refuses several values outside a sweep.
        options = [f"'{self._option(group, name)}'" for name in (names if isinstance(names, list) else [names])]
        return f"{key}=[{','.join(options)}]" if isinstance(names, list) else f"{key}={options[0]}"

    def _option(self, group: str, name: str | Path) -> str:
        """Finds an option by its name, or else a file by its path."""
        plain = isinstance(name, str) and re.fullmatch(r"[\w+-][\w./+-]*", name) and not name.endswith(SUFFIXES)
        if plain and self._repository.config_exists(f"{group}/{name}"):
            return str(name)
        if file := yaml_file(name):
            return _option_for(file)
        raise _unknown_option(group, str(name), self._repository.get_group_options(group))

    def _find_layers(self) -> list[Layer]:
        defaults, repository = self._defaults()
        loaded = {entry.config_path: repository.load_config(entry.config_path) for entry in defaults.defaults}
        choices = defaults.overrides.known_choices
        chosen_groups = {group for group in choices if choices[group]} | set(defaults.overrides.override_choices)
        layers = []
        for entry in _without_replaced(defaults.defaults, loaded, chosen_groups):
            if not str(entry.config_path).startswith("hydra/"):
                keys: Any = OmegaConf.to_container(loaded[entry.config_path].config)
                layers.append(Layer(str(entry.config_path), nest({entry.package: keys} if entry.package else keys)))
        # A recipe is named after the file that was chosen, also where that puts `_self_` first.
        if isinstance(name := choices.get("recipe"), str) and (chosen := loaded.get(f"recipe/{name}")):
            last = max(n for n, layer in enumerate(layers) if layer.path.startswith("recipe/"))
            layers.insert(last + 1, Layer("", {"recipe": chosen.config.get("recipe", name)}))
        return layers

    def value_in_files(self, key: str) -> Any:
        """Returns what the topmost file that has a top-level key sets it to."""
        return next((layer.keys[key] for layer in reversed(self.layers) if key in layer.keys), None)

    def _defaults(self) -> tuple[Any, _Repository]:
        """Has Hydra make its defaults list. Like a key, a group needs no +, so one is added where Hydra asks for it."""
        while True:
            parsed, repository = self.loader.repository_for(self.config_name, [*self.choices, *self.settings])
            try:
                return create_defaults_list(repository, self.config_name, parsed, True, False), repository
            except RecursionError:
                raise RecipeError("A config extends itself, through `defaults:`.") from None
            except HydraException as error:
                unlisted = re.search(r"use \+(.*?)=", str(error))
                places = [
                    n for n, choice in enumerate(self.choices) if unlisted and choice.startswith(f"{unlisted[1]}=")
                ]
                if not places:
                    raise
                self.choices[places[0]] = f"+{self.choices[places[0]]}"

    def given_settings(self) -> set[str]:
        """Returns the keys under `hydra` that the overrides or the files set."""
        in_files = (key for layer in self.layers for key in flatten({"hydra": layer.keys.get("hydra") or {}}))
        return {*in_files, *(setting.lstrip("+~").partition("=")[0] for setting in self.settings)} - {"hydra"}

    def hydra_node(self) -> DictConfig:
        """Composes Hydra's own settings, under the key `hydra`."""
        overrides = ["++hydra.job.name=train", *self.choices, *self.settings]
        config = ConfigLoaderImpl.load_configuration(self.loader, self.config_name, overrides, RunMode.RUN)
        choices = config.hydra.runtime.choices
        choices.update({group: Path(readable(name)).stem for group, name in choices.items() if "%2F" in str(name)})
        return config

    def resolve(self, merged: dict[str, Any]) -> dict[str, Any]:
        """Resolves a merged config, in which `${hydra:…}` and `hydra.run.dir` mean what they do in any Hydra app."""
        given, text = self.given_settings(), repr(merged)
        if not (given or "${hydra" in text):  # Composing Hydra's own settings takes longer than all the rest.
            return resolve(merged) if "${" in text or "???" in text else merged
        config = self.hydra_node()
        self._describe_job(config.hydra)
        HydraConfig.instance().set_config(config)
        folder = merged.get("run_dir") or ("${hydra.run.dir}" if "hydra.run.dir" in given else None)
        if folder is None and "runtime.output_dir" in text:  # It is otherwise named once the run has passed its checks.
            folder = "outputs/${recipe}/${now:%Y-%m-%d_%H-%M-%S}"
        if isinstance(folder, str):
            folder = resolve({"run_dir": folder}, merged | {"run_dir": folder, "hydra": config.hydra})["run_dir"]
            merged["run_dir"] = escape(str(absolute(folder)))
            with read_write(config.hydra):
                config.hydra.runtime.output_dir = config.hydra.run.dir = merged["run_dir"]
            HydraConfig.instance().set_config(config)
        return resolve(merged, {"hydra": config.hydra})

    def _describe_job(self, node: DictConfig) -> None:
        """Adds the single keys, which Hydra has not seen, and a sweep's number for the job."""
        node.overrides.task += [
            f"~{key}" if value is DELETED else f"{key}={escape(str(value))}" for key, value in self.keys.items()
        ]
        node.job.override_dirname = override_dirname(node)
        if HydraConfig.initialized():
            node.job.merge_with(OmegaConf.masked_copy(HydraConfig.get().job, ["id", "num"]))  # type: ignore[arg-type]

    def app(self) -> Hydra:
        """Returns Hydra's app, which runs sweeps, `--info` and tab completion."""
        return Hydra("train", self.loader)


@contextmanager
def open_composer(values: Mapping[str, Any], loader: type[Loader] = Loader) -> Iterator[Composer]:
    with hydra_context():
        yield Composer(values, loader)


@contextmanager
def hydra_context() -> Iterator[None]:
    """Turns Hydra's errors into ours, and leaves its global state as the caller's own app had it."""
    base, config = version.VersionBase.instance(), HydraConfig.instance()
    earlier = base.version_base, config.cfg
    version.setbase("1.3")
    if not OmegaConf.has_resolver("hydra"):
        setup_globals()
    try:
        yield
    except MissingConfigException as error:
        raise _missing(error) from None
    except HydraException as error:
        raise RecipeError(
            readable(" ".join(str(error.__cause__ or error).split("\n    full_key")[0].split()))
        ) from None
    finally:
        base.version_base, config.cfg = earlier


def _missing(error: MissingConfigException) -> RecipeError:
    group, _, name = str(error.missing_cfg_file).rpartition("/")
    parent = re.match(r"In '(.*?)':", str(error))
    where = f", named in {readable(parent[1])}" if parent and parent[1] not in (ROOT, "hydra/config") else ""
    return _unknown_option(group or "config", name, error.options or list_groups().get(group, []), where)


def _unknown_option(group: str, name: str, options: Sequence[str], where: str = "") -> RecipeError:
    if name.endswith(SUFFIXES):
        return RecipeError(f"The {group} file {name} does not exist{where}.{nearest(Path(name).stem, options)}")
    hint = nearest(name, options) or (f" Choose from {', '.join(options)}, or give a file." if options else "")
    key = {"model": " For any network, set model.name.", "data": " For a data set, set data.root."}.get(group, "")
    return RecipeError(f"Unknown {group} {name}{where}.{hint}{key}")


def override_dirname(node: DictConfig) -> str:
    """Makes `hydra.job.override_dirname` as Hydra does, from `overrides.task`."""
    rules = node.job.config.override_dirname
    pairs = (readable(text).replace("'", "").partition("=") for text in OmegaConf.to_container(node.overrides.task))  # type: ignore[union-attr, arg-type]
    kept = (f"{key}{rules.kv_sep}{value}" for key, _, value in pairs if key.lstrip("+~") not in rules.exclude_keys)
    return rules.item_sep.join(sorted(kept))


def search_path(values: Mapping[str, Any]) -> Any:
    """Lists where Hydra looks: in our configs, and then in the folders of `hydra.searchpath`."""
    path = create_config_search_path(f"{_FolderSource.scheme()}://")
    SourcesRegistry.instance().register(_FolderSource)
    for place in search_places(values):
        if isinstance(place, Path):
            if not place.is_dir():
                raise RecipeError(f"The config folder {place} does not exist.")
            _warn_of_hidden_files(place)
            search_in(place.parent)  # A project keeps its code beside its conf/.
        url = f"{_FolderSource.scheme()}://{place}" if isinstance(place, Path) else place
        path.prepend("command-line", url, SearchPathQuery(provider="schema"))
    return path


@cache
def _warn_of_hidden_files(folder: Path) -> None:
    ours = {"train.yaml", *(f"{group}/{name}.yaml" for group, names in list_groups().items() for name in names)}
    if folder.resolve() != shipped("conf").resolve() and (hidden := sorted(n for n in ours if (folder / n).is_file())):
        warn(f"In {folder}, our files of the same name are taken in place of {format_truncated(hidden)}. Rename yours.")


def _without_replaced(
    entries: list[ResultDefault], loaded: Mapping[Any, Any], chosen_later: set[str]
) -> list[ResultDefault]:
    """Drops a recipe's choice from a group where a later recipe or the command line chooses from that group too."""
    replaced: set[tuple[Any, str]] = set()
    for entry in reversed(entries):
        groups = set((loaded[entry.config_path].header.get("groups") or "").split())
        replaced |= {(entry.config_path, group) for group in groups & chosen_later}
        chosen_later = chosen_later | groups
    parents = {entry.config_path: entry.parent for entry in entries}

    def is_replaced(path: Any, parent: Any) -> bool:
        group = str(path).partition("/")[0]
        inherited = str(parent).startswith(f"{group}/") and group != "recipe"
        return (parent, group) in replaced or (inherited and is_replaced(parent, parents[parent]))

    return [entry for entry in entries if not is_replaced(entry.config_path, entry.parent)]


def _option_for(file: Path) -> str:
    """Spells a path as an option's name. That starts with a slash's code, also where a path starts with a drive."""
    return quote(f"/{file}", safe="", errors="surrogateescape")


def _path_in(option: str) -> str:
    return unquote(option, errors="surrogateescape")[1:]


def readable(text: str) -> str:
    """Returns Hydra's text with paths in place of the option names that spell them."""
    return re.sub(r"(?:[\w/]+/)?(%2F[^\s'|:]*)", lambda found: _path_in(found[1]), text)


class _FolderSource(ConfigSource):
    """Reads a folder of configs, within our limits. With no folder it is `conf/`, with `recipes/` as `recipe`."""

    @staticmethod
    def scheme() -> str:
        return "lightning-recipes"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return self._place(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [*self._place(config_path).glob("[!._]*")]
        groups = [path.name for path in entries if path.is_dir()] + ["recipe"] * (not (self.path or config_path))
        options = [path.stem for path in entries if path.suffix in SUFFIXES]
        return sorted(groups * (results_filter != ObjectType.CONFIG) + options * (results_filter != ObjectType.GROUP))

    def _place(self, config_path: str) -> Path:
        group, _, rest = config_path.partition("/")
        if not self.path and group == "recipe":
            return shipped("recipes") / rest
        return Path(self.path or shipped("conf")) / config_path

    def _file(self, config_path: str) -> Path | None:
        if (name := config_path.rpartition("/")[2]).startswith("%2F"):
            return Path(_path_in(name))
        file = yaml_file(self._place(config_path))
        return file if file and file.suffix in SUFFIXES else None

    def load_config(self, config_path: str) -> ConfigResult:
        file, group = self._file(config_path), config_path.partition("/")[0]
        assert file is not None
        content, named = read_yaml(file), _PACKAGE_LINE.match(read_text(file))
        # A logger's file that is named by its path holds `logger:` itself.
        is_global = group in _GLOBAL_GROUPS or (group == "logger" and "%2F" in config_path and "logger" in content)
        header = {"package": named[1] if named else "_global_" if is_global else None}
        if group == "recipe":
            search_in(file.parent)
            defaults, notes = _recipe_defaults(content.pop("defaults", None), file)
            content = {"defaults": defaults, "recipe": file.stem, **content}
            header |= notes
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), header)


def _recipe_defaults(given: Any, file: Path) -> tuple[list[Any], dict[str, str]]:
    """Rewrites a recipe's defaults list for Hydra, and notes its choices from our groups and which are optional.

    The root lists those groups after the recipe, so that the command line wins. A recipe can neither list them
    again nor override them there, so its choice becomes a plain entry beneath its own keys.
    """
    ours, entries, groups, optional = list_groups(), list[Any](), [], list[str]()
    for entry in given if isinstance(given, list) else [given] * bool(given):
        if not (isinstance(entry, dict) and len(entry) == 1):
            entries.append(_extended(entry, file) if isinstance(entry, str) else entry)
            continue
        ((key, choice),) = entry.items()
        *words, group = str(key).split()
        group, _, package = group.lstrip("/").partition("@")
        if group == "recipe":
            chosen: list[Any] = [_extended(str(choice), file)]
        elif group in ours and not (package or "${" in str(choice)):
            groups.append(group)
            chosen = [f"/{group}/{name}" for name in (choice if isinstance(choice, list) else [choice]) if name]
            optional += chosen * ("optional" in words)
        else:
            chosen = [entry]
        # `override` stands last in a list, and what it chooses still lies beneath the file's own keys.
        beneath = "override" in words and "_self_" in entries and chosen != [entry]
        at = entries.index("_self_") if beneath else len(entries)
        entries[at:at] = chosen
    overrides = [
        entry for entry in entries if isinstance(entry, dict) and str(next(iter(entry), "")).startswith("override ")
    ]
    notes = {"groups": " ".join(groups), "optional": " ".join(optional)}
    return [entry for entry in entries if entry not in overrides] + overrides, notes


def _extended(entry: str, file: Path) -> str:
    """A recipe extends one of ours by name, and another of the user's by its path from this one."""
    name, at, package = entry.removeprefix("/recipe/").partition("@")
    if entry == "_self_" or name in list_recipes() or not (beside := yaml_file(name, file.parent)):
        return entry
    return f"{_option_for(beside)}{at}{package}"
