"""The ladder of parallel tempering: its spacing, its reference, and the kernel of each rung."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import SMALLEST, Array, PyTree, is_traced, like, namespace, select, take
from mcmcjax.core.layout import Layout
from mcmcjax.core.tempered import BroadNormal

REFERENCE_WIDTH = 50.0  # in standard deviations of the mode that a chain is in


def geometric_ladder(rungs: int) -> np.ndarray:
    """The β from 1 to 0 that suit a normal target, under a reference of the default width."""
    precision = np.geomspace(REFERENCE_WIDTH**2, 1, rungs)
    return (precision - 1) / (precision[0] - 1)


class Ladder(Adapter):
    """Tunes a `Tempering`. `rungs` is the adapter of its kernel, with a leading axis of rungs."""

    rungs: Adapter
    is_settled: float | Any = 0.0

    @classmethod
    def start(cls, kernel: Any, states: Any) -> tuple[Self, Any]:
        replicas = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), states.replicas)
        rungs, kernels = _each_rung(adapter_for, kernel.rungs, kernel.kernel, replicas)
        reference = kernel.reference
        if isinstance(reference, BroadNormal):
            x = 1.0 * Layout.of(states.position, 1).ravel(states.position)
            reference = reference.replace(mean=x.mean(0))
        return cls(rungs), kernel.replace(kernel=kernels, reference=reference)

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        return self._each(kernel, lambda adapter, own: adapter.begin(own, phase), traced=phase)

    def per_chain(self) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), self.rungs.per_chain())

    def for_chain(self, kernel: Any, own: PyTree) -> Any:
        for_chain = jax.vmap(type(self.rungs).for_chain, axis_size=kernel.rungs)
        return kernel.replace(kernel=for_chain(self.rungs, kernel.kernel, own))

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        by_rung = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), infos.rungs)
        return self._each(kernel, type(self.rungs).update, by_rung)

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        xp, common = namespace(window), (window.filled, window.burning_in, window.draws_per_row)

        def refit_rung(adapter: Adapter, own: Any, states: Any, infos: Any) -> tuple[Any, Any]:
            return adapter.refit(own, Window.of(states, infos, *common))

        by_rung = jax.tree.map(
            lambda leaf: xp.moveaxis(leaf, 2, 0), (window.states.replicas, window.infos.rungs)
        )
        adapter, kernel = self._each(kernel, refit_rung, *by_rung)
        rejection = 1 - window.mean(window.infos.swaps.rate)
        reference, is_kept = fitted_reference(kernel.reference, window)
        is_even = rejection.max() < rejection.mean() + xp.where(window.burning_in, 0.3, 0.12)
        kernel = kernel.replace(ladder=_respaced(kernel.ladder, rejection), reference=reference)
        return adapter.replace(is_settled=1.0 * (is_even & is_kept)), kernel

    def settled(self, tolerance: float) -> Any:
        # Among many rungs, some always change by chance.
        count = len(jax.tree.leaves(self.rungs)[0]) if jax.tree.leaves(self.rungs) else 1
        each = _each_rung(lambda rung: rung.settled(tolerance), count, self.rungs)
        return (self.is_settled > 0) & (each.mean() >= 0.7)

    def _each(self, kernel: Any, rule: Any, *more: Any, traced: Any = None) -> tuple[Self, Any]:
        old = self.rungs, kernel.kernel
        rungs, kernels = like(_each_rung(rule, kernel.rungs, *old, *more, traced=traced), old)
        return self.replace(rungs=rungs), kernel.replace(kernel=kernels)


def _each_rung(rule: Callable[..., Any], count: int, *trees: Any, traced: Any = None) -> Any:
    """`vmap` over the leading axis, or on the host a loop, which compiles nothing."""
    if is_traced(trees, traced):
        return jax.vmap(rule, axis_size=count)(*trees)
    results = (rule(*take(trees, rung)) for rung in range(count))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def _respaced(ladder: Array, rejection: Array) -> Array:
    """Rungs at equal steps of the summed rejection rate, the barrier of Syed et al. (2022)."""
    xp = namespace(ladder, rejection)
    # A rate near one hides how wide its gap is, so it counts for more.
    width = -xp.log1p(-0.98 * rejection) + 1e-3
    barrier = xp.concatenate([xp.zeros(1), width.cumsum()])
    # In log β, but linear in the last gap, which reaches zero.
    offset = xp.maximum(ladder[-2] * xp.maximum(1 - rejection[-1], 0.01) ** 2, SMALLEST)
    even = xp.linspace(0, 1, len(ladder))[1:-1] * barrier[-1]
    inner = xp.exp(xp.interp(even, barrier, xp.log(ladder + offset))) - offset
    return xp.concatenate([ladder[:1], xp.clip(inner, SMALLEST, 1.0), ladder[-1:]])


def fitted_reference(reference: Any, window: Window) -> tuple[Any, Any]:
    """A broad normal around the chains, and whether the last one would do, and so was kept."""
    if not isinstance(reference, BroadNormal):
        return reference, True
    xp, position = namespace(window), window.states.position
    x = 1.0 * Layout.of(position, 2).ravel(position)
    # The median move ignores jumps between modes. Rows that were not filled are left out.
    earlier = xp.arange(len(x)) - xp.maximum(window.filled.sum() // 4, 1)
    counts = window.weights * (earlier >= 0)[:, None] > 0
    moves = xp.where(counts[..., None], xp.abs(x - x[xp.maximum(earlier, 0)]), 0.0)
    ordered = xp.sort(moves.reshape(-1, x.shape[-1]), axis=0)[::-1]
    within = xp.take_along_axis(ordered, (ordered > 0).sum(0, keepdims=True) // 2, axis=0)[0]
    centre = xp.median(x[0], 0)
    between = xp.quantile(xp.abs(x[0] - centre), 0.9, axis=0)
    scale = xp.maximum(REFERENCE_WIDTH * within, 2 * between)
    fitted = BroadNormal(centre, xp.where(within > 0, scale, reference.scale))

    is_near = xp.abs(centre - reference.mean) < fitted.scale
    keeps = is_near & (xp.abs(xp.log(fitted.scale / reference.scale)) < 0.7)
    return select(keeps, reference, fitted), keeps.mean() > 0.9
