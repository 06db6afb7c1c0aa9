"""Blocks of transitions: the only compiled loops that hold the model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mcmcjax.core.arrays import Array, PyTree, count_values, rebuild, select
from mcmcjax.core.euclidean import MappedPoint, Point
from mcmcjax.core.kernel import State
from mcmcjax.core.noise import Noise
from mcmcjax.engine.chains import Chains, transition
from mcmcjax.engine.compiling import compiled
from mcmcjax.tracing.jaxprs import equations
from mcmcjax.tracing.target import TracedTarget

# XLA fuses the work of evaluations that are written out in a row, which halves a GPU's launches.
_UNROLLED_EVALUATIONS, _MOST_UNROLLED_EQUATIONS = 16, 4000
_CACHED_VALUES_PER_CHAIN, _CACHED_VALUES, _FEW_CHAINS = 512, 1 << 19, 64


class Rows(NamedTuple):
    """States and infos, with axes (transition, chain, ...)."""

    states: Any
    infos: Any

    def proposals(self) -> Point | None:
        """The states with the positions that rejected transitions proposed, if those are known."""
        displacement = getattr(self.infos, "displacement", None)
        if displacement is None or type(self.states) is not Point:
            return None
        return self.states.replace(x=self.states.x + displacement)


def blank_rows(chains: Chains, target: TracedTarget, drawn: Any = None) -> Rows:
    """The rows of no transition, as NumPy arrays."""
    moved, infos = transition.eval_shape(chains, target, drawn)
    return jax.tree.map(lambda v: np.zeros((0, *v.shape), v.dtype), Rows(moved.states, infos))


def noise_form(chains: Chains, dtype: Any) -> Any:
    """The shapes of one transition's normals, if the kernel takes them in advance."""
    size = chains.kernel.normals_per_step(chains.states)
    return size and tuple(jax.ShapeDtypeStruct((chains.size, n), dtype) for n in (size, 2))


@compiled(donate_argnames="rows")
def tuning_block(
    chains: Chains, target: TracedTarget, rows: Rows, steps: Array, drawn: Any
) -> tuple[Chains, Rows]:
    """Write `steps` transitions into the first rows. The count is traced, so any window will do."""

    def body(step: Array, loop: tuple[Chains, Rows]) -> tuple[Chains, Rows]:
        noise = jax.tree.map(lambda v: lax.dynamic_index_in_dim(v, step, 0, False), drawn)
        chains, infos = transition(loop[0], target, noise)
        rows = jax.tree.map(
            lambda column, value: lax.dynamic_update_index_in_dim(column, value, step, 0),
            loop[1],
            Rows(chains.states, infos),
        )
        return chains.placed(), chains.sharding.place(rows, 1)

    chains, rows = lax.fori_loop(np.uint32(0), steps, body, (chains, rows))
    return chains.placed(), chains.sharding.place(rows, 1)


