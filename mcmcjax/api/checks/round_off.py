"""Whether floating-point round-off, in the density or in the position, distorts the posterior."""

from typing import Any

import jax
import numpy as np

from mcmcjax.api import describe
from mcmcjax.api.backend import Backend
from mcmcjax.api.checks.float32 import TOLERATED_NOISE, find_changed_model, some_rows
from mcmcjax.api.problems import Problem
from mcmcjax.core.arrays import is_continuous
from mcmcjax.core.euclidean import Point
from mcmcjax.core.machine import fetch
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.run import Run, window_block

LEAST_VALUES_PER_SD = 8
_LINE = np.linspace(-0.1, 0.1, 9)


def fetched_window(run: Run) -> Block:
    """The run's window, with its length on the host."""
    assert run.warm_up is not None
    return window_block(
        run._replace(warm_up=run.warm_up._replace(schedule=fetch(run.warm_up.schedule)))
    )


def find_round_off(backend: Backend, run: Run) -> Problem | None:
    """Measure the round-off where the chains stood in the run's window, once they have burnt in."""
    block = fetched_window(run)
    changed = find_changed_model(backend, block)
    if changed or not hasattr(run.chains.states, "log_density"):
        return changed
    states = some_rows(backend, block)
    cause = _coarse_position(states, block.steps)
    if not run.chains.kernel.estimates_density:
        cause = cause or _noisy_density(backend, run.chains, states)
    if cause is None:
        return None
    remedy = (
        "Centre and scale the parameters and the data, and drop large constants from the density"
    )
    if backend.model.uses_float32:
        remedy += "; or run in float64, with no float32 inside the density"
    return Problem("round_off", cause, remedy + ".")


def _coarse_position(states: Any, rows: int) -> str | None:
    if not isinstance(states, Point):
        return None
    x, dtype = states.x.astype(float), states.x.dtype
    spacing = np.spacing(np.abs(np.median(x, (0, 1))).astype(dtype))
    coarse = np.median((x - x[0]).std(0), 0) < LEAST_VALUES_PER_SD * spacing
    # Chains that stand still, but far apart, are stuck for some other reason.
    coarse &= np.median(np.abs(x[-1] - np.median(x[-1], 0)), 0) < 1e3 * spacing
    if states.gradient is not None:
        # Across a narrow ridge, the width that matters is one over the gradient's spread.
        coarse |= (
            np.median(states.gradient.std(0, dtype=float), 0) * LEAST_VALUES_PER_SD * spacing > 1
        )
    if not coarse.any() or rows < 4:
        return None
    names = describe.coordinates(states.position, coarse, batch_axes=2)
    return (
        f"Round-off: {dtype} is too coarse for {names}. Its numbers are {spacing[coarse][0]:.2g} "
        "apart there, which does not resolve the posterior's spread."
    )


def _noisy_density(backend: Backend, chains: Chains, states: Any) -> str | None:
    level = np.median(states.log_density[-1])
    noise = np.spacing(np.abs(level).astype(backend.model.dtype)) / 12**0.5
    if backend.model.uses_float32:
        noise = max(noise, _measured_noise(backend, chains, states))
    if not noise > TOLERATED_NOISE:
        return None
    precision = "float32" if backend.model.uses_float32 else "float64"
    return (
        f"Round-off in {precision} puts an error of {noise:.2g} or more into the log density, "
        f"whose value is near {level:.3g}."
    )


def _measured_noise(backend: Backend, chains: Chains, states: Any) -> float:
    """The density's roughness along a short line through each chain, which shows cancellation."""
    dtype, visited = backend.model.dtype, states.position

    def along_line(t: float) -> object:
        def shift(leaf: np.ndarray) -> np.ndarray:
            if not is_continuous(leaf):
                return leaf[-1]
            return (leaf[-1] + t * (leaf[-1] - leaf[0].astype(float))).astype(dtype)

        return jax.tree.map(shift, visited)

    points = jax.tree.map(lambda *leaves: np.concatenate(leaves), *map(along_line, _LINE))
    line = jax.tree.map(
        lambda v: v.reshape(len(_LINE), -1, *v.shape[1:]), backend.evaluate(chains, points)
    )
    values = line.log_density.astype(float) - line.log_density[0]
    powers = np.vander(_LINE, 5)
    residuals = values - powers @ np.linalg.pinv(powers) @ values
    noise = np.sqrt((residuals**2).sum(0) / (len(_LINE) - 5))
    if isinstance(line, Point) and line.gradient is not None:
        # A density that moves in wide stairs is smooth along the line, but belies its gradient.
        slopes = (line.gradient[1:] + line.gradient[:-1]) / 2
        noise = np.maximum(
            noise, np.abs(values[-1] - (slopes * np.diff(line.x.astype(float), axis=0)).sum((0, 2)))
        )
    finite = noise[np.isfinite(noise)]
    return float(np.median(finite)) if finite.size else 0.0
