"""Published values to compare with. Nothing that is measured depends on them."""

from typing import Any

import numpy as np

from mcmcjax.examples.hard_disks.box import LATTICE_PACKING
from mcmcjax.examples.hard_disks.inputs import CLOSE_PACKING

# Z − 1 by ν, from Table I of Metropolis et al., J. Chem. Phys. 21, 1087 (1953).
TABLE_1953 = {2: 49.17, 4: 13.95, 5: 6.43, 5.5: 4.41, 6: 2.929, 6.25: 2.186, 6.5: 1.486, 7: 0.6766}

# Z by η: the fit of Kolafa and Rottner, Mol. Phys. 104, 3435 (2006), corrected to 224 disks.
EQUILIBRIUM = {0.2: 1.5683, 0.3: 2.0598, 0.4: 2.8242, 0.5: 4.0989, 0.6: 6.4447, 0.65: 8.40}


def packing_fraction_at(nu: Any) -> Any:
    """η at the paper's ν, which sets the diameter to d₀ = d(1 − 2^(ν−8))."""
    return LATTICE_PACKING * (1 - 2.0 ** (np.asarray(nu) - 8)) ** 2


def free_volume(packing_fraction: Any) -> Any:
    """Z if each disk rattled in a cage of fixed neighbours."""
    return 1 / (1 - np.sqrt(np.asarray(packing_fraction) / CLOSE_PACKING))


def virial_series(packing_fraction: Any) -> Any:
    """Z from the four terms of the virial series that the paper had."""
    density = np.asarray(packing_fraction) / CLOSE_PACKING
    return np.polynomial.polynomial.polyval(density, [1, 1.813799, 2.57269, 3.179, 3.38])
