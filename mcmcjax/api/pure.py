"""Many chains as pure functions, which work under the caller's own `jit`, `vmap` and `grad`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mcmcjax.api.cores import over_cores, slices_for
from mcmcjax.api.pure_model import check_model, traced
from mcmcjax.api.reparameterization import Searches, some_draws
from mcmcjax.core import precision
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import (
    Array,
    PyTree,
    cast_floats,
    count_chains,
    is_continuous,
    is_traced,
    take,
)
from mcmcjax.core.data import as_array, is_number_list
from mcmcjax.core.euclidean import completed
from mcmcjax.core.kernel import Kernel, check_kernel
from mcmcjax.core.machine import chosen_devices, fetch
from mcmcjax.core.module import with_static_functions
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.engine import loops
from mcmcjax.engine.chains import Chains, initial_states
from mcmcjax.engine.compiling import is_nested
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.schedule import Schedule
from mcmcjax.engine.sharding import AXIS, Sharding
from mcmcjax.kernels.automatic import automatic_kernel, declared
from mcmcjax.kernels.reparameterized import Reparameterized
from mcmcjax.tracing.target import TracedTarget

_POINTS_AT_ONCE = 32


def warmup(
    key: Array,
    kernel: Kernel | None,
    target: LogDensity,
    starts: PyTree,
    steps: int | None,
    *,
    devices: Any = None,
    reparameterize: bool = True,
) -> tuple[Any, Any]:
    """Tune a kernel, pooling all chains. Returns it and their states.

    Args:
        kernel: None for the automatic sampler.
        starts: an unconstrained position for each chain, along a leading axis.
        steps: the transitions to make, or None for as many as it takes. With 0 the kernel comes
            back as it is, with the states at `starts`.
        devices: some of `jax.devices()`, or how many of them, to share the chains.
        reparameterize: whether it may learn a nonlinear map, and then warm up again with that. It
            cannot under the caller's `jit` or `vmap`, since the map's form depends on values.
    """
    starts = jax.tree.map(as_array, with_static_functions(starts), is_leaf=is_number_list)
    leading = {leaf.shape[:1] for leaf in jax.tree.leaves(starts)}
    if len(leading) != 1 or leading & {(), (0,)}:
        shapes = jax.tree.map(np.shape, starts)
        raise ValueError(f"starts must share a leading axis of chains, got shapes {shapes}.")
    steps = None if steps is None else whole_number("steps", steps, minimum=0)
    named = kernel
    if is_automatic := kernel is None:
        starts = declared(Target.of(target), starts)
        kernel = automatic_kernel(starts)
    check_kernel(kernel)
    assert kernel is not None
    sharding = _sharding(devices, starts)
    with precision.full_matmul_precision():
        density, _ = traced(target, kernel, _as_held(kernel, target, starts))
        seed = Noise.of(key).seed if steps == 0 else seed_of(key)
        chains = Chains(seed, kernel.with_static_loops(False), None, sharding).placed()
        given = chains, sharding.place(density), sharding.place(starts, 0)
        if steps == 0:
            states = initial_states(*given)
        else:
            chains, window = loops.warm_up(*given, Schedule.of(steps))
            if reparameterize and not is_traced(chains):
                searches = Searches.of(named, chains.states, steps)
                chains = _with_a_map(searches, *given[:2], chains, window, steps)
            kernel, states = chains.kernel, chains.states
        check_model(target, density, states.position)
    # The tuned kernel then has static loops on an accelerator, even as an argument of a `jit`.
    return kernel.with_static_loops() if is_automatic else kernel, states


def _with_a_map(
    searches: Searches,
    first: Chains,
    density: TracedTarget,
    chains: Chains,
    window: Block,
    steps: int | None,
) -> Chains:
    """The tuned chains after up to two more warm-ups, each with a map from the last one's draws."""
    dtype, size = jax.tree.leaves(chains.states)[0].dtype, _POINTS_AT_ONCE
    on_host = fetch(density)

    def evaluate(positions: PyTree) -> Any:
        count, plain = count_chains(positions), first._replace(sharding=Sharding())
        batches = (take(positions, np.arange(c, c + size) % count) for c in range(0, count, size))
        parts = [initial_states(plain, on_host, cast_floats(each, dtype)) for each in batches]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)

    while searches.maps < 2 and searches.allow(chains.dimension):
        searches, transform = searches.after(evaluate, chains, some_draws(fetch(window)))
        if transform is None:
            break
        kernel = cast_floats(Reparameterized(first.kernel, transform), dtype)
        fresh = first._replace(kernel=kernel, clock=chains.clock).placed()
        chains, window = loops.warm_up(fresh, density, chains.states.position, Schedule.of(steps))
    return chains


