"""A user's model, traced in each precision that may be tried, and checked without running it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core import precision
from mcmcjax.core.arrays import PyTree, cast_floats, count_values, is_continuous
from mcmcjax.core.data import is_number_list
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.precision import FLOAT32, FLOAT64, working_precision
from mcmcjax.core.target import Target
from mcmcjax.kernels.automatic import kernel_for
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.kernels.tempering import Tempering
from mcmcjax.tracing import casts, entries
from mcmcjax.tracing.advice import explaining, is_from_python_function
from mcmcjax.tracing.broadcasts import check_broadcasts
from mcmcjax.tracing.fingerprint import code_digest, digest
from mcmcjax.tracing.gradients import check_gradient
from mcmcjax.tracing.indices import check_indices, trial_positions
from mcmcjax.tracing.jaxprs import equations
from mcmcjax.tracing.overflow import check_overflow
from mcmcjax.tracing.program import Program
from mcmcjax.tracing.saturation import saturated
from mcmcjax.tracing.target import TracedTarget, describe_kernel
from mcmcjax.tracing.threads import PythonCode

_VECTORS_OF_A_KERNEL = 16


@dataclasses.dataclass(frozen=True)
class Source:
    """The user's functions as they were passed, and a position that they take."""

    target: Target
    kernel: Kernel | None
    observe: Callable[[PyTree], PyTree] | None
    position: PyTree


def traceable_models(source: Source, dtype: Any) -> list[Model]:
    """The model in each precision to try, without those that its code or data do not allow."""
    wanted = _precisions(dtype)
    models: dict[np.dtype, Model] = {}
    errors: list[Exception] = []
    # Float64 comes first, since a run in float32 is checked against it.
    for candidate in FLOAT64, FLOAT32:
        is_needed = candidate == FLOAT64 or wanted[0] == FLOAT32 or not models
        if is_needed and (candidate == FLOAT64 or candidate in wanted):
            try:
                models[candidate] = Model.of(source, candidate, models.get(FLOAT64))
            except (TypeError, ValueError, OverflowError) as error:  # such as a float32 carry
                if is_from_python_function(error):
                    raise
                errors += [error] * (candidate in wanted)
    if not (usable := [models[candidate] for candidate in wanted if candidate in models]):
        raise errors[0]
    return usable


def _precisions(dtype: Any) -> list[np.dtype]:
    if dtype is None:
        by_platform: dict[str, list[np.dtype]] = {"cpu": [FLOAT64, FLOAT32], "tpu": [FLOAT32]}
        return by_platform.get(precision.platform(), [FLOAT32, FLOAT64])
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) in (FLOAT32, FLOAT64):
            return [np.dtype(dtype)]
    raise ValueError(f'dtype must be "float32" or "float64", got {dtype!r}.')


