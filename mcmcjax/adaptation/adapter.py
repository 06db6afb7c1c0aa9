"""The adapter protocol. Adapters compose, and the kernel that they leave behind is plain."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import Array, PyTree
from mcmcjax.core.module import Module


class PerChain(NamedTuple):
    """An adapter's value for each chain, on the last axis. Its other values are pooled."""

    values: Array


class Adapter(Module):
    """A rule that tunes some fields of a kernel, with the state that it needs. This one tunes none.

    `for_chain` and `update` are compiled into the loop over transitions. `begin` and `refit` run
    between windows, on NumPy arrays or traced, so they are written against `namespace`, and keep
    the structure of the adapter and of the kernel.
    """

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        """Prepare for a window of the given `Phase`. In `SAMPLE`, `update` must change nothing."""
        return self, kernel

    def per_chain(self) -> PyTree:
        """Settings that differ between chains, along a leading axis."""
        return None

    def for_chain(self, kernel: Any, own: PyTree) -> Any:
        """The kernel for one chain, given its slice of `per_chain`."""
        return kernel

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        """Learn from one transition of all chains."""
        return self, kernel

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        """Learn from a window of the phases `BURN_IN` and `TUNE`."""
        return self, kernel

    def settled(self, tolerance: float) -> Any:
        """Whether the last refit changed little: on a log scale, `tolerance` times the usual."""
        return True

    def is_ideal(self) -> Any:
        """Whether the last window went so well that more tuning has nothing to gain."""
        return False

    def has_heavy_tail(self) -> Any:
        """Whether it found a tail that a short run could miss."""
        return False


class Combined(Adapter):
    """Several adapters, applied in order."""

    parts: tuple[Adapter, ...]

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        return self._each(kernel, lambda part, kernel: part.begin(kernel, phase))

    def per_chain(self) -> PyTree:
        return tuple(part.per_chain() for part in self.parts)

    def for_chain(self, kernel: Any, own: PyTree) -> Any:
        for part, settings in zip(self.parts, own, strict=True):
            kernel = part.for_chain(kernel, settings)
        return kernel

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        return self._each(kernel, lambda part, kernel: part.update(kernel, infos))

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        return self._each(kernel, lambda part, kernel: part.refit(kernel, window))

    def settled(self, tolerance: float) -> Any:
        return functools.reduce(operator.and_, (part.settled(tolerance) for part in self.parts))

    def is_ideal(self) -> Any:
        return functools.reduce(operator.or_, (part.is_ideal() for part in self.parts))

    def has_heavy_tail(self) -> Any:
        return functools.reduce(operator.or_, (part.has_heavy_tail() for part in self.parts))

    def _each(self, kernel: Any, rule: Callable[..., tuple[Adapter, Any]]) -> tuple[Self, Any]:
        parts = []
        for part in self.parts:
            part, kernel = rule(part, kernel)
            parts.append(part)
        return self.with_arrays(parts=tuple(parts)), kernel


class Inner(Combined):
    """Tunes the `kernel` inside a kernel."""

    def for_chain(self, kernel: Any, own: PyTree) -> Any:
        return kernel.with_arrays(kernel=super().for_chain(kernel.kernel, own))

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        return super().refit(kernel, window.part(window.states.inner, window.infos))

    def _each(self, kernel: Any, rule: Any) -> tuple[Self, Any]:
        adapter, inner = super()._each(kernel.kernel, rule)
        return adapter, kernel.with_arrays(kernel=inner)
