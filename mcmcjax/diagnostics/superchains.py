"""Groups of chains that shared a start, which nested R-hat compares."""

from typing import Any, Self

import numpy as np

from mcmcjax.core.arrays import Array
from mcmcjax.core.module import Module


class Superchains(Module):
    """A label below `count` for each chain."""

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
