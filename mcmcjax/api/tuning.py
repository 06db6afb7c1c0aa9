"""The course of the warm-up, as a fit reports it."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.core.arrays import namespace
from mcmcjax.core.kernel import Wrapper
from mcmcjax.engine.run import Run


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The course of the warm-up, with one entry for each window, pooled over chains.

    `events` says, in words, where chains were moved, what map was learned, and where the kernel
    was changed.
    """

    phase: np.ndarray
    transitions: np.ndarray
    step_size: np.ndarray
    trajectory_length: np.ndarray
    acceptance_rate: np.ndarray
    events: tuple[str, ...]

    @classmethod
    def of(cls, windows: tuple[tuple[Any, ...], ...], events: tuple[str, ...]) -> Self:
        phase, steps, step_size, length, rate = map(
            np.array, zip(*windows, strict=True) if windows else [()] * 5
        )
        return cls(phase, steps, step_size, length, rate, events)


class Reading(NamedTuple):
    """The few scalars by which the host follows a warm-up."""

    schedule: Any
    step_size: Any
    trajectory_length: Any
    has_heavy_tail: Any

    @classmethod
    def of(cls, run: Run) -> Self:
        xp, chains = namespace(run), run.chains
        kernel = chains.kernel
        while isinstance(kernel, Wrapper):
            kernel = kernel.kernel
        settings = (getattr(kernel, name, None) for name in ("step_size", "trajectory_length"))
        step_size, length = (np.nan if value is None else xp.mean(value) for value in settings)
        return cls(
            run.warm_up and run.warm_up.schedule, step_size, length, chains.adapter.has_heavy_tail()
        )
