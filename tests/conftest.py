"""What the tests share: above all, comparisons with a tolerance from the Monte Carlo error."""

import contextlib

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcmcjax as mj
from mcmcjax.api.progress import Progress

SIGMAS = 5


def assert_mean(values, expected):
    """The mean of draws (chain, draw, ...) is within five standard errors of its true value."""
    values = np.asarray(values, float)
    error = np.abs(values.mean((0, 1)) - expected) / mj.diagnostics.mcse(values)
    assert np.all(error < SIGMAS), f"off by {error} standard errors"


def assert_normal(draws, mean=0.0, sd=1.0):
    z = (np.asarray(draws, float) - mean) / sd
    assert_mean(z, 0.0)
    assert_mean(z**2, 1.0)


def standard_normal(x):
    return -jnp.sum(x**2) / 2


def normal(x, data):
    """With its moments as data, so that one compiled program serves many cases."""
    return data["constant"] - jnp.sum(((x - data["mean"]) / data["sd"]) ** 2) / 2


def normal_data(mean=0.0, sd=1.0, constant=0.0, dimension=2):
    ones = np.ones(dimension)
    return {"mean": mean * ones, "sd": sd * ones, "constant": float(constant)}


@contextlib.contextmanager
def raises_problem(kind, match=None):
    with pytest.raises(mj.SamplingError, match=match) as raised:
        yield raised
    assert kind in [problem.kind for problem in raised.value.fit.problems]


@contextlib.contextmanager
def counting_compilations():
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_resumes(sample, whole, store, monkeypatch):
    """A run that is stopped in tuning and again in sampling ends with the draws of a whole one."""
    for phase in 1, 3:

        def stop(self, step, phase=phase):
            if step.phase == phase:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(mj.Interrupted):
            patch.setattr(Progress, "show", stop)
            sample(store=store)
    assert_same(sample(store=store).draws, whole.draws)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def seeded(test=None, max_examples=100):
    """Settings under which a property-based test tries the same examples in every run."""
    fixed = hypothesis.settings(
        derandomize=True, database=None, deadline=None, max_examples=max_examples
    )
    return fixed if test is None else fixed(test)
