"""Draws of angles, made fit for means and quantiles."""

from collections.abc import Collection

import numpy as np

from mcmcjax.constraints import circular
from mcmcjax.core.arrays import PyTree, rebuild
from mcmcjax.core.layout import named_leaves
from mcmcjax.core.target import Density


def angle_names(target: Density, position: PyTree) -> list[str]:
    """The names of the circular parameters."""
    return [name for name, own, _ in target.parameters(position) if type(own) is type(circular)]


def unwrapped(draws: PyTree, names: Collection[str]) -> PyTree:
    """The draws, with each named angle within π of its mean direction, so that no peak is cut."""

    def around_its_mean(angles: np.ndarray) -> np.ndarray:
        centre = np.angle(np.exp(1j * angles).mean((0, 1)))
        return angles - 2 * np.pi * np.round((angles - centre) / (2 * np.pi))

    leaves = named_leaves(draws).items()
    return rebuild(draws, (around_its_mean(v) if name in names else v for name, v in leaves))
