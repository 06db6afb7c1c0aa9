"""The warm-up of a batch: the automatic sampler's settings, for all members in each operation.

The engine's adapters would take several seconds to compile for a batch, and in NumPy they take one
run at a time. These rules are their simple case, for chains that start in the mass.
"""

from typing import Any

import jax
import numpy as np
lazy from scipy import special

from mcmcjax.adaptation.frequency import MOST_FINE_SHARE
from mcmcjax.adaptation.trajectory import MAX_STEPS, QUARTER_PERIOD
from mcmcjax.api.batch.peaks import Normals, power
from mcmcjax.core.arrays import cast_floats, select
from mcmcjax.core.preconditioner import Dense
from mcmcjax.engine.blocks import Rows
from mcmcjax.kernels.harmonic import HarmonicHMC
from mcmcjax.kernels.hmc import DEFAULT_JITTER

_RIDGE = 0.02  # which keeps the directions that a window did not explore as they were
_LEAST_CHANGE, _MOST_CHANGE = 0.3, 1.5  # of the step size
_ACCEPTANCE_MARGIN, _SETTLED_STRETCH = 0.06, 1.6


def first_kernels(count: int, size: int) -> HarmonicHMC:
    """A kernel whose every setting has an axis of members."""
    kernel = HarmonicHMC(covariance=Dense(np.eye(size)), max_steps=MAX_STEPS, frequency=0.9)
    kernel = cast_floats(kernel.completed(size).replace(fine_share=MOST_FINE_SHARE), float)
    return jax.tree.map(lambda v: np.repeat(v[None], count, 0), kernel)


def retuned(kernels: HarmonicHMC, rows: Rows) -> tuple[HarmonicHMC, np.ndarray]:
    """The kernels after a window, and which of them need no more of those."""
    x, gradient = rows.states.x, rows.states.gradient
    rate, n_steps = rows.infos.acceptance_rate, rows.infos.n_steps
    count, size = len(x), x.shape[-1]
    x, gradient = x.reshape(count, -1, size), gradient.reshape(count, -1, size)
    normals = Normals(x.mean(1), kernels.covariance.factor)
    z, force = normals.inverse(x), (gradient - gradient.mean(1, keepdims=True)) @ normals.factors

    # The Fisher divergence from a standard normal is least where Σ·Cov(force)·Σ = Cov(z).
    of_z, of_force = (v.mT @ v / v.shape[1] + _RIDGE * np.eye(size) for v in (z, force))
    root_z = power(of_z, 0.5, _RIDGE)
    stretch = root_z @ power(root_z @ of_force @ root_z, -0.5, _RIDGE**2) @ root_z
    root = power(stretch, 0.5, _RIDGE)
    z, force = z @ power(stretch, -0.5, _RIDGE), force @ root
    shortfall = np.fmin(2.5 * np.sqrt(((z + force) ** 2).sum(-1).mean(1)) / size, 1.0)
    length = QUARTER_PERIOD * np.fmax(z.std(1).max(1), 1.0)

    # A second step would double the cost, so a single one may be rejected twice as often.
    rate, aim = np.where(n_steps == 1, (1 + rate) / 2, rate).mean((1, 2)), kernels.target_acceptance
    # The energy error, whose size sets the acceptance, grows with the square of the step.
    change = np.sqrt(special.ndtri(aim / 2) / special.ndtri(rate.clip(1e-3, 0.999) / 2))
    tuned = kernels.with_arrays(
        covariance=Dense(normals.times(root).factors),
        step_size=_longest_steps(kernels) * change.clip(_LEAST_CHANGE, _MOST_CHANGE),
        trajectory_length=length,
        jitter=np.clip(length / (4 * QUARTER_PERIOD), DEFAULT_JITTER, 0.5),
        frequency=np.sqrt(1 - shortfall),
        fine_share=np.minimum(shortfall, MOST_FINE_SHARE),
    )
    scales = np.diagonal(root, axis1=1, axis2=2)
    is_settled = (abs(np.log(scales)) < np.log(_SETTLED_STRETCH)).all(1) & (
        rate > aim - _ACCEPTANCE_MARGIN
    )
    return select(np.isfinite(length + shortfall + rate), tuned, kernels), is_settled


def cautious(kernels: HarmonicHMC) -> HarmonicHMC:
    """With steps half as long."""
    return kernels.with_arrays(step_size=_longest_steps(kernels) / 2)


def _longest_steps(kernels: HarmonicHMC) -> Any:
    return np.minimum(kernels.step_size, (1 + kernels.jitter) * kernels.trajectory_length)
