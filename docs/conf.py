"""Sphinx's settings. The source folder is the whole repository, so links work in both places."""

import importlib.metadata
import os
import pkgutil
import re
import sys
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

sys.path.insert(0, str(Path(__file__).parent))
import api_members

# Without TF-Agents, `Trajectory` and its kin are our own classes, which have our docstrings.
os.environ["TF_USE_LEGACY_KERAS"] = "0"

project = html_title = "trajectory-tools"
release = importlib.metadata.version(project)
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["*.md", "docs/**.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build", "dist", "**/.ipynb_checkpoints"]

myst_heading_anchors = 4
smartquotes = False  # Quoted words are often Python strings, which readers copy.
nb_execution_mode = "off"
nb_merge_streams = True
nb_ipywidgets_js = {}  # They would come from a CDN.

default_role = "literal"
autodoc_default_options = {"members": True, "inherited-members": True, "special-members": True}
autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # `show_signature` gives them.
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
pygments_dark_style = "github-dark"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False


def skip_member(app, what, name, member, skip, options):
    context = app.env.current_document
    owner = pkgutil.resolve_name(f"{context.autodoc_module}:{context.autodoc_class}")
    return name not in api_members.members(owner)


def show_signature(app, what, name, call, options, signature, result):
    if api_members.Entry(name, is_called=False) in ENTRIES or what == "property":
        return None
    parameters, _, result = str(api_members.signature(call)).partition(" -> ")
    return parameters, result


def short_names():
    """The full name of each entry, by the ways in which the text may spell it."""
    found = {}
    for entry in ENTRIES:
        short = entry.name.removeprefix("trajectory_tools.")
        last = short.rpartition(".")[2]
        found[short if "." in short else f"tt.{short}"] = entry.name
        if last[0].isupper() or "_" in last:  # A plain word, such as `split`, may be a keyword.
            found[last] = entry.name
    return found


ENTRIES = api_members.entries()
SHORT_NAMES = short_names()


def link_names(app, doctree):
    """Links code such as `tt.Windows(4)` or `ReplayBuffer.sample` to its entry, on every page."""
    for code in list(doctree.findall(nodes.literal)):
        if isinstance(code.parent, nodes.title | nodes.reference | nodes.inline):
            continue
        name = re.match(r"[\w.]*", code.astext())[0]
        owner, _, member = name.rpartition(".")
        if name in SHORT_NAMES:
            target = SHORT_NAMES[name]
        elif owner in SHORT_NAMES:
            target = f"{SHORT_NAMES[owner]}.{member}"
        else:
            continue
        link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=target)
        code.replace_self(link)
        link += code


def link_type(app, env, reference, text):
    """Links a type in a signature to its entry."""
    name = SHORT_NAMES.get(reference["reftarget"])
    if reference.get("refdomain") != "py" or name is None:
        return None
    page = reference.get("refdoc", env.docname)
    return env.domains["py"].resolve_xref(env, page, app.builder, "obj", name, reference, text)


def offer_notebook(app, doctree):
    source = Path(doctree["source"])
    if source.suffix == ".ipynb":
        link = addnodes.download_reference("", "Download this notebook", reftarget=source.name)
        title = doctree.next_node(nodes.title)
        title.parent.insert(1, nodes.paragraph("", "", link))


def offer_examples(app, doctree):
    """Makes a name such as `examples/demo.py` a download, as the wheel has no examples."""
    for code in list(doctree.findall(nodes.literal)):
        if re.fullmatch(r"examples/\w+\.py", code.astext()):
            link = addnodes.download_reference(reftarget=f"/{code.astext()}")
            code.replace_self(link)
            link += code


def setup(app):
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-signature", show_signature)
    app.connect("doctree-read", link_names)
    app.connect("doctree-read", offer_notebook, priority=400)  # Before downloads are collected.
    app.connect("doctree-read", offer_examples, priority=400)
    app.connect("missing-reference", link_type)
