"""The options of `sample`, checked before any work starts."""

import contextlib
import dataclasses
import numbers
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from mcmcjax.core import precision
from mcmcjax.core.arguments import check_between, whole_number
from mcmcjax.core.machine import chosen_devices, count_cores
from mcmcjax.core.noise import seed_of

CPU_CHAINS, ACCELERATOR_CHAINS = 16, 2048
_WALKERS = 32
_COSTLY_FOOTPRINT, _VALUES_THAT_FILL_A_DEVICE = 1 << 15, 1 << 25
DEFAULT_ESS = 1000


class Length(NamedTuple):
    """How long to draw: until an ESS or for a number of draws, within a budget."""

    ess: float | None
    draws: int | None
    max_evaluations: int | None

    @classmethod
    def checked(cls, ess: Any, draws: Any, max_evaluations: Any) -> Self:
        if ess is None and draws is None:
            raise ValueError("Give a number for ess or for draws.")
        if draws is not None and ess not in (DEFAULT_ESS, None):
            raise ValueError("Give ess or draws, not both.")
        check_between("ess", ess, 0, np.inf)
        return cls(
            float(ess) if draws is None else None,
            _optional_count("draws", draws, minimum=1),
            _optional_count("max_evaluations", max_evaluations, minimum=1),
        )


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a run was asked for."""

    length: Length
    warmup: int | None
    seed: Any
    thin: int
    keep: str
    progress: bool | None
    devices: Any
    reparameterize: bool

    def __post_init__(self) -> None:
        if self.keep not in ("draws", "moments"):
            raise ValueError(f'keep must be "draws" or "moments", got {self.keep!r}.')
        if self.progress not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, got {self.progress!r}.")
        if self.reparameterize not in (True, False):
            raise TypeError(f"reparameterize must be True or False, got {self.reparameterize!r}.")
        vars(self).update(
            warmup=_optional_count("warmup", self.warmup, minimum=0),
            thin=whole_number("thin", self.thin, minimum=1),
            reparameterize=bool(self.reparameterize),
            devices=chosen_devices(self.devices),
            seed=checked_seed(self.seed),
        )

    @contextlib.contextmanager
    def scope(self, dtype: np.dtype | None = None) -> Iterator[None]:
        """Work on the chosen devices, and in some precision."""
        own = (device for device in self.devices if device.process_index == jax.process_index())
        with (
            jax.default_device(next(own, None)),
            contextlib.nullcontext() if dtype is None else precision.working_precision(dtype),
        ):
            yield

    def generator(self) -> np.random.Generator:
        """The source of all of a run's randomness."""
        return generator(self.seed)


def default_chains(footprint: int, devices: int, least: int = 1) -> int:
    """Tens on a CPU. On an accelerator, as many as keep it busy, and no more.

    Each chain must burn in and reach a good R-hat. That counts once a batch of gradients costs in
    proportion to its size, unless there are cores to spare. `footprint` is that of one chain.
    An ensemble gets twice the `least` that it needs.
    """
    if precision.platform() == "cpu":
        is_costly = footprint >= _COSTLY_FOOTPRINT and count_cores() <= CPU_CHAINS // 4
        chains = CPU_CHAINS // 2 if is_costly else CPU_CHAINS
    else:
        on_each = _VALUES_THAT_FILL_A_DEVICE >> footprint.bit_length()
        chains = min(max(on_each * devices, CPU_CHAINS), ACCELERATOR_CHAINS)
    chains = max(chains, 2 * least, _WALKERS * (least > 1))
    return chains + -chains % devices


def default_budget(chains: int, model_size: int) -> int:
    """The default `max_evaluations`: fewer for a model with more parameters and data."""
    return max(100_000 * chains, 10**11 // (200 + model_size))


def python_budget(chains: int, dimension: int) -> int:
    """The same for a Python function, which is far slower and often has no gradient."""
    return chains * max(100_000, 5000 * dimension)


def _optional_count(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def generator(seed: Any, *stream: int) -> np.random.Generator:
    """NumPy's generator for an int, a key or None. Each `stream` is independent of the others."""
    seed = checked_seed(seed)
    entropy = seed if isinstance(seed, int) else np.asarray(seed_of(seed))
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=stream))


def checked_seed(seed: Any) -> Any:
    """An int or a key as it is, and for None fresh entropy, the same in every process."""
    if seed is None:
        words = np.array([secrets.randbits(31), secrets.randbits(32)], np.uint32)
        if jax.process_count() > 1:
            words = multihost_utils.broadcast_one_to_all(words)
        return int(words[0]) << 32 | int(words[1])
    if isinstance(seed, numbers.Real):
        return whole_number("seed", seed, minimum=0)
    try:
        seed_of(seed)
    except (TypeError, ValueError) as error:
        raise TypeError(f"seed must be an int or one JAX key, got {seed!r}.") from error
    return seed
