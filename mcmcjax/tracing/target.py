"""A target as a traced program, fixed at the start of a call of `sample`, `warmup` or `run`."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp

from mcmcjax.core.arrays import Array, PyTree, is_continuous, is_traced, rebuild
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.module import Module
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import Density, Parameter, Target
from mcmcjax.tracing.cache import note
from mcmcjax.tracing.program import Program

_CHAINS_OF_A_POPULATION = 8
_OWN_PACKAGES = ("mcmcjax.core.", "mcmcjax.kernels.")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Revision:
    """What a kernel computes. The digest is the same in every process."""

    digest: str
    opaque: Hashable


class TracedTarget(Density):
    """A target's density as a `Program`. Compiled code is keyed on that, and on no Python object.

    gradient: the program of the value and the gradient, if custom rules give the latter.
    source: the target, or only its constraints if the kernel has no use for the rest.
    revision: the identity of the kernel, if it holds code of the user's.
    at_once: how many evaluations of one chain fit in memory together, if that is a concern.
    unroll: how many evaluations a loop of known length may write out in a row.
    """

    density: Program
    gradient: Program | None
    source: Target
    revision: _Revision | None = None
    at_once: int | None = None
    unroll: int = 1

    @classmethod
    def of(cls, target: Target, position: PyTree) -> Self:  # type: ignore[override]
        """The target traced in the current precision, for positions like the one given."""
        density, gradient = Program.of(_value, target, position), None
        if density.has_custom_derivative():
            # A kernel that needs a gradient raises the same error when it takes one.
            with contextlib.suppress(Exception):
                gradient = Program.of(_value_and_gradient, target, position)
        note(density.code.fingerprint)
        return cls(density, gradient, Target(_unused, constraints=target.constraints))

    def for_kernel(self, kernel: Kernel | None, target: Target, position: PyTree) -> Self:
        """A copy that also identifies the user's code in a kernel, so that a change recompiles."""
        if not any(_users_code(kernel)):
            return self
        whole = self.replace(source=target)
        program = _transition(kernel, whole, position)
        # Under the caller's `jit`, a kernel may capture values that are not known yet.
        if is_traced(program.captured):
            return whole.replace(revision=_Revision("", object()))
        return whole.replace(revision=_Revision(program.digest(), program.code.fingerprint.opaque))

    def __call__(self, position: PyTree) -> Array:
        if self.gradient is None:
            return self.density(position)
        return _with_gradient(self.density, self.gradient, position)

    def __getattr__(self, name: str) -> Any:
        # A user's kernel may read the target's data, or any other attribute.
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def parameters(self, tree: PyTree) -> list[Parameter]:
        return self.source.parameters(tree)

    def apply[T](self, function: Callable[..., T], position: PyTree) -> T:
        return self.source.apply(function, position)

    def most_at_once(self) -> int | None:
        return self.at_once

    def run_kernel[T](self, function: Callable[..., T], *arguments: PyTree) -> T:
        """Call a function that uses the kernel, without reusing old traces of the user's code."""
        if self.revision is None:
            return function(*arguments)
        return Program.of(lambda given: function(*given), arguments)()


def _transition(kernel: Any, target: TracedTarget, position: PyTree) -> Program:
    """All that a kernel computes from a start to the end of a transition."""

    def transition(given: tuple[Any, TracedTarget], position: PyTree, seed: jax.Array) -> Any:
        kernel, target = given
        state = kernel.init_with_noise(Noise(seed), target, position)
        if type(kernel).resume is not Kernel.resume:
            state = kernel.resume(target, state.position, state)
        shared = kernel.share(seed[0].astype(jnp.float32))
        if kernel.couples_chains:
            count = max(_CHAINS_OF_A_POPULATION, least_chains(kernel, position))
            state = jax.tree.map(
                lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), state
            )
        return shared.step(jax.random.wrap_key_data(seed, impl="threefry2x32"), target, state)

    return Program.of(transition, (kernel, target), position, jax.ShapeDtypeStruct((2,), "uint32"))


def least_chains(kernel: Kernel | None, position: PyTree) -> int:
    """How many chains a kernel needs, if it says so with a method of this name."""
    rule = getattr(kernel, "least_chains", None)
    return rule(Layout.of(position).size) if rule else 1


def _value(target: Target, position: PyTree) -> Array:
    return target(position)


def _value_and_gradient(target: Target, position: PyTree) -> tuple[Array, list[Any]]:
    leaves = jax.tree.leaves(position)

    def of_reals(reals: list[Any]) -> Array:
        merged = (leaf if real is None else real for real, leaf in zip(reals, leaves, strict=True))
        return target(rebuild(position, merged))

    return jax.value_and_grad(of_reals)([v if is_continuous(v) else None for v in leaves])


def _with_gradient(density: Program, gradient: Program, position: PyTree) -> Array:
    @jax.custom_jvp
    def evaluate(programs: tuple[Program, Program], position: PyTree) -> Array:
        return programs[0](position)

    @evaluate.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (_, program), position = primals
        value, slopes = program(position)
        pairs = zip(slopes, jax.tree.leaves(tangents[1]), strict=True)
        change = sum((slope * step).sum() for slope, step in pairs if slope is not None)
        return value, jnp.asarray(change, value.dtype)

    return evaluate((density, gradient), position)


def _unused(params: PyTree) -> None:
    """A placeholder for the log density, whose identity must not be part of a cache key."""


def describe_kernel(value: Any) -> str:
    """A kernel's classes and static settings as text. Its arrays and functions are left out."""
    if isinstance(value, Module):
        return type(value).__qualname__ + describe_kernel(_fields(value))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe_kernel, value))})"
    return repr(value) if isinstance(value, int | str | None) else "*"


def _fields(module: Module) -> list[Any]:
    return [getattr(module, field.name) for field in dataclasses.fields(module)]  # type: ignore[arg-type]


def _users_code(value: Any) -> Iterator[bool]:
    """For each part of a kernel, whether it is a function or of a class from outside."""
    if isinstance(value, Module):
        yield not type(value).__module__.startswith(_OWN_PACKAGES)
        value = _fields(value)
    if isinstance(value, tuple | list):
        for part in value:
            yield from _users_code(part)
    else:
        yield callable(value)
