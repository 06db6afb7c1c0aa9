"""The classical estimators, for NumPy or traced arrays whose last two axes are (chain, draw)."""

import functools
import statistics
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mcmcjax.core.arrays import Array, accumulate, namespace

_DIRECT_LAGS = (16, 32, 64)


def split(series: Array) -> Array:
    """Each chain as two, without its middle draw if the length is odd."""
    xp = namespace(series)
    *batch, chains, draws = series.shape
    if draws % 2:
        series = xp.delete(series, draws // 2, axis=-1)
    return series.reshape(*batch, 2 * chains, draws // 2)


def rhat(series: Array) -> Array:
    """The potential scale reduction of Gelman and Rubin."""
    xp = namespace(series)
    means, variances = _means_and_variances(series)
    return xp.sqrt(means.var(-1, ddof=1) / variances.mean(-1) + 1 - 1 / series.shape[-1])


def _means_and_variances(series: Array) -> tuple[Array, Array]:
    xp = namespace(series)
    means = series.mean(-1)
    centred = series - means[..., None]
    return means, xp.vecdot(centred, centred) / max(series.shape[-1] - 1, 1)


def nested_rhat(series: Array, labels: np.ndarray) -> Array:
    """√(1 + variance between superchains / variance within them), for labels 0, 1, 2, ..."""
    xp = namespace(series)
    sizes = np.bincount(labels)
    average = (labels[:, None] == np.arange(len(sizes))) / sizes
    chain_means, variances = _means_and_variances(series)
    means = chain_means @ average
    spread = (chain_means - means[..., labels]) ** 2 @ average * sizes / xp.maximum(sizes - 1, 1)
    return xp.sqrt(1 + means.var(-1, ddof=1) / (spread + variances @ average).mean(-1))


def autocovariance(series: Array) -> Array:
    """The autocovariance at each lag, averaged over chains."""
    xp = namespace(series)
    draws = series.shape[-1]
    length = min(n << ((2 * draws - 1) // n).bit_length() for n in (1, 3, 5, 9))
    spectrum = xp.fft.rfft(series - series.mean(-1, keepdims=True), length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(-2)
    return xp.fft.irfft(power, length)[..., :draws] / draws


def ess(series: Array) -> Array:
    """The effective sample size, by Geyer's initial monotone sequence."""
    xp = namespace(series)
    chains, draws = series.shape[-2:]
    means = series.mean(-1)
    between = means.var(-1, ddof=1, keepdims=True)
    for covariance in _growing_autocovariances(series, means):
        within = covariance[..., :1]
        total = within + between
        rho = 1 - (within * draws / (draws - 1) - covariance) / total
        rho = xp.where(xp.arange(rho.shape[-1]) == 0, 1.0, rho)
        count = max(min(draws - 1, rho.shape[-1]) // 2, 1)
        even = rho[..., : 2 * count : 2]
        pairs = even + rho[..., 1 : 2 * count : 2]
        kept = accumulate("minimum", pairs, -1) > 0
        if xp is np and not kept[..., -1].any():
            break
    kept &= xp.arange(count) < count - 1
    # Adding the next even lag steadies the estimate for antithetic chains.
    next_even, next_pair = (
        xp.take_along_axis(v, kept.sum(-1, keepdims=True), -1)[..., 0] for v in (even, pairs)
    )
    time = 2 * (accumulate("minimum", pairs, -1) * kept).sum(-1) - 1
    time += xp.where(next_pair >= 0, next_even, xp.maximum(next_even, 0))
    size = chains * draws
    return xp.where(total[..., 0] > 0, size / xp.maximum(time, 1 / np.log10(size)), np.nan)


def _growing_autocovariances(series: Array, means: Array) -> Iterator[Array]:
    """The autocovariance up to ever higher lags, and last at all. Most chains need few lags."""
    *batch, chains, draws = series.shape
    if isinstance(series, np.ndarray) and draws > _DIRECT_LAGS[0]:
        # With zeros between the chains, one product of long vectors serves them all.
        gap = min(_DIRECT_LAGS[-1], draws)
        padded = np.zeros((*batch, chains + 1, draws + gap))
        np.subtract(series, means[..., None], out=padded[..., :-1, :draws])
        flat = padded.reshape(*batch, -1)
        shifted = sliding_window_view(flat, flat.shape[-1] - gap, axis=-1)
        products = np.empty((*batch, 0))
        for lags in (lags for lags in _DIRECT_LAGS if lags < draws):
            more = np.vecdot(shifted[..., :1, :], shifted[..., products.shape[-1] : lags, :])
            products = np.concatenate([products, more], -1)
            yield products / (chains * draws)
    yield autocovariance(series)


def ess_between_chains(series: Array) -> Array:
    """The effective sample size from the spread of the chains' means, for many short chains."""
    spread = series.mean(-1).var(-1, ddof=1)
    return series.shape[-2] * series.var((-2, -1), ddof=1) / spread


def ess_of_ensemble(halves: Array) -> Array:
    """The effective sample size of `split` chains that are coupled (Goodman and Weare 2010).

    Their mean at each draw is one chain, which shows what they do together, such as a slow drift.
    """
    *batch, pieces, draws = halves.shape
    means = halves.reshape(*batch, pieces // 2, 2, draws).mean(-3)
    return ess(means) * halves.var((-2, -1)) / means.var((-2, -1))


def normal_scores(ordered: Array) -> Array:
    """The normal score of each entry of some sorted rows. Ties share their mean rank."""
    size = ordered.shape[-1]
    if isinstance(ordered, jax.Array):
        below, up_to = (
            jax.vmap(functools.partial(jnp.searchsorted, side=side))(ordered, ordered)
            for side in ("left", "right")
        )
        return jax.scipy.special.ndtri(((below + up_to + 1) / 2 - 3 / 8) / (size + 1 / 4))
    is_new = np.ones(ordered.shape, bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    first = np.flatnonzero(is_new)
    ties = np.diff(first, append=ordered.size)
    return np.repeat(_score_table(size)[2 * (first % size) + ties - 1], ties).reshape(ordered.shape)


@functools.lru_cache(maxsize=2)
def _score_table(size: int) -> np.ndarray:
    # Blom's scores for the ranks 1, 1.5, ..., size. Importing SciPy takes longer than most tables.
    shares = (np.arange(2, size + 2) / 2 - 3 / 8) / (size + 1 / 4)
    lower = np.fromiter(map(statistics.NormalDist().inv_cdf, shares.tolist()), float, size)
    return np.concatenate([lower, -lower[-2::-1]])
