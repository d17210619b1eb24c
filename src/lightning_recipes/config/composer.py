"""Hydra finds and orders the files of a run. This is the one module that uses its internals."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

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
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_recipes.base.console import warn
from lightning_recipes.base.errors import RecipeError, first_line, format_truncated, nearest
from lightning_recipes.base.targets import search_in
from lightning_recipes.config.choices import as_hydra_text, choice_names, is_choice, is_hydra_setting, search_places
from lightning_recipes.config.files import SUFFIXES, list_groups, shipped, yaml_file
from lightning_recipes.config.overrides import DELETED, RawOverride, by_grammar, literal, nest
from lightning_recipes.config.source import FolderSource, option_for, readable

ROOT = "train"
MAX_CONFIG_FILES = 100


@dataclass(frozen=True)
class Layer:
    """One file's keys, under its package."""

    path: str
    keys: dict[str, Any]


@contextmanager
def borrowing_hydra() -> Iterator[None]:
    """Hydra's errors become ours, and its global state is left as the caller's own app had it."""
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
    return unknown_option(group or "config", name, error.options or list_groups().get(group, []), where)


def unknown_option(group: str, name: str, options: Sequence[str], where: str = "") -> RecipeError:
    if name.endswith(SUFFIXES):
        return RecipeError(f"The {group} file {name} does not exist{where}.{nearest(Path(name).stem, options)}")
    hint = nearest(name, options) or (f" Choose from {', '.join(options)}, or give a file." if options else "")
    key = {"model": " For any network, set model.name.", "data": " For a data set, set data.root."}.get(group, "")
    return RecipeError(f"Unknown {group} {name}{where}.{hint}{key}")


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
    """The part of a command's overrides that is Hydra's: folders, the root config, groups and `hydra.*`.

    Use it inside `borrowing_hydra`.
    """

    def __init__(self, values: Mapping[str, Any], loader: type[Loader] = Loader) -> None:
        self.keys = {key: value for key, value in values.items() if not is_hydra_setting(key)}
        """The overrides that are left: those of single keys."""
        self.config_name = literal(values.get("hydra.job.config_name")) or ROOT
        self.settings = [
            f"~{key}" if value is DELETED else f"{'++' * key.startswith('hydra.')}{key}={as_hydra_text(value)}"
            for key, value in values.items()
            if is_hydra_setting(key) and key not in ("hydra.searchpath", "hydra.job.config_name")
        ]
        self.loader = loader(_search_path(values))
        self._repository = self.loader.repository_for(self.config_name, [])[1]
        chosen = [key for key, value in self.keys.items() if is_choice(key, value) and self._is_group(key)]
        self.choices = [self._choice(key, self.keys.pop(key)) for key in chosen]

    def _is_group(self, key: str) -> bool:
        return self._repository.group_exists(key.partition("@")[0])

    def _choice(self, key: str, value: Any) -> str:
        if (names := choice_names(value)) is None:
            return f"~{key}"
        group = key.partition("@")[0]
        if isinstance(value, RawOverride) and not yaml_file(value.unquoted()):
            by_grammar(key, value)  # It refuses several values outside a sweep.
        options = [f"'{self._option(group, name)}'" for name in (names if isinstance(names, list) else [names])]
        return f"{key}=[{','.join(options)}]" if isinstance(names, list) else f"{key}={options[0]}"

    def _option(self, group: str, name: str | Path) -> str:
        """An option by name, or else a file by its path."""
        plain = isinstance(name, str) and re.fullmatch(r"[\w+-][\w./+-]*", name) and not name.endswith(SUFFIXES)
        if plain and self._repository.config_exists(f"{group}/{name}"):
            return str(name)
        if file := yaml_file(name):
            return option_for(file)
        raise unknown_option(group, str(name), self._repository.get_group_options(group))

    def layers(self) -> list[Layer]:
        """The files in Hydra's order, from the lowest up."""
        defaults, repository = self._defaults()
        loaded = {entry.config_path: repository.load_config(entry.config_path) for entry in defaults.defaults}
        choices = defaults.overrides.known_choices
        entries = _without_replaced(
            defaults.defaults,
            loaded,
            {group for group in choices if choices[group]} | set(defaults.overrides.override_choices),
        )
        layers = []
        for entry in entries:
            if not str(entry.config_path).startswith("hydra/"):
                keys: Any = OmegaConf.to_container(loaded[entry.config_path].config)
                layers.append(Layer(str(entry.config_path), nest({entry.package: keys} if entry.package else keys)))
        # A recipe is named after the file that was chosen, also where that puts `_self_` first.
        if isinstance(name := choices.get("recipe"), str) and (chosen := loaded.get(f"recipe/{name}")):
            layers.insert(
                1 + max(n for n, each in enumerate(layers) if each.path.startswith("recipe/")),
                Layer("", {"recipe": chosen.config.get("recipe", name)}),
            )
        return layers

    def _defaults(self) -> tuple[Any, _Repository]:
        while True:
            parsed, repository = self.loader.repository_for(self.config_name, [*self.choices, *self.settings])
            try:
                return create_defaults_list(repository, self.config_name, parsed, True, False), repository
            except RecursionError:
                raise RecipeError("A config extends itself, through `defaults:`.") from None
            except HydraException as error:
                # Like a key, a group needs no +.
                unlisted = re.search(r"use \+(.*?)=", str(error))
                places = [
                    n for n, choice in enumerate(self.choices) if unlisted and choice.startswith(f"{unlisted[1]}=")
                ]
                if not places:
                    raise
                self.choices[places[0]] = f"+{self.choices[places[0]]}"

    def hydra_node(self) -> DictConfig:
        """Hydra's own settings, under the key `hydra`. Call `layers` first."""
        overrides = ["++hydra.job.name=train", *self.choices, *self.settings]
        config = ConfigLoaderImpl.load_configuration(self.loader, self.config_name, overrides, RunMode.RUN)
        choices = config.hydra.runtime.choices
        choices.update({group: Path(readable(name)).stem for group, name in choices.items() if "%2F" in str(name)})
        return config

    def app(self) -> Hydra:
        """For what Hydra does as a whole: sweeps, `--info` and tab completion."""
        return Hydra("train", self.loader)


def _search_path(values: Mapping[str, Any]) -> Any:
    search_path = create_config_search_path(f"{FolderSource.scheme()}://")
    SourcesRegistry.instance().register(FolderSource)
    for place in search_places(values):
        if isinstance(place, Path):
            if not place.is_dir():
                raise RecipeError(f"The config folder {place} does not exist.")
            _warn_of_hidden_files(place)
            search_in(place.parent)  # A project keeps its code beside its conf/.
        url = f"{FolderSource.scheme()}://{place}" if isinstance(place, Path) else place
        search_path.prepend("command-line", url, SearchPathQuery(provider="schema"))
    return search_path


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
