"""Jumps between the fitted shapes of a target's modes and tails."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter, Inner
from mcmcjax.core.arrays import Array, PyTree, like
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Kernel, Wrapper, evaluations
from mcmcjax.core.layout import Layout
from mcmcjax.core.mixture import Mixture
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.enumerate import pick


class JumpState(NamedTuple):
    position: PyTree
    log_density: Array
    level: Array  # the log density less that of its component's peak, which no jump changes much
    inner: Point  # the state of the inner kernel, at z


class ModeJumps(Wrapper):
    """Give x the label k of a component, by its share of a mixture. Then draw k at a fixed z.

    With x = meanₖ + factorₖ·z, a new k takes the chain to the like point of another component, and
    `kernel` then moves z. The draws are exact however poorly the mixture fits, as in the warp-U
    sampler of Wang, Jones and Meng (2022).
    """

    mixture: Mixture

    def init(self, target: LogDensity, position: PyTree) -> JumpState:
        layout = Layout.of(position)
        x = jnp.asarray(layout.ravel(position))
        label = jnp.argmax(self.mixture.log_parts(x))
        z = self.mixture.whitened(x)[label]
        return self._state(layout, label, self.kernel.init(self._of_z(target, layout, label), z))

    def step(self, key: Array, target: LogDensity, state: JumpState) -> tuple[JumpState, Any]:
        layout, seed, count = Layout.of(state.position), seed_of(key), len(self.mixture.means)
        x = layout.ravel(state.position)
        for_label, for_jump = Noise(seed).uniforms(2, x.dtype)
        z = self.mixture.whitened(x)[pick(for_label, self.mixture.log_parts(x))[0]]
        values = jax.lax.map(
            lambda label: self._of_z(target, layout, label)(z), jnp.arange(count), batch_size=4
        )
        label, _ = pick(for_jump, jnp.where(jnp.isfinite(values), values, -jnp.inf))

        of_z = self._of_z(target, layout, label)
        noise = Noise(seed, np.uint32(1))
        inner, info = self.kernel.step_with_noise(noise, of_z, self.kernel.init(of_z, z))
        info = info._replace(n_steps=evaluations(info) + count + 1)
        return like(self._state(layout, label, inner), state), info

    def _of_z(self, target: LogDensity, layout: Layout, label: Array) -> LogDensity:
        """The joint log density of z and a label."""

        def log_density(z: Array) -> Array:
            x, correction = self._placed(label, z)
            return target(layout.unravel(x)) + correction

        return log_density

    def _placed(self, label: Array, z: Array) -> tuple[Array, Array]:
        """x, and what the joint log density has beyond the target's."""
        mixture = jax.tree.map(jnp.asarray, self.mixture)
        x = (mixture.means + mixture.factors @ z)[label]
        return x, (mixture.log_shares(x) + mixture.log_determinants)[label]

    def _state(self, layout: Layout, label: Array, inner: Point) -> JumpState:
        x, correction = self._placed(label, inner.x)
        level = inner.log_density - jnp.asarray(self.mixture.log_masses)[label]
        return JumpState(layout.unravel(x), inner.log_density - correction, level, inner)


@adapter_for.register
def _jumps_adapter(kernel: ModeJumps, states: JumpState) -> tuple[Adapter, Kernel]:
    adapter, tuned = adapter_for(kernel.kernel, states.inner)
    return Inner((adapter,)), kernel.replace(kernel=tuned)
