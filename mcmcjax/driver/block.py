"""One block of transitions: the single program behind every stage of a run."""

from typing import Any, NamedTuple

import jax
import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import count_chains
from mcmcjax.core.arrays import Array, PyTree, like
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Info, Kernel, State
from mcmcjax.core.noise import Noise
from mcmcjax.driver.compiling import compiled
from mcmcjax.driver.spread import AXIS, Spread
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.target import TracedTarget


class Carry(NamedTuple):
    """All that changes from one transition to the next."""

    kernel: Any
    adapter: Adapter
    states: Any
    clock: Array


class Setting(NamedTuple):
    """All that stays the same."""

    seed: Array
    target: TracedTarget
    spread: Spread = Spread()
    first_chain: Any = None  # where the chains are a slice of a larger run


@per_model
def initial_states(kernel: Kernel, target: TracedTarget, positions: PyTree, spread: Spread) -> Any:
    """The state of each chain at its position."""

    def start(kernel: Kernel, target: TracedTarget, positions: PyTree) -> Any:
        return spread.map(
            lambda shared, u: shared[0].init(shared[1], u), (kernel, target), positions
        )

    return spread.constrain(target.run_kernel(start, kernel, target, positions))


@per_model
def transition(setting: Setting, carry: Carry, normals: Any = None) -> tuple[Carry, Any]:
    """Move every chain once, and let the adapter learn from it. `normals` may be drawn already."""
    return setting.target.run_kernel(_transition, setting, carry, normals)


def _transition(setting: Setting, carry: Carry, normals: Any) -> tuple[Carry, Any]:
    seed, target, spread, first_chain = setting
    kernel, adapter, states, clock = carry
    shared = seed, clock, target, kernel.share(Noise(seed, clock).shared_uniform())

    def move(shared: Any, chain: Array, drawn: Any, own: PyTree, state: Any) -> tuple[Any, Any]:
        seed, clock, target, kernel = shared
        noise = Noise(seed, clock, chain, drawn)
        return adapter.personalise(kernel, own).advance(noise, target, state)

    chains = jax.lax.iota(np.uint32, count_chains(states))
    chains = chains if first_chain is None else chains + first_chain
    moved, infos = spread.map(move, shared, chains, normals, adapter.per_chain(), states)
    check_same_state(kernel, states, moved, infos)
    # Over several devices, the adapter's sums become collectives.
    adapter, kernel = adapter.update(kernel, infos)
    return like(Carry(kernel, adapter, moved, clock + np.uint32(1)), carry), infos


def empty_rows(
    setting: Setting, carry: Carry, capacity: int, zeros: Any, normals: Any, lean: bool
) -> tuple[Any, Any]:
    """Room for the states and infos of `capacity` transitions, made with the function `zeros`."""
    moved, infos = transition.eval_shape(setting, carry, normals)
    row = _row(moved.states, infos, lean)
    return jax.tree.map(lambda v: zeros((capacity, *v.shape), v.dtype), row)


@compiled("lean")
def block(
    setting: Setting,
    carry: Carry,
    rows: tuple[Any, Any],
    steps: Array,
    stride: Array | None = None,
    normals: Array | None = None,
    lean: bool = False,
) -> tuple[Carry, tuple[Any, Any]]:
    """Run `steps` transitions, and write each, or the last of each `stride`, into `rows`.

    The count is traced, so one program serves windows of any length.
    """

    def body(step: Array, loop: tuple[Carry, Any]) -> tuple[Carry, Any]:
        drawn = None if normals is None else jax.lax.dynamic_index_in_dim(normals, step, 0, False)
        carry, infos = transition(setting, loop[0], drawn)
        row = step if stride is None else step // stride
        return carry, jax.tree.map(
            lambda column, value: jax.lax.dynamic_update_index_in_dim(column, value, row, 0),
            setting.spread.constrain(loop[1], None, AXIS),
            _row(carry.states, infos, lean),
        )

    return setting.spread.constrain(jax.lax.fori_loop(np.uint32(0), steps, body, (carry, rows)))


def _row(states: Any, infos: Any, lean: bool) -> tuple[Any, Any]:
    """What is written down. A lean row leaves out all that only an adapter would read."""
    if not lean:
        return states, infos
    if isinstance(states, Point):
        states = states.replace(gradient=None)
    elif hasattr(states, "log_density"):
        states = State(states.position, states.log_density)
    infos = jax.tree.map(_lean_info, infos, is_leaf=lambda node: isinstance(node, Info))
    return states, infos


def _lean_info(info: Any) -> Any:
    if not isinstance(info, Info):
        return info
    blocks = info.blocks and {name: _lean_info(own) for name, own in info.blocks.items()}
    return info._replace(displacement=None, momentum=None, rungs=None, blocks=blocks)


def check_same_state(kernel: Kernel, before: Any, after: Any, infos: Any) -> None:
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
