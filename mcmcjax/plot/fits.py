"""Pictures of a fit that ArviZ does not have."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcmcjax.api.fit import Fit
from mcmcjax.api.summary import Summary
from mcmcjax.plot.canvas import Path, new_grid, save

_MOST_QUANTITIES = 6
_MOST_POINTS = 400  # along the axis of draws
_LABEL_WIDTH, _LABEL_LINES = 20, 4
_PHASE_COLOURS = {"burn_in": "C1", "tune": "C0", "settle": "C2"}


def overview(fit: Fit, names: Sequence[str] | str | None = None, path: Path | None = None) -> Any:
    """For each quantity: its density, its quantiles over all chains, and each chain's mean.

    It draws no line for each chain, so thousands are as readable as four. `names` are rows of the
    summary, or whole parameters; None takes the six furthest from converging. Returns the axes.
    """
    if fit.draws is None or not fit.stats["acceptance_rate"].size:
        raise ValueError("The overview needs draws, and this fit holds none.")
    summary = _chosen(fit, names)
    columns = fit._columns(summary.names)
    axes = new_grid(len(summary.names), 3, height=1.7)
    for index, (density, trace, means) in enumerate(axes):
        draws = np.asarray(columns[..., index], float)
        _density(density, draws, summary.names[index])
        _trace(trace, draws)
        _means(means, draws, summary["rhat"][index], summary["ess_bulk"][index])
        _thin_out_ticks(density, trace, means)
    axes[0, 1].set_title("5, 25, 50, 75, 95% of chains,\nand the first", fontsize="medium")
    axes[0, 2].set_title("chain means,\nand where 95% should be", fontsize="medium")
    axes[-1, 1].set_xlabel("draw")
    axes[-1, 2].set_xlabel("chain")
    return save(axes, path)


def warm_up(fit: Fit, path: Path | None = None) -> Any:
    """Step size, trajectory length and acceptance in each window of the warm-up."""
    tuning = fit.tuning
    if not len(tuning.phase):
        raise ValueError("This fit had no warm-up.")
    series = {
        "step size": tuning.step_size,
        "trajectory length": tuning.trajectory_length,
        "acceptance": tuning.acceptance_rate,
    }
    series = {label: values for label, values in series.items() if np.isfinite(values).any()}
    ends = tuning.transitions.cumsum()
    axes = new_grid(1, len(series), height=2.8)[0]
    for ax, (label, values) in zip(axes, series.items(), strict=True):
        for phase, colour in _PHASE_COLOURS.items():
            shown = tuning.phase == phase
            starts = (ends - tuning.transitions)[shown]
            ax.hlines(
                values[shown], starts, ends[shown], colour, lw=2.5, label=phase.replace("_", "-")
            )
        ax.set(xlabel="transition", ylabel=label)
        ax.locator_params(axis="x", nbins=5)
        if label == "acceptance":
            ax.set_ylim(0, 1)
        elif np.nanmax(values) > 30 * np.nanmin(values):
            ax.set_yscale("log")
    axes[-1].legend(frameon=False, loc="lower right")
    return save(axes, path)


def _chosen(fit: Fit, names: Sequence[str] | str | None) -> Summary:
    if names is None:
        summary = fit.summary()
        worst = np.argsort(-summary.badness(), kind="stable")[:_MOST_QUANTITIES]
        names = [summary.names[row] for row in sorted(worst)]
    summary = fit.summary(names)
    if len(summary.names) > 40:
        raise ValueError(
            f"The overview shows 1 to 40 quantities, but names gives {len(summary.names)}."
        )
    return summary


def _wrapped(name: str) -> str:
    """A long name on a few lines. The middle of a very long one is left out."""
    most = _LABEL_WIDTH * _LABEL_LINES // 2 - 1
    name = name if len(name) <= 2 * most else f"{name[:most]}…{name[-most:]}"
    return "\n".join(textwrap.wrap(name, _LABEL_WIDTH, break_on_hyphens=False))


def _thin_out_ticks(*axes: Any) -> None:
    """Use few ticks with short labels, so that they do not overlap at any scale."""
    for ax in axes:
        ax.locator_params(axis="x", nbins=4)
        ax.ticklabel_format(scilimits=(-3, 4))


def _density(ax: Any, draws: np.ndarray, name: str) -> None:
    finite = draws[np.isfinite(draws)]
    low, high = np.quantile(finite, [0.001, 0.999]) if finite.size else (0, 1)
    is_discrete = high - low < 60 and (finite == finite.round()).all()
    bins = np.arange(np.floor(low) - 0.5, high + 1) if is_discrete else 60
    ax.hist(finite, bins, range=(low, high), color="C0")
    ax.set_ylabel(
        _wrapped(name), rotation=0, ha="right", va="center", parse_math=False, usetex=False
    )
    ax.set_yticks([])


def _trace(ax: Any, draws: np.ndarray) -> None:
    shown = np.arange(0, draws.shape[1], -(-draws.shape[1] // _MOST_POINTS))
    # With few chains, neighbouring draws are pooled too, so that the bands are steady.
    pieces = np.array_split(np.arange(draws.shape[1]), min(len(shown), max(draws.size // 400, 2)))
    middles = [piece.mean() for piece in pieces]
    bands = np.array([np.quantile(draws[:, p], [0.05, 0.25, 0.5, 0.75, 0.95]) for p in pieces]).T
    for low, high in (0, 4), (1, 3):
        ax.fill_between(middles, bands[low], bands[high], color="C0", alpha=0.25, lw=0)
    ax.plot(shown, draws[0, shown], color="0.3", lw=0.5, alpha=0.6)
    ax.plot(middles, bands[2], color="C0")


def _means(ax: Any, draws: np.ndarray, rhat: float, ess: float) -> None:
    # Twice the error of a chain's mean, as the gap between its halves shows it.
    halves = np.array_split(draws, min(draws.shape[1], 2), axis=1)
    allowed = np.sqrt(np.mean((halves[0].mean(1) - halves[-1].mean(1)) ** 2))
    ax.axhspan(draws.mean() - allowed, draws.mean() + allowed, color="C0", alpha=0.2, lw=0)
    ax.plot(
        draws.mean(1), ".", color="C0" if rhat < 1.01 else "C3", ms=6 if len(draws) < 200 else 1.5
    )
    ax.yaxis.set_label_position("right")
    ax.set_ylabel(f"R-hat {rhat:.3f}\nESS {ess:.0f}", rotation=0, ha="left", va="center")
