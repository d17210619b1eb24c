"""Finds, reads and writes config files."""

from pathlib import Path
from typing import Any

import yaml

from lightning_recipes.base.errors import RecipeError, first_line
from lightning_recipes.base.paths import absolute
from lightning_recipes.base.text import read_text

ROOT = "train"
"""The name of our root config."""
SUFFIXES = (".yaml", ".yml")


def shipped(name: str) -> Path:
    """Finds `recipes` or `conf`: in an installed package, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parents[1] / name


def list_recipes() -> dict[str, str]:
    """Returns each recipe's name, with the opening line of its file, which says what it trains."""
    return {file.stem: _title(file) for file in sorted(shipped("recipes").glob("*.yaml"))}


def _title(file: Path) -> str:
    """Returns the first line below Hydra's package line."""
    return file.read_text(encoding="utf-8").splitlines()[1].lstrip("# ")


def list_groups(*folders: Path) -> dict[str, list[str]]:
    """Lists the options of each config group: ours, and those in the user's folders."""
    groups = {"recipe": set(list_recipes())}
    for folder in (shipped("conf"), *folders):
        for file in sorted(folder.glob("*/**/*.yaml")):
            groups.setdefault(file.parent.relative_to(folder).as_posix(), set()).add(file.stem)
    return {group: sorted(options) for group, options in groups.items()}


def yaml_file(name: str | Path, folder: Path = Path()) -> Path | None:
    """Finds the file that a path means, with or without its suffix."""
    path = absolute(folder / Path(name).expanduser())
    return next(filter(Path.is_file, (path, *(Path(f"{path}{suffix}") for suffix in SUFFIXES))), None)


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a file's keys, with interpolations left as text."""
    # Imported here so that `list` does not wait for them.
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from lightning_recipes.schema.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, check_extent

    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise RecipeError(f"{path} is not a config: it has more than {MAX_CONFIG_BYTES:,} bytes.")
    try:
        text = read_text(path)
        check_extent(yaml.compose(text, yaml.SafeLoader), path)
        content = OmegaConf.to_container(OmegaConf.create(text))
    except RecursionError:
        raise RecipeError(f"{path} is nested more than {MAX_CONFIG_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise RecipeError(f"{path} is not a valid config: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise RecipeError(f"{path} should hold keys and values, not a list.")
    return {str(key): value for key, value in content.items()}


def as_yaml(values: Any) -> str:
    """Formats a config as YAML that reads back the same."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        # OmegaConf reads more spellings as numbers than PyYAML does, such as 1e3.
        numeric = text[:1].isdigit() or text.startswith(("+", "-", "."))
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if numeric else None)


_Dumper.add_representer(str, _Dumper.represent_text)
