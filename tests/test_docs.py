"""The manual's Python runs, and its links lead somewhere."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from support import require_library

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each block is padded with blank lines, so that a traceback points into the page."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in BLOCK.finditer(text)
        if block[1] == "python"
    ]


def runnable_pages():
    for page in PAGES:
        if code := "".join(python_blocks(page)):
            marks = [pytest.mark.pretrained] if "from_pretrained" in code else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(runnable_pages()))
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, since dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in python_blocks(page):
        if "from flax" in block:
            require_library("flax.nnx")
        exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    targets = [link.split("#")[0] for link in re.findall(r"\]\(([^):\s]+)\)", prose)]
    # The package's sources are absent when the tests run against a wheel.
    targets = [target for target in targets if "jaxtorch_prim/" not in target]
    assert not [target for target in targets if not (page.parent / target).exists()]
