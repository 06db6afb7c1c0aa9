"""The problem that the Metropolis method was invented for: the pressure of 224 hard disks.

`kernel.py` shows how to write a kernel, and `replicas.py` how to drive one.
"""

from mcmcjax.examples.hard_disks.box import diameter_at, lattice, target
from mcmcjax.examples.hard_disks.kernel import Sweep
from mcmcjax.examples.hard_disks.observables import Observables, measure
from mcmcjax.examples.hard_disks.protocols import EquationOfState, equation_of_state, short_protocol
from mcmcjax.examples.hard_disks.replicas import Replicas

__all__ = [
    "EquationOfState",
    "Observables",
    "Replicas",
    "Sweep",
    "diameter_at",
    "equation_of_state",
    "lattice",
    "measure",
    "short_protocol",
    "target",
]
