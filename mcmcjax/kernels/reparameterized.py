"""Any kernel, moving in a space where the target is simpler."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter, Inner
from mcmcjax.adaptation.head import HeadCovariance
from mcmcjax.core.arrays import Array, PyTree, cast_floats, like
from mcmcjax.core.euclidean import EuclideanKernel, MappedPoint
from mcmcjax.core.field import Field
from mcmcjax.core.kernel import Fault, Kernel, Wrapper
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.target import LogDensity
from mcmcjax.core.transform import Transform, Transformed
from mcmcjax.kernels.hmc import HMC

# A hyperparameter mixes only as fast as the latents' squares, which a quarter period renews.
_FOR_A_FIELD = {"trajectory_length": 1.7, "jitter": 0.3}


class Reparameterized(Wrapper):
    """`kernel` moves z, where x = transform.forward(z). The draws are exact for any bijection.

    The settings of `kernel`, such as its `step_size`, can be read and replaced here too.
    """

    transform: Transform

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "kernel":
            raise AttributeError(name)
        return getattr(self.kernel, name)

    def replace(self, **changes: Any) -> Self:
        own = {name: changes.pop(name, getattr(self, name)) for name in ("kernel", "transform")}
        if changes:
            own["kernel"] = own["kernel"].replace(**changes)
        return dataclasses.replace(self, **own)

    def static_evaluations(self) -> int | None:
        return self.kernel.static_evaluations()

    def normals_per_step(self, states: MappedPoint) -> int | None:
        return self.kernel.normals_per_step(states.inner)

    def init(self, target: LogDensity, position: PyTree) -> MappedPoint:
        layout = Layout.of(position)
        x = 1.0 * jnp.asarray(layout.ravel(position))
        transform = cast_floats(self.transform, x.dtype)
        z = layout.unravel(transform.inverse(x))
        return _state(transform, self.kernel.init(Transformed(target, transform), z))

    def unevaluated(self, target: LogDensity, positions: PyTree) -> MappedPoint | None:
        if not isinstance(self.kernel, EuclideanKernel):
            return None
        layout = Layout.of(positions, batch_axes=1)
        x = np.asarray(layout.ravel(positions))
        z = self.transform.inverse(x).astype(x.dtype)
        inner = self.kernel.unevaluated(target, layout.unravel(z))
        return None if inner is None else MappedPoint(x, inner.log_density, None, layout, inner)

    def standing_still(self) -> Self:
        return self.with_arrays(kernel=self.kernel.standing_still())

    def step(self, key: Array, target: LogDensity, state: MappedPoint) -> tuple[MappedPoint, Any]:
        return self.step_with_noise(Noise(seed_of(key)), target, state)

    def step_with_noise(
        self, noise: Noise, target: LogDensity, state: MappedPoint
    ) -> tuple[MappedPoint, Any]:
        transform = cast_floats(self.transform, state.x.dtype)
        inner, info = self.kernel.step_with_noise(
            noise, Transformed(target, transform), state.inner
        )
        # The map can throw a runaway trajectory so far that the model's arithmetic overflows.
        if (fault := getattr(info, "fault", None)) is not None:
            is_infinite = fault == int(Fault.INFINITE_DENSITY)
            info = info._replace(fault=jnp.where(is_infinite, np.int8(Fault.ENERGY_ERROR), fault))
        return like(_state(transform, inner), state), info


def _state(transform: Transform, inner: Any) -> MappedPoint:
    layout = Layout.of(inner.position)
    x, log_jacobian = transform.push(getattr(inner, "x", layout.ravel(inner.position)))
    return MappedPoint(x, inner.log_density - log_jacobian, None, layout, inner)


@adapter_for.register
def _inner_adapter(kernel: Reparameterized, states: MappedPoint) -> tuple[Adapter, Kernel]:
    inner, head = kernel.kernel, list[Adapter]()
    learns_covariance = isinstance(inner, EuclideanKernel) and inner.covariance is None
    if learns_covariance and isinstance(kernel.transform, Field):
        count = len(kernel.transform.log_scales)
        *head, inner = HeadCovariance.start(inner, count, states.inner)
        if isinstance(inner, HMC) and inner.num_steps is None and inner.trajectory_length is None:
            inner = inner.replace(**_FOR_A_FIELD)
    adapter, inner = adapter_for(inner, states.inner)
    return Inner((*head, adapter)), kernel.replace(kernel=inner)
