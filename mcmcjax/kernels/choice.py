"""Several kernels, one at random."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.core.arrays import Array, PyTree, is_traced, like, select
from mcmcjax.core.data import as_array
from mcmcjax.core.kernel import Kernel, is_divergent
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.kernels.blockwise import LONGEST_MEMORY, EachBlock, overall, update
from mcmcjax.kernels.cycle import Cycle


class ChoiceState(NamedTuple):
    """The position, and each kernel's state and info from the last time that it was chosen."""

    position: PyTree
    log_density: Array
    blocks: dict[str, Any]
    infos: dict[str, Any]


class ChoiceInfo(NamedTuple):
    """The transition that was made, which kernel made it, and each kernel's latest info."""

    acceptance_rate: Array
    accepted: Array
    fault: Array
    n_steps: Array
    blocks: dict[str, Any]
    chosen: Array

    @property
    def diverging(self) -> Array:
        return is_divergent(self)


class Choice(Cycle):
    """Apply one of `kernels`, picked in proportion to `weights` (Tierney 1994). None is evenly.

    All chains make the same choice, so that only that kernel is computed. Each is tuned apart.
    """

    weights: Any = None
    longest_wait: int = 1  # the transitions between two turns of the rarest kernel, on average
    chosen: Array | None = None  # for one transition, set by `share`

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = np.ones(len(self.kernels)) if self.weights is None else self.weights
        if is_traced(weights):
            self._set("weights", 1.0 * jnp.asarray(weights))
            return
        weights = 1.0 * np.asarray(as_array(weights))
        is_valid = np.all(np.isfinite(weights) & (weights >= 0)) and weights.any()
        if weights.shape != (len(self.kernels),) or not is_valid:
            raise ValueError(
                f"weights must be {len(self.kernels)} numbers, one for each kernel, not negative "
                f"and not all zero. Got {self.weights!r}."
            )
        self._set("weights", weights)
        self._set("longest_wait", math.ceil(weights.sum() / weights[weights > 0].min()))

    def memory(self, dimension: int) -> float:
        return min(super().memory(dimension) * self.longest_wait, LONGEST_MEMORY)

    def init(self, target: LogDensity, position: PyTree, key: Array | None = None) -> Any:
        state, noise = super().init(target, position, key), Noise.of(key)
        infos: dict[str, Any] = {}
        for part in self.parts:
            one_step = functools.partial(update, part, noise, Target.of(target), state, {})
            infos |= jax.tree.map(jnp.zeros_like, jax.eval_shape(one_step)[1])
        return ChoiceState(state.position, state.log_density, state.blocks, infos)

    def share(self, uniform: Array) -> Self:
        shares = jnp.asarray(self.weights) / jnp.sum(self.weights)
        ends = shares.cumsum()
        chosen = (ends[:-1] <= uniform * ends[-1]).sum(dtype=jnp.int32)
        # Where the number fell within the chosen share is uniform again.
        within = jnp.clip((ends[chosen] - uniform) / shares[chosen], 0.0, 1 - 2.0**-24)
        return super().share(like(within, uniform)).with_arrays(chosen=chosen)

    def step(self, key: Array, target: LogDensity, state: ChoiceState) -> tuple[ChoiceState, Any]:
        noise, kernel = Noise(seed_of(key)), self
        if self.chosen is None:
            kernel = self.share(noise.stream(1).uniforms(1, np.float32)[0])
        chosen: Any = kernel.chosen

        def apply(part: Any) -> tuple[ChoiceState, ChoiceInfo]:
            moved, own = update(part, noise.stream(0), Target.of(target), state, {})
            infos = like(state.infos | own, state.infos)
            rate, accepted, fault, n_steps, _ = overall(own)
            rate = like(rate, state.log_density)
            info = ChoiceInfo(rate, accepted, fault, n_steps, infos, chosen)
            return moved._replace(infos=infos), info

        branches = [functools.partial(apply, part) for part in kernel.parts]
        return jax.lax.switch(chosen, branches)


class _TheChosen(EachBlock):
    """Only the kernel that made a transition learns from it."""

    def update(self, kernel: Any, infos: ChoiceInfo) -> tuple[Self, Any]:
        adapter, tuned = super().update(kernel, infos)
        kept = (
            select(infos.chosen[0] == i, (adapter.parts[i], tuned[i]), (part, kernel[i]))
            for i, part in enumerate(self.parts)
        )
        parts, kernels = zip(*kept, strict=True)
        return self.with_arrays(parts=parts), kernel.with_kernels(kernels)


@adapter_for.register
def _choice_adapter(kernel: Choice, states: ChoiceState) -> tuple[Adapter, Kernel]:
    return _TheChosen.start(kernel, states)
