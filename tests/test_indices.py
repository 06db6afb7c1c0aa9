"""An index out of range is refused wherever it changes the density, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import seeded
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import mcmcjax as mj
from mcmcjax.tracing.indices import check_indices, trial_positions
from mcmcjax.tracing.target import TracedTarget

SIZE, ROWS = 3, 4


def check(log_density, data):
    target = mj.Target(log_density, data)
    position = np.zeros(SIZE, np.float32)
    program = TracedTarget.of(target, position).density
    check_indices(program, target, trial_positions(target, position))


def in_while(m, g):
    def body(loop):
        return loop[0] + 1, loop[1].at[loop[0]].set(m[g[loop[0]]])

    return lax.while_loop(lambda loop: loop[0] < ROWS, body, (0, jnp.zeros(ROWS)))[1]


READS = {
    "plain": lambda m, g: m[g],
    "take": jnp.take,
    "take_along_axis": lambda m, g: jnp.take_along_axis(m, g, 0),
    "two axes": lambda m, g: jnp.outer(jnp.ones(ROWS), m)[jnp.arange(ROWS), g],
    "vmap": lambda m, g: jax.vmap(lambda i: m[i])(g),
    "scan": lambda m, g: lax.map(lambda i: m[i], g),
    "jit in scan": lambda m, g: lax.map(jax.checkpoint(jax.jit(lambda i: m[i])), g),
    "cond": lambda m, g: lax.cond(m[0] < 9, lambda: m[g], lambda: m[g + 9]),
    "while": in_while,
    "add": lambda m, g: jax.vmap(lambda i: jnp.zeros(SIZE).at[i].add(1) @ m)(g),
}


@pytest.mark.parametrize("read", READS)
@seeded(max_examples=12)
@given(
    codes=st.lists(st.sampled_from([-5, -4, -3, -2, 0, 1, 2, 3, 7]), min_size=ROWS, max_size=ROWS),
    counts=st.lists(st.booleans(), min_size=ROWS, max_size=ROWS),
)
def test_an_index_is_refused_just_where_numpy_refuses_a_row_that_counts(read, codes, counts):
    def log_density(m, d):
        return jnp.where(d["counts"], READS[read](m, d["g"]), 0) @ np.array([1, 3, 9, 27.0])

    data = {"g": codes, "counts": counts}
    try:
        np.zeros(SIZE)[np.array(codes)[np.array(counts)]]
    except IndexError:
        with pytest.raises(ValueError, match=f"axis of length {SIZE}"):
            check(log_density, data)
    else:
        check(log_density, data)


def segments(**options):
    return lambda m, g: jax.ops.segment_sum(m[0] * jnp.ones(ROWS), g, SIZE, **options) @ m


@pytest.mark.parametrize(
    ("log_density", "codes"),
    [
        (segments(), [1, 2, 3, 3]),
        (segments(), [0, 1, -1, 2]),
        (lambda m, g: m[g - 1].sum(), [1, 2, 3, 4]),
        (lambda m, g: m[SIZE], None),
        (lambda m, g: m[-SIZE - 1], None),
        (lambda m, g: m.at[SIZE].set(5).sum(), None),
        (lambda m, g: m[np.array([1, 2, 3])].sum(), None),
        (lambda m, g: lax.dynamic_slice(m, (g[0],), (2,)).sum(), [2]),
    ],
)
def test_other_ways_out_of_range(log_density, codes):
    with pytest.raises(ValueError, match=f"axis of length {SIZE}"):
        check(log_density, codes or [0])


@pytest.mark.parametrize(
    "log_density",
    [
        lambda m, g: m.at[g].get(mode="clip").sum(),
        lambda m, g: jnp.take(m, g, mode="fill", fill_value=0).sum(),
        lambda m, g: m.at[g].add(1, mode="drop").sum(),
        lambda m, g: jax.ops.segment_sum(m[0] * (g < SIZE), g, SIZE) @ m,
        lambda m, g: jnp.repeat(m, g[:3] * jnp.array([1, 1, 0]), total_repeat_length=3).sum(),
        lambda m, g: jnp.interp(5 * m, jnp.arange(4.0), g).sum() + jnp.sort(m)[-1] + m[g % SIZE][0],
    ],
)
def test_what_is_done_on_purpose_is_accepted(log_density):
    check(log_density, [1, 2, 3, 3])


@pytest.mark.parametrize("read", ["plain", "scan", "take"])
def test_the_code_of_a_missing_category_is_named(read):
    def log_density(m, d):
        return READS[read](m, d["g"]).sum()

    unseen_last = pd.Series(pd.Categorical(["a", None, "b", "a"], list("abc"))).cat.codes
    for codes in pd.factorize(pd.Series(["a", None, "b", "c"]))[0], unseen_last:
        with pytest.raises(ValueError, match=r"data\.g, which holds -1.*missing"):
            check(log_density, {"g": codes})
    check(log_density, {"g": np.array([-1, 0, 1])})


def test_a_missing_category_inside_a_data_frame():
    frame = pd.DataFrame({"g": pd.Categorical(["a", None, "b"], list("abc"))})
    with pytest.raises(ValueError, match=r"data\.g, which holds -1"):
        check(lambda m, d: m[d.g.cat.codes].sum(), frame)
    check(lambda m, d: jnp.where(d.g.notna(), m[d.g.cat.codes], 0).sum(), frame)


def test_an_index_that_a_chain_moves_out_of_range():
    def log_density(x):
        return jnp.array([0.0, 1, 2, 1, 0.5])[jnp.abs(x).astype(int)] - x**2 / 18

    with pytest.raises(ValueError, match="axis of length 5"):
        mj.sample(log_density, 0, kernel=mj.RandomWalk(), seed=1)


def test_the_pure_functions_check_too():
    target = mj.Target(lambda m, g: -(m[g] ** 2).sum(), data=[1, 2, 3])

    def start(starts):
        return mj.warmup(None, mj.MALA(), target, starts, 0)

    for call in start, jax.jit(start):
        with pytest.raises(ValueError, match=r"length 3 with 3, from data"):
            call(np.arange(4.0 * SIZE).reshape(4, SIZE))
