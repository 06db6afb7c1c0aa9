"""A user's kernel, moving in the space that the warm-up whitens."""

from typing import Any, Self

import jax.numpy as jnp

from mcmcjax.adaptation import adapter_for, euclidean_adapter
from mcmcjax.adaptation.adapter import Adapter, Combined
from mcmcjax.adaptation.step_size import RANDOM_WALK_ACCEPTANCE, StepSizeIfRejecting
from mcmcjax.core.arrays import Array, PyTree, cast_floats, like
from mcmcjax.core.euclidean import EuclideanKernel, Point, with_inverse
from mcmcjax.core.kernel import Kernel, State, check_kernel
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import Density, LogDensity


class PreconditionedPoint(Point):
    whitened: Any  # the state of the user's kernel, as its last transition left it


class _Around(Kernel):
    """It makes `kernel` the first field."""

    kernel: Any


class Preconditioned(EuclideanKernel, _Around):
    """Run `kernel` on z = L⁻¹x, where the warm-up learns Σ = LLᵀ as it does for any other kernel.

    `kernel` must be right for every density that it is given, since z mixes the parameters. It
    lends its `step_size`, `target_acceptance` and `step_size_bounds`, if it has them.

    gradient: whether to take one more gradient a transition. Σ is then learned far sooner, and a
        hierarchical model gets its nonlinear map.
    """

    gradient: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kernel(self.kernel)
        if isinstance(self.kernel, EuclideanKernel) or self.kernel.couples_chains:
            raise TypeError(
                "Preconditioned takes a kernel of one chain that has no covariance of its own, "
                f"got {type(self.kernel).__name__}."
            )
        self._set("covariance", with_inverse(self.covariance))
        for name in "step_size", "target_acceptance":
            if getattr(self, name) is None:
                self._set(name, getattr(self.kernel, name, None))

    @property
    def uses_gradient(self) -> bool:  # type: ignore[override]
        return self.gradient

    @property
    def step_size_bounds(self) -> Any:
        return getattr(self.kernel, "step_size_bounds", None)

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 1.0, RANDOM_WALK_ACCEPTANCE

    def memory(self, dimension: int) -> float:
        return self.kernel.memory(dimension)

    def evaluations_at_once(self, target: Density, position: PyTree) -> int:
        return self.kernel.evaluations_at_once(target, position)

    def share(self, uniform: Array) -> Self:
        return self.with_arrays(kernel=self._stepper().share(uniform))

    def init(self, target: LogDensity, position: PyTree, key: Array | None = None) -> Any:
        point = super().init(target, position)
        kernel = cast_floats(self.completed(point.x.size), point.x.dtype)
        z, of_z = kernel._whitened(target, point)
        own = self.kernel.init_with_noise(Noise.of(key), of_z, point.layout.unravel(z))
        return _joined(point, own)

    def resume(self, target: LogDensity, position: PyTree, state: Any) -> Any:
        return _joined(super().init(target, position), state.whitened)

    def move(self, noise: Noise, target: LogDensity, state: Any) -> tuple[Any, Any]:
        kernel, layout = self._stepper(), state.layout
        z, of_z = self._whitened(target, state)
        # Σ may have changed since the last transition.
        own = kernel.resume(of_z, layout.unravel(z), state.whitened)
        if is_plain := type(own) is State:
            own = own._replace(log_density=state.log_density)
        own, info = kernel.step_with_noise(noise, of_z, own)
        point = state.moved_to(
            target, state.x + self.covariance.forward(layout.ravel(own.position) - z)
        )
        if is_plain:
            point = point.replace(log_density=own.log_density)
        if getattr(info, "displacement", None) is not None:
            info = info._replace(displacement=self.covariance.forward(info.displacement))
        return like(_joined(point, own), state), info

    def _stepper(self) -> Any:
        """The user's kernel with the step size as tuned."""
        if getattr(self.kernel, "step_size", None) is None:
            return self.kernel
        return self.kernel.with_arrays(step_size=self.step_size)

    def _whitened(self, target: LogDensity, point: Point) -> tuple[Array, LogDensity]:
        """The z of a point, and the log density of z. Measured from there, staying put is exact."""
        layout, z = point.layout, self.covariance.inverse(point.x)

        def of_z(position: PyTree) -> Array:
            shift = self.covariance.forward(jnp.asarray(layout.ravel(position)) - z)
            return target(layout.unravel(point.x + shift))

        return z, of_z


def _joined(point: Point, whitened: Any) -> PreconditionedPoint:
    return PreconditionedPoint(point.x, point.log_density, point.gradient, point.layout, whitened)


@adapter_for.register
def _preconditioned_adapter(kernel: Preconditioned, states: Point) -> tuple[Combined, Any]:
    adapter, tuned = euclidean_adapter(kernel, states)
    _, *others = adapter.parts
    if getattr(kernel.kernel, "step_size", None) is None:
        return Combined((Adapter(), *others)), tuned
    return Combined((StepSizeIfRejecting.of(tuned, states), *others)), tuned