@dataclasses.dataclass(frozen=True)
class Model:
    """A target with its kernel and what is recorded of it, traced in a working precision."""

    source: Source  # with a copy of the data, in the working precision
    dtype: np.dtype
    traced: TracedTarget
    recorded: Program | None  # from the parameters to what is kept, unless that is the parameters
    exact: Program | None  # the density in float64, if it can be traced so
    rounded: tuple[np.ndarray, ...]  # entries of the data that came in float32, too coarsely
    opaque_values: Any  # the density at fixed points, if it calls Python code that no trace sees
    probed: int = 0  # at how many points that has evaluated a Python function

    @classmethod
    def of(cls, source: Source, dtype: np.dtype, exact: Model | None = None) -> Self:
        given = source.target
        # A copy, since the user may change the data in place while a fit can still be extended.
        target = jax.tree.map(lambda leaf: _copy(leaf, dtype), given)
        position = cast_floats(source.position, dtype)
        if dtype == FLOAT32:
            known = exact.traced.density.constants if exact else jax.tree.leaves(target)
            casts.check_integers(given, [*known, *jax.tree.leaves(position)])
        with working_precision(dtype):
            with explaining("The log density"):
                traced = TracedTarget.of(target, position)
            functions, kernel = traced.density.python_functions(), source.kernel
            is_open = isinstance(kernel, Tempering) and kernel.kernel is None
            if kernel and is_open and not all(each.has_gradient for each in functions):
                kernel = kernel.replace(kernel=kernel_for(position, RandomWalk()))
                source = dataclasses.replace(source, kernel=kernel)
            with explaining("The log density, or a function of the kernel,"):
                traced = traced.for_kernel(source.kernel, target, position)
            with explaining("observe"):
                recorded = recorded_program(source.observe, target, position)
        reference = exact.traced.density if exact else traced.density if dtype == FLOAT64 else None
        rounded = exact.rounded if exact else casts.already_rounded(given, traced.density)
        opaque_values: Any = None
        probed = 0
        if traced.density.has_callback():
            opaque_values = casts.log_densities(traced.density, trial_positions(target, position))
        if functions:
            code = code_digest(*(source for each in functions for source in each.sources))
            opaque_values, probed = (opaque_values, code), len(opaque_values)
        source = dataclasses.replace(source, target=target, position=position)
        return cls(source, dtype, traced, recorded, reference, rounded, opaque_values, probed)

    @property
    def target(self) -> Target:
        return self.source.target

    @functools.cached_property
    def functions(self) -> tuple[PythonCode, ...]:
        """The results of `from_function` that the density calls."""
        return self.traced.density.python_functions()

    @property
    def has_gradient(self) -> bool:
        return all(function.has_gradient for function in self.functions)

    @functools.cached_property
    def size(self) -> int:
        return _inputs_of(self.traced)

    @functools.cached_property
    def footprint(self) -> int:
        return _footprint_of(self.traced, self.source.position)

    @functools.cached_property
    def work(self) -> int:
        return work_of(self.traced, self.source.position)

    @functools.cached_property
    def uses_float32(self) -> bool:
        return self.dtype == FLOAT32 or any(
            equation.primitive.name == "convert_element_type"
            and equation.params["new_dtype"] == FLOAT32
            for equation in equations(self.traced.density.code.jaxpr)
        )

    @functools.cached_property
    def saturated(self) -> Program | None:
        """The density without overflow and underflow, if it can have any."""
        with working_precision(self.dtype):
            return None if self.functions else saturated(self.traced.density)

    def check(self) -> bool:
        """Refuse a density that JAX would read otherwise than it is meant.

        Returns whether its indices must be checked again wherever the chains go.
        """
        check_broadcasts(self.traced.density, self.target)
        positions = trial_positions(self.target, self.source.position)
        if self.dtype == FLOAT64 and not self.functions:
            check_overflow(self.traced.density, self.target, positions)
        if self.traced.gradient and getattr(self.source.kernel, "uses_gradient", True):
            check_gradient(self.traced.density, self.traced.gradient, positions)
        return check_indices(self.traced.density, self.target, positions)

    def digests(self) -> dict[str, str | None]:
        """Hashes of the user's functions and of all that they captured, by their role."""
        traced, kernel = self.traced, self.source.kernel
        programs = [program.digest() for program in (traced.density, traced.gradient) if program]
        moves = traced.revision and traced.revision.digest
        return {
            "model": digest((programs, self.opaque_values, self.target.replace(data=None))),
            "kernel": digest((moves, describe_kernel(kernel), kernel)) if kernel else None,
            "observe": self.recorded.digest() if self.recorded else None,
        }

    def culprits(self, position: PyTree) -> str:
        """Sentences on why the density or its gradient may not be finite at a position."""
        return self.target.blame(position) or entries.non_finite(self.target)


def recorded_program(observe: Any, target: Target, position: PyTree) -> Program | None:
    """From the parameters to what is kept of them, unless that is the parameters."""
    if not (observe is None or callable(observe)):
        raise TypeError(f"observe must be a function of the parameters, got {observe!r}.")
    if observe is None and not target.derives:
        return None

    def record(target: Target, params: PyTree) -> PyTree:
        values = target.derive(params)
        values = values if observe is None else observe(values)
        return jax.tree.map(jnp.asarray, values, is_leaf=is_number_list)

    program = Program.of(record, target, jax.eval_shape(lambda u: target.constrain(u), position))
    if not program.code.result.num_leaves:
        raise ValueError("observe must return an array, or a pytree of arrays.")
    return program


def _copy(leaf: Any, dtype: np.dtype) -> Any:
    if isinstance(leaf, jax.Array) and not (is_continuous(leaf) and leaf.dtype != dtype):
        return leaf  # which cannot change
    with np.errstate(over="ignore"):
        return np.array(leaf, dtype if is_continuous(leaf) else None)


def work_of(target: TracedTarget, position: PyTree) -> int:
    """About how many numbers an evaluation reads and writes for one chain."""
    return _inputs_of(target) + _footprint_of(target, position)


def _inputs_of(target: TracedTarget) -> int:
    """How many numbers a density reads: parameters, data and captured arrays."""
    return sum(math.prod(aval.shape) for aval in target.density.code.jaxpr.in_avals)


def _footprint_of(target: TracedTarget, position: PyTree) -> int:
    """How many numbers it computes for one chain, as a bound on a gradient's memory."""
    return target.density.size + _VECTORS_OF_A_KERNEL * count_values(position)
