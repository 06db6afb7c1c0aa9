"""What each block of transitions shows, reduced where it was computed to a few numbers."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.core.arrays import (
    Array,
    PyTree,
    accumulate,
    as_columns,
    is_continuous,
    namespace,
    rebuild,
    take,
    when,
)
from mcmcjax.core.euclidean import inner_states
from mcmcjax.core.kernel import Fault, left_support
from mcmcjax.core.layout import Layout
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.swaps import SwapTotals

_EXAMPLES = 64
LONG_STREAK = 12  # rejections in a row


class Block(NamedTuple):
    """Rows, of which the first `steps` hold consecutive transitions."""

    rows: Rows
    steps: Any

    @property
    def filled(self) -> Array:
        """A mask with axes (row, 1)."""
        return namespace(self).arange(len(self.rows.infos.acceptance_rate))[:, None] < self.steps

    def inner(self) -> Self:
        """The block in the space where the kernel moves."""
        return self._replace(rows=self.rows._replace(states=inner_states(self.rows.states)))

    def faults(self) -> Array:
        """The `Fault` of each transition of each chain."""
        infos = self.rows.infos
        fault = getattr(infos, "fault", None)
        return self.filled * (
            np.zeros(infos.acceptance_rate.shape[1], np.int8) if fault is None else fault
        )

    def examples(self, is_wanted: Array) -> Rows:
        """Evenly picked transitions with one of some faults. Those past their count are filler."""
        xp, has_fault = namespace(self), is_wanted[self.faults()]
        picks = xp.arange(_EXAMPLES) * xp.maximum(has_fault.sum() // _EXAMPLES, 1)
        index = xp.searchsorted(has_fault.ravel().cumsum(), picks, side="right") % has_fault.size
        return take(self.rows, divmod(index, has_fault.shape[1]))

    def positions(self) -> PyTree:
        """Where the chains were, with the first row in place of each empty one."""
        position = self.rows.states.position
        if namespace(self) is np:
            return position
        return jax.tree.map(
            lambda u: jax.numpy.where(as_columns(self.filled, u), u, u[:1]), position
        )


class Tally(NamedTuple):
    """Totals over transitions, whether they were kept or thinned away."""

    steps: Any = 0
    evaluations: Any = 0  # of one chain, counting the wait for the slowest
    acceptance: Any = 0.0  # of the average chain
    faults: Any = np.zeros(len(Fault), int)
    in_long_streaks: Any = 0

    @classmethod
    def of(cls, block: Block, in_long_streaks: Any = 0) -> Self:
        xp, infos, faults = namespace(block), block.rows.infos, block.faults()
        n_steps = getattr(infos, "n_steps", None)
        if xp is np:
            counts = np.bincount(faults[faults > 0], minlength=len(Fault))
        else:
            counts = (faults[..., None] == xp.arange(len(Fault), dtype=faults.dtype)).sum((0, 1))
        return cls(
            block.steps,
            block.steps if n_steps is None else (block.filled[:, 0] * n_steps.max(1)).sum(),
            xp.where(block.filled, infos.acceptance_rate, 0).sum() / infos.acceptance_rate.shape[1],
            counts,
            in_long_streaks,
        )

    def plus(self, other: Self) -> Self:
        """The sum on the host, in 64 bits."""
        pairs = zip(self, other, strict=True)
        return type(self)(
            *(a + (np.asarray(b) if np.ndim(b) else np.asarray(b).item()) for a, b in pairs)
        )


class Immobility(NamedTuple):
    """Masks of what never moved. A discrete coordinate need not, if another does."""

    chains: Array  # in some coordinate
    coordinates: Array  # in some chain
    is_common: Any  # whether a coordinate moved in no chain


class Evidence(NamedTuple):
    """Each chain's signs of trouble, over the whole sampling phase."""

    origin: PyTree
    moved: PyTree
    streaks: Array | None  # rejections in a row, if they are followed
    swaps: SwapTotals | None

    @classmethod
    def start(cls, chains: Chains, blank: Rows, follows_streaks: bool) -> Self:
        origin, swaps = chains.states.position, getattr(blank.infos, "swaps", None)
        return cls(
            origin,
            jax.tree.map(lambda u: namespace(u).zeros(u.shape, bool), origin),
            np.zeros(chains.size, np.int32) if follows_streaks else None,
            swaps and SwapTotals.none(swaps),
        )

    def add(self, block: Block) -> tuple[Self, Tally]:
        xp, infos, streaks, in_long_streaks = namespace(block), block.rows.infos, None, 0
        if self.streaks is not None:
            step = xp.arange(len(block.filled), dtype=np.int32)[:, None]
            ends = xp.where(infos.accepted | left_support(infos.fault), step, -1 - self.streaks)
            each = step - accumulate("maximum", ends, 0)
            streaks = each[block.steps - 1]
            in_long_streaks = (block.filled & (each >= LONG_STREAK)).sum()
        moved = jax.tree.map(_has_moved, self.moved, self.origin, block.positions())
        swaps = self.swaps and self.swaps.add(infos.swaps, block.filled)
        return type(self)(self.origin, moved, streaks, swaps), Tally.of(block, in_long_streaks)

    def immobility(self) -> Immobility:
        xp, moved = namespace(self), jax.tree.leaves(self.moved)
        is_still = ~xp.stack([leaf.any() for leaf in moved]).any()
        pairs = zip(moved, jax.tree.leaves(self.origin), strict=True)
        masks = rebuild(self.origin, (~m & (is_still | is_continuous(u)) for m, u in pairs))
        frozen = Layout.of(masks, batch_axes=1).ravel(masks)
        return Immobility(frozen.any(1), frozen.any(0), frozen.all(0).any())


def _has_moved(moved: Array, origin: Array, visited: Array) -> Array:
    moved = moved | (visited[-1] != origin)
    return when(~moved.all(), lambda: moved | (visited != origin).any(0), moved)
