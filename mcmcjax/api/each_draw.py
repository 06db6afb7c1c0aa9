"""A function of one draw at every draw, in batches that fit in memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core import precision
from mcmcjax.core.arrays import PyTree, take
from mcmcjax.core.machine import gigabytes, host_memory, working_memory
from mcmcjax.core.precision import FLOAT32, FLOAT64
from mcmcjax.core.target import Target
from mcmcjax.engine.compiling import compiled
from mcmcjax.tracing.cache import note
from mcmcjax.tracing.indices import check_indices, has_indices
from mcmcjax.tracing.program import Program

# On a CPU, a batch whose values stay in the caches is faster than a large one.
_CPU_VALUES_PER_BATCH = 1 << 22
_MOST_DRAWS_PER_BATCH = 1 << 12


def each_draw(
    function: Callable[..., PyTree], inputs: PyTree, draws: PyTree, new: Target | None = None
) -> PyTree:
    """NumPy arrays (chain, draw, ...) of `function(inputs, draw)`, in JAX's current precision.

    With `new`, it is the user's function. Its indices and its noise are checked first, and an
    error names that target's data.
    """
    shape = jax.tree.leaves(draws)[0].shape[:2]
    program = Program.of(function, inputs, take(draws, (0, 0)))
    note(program.code.fingerprint)
    if new is not None:
        check_new_indices(program, new, take(draws, 0))
        if Program.of(function, inputs, take(draws, (0, 0))).digest() != program.digest():
            raise ValueError(
                "f gives another result each time for the same key, as with NumPy's or Python's "
                "random numbers. It is traced once, so all draws would share that noise. Draw it "
                "from the key, as in jax.random.normal(key)."
            )
    results = allocated(shape, program.code.jaxpr.out_avals)
    count = math.prod(shape)
    size, program = _batch_size(program, count), jax.device_put(program)

    def launch(first: int) -> tuple[int, list[jax.Array]]:
        # The last batch wraps around, so that all share one program.
        rows = np.unravel_index((first + np.arange(size)) % count, shape)
        return first, _batch(program, take(draws, rows))

    # The device works on the next batch while the host copies this one.
    batches = itertools.chain(map(launch, range(0, count, size)), [(count, list[jax.Array]())])
    for (first, batch), _ in itertools.pairwise(batches):
        for result, rows in zip(results, batch, strict=True):
            flat = result.reshape(count, *result.shape[2:])
            flat[first : first + size] = np.asarray(rows)[: count - first]
    return program.code.result.unflatten(results)


def allocated(shape: tuple[int, ...], forms: Sequence[Any]) -> list[np.ndarray]:
    """Empty arrays with some leading axes, each for values of one form's shape and dtype."""
    size = math.prod(shape) * sum(form.size * form.dtype.itemsize for form in forms)
    if size > host_memory():
        raise ValueError(
            f"The results for {math.prod(shape):,} draws need {gigabytes(size)}, and this machine "
            f"has {gigabytes(host_memory())}. Take fewer rows or draws at a time, or give "
            "fit.predict a function that returns a statistic of the rows."
        )
    return [np.empty((*shape, *form.shape), form.dtype) for form in forms]


def random_words(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The data of a JAX key for each draw. They need no compiling, and ignore the batches."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def precision_of(draws: PyTree) -> np.dtype:
    """The working precision of the run that made some draws."""
    return FLOAT32 if any(leaf.dtype == FLOAT32 for leaf in jax.tree.leaves(draws)) else FLOAT64


@compiled()
def _batch(program: Program, rows: PyTree) -> list[jax.Array]:
    return jax.tree.leaves(jax.vmap(program)(rows))


def _batch_size(program: Program, count: int) -> int:
    """A power of two, so that fits of other lengths mostly reuse the compiled program."""
    values = _CPU_VALUES_PER_BATCH
    if precision.platform() != "cpu":
        values = working_memory(jax.local_devices()[0]) // 16
    jaxpr = program.code.jaxpr
    passed = sum(
        form.size for form in (*jaxpr.in_avals[len(program.constants) :], *jaxpr.out_avals)
    )
    most = min(values // max(program.size, passed, 1), _MOST_DRAWS_PER_BATCH, count)
    return 1 << max(most.bit_length() - 1, 0)


def check_new_indices(program: Program, target: Target, rows: PyTree) -> None:
    """Refuse an index out of range that changes a program's results at some rows of arguments."""

    def total(constants: list[Any], row: PyTree) -> jax.Array:
        results = jax.tree.leaves(program.with_constants(constants)(row))
        finite = (jnp.where(jnp.isfinite(result), result, 0) for result in results)
        return sum((result.sum(dtype=float) for result in finite), jnp.zeros(()))

    if not has_indices(program):
        return
    try:
        check_indices(Program.of(total, list(program.constants), take(rows, 0)), target, rows)
    except ValueError as error:
        raise ValueError(str(error).replace("The log density", "The prediction")) from None
