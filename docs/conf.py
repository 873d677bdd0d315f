"""Sphinx's settings for `make docs`.

The source folder is the whole checkout, so that a relative link works there and on the site alike.
"""

import inspect
import pathlib

from sphinx.util import logging

import jaxsel

project, release = "jaxsel", jaxsel.__version__
extensions = ["myst_nb", "numpydoc", "sphinx.ext.autosummary", "sphinx_copybutton"]
include_patterns = ["*.md", "docs/**", "notebooks/*.ipynb", "benchmarks/results/*.md"]
exclude_patterns = [".*", "build", "docs/templates"]
root_doc = "docs/contents"
templates_path = [str(pathlib.Path(__file__).parent / "templates")]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_in_temp = True  # some notebooks write files
nb_execution_raise_on_error = True
nb_execution_timeout = 600

# A docstring's `name` becomes a link if it can. Only a link into jaxsel must lead somewhere.
default_role = "py:obj"
nitpicky = True
nitpick_ignore_regex = [(r"py:.*", r"(?!jaxsel\.).*")]

# The reference lists each module's __all__. Types stand in the docstrings, beside the shapes.
autosummary_ignore_module_all = False
autosummary_filename_map = {"jaxsel.linalg.Moments": "jaxsel.linalg.Moments-class"}
autodoc_typehints = "none"
maximum_signature_line_length = 88
numpydoc_show_class_members = False


def skip_member(app, what, name, member, skip, options):
    """Show a class's own methods and properties; scikit-learn documents the ones it gives."""
    if skip or inspect.isclass(member):
        return skip
    function = getattr(member, "fget", member)
    return not (inspect.isfunction(function) and function.__module__.startswith("jaxsel"))


def require_docstring(app, what, name, member, options, lines):
    """Fail the build for a public name without a docstring. A dataclass's made-up one is none."""
    if not any(lines) or lines[0].startswith(f"{name.rpartition('.')[2]}("):
        logging.getLogger(__name__).warning("%s is public, but has no docstring", name)


def setup(app):
    """Register the two rules above."""
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-docstring", require_docstring, priority=0)
