"""Filling in a page, which is one HTML file that works offline."""

from pathlib import Path
from typing import Any

import jinja2

from lightning_recipes.base.console import format_score, printable
from lightning_recipes.base.outputs import file_start
from lightning_recipes.base.text import write_text
from lightning_recipes.reporting.charts import draw, shows_speed


def render(template: str, target: Path, **content: Any) -> None:
    """`template` names a file in this folder that extends `layout.html`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"score": format_score, "svg": draw}
    environment.tests["speed"] = shows_speed
    # A file name that is not valid text must not cost the page.
    write_text(target, printable(environment.get_template(template).render(**content)))


def is_page(path: Path) -> bool:
    return b" lightning_recipes</title>" in file_start(path)
