"""The manual stays true to the code."""

import re
import runpy
import shlex
from importlib import import_module

import pytest

from lightning_recipes import cli, list_recipes, load_recipe
from lightning_recipes.config.files import list_groups
from lightning_recipes.config.overrides import as_mapping
from lightning_recipes.config.sweeping import plan
from lightning_recipes.schema.section import all_keys
from lightning_recipes.schema.tasks import find_task, own_tasks
from support.released import MODULES
from support.runs import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]
COMMAND = re.compile(
    r"^(?:# Command: +|srun |torchrun .* )?(?:(?:python )?train\.py|lightning-recipes (\w+)) ?(.*)", re.M
)
KEYS = {
    key
    for task in map(find_task, own_tasks())
    for key in (*all_keys(task.config_type), *all_keys(task.predict_options_type))
}
# Keys under these go to a constructor.
OPEN = (
    "model.args.",
    "optimizer.momentum",
    "optimizer.nesterov",
    "optimizer.groups.",
    "callbacks.",
    "logger.",
    "metrics.",
    "data.val_root.",
)


def commands():
    for path in (*PAGES, *sorted(REPOSITORY.glob("recipes/*.yaml")), REPOSITORY / "examples/slurm.sbatch"):
        for name, rest in COMMAND.findall(path.read_text().replace("\\\n", " ")):
            yield pytest.param(name or "train", shlex.split(rest, comments=True), id=f"{path.name}: {name} {rest}"[:90])


@pytest.mark.parametrize(("name", "words"), list(commands()))
def test_each_command_composes(name, words):
    usage = cli._help(name)
    values = as_mapping(word for word in words if "=" in word)
    own = {
        key: values.pop(key)
        for key in list(values)
        if key != "recipe" and re.search(rf"\b{re.escape(key)}=", usage) and key not in KEYS
    }
    for key in values:
        assert key in KEYS or key in (*list_groups(), "experiment") or key.startswith((*OPEN, "hydra")), (key, own)
    if "recipe" in values and values["recipe"] in list_recipes() and name != "predict":
        # The files that a command names are the reader's own.
        values = {key: text for key, text in values.items() if key not in ("init_from", "teacher.checkpoint")}
        config = plan(values).config if "-m" in words else load_recipe(None, values)
        assert config.recipe in list_recipes()


def test_each_flag_maps_to_a_key_that_exists():
    rows = re.findall(r"^\| .* \| (.*) \|$", (REPOSITORY / "docs/from-scripts.md").read_text(), re.M)
    named = {word for row in rows for word in re.findall(r"`(\w+\.[\w.]+)`", row)}
    assert len(named) > 40
    assert [key for key in named - KEYS if not key.startswith(OPEN)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_names_every_recipe_and_page():
    readme = PAGES[0].read_text()
    assert [name for name in (*list_recipes(), *(page.name for page in PAGES[1:])) if name not in readme] == []


def test_the_page_of_keys_is_the_schemas():
    writer = runpy.run_path(str(REPOSITORY / "docs/write_keys.py"))
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["page"](), "Run `make docs`."
    assert [key for key in KEYS if f"| `{key}" not in writer["PAGE"].read_text(encoding="utf-8")] == []


@pytest.mark.parametrize("module", MODULES)
def test_each_public_name_has_a_docstring_so_that_the_reference_lists_it(module):
    package = import_module(f"lightning_recipes{module}")
    members = {name: getattr(package, name) for name in package.__all__}
    own = {name: each for name, each in members.items() if getattr(each, "__module__", "").startswith("lightning_")}
    assert [name for name, each in own.items() if not each.__doc__ or each.__doc__.startswith(f"{name}(")] == []
