"""Transitions a second of fixed kernels, beside BlackJAX under `vmap`.

    python -m benchmarks.transitions

The target is a standard normal in float32, and the step sizes are the theory's. HMC takes five
leapfrog steps. Everyone keeps every draw, with its acceptance rate. The samplers take turns in
three rounds, and the figure is the median over rounds of the faster of two calls after the one that
compiles. That of `sample` is the whole call, its checks included.
BlackJAX gets the best of three ways to run it: `vmap` inside or outside `scan` on one device, and
the chains shared between two CPU devices.
"""

import functools
import itertools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import mcmcjax as mj
from benchmarks.comparison import Measure, compare
from benchmarks.results import Results, option_parser
from benchmarks.samplers import OURS, start_jax
from benchmarks.worker import in_fresh_process

KERNELS = {"RandomWalk": mj.RandomWalk(), "MALA": mj.MALA(), "HMC": mj.HMC(num_steps=5)}
# name -> (chains, dimension, leaves, transitions)
BATCHES = {
    "4096 × 10": (4096, 10, 1, 500),
    "1024 × 100": (1024, 100, 1, 250),
    "256 × 1000": (256, 1000, 1, 125),
}
CORNERS = {"1 × 10": (1, 10, 1, 20_000), "64 × 50 leaves of 2": (64, 100, 50, 500)}
SHAPES = BATCHES | CORNERS
RATE = Measure("rate", "Transitions a second", max)


def log_density(position):
    return sum(-(leaf**2).sum() / 2 for leaf in jax.tree.leaves(position))


def through_sample(kernel, starts, steps):
    def run(seed):
        with warnings.catch_warnings(action="ignore", category=mj.SamplingWarning):
            options = dict(kernel=kernel, warmup=0, draws=steps, dtype="float32", progress=False)
            return mj.sample(log_density, starts=starts, seed=seed, **options).draws

    return run


def through_run(kernel, starts, steps):
    _, states = mj.warmup(jax.random.key(0), kernel, log_density, starts, 0)
    return lambda seed: mj.run(jax.random.key(seed), kernel, log_density, states, steps)


def by_blackjax(kernel, starts, steps, layout):
    import blackjax  # which starts JAX's backend

    size = sum(leaf[0].size for leaf in jax.tree.leaves(starts))
    chains, step_size = len(jax.tree.leaves(starts)[0]), kernel.optimum(size)[0]
    if isinstance(kernel, mj.RandomWalk):
        algorithm = blackjax.additive_step_random_walk.normal_random_walk(log_density, step_size)
    elif isinstance(kernel, mj.MALA):
        algorithm = blackjax.mala(log_density, step_size**2 / 2)
    else:
        algorithm = blackjax.hmc(log_density, step_size, jnp.ones(size), kernel.num_steps)

    def chain(step, keys, state):
        def transition(state, key):
            state, info = step(key, state)
            return state, (state.position, info.acceptance_rate)

        return jax.lax.scan(transition, state, keys)[1]

    if layout == "outside":
        everyone = jax.vmap(functools.partial(chain, algorithm.step), (1, 0))
    else:
        everyone = functools.partial(chain, jax.vmap(algorithm.step))
    if layout == "devices":
        first, second = PartitionSpec("chains"), PartitionSpec(None, "chains")
        mesh = Mesh(jax.devices()[: min(chains, 2)], ("chains",))
        everyone = jax.shard_map(
            everyone, mesh=mesh, in_specs=(second, first), out_specs=second, check_vma=False
        )
    states = jax.jit(jax.vmap(algorithm.init))(starts)
    run = jax.jit(lambda key, states: everyone(jax.random.split(key, (steps, chains)), states))
    return lambda seed: run(jax.random.key(seed), states)


SAMPLERS = {
    f"{OURS}.sample": through_sample,
    f"{OURS}.run": through_run,
    **{
        f"blackjax_{layout}": functools.partial(by_blackjax, layout=layout)
        for layout in ("inside", "outside", "devices")
    },
}


def run_sampler(sampler, cases):
    if sampler.endswith("devices"):
        jax.config.update("jax_num_cpu_devices", 2)
    start_jax(sampler, x64=False)
    rates = []
    for kernel, shape in cases:
        chains, size, leaves, steps = SHAPES[shape]
        starts = np.random.default_rng(0).standard_normal((chains, size), np.float32)
        starts = starts if leaves == 1 else np.split(starts, leaves, axis=1)
        run = SAMPLERS[sampler](KERNELS[kernel], starts, steps)
        rates.append(chains * steps / min([_seconds(run, seed) for seed in range(3)][1:]))
    return {"outcome": "right", "rates": rates}


def _seconds(run, seed):
    began = time.perf_counter()
    jax.block_until_ready(run(seed))
    return time.perf_counter() - began


def report(results):
    def cases(shapes):
        return [f"{kernel}, {shape}" for kernel in KERNELS for shape in shapes]

    batches, corners = {"Batches": cases(BATCHES)}, {"Corners": cases(CORNERS)}
    return "\n\n".join(
        compare(results, "case", groups, [RATE._replace(heading=f"{RATE.heading}: {name}")], name)
        for name, groups in ((f"{OURS}.sample", batches), (f"{OURS}.run", batches | corners))
    )


def main():
    parser = option_parser(
        __doc__,
        "transitions",
        kernels=(KERNELS, KERNELS),
        shapes=(SHAPES, SHAPES),
        samplers=(SAMPLERS, SAMPLERS),
    )
    options = parser.parse_args()
    results = Results(options.output)
    for turn, sampler in itertools.product(range(0 if options.report else 3), options.samplers):
        shapes = [s for s in options.shapes if s in BATCHES or not sampler.endswith("sample")]
        cases = list(itertools.product(options.kernels, shapes))
        result = in_fresh_process(run_sampler, {"sampler": sampler, "cases": cases}, 900)
        if "rates" not in result:
            raise SystemExit(result["message"])
        for case, rate in zip(cases, result["rates"], strict=True):
            measured = {"outcome": "right", "rate": rate}
            results.add({"case": ", ".join(case), "sampler": sampler, "turn": turn}, measured)
    print(report(results))


if __name__ == "__main__":
    main()
