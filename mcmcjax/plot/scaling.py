"""Measurements as points, over the theory as lines."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mcmcjax.plot.canvas import Path, finish, new_axes
from mcmcjax.scaling import Autocorrelation, Comparison, Curve, Study, Transient

type Labels = str | Sequence[str] | None
_RATES = np.linspace(0.001, 0.999, 300)
_POINTS = {"marker": "o", "markersize": 4, "linestyle": "none"}
_THEORY = {"linewidth": 1, "alpha": 0.7}


def efficiency(
    *results: Any, labels: Labels = None, ax: Any = None, path: Path | None = None
) -> Any:
    """Efficiency against acceptance, as a share of the best, for curves or studies."""
    curves, names = _curves(results, labels)
    ax, entries, limits = ax or new_axes(), [], {}
    for curve, name in zip(curves, names, strict=True):
        points = _shares(ax, curve.acceptance, curve)
        entries.append((points, name))
        colour = points[0].get_color()
        if curve.run is not None:
            ax.plot(curve.run.acceptance, 1 / curve.run.price, "o", ms=11, mfc="none", color=colour)
        if curve.limit is not None:
            # A limit that several curves share belongs to none of them.
            limits[curve.limit.name] = curve.limit, "grey" if curve.limit.name in limits else colour
    for limit, colour in limits.values():
        best = limit.optimal_acceptance
        ax.plot(_RATES, 1 / limit.price(_RATES), [best, best], [1, 1.06], color=colour, **_THEORY)
        ax.text(best, 1.07, f"{best:.3f}", color=colour, ha="center", fontsize="small")
    if limits:
        entries.append(_key(ax, "limit as d → ∞"))
    if any(curve.run for curve in curves):
        entries.append((ax.plot([], "o", ms=11, mfc="none", color="grey")[0], "as given"))
    ax.set(xlabel="acceptance rate", ylabel="efficiency / best", xlim=(0, 1), ylim=(0, 1.15))
    return finish(ax, entries, path)


def setting(*results: Any, labels: Labels = None, ax: Any = None, path: Path | None = None) -> Any:
    """Efficiency against the one setting that varies, for curves or studies."""
    curves, names = _curves(results, labels)
    if len(varied := {tuple(curve.settings) for curve in curves}) > 1 or len(*varied) != 1:
        raise ValueError(f"The results must all vary the same one setting, got {sorted(varied)}.")
    ((name,),) = varied
    ax, entries = ax or new_axes(), []
    for curve, label in zip(curves, names, strict=True):
        entries.append((_shares(ax, curve.settings[name], curve), label))
    values = np.concatenate([curve.settings[name] for curve in curves])
    ax.set(xscale="log" if values.max() > 10 * values.min() > 0 else "linear", ylim=(0, 1.15))
    ax.set(xlabel=name, ylabel="efficiency / best")
    return finish(ax, entries, path)


def cost(*studies: Any, labels: Labels = None, ax: Any = None, path: Path | None = None) -> Any:
    """Evaluations against dimension, on log axes: to a draw, or for a transient to arrive."""
    given = _listed(studies, Study, Transient)
    ax = ax or new_axes()
    entries = _costs(ax, given, _labels(labels, [s.kernel for s in given]), in_steps=False)
    return finish(ax, entries, path)


def comparison(result: Any, *, path: Path | None = None) -> Any:
    """The cost of a draw in steps, in evaluations and in seconds, on three axes side by side."""
    (result,) = _listed(result, Comparison)
    names, studies = list(result.studies), list(result.studies.values())
    axes = new_axes(columns=3)
    for ax, in_steps in zip(axes, (True, False), strict=False):
        finish(ax, _costs(ax, studies, names, in_steps), None)
    entries = [
        (
            axes[2].plot(result[name].dims, seconds, **_POINTS)[0],
            _with_slope(name, result.seconds_exponent(name), 2),
        )
        for name, seconds in result.seconds_per_draw.items()
    ]
    _against_dimension(axes[2], "seconds per independent draw")
    finish(axes[2], entries, path)
    return axes


def _costs(ax: Any, results: list[Any], names: list[str], in_steps: bool) -> list[tuple[Any, str]]:
    entries, limits = [], []
    for result, name in zip(results, names, strict=True):
        figure = list(result.COSTS)[not in_steps]
        values, error = getattr(result, figure), 1.96 * result.errors[figure]
        points = ax.errorbar(result.dims, values, error, **_POINTS)
        exponent = result.steps_exponent if in_steps else result.exponent
        entries.append((points, _with_slope(name, exponent, 3)))
        if predictions := getattr(result, "predictions", None):
            colour = points[0].get_color()
            limits += ax.plot(result.dims, predictions[figure], color=colour, **_THEORY)
    goals = {Study: "per independent draw", Transient: "to arrive"}
    goal = " or ".join(dict.fromkeys(goals[type(result)] for result in results))
    _against_dimension(ax, f"{'steps' if in_steps else 'evaluations'} {goal}")
    return [*entries, _key(ax, "limit as d → ∞")] if limits else entries


def _against_dimension(ax: Any, label: str) -> None:
    ax.set(xscale="log", yscale="log", xlabel="dimension d", ylabel=label)


def _with_slope(name: str, slope: float, digits: int) -> str:
    return f"{name}, slope {slope:.{digits}f}" if np.isfinite(slope) else name


def _curves(results: Any, labels: Labels) -> tuple[list[Curve], list[str]]:
    given = _listed(results, Curve, Study)
    curves = [curve for result in given for curve in getattr(result, "curves", [result])]
    return curves, _labels(labels, [f"{c.kernel}, d = {c.dimension:,}" for c in curves])


def _shares(ax: Any, x: np.ndarray, curve: Curve) -> Any:
    share, error = np.array([curve.efficiency, curve.efficiency_error]) / curve.best_efficiency
    return ax.errorbar(x, share, 1.96 * error, **_POINTS)


def autocorrelation(
    *results: Any, labels: Labels = None, ax: Any = None, path: Path | None = None
) -> Any:
    """Measured autocorrelations against that of the limiting diffusion."""
    given = _listed(results, Autocorrelation)
    names = _labels(labels, [f"{r.kernel}, accepting {r.acceptance:.1%}" for r in given])
    ax, entries = ax or new_axes(), []
    for result, name in zip(given, names, strict=True):
        points = ax.errorbar(result.lags, result.correlation, 1.96 * result.error, **_POINTS)
        entries.append((points, name))
        if result.predicted is not None:
            ax.plot(result.lags, result.predicted, color=points[0].get_color(), **_THEORY)
    if any(result.predicted is not None for result in given):
        entries.append(_key(ax, "limiting diffusion"))
    ax.set(xlabel="lag in steps", ylabel="autocorrelation", xlim=(0, None))
    return finish(ax, entries, path)


def _key(ax: Any, label: str) -> tuple[Any, str]:
    return ax.plot([], color="grey", **_THEORY)[0], label


def _listed(results: Any, *kinds: type) -> list[Any]:
    flat = jax.tree.leaves(results)
    if not flat or not all(isinstance(result, kinds) for result in flat):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        got = [type(result).__name__ for result in flat]
        raise TypeError(f"This plot takes one or more {wanted} from mj.scaling, got {got}.")
    return flat


def _labels(given: Labels, defaults: list[str]) -> list[str]:
    names = defaults if given is None else [given] if isinstance(given, str) else list(given)
    if len(names) != len(defaults):
        raise ValueError(f"labels must name each of {len(defaults)} series, got {len(names)}.")
    return list(map(str, names))
