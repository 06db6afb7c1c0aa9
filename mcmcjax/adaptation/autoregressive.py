"""An `Autoregressive` map q, fitted on the host to points and their log densities.

Two losses estimate the divergence of q from the target p. The spread of log p − log q is free of
Monte Carlo error where q can be exact, and needs no equilibrium. The likelihood of the chains'
states knows of walls, where p drops to zero. The fit minimises a weighted sum by Gauss–Newton, and
adds nonlinear terms while they gain more than noise would.
"""

from typing import Any, NamedTuple

import numpy as np

from mcmcjax.core.autoregressive import PRODUCTS, Autoregressive

_MOST_PARAMETERS = 700  # beyond which the linear part stays as it is
_MOST_COORDINATES_FOR_TERMS = 50
_STEPS, _ROUNDS, _LEAST_GAIN = 5, 4, 0.004
_CLOSE_FIT = 0.03  # a spread that leaves nothing worth another start
_SIGNIFICANCE = 5.0  # times the optimism of one parameter
_BY_SPREAD, _BY_LIKELIHOOD = 100.0, 0.1
_HIGH_ACCEPTANCE, _MARGIN = 0.6, 0.1
_NOISE = 6.0  # a squared correlation, times the draws, that chance seldom gives
_FUNNEL_WEIGHTS = 1.5, 8.0
_MOST_SKEW, _LOG_TAILS = 1.5, (-0.7, 1.0)


class Training(NamedTuple):
    """States of the chains, and proposals that they rejected."""

    x: np.ndarray
    log_density: np.ndarray
    is_state: np.ndarray
    draws: float  # how many independent ones the states are worth
    distinct: int  # of the points, since a rejection repeats a state
    weight: float = _BY_SPREAD  # of the spread against the likelihood


class _Trial(NamedTuple):
    """A map with its loss, which is on the scale of a divergence."""

    transform: Autoregressive
    loss: float
    spread: float
    residuals: np.ndarray
    parameters: int = 0  # that were fitted to these points

    @classmethod
    def of(cls, transform: Autoregressive, points: Training, parameters: int = 0) -> _Trial:
        z, log_jacobian = transform.pull(points.x)
        log_q = -np.vecdot(z, z) / 2 - log_jacobian
        residuals = points.log_density - log_q
        residuals -= np.median(residuals)
        # Huber's loss, since the target may fall away far faster than any q does.
        spread = np.mean(np.hypot(1, residuals) - 1)
        loss = (points.weight * spread - log_q[points.is_state].mean()) / (1 + points.weight)
        return cls(transform, np.nan_to_num(loss, nan=np.inf), spread, residuals, parameters)

    def optimism(self, points: Training) -> float:
        """By how much each fitted parameter lowers the loss on these points alone."""
        weight, left = points.weight, max(1 - self.parameters / points.distinct, 0.1)
        noise = 1 + weight**2 * np.mean(self.residuals**2 / (1 + self.residuals**2)) / left**2
        return float(noise / (1 + weight) ** 2 / points.draws)

    def expected_loss(self, points: Training) -> float:
        return float(np.nan_to_num(self.loss + self.parameters * self.optimism(points), nan=np.inf))


def refit(
    old: Autoregressive, points: Training, factor: np.ndarray, acceptance: float, has_walls: bool
) -> tuple[Autoregressive, float]:
    """The best map, and how much divergence it saves.

    `factor` is the root of the covariance, and `acceptance` that of independent draws from `old`.
    """
    states = points.x[points.is_state]
    # A weak bend and a weak funnel have the same third moments, and need opposite orders.
    orders = dict.fromkeys(_order(states, points.draws, weight) for weight in _FUNNEL_WEIGHTS)
    normals = [Autoregressive.normal(states.mean(0), factor, np.array(order)) for order in orders]

    def best_for(points: Training) -> tuple[_Trial, float]:
        trials = [_Trial.of(old, points), _refined(old, points)]
        for normal in normals if points.weight > 1 else normals[-1:]:
            if not (trials[-1].spread < _CLOSE_FIT and points.weight > 1):
                trials += [_refined(normal, points)]
        best = min(trials, key=lambda trial: trial.expected_loss(points))
        return best, trials[0].loss - best.expected_loss(points)

    best, gain = best_for(points)
    if acceptance < _HIGH_ACCEPTANCE:
        likely = points._replace(weight=_BY_LIKELIHOOD)
        other, other_gain = best_for(likely)
        # Chains that have yet to reach a tail favour a narrow map, so it must win by a margin.
        margin = _MARGIN + len(old.order) * (len(old.order) + 7) / 2 / points.draws
        if other.loss + margin * (not has_walls) < _Trial.of(best.transform, likely).loss:
            best, gain = other, other_gain
    return best.transform, gain


