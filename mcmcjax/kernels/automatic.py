"""The kernel for a position, when the user names none."""

from typing import Any

import jax

from mcmcjax.adaptation.covariance import DENSE_LIMIT
from mcmcjax.core.arrays import PyTree, count_values, is_continuous, rebuild
from mcmcjax.core.constraint import Integer
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import named_leaves
from mcmcjax.core.target import Density
from mcmcjax.kernels.enumerate import Enumerate
from mcmcjax.kernels.fitted_metropolis import FittedMetropolis
from mcmcjax.kernels.gibbs import Gibbs
from mcmcjax.kernels.halving import HalvingHMC
from mcmcjax.kernels.harmonic import HarmonicHMC
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.nuts import NUTS
from mcmcjax.kernels.random_walk import RandomWalk

AUTOMATIC_ACCEPTANCE, CAUTIOUS_ACCEPTANCE = 0.8, 0.95


def declared(target: Density, position: PyTree) -> PyTree:
    """The position with its integers as floats, unless they are declared integer."""
    return rebuild(
        position,
        (
            leaf if leaf.dtype == bool or isinstance(constraint, Integer) else 1.0 * leaf
            for _, constraint, leaf in target.parameters(position)
        ),
    )


def kernel_for(position: PyTree, continuous: Kernel) -> Kernel:
    """The given kernel for the real parameters, and enumeration for each discrete one."""
    leaves = {name: leaf for name, leaf in named_leaves(position).items() if leaf.size}
    real = tuple(name for name, leaf in leaves.items() if is_continuous(leaf))
    if len(real) == len(leaves):
        return continuous
    discrete = {name: Enumerate() for name in leaves if name not in real}
    return Gibbs({**discrete, real: continuous} if real else discrete)


def automatic_kernel(position: PyTree, halving: bool = False) -> Kernel:
    """The automatic sampler's first kernel, or with `halving` the one for sharp curvature."""
    if halving:
        return kernel_for(position, HalvingHMC(target_acceptance=AUTOMATIC_ACCEPTANCE))
    if all(map(is_continuous, jax.tree.leaves(position))):
        return HarmonicHMC()
    return kernel_for(position, HMC(target_acceptance=AUTOMATIC_ACCEPTANCE))


def kernel_without_gradients(position: PyTree) -> Kernel:
    """The automatic sampler for a density that has none."""
    is_real = all(map(is_continuous, jax.tree.leaves(position)))
    if is_real and count_values(position) <= DENSE_LIMIT:
        return FittedMetropolis()
    return kernel_for(position, RandomWalk())


def trajectory_kernels(kernel: Kernel) -> list[HMC | NUTS]:
    """The parts of a kernel that can diverge."""
    return list(filter(_has_trajectories, jax.tree.leaves(kernel, _has_trajectories)))


def cautious(kernel: Kernel) -> Kernel:
    """A tuned kernel whose trajectories aim at a high acceptance. It needs no new program."""

    def raised(node: Any) -> Any:
        if not _has_trajectories(node):
            return node
        return node.replace(target_acceptance=0 * node.target_acceptance + CAUTIOUS_ACCEPTANCE)

    return jax.tree.map(raised, kernel, is_leaf=_has_trajectories)


def _has_trajectories(node: Any) -> bool:
    return isinstance(node, HMC | NUTS)
