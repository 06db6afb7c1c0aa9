"""Which rows the summary shows, and that the labels of its picture can be read."""

import itertools

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import mcmcjax as mj
from mcmcjax.api.summary import COLUMNS, Summary

LONG_NAME = "standard_deviation_of_the_random_slopes_between_counties"
MOMENTS = {"a": (0, 1), "far": (123456.789, 1e-3), LONG_NAME: (-2e-5, 1e-6), "z": (-25e3, 4e3)}


@pytest.fixture(scope="module")
def fit():
    def observe(x):
        scaled = {name: mean + sd * x[i] for i, (name, (mean, sd)) in enumerate(MOMENTS.items())}
        return scaled | {"b": {"matrix": jnp.outer(x[:2], x[1:]), "wide": jnp.tile(x, 50)}}

    return mj.sample(lambda x: -(x**2).sum() / 2, np.zeros(4), observe=observe, seed=1)


def test_names_choose_rows_in_their_order(fit):
    whole, chosen = fit.summary(), fit.summary(["z", "b.matrix[1,2]", "b.wide[7]"])
    assert chosen.names == ["z", "b.matrix[1, 2]", "b.wide[7]"]
    jax.tree.map(
        np.testing.assert_allclose, *(list(map(s.row, chosen.names)) for s in (whole, chosen))
    )
    assert len(fit.summary("b").names) == 206 and "b.wide[199]" in str(fit.summary("b.wide"))
    for names, message in ("fat", "Is 'far' meant"), ([], "empty"), ([0], "text"), (3, "list"):
        with pytest.raises((ValueError, TypeError), match=message):
            fit.summary(names)


def test_every_variable_is_printed(fit):
    rows = [line.split()[0] for line in str(fit.summary()).split("\n\n")[0].splitlines()[1:]]
    assert len(rows) == 60 and {row.split("[")[0] for row in rows} == {
        *MOMENTS,
        "b.matrix",
        "b.wide",
    }


def test_a_long_array_keeps_its_worst_rows():
    names = [f"v{variable}[{row}]" for variable in range(70) for row in range(10)]
    columns = {column: np.ones(len(names)) for column in COLUMNS}
    columns["ess_bulk"], columns["ess_tail"] = np.full((2, len(names)), 2000.0)
    columns["rhat"][697], columns["ess_tail"][694] = 1.02, 90
    text = str(Summary(names, columns, variables=[name.split("[")[0] for name in names]))
    assert [name for name in names[-10:] if name in text] == ["v69[4]", "v69[7]"]


def test_no_labels_overlap(fit):
    matplotlib.use("agg")
    for axes in mj.plot.overview(fit, list(MOMENTS)), mj.plot.warm_up(fit):
        (figure := axes.flat[0].figure).canvas.draw()
        texts = []
        for ax in axes.flat:
            texts.append(ax.title)
            for axis in ax.xaxis, ax.yaxis:
                low, high = axis.get_view_interval()
                ticks = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True)
                texts += [axis.label, axis.offsetText, *(t for at, t in ticks if low <= at <= high)]
        boxes = [(text.get_window_extent(), text) for text in texts if text.get_text()]
        pairs = itertools.combinations(boxes, 2)
        assert not [(one, other) for (a, one), (b, other) in pairs if a.overlaps(b)]
        assert all(figure.bbox.padded(1).contains(*c) for box, _ in boxes for c in box.corners())
