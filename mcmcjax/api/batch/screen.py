"""Whether a member's draws may lack a region. One that might is left to `sample`'s full survey."""

from typing import Any

import numpy as np

from mcmcjax.adaptation.tails import probe_tails
from mcmcjax.adaptation.triangular import Learned, Need, learn
from mcmcjax.adaptation.window import Window
from mcmcjax.api.batch.peaks import Normals, climbed
from mcmcjax.api.batch.programs import Programs
from mcmcjax.api.checks.round_off import LEAST_VALUES_PER_SD
from mcmcjax.api.survey.tails import UNEXPLAINED, Probe
from mcmcjax.core.arrays import PyTree, take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault
from mcmcjax.core.mixture import Mixture
from mcmcjax.core.preconditioner import Dense
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.landmarks import Landmarks, has_odd_slope

_DRAWS, _INNER = 64, np.linspace(0, 0.5, 4)[:, None]
_SAFETY = 1000  # between the round-off that is allowed here, and that which `sample` would name
_HIGHEST_LEVEL = 1e10
_FEW_STEPS = 3  # a trajectory of more enters a heavy tail as readily as the leapfrog does


def leads_elsewhere(
    programs: Programs, normals: Normals, rows: Rows, steps: np.ndarray
) -> list[int]:
    """The members for which a climb from the oddest point of some chain misses the bulk."""
    count, _, chains, size = rows.states.x.shape
    starts = np.zeros((count, chains + len(_INNER), size))
    is_open, limits = np.zeros(starts.shape[:2], bool), np.zeros(count)
    for i in np.flatnonzero(steps):
        own, normal = take(rows, np.s_[i, : steps[i]]), take(normals, slice(i, i + 1))
        starts[i], is_open[i], limits[i] = _odd_points(own, normal)
    owners = np.nonzero(is_open)[0]
    is_home = np.zeros(len(owners), bool)

    def comes_home(z: np.ndarray, values: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        is_low = values + np.vecdot(z, z) / 2 < limits[owners]
        is_home[(is_low & ~has_odd_slope(z, gradients)) | np.isneginf(values)] = True
        return is_home

    climbed(programs, normals, starts, is_open, comes_home)
    return sorted(set(owners[~is_home].tolist()))


def _odd_points(rows: Rows, normal: Normals) -> tuple[np.ndarray, np.ndarray, float]:
    """Whitened points, which of them to climb from, and how high above a normal is too high."""
    states, has_diverged = rows.states, rows.infos.fault == int(Fault.ENERGY_ERROR)
    z, (_, chains, size) = normal.inverse(states.x), states.x.shape
    heights = states.log_density + np.vecdot(z, z) / 2
    height = np.median(some := heights[:: len(z) // 8 + 1])
    limit = height + UNEXPLAINED + min(4 * np.median(abs(some - height)), 2 * size**0.5)

    # A divergence is the sign of a narrow peak that no chain could enter.
    heights[has_diverged | has_odd_slope(z, states.gradient @ normal.factors)] = np.inf
    index = heights.argmax(0), np.arange(chains)
    x = states.x[index] + np.where(has_diverged[index][:, None], rows.infos.displacement[index], 0)
    # In many dimensions, no draw comes near a narrow component at the centre of a wide one.
    points = np.concatenate([normal.inverse(x)[0], _INNER * z[0, : len(_INNER)]])
    return points, np.append(heights[index] > limit, [True] * len(_INNER)), limit


def is_doubtful(
    programs: Programs, member: int, covariance: Dense, rows: Rows, may_map: bool
) -> bool:
    """Whether one member's rows show coarse round-off, a heavy tail or the neck of a funnel."""
    states, layout = rows.states, programs.layout
    length, chains, size = states.x.shape
    index = np.arange(4 * _DRAWS) * length // _DRAWS % length, np.arange(4 * _DRAWS) % chains
    draws = take(states, index)
    spacing = np.spacing(abs(draws.x).max(0)) * LEAST_VALUES_PER_SD * _SAFETY
    if (spacing * draws.gradient.std(0) > 1).any() or abs(draws.log_density).max() > _HIGHEST_LEVEL:
        return True

    def at(x: Any) -> tuple[np.ndarray, np.ndarray]:
        return programs.slopes(np.full(len(x), member), x)

    def whitened(z: Any) -> tuple[np.ndarray, Any]:
        values, gradients = at(centre + covariance.forward(z))
        return values, covariance.pull(gradients)

    def states_at(positions: PyTree) -> Point:
        x = layout.ravel(positions)
        return Point(x, *at(x), layout)

    def gradients(x: np.ndarray) -> np.ndarray:
        values, slopes = at(x)
        return np.where(np.isfinite(values)[:, None], slopes, np.nan)

    centre = draws.x.mean(0)
    some = Landmarks(covariance.inverse(draws.x[:_DRAWS] - centre), draws.log_density[:_DRAWS])
    height = np.median(some.log_density + np.vecdot(some.x, some.x) / 2)
    bulk = Mixture.normal(height, np.zeros(size), np.eye(size))
    if Probe.of(whitened, some).ladder(bulk, bulk):
        return True
    window = Window(
        take(draws, None),
        None,
        np.ones(1),
        np.ones((1, len(draws.x))),
        np.array(False),
        1.0,
        states_at,
    )
    if rows.infos.n_steps.mean() < _FEW_STEPS and probe_tails(covariance, window):
        return True
    if not may_map or size == 1:
        return False
    known = Learned(covariance, []), None
    return bool(learn(gradients, draws.x, draws.gradient, *known, Need.NONE, programs.rngs[member]))
