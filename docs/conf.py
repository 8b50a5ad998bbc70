"""Builds the site, from the repository's root: `sphinx-build -EW -c docs . build/site`.

The whole repository is the source folder, so that a page's relative links work in both.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

project = html_title = "nvdsl"
extensions = ["myst_parser", "docs.extensions.repository", "docs.extensions.reference"]
root_doc = "README"
source_suffix = {".md": "markdown", ".py": "markdown"}
include_patterns = ["*.md", "docs/**.md", "examples/*", "tutorials/*"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4
default_role = "literal"
# Only the dash after a parameter's name. Quotes stay as they are typed.
smartquotes_action = "D"
toc_object_entries_show_parents = "all"
add_function_parentheses = False

html_theme = "furo"
pygments_dark_style = "github-dark"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_use_index = False
html_search_scorer = str(Path(__file__).with_name("extensions") / "scorer.js")