def _order(x: np.ndarray, draws: float, funnel_weight: float) -> tuple[int, ...]:
    """The coordinates, with those first whose value predicts a bend or a spread in the others."""
    u = x - x.mean(0)
    u /= u.std(0)
    skew = (u**3).mean(0)
    squares = u**2 - 1 - u * skew
    squares /= squares.std(0)
    # The scale of a funnel predicts the size of its effects, and their sign predicts nothing.
    sizes = np.log(np.abs(u - np.median(u, 0)) + 0.01)
    sizes = (sizes - sizes.mean(0)) / sizes.std(0)
    gains = np.nan_to_num((squares.T @ u) ** 2 + funnel_weight * (u.T @ sizes) ** 2) / len(u) ** 2
    # Where no dependence stands out from the noise, a skewed coordinate is likely a log scale.
    net, left, order = gains - gains.T - _NOISE / draws, np.argsort(-np.abs(skew)).tolist(), []
    while left:
        order.append(left.pop(np.maximum(net[np.ix_(left, left)], 0).max(0).argmin()))
    return tuple(order)


def _refined(transform: Autoregressive, points: Training) -> _Trial:
    size = points.x.shape[1]
    fits_linear = size * (size + 7) // 2 < min(_MOST_PARAMETERS, points.distinct / 2)
    trial = _Trial.of(transform, points)
    # Each coordinate has four parameters at the least.
    if not np.isfinite(trial.loss) or points.distinct < 3 * 4 * size:
        return trial
    for _ in range(_ROUNDS):
        # Terms come first, or else the skew and the tails would stand in for them.
        terms = _new_terms(trial, points) if size <= _MOST_COORDINATES_FOR_TERMS else None
        if terms is None and trial.parameters:
            break
        trial = trial._replace(transform=terms or trial.transform)
        for _ in range(_STEPS):
            trial, before = _step(trial, points, fits_linear), trial.loss
            if before - trial.loss < _LEAST_GAIN:
                break
    return trial


def _slopes(transform: Autoregressive, x: np.ndarray) -> tuple[Any, ...]:
    """u, and the derivatives of log q by each mean, log scale, skew and log tail."""
    u, tail = transform.standardised(x), np.exp(transform.log_tail)
    mean, log_scale = transform.moments(u)
    e = (u - mean) * np.exp(-log_scale)
    angle = (np.arcsinh(e) - transform.skew) / tail
    by_angle = np.tanh(angle) - np.sinh(2 * angle) / 2
    by_e = by_angle / (tail * np.hypot(1, e)) - e / (1 + e**2)
    return u, -by_e * np.exp(-log_scale), -by_e * e - 1, -by_angle / tail, -by_angle * angle - 1


def _weights(trial: _Trial, points: Training) -> tuple[np.ndarray, np.ndarray]:
    """Each point's weight in the loss's descent, and in its curvature."""
    robust = points.weight / np.hypot(1, trial.residuals) / len(points.x)
    residuals = trial.residuals - np.average(trial.residuals, weights=robust)
    likelihood = points.is_state / points.is_state.sum()
    pull, stiffness = robust * residuals + likelihood, robust + likelihood
    return pull / (1 + points.weight), stiffness / (1 + points.weight)


