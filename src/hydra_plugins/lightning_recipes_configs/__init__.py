"""Lets any Hydra app find lightning_recipes' root config `train`, its recipes and its groups.

Hydra imports every plug-in in every app, so this one imports nothing of lightning_recipes.
"""

from importlib.util import find_spec
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf


class ShippedConfigs(ConfigSource):
    """`conf/`, with `recipes/` as the group `recipe`."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.conf, self.recipes = (FileConfigSource(provider, f"{self.path}/{name}") for name in ("conf", "recipes"))
        self.is_wanted = False

    @staticmethod
    def scheme() -> str:
        return "shipped-recipes"

    def _route(self, config_path: str) -> tuple[FileConfigSource, str]:
        group, _, rest = config_path.partition("/")
        self.is_wanted |= group == "recipe"
        return (self.recipes, rest) if group == "recipe" else (self.conf, config_path)

    def available(self) -> bool:
        return self.conf.available()

    def is_group(self, config_path: str) -> bool:
        """In an app that has no use for us, `optimizer=adam` must go on setting a key and not pick our option."""
        source, path = self._route(config_path)
        return source.is_group(path) and self.is_wanted

    def is_config(self, config_path: str) -> bool:
        source, path = self._route(config_path)
        return source.is_config(path)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        source, path = self._route(config_path)
        at_top = not config_path and results_filter != ObjectType.CONFIG
        return sorted([*source.list(path, results_filter), *["recipe"] * at_top])

    def load_config(self, config_path: str) -> ConfigResult:
        source, path = self._route(config_path)
        self.is_wanted, loaded = True, source.load_config(path)
        if source is self.recipes:
            OmegaConf.update(loaded.config, "recipe", Path(path).stem)
        return loaded


class LightningRecipesSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if (spec := find_spec("lightning_recipes")) and spec.origin:
            package = Path(spec.origin).parent
            home = package if (package / "conf").is_dir() else package.parents[1]  # Installed, or in a checkout.
            search_path.append("lightning_recipes", f"{ShippedConfigs.scheme()}://{home}")
