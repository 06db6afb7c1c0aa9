"""How near we are to the work that no sampler can avoid.

    python -m benchmarks.floors

For a posterior, the floor is the user's gradient: compiled alone, and run alone in a loop over the
same chains, on one thread or two. For the random walk it is the random numbers.
"""

import functools
import time
import timeit
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import mcmcjax as mj
from benchmarks import catalogue, transitions
from benchmarks.results import markdown
from benchmarks.samplers import OURS, start_jax
from benchmarks.worker import in_fresh_process
from mcmcjax.core.noise import Noise
from mcmcjax.engine.compiling import compiled

POSTERIORS = "eight_schools", "kidiq", "garch", "gauss_mix", "diamonds", "irt", "tall_logistic"


def fastest(call):
    return min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=4))


@compiled()
def gradients(target, positions, count):
    def again(_, loop):
        values, slopes = jax.vmap(jax.value_and_grad(target))(loop[0])
        return jax.tree.map(lambda x, g: x + 1e-300 * g, loop[0], slopes), loop[1] + values

    chains = len(jax.tree.leaves(positions)[0])
    return jax.lax.fori_loop(0, count, again, (positions, jnp.zeros(chains)))


def gradient_share(posterior):
    start_jax(OURS, x64=True)
    model = catalogue.POSTERIORS[posterior]()
    target = jax.device_put(mj.Target(model.log_density, model.data, model.constraints))
    origin = jax.tree.map(lambda u: np.stack([u] * 16), target.unconstrain(model.init))
    began = time.perf_counter()
    jax.block_until_ready(gradients(target, origin, 0))
    compiling = time.perf_counter() - began

    draws = 200 if posterior in catalogue.COSTLY else 2000
    with warnings.catch_warnings(action="ignore", category=mj.SamplingWarning):
        fit = model.sample(draws=draws, seed=1, progress=False)
    positions, count = fit.states.position, fit.cost.sampling_gradients // len(fit.states.x) // 4
    halves = [jax.tree.map(lambda u, i=i: u[i::2], positions) for i in range(2)]

    def loop(positions):
        return jax.block_until_ready(gradients(target, positions, count))

    with ThreadPoolExecutor(2) as pool:
        alone = min(fastest(lambda: loop(positions)), fastest(lambda: list(pool.map(loop, halves))))
    share = 4 * alone / fit.cost.sampling_seconds
    return {"row": [posterior, f"{share:.0%}", compiling, fit.cost.compile_seconds]}


@compiled(static_argnames=("draw", "steps"))
def summed(draw, steps, zeros):
    return jax.lax.fori_loop(
        np.uint32(0), np.uint32(steps), lambda t, sum: sum + draw(t, sum), zeros
    )


def our_normals(transition, like):
    def of_chain(chain, like):
        return Noise(np.uint32([1, 2]), transition, chain).normals(like)[0]

    return jax.vmap(of_chain)(jnp.arange(len(like), dtype=np.uint32), like)


def jax_normals(transition, like):
    return jax.random.normal(jax.random.key(transition), like.shape)


def noise_floor(shape):
    start_jax(OURS, x64=False)
    chains, size, _, steps = transitions.BATCHES[shape]
    zeros = np.zeros((chains, size), np.float32)
    calls = [
        functools.partial(transitions.through_run(mj.RandomWalk(), zeros, steps), 0),
        functools.partial(summed, our_normals, steps, zeros),
        functools.partial(summed, jax_normals, steps, zeros),
    ]
    return {"row": [shape, *(1e9 * fastest(call) / (zeros.size * steps) for call in calls)]}


def table(headings, function, cases):
    results = [in_fresh_process(function, case, timeout=120) for case in cases]
    return markdown(headings, [result.get("row") or [result["message"]] for result in results])


if __name__ == "__main__":
    headings = ["Posterior", "Sampling time in the gradient", "Compiling the gradient", "All of it"]
    print(table(headings, gradient_share, [{"posterior": name} for name in POSTERIORS]), end="\n\n")
    headings = ["Nanoseconds a coordinate", "Random walk", "Our normals alone", "jax.random.normal"]
    print(table(headings, noise_floor, [{"shape": shape} for shape in transitions.BATCHES]))
