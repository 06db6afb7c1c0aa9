"""The package as a whole: what importing it does, its pictures of fits, and its reference."""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from conftest import standard_normal

import mcmcjax as mj

ROOT = Path(__file__).parents[1]
OPTIONAL = {"arviz_base", "matplotlib", "numpyro", "pandas", "pymc", "scipy", "xarray", "zarr"}


def test_importing_loads_no_extra_and_starts_no_backend():
    # JAX refuses a new count of devices once a backend has started.
    script = (
        "import sys, jax, mcmcjax; jax.config.update('jax_num_cpu_devices', 3); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not OPTIONAL & set(loaded)
    assert not {"mcmcjax.plot", "mcmcjax.scaling", "mcmcjax.testing"} & set(loaded)


def test_a_missing_extra_gives_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[store\]"'):
        mj.sample(standard_normal, 0, store=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(ImportError, match=r'pip install "\.\[store\]"'):
        mj.load(ROOT / "tests/stores/format1")


@pytest.mark.slow
def test_the_pictures_of_a_fit(tmp_path):
    matplotlib.use("agg")
    name = r"$\notacommand$"
    fit = mj.sample(lambda p: standard_normal(p[name]), {name: np.zeros(8)}, chains=4000, seed=1)
    axes = mj.plot.overview(fit, path=tmp_path / "overview.png")
    assert axes.shape == (6, 3)
    assert max(len(ax.lines) for ax in axes.flat) <= 2
    assert mj.plot.overview(fit, names=name).shape == (8, 3)
    assert [ax.get_ylabel() for ax in mj.plot.warm_up(fit)][::2] == ["step size", "acceptance"]
    with pytest.raises(ValueError, match="not in the summary"):
        mj.plot.overview(fit, names=["beta"])


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    modules = mj, mj.constraints, mj.diagnostics, mj.plot, mj.scaling, mj.targets
    names = {name for module in modules for name in module.__all__}
    assert not {name for name in names if not re.search(rf"[`.]{name}\b", reference)}


def test_links_between_pages_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_links_to_sections_lead_to_a_heading():
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text("utf-8")):
            text = (page.parent / (path or page.name)).read_text("utf-8").lower()
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