@compiled(static_argnames=("length", "fuses"))
def sampling_block(
    chains: Chains, target: TracedTarget, steps: Array | None, length: int, fuses: bool
) -> tuple[Chains, Rows]:
    """A scan of `length` transitions of a fixed kernel. Those after the first `steps` are undone.

    With `fuses`, it is laid out for few launches on an accelerator, and takes longer to compile.
    """
    if not fuses and length > 2 * (inner := cached_rows(chains)) and chains.size < _FEW_CHAINS:
        return _in_turn(chains, target, length if steps is None else steps, length, inner)
    clocks = chains.clock + jnp.arange(length, dtype=np.uint32)
    drawn, unroll = _draw_noise(chains, clocks), 1
    if fuses:
        size = sum(1 for _ in equations(target.density.code.jaxpr))
        most = int(np.clip(_MOST_UNROLLED_EQUATIONS // (size + 1), 1, _UNROLLED_EVALUATIONS))
        evaluations = chains.kernel.static_evaluations() or math.inf
        target = target.replace(unroll=most)
        unroll = max(int(most // evaluations), 1)
    unpackers: list[Callable[[Any], Rows]] = []

    def body(states: Any, given: tuple[Array, Any]) -> tuple[Any, Any]:
        clock, noise = given
        moved, infos = transition(chains._replace(states=states, clock=clock), target, noise)
        row = lean(Rows(moved.states, infos), batch_axes=1)
        if fuses:
            row, unpack = _packed(row)
            unpackers.append(unpack)
        kept = (
            moved.states
            if steps is None
            else select(clock - chains.clock < steps, moved.states, states)
        )
        return chains.sharding.place((kept, row), 0)

    states, rows = lax.scan(body, chains.states, (clocks, drawn), unroll=unroll)
    clock = chains.clock + (np.uint32(length) if steps is None else steps)
    rows = unpackers[-1](rows) if fuses else rows
    return chains._replace(states=states, clock=clock).placed(), chains.sharding.place(rows, 1)


def cached_rows(chains: Chains) -> int:
    """How many rows a CPU writes quickly. A scan into larger arrays takes several times as long."""
    values = max(count_values(chains.states.position), 1)
    return max(min(_CACHED_VALUES, _CACHED_VALUES_PER_CHAIN * chains.size) // values, 1)


def _in_turn(
    chains: Chains, target: TracedTarget, steps: Any, length: int, inner: int
) -> tuple[Chains, Rows]:
    """A long block as a scan of short ones. It may have a few more rows than `length`."""

    def one(chains: Chains, done: Array) -> tuple[Chains, Rows]:
        own = jnp.minimum(steps - jnp.minimum(done, steps), inner).astype(np.uint32)
        return sampling_block(chains, target, own, length=inner, fuses=False)

    chains, rows = lax.scan(one, chains, np.arange(0, length, inner, dtype=np.uint32))
    return chains, jax.tree.map(lambda v: v.reshape(len(v) * inner, *v.shape[2:]), rows)


def block_length(draws: int, thin: int, most: int) -> int:
    """A length of at most `most` that cuts a run evenly, into whole draws if one fits."""
    total, unit = (draws, thin) if thin <= most else (thin, 1)
    fewest = math.ceil(total / (most // unit))
    exact = (count for count in range(fewest, fewest + fewest // 2 + 1) if total % count == 0)
    return math.ceil(total / next(exact, fewest)) * unit


def lean(rows: Rows, batch_axes: int = 2) -> Rows:
    """The rows without what only an adapter reads."""
    states = rows.states
    if isinstance(states, MappedPoint):
        states = states.replace(inner=lean(Rows(states.inner, None)).states)
    elif isinstance(states, Point):
        states = states.replace(gradient=None)
    elif hasattr(states, "log_density"):
        states = State(states.position, states.log_density)
    return Rows(states, _scalars_of(rows.infos, batch_axes))


def _scalars_of(info: Any, batch_axes: int) -> Any:
    if not hasattr(info, "_replace"):
        return info
    fields = info._asdict()
    dropped: dict[str, Any] = {
        name: None
        for name, value in fields.items()
        if name == "rungs" or getattr(value, "ndim", 0) > batch_axes
    }
    if blocks := fields.get("blocks"):
        dropped["blocks"] = {name: _scalars_of(own, batch_axes) for name, own in blocks.items()}
    return info._replace(**dropped)


def _draw_noise(chains: Chains, clocks: Array) -> Any:
    """The normals of a whole block in one launch, if the kernel takes them in advance."""
    if (size := chains.kernel.normals_per_step(chains.states)) is None:
        return None

    def of_transition(clock: Array) -> Any:
        return jax.vmap(lambda number: Noise(chains.seed, clock, number).draw(size))(chains.numbers)

    return chains.sharding.place(jax.vmap(of_transition)(clocks), 1)


def _packed(row: Rows) -> tuple[PyTree, Callable[[PyTree], Rows]]:
    """One transition in a single array, which one launch writes, and the way back for a block."""
    leaves = jax.tree.leaves(row)
    dtype, count = row.infos.acceptance_rate.dtype, len(row.infos.acceptance_rate)
    fits = [v.dtype == dtype or (v.dtype.itemsize == 1 < dtype.itemsize) for v in leaves]
    columns = [
        v.astype(dtype).reshape(count, count_values(v) // count)
        for v, is_packed in zip(leaves, fits, strict=True)
        if is_packed
    ]
    ends = np.cumsum([column.shape[1] for column in columns])[:-1]

    def unpack(block: PyTree) -> Rows:
        pieces, others = iter(jnp.split(block[0], ends, axis=-1)), iter(block[1])
        return rebuild(
            row,
            (
                next(pieces).reshape(len(block[0]), *v.shape).astype(v.dtype)
                if is_packed
                else next(others)
                for v, is_packed in zip(leaves, fits, strict=True)
            ),
        )

    others = [v for v, is_packed in zip(leaves, fits, strict=True) if not is_packed]
    return (jnp.concatenate(columns, axis=1), others), unpack
