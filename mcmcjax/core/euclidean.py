"""What the kernels that move a flat vector of real numbers through a preconditioner share."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arguments import check_between
from mcmcjax.core.arrays import Array, PyTree, cast_floats
from mcmcjax.core.constraint import Integer
from mcmcjax.core.data import as_array, is_number_list
from mcmcjax.core.kernel import Info, Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.module import Module, with_static_functions
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.preconditioner import FORMS, Dense, Diagonal, Preconditioner, from_covariance
from mcmcjax.core.target import LogDensity, Target


class Point(Module):
    """A chain's state: a flat position x, its log density and, if the kernel uses it, ∇."""

    x: Array
    log_density: Array
    gradient: Any
    layout: Layout

    @property
    def position(self) -> PyTree:
        return self.layout.unravel(self.x)

    def moved_to(self, target: LogDensity, x: Array) -> Point:
        """The state of the same kind at x."""
        return _evaluate(target, self.layout, x.astype(self.x.dtype), self.gradient is not None)


class DenseWithInverse(Dense):
    """For a kernel that whitens its position in every transition."""

    inverse_factor: Array

    def inverse(self, x: Array) -> Array:
        return x @ self.inverse_factor.T


def with_inverse(covariance: Any) -> Any:
    """The same preconditioner, with an `inverse` that costs no more than `forward`."""
    if type(covariance) is not Dense:
        return covariance
    factor = covariance.factor
    identity = np.eye(factor.shape[-1], dtype=factor.dtype)
    return DenseWithInverse(factor, covariance.inverse(identity).T)


class MappedPoint(Point):
    """A point of a kernel that moves z, where x is a function of z."""

    inner: Any  # the state at z


def inner_states(states: Any) -> Any:
    """The states in the space where the kernel moves."""
    return states.inner if isinstance(states, MappedPoint) else states


def continuous_layout(
    kernel: Kernel, target: LogDensity, position: PyTree, batch_axes: int = 0
) -> Layout:
    """The layout of a position that a kernel for real numbers can move."""
    for name, constraint, leaf in Target.of(target).parameters(position):
        if leaf.dtype == bool or isinstance(constraint, Integer):
            raise TypeError(
                f"{type(kernel).__name__} moves real numbers, but {name} is discrete. Leave "
                "`kernel` out, or give it a block of mj.Gibbs with mj.Enumerate()."
            )
    return Layout.of(position, batch_axes)


def _evaluate(target: LogDensity, layout: Layout, x: Array, with_gradient: bool) -> Point:
    def log_density(x: Array) -> Array:
        return jnp.asarray(target(layout.unravel(x)), x.dtype)

    value, gradient = (
        jax.value_and_grad(log_density)(x) if with_gradient else (log_density(x), None)
    )
    return Point(x, value, gradient, layout)


class EuclideanKernel(Kernel):
    """A kernel with a step size σ and a covariance Σ, for continuous parameters.

    step_size: σ. The warm-up starts from it; None is the best value for a standard normal.
    target_acceptance: the rate that the warm-up aims at; None is the theory's.
    covariance: Σ as a matrix or as variances, which the warm-up keeps. Or the form to learn:
        "diagonal", "low_rank", "dense", or None to choose by dimension. Untuned, those are Σ = I.
    """

    step_size: float | Any = None
    target_acceptance: float | Any = None
    covariance: Any = None

    uses_gradient: ClassVar[bool] = True
    uses_only_normals: ClassVar[bool] = False
    # With Σ = 0, such a kernel evaluates the chain's own point, and accepts it from any density.
    can_stand_still: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_between("step_size", self.step_size, 0, np.inf)
        check_between("target_acceptance", self.target_acceptance, 0, 1)
        if isinstance(self.covariance, str):
            if self.covariance not in FORMS:
                raise ValueError(
                    f"covariance must be an array or one of {list(FORMS)}, got {self.covariance!r}."
                )
        elif not isinstance(self.covariance, Preconditioner | None):
            self._set("covariance", from_covariance(self.covariance))

    def optimum(self, dimension: int) -> tuple[float, float]:
        """The best step size and acceptance rate on a standard normal."""
        raise NotImplementedError

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Any]:
        """One transition of a `completed` kernel."""
        raise NotImplementedError

    def completed(self, dimension: int) -> Self:
        """The kernel with its default in place of each setting that was left open."""
        step_size, acceptance = self.optimum(dimension)
        given = isinstance(self.covariance, Preconditioner)
        if given and self.covariance.shape not in ((), (dimension,)):
            raise ValueError(
                f"covariance is for {self.covariance.shape[0]} coordinates, but the "
                f"unconstrained position has {dimension}."
            )
        return self.replace(
            step_size=step_size if self.step_size is None else self.step_size,
            target_acceptance=(
                acceptance if self.target_acceptance is None else self.target_acceptance
            ),
            covariance=self.covariance if given else Diagonal(np.ones(())),
        )

    def init(self, target: LogDensity, position: PyTree) -> Point:
        position = jax.tree.map(as_array, with_static_functions(position), is_leaf=is_number_list)
        layout = continuous_layout(self, target, position)
        x = jnp.asarray(layout.ravel(position))
        x = x.astype(jnp.result_type(x, 1.0))
        return self.first_state(_evaluate(target, layout, x, self.uses_gradient))

    def first_state(self, point: Point) -> Point:
        """The state of a chain, or of a batch of them, that starts at a point."""
        return point

    def step(self, key: Array, target: LogDensity, state: Point) -> tuple[Point, Info]:
        return self._move(Noise(seed_of(key)), target, state)

    def step_with_noise(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        if type(self).step is not EuclideanKernel.step:
            return super().step_with_noise(noise, target, state)
        return self._move(noise, target, state)

    def _move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        kernel = cast_floats(self.completed(state.x.size), state.x.dtype)
        return kernel.move(noise, target, state)

    def normals_per_step(self, states: Point) -> int | None:
        return states.x.shape[-1] if self.uses_only_normals and not self._is_overridden else None

    def unevaluated(self, target: LogDensity, positions: PyTree) -> Point | None:
        """States of zero density that one step with Σ = 0 evaluates, if the kernel can do that."""
        if self._is_overridden or not self.can_stand_still:
            return None
        layout = continuous_layout(self, target, positions, batch_axes=1)
        x = np.asarray(layout.ravel(positions))
        gradient = np.zeros_like(x) if self.uses_gradient else None
        return self.first_state(Point(x, np.full(len(x), -np.inf, x.dtype), gradient, layout))

    def standing_still(self) -> Self:
        return self.with_arrays(covariance=jax.tree.map(np.zeros_like, self.covariance))

    @property
    def _is_overridden(self) -> bool:
        own = type(self)
        return own.step is not EuclideanKernel.step or own.init is not EuclideanKernel.init


def completed(kernel: Kernel, states: Any) -> Kernel:
    """A kernel that is to run untuned, with any defaults that depend on the states filled in."""
    if isinstance(kernel, EuclideanKernel) and isinstance(states, Point):
        return kernel.completed(states.x.shape[-1])
    return kernel