def _step(trial: _Trial, points: Training, fits_linear: bool) -> _Trial:
    old, size = trial.transform, points.x.shape[1]
    u, by_mean, by_scale, *by_warp = _slopes(old, points.x)
    ones = np.column_stack([np.ones(len(u)), u])
    # The means move in orthonormal features, so that strong correlations do not slow the steps.
    basis = np.linalg.inv(np.linalg.qr(ones / len(u) ** 0.5, mode="r"))
    is_constant = np.arange(1 + size) == np.zeros((size, 1))
    means = np.nonzero(np.tri(size, 1 + size, dtype=bool) if fits_linear else is_constant)
    scales, products = np.nonzero(is_constant | (old.log_scales != 0)), np.nonzero(old.products)
    columns = [
        by_mean[:, means[0]] * (ones @ basis)[:, means[1]],
        by_scale[:, scales[0]] * ones[:, scales[1]],
        by_mean[:, products[0]] * u[:, old.pairs[0][products]] * u[:, old.pairs[1][products]],
        *by_warp,
    ]
    jacobian, (pull, stiffness) = np.concatenate(columns, 1), _weights(trial, points)
    descent, weighted = pull @ jacobian, jacobian * np.sqrt(stiffness)[:, None]
    curvature = weighted.T @ weighted
    # A constant added to log q does not change the spread.
    curvature -= 0.7 * np.outer(*[stiffness @ jacobian] * 2) / stiffness.sum()
    ends = np.cumsum([column.shape[1] for column in columns])[:-1]

    for damping in 0.003, 0.1, 1.0, 10.0:
        step = np.linalg.solve(curvature + damping * np.diag(np.diag(curvature) + 1e-9), descent)
        *parts, skew, log_tail = np.split(step, ends)
        changes = [np.zeros_like(v) for v in (old.means, old.log_scales, old.products)]
        for change, index, part in zip(changes, (means, scales, products), parts, strict=True):
            change[index] = part
        moved = old.with_arrays(
            means=old.means + np.tril(changes[0] @ basis.T),
            log_scales=old.log_scales + changes[1],
            products=old.products + changes[2],
            skew=np.clip(old.skew + skew, -_MOST_SKEW, _MOST_SKEW),
            log_tail=np.clip(old.log_tail + log_tail, *_LOG_TAILS),
        )
        if (new := _Trial.of(moved, points, len(step))).loss < trial.loss:
            return new
    return trial._replace(parameters=len(step))


def _new_terms(trial: _Trial, points: Training) -> Autoregressive | None:
    """The map with the best new product and scale term of each coordinate, if any is worth it."""
    old, (pull, stiffness) = trial.transform, _weights(trial, points)
    u, by_mean, by_scale, *_ = _slopes(old, points.x)
    first, second = np.tril_indices(size := u.shape[1])

    def gains(slopes: np.ndarray, features: np.ndarray, latest: np.ndarray) -> np.ndarray:
        features = features - features.mean(0)
        each = ((slopes.T * pull) @ features) ** 2 / (2 * (slopes.T**2 * stiffness) @ features**2)
        return np.where(latest < np.arange(size)[:, None], np.nan_to_num(each), 0.0)

    of_products = gains(by_mean, u[:, first] * u[:, second], first)
    of_scales = gains(by_scale, u, np.arange(size)) * (old.log_scales[:, 1:] == 0)
    # While one large term is missing, many others seem to gain a little.
    best = max(of_products.max(), of_scales.max())
    least = max(_SIGNIFICANCE * trial.optimism(points), best / 5, _LEAST_GAIN)
    pairs, products, log_scales = old.pairs.copy(), old.products.copy(), old.log_scales.copy()
    tiny = np.finfo(np.float32).tiny  # which marks a term as in use
    for j in np.flatnonzero(of_products.max(1) > least):
        pair, used = of_products[j].argmax(), np.count_nonzero(products[j])
        is_new = not (
            (pairs[0, j, :used] == first[pair]) & (pairs[1, j, :used] == second[pair])
        ).any()
        if used < PRODUCTS and is_new:
            pairs[:, j, used], products[j, used] = (first[pair], second[pair]), tiny
    for j in np.flatnonzero(of_scales.max(1) > least):
        log_scales[j, 1 + of_scales[j].argmax()] = tiny
    if np.array_equal(products, old.products) and np.array_equal(log_scales, old.log_scales):
        return None
    return old.with_arrays(pairs=pairs, products=products, log_scales=log_scales)
