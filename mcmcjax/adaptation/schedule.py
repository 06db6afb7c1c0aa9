"""How a warm-up of a given number of transitions is cut into windows."""

import math
from typing import NamedTuple

from mcmcjax.adaptation.window import Phase

MOST_POINTS, MOST_VALUES = 1 << 12, 1 << 24


class Stage(NamedTuple):
    phase: Phase
    steps: int


def burn_in_steps(elapsed: int, memory: float) -> int:
    """The next window of burn-in. Short ones refit often; growing ones notice a slow drift."""
    return math.ceil(max(4 * memory, elapsed / 5))


def fixed_schedule(steps: int, memory: float) -> list[Stage]:
    """35% burn-in, three growing windows of tuning, and 15% for the step size alone."""
    stages: list[Stage] = []
    elapsed, burn_in = 0, round(0.35 * steps)
    while elapsed < burn_in:
        length = burn_in_steps(elapsed, min(memory, steps / 100 + 1))
        length = length if elapsed + 2 * length <= burn_in else burn_in - elapsed
        stages.append(Stage(Phase.BURN_IN, length))
        elapsed += length
    stages += [Stage(Phase.TUNE, int(share * steps)) for share in (0.08, 0.14, 0.28)]
    # A window of a few transitions would spoil the preconditioner.
    stages = [stage for stage in stages if stage.steps >= 4]
    rest = steps - sum(stage.steps for stage in stages)
    return [*stages, Stage(Phase.SETTLE, rest)] if rest else stages


def window_rows(chains: int, values_per_row: int) -> int:
    """The most rows that a window keeps. A longer window is thinned."""
    return max(4, min(MOST_POINTS // chains, MOST_VALUES // values_per_row))
