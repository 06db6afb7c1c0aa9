"""The options of `sample`, checked before any work starts."""

import dataclasses
import numbers
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from mcmcjax.core import precision
from mcmcjax.core.arguments import check_between, whole_number
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.noise import seed_of

CPU_CHAINS, ACCELERATOR_CHAINS = 16, 2048


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a run was asked for."""

    ess: float
    draws: int | None
    warmup: int | None
    max_evaluations: int | None
    seed: Any
    thin: int
    observe: Callable[[PyTree], PyTree] | None
    progress: bool | None

    def __post_init__(self) -> None:
        if self.ess is None and self.draws is None:
            raise ValueError("Give a number for ess or for draws.")
        check_between("ess", self.ess, 0, np.inf)
        for name, minimum in ("draws", 1), ("warmup", 0), ("max_evaluations", 1), ("thin", 1):
            if getattr(self, name) is not None or name == "thin":
                object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum))
        if not (self.observe is None or callable(self.observe)):
            raise TypeError(f"observe must be a function of the parameters, got {self.observe!r}.")
        if self.progress not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, got {self.progress!r}.")
        object.__setattr__(self, "seed", _checked_seed(self.seed))

    def generator(self) -> np.random.Generator:
        """The source of all of a run's randomness."""
        is_int = isinstance(self.seed, int)
        return np.random.default_rng(self.seed if is_int else np.asarray(seed_of(self.seed)))


def default_chains(dimension: int) -> int:
    """Tens on a CPU; thousands on an accelerator, or fewer if the position is very large."""
    if precision.platform() == "cpu":
        return CPU_CHAINS
    return int(np.clip(2**22 >> dimension.bit_length(), CPU_CHAINS, ACCELERATOR_CHAINS))


def default_budget(chains: int, model_size: int) -> int:
    """The default `max_evaluations`: fewer for a model with more parameters and data."""
    return max(100_000 * chains, 10**11 // (200 + model_size))


def _checked_seed(seed: Any) -> Any:
    if seed is None:
        return secrets.randbits(63)
    if isinstance(seed, numbers.Real):
        return whole_number("seed", seed, minimum=0)
    try:
        seed_of(seed)
    except (TypeError, ValueError) as error:
        raise TypeError(f"seed must be an int or one JAX key, got {seed!r}.") from error
    return seed
