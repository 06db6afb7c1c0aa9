"""The kernel protocol, and the accept-or-reject step that every Metropolis kernel ends with."""

import enum
import inspect
import reprlib
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, namespace, select
from mcmcjax.core.data import is_number_list
from mcmcjax.core.module import Module
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import Density, LogDensity


class Fault(enum.IntEnum):
    """What was wrong with a proposal, beyond losing a fair accept test."""

    NONE = 0
    BOUNDARY = 1
    NAN_DENSITY = 2
    NAN_GRADIENT = 3
    ENERGY_ERROR = 4
    INFINITE_DENSITY = 5
    NAN_PROPOSAL = 6


class State(NamedTuple):
    """The least that a chain must remember. Any pytree with a `position` can be a state."""

    position: PyTree
    log_density: Array


def is_divergent(info: Any) -> Array:
    return info.fault == int(Fault.ENERGY_ERROR)


class Info(NamedTuple):
    """What one transition reports. Any pytree with an `acceptance_rate` can take its place."""

    acceptance_rate: Array
    accepted: Any = None
    fault: Any = None
    n_steps: Array | None = None  # density or gradient evaluations, where that is not one
    displacement: Array | None = None  # from the chain to its proposal

    @property
    def diverging(self) -> Array:
        return is_divergent(self)


class Kernel(Module):
    """A Markov transition for one chain, which leaves the target invariant.

    A subclass declares its settings as fields and writes `step`. A `step_size` field is tuned
    in the warm-up, towards `target_acceptance` and within `step_size_bounds` if the kernel has
    those too. It is left alone if the kernel never rejects.
    """

    couples_chains: ClassVar[bool] = False
    # Such a kernel multiplies the target by a random factor, which only its states know.
    estimates_density: ClassVar[bool] = False

    def init(self, target: LogDensity, position: PyTree) -> Any:
        """The state of a chain that stands at `position`."""
        position = jax.tree.map(jnp.asarray, position, is_leaf=is_number_list)
        return State(position, 1.0 * jnp.asarray(target(position)))

    def step(self, key: Array, target: LogDensity, state: Any) -> tuple[Any, Any]:
        """The next state, and an `Info`."""
        raise NotImplementedError(f"{type(self).__name__} must define step(key, target, state).")

    def resume(self, target: LogDensity, position: PyTree, state: Any) -> Any:
        """The state at `position` under a new target, for a chain that was in `state`.

        `Gibbs` and `Tempering` call this before each step, so that nothing cached goes stale. A
        kernel whose state holds a random variable of its own, such as a direction, carries it over.
        """
        if self._init_takes_key:
            raise TypeError(
                f"{type(self).__name__}.init takes a key, so it must define `resume` too."
            )
        return self.init(target, position)

    def share(self, uniform: Array) -> Self:
        """The kernel for one transition, with the random choices that all chains have in common.

        The engine calls this once a transition, outside `vmap`, so that chains stay in lockstep.
        """
        return self

    def step_with_noise(self, noise: Noise, target: LogDensity, state: Any) -> tuple[Any, Any]:
        """`step`, as the engine calls it. A kernel that needs no key can save making one."""
        return self.step(noise.key(), target, state)

    def init_with_noise(self, noise: Noise, target: LogDensity, position: PyTree) -> Any:
        """`init`, with a `key=` if it takes one."""
        return self.init(target, position, **({"key": noise.key()} if self._init_takes_key else {}))

    @property
    def _init_takes_key(self) -> bool:
        return "key" in inspect.signature(self.init).parameters

    def normals_per_step(self, states: Any) -> int | None:
        """If a step uses only `noise.normals`, their count, to draw them in advance."""
        return None

    def static_evaluations(self) -> int | None:
        """The evaluations in a transition, if their count is known when it is compiled."""
        return None

    def with_static_loops(self, static: bool = True) -> Self:
        """The kernel for an accelerator, where a loop of unknown length waits for the host."""
        return self

    def memory(self, dimension: int) -> float:
        """Roughly how many tuned transitions a chain takes to forget where it was.

        The warm-up sizes its windows by this. The default suits a few coordinates of a random walk.
        """
        return min(3.0 * dimension, 30.0)

    def evaluations_at_once(self, target: Density, position: PyTree) -> int:
        """At how many points one chain evaluates the target at once. It sizes groups of chains."""
        return 1


