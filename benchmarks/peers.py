"""NumPyro, nutpie and BlackJAX, each called as cheaply as it can be.

A configuration takes a log density of one flat vector, does its imports, and returns
`run(starts, seed) -> Draws`, with one chain for each row of `starts`. `run` compiles on its first
call only. nutpie's Python imports this module too, so it must not import mcmcjax.
"""

import functools
import importlib
import itertools
import math
import time
import timeit
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from benchmarks.worker import NutpieProcess

# Seconds. On cheaper gradients nutpie's threads mostly fight for Python's lock, and one is faster.
THREADED_GRADIENT = 1e-4


class Draws(NamedTuple):
    """The sampling phase of a run. Its seconds hold neither compiling nor warm-up."""

    values: Any  # (chain, draw, ...)
    n_steps: np.ndarray  # (chain, draw): the gradients that each transition had a use for
    gradients: int  # padded work included
    seconds: float


def numpyro_nuts(log_density, *, dense=False, devices=None, warmup=1000, draws=1000):
    """NUTS with the chains shared among `devices`, or vectorized if that is None.

    `MCMC.warmup` and `MCMC.run` would each compile the kernel, and `MCMC.run` alone cannot time the
    sampling apart. So one compiled block of NumPyro's own transitions serves both phases.
    """
    from numpyro.infer import NUTS

    kernel = NUTS(potential_fn=lambda x: -log_density(x), dense_mass=dense)
    length = math.gcd(warmup, draws)

    def init(key, start):
        return kernel.init(jax.random.wrap_key_data(key), warmup, start, (), {})

    def transition(state, _):
        state = kernel.sample(state, (), {})
        return state, (state.z, state.num_steps)

    first_states = _over_chains(init, devices)
    block = _over_chains(lambda state: jax.lax.scan(transition, state, length=length), devices)

    def run(starts, seed):
        states = first_states(_keys(seed, len(starts)), starts)
        for _ in range(warmup // length):
            states, _ = block(states)
        jax.block_until_ready(states)
        began, parts = time.perf_counter(), []
        for _ in range(draws // length):
            states, part = block(states)
            parts.append(part)
        values, n_steps = (np.concatenate(part, axis=1) for part in zip(*parts, strict=True))
        return _draws(values, n_steps, devices, time.perf_counter() - began)

    return run


def nutpie_nuts(log_density, *, adaptation, draws=1000):
    """nutpie's NUTS, with its default warm-up for "diag" or "low_rank".

    It runs under its own Python, which starts before the clock does. Tracing the gradient here and
    compiling it there are both part of the first `run`, as they would be in one process.
    """
    process = NutpieProcess()
    process.call(
        "benchmarks.peers:start_nutpie", jax.config.jax_enable_x64, export(jax.numpy.sum, 1)
    )
    exported = functools.cache(functools.partial(export, log_density))

    def run(starts, seed):
        program = exported(starts.shape[1])
        return process.call("benchmarks.peers:run_nutpie", program, starts, seed, adaptation, draws)

    return run


def export(log_density, size):
    """The bytes of a program that returns the gradient with the value after it."""

    @jax.jit
    def packed(x):
        value, gradient = jax.value_and_grad(log_density)(x)
        return jax.numpy.append(gradient, value)

    point = jax.ShapeDtypeStruct((size,), jax.dtypes.canonicalize_dtype(float))
    return bytes(jax.export.export(packed)(point).serialize())


@functools.lru_cache(maxsize=1)
def _imported(program):
    packed = jax.jit(jax.export.deserialize(bytearray(program)).call)

    def value_and_gradient(x):
        both = np.asarray(packed(x), float)
        return both[-1], both[:-1]

    return value_and_gradient


def start_nutpie(x64, small_program):
    """The imports and the start-up that are off every sampler's clock."""
    for module in "nutpie.compiled_pyfunc", "pyarrow":
        importlib.import_module(module)
    jax.config.update("jax_enable_x64", x64)
    jax.config.update("jax_enable_compilation_cache", False)
    # nutpie waits for each gradient, so handing the work to another thread only costs time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    _imported(small_program)(np.zeros(1))


def run_nutpie(program, starts, seed, adaptation, draws):
    import nutpie
    import pyarrow
    from nutpie.compiled_pyfunc import from_pyfunc

    value_and_gradient = _imported(program)
    chains, size = starts.shape
    next_start, times = itertools.cycle(starts), []

    def make_expand(*_):
        stamps = [time.perf_counter()]
        times.append(stamps)

        def expand(x):
            stamps.append(time.perf_counter())
            return {"x": x}

        return expand

    model = from_pyfunc(
        size,
        lambda: value_and_gradient,
        make_expand,
        [np.dtype(float)],
        [(size,)],
        ["x"],
        make_initial_point_fn=lambda _: next(next_start).copy(),
    )
    # This also compiles the gradient, which would otherwise count as a chain's time.
    cost = min(timeit.repeat(lambda: value_and_gradient(starts[0]), number=1, repeat=10))
    began = time.perf_counter()
    trace = nutpie.sample(
        model,
        draws=draws,
        chains=chains,
        cores=None if cost > THREADED_GRADIENT else 1,
        seed=seed,
        adaptation=adaptation,
        progress_bar=False,
        return_raw_trace=True,
    )
    seconds = time.perf_counter() - began
    # One chain may sample while another warms up, so split the time as the chains' own is.
    times = [stamps for stamps in times if len(stamps) > draws]
    share = sum(t[-1] - t[-draws - 1] for t in times) / sum(t[-1] - t[0] for t in times)
    positions, stats = (map(pyarrow.record_batch, part) for part in trace.get_arrow_trace())
    values = [c["x"].flatten().to_numpy().reshape(-1, size)[-draws:] for c in positions]
    n_steps = np.array([c["n_steps"].to_numpy()[-draws:] for c in stats], int)
    return Draws(np.stack(values), n_steps, int(n_steps.sum()), share * seconds)


def blackjax_chees(log_density, *, warmup=300, draws=200):
    """HMC in lockstep, with its length tuned by ChEES and a diagonal metric."""
    import blackjax
    import optax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    def warm_up(key, starts):
        adaptation = blackjax.chees_adaptation(
            log_density,
            len(starts),
            mass_matrix_estimation="diagonal",
            adaptation_info_fn=get_filter_adapt_info_fn(),
        )
        return adaptation.run(key, starts, 0.1, optax.adam(0.25, b1=0, b2=0.95), warmup)[0]

    return _blackjax(blackjax.dynamic_hmc, log_density, warm_up, None, draws)


def blackjax_auto(log_density, *, devices, warmup=1000, draws=500):
    """NUTS with a pooled warm-up that picks a diagonal or low-rank metric.

    The chains then sample apart, so that none waits for another's tree.
    """
    import blackjax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    def warm_up(key, starts):
        adaptation = blackjax.staged_adaptation(
            blackjax.nuts,
            log_density,
            metric="auto",
            n_chains=len(starts),
            max_grad_budget=20 * warmup * len(starts),  # it reckons on 20 gradients a transition
            adaptation_info_fn=get_filter_adapt_info_fn(),
        )
        with jax.ensure_compile_time_eval():  # it reads its schedule with NumPy
            return adaptation.run(key, starts, warmup)[0]

    return _blackjax(blackjax.nuts, log_density, warm_up, devices, draws)


def _blackjax(algorithm, log_density, warm_up, devices, draws):
    functions = {}  # tuned parameters that are code, which `jit` cannot return

    @jax.jit
    def tune(key, starts):
        states, parameters = warm_up(jax.random.wrap_key_data(key), starts)
        functions.update({name: value for name, value in parameters.items() if callable(value)})
        return states, {name: parameters[name] for name in parameters.keys() - functions.keys()}

    def chain(parameters, key, state):
        step = algorithm(log_density, **parameters, **functions).step

        def transition(state, key):
            state, info = step(key, state)
            return state, (state.position, info.num_integration_steps)

        keys = jax.random.split(jax.random.wrap_key_data(key), draws)
        return jax.lax.scan(transition, state, keys)[1]

    sample = _over_chains(chain, devices, shared=1)

    def run(starts, seed):
        keys = _keys(seed, len(starts) + 1)
        states, parameters = jax.device_get(tune(keys[0], starts))
        compiled = sample.lower(parameters, keys[1:], states).compile()
        began = time.perf_counter()
        values, n_steps = jax.device_get(compiled(parameters, keys[1:], states))
        return _draws(values, n_steps, devices, time.perf_counter() - began)

    return run


def _over_chains(function, devices, shared=0):
    """A function of one chain, compiled for many. Its first `shared` arguments are common."""

    def mapped(common, chains):
        def one(chain):
            return function(*common, *chain)

        return jax.vmap(one)(chains) if devices is None else jax.lax.map(one, chains)

    if devices is not None and devices > 1:
        whole, split = PartitionSpec(), PartitionSpec("chains")
        mesh = Mesh(jax.devices()[:devices], ("chains",))
        mapped = jax.shard_map(
            mapped, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False
        )
    return jax.jit(lambda *arguments: mapped(arguments[:shared], arguments[shared:]))


def _keys(seed, count):
    """Raw keys, made on the host because an eager `jax.random.split` would compile."""
    return np.random.SeedSequence(seed, spawn_key=[1]).generate_state(2 * count).reshape(count, 2)


def _draws(values, n_steps, devices, seconds):
    # Vectorized chains all work for as long as the longest trajectory of each transition.
    work = np.broadcast_to(n_steps.max(0), n_steps.shape) if devices is None else n_steps
    return Draws(values, n_steps, int(work.sum(dtype=np.int64)), seconds)
