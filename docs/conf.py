"""Sphinx's settings for `make docs`. Its source is the repository's root, so that links work as in plain Markdown."""

import re

from sphinx.ext.napoleon import GoogleDocstring

from lightning_recipes import __version__

project, release = "lightning_recipes", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs", "docs/*.md", "docs/*.rst", "examples", "examples/*.md"]
html_theme, html_title, html_show_copyright = "furo", project, False

myst_heading_anchors = 4
default_role = "literal"  # Docstrings mark code as Markdown does.
# Members that only our own modules call on each other. What the reference lists is promised.
internal = """later_scores match_classes older_values soft_loss threshold_finder unaugmented_train_set uncropped
use_classes warn_if_changed"""
autodoc_default_options = {"members": True, "imported-members": True, "member-order": "bysource"}
autodoc_default_options["exclude-members"] = ",".join(internal.split())
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 88


def add_sidebar(app, name, source):
    """Lists the pages in the order in which the README's tables name them, and then the API."""
    if name == root_doc:
        pages = dict.fromkeys(re.findall(r"^\| \[[^]]+\]\(([\w/-]+)\.md\)", source[0], re.MULTILINE))
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "docs/api", "CONTRIBUTING", "```"])


def read_arguments(app, kind, name, member, options, lines):
    """Formats `Args:`. As an extension, napoleon would also take all before a colon for an attribute's type."""
    if "Args:" in lines:
        lines[:] = GoogleDocstring(lines).lines()


def setup(app):
    app.connect("autodoc-process-docstring", read_arguments)
    app.connect("source-read", add_sidebar)
