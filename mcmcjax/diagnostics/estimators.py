"""The classical estimators, for arrays whose last two axes are (chain, draw)."""

import functools
import statistics

import numpy as np


def split(series: np.ndarray) -> np.ndarray:
    """Each chain as two, without its middle draw if the length is odd."""
    *batch, chains, draws = series.shape
    if draws % 2:
        series = np.delete(series, draws // 2, axis=-1)
    return series.reshape(*batch, 2 * chains, draws // 2)


def rhat(series: np.ndarray) -> np.ndarray:
    """The potential scale reduction of Gelman and Rubin."""
    between, within = series.mean(-1).var(-1, ddof=1), series.var(-1, ddof=1).mean(-1)
    return np.sqrt(between / within + 1 - 1 / series.shape[-1])


def nested_rhat(series: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """√(1 + variance between superchains / variance within them), for labels 0, 1, 2, ..."""
    sizes = np.bincount(labels)
    average = (labels[:, None] == np.arange(len(sizes))) / sizes
    chain_means = series.mean(-1)
    means = chain_means @ average
    spread = (chain_means - means[..., labels]) ** 2 @ average * sizes / np.maximum(sizes - 1, 1)
    within_chains = series.var(-1, ddof=1) @ average if series.shape[-1] > 1 else 0.0
    return np.sqrt(1 + means.var(-1, ddof=1) / (spread + within_chains).mean(-1))


def autocovariance(series: np.ndarray) -> np.ndarray:
    """The autocovariance at each lag, averaged over chains."""
    draws = series.shape[-1]
    length = min(n << ((2 * draws - 1) // n).bit_length() for n in (1, 3, 5, 9))
    spectrum = np.fft.rfft(series - series.mean(-1, keepdims=True), length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(-2)
    return np.fft.irfft(power, length)[..., :draws] / draws


def ess(series: np.ndarray) -> np.ndarray:
    """The effective sample size, by Geyer's initial monotone sequence."""
    chains, draws = series.shape[-2:]
    covariance = autocovariance(series)
    within = covariance[..., :1]
    total = within + series.mean(-1).var(-1, ddof=1, keepdims=True)
    rho = 1 - (within * draws / (draws - 1) - covariance) / total
    rho[..., 0] = 1

    count = max((draws - 1) // 2, 1)
    even = rho[..., : 2 * count : 2]
    pairs = even + rho[..., 1 : 2 * count : 2]
    kept = np.logical_and.accumulate(pairs > 0, axis=-1)
    kept[..., -1] = False
    # Adding the next even lag steadies the estimate for antithetic chains.
    next_even, next_pair = (
        np.take_along_axis(v, kept.sum(-1, keepdims=True), -1)[..., 0] for v in (even, pairs)
    )
    time = 2 * (np.minimum.accumulate(pairs, axis=-1) * kept).sum(-1) - 1
    time += np.where(next_pair >= 0, next_even, np.maximum(next_even, 0))
    size = chains * draws
    return np.where(total[..., 0] > 0, size / np.maximum(time, 1 / np.log10(size)), np.nan)


def ess_between_chains(series: np.ndarray) -> np.ndarray:
    """The effective sample size from the spread of the chains' means, for many short chains."""
    spread = series.mean(-1).var(-1, ddof=1)
    return series.shape[-2] * series.var((-2, -1), ddof=1) / spread


def normal_scores(ordered: np.ndarray) -> np.ndarray:
    """The normal score of each entry of some sorted rows. Ties share their mean rank."""
    size = ordered.shape[-1]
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
