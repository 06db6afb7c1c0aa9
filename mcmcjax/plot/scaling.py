"""Measurements as points, over the theory as lines."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mcmcjax.plot.canvas import Path, finish, new_axes
from mcmcjax.scaling import Autocorrelation, Curve, Study

type Labels = str | Sequence[str] | None
_RATES = np.linspace(0.001, 0.999, 300)
_POINTS = {"marker": "o", "markersize": 4, "linestyle": "none"}
_THEORY = {"linewidth": 1, "alpha": 0.7}


def efficiency(
    *results: Any, labels: Labels = None, ax: Any = None, path: Path | None = None
) -> Any:
    """Efficiency against acceptance, as a share of the best, for curves or studies."""
    given = _listed(results, Curve, Study)
    curves = [curve for result in given for curve in getattr(result, "curves", [result])]
    names = _labels(labels, [f"{curve.kernel}, d = {curve.dimension:,}" for curve in curves])
    ax, entries, limits = ax or new_axes(), [], {}
    for curve, name in zip(curves, names, strict=True):
        share, error = np.array([curve.efficiency, curve.efficiency_error]) / curve.best_efficiency
        points = ax.errorbar(curve.acceptance, share, 1.96 * error, **_POINTS)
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


def cost(*studies: Any, labels: Labels = None, ax: Any = None, path: Path | None = None) -> Any:
    """Evaluations for an independent draw against dimension, on log axes."""
    given = _listed(studies, Study)
    ax, entries = ax or new_axes(), []
    for study, name in zip(given, _labels(labels, [s.kernel for s in given]), strict=True):
        error = 1.96 * study.errors["gradients_per_draw"]
        points = ax.errorbar(study.dims, study.gradients_per_draw, error, **_POINTS)
        slope = f", slope {study.exponent:.3f}" if len(study.dims) > 1 else ""
        entries.append((points, name + slope))
        if study.predictions:
            predicted = study.predictions["gradients_per_draw"]
            ax.plot(study.dims, predicted, color=points[0].get_color(), **_THEORY)
    if any(study.predictions for study in given):
        entries.append(_key(ax, "limit as d → ∞"))
    ax.set(xscale="log", yscale="log", xlabel="dimension d")
    ax.set_ylabel("evaluations per independent draw")
    return finish(ax, entries, path)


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
