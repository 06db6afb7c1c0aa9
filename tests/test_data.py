"""Data keep their meaning inside a density, or the message names the entry and the cause."""

import collections
import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray
from conftest import assert_normal, counting_compilations, seeded
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm

import mcmcjax as mj
from mcmcjax.tracing.broadcasts import check_broadcasts
from mcmcjax.tracing.target import TracedTarget

pytestmark = pytest.mark.usefixtures("x64")

FRAME = pd.DataFrame(
    {
        "y": [1.0, 2, 3, 4, 10],
        "gaps": [1.0, None, 3, 4, 8],
        "small": np.int8([100, 100, 3, 4, 5]),
        "count": np.uint64([5, 1, 2, 2, 9]),
        "nullable": pd.array([1, None, 3, 4, 5], "Int64"),
        "day": pd.date_range("2020-01-01", periods=5),
        "size": pd.Categorical(list("SLMLS"), list("SML"), ordered=True),
        "name": list("abcde"),
    },
    index=[2019, 2017, 2020, 2021, 2018],
)


def inside(value, data, x=0.0):
    """What a function of the data gives inside a density."""
    return float(mj.Target(lambda x, data: x + value(data), data)(x))


MEANINGS = {
    "std": lambda d: d["y"].std(),
    "var of a result": lambda d: (np.log(d.y) * 2 - d.y.mean()).var(),
    "ddof": lambda d: d.y.std(ddof=0) + np.std(d.y) + d.y.values.std(),
    "frame": lambda d: d[["y", "small"]].std().sum(),
    "missing": lambda d: d.gaps.mean() + d.nullable.sum() + d.gaps.fillna(0).std(),
    "date": lambda d: (d.y * (d.day >= pd.Timestamp("2020-01-03"))).sum(),
    "date as text": lambda d: (d.day == "2020-01-03").sum(),
    "duration": lambda d: (d.day - d.day.min()).dt.days.sum() + d.day.dt.day_of_week.max(),
    "order": lambda d: (d.y * (d["size"] > "S")).sum() + d["size"].cat.codes.sum(),
    "label": lambda d: d.y[2020] + d.y.loc[2017] + d.y.iloc[0] + d.loc[2018, "y"],
    "text label": lambda d: d.set_index("name").y["e"],
    "mask": lambda d: d.y[d.name != "a"].mean() + d[d.y > 2].y.sum(),
    "groups": lambda d: d.groupby("size", observed=True).y.mean()["L"],
    "shift": lambda d: (d.y - d.y.shift()).sum(),
    "size": lambda d: np.ones(d["size"].cat.codes.max() + 1).sum() + len(d) + d.shape[1],
}


@pytest.mark.parametrize("name", MEANINGS)
def test_pandas_means_inside_what_it_means_outside(name):
    assert inside(MEANINGS[name], FRAME) == pytest.approx(MEANINGS[name](FRAME))


def test_narrow_and_unsigned_integers_do_not_wrap_around():
    assert inside(lambda d: (d.small * 2).max() + (d["count"] - 3).min(), FRAME) == 198
    assert inside(lambda n: (n - 3).min(), np.uint64([1, 5])) == -2
    assert inside(lambda n: 1.0 * n.max(), np.uint64([2**63 + 2048])) == 2.0**63 + 2048


def test_columns_of_one_name_are_both_there():
    frame = pd.DataFrame([[1.0, 10], [2, 20]], columns=["x", "x"])
    assert inside(lambda d: (d @ jnp.array([1.0, 2])).sum(), frame) == 63
    assert inside(lambda d: d["x"].values.sum(), frame) == 33


def test_a_column_is_a_jax_array_too():
    def value(d):
        means, y = jnp.arange(10.0), d["y"]
        rows = jax.vmap(lambda row: row["y"] * row.small)(d)
        total = jax.lax.scan(lambda total, v: (total + v, None), 0.0, y)[0]
        parts = means[d["count"]], jax.lax.lgamma(y), y[:, None], y.at[0].set(0), y[-1], rows, total
        masked = jnp.arange(5.0)[d.name > "c"]
        return sum(map(jnp.sum, (*parts, masked, y.sum(keepdims=True), np.ones(5) * y)))

    assert inside(value, FRAME) == pytest.approx(19 + np.log(12 * 362880) + 20 + 19 + 10 + 375 + 67)


