"""Sphinx's settings for `make docs`. The README is the first page."""

from typing import Any

from ccl_dist import __version__

project, release = "ccl-dist", __version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst"]
exclude_patterns = [".*", "runs", "site", "tests"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "furo"
html_title = "ccl-dist"
html_show_copyright = False

SIDEBAR = {
    "Start": "install tutorial cluster-guide results glossary",
    "Images": "adapting many-images methods clustering",
    "Tables": "hiding budgets audit",
    "Running": "own-data evaluation serving slurm scaling performance",
    "Reference": "config python extending architecture ../CHANGELOG",
}


def add_the_sidebar(app: Any, page: str, source: list[str]) -> None:
    """It is added here, so that the README stays plain Markdown."""
    if page != root_doc:
        return
    for caption, names in SIDEBAR.items():
        entries = "\n".join(f"docs/{name}" for name in names.split())
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def setup(app: Any) -> None:
    app.connect("source-read", add_the_sidebar)