def run(
    key: Array,
    kernel: Kernel,
    target: LogDensity,
    states: Any,
    steps: int,
    *,
    thin: int = 1,
    observe: Callable[[PyTree], PyTree] | None = None,
    devices: Any = None,
) -> tuple[Any, PyTree, dict[str, Array]]:
    """Make `steps` draws from each chain. Returns the last states, the draws and the stats.

    Draws are unconstrained positions with axes (chain, draw, ...); `target.constrain` maps them.

    Args:
        thin: keep one transition in this many, so that there are `steps * thin` in all. The stat
            `diverging` is true if any transition since the last draw diverged.
        observe: `params -> pytree`, of constrained values, to record in place of the positions.
        devices: some of `jax.devices()`, or how many. None leaves the chains where they are.
    """
    if kernel is None:
        raise TypeError(
            "run takes a tuned kernel. Get the automatic one from mj.warmup(key, None, ...)."
        )
    check_kernel(kernel)
    if not hasattr(states, "position"):
        raise TypeError(
            "run takes states, not positions. Get them from mj.warmup, with steps=0 for no tuning."
        )
    steps, thin = whole_number("steps", steps, minimum=0), whole_number("thin", thin, minimum=1)
    seed, sharding = seed_of(key), _sharding(devices, states)
    is_outermost = not is_nested(seed, kernel, target, states)
    # Such states come from a fit, which float32 might not resolve, whatever JAX is set to.
    is_from_fit = not is_traced(seed, kernel, target, states) and _are_float64_on_host(states)
    with precision.full_matmul_precision(), jax.enable_x64(is_from_fit or jax.enable_x64.value):
        density, recorded = traced(target, kernel, states.position, observe)
        check_model(target, density, states.position)
        kernel = completed(kernel, states)

        chains = Chains(seed, kernel, states, sharding)

        def draw(chains: Chains, on_accelerator: bool = False) -> Any:
            chains = chains._replace(kernel=chains.kernel.with_static_loops(on_accelerator))
            model = sharding.place((density, recorded))
            return loops.draw(
                chains.placed(), *model, draws=steps, thin=thin, on_accelerator=on_accelerator
            )

        if not is_outermost or is_traced(density, recorded):
            # The caller's program may be compiled for any platform.
            result = jax.lax.platform_dependent(
                cpu=lambda: draw(chains), default=lambda: draw(chains, True)
            )
        elif precision.platform() != "cpu":
            result = draw(chains, True)
        elif len((slices := slices_for(chains, density, steps, thin)).firsts) > 1:
            result = over_cores(draw, chains, slices)
        else:
            result = draw(chains)
        return jax.device_get(result) if is_from_fit else result


def _sharding(devices: Any, values: PyTree) -> Sharding:
    """Over the devices given, or else over those that hold the chains already."""
    if devices is not None:
        return Sharding.over(chosen_devices(devices))
    leaf = jax.tree.leaves(values)[0]
    mesh = None if is_traced(leaf) else getattr(getattr(leaf, "sharding", None), "mesh", None)
    return Sharding(mesh if mesh is not None and mesh.axis_names == (AXIS,) else None)


def _as_held(kernel: Kernel, target: LogDensity, starts: PyTree) -> PyTree:
    """The starts in the dtypes of the kernel's states, which may hold integers as floats."""
    if all(map(is_continuous, jax.tree.leaves(starts))):
        return starts
    start = jax.vmap(
        lambda u: kernel.init_with_noise(Noise.of(None), Target.of(target), u).position
    )
    return jax.eval_shape(start, starts)


def _are_float64_on_host(states: Any) -> bool:
    leaves = jax.tree.leaves(states)
    return any(isinstance(leaf, np.ndarray) and leaf.dtype == np.float64 for leaf in leaves)