def test_ddof_survives_a_parameter_and_the_densitys_own_jit():
    target = mj.Target(jax.jit(lambda b, d: (d.y - b * d.small).std()), FRAME)
    assert target(0.5) == pytest.approx((FRAME.y - 0.5 * FRAME.small).std())
    assert jax.grad(target)(0.5) > 0


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda d: d.y[0], r"pandas column of data with 0.*\.loc"),
        (lambda d: d.y[jnp.arange(2)].sum(), "labels are not its positions"),
        (lambda d: (d.y[1:] - d.y[:-1]).sum(), "pandas would align"),
        (lambda d: jnp.sum(d.day), "dates"),
        (lambda d: jnp.ones(3)[d["size"]].sum(), r"cat\.codes"),
    ],
)
def test_what_has_two_readings_or_none_is_named(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mj.sample(lambda x, data: value(data) - x**2, 0, data=FRAME)


def test_columns_in_different_orders_are_refused():
    with pytest.raises(ValueError, match=r"data\.x and data\.y have different labels"):
        mj.Target(lambda b, d: b, {"x": FRAME.small, "y": FRAME.y.sort_index()})
    halves = {"first": FRAME.y[:2], "second": FRAME.y[2:4]}
    assert inside(lambda d: d["first"].sum() - d["second"].sum(), halves) == -4


def test_polars_xarray_and_numpys_dates_keep_their_meaning():
    frame = pl.DataFrame({"y": [1.0, 2, 9], "n": pl.Series([1, 2, 3], dtype=pl.UInt8)})
    assert inside(lambda d: d["y"].std() + (d["n"] - 2).min(), frame) == pytest.approx(19**0.5 - 1)
    grid = xarray.DataArray([[1.0, 2], [3, 4]], dims=["a", "b"])
    assert inside(lambda d: (d["x"] * d["t"]).sum(), {"x": grid, "t": grid.T}) == 30
    days = {"days": FRAME.day.to_numpy(), "since": np.datetime64("2020-01-04")}
    assert inside(lambda d: (d["days"] >= d["since"]).sum(), days) == 2
    assert inside(lambda day: day.year, datetime.date(2020, 1, 1)) == 2020


def test_a_new_data_frame_compiles_nothing_and_a_changed_one_changes_no_fit():
    def log_density(m, d):
        return norm.logpdf(d.y - d.y.std(), m).sum()

    frame = FRAME.copy()
    first = mj.sample(log_density, 0, data=frame, seed=1)
    frame["y"] *= 3
    with counting_compilations() as compilations:
        second = mj.sample(log_density, 0, data=frame, seed=1)
    assert compilations == []
    for fit, y in (first.extend(draws=10), FRAME.y), (second, frame.y):
        assert_normal(fit.draws, y.mean() - y.std(), 5**-0.5)


Pair = collections.namedtuple("Pair", "y other")
COLUMNS = [
    list,
    np.array,
    jnp.array,
    np.ma.array,
    pd.Series,
    pl.Series,
    xarray.DataArray,
    pd.Index,
    lambda v: np.array(v, object),
    lambda v: np.array(v, np.uint8),
    lambda v: np.array(v, ">f8"),
    lambda v: np.array(v[::-1], np.float16)[::-1],
    lambda v: pd.Series(v, dtype="UInt8"),
    lambda v: pd.Series(v, dtype=object),
    lambda v: pd.Series(v, index=[f"row {i}" for i in range(len(v))]),
]
HOLDERS = [
    (lambda c: c, lambda d: d),
    (lambda c: {"a": {"y": c}, "label": "text"}, lambda d: d["a"]["y"]),
    (lambda c: Pair(c, None), lambda d: d.y),
    (lambda c: [c, 3], lambda d: d[0]),
    (lambda c: collections.UserDict(y=c), lambda d: d["y"]),
]


@seeded
@given(
    st.lists(st.integers(0, 255), min_size=2, max_size=4),
    st.sampled_from(COLUMNS),
    st.sampled_from(HOLDERS),
)
def test_every_container_gives_the_density_of_a_clean_array(values, column, holder):
    def log_density(b, y):
        return norm.logpdf(y * 2 - 7, b * y[::-1][-1], 100).sum()

    hold, read = holder
    target = mj.Target(lambda b, data: log_density(b, read(data)), hold(column(values)))
    clean = log_density(0.3, np.array(values, float))
    assert float(target(0.3)) == pytest.approx(float(clean), rel=1e-3)


X = np.linspace(-1, 1, 6)
SHAPED = {"x": X, "y": 2 * X[:, None], "X": np.ones((6, 2)), "frame": pd.DataFrame({"y": X})}


def check(value):
    target = mj.Target(lambda b, d: value(b, d).sum(), SHAPED)
    check_broadcasts(TracedTarget.of(target, np.zeros(2)).density, target)


@pytest.mark.parametrize(
    "value",
    [
        lambda b, d: norm.logpdf(d["y"], b[0] * d["x"]),
        lambda b, d: (d["X"] @ b - jnp.log(d["y"] + 3)) ** 2,
        lambda b, d: d["X"] @ b[:, None] - d["x"],
        lambda b, d: jnp.where(d["y"] > 0, d["x"] * b[0], 0),
        lambda b, d: d["frame"][["y"]].values - d["X"] @ b,
        lambda b, d: jax.jit(jnp.subtract)(d["X"][:, :1], d["x"]),
        lambda b, d: jax.lax.scan(lambda c, _: (c, d["y"] * d["x"]), 0, length=2)[1],
        lambda b, d: X.reshape(-1, 1) - b[0] * d["x"],
        lambda b, d: b[:, None][np.arange(6) % 2] - d["x"],
    ],
)
def test_a_column_against_a_vector_is_refused(value):
    with pytest.raises(ValueError, match=r"shape \(6, 1\) from .*data\..*vector\[None, :\]"):
        check(value)


@pytest.mark.parametrize(
    "value",
    [
        lambda b, d: d["y"] - d["x"][None, :],
        lambda b, d: d["x"][:, None] - d["X"] @ b,
        lambda b, d: d["y"] - d["y"].T,
        lambda b, d: d["y"] - d["y"].ravel(),
        lambda b, d: d["x"].reshape(-1, 1) - d["x"],
        lambda b, d: d["y"] - b,
        lambda b, d: (d["y"] - d["y"].T) ** 2 * d["x"] + jnp.eye(6),
        lambda b, d: jax.vmap(lambda row: row - d["x"])(d["y"]),
        lambda b, d: d["y"] @ d["x"][None] + jnp.outer(d["y"], d["x"]),
    ],
)
def test_every_pair_can_be_asked_for(value):
    check(value)


GRID = xarray.DataArray([[0.0, 1], [10, 30]], dims=["site", "time"])


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (lambda b, d: ((d - b * d.mean("time")) ** 2).sum(), GRID),
        (
            lambda b, d: ((d.y * b - d.x) ** 2).sum("time").std(),
            xarray.Dataset({"y": GRID, "x": GRID.T**2}),
        ),
        (lambda b, d: ((d[["y", "small"]] - b).mean() ** 2).sum(), FRAME),
        (lambda b, d: ((d.y - b).values ** 2).std() + (b * d.y)[1:].std(), FRAME),
        (lambda b, d: sum((g.y - b).sum() ** 2 for _, g in d.groupby(d.y > 2)), FRAME),
    ],
)
def test_labels_keep_their_meaning_after_arithmetic_with_a_parameter(value, data):
    assert float(mj.Target(value, data)(jnp.array(0.5))) == pytest.approx(float(value(0.5, data)))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda b, d: (d.y.sort_index() - b * d.small).sum(), "different labels"),
        (lambda b, d: (d.y - b)[2020], "labels are not its positions"),
        (lambda b, d: (d.y - b).diff().sum(), "has no 'diff'"),
    ],
)
def test_labels_are_checked_after_arithmetic_with_a_parameter(value, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        mj.Target(value, FRAME)(jnp.array(0.5))
