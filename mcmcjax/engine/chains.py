"""All the chains of a run, and one transition of them."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.adaptation.adapter import Adapter, PerChain
from mcmcjax.core.arrays import Array, PyTree, count_chains, like, map_at_most
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import Noise
from mcmcjax.engine.sharding import Sharding
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.target import TracedTarget

_BEFORE_THE_FIRST = np.uint32(2**32 - 1)  # the transition whose random numbers `init` gets


class Chains(NamedTuple):
    """All that a transition reads and changes, but the target."""

    seed: Array
    kernel: Any
    states: Any
    sharding: Sharding = Sharding()
    adapter: Adapter = Adapter()
    clock: Any = np.uint32(0)
    first: Any = None  # the number of the first chain, where these are a slice of a run

    @property
    def size(self) -> int:
        return count_chains(self.states)

    @property
    def dimension(self) -> int:
        return Layout.of(self.states.position, batch_axes=1).size

    @property
    def numbers(self) -> Array:
        numbers = self.sharding.place(jax.lax.iota(np.uint32, self.size), 0)
        return numbers if self.first is None else numbers + self.first

    def placed(self) -> Self:
        """With each chain's values on its own device, and the rest on all."""
        if self.sharding.mesh is None:
            return self
        place = self.sharding.place
        rest = jax.tree.map(
            lambda node: place(node, -1 if is_per_chain(node) else None),
            self._replace(states=None),
            is_leaf=is_per_chain,
        )
        return rest._replace(states=place(self.states, 0))


def is_per_chain(node: Any) -> bool:
    return isinstance(node, PerChain)


@per_model
def initial_states(chains: Chains, target: TracedTarget, positions: PyTree) -> Any:
    """The state of each chain at its position."""

    def init(shared: Any, number: Array, position: PyTree) -> Any:
        kernel, seed, target = shared
        return kernel.init_with_noise(Noise(seed, _BEFORE_THE_FIRST, number), target, position)

    def init_all(shared: Any, positions: PyTree) -> Any:
        numbers = chains._replace(states=positions).numbers
        return chains.sharding.map(init, shared, numbers, positions)

    states = target.run_kernel(init_all, (chains.kernel, chains.seed, target), positions)
    return chains.sharding.place(states, 0)


def evaluator(chains: Chains, target: TracedTarget) -> jax.tree_util.Partial:
    """A pytree that maps a few positions to their states, within the chains' memory."""
    return jax.tree_util.Partial(_evaluate, chains, target)


def _evaluate(chains: Chains, target: TracedTarget, positions: PyTree) -> Any:
    def init_all(kernel: Kernel, target: TracedTarget, positions: PyTree) -> Any:
        devices = 1 if chains.sharding.mesh is None else chains.sharding.mesh.size
        most = max(chains.size // chains.sharding.groups // devices, 1)
        return map_at_most(
            most, lambda u: kernel.init_with_noise(Noise.of(None), target, u), positions
        )

    dtypes = jax.tree.map(lambda leaf: leaf[0], chains.states.position)
    return target.run_kernel(init_all, chains.kernel, target, like(positions, dtypes))


@per_model
def transition(chains: Chains, target: TracedTarget, drawn: Any) -> tuple[Chains, Any]:
    """Move every chain once, and let the adapter learn from it. Noise may be `drawn` already."""
    return target.run_kernel(_transition, chains, target, drawn)


def _transition(chains: Chains, target: TracedTarget, drawn: Any) -> tuple[Chains, Any]:
    adapter, common = chains.adapter, Noise(chains.seed, chains.clock)
    kernel = chains.kernel.share(common.shared_uniform())

    def step(shared: Any, number: Array, drawn: Any, own: PyTree, state: Any) -> tuple[Any, Any]:
        noise, target, kernel = shared
        noise = noise._replace(chain=number, drawn=drawn)
        return adapter.for_chain(kernel, own).step_with_noise(noise, target, state)

    if kernel.couples_chains:
        states, infos = kernel.step_with_noise(common, target, chains.states)
    else:
        each = chains.numbers, drawn, adapter.per_chain(), chains.states
        states, infos = chains.sharding.map(step, (common, target, kernel), *each)
    _check_step(kernel, chains.states, states, infos)
    # Over several devices, the adapter's sums become collectives.
    adapter, kernel = adapter.update(chains.kernel, infos)
    moved = chains._replace(kernel=kernel, adapter=adapter, states=states, clock=chains.clock + 1)
    return like(moved, chains), infos


def _check_step(kernel: Kernel, before: Any, after: Any, infos: Any) -> None:
    """Refuse a kernel whose `step` returns another kind of state than it was given."""

    def form(states: Any) -> Any:
        return jax.tree.map(lambda v: f"{v.dtype.kind}{list(v.shape[1:])}", states)

    old, new = form(before), form(after)
    if jax.tree.flatten(old) != jax.tree.flatten(new):
        raise TypeError(
            f"{type(kernel).__name__}.step must return a state like the one that it was given, in "
            f"shape and in kind of dtype. It turned {old} into {new}."
        )
    if np.ndim(getattr(infos, "acceptance_rate", 0)) != 1:
        raise TypeError(
            f"{type(kernel).__name__}.step must return the state and an info with one "
            "acceptance_rate, such as mj.Info(rate)."
        )
