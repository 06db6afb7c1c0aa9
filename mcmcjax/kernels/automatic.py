"""The kernel for a position, when the user names none."""

from mcmcjax.core.arrays import PyTree, is_continuous, rebuild
from mcmcjax.core.constraint import Integer
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import named_leaves
from mcmcjax.core.target import Density
from mcmcjax.kernels.enumerate import Enumerate
from mcmcjax.kernels.gibbs import Gibbs

AUTOMATIC_ACCEPTANCE = 0.8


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
