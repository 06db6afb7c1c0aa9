"""An exact draw from a full conditional, which the user supplies."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from mcmcjax.core.arrays import Array, PyTree
from mcmcjax.core.kernel import Info, Kernel, State
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.kernels.proposal import check_function, conformed, decide, state_at


class Conditional(Kernel):
    """Replace a block of `Gibbs` by `draw(key, params)`, or by `draw(key, params, data)` with data.

    `params` holds all the parameters, constrained. For a tuple of names, return a dict or a tuple.
    The draw is trusted to be exact: `mj.testing.check_invariance` can test that it is.
    """

    draw: Callable[..., PyTree]

    def __post_init__(self) -> None:
        check_function("draw", self.draw, "(key, params[, data]) -> the block's new value")

    def memory(self, dimension: int) -> float:
        return 1.0

    def step(self, key: Array, target: LogDensity, state: State) -> tuple[State, Info]:
        density, (for_draw, for_test) = Target.of(target), jax.random.split(key)
        drawn = density.apply(functools.partial(self.draw, for_draw), state.position)
        if isinstance(names := getattr(density, "names", None), tuple) and not hasattr(
            drawn, "keys"
        ):
            drawn = dict(zip(names, drawn, strict=True)) if _has(drawn, len(names)) else drawn
        drawn = conformed("The conditional", density, drawn, density.constrain(state.position))
        proposal = state_at(density, drawn, state.position)

        log_ratio = 0.0
        if (exact_for := density.untempered()) is not None:
            # Under tempering the draw is from the wrong conditional, so it is only a proposal.
            log_ratio = proposal.log_density - exact_for(proposal.position)
            log_ratio -= state.log_density - exact_for(state.position)
        return decide(for_test, log_ratio, proposal, state, drawn)


def _has(values: PyTree, count: int) -> bool:
    is_sequence = isinstance(values, tuple | list) or np.ndim(values) > 0
    return is_sequence and len(values) == count
