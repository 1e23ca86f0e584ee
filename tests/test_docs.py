"""The Python in the manual and in the public docstrings runs, and links lead somewhere."""

import inspect
import pkgutil
import re
import sys
import textwrap
import types
from pathlib import Path

import jax
import pytest

import jaxtorch_prim
from support import require_library

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
API = ROOT / "docs/reference/api.md"
PUBLIC_NAMES = re.findall(r"^::: (\S+)$", API.read_text(), re.MULTILINE)
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks_in(text):
    """Each block is padded with blank lines, so that a traceback points into the text."""
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in BLOCK.finditer(text)
        if block[1] == "python"
    ]


def python_blocks(page):
    return blocks_in(page.read_text())


def runnable_pages():
    for page in PAGES:
        if code := "".join(python_blocks(page)):
            marks = [pytest.mark.pretrained] if "from_pretrained" in code else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs blocks in one namespace, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    # A real module, since dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def run(blocks, source):
        if jax.default_backend() != "cpu" and "default_backend" not in "".join(blocks):
            pytest.skip("its modules stay on the CPU")
        for block in blocks:
            if "from flax" in block:
                require_library("flax.nnx")
            exec(compile(block, str(source), "exec"), vars(module))

    return run


@pytest.mark.parametrize("page", list(runnable_pages()))
def test_python_blocks_run_in_order(page, run):
    run(python_blocks(page), page)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_each_public_name_has_an_example_that_runs(name, run):
    run(python_blocks(API), API)
    if ".nnx." in name:
        require_library("flax.nnx")
    examples = blocks_in(inspect.getdoc(pkgutil.resolve_name(name)))
    assert examples
    run(examples, name)


def test_the_reference_has_every_public_name():
    assert {f"jaxtorch_prim.{name}" for name in jaxtorch_prim.__all__} <= set(PUBLIC_NAMES)


def test_the_faq_has_every_error_class():
    faq = (ROOT / "docs/faq.md").read_text()
    assert not [name for name in jaxtorch_prim.errors.__all__ if name not in faq]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
    titles = (re.sub(r"\]\(.*\)|[^\w -]", "", heading) for heading in headings)
    return anchor in (title.lower().replace(" ", "-") for title in titles)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    # The package's sources are absent when the tests run against a wheel.
    links = [to for to in re.findall(r"\]\(([^):\s]+)\)", prose) if "jaxtorch_prim/" not in to]
    assert not [link for link in links if not leads_somewhere(page, link)]
