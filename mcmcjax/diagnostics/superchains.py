"""Groups of chains that shared a start, which nested R-hat compares."""

from typing import Any, Self

import numpy as np

from mcmcjax.core.arrays import Array
from mcmcjax.core.module import Module


class Superchains(Module):
    """A label below `count` for each chain. A single group stands for chains that are coupled."""

    labels: Array
    count: int

    @classmethod
    def of(cls, superchains: Any, chains: int) -> Self:
        """Given any labels, or a number of equal, consecutive groups."""
        if np.ndim(superchains) == 0:
            superchains = np.arange(chains) * superchains // chains
        if np.shape(superchains) != (chains,):
            raise ValueError(
                f"superchains must be a count, or a label for each of {chains} chains."
            )
        distinct, labels = np.unique(superchains, return_inverse=True)
        if len(distinct) < 2:
            raise ValueError("Nested R-hat needs at least two superchains.")
        return cls(labels.astype(np.int32), len(distinct))

    @classmethod
    def coupled(cls, chains: int) -> Self:
        return cls(np.zeros(chains, np.int32), 1)


def independent(superchains: Superchains | None) -> Superchains | None:
    """The superchains, if there are several to compare."""
    return superchains if superchains is not None and superchains.count > 1 else None


def are_coupled(labels: Any) -> bool:
    """Whether some labels put all chains in one group."""
    return np.ndim(labels) == 1 and len(np.unique(labels)) == 1