class Population(Kernel):
    """A transition of all chains at once, in which each may use the others.

    `init` is still of one chain. `step` takes and returns states with a leading axis of chains.
    """

    couples_chains = True


class Wrapper(Kernel):
    """A kernel that runs another `kernel` in some other space."""

    kernel: Any

    def memory(self, dimension: int) -> float:
        return self.kernel.memory(dimension)

    def share(self, uniform: Array) -> Self:
        return self.replace(kernel=self.kernel.share(uniform))

    def with_static_loops(self, static: bool = True) -> Self:
        return self.replace(kernel=self.kernel.with_static_loops(static))


def check_kernel(kernel: Any) -> None:
    """Refuse anything but an instance of `Kernel`."""
    if isinstance(kernel, type) and issubclass(kernel, Kernel):
        raise TypeError(f"kernel must be an instance: write {kernel.__name__}().")
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"kernel must be an mj.Kernel, such as mj.HMC(), got {reprlib.repr(kernel)}."
        )


def check_exact_density(user: str, kernel: Kernel | None) -> None:
    """Refuse a kernel that estimates a factor of the density, which `user` would leave out."""
    if kernel is not None and kernel.estimates_density:
        raise TypeError(
            f"{user} needs the whole density, and {type(kernel).__name__} only estimates a factor "
            "of it. Use that kernel on its own, in mj.sample or mj.run."
        )


def accept(key: Array, log_ratio: Array, proposal: Any, current: Any) -> tuple[Any, Info]:
    """Move to the state `proposal` with probability min(1, exp(log_ratio)), else stay.

    A NaN ratio, or a proposal whose `log_density` is not finite, is rejected.
    """
    return metropolis(-jax.random.exponential(key), log_ratio, proposal, current)


def metropolis(
    log_uniform: Array, log_ratio: Array, proposal: Any, current: Any
) -> tuple[Any, Info]:
    """`accept`, given its random number."""
    fault = fault_of(proposal)
    log_ratio = jnp.where((fault != int(Fault.NONE)) | jnp.isnan(log_ratio), -jnp.inf, log_ratio)
    accepted = log_uniform < log_ratio
    info = Info(jnp.exp(jnp.minimum(log_ratio, 0.0)), accepted, fault)
    return select(accepted, proposal, current), info


def fault_of(state: Any) -> Array:
    """The `Fault` of a state, or of each in a batch, by its density and gradient if it has them."""
    log_density = getattr(state, "log_density", np.zeros(()))
    gradients = jax.tree.leaves(getattr(state, "gradient", None))
    xp, fault = namespace(state), np.int8(Fault.NONE)
    for gradient in gradients:
        # XLA sums floats several times faster than it reduces booleans. The factor bars overflow.
        total = (gradient * 2.0**-40).sum(tuple(range(log_density.ndim, gradient.ndim)))
        fault = xp.where(xp.isfinite(total), fault, np.int8(Fault.NAN_GRADIENT))
    fault = xp.where(log_density == -np.inf, np.int8(Fault.BOUNDARY), fault)
    fault = xp.where(log_density == np.inf, np.int8(Fault.INFINITE_DENSITY), fault)
    return xp.where(xp.isnan(log_density), np.int8(Fault.NAN_DENSITY), fault)


def left_support(fault: Array) -> Array:
    """Whether a proposal fell where the density is zero or undefined."""
    return (fault == int(Fault.BOUNDARY)) | (fault == int(Fault.NAN_DENSITY))


def evaluations(info: Any) -> Any:
    """How many densities or gradients a transition took."""
    n_steps = getattr(info, "n_steps", None)
    return 1 if n_steps is None else n_steps


def statistics(state: Any, info: Any) -> dict[str, Any]:
    """The scalars of a transition, or of a batch of them, under ArviZ's names."""
    fields = info._asdict() if hasattr(info, "_asdict") else vars(info)
    shape = info.acceptance_rate.shape
    stats = {name: v for name, v in fields.items() if getattr(v, "shape", None) == shape}
    if hasattr(state, "log_density"):
        stats["lp"] = state.log_density
    if "fault" in stats:
        stats["diverging"] = is_divergent(info)
    for name, block in (fields.get("blocks") or {}).items():
        stats[f"acceptance_rate.{name}"] = block.acceptance_rate
    return stats
