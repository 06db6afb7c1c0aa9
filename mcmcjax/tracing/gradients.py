"""A custom derivative rule, checked against finite differences of the density."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import PyTree, is_continuous
from mcmcjax.core.layout import Layout
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.program import Program
from mcmcjax.tracing.threads import serving

_MOST_COORDINATES, _STEP = 32, 1e-3
# A rough gradient only slows the chains. One that is this far off stops them.
_MOST_FACTOR = 10


def check_gradient(density: Program, gradient: Program, positions: PyTree) -> None:
    """Refuse a gradient that has the wrong sign or order of size at most of some points."""
    if not all(map(is_continuous, jax.tree.leaves(positions))):
        return
    layout = Layout.of(positions, batch_axes=1)
    chosen = np.unique(np.linspace(0, layout.size - 1, _MOST_COORDINATES).astype(int))
    arguments = density, gradient, layout, layout.ravel(positions), chosen
    given, coarse, fine = jax.device_get(
        serving(density.python_functions(), lambda: _slopes(*arguments), probes=True)
    )
    # A finite difference is trusted only if two step sizes agree, which rules out round-off.
    is_reliable = (np.abs(coarse - fine) < 0.05 * np.abs(fine)) & np.isfinite(given)
    is_wrong = is_reliable & ~((given / fine > 1 / _MOST_FACTOR) & (given / fine < _MOST_FACTOR))
    for index in np.flatnonzero(is_wrong.sum(0) > np.maximum(0.8 * is_reliable.sum(0), 3))[:1]:
        point = is_wrong[:, index].argmax()
        raise ValueError(
            f"The gradient for {layout.labels()[chosen[index]]} is {given[point, index]:.4g} at a "
            f"point near the start, where a finite difference gives {fine[point, index]:.4g}. "
            "Check `gradient=`, or the rule of each `jax.custom_jvp` and `jax.custom_vjp`."
        )


@per_model
def _slopes(
    density: Program, gradient: Program, layout: Layout, points: jax.Array, chosen: jax.Array
) -> Any:
    def each(function: Any, items: jax.Array) -> Any:
        # A Python function gets whole batches, which a pool can share. Else this saves memory.
        is_batched = density.python_functions()
        return jax.vmap(function)(items) if is_batched else jax.lax.map(function, items)

    def at(x: jax.Array) -> Any:
        def differences(index: jax.Array) -> jax.Array:
            steps = _STEP * jnp.maximum(jnp.abs(x[index]), 1) * jnp.array([4, -4, 1, -1], x.dtype)
            values = each(lambda step: density(layout.unravel(x.at[index].add(step))), steps)
            return (values[::2] - values[1::2]) / (2 * steps[::2])

        slopes = jnp.concatenate([slope.ravel() for slope in gradient(layout.unravel(x))[1]])
        return slopes[chosen], *each(differences, chosen).T

    return each(at, points)
