"""Metropolis–Hastings with the user's proposal."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mcmcjax.core.arrays import Array, PyTree
from mcmcjax.core.kernel import Info, Kernel, State
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.kernels.proposal import check_function, conformed, decide, state_at


class MetropolisHastings(Kernel):
    """Propose y ~ q(·|x), and accept with probability min(1, π(y)q(x|y) / π(x)q(y|x)).

    Hastings (1970). x and y are the parameters as the log density sees them, of any dtype, and a y
    that breaks a constraint is rejected. No gradient is taken.

    propose: `(key, x) -> y`.
    log_proposal: `(y, x) -> log q(y|x)`, summed if it is an array. None for a symmetric proposal.
    """

    propose: Callable[[Array, PyTree], PyTree]
    log_proposal: Callable[[PyTree, PyTree], Any] | None = None

    def __post_init__(self) -> None:
        check_function("propose", self.propose, "(key, x) -> y")
        if self.log_proposal is not None:
            check_function("log_proposal", self.log_proposal, "(y, x) -> log q(y|x)")

    def step(self, key: Array, target: LogDensity, state: State) -> tuple[State, Info]:
        density, (for_proposal, for_test) = Target.of(target), jax.random.split(key)
        x, log_jacobian = density.transform(state.position)
        y = conformed("The proposal", density, self.propose(for_proposal, x), x)
        proposal = state_at(density, y, state.position)

        log_hastings = jnp.zeros(())
        if self.log_proposal is not None:
            log_hastings = jnp.sum(self.log_proposal(x, y) - self.log_proposal(y, x))
        # q is a density of the parameters, so the constraints' Jacobians come out again.
        log_ratio = proposal.log_density - state.log_density + log_hastings
        log_ratio += log_jacobian - density.transform(proposal.position)[1]
        matters = jnp.isfinite(proposal.log_density)
        return decide(
            for_test, log_ratio, proposal, state, (y, jnp.where(matters, log_hastings, 0))
        )
