"""The code in the README, the docs and the notebooks runs."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))

pytestmark = pytest.mark.manual


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(code_blocks, PAGES)), ids=lambda page: page.stem)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in code_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("MCMCJAX_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    nbclient.execute(nbformat.read(path, as_version=4), cwd=str(tmp_path), timeout=300)


def test_the_example_in_the_docstring_of_sample():
    assert doctest.testmod(importlib.import_module("mcmcjax.api.sample")).failed == 0
