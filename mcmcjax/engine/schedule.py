"""How the warm-up is cut into windows: until it is tuned, or within a number of transitions."""

from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Phase
from mcmcjax.core.arrays import Array, Scalar, like, namespace

_LONGEST_BURN_IN = 3000  # in units of the kernel's memory
_MOST_TUNING_WINDOWS = 5
# Of a given number of transitions, burn-in takes the first share, or up to the second if it must.
_BURN_IN_SHARES = 0.35, 0.6
# Of the rest, these shares are the windows of tuning, and what is left settles the step size.
_TUNING_SHARES = np.array([0.12, 0.22, 0.43], np.float32)
_SHORTEST_WINDOW = 4  # a shorter one would spoil the preconditioner


class Schedule(NamedTuple):
    """Where a warm-up stands. Each field is one integer."""

    total: Array  # transitions in all, or zero for as many as it takes
    thoroughness: Array  # how many times the usual length the windows of tuning are
    phase: Array
    length: Array  # of the current window
    done: Array  # in the current window
    elapsed: Array  # before the current window
    burn_in: Array  # the transitions that burn-in took
    tuned: Array  # windows of tuning so far

    @classmethod
    def of(cls, total: int | None, thoroughness: int = 1) -> Self:
        """A schedule before its first window."""
        return cls(*(np.array(v, np.int32) for v in (total or 0, thoroughness, 0, 0, 0, 0, 0, 0)))

    @property
    def is_burning_in(self) -> Array:
        return self.phase == int(Phase.BURN_IN)

    @property
    def is_running_out(self) -> Array:
        """Whether a burn-in of bounded length has no more time to wait for a chain."""
        return (self.total > 0) & (self.elapsed + self.length >= _BURN_IN_SHARES[0] * self.total)

    def following(
        self, adapter: Adapter, has_levelled_off: Any, memory: Scalar, chains: int
    ) -> Self:
        """The schedule at the start of the next window."""
        xp = namespace(self, adapter)
        elapsed = self.elapsed + self.length
        ended = self._replace(
            done=0 * self.done,
            elapsed=elapsed,
            burn_in=xp.where(self.is_burning_in, elapsed, self.burn_in),
            tuned=self.tuned + (self.phase == int(Phase.TUNE)),
        )
        # The longer the next window would be, the more it must have to gain.
        is_settled = adapter.settled(2.0 ** xp.maximum(ended.tuned - 2, 0))
        is_burnt_in = has_levelled_off & is_settled
        phase, length = (
            xp.where(self.total > 0, bounded, open_ended)
            for bounded, open_ended in zip(
                ended._within_total(is_burnt_in, memory),
                ended._until_tuned(is_burnt_in, is_settled, adapter.is_ideal(), memory, chains),
                strict=True,
            )
        )
        return like(ended._replace(phase=phase, length=xp.ceil(length)), self)

    def _until_tuned(
        self, is_burnt_in: Any, is_settled: Any, is_ideal: Any, memory: Scalar, chains: int
    ) -> tuple[Array, Array]:
        xp = namespace(self, is_burnt_in)
        is_over = (self.phase == int(Phase.SETTLE)) | ((self.tuned > 0) & is_settled & is_ideal)
        burns_in = self.is_burning_in & ~is_burnt_in & (self.elapsed < _LONGEST_BURN_IN * memory)
        most = _MOST_TUNING_WINDOWS - xp.log2(self.thoroughness)
        tunes = self.tuned < xp.where(is_settled, 2, most)
        # Few chains need longer windows to see as many independent points.
        unit = self.thoroughness * memory * max(16, 256 / chains)
        return _first_that_holds(
            (is_over, Phase.SAMPLE, 0),
            (burns_in, Phase.BURN_IN, self._burn_in_length(memory)),
            (tunes, Phase.TUNE, unit * 2.0**self.tuned),
            (True, Phase.SETTLE, xp.maximum(unit / 2, max(20, 600 / chains))),
        )

    def _within_total(self, is_burnt_in: Any, memory: Scalar) -> tuple[Array, Array]:
        xp, left = namespace(self, is_burnt_in), self.total - self.elapsed
        room = xp.round(self.total * xp.where(is_burnt_in, *_BURN_IN_SHARES)) - self.elapsed
        usual = xp.ceil(self._burn_in_length(xp.minimum(memory, self.total / 100 + 1)))
        windows = xp.floor((self.total - self.burn_in) * xp.asarray(_TUNING_SHARES))
        index = self.tuned + (windows < _SHORTEST_WINDOW).sum()
        burns_in = self.is_burning_in & (room >= _SHORTEST_WINDOW)
        return _first_that_holds(
            (left == 0, Phase.SAMPLE, 0),
            (burns_in, Phase.BURN_IN, xp.where(2 * usual <= room, usual, room)),
            (index < len(windows), Phase.TUNE, windows[xp.minimum(index, len(windows) - 1)]),
            (True, Phase.SETTLE, left),
        )

    def _burn_in_length(self, memory: Scalar) -> Array:
        """Short windows refit often, and growing ones notice a slow drift."""
        return namespace(self).maximum(4 * memory, self.elapsed / 5)


def _first_that_holds(*cases: tuple[Any, Phase, Scalar]) -> tuple[Array, Array]:
    xp = namespace(cases)
    index = xp.stack([xp.asarray(holds) for holds, _, _ in cases]).argmax()
    phases = xp.asarray([int(phase) for _, phase, _ in cases])
    return phases[index], xp.stack([xp.asarray(1.0 * length) for *_, length in cases])[index]
